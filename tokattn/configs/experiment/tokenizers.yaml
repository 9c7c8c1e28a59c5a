# @package _global_
defaults:
  - /model: llama-3.1-8b  # whose KV cache and attention the tokens are costed on
  - _self_

_target_: tokattn.experiments.tokenizers.EXPERIMENT
about: Tokens and their cost for the same meaning in different languages

corpus: sample  # a folder of line-aligned LANGUAGE.txt files, ntrex (a download), or sample (model-written)
tokenizers: [gpt2, cl100k_base, o200k_base]  # each one's gain is over the one before it
english: null   # the language that ratios are to; null: en, eng or english
input_per_million_usd: 5.0
dtype: bfloat16
