_target_: tokattn.attention.variants.indexed.indexed
top: 256  # tokens
index_heads: 2
index_dim: 32
# These are latent attention's.
kv_rank: 128
q_rank: null
rope_dim: 32
key_dim: null
value_dim: null
