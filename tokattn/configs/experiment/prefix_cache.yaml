# @package _global_
defaults:
  - /base/sweep
  - _self_

_target_: tokattn.experiments.prefix_cache.EXPERIMENT
about: Time to first token and FLOPs when a prompt's start is already cached, and what voids it

# Each is a second request after a first. The shares of the prompt that the two have in common:
shares: [0, 0.25, 0.5, 0.75, 0.95, 1]
scenarios:
  - timestamp_first
  - timestamp_last
  - changed_tool
  - changed_system
  - changed_message
  - renewed
  - expired
  - under_minimum
  - one_token  # the heat map

read_price_ratio: 0.1  # what a price list asks for a cached token, to set beside the measurements

cache:
  block_tokens: 16
  state_tokens: 256
  min_tokens: 64
  ttl_s: 300
