"""MoBA (Lu et al., 2025): a query reads its own block, and those whose mean key it matches best.

Query heads that share a KV head choose together, as in NSA, so that the chosen blocks are read once.
"""

from jaxtyping import Array, Float

from tokattn.attention.decorators import selection_variant


@selection_variant(summary=lambda keys: keys.mean(0))
def top_blocks(
    queries: Float[Array, "G H"], summaries: Float[Array, "blocks H"], block: int = 128, top: int = 8
) -> Float[Array, "blocks"]:
    return summaries @ queries.sum(0)
