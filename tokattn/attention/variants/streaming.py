"""StreamingLLM (Xiao et al., 2024): sinks and a window, with positions counted within the cache.

No distance then exceeds the cache's size, however long the text runs past a model's trained length.
"""

from jaxtyping import Array, Bool, Int

from tokattn.attention.decorators import mask_variant
from tokattn.attention.mask import Keep


@mask_variant(keep=lambda window, first: Keep(last=window, first=first, renumbered=True), sees_all_kept=True)
def streaming(
    query: Int[Array, "..."], key: Int[Array, "..."], window: int = 512, first: int = 4
) -> Bool[Array, "..."]:
    return (key < first) | (query - key < window)
