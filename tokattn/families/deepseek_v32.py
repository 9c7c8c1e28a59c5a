"""DeepSeek-V3.2 and GLM-5: latent attention over the tokens that an index picks."""

from dataclasses import dataclass
from typing import Any

from tokattn.attention.variants.indexed import Indexed, indexed
from tokattn.attention.variants.latent import Latent
from tokattn.families.deepseek import experts_of
from tokattn.families.family import Family, Fields
from tokattn.families.pieces import latent_of, pattern_from, refuse, with_latent
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Matrices


@dataclass(frozen=True, repr=False)
class ReusedIndex(Indexed):
    """It reads the tokens that an earlier layer chose, so it has no index to run or to cache."""

    @property
    def name(self) -> str:
        return "reused_index"

    def __repr__(self) -> str:
        return f"ReusedIndex({super().__repr__()})"

    ranks = False

    def matrices(self, config: ModelConfig) -> Matrices:
        return Latent.matrices(self, config)

    def part_params(self, config: ModelConfig) -> int:
        return 0


def deepseek_v32(config: Any) -> Fields:
    sizes = {
        "top": config.index_topk,
        "index_heads": config.index_n_heads,
        "index_dim": config.index_head_dim,
    }
    own = indexed(**latent_of(config).settings, **sizes)
    refuse(**{f"layer type {kind}": kind != "indexed_attention" for kind in config.layer_types})
    kinds = getattr(config, "indexer_types", None) or ["full"]
    attention = pattern_from(kinds, {"full": own, "shared": ReusedIndex(**own.own_settings, parts=own.parts)})
    return with_latent(config, attention=attention, experts=experts_of(config))


FAMILIES = {"deepseek_v32": Family(deepseek_v32), "glm_moe_dsa": Family(deepseek_v32)}
