# Experts stored in MXFP4, and a window on every other layer. `config` has a config.json's keys.
name: gpt-oss-120b
config:
  model_type: gpt_oss
  vocab_size: 201088
  hidden_size: 2880
  num_hidden_layers: 36
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  sliding_window: 128
  intermediate_size: 2880
  num_local_experts: 128
  num_experts_per_tok: 4
  quantization_config: {quant_method: mxfp4}
