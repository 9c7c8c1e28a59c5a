# Dense, with full attention on every layer.
name: qwen3-32b
vocab_size: 151936
d_model: 5120
layers: 64
heads: 64
kv_heads: 8
head_dim: 128
mlp_dim: 25600
qk_norm: true
norm_eps: 1.0e-6
max_context: 40960
rope_theta: 1000000.0
