"""The standard attention layer: multi-head, grouped or multi-query, under any mask."""

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from tokattn.attention import kernels
from tokattn.attention.cache import TokenStore
from tokattn.attention.mask import Mask, View
from tokattn.attention.positions import Span, alibi_slopes, rotate
from tokattn.attention.projections import Projections
from tokattn.theory.config import ModelConfig

KeysAndValues = tuple[TokenStore, TokenStore]


def attend_span(
    q: Float[Array, "B T N H"],
    k: Float[Array, "B S K H"],
    v: Float[Array, "B S K V"],
    keys: Int[Array, "#B S"],
    span: Span,
    mask: Mask,
    scale: float,
    config: ModelConfig,
) -> Float[Array, "B T N V"]:
    """The span's queries over keys at the positions `keys`, on the configured kernel."""
    view = View(span.positions, keys, mask, scale, alibi_slopes(config), aligned=span.fresh)
    decoding = span.width == 1 and not span.fresh
    return kernels.run(kernels.DECODE_KERNEL if decoding else config.kernel, q, k, v, view)


class SoftmaxAttention(Projections):
    def __init__(self, config: ModelConfig, mask: Mask, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.mask = mask

    def init_cache(self, batch: int, capacity: int) -> KeysAndValues:
        config = self.config
        layout = (batch, capacity, config.kv_heads, config.head_dim, config.stored_dtype, self.mask.keep)
        return TokenStore.empty(*layout), TokenStore.empty(*layout)

    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: KeysAndValues | None
    ) -> tuple[Float[Array, "B T D"], KeysAndValues | None]:
        config, keys = self.config, span.positions
        q, k, v = self.split(x)
        q, k = rotate(q, span.positions, config), rotate(k, span.positions, config)
        if cache is not None:
            with jax.named_scope("cache"):
                k, keys, key_store = cache[0].extend(k, span)
                v, _, value_store = cache[1].extend(v, span)
            cache = key_store, value_store
        return self.merge(attend_span(q, k, v, keys, span, self.mask, config.head_dim**-0.5, config)), cache
