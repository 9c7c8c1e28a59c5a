"""A query sees the last `window` tokens, its own among them. The cache is a ring of that size."""

from jaxtyping import Array, Bool, Int

from tokattn.attention.decorators import mask_variant
from tokattn.attention.mask import Keep


@mask_variant(keep=lambda window: Keep(last=window), sees_all_kept=True)
def sliding(query: Int[Array, "..."], key: Int[Array, "..."], window: int = 512) -> Bool[Array, "..."]:
    return query - key < window
