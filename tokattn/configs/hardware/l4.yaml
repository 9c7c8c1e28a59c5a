# Rates: NVIDIA L4 Tensor Core GPU datasheet.
# Its rates assume 2:4 sparsity, so they are halved here. float32 runs as TF32.
# Memory and `gpu`: a published output of CUDA's deviceQuery, with ECC on.
# The limits of a core: cuda::arch_traits in NVIDIA's CCCL.
name: L4
memory_bytes: 23612293120
jax_memory_share: 0.75  # JAX's default on a GPU
bytes_per_s: 300e9
link_bytes_per_s: 32e9  # PCIe 4, each way
flops_per_s: {bfloat16: 121e12, float16: 121e12, float32: 60e12, fp8: 242.5e12, int8: 242.5e12}
gpu:
  kind: NVIDIA L4
  capability: 89
  cores: 58
  fpus_per_core: 128
  threads_per_core: 1536
  blocks_per_core: 24
  shared_bytes_per_core: 102400
  shared_bytes_per_block: 101376
  l2_bytes: 50331648
  clock_hz: 2.04e9
timing: a100  # nothing was measured on it, so it borrows those constants
