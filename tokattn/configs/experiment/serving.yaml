# @package _global_
defaults:
  - estimate
  - override /model: llama-3.1-70b
  - _self_

about: A server's predicted speed and prices as concurrency grows, and why output costs more than input

sweep:
  context: [512, 2048, 8192, 32768]
  concurrency: [1, 4, 16, 64, 256]

weight_format: fp8
cache_dtype: fp8
mesh: {tensor: 4}
new_tokens: 1024
