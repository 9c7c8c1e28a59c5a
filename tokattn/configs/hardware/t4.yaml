# Rates: NVIDIA's T4 Tensor Core GPU specifications. It has no bfloat16 or TF32 units.
# Memory: CUDA's total under driver 580, as public logs show it. `gpu`: published outputs of CUDA's deviceQuery.
# The limits of a core: cuda::arch_traits in NVIDIA's CCCL.
name: T4
memory_bytes: 15637086208
jax_memory_share: 0.75  # JAX's default on a GPU
bytes_per_s: 320e9
link_bytes_per_s: 16e9  # PCIe 3, each way
flops_per_s: {float16: 65e12, float32: 8.1e12, int8: 130e12}
gpu:
  kind: Tesla T4
  capability: 75
  cores: 40
  fpus_per_core: 64
  threads_per_core: 1024
  blocks_per_core: 16
  shared_bytes_per_core: 65536
  shared_bytes_per_block: 65536
  l2_bytes: 4194304
  clock_hz: 1.59e9
timing: a100  # nothing was measured on it, so it borrows those constants
