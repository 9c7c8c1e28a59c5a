"""A query sees its own block, the `local - 1` blocks before it, and every `stride`-th block from the start.

That is about 1/stride of full attention's work, so still quadratic. The cache keeps every token.
"""

from jaxtyping import Array, Bool, Int

from tokattn.attention.mask_rule import MaskRule
from tokattn.attention.softmax_variant import Softmax
from tokattn.errors import require_count
from tokattn.theory.blocks import causal_pairs, quadratic_sum


def prompt_pairs(length: int, block: int, local: int, stride: int) -> int:
    def earlier(count: int) -> int:
        """The whole blocks that each of the first `count` blocks sees, summed."""
        laps, rest = divmod(max(count - local, 0), stride)
        return causal_pairs(0, count, local) - count + stride * causal_pairs(0, laps) + rest * (laps + 1)

    whole, rest = divmod(length, block)
    own = whole * causal_pairs(0, block) + causal_pairs(0, rest)
    return own + block * ((block - rest) * earlier(whole) + rest * earlier(whole + 1))


def shorter_prompts_pairs(length: int, block: int, local: int, stride: int) -> int:
    """The pairs of a prompt of each length below this one, summed."""

    def ending_in(index: int, count: int = block) -> int:
        """Those of the first `count` lengths in one block, over which pairs are quadratic."""
        lengths = range(index * block, index * block + count)
        return quadratic_sum(lambda n: prompt_pairs(n, block, local, stride), lengths)

    # The sums are quadratic in turn: over the first `local` blocks, then over blocks a stride apart.
    whole, rest = divmod(length, block)
    early, late = range(whole)[:local], range(whole)[local:]
    runs = [early, *(late[offset::stride] for offset in range(min(stride, len(late))))]
    return sum(quadratic_sum(ending_in, run) for run in runs) + ending_in(whole, rest)


class BlockSparse(MaskRule):
    """Formulas in place of the counts that another mask makes on the device."""

    def pairs(self, start: int, stop: int) -> int:
        return prompt_pairs(stop, **self.settings) - prompt_pairs(start, **self.settings)

    def summed_pairs(self, lengths: range) -> int:
        too_short = shorter_prompts_pairs(lengths.start, **self.settings)
        return shorter_prompts_pairs(lengths.stop, **self.settings) - too_short

    def keys_seen(self, start: int, stop: int) -> int:
        block, local, stride = (self.settings[name] for name in ("block", "local", "stride"))
        # Some query sees each key from the first query's local blocks on. Before those, only strided ones.
        distant = max(start // block - local + 1, 0)
        strided = len(range(0, distant, stride))
        return stop - (distant - strided) * block


@lambda function: Softmax(parts=(BlockSparse.of(function),))
def block_sparse(
    query: Int[Array, "..."], key: Int[Array, "..."], block: int = 256, local: int = 2, stride: int = 8
) -> Bool[Array, "..."]:
    require_count(block=block, local=local, stride=stride)
    return (query // block - key // block < local) | (key // block % stride == 0)
