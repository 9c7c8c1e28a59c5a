"""A mask as a picture."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from tokattn.attention import pattern
from tokattn.attention.mask_rule import MaskRule
from tokattn.errors import UserError, require_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PIXELS = 128


def density(rule: MaskRule, length: int) -> Float[np.ndarray, "P P"]:
    """The share of query-key pairs that is seen in each pixel."""
    pixels = np.array_split(np.arange(length, dtype=np.int32), min(length, PIXELS))
    keys: Any = np.arange(length, dtype=np.int32)[None]
    starts, sizes = [pixel[0] for pixel in pixels], np.array([len(pixel) for pixel in pixels])
    mask = rule.mask
    by_key = [np.asarray(mask(queries[:, None], keys)).mean(0) for queries in pixels]  # type: ignore[arg-type]
    return np.add.reduceat(np.stack(by_key), starts, axis=1) / sizes


def draw(ax: "Axes", shares: Float[np.ndarray, "P P"], length: int, title: str) -> None:
    # The root keeps a thin stripe, such as the sinks, from fading away.
    ax.imshow(
        np.sqrt(shares), cmap="Blues", vmin=0, vmax=1.1, extent=(0, length, length, 0), interpolation="none"
    )
    ax.set_title(title, fontsize=10, loc="left", parse_math=False)
    ax.set(xlabel="key", ylabel="query")
    ax.grid(False)


def plot_mask(attention: Any, length: int = 2048) -> "Figure":
    from matplotlib.figure import Figure

    require_count(length=length)
    variants = pattern.resolve(attention)
    if len(variants) != 1 or not (rule := variants[0].mask_rule):
        raise UserError("plot_mask takes one mask variant")
    figure = Figure(figsize=(4, 4), layout="constrained")
    draw(figure.add_subplot(), density(rule, length), length, repr(rule))
    return figure
