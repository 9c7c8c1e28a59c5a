# @package _global_
defaults:
  - /base/training
  - override /model: micro
  - _self_

_target_: tokattn.experiments.train.EXPERIMENT
about: Train on a text file or a recall task, with checkpoints that resume exactly
