"""A prompt's attention over a mesh. Sequences and heads need no communication; tokens go round a ring."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PyTree

from tokattn.attention import mesh
from tokattn.attention.heads import merge
from tokattn.attention.kernels import blockwise
from tokattn.attention.scoring import Scoring


def ring(
    q: Float[Array, "B T N H"], k: Float[Array, "B T K H"], v: Float[Array, "B T K V"], scoring: Scoring
) -> Float[Array, "B T N V"]:
    """Ring attention (Liu et al., 2023): queries stay, and every device's keys and values visit."""
    devices, own = jax.lax.axis_size("sequence"), jax.lax.axis_index("sequence")
    offsets = jnp.arange(q.shape[1])[None]
    results = []
    for turn in range(devices):
        if turn:
            k, v = jax.lax.ppermute((k, v), "sequence", [(i, (i + 1) % devices) for i in range(devices)])
        starts = own * q.shape[1], (own - turn) % devices * q.shape[1]
        part = dataclasses.replace(
            scoring, queries=starts[0] + offsets, keys=starts[1] + offsets, aligned=False
        )
        results.append(blockwise.with_log_total(q, k, v, part))
    out, _ = functools.reduce(merge, results)
    return out.astype(q.dtype)


def over_mesh(
    attend: Callable[..., Array],
    q: Float[Array, "B T N H"],
    k: Float[Array, "B T K H"],
    v: Float[Array, "B T K V"],
    scoring: Scoring,
) -> Float[Array, "B T N V"]:
    length, devices = q.shape[1], mesh.size("sequence")
    # Added tokens lie in every real query's future.
    q, k, v = (jnp.pad(x, [(0, 0), (0, -length % devices), (0, 0), (0, 0)]) for x in (q, k, v))
    # ALiBi and score functions number all the heads, so under them the heads stay together.
    layout = mesh.spec(k.shape, "data", "sequence", "tensor" if scoring.is_plain else None)

    def one_device(q: Array, k: Array, v: Array, params: PyTree) -> Array:
        positions = jnp.arange(q.shape[1])[None]
        return (ring if devices > 1 else attend)(
            q, k, v, dataclasses.replace(scoring, queries=positions, keys=positions, params=params)
        )

    layouts = (layout, layout, layout, PartitionSpec())
    sharded = jax.shard_map(one_device, in_specs=layouts, out_specs=layout, check_vma=False)
    return sharded(q, k, v, scoring.params)[:, :length]
