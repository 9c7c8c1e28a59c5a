# @package _global_
defaults:
  - /base/training
  - override /model: micro
  - _self_

_target_: tokattn.experiments.quality.EXPERIMENT
about: Recall accuracy against cache bytes and decode time, for every variant

sweep:
  attention: [full, sliding, sinks, block_sparse, latent, linear]
  seed: [0, 1, 2]

timing: {threads: all}  # most of the run is training

# Scaled down with the context of 64.
attention_settings:
  sliding: {window: 16}
  sinks: {window: 16}
  block_sparse: {block: 8, stride: 4}
  streaming: {window: 16}
  top_blocks: {block: 8, top: 2}
  h2o: {budget: 16}
  latent: {kv_rank: 24, rope_dim: 8}
