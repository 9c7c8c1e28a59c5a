# Rates: NVIDIA Blackwell datasheet, one GPU of an HGX B200.
# Its rates assume 2:4 sparsity, so they are halved here. float32 runs as TF32.
# Memory and `gpu`: XLA's description of the device, b200.txtpb in openxla/xla.
# blocks_per_core: cuda::arch_traits in NVIDIA's CCCL.
name: B200 HGX
memory_bytes: 191514411008
jax_memory_share: 0.75  # JAX's default on a GPU
bytes_per_s: 7700e9
link_bytes_per_s: 900e9  # NVLink, each way
flops_per_s: {bfloat16: 2250e12, float16: 2250e12, float32: 1100e12, fp8: 4500e12, int8: 4500e12, fp4: 9000e12}
gpu:
  kind: NVIDIA B200
  capability: 100
  cores: 148
  fpus_per_core: 128
  threads_per_core: 2048
  blocks_per_core: 32
  shared_bytes_per_core: 233472
  shared_bytes_per_block: 232448
  l2_bytes: 132644864
  clock_hz: 1.965e9
# Written by scripts/fit_gpu_times.py, from times that NVIDIA measured in vLLM, SGLang and TensorRT-LLM and
# published in ai-dynamo/aiconfigurator (Apache-2.0). theory/times explains each constant.
timing:
  kernels:
    matmul: {fixed_s: 2.07e-06, compute_share: 0.73, bandwidth_share: 0.875, sharpness: 2.22, depth_s: 6.84e-10,
      depth_limit: 4620.0}
    matmul_fp4: {fixed_s: 6.66e-06, compute_share: 0.509, bandwidth_share: 0.911, sharpness: 1.62, depth_s: 4.22e-10,
      depth_limit: 65600.0, task_s: 5.99e-10, input_s: 8.04e-14}
    matmul_fp8: {fixed_s: 5.42e-06, compute_share: 0.703, bandwidth_share: 0.926, sharpness: 2.02, depth_s: 5.18e-10,
      depth_limit: 65600.0, task_s: 5.54e-09, input_s: 1.39e-12}
    attention_prefill: {fixed_s: 1.0e-05, compute_share: 1.0, bandwidth_share: 0.408, sharpness: 1.77,
      depth_s: 8.48e-09, depth_limit: 13100.0, task_s: 1.46e-08, score_s: 1.83e-13}
    attention_decode: {fixed_s: 8.9e-06, compute_share: 0.297, bandwidth_share: 1.0, sharpness: 2.07,
      depth_s: 2.01e-10, depth_limit: 38600.0, task_s: 8.21e-09}
    recurrence_prefill: {fixed_s: 2.25e-05, compute_share: 0.496, bandwidth_share: 0.344, sharpness: 5.36,
      depth_s: 3.13e-08, depth_limit: 32800.0}
    recurrence_decode: {fixed_s: 5.74e-06, compute_share: 0.1, bandwidth_share: 0.416, sharpness: 1.5}
    experts: {fixed_s: 7.92e-06, compute_share: 0.435, bandwidth_share: 1.0, sharpness: 1.4, depth_s: 1.96e-09,
      depth_limit: 8000.0, task_s: 1.95e-10}
    experts_fp4: {fixed_s: 1.19e-05, compute_share: 0.453, bandwidth_share: 1.0, sharpness: 1.0, depth_s: 8.26e-10,
      depth_limit: 8000.0, task_s: 6.12e-08}
    experts_fp8: {fixed_s: 2.53e-05, compute_share: 0.194, bandwidth_share: 1.0, sharpness: 1.0, depth_s: 7.78e-10,
      depth_limit: 8000.0, task_s: 1.32e-08}
    experts_widened: {fixed_s: 2.24e-06, compute_share: 0.213, bandwidth_share: 0.561, sharpness: 1.0,
      depth_s: 4.75e-09, depth_limit: 8000.0, task_s: 1.64e-07}
    all_reduce: {fixed_s: 6.97e-06, compute_share: 0.999, bandwidth_share: 0.66, sharpness: 1.0, depth_s: 2.22e-12,
      depth_limit: 4840000.0}
    attention_prefill_selection: {fixed_s: 1.0e-05, compute_share: 1.0, bandwidth_share: 1.0, sharpness: 1.0,
      score_s: 6.61e-15, gather_s: 2.41e-10}
    attention_decode_selection: {fixed_s: 0.000121, compute_share: 1.0, bandwidth_share: 1.0, sharpness: 1.0,
      score_s: 4.35e-15, gather_s: 1.17e-10}
  engine: {launch_share: 0.784, step_s: 0.000941, layer_s: 0.0, sequence_s: 3.89e-06, activation_passes: 20.5}
  scheduler: {memory_share: 0.9, stall_share: 0.867, first_steps: 7.04, crowding: 0.0419}
  token_range: [0.75, 1.47]
  prefill_range: [0.57, 2.13]
  first_token_range: [0.64, 5.08]
