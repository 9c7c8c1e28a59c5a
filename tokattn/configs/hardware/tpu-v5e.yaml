# Rates: Google Cloud's "TPU v5e" page, one chip. Some editions of it give 800 GiB/s, which is 5% more.
# JAX multiplies float32 at bfloat16's precision by default, and so at its rate.
# Memory: hbm_capacity_bytes in JAX's tpu_info.
name: TPU v5e
memory_bytes: 17.2e9
jax_memory_share: 0.983  # public logs of memory_stats() show a bytes_limit of 16,909,332,480
bytes_per_s: 819e9
link_bytes_per_s: 200e9  # ICI, each way
flops_per_s: {bfloat16: 197e12, float32: 197e12, int8: 393e12}
timing: a100  # nothing was measured on it, so it borrows those constants
