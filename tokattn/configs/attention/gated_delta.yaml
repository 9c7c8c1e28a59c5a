_target_: tokattn.attention.variants.gated_delta.GatedDelta
key_heads: null    # null: as many as value_heads
value_heads: null  # null: the model's heads
key_dim: null      # null: the head size
value_dim: null
taps: 4
chunk: 64
