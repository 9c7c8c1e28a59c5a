# @package _global_
# The settings of every experiment that measures a model on a device.
defaults:
  - /model: tiny
  - /attention: native
  - /hardware: null  # with hardware=NAME, rows also get the times that its constants predict
  - _self_

# The run is the product of these lists. An axis left null takes the plain setting below.
sweep:
  context: null
  batch: null
  d_model: null
  kv_heads: null
  kernel: null
  attention: null
  window: null
  position: null
  dtype: null
  cache_dtype: null
  decoding: null
  seed: null

# A plain setting pins its axis.
context: null      # null: lengths that suit the device
batch: 1
d_model: null      # null: the model's own, as for the next three
kv_heads: null
window: null
position: null
kernel: auto
dtype: null        # null: float32 on a CPU, bfloat16 on an accelerator, float16 on a GPU without it
cache_dtype: null  # null: the same as dtype
decoding: cached
seed: 0

attention_settings: {}  # by variant, for sweeps over several: attention_settings.latent.kv_rank=64

target: null     # a GPU to compile for, such as h100; nothing is then run or measured
training: false  # also measure a training step's time and memory
profile: false   # also save a trace of one prefill and decode, under traces/
new_tokens: 16  # decode steps in each timed sample

mesh: {data: 1, tensor: 1, sequence: 1}  # devices along each axis

timing:
  repeats: 3    # the fewest samples; every round takes at least one
  seconds: 0.3  # more are taken until the median is steady or this is spent
  rounds: 6     # passes over the sweep that share those seconds; error bars are how far they differ
  threads: null # on a CPU, a number or all; null: 1, which repeats best
  drift: null   # a share by which to widen the error bars, if you know of changes slower than a run

limits:
  timeout_s: 600      # for one point, or the check of one variant
  memory_bytes: null  # null: what the device has free
  isolate: null       # null: use a worker process, unless this one already holds an accelerator
