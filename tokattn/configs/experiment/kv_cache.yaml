# @package _global_
defaults:
  - /base/sweep
  - _self_

_target_: tokattn.experiments.kv_cache.EXPERIMENT
about: KV-cache bytes by context, batch, KV heads and dtype, and what 8 bits cost in accuracy

sweep:
  context: [256, 1024, 4096, 16384]
  batch: [1, 8]
  cache_dtype: [float32, bfloat16, int8]
  # kv_heads: multi-head, grouped and multi-query, unless set
kernel: blockwise  # for the logit error, alike on every device

# Where the model has random weights, the logit error is taken on these. null: download nothing.
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
