# @package _global_
_target_: tokattn.experiments.bill.EXPERIMENT
about: What a log of API requests costs, why the prompt cache missed, and what it could have cost

trace: null      # a JSON Lines file; null: a generated agent conversation
tokenizer: null  # for requests without usage; null: o200k_base, or four_bytes for the generated conversation
token_inflation: 1.0  # 1.35: a tokenizer that makes 35% more tokens, at the same rates
other_model: claude-haiku-4-5  # the what-if; null: none
timezone: null   # of times that state none, such as UTC or Europe/Paris

# By model. +prices.MODEL.input=3 is in dollars a million tokens, as are cache_read, cache_write,
# cache_write_1h and output. For a name with a dot, write '+prices={gpt-5.5:{input:4}}'.
prices: {}
min_tokens: {}
