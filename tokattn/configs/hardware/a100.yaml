# Rates: NVIDIA A100 Tensor Core GPU datasheet, 80GB SXM, dense rates. float32 runs as TF32.
# Memory and `gpu`: XLA's description of the device, a100_sxm_80.txtpb in openxla/xla.
# blocks_per_core: cuda::arch_traits in NVIDIA's CCCL.
name: A100 SXM
memory_bytes: 85100068864
jax_memory_share: 0.75  # JAX's default on a GPU
bytes_per_s: 2039e9
link_bytes_per_s: 300e9  # NVLink, each way
flops_per_s: {bfloat16: 312e12, float16: 312e12, float32: 156e12, int8: 624e12}
gpu:
  kind: NVIDIA A100-SXM4-80GB
  capability: 80
  cores: 108
  fpus_per_core: 64
  threads_per_core: 2048
  blocks_per_core: 32
  shared_bytes_per_core: 167936
  shared_bytes_per_block: 166912
  l2_bytes: 41943040
  clock_hz: 1.41e9
# Written by scripts/fit_gpu_times.py, from times that NVIDIA measured in vLLM, SGLang and TensorRT-LLM and
# published in ai-dynamo/aiconfigurator (Apache-2.0). theory/times explains each constant.
timing:
  kernels:
    matmul: {fixed_s: 3.16e-06, compute_share: 0.855, bandwidth_share: 0.776, sharpness: 1.64, depth_s: 2.59e-09,
      depth_limit: 1080.0}
    attention_prefill: {fixed_s: 1.07e-05, compute_share: 0.624, bandwidth_share: 0.882, sharpness: 1.0,
      depth_s: 1.53e-08, depth_limit: 16400.0, task_s: 2.99e-08, score_s: 1.22e-13}
    attention_decode: {fixed_s: 1.24e-05, compute_share: 1.0, bandwidth_share: 0.823, sharpness: 1.08,
      depth_s: 1.19e-08, depth_limit: 801.0, task_s: 3.0e-08}
    experts: {fixed_s: 3.39e-05, compute_share: 0.358, bandwidth_share: 0.919, sharpness: 1.0, depth_s: 2.65e-09,
      depth_limit: 8000.0, task_s: 4.42e-10}
    all_reduce: {fixed_s: 5.22e-06, compute_share: 0.999, bandwidth_share: 0.665, sharpness: 1.0, depth_s: 2.63e-12,
      depth_limit: 1960000.0}
    matmul_fp8: {fixed_s: 5.02e-06, compute_share: 0.648, bandwidth_share: 0.916, sharpness: 2.31, depth_s: 5.53e-10,
      depth_limit: 65500.0, task_s: 6.4e-09, input_s: 1.59e-12}
    recurrence_prefill: {fixed_s: 1.34e-05, compute_share: 0.674, bandwidth_share: 0.629, sharpness: 6.06,
      depth_s: 3.78e-08, depth_limit: 32800.0}
    recurrence_decode: {fixed_s: 5.18e-06, compute_share: 0.1, bandwidth_share: 0.46, sharpness: 1.5}
    attention_prefill_selection: {fixed_s: 1.0e-05, compute_share: 1.0, bandwidth_share: 1.0, sharpness: 1.0,
      score_s: 7.62e-15, gather_s: 2.93e-10}
    attention_decode_selection: {fixed_s: 0.000139, compute_share: 1.0, bandwidth_share: 1.0, sharpness: 1.0,
      score_s: 8.48e-15, gather_s: 9.15e-12}
  engine: {launch_share: 0.784, step_s: 0.000941, layer_s: 0.0, sequence_s: 3.89e-06, activation_passes: 20.5}
  scheduler: {memory_share: 0.9, stall_share: 0.867, first_steps: 7.04, crowding: 0.0419}
  token_range: [0.75, 1.47]
  prefill_range: [0.57, 2.13]
  first_token_range: [0.64, 5.08]
  caveat: 'Only its kernels were measured: the overheads and ranges are those of servers on newer GPUs.'
