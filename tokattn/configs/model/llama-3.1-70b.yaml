name: llama-3.1-70b
vocab_size: 128256
d_model: 8192
layers: 80
heads: 64
kv_heads: 8
mlp_dim: 28672
max_context: 131072
rope_theta: 500000.0
rope_scaling: {factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_context: 8192}
