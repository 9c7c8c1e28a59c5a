# @package _global_
defaults:
  - /model: hub  # without a model.source, GPT-2's trained weights
  - _self_

_target_: tokattn.experiments.embedding.EXPERIMENT
about: From text to tokens, IDs, embedding rows and positions, up to the model's input

text: null       # null: a short example
text_file: null  # for text that is awkward in a shell
tokenizer: null  # null: the checkpoint's own, or bytes for random weights
position: null   # learned, sinusoidal, rope, alibi or none; null: the model's own
seed: 0          # of random weights
