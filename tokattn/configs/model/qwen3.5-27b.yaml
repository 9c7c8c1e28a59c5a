# A hybrid: three layers of gated DeltaNet to one of full attention. `config` has a config.json's keys.
name: qwen3.5-27b
config:
  model_type: qwen3_5_text
  vocab_size: 248320
  hidden_size: 5120
  num_hidden_layers: 64
  num_attention_heads: 24
  num_key_value_heads: 4
  head_dim: 256
  intermediate_size: 17408
  linear_num_key_heads: 16
  linear_num_value_heads: 48
  max_position_embeddings: 262144
  rope_theta: 10000000.0
