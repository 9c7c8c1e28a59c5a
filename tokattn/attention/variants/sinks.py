"""A window, plus the first few tokens, on which trained models park their spare attention.

Tokens keep their positions in the text, so unlike under `streaming`, a sink grows ever more distant.
"""

from jaxtyping import Array, Bool, Int

from tokattn.attention.decorators import mask_variant
from tokattn.attention.mask import Keep


@mask_variant(keep=lambda window, first: Keep(last=window, first=first), sees_all_kept=True)
def sinks(
    query: Int[Array, "..."], key: Int[Array, "..."], window: int = 512, first: int = 4
) -> Bool[Array, "..."]:
    return (key < first) | (query - key < window)
