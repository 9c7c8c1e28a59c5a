"""Every query sees its whole past. The cache grows by one key and one value a token."""

from jaxtyping import Array, Bool, Int

from tokattn.attention.decorators import mask_variant


@mask_variant(sees_all_kept=True)
def full(query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
    return key <= query
