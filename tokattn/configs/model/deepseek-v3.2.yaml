# Sparse: experts stored in FP8, and latent attention over 2,048 tokens. `config` has a config.json's keys.
name: deepseek-v3.2
config:
  model_type: deepseek_v32
  vocab_size: 129280
  hidden_size: 7168
  num_hidden_layers: 61
  num_attention_heads: 128
  num_key_value_heads: 128
  head_dim: 64
  kv_lora_rank: 512
  q_lora_rank: 1536
  index_topk: 2048
  intermediate_size: 18432
  moe_intermediate_size: 2048
  n_routed_experts: 256
  num_experts_per_tok: 8
  max_position_embeddings: 163840
  quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}
