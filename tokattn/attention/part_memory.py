"""What a prompt holds under a selection, an eviction rule or renumbered sinks: a model of XLA's buffers."""

from tokattn.attention import sparse
from tokattn.attention.kernels import Workload
from tokattn.attention.part_costs import Ranking
from tokattn.attention.selection import Selection
from tokattn.attention.softmax import Parts
from tokattn.theory.blocks import SCORE_BYTES
from tokattn.theory.chip import CPU, Chip
from tokattn.theory.config import ModelConfig

RANK_BYTES = 12  # a rank, and about two numbers on the way to it


def with_sinks_apart(by_kernel: int, workload: Workload, chip: Chip) -> int:
    """The sinks' own output is float32. An accelerator holds at least four outputs' worth in all."""
    if chip == CPU:
        return by_kernel + workload.output_bytes // workload.item_bytes * SCORE_BYTES
    return max(by_kernel, 4 * workload.output_bytes)


def without_kernel(
    parts: Parts, ranking: Ranking | None, config: ModelConfig, context: int, batch: int, chip: Chip
) -> int:
    """What attention adds to one sequence's inputs."""
    if parts.eviction and parts.eviction.acts_at_each_token(prompt=True):
        return eviction_bytes(parts, config, context, batch, chip)
    assert parts.selection and ranking
    return selection_bytes(parts.selection, ranking, parts, config, context, chip)


def whole_layer(
    attention: int, parts: Parts, config: ModelConfig, context: int, batch: int, chip: Chip
) -> int | None:
    """None where the layer holds what any other does."""
    if parts.eviction and parts.eviction.acts_on_prompt:
        observed = parts.eviction.settings["observed"]
        return max(attention, batch * voting_bytes(parts, config, context, observed, chip))
    if parts.selection and parts.selection.block == 1:  # its inputs stay as they are until it is done
        inputs, _ = entries(parts, config, context)
        return attention + batch * inputs * config.item_bytes
    return None


def entries(parts: Parts, config: ModelConfig, context: int) -> tuple[int, int]:
    """The entries of one sequence's Q, K and V, and of its output."""
    stored = parts.kv_heads * sum(codec.size for codec in parts.codecs)
    queries, output = (config.heads * parts.codecs[which].size for which in (0, -1))
    return context * (queries + stored), context * output


def eviction_bytes(parts: Parts, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
    """What one sequence's prompt adds to its inputs. They are copied, to put the tokens first."""
    inputs, output = entries(parts, config, context)
    copies = inputs + output if chip == CPU else inputs if batch > 1 else 0
    return (copies + output) * config.item_bytes


def voting_bytes(parts: Parts, config: ModelConfig, context: int, observed: int, chip: Chip) -> int:
    """All that a layer holds while a prompt's last queries vote."""
    scores = config.heads * min(observed, context) * context
    return sum(entries(parts, config, context)) * config.item_bytes + scores * SCORE_BYTES * (
        2 if chip == CPU else 1
    )


def selection_bytes(
    selection: Selection, ranking: Ranking, parts: Parts, config: ModelConfig, context: int, chip: Chip
) -> int:
    """What one sequence's prompt adds to its inputs: the choices, the output, and one turn of a loop."""
    inputs, output = entries(parts, config, context)
    group, size, blocks = config.heads // parts.kv_heads, parts.codecs[0].size, selection.blocks(context)
    key_bytes = sum(codec.size for codec in parts.codecs) * config.item_bytes
    score_bytes = SCORE_BYTES + (SCORE_BYTES if chip == CPU else config.item_bytes)
    top = min(selection.top, blocks)
    chosen = context * (parts.kv_heads * top + ranking.index_entries) * SCORE_BYTES
    if tile := sparse.tile_size(selection, context, context):
        tiles = context // tile + blocks + 1
        turn = sparse.at_once(tiles, selection.block * (tile * group + 2 * size), chip)
        one_turn = parts.kv_heads * turn * selection.block * (key_bytes + tile * group * score_bytes)
        by_tile = output * tiles * tile // context if turn < tiles else 0
        return chosen + one_turn + inputs * config.item_bytes + (output + by_tile) * SCORE_BYTES
    keys = top * selection.block
    reading = sparse.at_once(context, keys * size, chip) * keys * (key_bytes + group * score_bytes)
    choosing = sparse.at_once(context, blocks * selection.block, chip) * blocks * RANK_BYTES
    copied = output + context * config.heads * size  # the loop reads its queries from a copy
    return chosen + max(parts.kv_heads * reading, ranking.rows * choosing) + copied * config.item_bytes
