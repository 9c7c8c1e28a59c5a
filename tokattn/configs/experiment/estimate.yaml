# @package _global_
defaults:
  - /model: llama-3.1-8b
  - /attention: native
  - /hardware: h100
  - _self_

_target_: tokattn.experiments.estimate.EXPERIMENT
about: Any model's parameters, memory and predicted times by formula, with no weights and no device

# The run is the product of these lists. An axis left null takes the plain setting below.
sweep:
  context: null
  batch: null
  concurrency: null
  d_model: null
  kv_heads: null
  kernel: null
  attention: null
  window: null
  dtype: null
  weight_format: null
  cache_dtype: null

context: null      # null: lengths up to the model's limit
batch: 1
d_model: null      # null: the model's own, as for the next two
kv_heads: null
window: null
kernel: auto       # changes peak memory only
dtype: null        # null: bfloat16, unless the hardware lacks it. Set alone, it is that of every weight
weight_format: null  # null: native, as the checkpoint is stored; or fp8, int8, int4, mxfp4, nvfp4
cache_dtype: null  # null: the same as dtype

mesh: {tensor: 1, expert: 1}  # the devices of one node, and the groups of them that divide the experts
concurrency: null      # requests that a server has at a time; context is then each one's prompt
new_tokens: null       # of each answer; null: 256
hourly_price_usd: 1.0  # of one device; prices scale in proportion

attention_settings: {}  # by variant, for sweeps over several: attention_settings.latent.kv_rank=64
