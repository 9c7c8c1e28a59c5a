"""A selection: each query reads only the `top` blocks of keys that a function ranks highest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from tokattn.attention.mask import HIDDEN, Mask
from tokattn.attention.part import Part
from tokattn.errors import UserError
from tokattn.theory.blocks import causal_pairs
from tokattn.theory.config import ModelConfig

NO_CHOICE = -1


class Selection(Part):
    kind = "selection"
    inputs = ("queries", "summaries")
    counts = ("block", "top")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_setting("top")
        if self.has("index") and (self.block > 1 or self.has("summary")):
            raise UserError(
                f"attention {self.name} has an index, which ranks single keys: drop block and summary"
            )

    @property
    def block(self) -> int:
        return self.settings.get("block", 1)

    @property
    def top(self) -> int:
        return self.settings["top"]

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block)

    def summarise(self, keys: Float[Array, "*B S H"]) -> Float[Array, "*B blocks X"]:
        """That of a block that is not yet whole means nothing, and is never used."""
        padding = [(0, 0)] * (keys.ndim - 2) + [(0, -keys.shape[-2] % self.block), (0, 0)]
        blocks = jnp.pad(keys, padding).reshape(-1, self.block, keys.shape[-1])

        def one(block: Float[Array, "block H"]) -> Float[Array, "X"]:
            return jnp.ravel(self.call(block, helper="summary")) if self.has("summary") else block.mean(0)

        summaries = jax.vmap(one)(blocks.astype(jnp.float32)).astype(keys.dtype)
        return summaries.reshape(*keys.shape[:-2], -1, summaries.shape[-1])

    def index(
        self,
        x: Float[Array, "B T D"],
        query_input: Float[Array, "B T _"] | None,
        positions: Int[Array, "#B T"],
        params: PyTree,
        config: ModelConfig,
    ) -> tuple[PyTree, Float[Array, "B T X"]]:
        offered = {"query_input": query_input, "positions": positions, "params": params, "config": config}
        queries, keys = self.call(x, helper="index", **offered)
        self.require_shape(keys, (*x.shape[:2], jnp.shape(keys)[-1]), "one index key for each token")
        return queries, keys.astype(x.dtype)

    def rank(
        self, queries: PyTree, summaries: Float[Array, "blocks X"], params: PyTree
    ) -> Float[Array, "blocks"]:
        if not self.has("index"):  # an index has a key for every token, so a wider copy would be large
            queries, summaries = jax.tree.map(lambda x: x.astype(jnp.float32), (queries, summaries))
        ranks = self.call(queries, summaries, params=params)
        self.require_shape(ranks, (len(summaries),), "one number for each summary")
        return jnp.clip(ranks.astype(jnp.float32), HIDDEN, -HIDDEN)

    def choose(
        self, ranks: Float[Array, "blocks"], position: Int[Array, ""], mask: Mask
    ) -> Int[Array, "top"]:
        """The blocks that one query reads. If it has too few, the rest are one past the last.

        If a rank was NaN they are all `NO_CHOICE`, and the query's output is NaN too.
        """
        blocks, own = jnp.arange(len(ranks)), position // self.block
        if self.block > 1:  # the summary of its own block would tell it about the future
            ranks = jnp.where(blocks == own, jnp.inf, ranks)
        is_open = blocks <= own
        if mask != Mask():
            is_open = mask(position, jnp.arange(len(ranks) * self.block)).reshape(len(ranks), -1).any(1)
        ranks = jnp.where(is_open, ranks, -jnp.inf)
        best, chosen = jax.lax.top_k(ranks, min(self.top, len(ranks)))
        return jnp.where(jnp.isnan(ranks).any(), NO_CHOICE, jnp.where(best > -jnp.inf, chosen, len(ranks)))

    def pairs(self, length: int) -> int:
        """Of a prompt: each query reads its own block so far, and up to `top - 1` whole ones."""
        whole, rest = divmod(length, self.block)
        own = whole * causal_pairs(0, self.block) + causal_pairs(0, rest)
        earlier = self.block * (causal_pairs(0, whole, self.top) - whole) + rest * min(whole, self.top - 1)
        return own + self.block * earlier

    def rankings(self, length: int) -> int:
        """The summaries that a prompt's queries must rank. One with `top` blocks or fewer has no choice."""
        whole, rest = divmod(length, self.block)
        if self.block == 1:
            return causal_pairs(min(self.top, length), length)
        if whole < self.top:
            return 0
        return self.block * causal_pairs(self.top - 1, whole - 1) + rest * whole
