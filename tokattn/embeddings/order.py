"""What the first layer's attention can tell about order and distance, with positions and without."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from tokattn.attention.positions import alibi_slopes
from tokattn.embeddings.vectors import stages, with_position

if TYPE_CHECKING:
    from tokattn.model.transformer import Transformer

STARTS = (0, 10, 100, 1000)
DISTANCES = 32


def attended(model: "Transformer", ids: Int[np.ndarray, "T"], causal: bool) -> Float[np.ndarray, "T NH"]:
    """The heads' outputs. The engine's kernels are all causal, so this one is written out."""
    config, positions = model.config, np.arange(len(ids))
    found, distance = stages(model, ids, positions), positions[:, None] - positions
    slopes, outputs = alibi_slopes(config) or [0.0] * config.heads, []
    for head, slope in enumerate(slopes):
        shared = head // (config.heads // config.kv_heads)
        scores = found.q[:, head].astype(float) @ found.k[:, shared].T * config.score_scale(config.head_dim)
        scores = np.where(causal & (distance < 0), -np.inf, scores - slope * abs(distance))
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        outputs.append(weights / weights.sum(-1, keepdims=True) @ found.v[:, shared])
    return np.concatenate(outputs, -1)


def order_change(model: "Transformer", ids: Sequence[int], causal: bool = False) -> Float[np.ndarray, "T"]:
    """How far each token's output moves, as a share of its length, when the first token is put last."""
    before = attended(model, np.array(ids), causal)
    after = np.roll(attended(model, np.roll(ids, -1), causal), 1, axis=0)
    return np.linalg.norm(after - before, axis=-1) / np.linalg.norm(before, axis=-1)


def scores_by_distance(model: "Transformer", position: str, query: int, key: int) -> Float[np.ndarray, "S D"]:
    """The first head's score, with the key token at each of `STARTS` and the query token 0, 1, ... later."""
    model, rows = with_position(model, position), []
    for start in STARTS:
        found = stages(model, np.array([key, *[query] * DISTANCES]), start + np.r_[0, :DISTANCES])
        rows.append(found.q[1:, 0] @ found.k[0, 0] * model.config.score_scale(model.config.head_dim))
    return np.array(rows)
