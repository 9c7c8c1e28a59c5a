# Rates: NVIDIA H100 Tensor Core GPU datasheet and architecture whitepaper, SXM5, dense rates.
# float32 runs as TF32.
# Memory and `gpu`: XLA's description of the device, h100_sxm.txtpb in openxla/xla.
# blocks_per_core: cuda::arch_traits in NVIDIA's CCCL.
name: H100 SXM
memory_bytes: 84942979072
jax_memory_share: 0.75  # JAX's default on a GPU
bytes_per_s: 3350e9
link_bytes_per_s: 450e9  # NVLink, each way
flops_per_s: {bfloat16: 989.4e12, float16: 989.4e12, float32: 494.7e12, fp8: 1978.9e12, int8: 1978.9e12}
gpu:
  kind: NVIDIA H100 80GB HBM3
  capability: 90
  cores: 132
  fpus_per_core: 128
  threads_per_core: 2048
  blocks_per_core: 32
  shared_bytes_per_core: 233472
  shared_bytes_per_block: 232448
  l2_bytes: 52428800
  clock_hz: 1.98e9
# Written by scripts/fit_gpu_times.py, from times that NVIDIA measured in vLLM, SGLang and TensorRT-LLM and
# published in ai-dynamo/aiconfigurator (Apache-2.0). theory/times explains each constant.
timing:
  kernels:
    matmul: {fixed_s: 2.61e-06, compute_share: 0.822, bandwidth_share: 0.913, sharpness: 3.0, depth_s: 6.87e-10,
      depth_limit: 3710.0}
    matmul_fp8: {fixed_s: 5.02e-06, compute_share: 0.648, bandwidth_share: 0.916, sharpness: 2.31, depth_s: 5.53e-10,
      depth_limit: 65500.0, task_s: 6.4e-09, input_s: 1.59e-12}
    attention_prefill: {fixed_s: 1.2e-05, compute_share: 0.914, bandwidth_share: 0.628, sharpness: 1.17,
      depth_s: 5.77e-09, depth_limit: 2400.0, task_s: 1.6e-08, score_s: 1.96e-13}
    attention_decode: {fixed_s: 1.08e-05, compute_share: 0.382, bandwidth_share: 0.93, sharpness: 2.63,
      depth_s: 1.27e-08, depth_limit: 128.0, task_s: 2.08e-08}
    recurrence_prefill: {fixed_s: 1.34e-05, compute_share: 0.674, bandwidth_share: 0.629, sharpness: 6.06,
      depth_s: 3.78e-08, depth_limit: 32800.0}
    recurrence_decode: {fixed_s: 5.18e-06, compute_share: 0.1, bandwidth_share: 0.46, sharpness: 1.5}
    experts: {fixed_s: 2.29e-05, compute_share: 0.587, bandwidth_share: 1.0, sharpness: 1.1, depth_s: 2.5e-09,
      depth_limit: 8000.0, task_s: 3.71e-08}
    experts_fp8: {fixed_s: 2.98e-05, compute_share: 0.293, bandwidth_share: 1.0, sharpness: 1.18, depth_s: 1.98e-09,
      depth_limit: 8000.0, task_s: 9.09e-08}
    experts_widened: {fixed_s: 4.46e-05, compute_share: 0.366, bandwidth_share: 0.892, sharpness: 1.0,
      depth_s: 1.34e-11, depth_limit: 8000.0, task_s: 9.91e-10}
    all_reduce: {fixed_s: 4.49e-06, compute_share: 0.999, bandwidth_share: 0.76, sharpness: 1.0, depth_s: 1.56e-12,
      depth_limit: 2900000.0}
    attention_prefill_selection: {fixed_s: 1.0e-05, compute_share: 1.0, bandwidth_share: 1.0, sharpness: 1.0,
      score_s: 7.62e-15, gather_s: 2.93e-10}
    attention_decode_selection: {fixed_s: 0.000139, compute_share: 1.0, bandwidth_share: 1.0, sharpness: 1.0,
      score_s: 8.48e-15, gather_s: 9.15e-12}
  engine: {launch_share: 0.784, step_s: 0.000941, layer_s: 0.0, sequence_s: 3.89e-06, activation_passes: 20.5}
  scheduler: {memory_share: 0.9, stall_share: 0.867, first_steps: 7.04, crowding: 0.0419}
  token_range: [0.75, 1.47]
  prefill_range: [0.57, 2.13]
  first_token_range: [0.64, 5.08]
