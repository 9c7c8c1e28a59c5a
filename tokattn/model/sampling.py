"""From logits to the next token."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from tokattn.errors import UserError, require_count, require_seed


def _number(name: str, value: Any) -> float:
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise UserError(f"{name}={value!r} must be a number")
    return float(value)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """Greedy without a key. Seed, temperature and top_p are data, so changing them compiles nothing."""

    key: Key[Array, ""] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = field(default=None, metadata={"static": True})

    @staticmethod
    def of(temperature: float | None, top_k: int | None, top_p: float | None, seed: int) -> "Sampler":
        heat = 0.0 if temperature is None else _number("temperature", temperature)
        if not 0 <= heat < math.inf:
            raise UserError(f"temperature={temperature} must be 0 (greedy) or more, and finite")
        if top_p is not None and not 0 < (top_p := _number("top_p", top_p)) <= 1:
            raise UserError(f"top_p={top_p} must be above 0 and at most 1")
        if top_k is not None:
            require_count(top_k=top_k)
        require_seed(seed)
        if heat > 0:  # beyond these bounds float32 would make it 0 or infinite, and no choice changes
            return Sampler(
                jax.random.key(np.uint32(seed)), min(max(heat, 1e-30), 1e30), top_p, top_k and int(top_k)
            )
        if top_k or top_p:
            raise UserError("top_k and top_p apply only to sampling: set a temperature above 0")
        return Sampler()

    def __call__(self, logits: Float[Array, "B V"], step: Int[Array, ""]) -> Int[Array, "B"]:
        if self.key is None or self.temperature is None:
            return logits.argmax(-1).astype(jnp.int32)
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_k is not None or self.top_p is not None:
            best = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))[0]
            if self.top_p is not None:
                shares = jax.nn.softmax(best)
                is_kept = (shares.cumsum(-1) - shares < self.top_p).at[:, 0].set(True)
                best = jnp.where(is_kept, best, jnp.inf)
            logits = jnp.where(logits >= best.min(-1, keepdims=True), logits, -jnp.inf)
        return jax.random.categorical(jax.random.fold_in(self.key, step), logits).astype(jnp.int32)
