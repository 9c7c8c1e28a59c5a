"""MiniMax-M2, and M3, which reads only the blocks of keys that an index picks."""

import functools
from dataclasses import dataclass
from typing import Any

from tokattn.attention.kernels import Workload
from tokattn.attention.softmax_variant import Softmax
from tokattn.attention.variant import Projected
from tokattn.attention.variants.full import full
from tokattn.attention.variants.top_blocks import top_blocks
from tokattn.errors import require_count
from tokattn.families.family import Family, Fields, mlp_names
from tokattn.families.mistral import EXPERT_NAMES
from tokattn.families.pieces import FULL, dense_layers, like_llama, on_every_layer, pattern_from, refuse
from tokattn.theory import blocks
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Matrices, Matrix, total_size


@dataclass(frozen=True, kw_only=True)
class IndexedBlocks(Projected):
    """A block ranks as its best token does, and each token has one small index key. It is costed, not run."""

    block: int
    top: int
    index_heads: int
    index_dim: int

    def __post_init__(self) -> None:
        require_count(**self.settings)

    @property
    def name(self) -> str:
        return "indexed_blocks"

    @functools.cached_property
    def _reading(self) -> Softmax:
        return top_blocks(block=self.block, top=self.top)

    def _index_matrices(self, config: ModelConfig) -> Matrices:
        queries = Matrix(self.index_heads * self.index_dim, config.d_model)
        return {"index_queries": queries, "index_key": Matrix(self.index_dim, config.d_model)}

    def matrices(self, config: ModelConfig) -> Matrices:
        return super().matrices(config) | self._index_matrices(config)

    def params(self, config: ModelConfig) -> int:
        return super().params(config) + total_size(self._index_matrices(config)) + 2 * self.index_dim

    def _bytes(self, config: ModelConfig, tokens: int, index_keys: int) -> int:
        return full.cache_bytes(config, tokens) + index_keys * blocks.vector_bytes(
            self.index_dim, config.stored_dtype
        )

    def _ranked(self, start: int, stop: int) -> int:
        """A query with no more than `top` blocks behind it has no choice to make."""
        return blocks.causal_pairs(min(max(start, self.top * self.block), stop), stop)

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        return self._bytes(config, context, context)

    def cache_traffic_bytes(self, config: ModelConfig, start: int, stop: int) -> int:
        if start == 0:
            return self.cache_bytes(config, stop)
        return self._bytes(config, self._reading.pairs(stop - 1, stop), self._ranked(stop - 1, stop))

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        reading = self._reading.pairs(start, stop) * blocks.pair_flops(
            config.heads, config.head_dim, config.head_dim
        )
        return reading + self._ranked(start, stop) * 2 * self.index_heads * self.index_dim

    def workload(self, config: ModelConfig, context: int) -> Workload | None:
        return full.workload(config, context)


def minimax_m2(config: Any) -> Fields:
    refuse(shared_intermediate_size=getattr(config, "shared_intermediate_size", 0))
    refuse(qk_norm_type=getattr(config, "qk_norm_type", "per_layer") != "per_layer")
    return like_llama(config, wide_qk_norm=True, experts=on_every_layer(config))


def minimax_m3(config: Any) -> Fields:
    refuse(attention_output_gate=getattr(config, "attention_output_gate", False))
    refuse(qk_norm_type=getattr(config, "qk_norm_type", "per_head") != "per_head")
    sparse = IndexedBlocks(
        block=config.index_block_size,
        top=config.index_topk_blocks,
        index_heads=config.index_n_heads,
        index_dim=config.index_head_dim,
    )
    dense = dense_layers(config.mlp_layer_types)
    return like_llama(
        config,
        pattern_from(config.layer_types, {FULL: full, "indexed_attention": sparse}),
        qk_norm=True,
        mlp_dim=config.dense_intermediate_size,
        experts=on_every_layer(config, shared_dim=config.shared_intermediate_size, dense_layers=dense),
    )


M3_NAMES = {
    **EXPERT_NAMES,
    **mlp_names("mlp.shared", "block_sparse_moe.shared_experts|mlp.shared_experts"),
    "attention.index_queries": "self_attn.index_q_proj|self_attn.indexer.q_proj",
    "attention.index_key": "self_attn.index_k_proj|self_attn.indexer.k_proj",
}
FAMILIES = {
    "minimax_m2": Family(minimax_m2, EXPERT_NAMES),
    "minimax_m3_vl_text": Family(minimax_m3, M3_NAMES),
}
WRAPPERS = ("minimax_m3_vl",)
