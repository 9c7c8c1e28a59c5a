"""DeepSeek-V4: a short window, and one cached entry for every 4 or 128 older tokens."""

from dataclasses import dataclass
from typing import Any

from tokattn.attention.kernels import Workload
from tokattn.attention.mask import Keep, Mask
from tokattn.attention.variant import Variant
from tokattn.errors import require_count
from tokattn.families.family import Family, Fields, expert_names, mlp_names
from tokattn.families.pieces import SLIDING, like_llama, on_every_layer, pattern_from, refuse
from tokattn.theory import blocks
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Choosing, Matrices, Matrix, token_flops, total_size


@dataclass(frozen=True, kw_only=True)
class Compressed(Variant):
    """All heads share one vector, which is both key and value. It is costed, not run."""

    window: int
    q_rank: int
    out_groups: int
    out_rank: int
    rate: int | None = None  # tokens to an older entry; None: there is only the window
    top: int | None = None  # the older entries that an index picks; None: all are read
    index_heads: int = 0
    index_dim: int = 0

    uses_kv_heads = False

    def __post_init__(self) -> None:
        require_count(
            window=self.window, q_lora_rank=self.q_rank, o_groups=self.out_groups, o_lora_rank=self.out_rank
        )
        require_count(
            **{name: size for name, size in (("rate", self.rate), ("top", self.top)) if size is not None}
        )

    @property
    def overlap(self) -> int:
        """Under an index, an entry also blends the group of tokens before its own."""
        return 2 if self.top else 1

    def _entry_sizes(self, config: ModelConfig) -> dict[str, int]:
        sizes = {"compressor": config.head_dim} if self.rate else {}
        return sizes | {"index_compressor": self.index_dim} if self.top else sizes

    def matrices(self, config: ModelConfig) -> Matrices:
        width, inner, narrow = config.d_model, config.heads * config.head_dim, self.out_groups * self.out_rank
        found = {
            "q_down": Matrix(self.q_rank, width),
            "q_up": Matrix(inner, self.q_rank),
            "kv_down": Matrix(config.head_dim, width),
            "out_down": Matrix(narrow, inner // self.out_groups),
            "out": Matrix(width, narrow),
        }
        for name, size in self._entry_sizes(config).items():
            found[name] = Matrix(2 * self.overlap * size, width)  # a value and a gate
        if self.top:
            found["index_queries"] = Matrix(self.index_heads * self.index_dim, self.q_rank)
            found["index_shares"] = Matrix(self.index_heads, width)
        return found

    def params(self, config: ModelConfig) -> int:
        norms_and_sinks = self.q_rank + config.head_dim + config.heads
        # Each compressor has a norm, and a bias for each place in a group.
        of_compressors = sum(self._entry_sizes(config).values()) * (1 + (self.rate or 0) * self.overlap)
        return total_size(self.matrices(config)) + norms_and_sinks + of_compressors

    def projection_flops(self, config: ModelConfig) -> int:
        return token_flops(self.matrices(config))

    def cache_heads(self, config: ModelConfig) -> int:
        return 1

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        recent = min(context, self.window) * blocks.vector_bytes(config.head_dim, config.stored_dtype)
        if not self.rate:
            return recent
        sizes = self._entry_sizes(config).values()
        older = -(-context // self.rate) * sum(
            blocks.vector_bytes(size, config.stored_dtype) for size in sizes
        )
        # The values and gates of the tokens that wait for their group to fill.
        waiting = self.overlap * self.rate * 2 * self.overlap * sum(sizes) * blocks.SCORE_BYTES
        return recent + older + waiting

    def _older_pairs(self, length: int) -> tuple[int, int]:
        """The older entries that a prompt's queries read, and those that they must rank."""
        if not (rate := self.rate):
            return 0, 0

        def finished(tokens: int) -> int:
            groups = tokens // rate
            return rate * blocks.causal_pairs(0, groups) - groups * (rate - 1 - tokens % rate)

        without_choice = min(length, (self.top + 1) * rate - 1) if self.top else length
        read = finished(without_choice) + (length - without_choice) * (self.top or 0)
        return read, finished(length) - finished(without_choice)

    def _work(self, start: int, stop: int) -> tuple[int, int]:
        (read, ranked), (read_before, ranked_before) = self._older_pairs(stop), self._older_pairs(start)
        return blocks.causal_pairs(start, stop, self.window) + read - read_before, ranked - ranked_before

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        read, choosing = self._work(start, stop)[0], self.choosing(config, start, stop)
        ranking = choosing.flops if choosing else 0
        return read * blocks.pair_flops(config.heads, config.head_dim, config.head_dim) + ranking

    def choosing(self, config: ModelConfig, start: int, stop: int) -> Choosing | None:
        read, ranked = self._work(start, stop)
        each_rank = 2 * self.index_heads * (self.index_dim + 1)
        return Choosing(ranked * each_rank, ranked, read) if self.top else None

    def cache_traffic_bytes(self, config: ModelConfig, start: int, stop: int) -> int:
        if start == 0:
            return self.cache_bytes(config, stop)
        read, ranked = self._work(stop - 1, stop)
        entry, key = (
            blocks.vector_bytes(size, config.stored_dtype) for size in (config.head_dim, self.index_dim)
        )
        return read * entry + ranked * key

    def token_entries(self, config: ModelConfig) -> tuple[int, int]:
        entries = (config.heads + 1) * config.head_dim + self.index_heads * self.index_dim
        return entries, entries

    def workload(self, config: ModelConfig, context: int) -> Workload:
        sizes = (context, context, config.heads, 1, config.head_dim, config.head_dim)
        return Workload(*sizes, config.dtype, Mask(Keep(self.window)), needs_log_total=True)


def deepseek_v4(config: Any) -> Fields:
    refuse(attention_bias=config.attention_bias, mlp_bias=config.mlp_bias)
    refuse(num_key_value_heads=config.num_key_value_heads != 1, n_shared_experts=config.n_shared_experts != 1)
    require_count(2, hc_mult=config.hc_mult)
    local = Compressed(
        window=config.sliding_window,
        q_rank=config.q_lora_rank,
        out_groups=config.o_groups,
        out_rank=config.o_lora_rank,
    )
    index = {
        "top": config.index_topk,
        "index_heads": config.index_n_heads,
        "index_dim": config.index_head_dim,
    }
    sparse, heavy = "compressed_sparse_attention", "heavily_compressed_attention"
    variants = {
        SLIDING: local,
        sparse: local(rate=config.compress_rates[sparse], **index),
        heavy: local(rate=config.compress_rates[heavy]),
    }
    return like_llama(
        config,
        pattern_from(config.layer_types, variants),
        experts=on_every_layer(config, shared_dim=config.moe_intermediate_size),
        residual_streams=config.hc_mult,
    )


NAMES = {
    "embedding": "embed|embed_tokens",
    "head": "head|lm_head",
    "attention.q_down": "attn.wq_a|self_attn.q_a_proj",
    "attention.q_up": "attn.wq_b|self_attn.q_b_proj",
    "attention.kv_down": "attn.wkv|self_attn.kv_proj",
    "attention.out_down": "attn.wo_a|self_attn.o_a_proj",
    "attention.out": "attn.wo_b|self_attn.o_b_proj",
    "attention.index_queries": "attn.indexer.wq_b|self_attn.compressor.indexer.q_b_proj",
    "mlp.router": "ffn.gate|mlp.gate",
    **expert_names("ffn.experts", "w1 w3 w2", stack="mlp.experts"),
    **mlp_names("mlp.shared", "ffn.shared_experts|mlp.shared_experts", "w1 w3 w2"),
}
FAMILIES = {"deepseek_v4": Family(deepseek_v4, NAMES)}
