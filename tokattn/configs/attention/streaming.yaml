_target_: tokattn.attention.variants.streaming.streaming
window: 512
first: 4
