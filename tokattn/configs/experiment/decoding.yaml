# @package _global_
defaults:
  - /base/sweep
  - _self_

_target_: tokattn.experiments.decoding.EXPERIMENT
about: Recomputing the text at every step against reading a KV cache

sweep:
  decoding: [cached, naive]
