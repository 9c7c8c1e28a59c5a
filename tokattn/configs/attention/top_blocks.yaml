_target_: tokattn.attention.variants.top_blocks.top_blocks
block: 128
top: 8  # blocks, a query's own among them
