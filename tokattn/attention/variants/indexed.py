"""DeepSeek sparse attention (V3.2, 2025): latent attention over the `top` tokens that a small index picks.

The index has a few narrow query heads, and one key a token. Scoring every key is still quadratic, but cheap.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tokattn.attention.decorators import selection_variant
from tokattn.attention.positions import rotate
from tokattn.attention.variants.latent import Latent
from tokattn.devices.matmul import project
from tokattn.errors import UserError, require_count
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Matrices, Matrix

Weights = dict[str, Array]
IndexQueries = tuple[
    Float[Array, "*B heads X"], Float[Array, "*B heads"]
]  # and each head's share of the rank


def index_weights(
    config: ModelConfig, rngs: nnx.Rngs, query_width: int, index_heads: int, index_dim: int
) -> Weights:
    def matrix(outputs: int, inputs: int) -> Float[Array, "O I"]:
        return jax.random.normal(rngs.params(), (outputs, inputs)) * inputs**-0.5

    return {
        "queries": matrix(index_heads * index_dim, query_width),
        "key": matrix(index_dim, config.d_model),
        "key_scale": jnp.ones(index_dim),
        "key_bias": jnp.zeros(index_dim),
        "shares": matrix(index_heads, config.d_model),
    }


def index(
    x: Float[Array, "B T D"],
    query_input: Float[Array, "B T Q"],
    positions: Int[Array, "#B T"],
    params: Weights,
    config: ModelConfig,
    index_heads: int,
    rope_dim: int,
) -> tuple[IndexQueries, Float[Array, "B T X"]]:
    def placed(heads: Float[Array, "B T N X"]) -> Float[Array, "B T N X"]:
        return jnp.concatenate([rotate(heads[..., :rope_dim], positions, config), heads[..., rope_dim:]], -1)

    queries = project(query_input, params["queries"]).reshape(*x.shape[:2], index_heads, -1)
    key = (
        jax.nn.standardize(project(x, params["key"]), epsilon=1e-6) * params["key_scale"] + params["key_bias"]
    )
    return (placed(queries), project(x, params["shares"])), placed(key[:, :, None])[:, :, 0]


@selection_variant(index=index, params=index_weights)
def indexer(
    queries: IndexQueries,
    keys: Float[Array, "S X"],
    top: int = 256,
    index_heads: int = 2,
    index_dim: int = 32,
    rope_dim: int = 32,
) -> Float[Array, "S"]:
    heads, shares = queries
    scores = jnp.dot(heads.astype(keys.dtype), keys.T, preferred_element_type=jnp.float32)
    return shares @ jax.nn.relu(scores)


@dataclass(frozen=True, repr=False)
class Indexed(Latent):
    def __post_init__(self) -> None:
        super().__post_init__()
        index_dim = self.settings["index_dim"]
        require_count(index_heads=self.settings["index_heads"], index_dim=index_dim)
        if index_dim < self.rope_dim:
            raise UserError(
                f"an index key holds its position, so index_dim must be at least rope_dim={self.rope_dim}"
            )

    @property
    def name(self) -> str:
        return "&".join(["indexed", *(part.name for part in self.parts if part is not self.selection)])

    def matrices(self, config: ModelConfig) -> Matrices:
        heads, size = self.settings["index_heads"], self.settings["index_dim"]
        return super().matrices(config) | {
            "index_queries": Matrix(heads * size, self.query_width(config)),
            "index_key": Matrix(size, config.d_model),
            "index_shares": Matrix(heads, config.d_model),
        }


indexed = Indexed(parts=indexer.parts)
