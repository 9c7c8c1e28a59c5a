"""A query sees its own block, the `local - 1` blocks before it, and every `stride`-th block from the start.

That is about 1/stride of full attention's work, so still quadratic. The cache keeps every token.
"""

from jaxtyping import Array, Bool, Int

from tokattn.attention.mask_variant import mask_variant
from tokattn.errors import require_count
from tokattn.theory.blocks import causal_pairs


def pairs(length: int, block: int, local: int, stride: int) -> int:
    def earlier(count: int) -> int:
        """The whole blocks that each of the first `count` blocks sees, summed."""
        laps, rest = divmod(max(count - local, 0), stride)
        return causal_pairs(0, count, local) - count + stride * causal_pairs(0, laps) + rest * (laps + 1)

    whole, rest = divmod(length, block)
    own = whole * causal_pairs(0, block) + causal_pairs(0, rest)
    return own + block * ((block - rest) * earlier(whole) + rest * earlier(whole + 1))


@mask_variant(pairs=pairs)
def block_sparse(
    query: Int[Array, "..."], key: Int[Array, "..."], block: int = 256, local: int = 2, stride: int = 8
) -> Bool[Array, "..."]:
    require_count(block=block, local=local, stride=stride)
    return (query // block - key // block < local) | (key // block % stride == 0)
