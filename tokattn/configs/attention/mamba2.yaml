_target_: tokattn.attention.variants.mamba2.Mamba2
value_heads: null  # null: the model's heads
value_dim: null    # null: the head size
state_dim: null    # null: the head size
groups: 1
taps: 4
chunk: 64
