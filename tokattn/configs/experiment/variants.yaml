# @package _global_
defaults:
  - /base/sweep
  - _self_

_target_: tokattn.experiments.variants.EXPERIMENT
about: Attention variants' memory, cache and time, and the length from which each beats full attention

sweep:
  attention: [full, sliding, latent, top_blocks, snapkv, gated_delta]  # one of each kind

processes: {count: 1, index: 0, coordinator: null}  # for a mesh over several hosts
