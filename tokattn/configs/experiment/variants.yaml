# @package _global_
defaults:
  - /base/sweep
  - _self_

_target_: tokattn.experiments.variants.EXPERIMENT
about: Every attention variant's memory, cache and time as the context grows

sweep:
  attention: [full, sliding, sinks, block_sparse, latent, linear]

processes: {count: 1, index: 0, coordinator: null}  # for a mesh over several hosts
