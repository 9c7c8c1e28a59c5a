# @package _global_
defaults:
  - /base/sweep
  - override /model: llama-2-13b
  - _self_

_target_: tokattn.experiments.memory_table.EXPERIMENT
about: "Hugging Face's table of attention memory: published, by formula, compiled and measured"

sweep:
  context: [1000, 16000, 100000]
  kernel: [naive, xla, blockwise]
dtype: null  # null: bfloat16, or float16 on a GPU that has no bfloat16

# Rows that would take more are compiled but not run. null: about a second's work on the device.
max_measured_flops: null
