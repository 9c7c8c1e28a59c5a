# @package _global_
defaults:
  - /base/sweep
  - _self_

_target_: tokattn.experiments.context_sweep.EXPERIMENT
about: Attention memory, KV cache, prefill and decode time as the context grows

sweep:
  kernel: [naive, blockwise]

processes: {count: 1, index: 0, coordinator: null}  # for a mesh over several hosts
