# @package _global_
defaults:
  - /base/sweep
  - override /model: small
  - _self_

_target_: tokattn.experiments.prefill_decode.EXPERIMENT
about: Why an output token costs more than an input token, over batch size

sweep:
  batch: [1, 4, 16, 64]

# The price and the ceilings are those of the whole device. Its large batches are slow, so it has fewer rounds.
timing: {threads: all, rounds: 4}

hourly_price_usd: 1.0  # of the device; costs scale in proportion
