# @package _global_
defaults:
  - /base/training
  - override /model: micro
  - _self_

_target_: tokattn.experiments.context_quality.EXPERIMENT
about: Loss past the trained length, and a real model's recall of a planted fact

# Loss by position: a model for each position scheme.
data: python-docs
sweep:
  position: [sinusoidal, rope, alibi, none]
train:
  steps: 1000
test_factor: 4  # how many times the trained length it is tested to

# Recall of a planted fact.
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct  # null: download nothing, and leave this part out
fact:
  attention: [full, sliding, sinks]
  window: 256
  context: [192, 512, 1024]
  depth: [0.0, 0.5, 0.9]
  trials: 4
