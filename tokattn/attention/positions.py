"""Where tokens stand in their sequence, and the schemes that tell the model so."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tokattn.theory.config import ModelConfig
from tokattn.theory.rope import RopeScaling


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Span:
    """The tokens of one call: row b holds `count[b]` real ones, from position `start[b]`, then padding."""

    start: Int[Array, "B"]
    count: Int[Array, "B"]
    width: int = field(metadata={"static": True})
    fresh: bool = field(metadata={"static": True})  # every row starts at 0, with nothing cached

    @staticmethod
    def whole(batch: int, width: int) -> "Span":
        return Span(jnp.zeros(batch, jnp.int32), jnp.full(batch, width, jnp.int32), width, fresh=True)

    @property
    def stop(self) -> Int[Array, "B"]:
        return self.start + self.count

    @property
    def positions(self) -> Int[Array, "#B T"]:
        offsets = jnp.arange(self.width)[None]
        return offsets if self.fresh else self.start[:, None] + offsets

    def last_of(self, x: Float[Array, "B T D"]) -> Float[Array, "B 1 D"]:
        return x if self.width == 1 else x[jnp.arange(len(x)), self.count - 1][:, None]

    @property
    def real(self) -> Bool[Array, "B T"]:
        return jnp.arange(self.width) < self.count[:, None]


def frequencies(size: int, theta: float, scaling: RopeScaling | None = None) -> Float[np.ndarray, "F"]:
    """Radians per position, for each pair of a vector's entries."""
    rates = theta ** -(np.arange(0, size, 2) / size)
    return (scaling.stretched(rates, theta) if scaling else rates).astype(np.float32)


def sinusoidal(positions: Int[Array, "*B"], size: int) -> Float[Array, "*B D"]:
    """The original Transformer's table: sines in the even entries, cosines in the odd."""
    angles = positions[..., None] * frequencies(size, 10_000.0)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(*positions.shape, -1)[..., :size]


def rotate(
    x: Float[Array, "B T N H"], positions: Int[Array, "#B T"], config: ModelConfig
) -> Float[Array, "B T N H"]:
    """RoPE, pairing entry i with entry i + H/2. Under any other scheme, x as it is."""
    if config.position != "rope":
        return x
    rates = rope_rates(x.shape[-1], config)
    angles = positions[..., None, None] * rates
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if config.rope_scaling and (magnitude := config.rope_scaling.magnitude) != 1:
        cos, sin = magnitude * cos, magnitude * sin
    # Without the barrier XLA recomputes the sines for every head.
    cos, sin = jax.lax.optimization_barrier((cos, sin))
    low, high, unrotated = jnp.split(x, [len(rates), 2 * len(rates)], axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, unrotated], -1).astype(x.dtype)


def rope_rates(head_dim: int, config: ModelConfig) -> Float[np.ndarray, "F"]:
    """Some models rotate only the first part of a head."""
    return frequencies(int(head_dim * config.details.rope_share), config.rope_theta, config.rope_scaling)


def alibi_slopes(config: ModelConfig) -> tuple[float, ...] | None:
    """Each head's penalty per token of distance (Press et al., 2022). None under any other scheme."""
    if config.position != "alibi":
        return None
    whole = 2 ** (config.heads.bit_length() - 1)
    # Heads beyond a power of two take the slopes halfway between the others'.
    steps = [*range(1, whole + 1), *(head + 0.5 for head in range(config.heads - whole))]
    return tuple(2 ** (-8 * step / whole) for step in steps)
