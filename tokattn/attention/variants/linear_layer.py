"""The layer that `linear.py` builds. Flax is slow to import, and the formulas there need none."""

from flax import nnx
from jaxtyping import Array, Float

from tokattn.attention.positions import Span
from tokattn.attention.projections import Projections
from tokattn.attention.variants.linear import State, empty_state, mix
from tokattn.theory.config import ModelConfig


class LinearAttention(Projections):
    def __init__(self, config: ModelConfig, chunk: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.chunk = chunk

    def init_cache(self, batch: int, capacity: int) -> State:
        return empty_state(self.config, batch)

    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: State | None
    ) -> tuple[Float[Array, "B T D"], State | None]:
        state = cache or empty_state(self.config, len(x))
        heads, state = mix(*self.split(x), span, state, self.chunk, self.config)
        return self.merge(heads), cache and state
