# @package _global_
_target_: tokattn.experiments.claims.EXPERIMENT
about: Published claims about a token's cost, each judged on the other experiments' rows

corpus: null  # public parallel text for the language claims: ntrex (a download) or a folder
folders: []   # result folders to reuse, or an earlier claims folder
only: null    # names of runs; null: every claim

# Each is an experiment and its overrides, and gets a folder of this name.
runs:
  memory_table: memory_table dtype=bfloat16
  # OctoCoder's layers and heads. The 15 GB cache is not allocated.
  octocoder: >-
    kv_cache model.name=octocoder model.layers=40 model.heads=48 model.d_model=6144 sweep.kv_heads=[48,1]
    sweep.context=[1000,4000,16000] batch=1 dtype=bfloat16 cache_dtype=bfloat16 checkpoint=null
    limits.memory_bytes=1e9
  context_sweep: context_sweep
  # So narrow a model that attention leads at these lengths.
  decoding: decoding model=micro sweep.context=[2048,4096,8192]
  prefill_decode: prefill_decode context=256 batch=1
  serving: serving context=2048 sweep.concurrency=[1,64,256]
  bill: bill other_model=claude-haiku-4-5
  inflated_bill: bill other_model=claude-opus-4-7 token_inflation=1.35
  prefix_cache: prefix_cache shares=[] scenarios=[timestamp_first,timestamp_last,one_token]
  embedding: embedding model=tiny
  tokenizers: tokenizers tokenizers=[cl100k_base,o200k_base]
  # GPT-2's limit is short enough to try many facts at it.
  context_quality: >-
    context_quality checkpoint=openai-community/gpt2 fact.attention=[full] fact.context=[128,1024]
    fact.trials=12 position=rope train.steps=300

