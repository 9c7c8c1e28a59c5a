_target_: tokattn.attention.variants.h2o.h2o
budget: 512  # tokens for each KV head
