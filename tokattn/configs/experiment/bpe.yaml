# @package _global_
_target_: tokattn.experiments.bpe.EXPERIMENT
about: Train byte-pair encoding on a text file, and watch it merge by merge

text_file: null  # what to train on; null: a short, model-written story
vocab_size: 512
unit: bytes      # or characters
text: null       # the sentence to follow through the merges; null: the file's first line
