"""The two matmuls of attention. Query heads that share a KV head are stacked, so K and V are read once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tokattn.devices.matmul import batched

# An output over some of the keys, and the log of its softmax's denominator.
Partial = tuple[Float[Array, "*B V"], Float[Array, "*B 1"]]


def merge(first: Partial, second: Partial) -> Partial:
    """The attention over both sets of keys."""
    log_total = jnp.logaddexp(first[1], second[1])
    return first[0] * jnp.exp(first[1] - log_total) + second[0] * jnp.exp(second[1] - log_total), log_total


def stack(x: Float[Array, "B N T X"], kv_heads: int) -> Float[Array, "BK GT X"]:
    return x.reshape(len(x) * kv_heads, -1, x.shape[-1])


def by_head(x: Float[Array, "B S K X"]) -> Float[Array, "BK S X"]:
    return stack(x.swapaxes(1, 2), x.shape[2])


def blank_like(q: Float[Array, "*B H"], size: int) -> Float[Array, "*B size"]:
    """A buffer for a loop to overwrite. If it were zeros, XLA would make every layer's at the very start."""
    return jnp.broadcast_to(jax.lax.stop_gradient(q[..., :1]), (*q.shape[:-1], size))


def products(q: Float[Array, "B N T H"], k: Float[Array, "B S K H"]) -> Float[Array, "B N T S"]:
    return batched("kth,ksh->kts", stack(q, k.shape[2]), by_head(k)).reshape(*q.shape[:3], -1)


def mix(weights: Float[Array, "B N T S"], v: Float[Array, "B S K V"]) -> Float[Array, "B N T V"]:
    stacked = stack(weights.astype(v.dtype), v.shape[2])
    return batched("kts,ksv->ktv", stacked, by_head(v)).reshape(*weights.shape[:3], -1)