# A tolerance is in the claim's unit. docs/claims.md gives the rule behind each.
claims:
  scores_1k: &scores
    claim: One layer's attention scores take 50 MB at 1,000 tokens
    source: &hugging_face Hugging Face, "Optimizing LLMs for speed and memory"
    published: 50e6
    tolerance: 12.5e6
    unit: bytes
    run: memory_table
    figure: memory_table.png
    columns: [scores_predicted_bytes]
    where: {context: 1000, <<: &forty_heads {heads: 40, dtype: bfloat16, batch: 1, kernel: naive}}
    remark: by its own formula
  scores_16k:
    <<: *scores
    claim: They take 19 GB at 16,000 tokens
    published: 19e9
    tolerance: 4.75e9
    where: {context: 16000, <<: *forty_heads}
    remark: by its own formula; 19 is right in GiB
  scores_100k:
    <<: *scores
    claim: They take almost 1 TB at 100,000 tokens
    published: 1e12
    tolerance: 0.25e12
    where: {context: 100000, <<: *forty_heads}

  octocoder_cache: &octocoder
    claim: OctoCoder's KV cache is 15 GB at 16,000 tokens
    source: *hugging_face
    published: 15e9
    tolerance: 3.75e9
    unit: bytes
    run: octocoder
    figure: kv_cache.png
    columns: [kv_predicted_bytes]
    where: {kv_heads: 48, <<: &at_16k {model: octocoder, context: 16000, batch: 1, cache_dtype: bfloat16}}
    remark: by formula
  octocoder_one_head:
    <<: *octocoder
    claim: With one KV head it is under 400 MB
    published: 400e6
    tolerance: 0
    test: under
    columns: [kv_measured_bytes]
    where: {kv_heads: 1, <<: *at_16k}
    remark: real buffers

  attention_memory: &growth
    claim: Twice the context takes four times attention's memory
    source: often said
    published: 2
    tolerance: 0.3
    unit: exponent
    run: context_sweep
    figure: memory.png
    reading: exponent
    columns: [attention_measured_bytes]
    where: {attention: full, kernel: naive}
  attention_time:
    <<: *growth
    claim: Twice the context takes four times attention's time
    figure: time.png
    columns: [attention_s]
    where: {attention: full, kernel: blockwise}
  whole_model:
    <<: *growth
    claim: The whole model is not quadratic
    test: under
    figure: time.png
    reading: overall_exponent
    columns: [prefill_s]
    where: {attention: full, kernel: blockwise}
  cache_growth:
    <<: *growth
    claim: The KV cache grows linearly
    published: 1
    columns: [kv_measured_bytes]
    where: {attention: full, kernel: blockwise}
  naive_step:
    <<: *growth
    claim: Without a cache a decode step is O(n²)
    run: decoding
    figure: decoding.png
    reading: step_exponent
    columns: []
    where: {attention: full, decoding: naive}
  cached_step:
    <<: *growth
    claim: With a cache it is O(n)
    published: 1
    run: decoding
    figure: decoding.png
    reading: step_exponent
    columns: []
    where: {attention: full, decoding: cached}

  prefill_bound: &bound
    claim: Prefill is compute-bound
    source: Databricks, "LLM Inference Performance Engineering"
    published: 1
    tolerance: 1
    test: over
    unit: ratio
    run: prefill_decode
    figure: prefill_decode.png
    reading: leading_share
    columns: [prefill_compute_share, prefill_bandwidth_share]
    where: {batch: 1, context: 256, decoding: cached}
    remark: its share of peak compute, against that of peak bandwidth
  decode_bound:
    <<: *bound
    claim: Decoding is bandwidth-bound
    columns: [decode_bandwidth_share, decode_compute_share]
    remark: its share of peak bandwidth, against that of peak compute

  opus_output: &price
    claim: Opus's output costs 5 times its input
    source: &prices Anthropic, its price list
    published: 5
    tolerance: 0.001
    unit: ratio
    run: inflated_bill
    figure: prices.md
    reading: price_ratio
    columns: [claude-opus-4-7, output_usd]
  haiku_output:
    <<: *price
    claim: Haiku's output costs 5 times its input
    run: bill
    columns: [claude-haiku-4-5, output_usd]
  output_cost_1: &output_cost
    claim: Output also costs a server 5 times what input does, for one request at a time
    source: inferred, from Anthropic's price list
    published: 5
    tolerance: 1.25
    unit: ratio
    run: serving
    figure: output_to_input.png
    columns: [output_to_input_ratio]
    where: {concurrency: 1, context: 2048}
    remark: predicted for a GPU server, not measured
  output_cost_64:
    <<: *output_cost
    claim: Output also costs a server 5 times what input does, for 64 at a time
    where: {concurrency: 64, context: 2048}
  output_cost_256:
    <<: *output_cost
    claim: Output also costs a server 5 times what input does, for 256 at a time
    where: {concurrency: 256, context: 2048}
  cache_read:
    <<: *price
    claim: A cache read costs 0.1 times input
    published: 0.1
    columns: [claude-opus-4-7, cache_read_usd]
  cache_write:
    <<: *price
    claim: A 5-minute cache write costs 1.25 times input
    published: 1.25
    columns: [claude-opus-4-7, cache_write_usd]
  cache_write_1h:
    <<: *price
    claim: A 1-hour cache write costs 2 times input
    published: 2
    columns: [claude-opus-4-7, cache_write_1h_usd]

  changed_token_first_layer: &changed
    claim: One changed token changes every later K and V, in the first layer
    source: often said
    published: 1
    tolerance: 0
    unit: share
    run: prefix_cache
    figure: movement.png
    reading: moved_share
    columns: [first]
    where: {scenario: one_token, attention: full}
  changed_token_later_layers:
    <<: *changed
    claim: One changed token changes every later K and V, past the first layer
    columns: [later]
  leading_timestamp:
    <<: *changed
    claim: A leading timestamp voids the prompt cache
    published: 0
    figure: scenarios.png
    reading: value
    columns: [cache_read_tokens]
    where: {scenario: timestamp_first, attention: full}
    against: {where: {scenario: timestamp_last, attention: full}}
    remark: tokens read, against a timestamp at the end

  order_unmasked: &order
    claim: Without positions, unmasked attention cannot tell word order
    source: often said
    published: 0
    tolerance: 1e-5
    unit: share
    run: embedding
    figure: order.png
    reading: order_change
    columns: [no positions and no mask]
  order_causal:
    <<: *order
    claim: Without positions, causal attention cannot tell word order
    columns: [no positions but a causal mask]

  o200k_en: &o200k
    claim: o200k needs 1.1 times fewer tokens than cl100k in English
    source: OpenAI, "Hello GPT-4o"
    published: 1.1
    tolerance: 0.05
    unit: ratio
    run: tokenizers
    figure: languages.png
    reading: on_public_text
    columns: [gain_ratio]
    where: {language: en, <<: &gain {tokenizer: o200k_base, gain_over: cl100k_base}}
    remark: OpenAI's figure is of one sample sentence, and is right for it
  o200k_zh:
    <<: *o200k
    claim: o200k needs 1.4 times fewer tokens than cl100k in Chinese
    published: 1.4
    tolerance: 0.1
    where: {language: zh, <<: *gain}
  o200k_ja:
    <<: *o200k
    claim: o200k needs 1.4 times fewer tokens than cl100k in Japanese
    published: 1.4
    tolerance: 0.1
    where: {language: ja, <<: *gain}
  o200k_ko:
    <<: *o200k
    claim: o200k needs 1.7 times fewer tokens than cl100k in Korean
    published: 1.7
    tolerance: 0.175
    where: {language: ko, <<: *gain}
  o200k_hi:
    <<: *o200k
    claim: o200k needs 2.9 times fewer tokens than cl100k in Hindi
    published: 2.9
    tolerance: 0.475
    where: {language: hi, <<: *gain}
  cl100k_hi: &cl100k
    <<: *o200k
    claim: Under cl100k Hindi takes 5 times English's tokens
    source: Yennie Jun, "All languages are NOT created (tokenized) equal"
    published: 5
    tolerance: 1.25
    columns: [english_ratio]
    remark: ""
    where: {language: hi, tokenizer: cl100k_base}
  cl100k_bn:
    <<: *cl100k
    claim: Under cl100k Bengali takes 5 times English's tokens
    where: {language: bn, tokenizer: cl100k_base}
  cl100k_my:
    <<: *cl100k
    claim: Under cl100k Burmese takes over 10 times English's tokens
    published: 10
    tolerance: 0
    test: over
    where: {language: my, tokenizer: cl100k_base}

  new_tokenizer:
    claim: A new tokenizer makes up to 35% more tokens
    source: &opus Anthropic, on Opus 4.7
    published: 1.35
    tolerance: 0
    test: under
    unit: ratio
    remark: that tokenizer is not public
  new_tokenizer_bill:
    claim: 35% more tokens raise the bill as much at the same rate
    source: *opus
    published: 1.35
    tolerance: 0.0875
    unit: ratio
    run: inflated_bill
    figure: cost.png
    reading: total
    columns: [cost_usd]
    where: {trace: null, tokenizer: four_bytes, prices: {}, min_tokens: {}, token_inflation: 1.35}
    against:
      run: bill
      where: {trace: null, tokenizer: four_bytes, prices: {}, min_tokens: {}, token_inflation: 1}
    remark: a generated conversation, with its counts scaled

  accuracy:
    claim: Accuracy falls as the context nears its limit
    source: often said
    published: 0
    tolerance: 0.1
    test: over
    unit: share
    run: context_quality
    figure: planted_fact.png
    reading: recall_drop
    where: {test: fact, attention: full}
    remark: ours is the fall, on one easy task
