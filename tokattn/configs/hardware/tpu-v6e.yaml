# Rates: Google Cloud's "TPU v6e" page, one chip.
# JAX multiplies float32 at bfloat16's precision by default, and so at its rate.
# Memory: hbm_capacity_bytes in JAX's tpu_info.
name: TPU v6e
memory_bytes: 34.4e9
jax_memory_share: 0.975  # public logs show a limit of 33,550,237,696 bytes, which XLA prints as 31.25G
bytes_per_s: 1638e9
link_bytes_per_s: 400e9  # ICI, each way
flops_per_s: {bfloat16: 918e12, float32: 918e12, int8: 1836e12}
timing: h100  # nothing was measured on it, so it borrows those constants
