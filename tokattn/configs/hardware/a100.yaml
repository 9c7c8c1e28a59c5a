# Rates: NVIDIA A100 Tensor Core GPU datasheet, 80GB SXM, dense rates. float32 runs as TF32.
# Memory and `gpu`: XLA's description of the device, a100_sxm_80.txtpb in openxla/xla.
# blocks_per_core: cuda::arch_traits in NVIDIA's CCCL.
name: A100 SXM
memory_bytes: 85100068864
jax_memory_share: 0.75  # JAX's default on a GPU
bytes_per_s: 2039e9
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
