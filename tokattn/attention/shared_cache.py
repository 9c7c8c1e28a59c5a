"""Layers that share one cache. Gemma 4's last layers have queries alone, and read an earlier layer's keys."""

import functools

from jaxtyping import Array, Float, PyTree

from tokattn.attention.positions import Span, rotate
from tokattn.attention.softmax import Inputs, SoftmaxAttention, Stores, Visible


class Lender(SoftmaxAttention):
    """Beside its cache it returns what its queries saw, some of which a ring has dropped by then."""

    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: Stores | None
    ) -> tuple[Float[Array, "B T D"], tuple[Stores | None, Visible]]:
        inputs = self.inputs(x, span)
        visible, cache = self.attend.extend(inputs.vectors, span, cache)
        return self.merge(self.attend.by_kernel(inputs, span, visible, cache), x), (cache, visible)


class Borrower(SoftmaxAttention):
    """In place of a cache it is given what its lender saw."""

    def init_cache(self, batch: int, capacity: int) -> PyTree:
        return ()

    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: Visible | None
    ) -> tuple[Float[Array, "B T D"], PyTree]:
        assert cache
        config, q = self.config, self.fused_heads(x)
        queries = functools.partial(rotate, self.q_norm(q) if config.qk_norm else q, config=config)
        inputs = Inputs(queries, (), config.score_scale(config.head_dim))
        return self.merge(self.attend.by_kernel(inputs, span, cache, None), x), ()
