# Rates: NVIDIA H100 Tensor Core GPU datasheet and architecture whitepaper, SXM5, dense rates.
# float32 runs as TF32.
# Memory and `gpu`: XLA's description of the device, h100_sxm.txtpb in openxla/xla.
# blocks_per_core: cuda::arch_traits in NVIDIA's CCCL.
name: H100 SXM
memory_bytes: 84942979072
jax_memory_share: 0.75  # JAX's default on a GPU
bytes_per_s: 3350e9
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
