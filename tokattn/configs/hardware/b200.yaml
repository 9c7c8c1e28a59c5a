# Rates: NVIDIA Blackwell datasheet, one GPU of an HGX B200.
# Its rates assume 2:4 sparsity, so they are halved here. float32 runs as TF32.
# Memory and `gpu`: XLA's description of the device, b200.txtpb in openxla/xla.
# blocks_per_core: cuda::arch_traits in NVIDIA's CCCL.
name: B200 HGX
memory_bytes: 191514411008
jax_memory_share: 0.75  # JAX's default on a GPU
bytes_per_s: 7700e9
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
