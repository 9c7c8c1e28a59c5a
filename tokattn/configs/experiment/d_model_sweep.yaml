# @package _global_
defaults:
  - /base/sweep
  - _self_

_target_: tokattn.experiments.d_model_sweep.EXPERIMENT
about: Parameters, memory and time as the model widens, and where attention takes over

sweep:
  d_model: [128, 256, 512, 1024]
  position: [sinusoidal, rope]
context: 1024
