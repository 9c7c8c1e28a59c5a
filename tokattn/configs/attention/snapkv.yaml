_target_: tokattn.attention.variants.snapkv.snapkv
budget: 512   # tokens for each KV head
observed: 64  # the prompt's last queries, which vote
pool: 7
