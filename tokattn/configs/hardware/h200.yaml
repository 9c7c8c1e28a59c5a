# Rates: NVIDIA H200 Tensor Core GPU datasheet, SXM. Its dense rates are the H100's.
# float32 runs as TF32.
# Memory, kind and L2: CUDA's device properties, as public logs show them. XLA's h200.txtpb differs, since it has
# the nominal 141 GiB and the H100's L2. The rest of `gpu`: that file, and cuda::arch_traits in NVIDIA's CCCL.
name: H200 SXM
memory_bytes: 150109880320
jax_memory_share: 0.75  # JAX's default on a GPU
bytes_per_s: 4800e9
link_bytes_per_s: 450e9  # NVLink, each way
flops_per_s: {bfloat16: 989.4e12, float16: 989.4e12, float32: 494.7e12, fp8: 1978.9e12, int8: 1978.9e12}
gpu:
  kind: NVIDIA H200
  capability: 90
  cores: 132
  fpus_per_core: 128
  threads_per_core: 2048
  blocks_per_core: 32
  shared_bytes_per_core: 233472
  shared_bytes_per_block: 232448
  l2_bytes: 62914560
  clock_hz: 1.98e9
# Written by scripts/fit_gpu_times.py, from times that NVIDIA measured in vLLM, SGLang and TensorRT-LLM and
# published in ai-dynamo/aiconfigurator (Apache-2.0). theory/times explains each constant.
timing:
  kernels:
    matmul: {fixed_s: 2.66e-06, compute_share: 0.814, bandwidth_share: 0.879, sharpness: 2.92, depth_s: 7.51e-10,
      depth_limit: 3540.0}
    matmul_fp8: {fixed_s: 5.04e-06, compute_share: 0.772, bandwidth_share: 0.885, sharpness: 1.66, depth_s: 5.94e-10,
      depth_limit: 65500.0, task_s: 7.26e-09, input_s: 1.65e-12}
    attention_prefill: {fixed_s: 1.19e-05, compute_share: 0.915, bandwidth_share: 0.476, sharpness: 1.15,
      depth_s: 5.59e-09, depth_limit: 3420.0, task_s: 1.65e-08, score_s: 2.02e-13}
    attention_decode: {fixed_s: 1.06e-05, compute_share: 0.556, bandwidth_share: 0.902, sharpness: 1.94,
      depth_s: 1.67e-08, depth_limit: 128.0, task_s: 2.2e-08}
    recurrence_prefill: {fixed_s: 1.33e-05, compute_share: 0.779, bandwidth_share: 0.467, sharpness: 6.42,
      depth_s: 3.92e-08, depth_limit: 32900.0}
    recurrence_decode: {fixed_s: 5.43e-06, compute_share: 0.1, bandwidth_share: 0.429, sharpness: 1.5}
    experts: {fixed_s: 2.47e-05, compute_share: 0.645, bandwidth_share: 1.0, sharpness: 1.0, depth_s: 1.98e-09,
      depth_limit: 8000.0, task_s: 5.48e-08}
    experts_fp8: {fixed_s: 2.86e-05, compute_share: 0.308, bandwidth_share: 1.0, sharpness: 1.05, depth_s: 2.19e-09,
      depth_limit: 8000.0, task_s: 1.35e-07}
    experts_widened: {fixed_s: 4.26e-05, compute_share: 0.351, bandwidth_share: 0.66, sharpness: 1.0,
      depth_s: 7.37e-12, depth_limit: 8000.0, task_s: 1.77e-09}
    all_reduce: {fixed_s: 4.55e-06, compute_share: 0.999, bandwidth_share: 0.774, sharpness: 1.0, depth_s: 1.44e-12,
      depth_limit: 2590000.0}
    attention_prefill_selection: {fixed_s: 1.0e-05, compute_share: 1.0, bandwidth_share: 1.0, sharpness: 1.0,
      score_s: 8.26e-15, gather_s: 2.84e-10}
    attention_decode_selection: {fixed_s: 0.000129, compute_share: 1.0, bandwidth_share: 1.0, sharpness: 1.0,
      score_s: 5.5e-15, gather_s: 1.93e-12}
  engine: {launch_share: 0.784, step_s: 0.000941, layer_s: 0.0, sequence_s: 3.89e-06, activation_passes: 20.5}
  scheduler: {memory_share: 0.9, stall_share: 0.867, first_steps: 7.04, crowding: 0.0419}
  token_range: [0.75, 1.47]
  prefill_range: [0.57, 2.13]
  first_token_range: [0.64, 5.08]
