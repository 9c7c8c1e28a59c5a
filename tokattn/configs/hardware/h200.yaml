# Rates: NVIDIA H200 Tensor Core GPU datasheet, SXM. Its dense rates are the H100's.
# float32 runs as TF32.
# Memory, kind and L2: CUDA's device properties, as public logs show them. XLA's h200.txtpb differs, since it has
# the nominal 141 GiB and the H100's L2. The rest of `gpu`: that file, and cuda::arch_traits in NVIDIA's CCCL.
name: H200 SXM
memory_bytes: 150109880320
jax_memory_share: 0.75  # JAX's default on a GPU
bytes_per_s: 4800e9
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
