"""Attention by itself, on arrays."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tokattn.attention import kernels, pattern
from tokattn.attention.digests import jaxpr_digest
from tokattn.attention.positions import Span
from tokattn.attention.softmax import Attention, Inputs
from tokattn.attention.softmax_variant import Softmax
from tokattn.errors import UserError
from tokattn.theory.config import ModelConfig


def attend(
    q: Float[Array, "B T N H"],
    k: Float[Array, "B S K H"],
    v: Float[Array, "B S K V"],
    kernel: str = "auto",
    *,
    attention: Any = None,
    scale: float | None = None,
) -> Float[Array, "B T N V"]:
    """Causal attention. With fewer queries than keys, the queries are the last T tokens.

    `attention` is a variant with no weights of its own; the default is full. `scale` defaults to H ** -0.5.
    """
    _require_shapes(q, k, v)
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise UserError(f"q, k and v must share one floating dtype; got {q.dtype}, {k.dtype} and {v.dtype}")
    variants = pattern.resolve(attention or "full")
    variant = variants[0].with_mask_pinned() if len(variants) == 1 else None
    if type(variant) is not Softmax or any(part.has("params") or part.has("index") for part in variant.parts):
        raise UserError("attend takes one softmax variant with no weights of its own: others need a model")
    if variant.eviction and q.shape[1] < k.shape[1]:
        raise UserError(f"attention {variant.name} evicts by what every query saw: give as many as keys")
    if not variant.uses_kernel() and kernel != "auto":
        raise UserError(f"attention {variant.name} brings its own kernel: leave kernel out")
    if variant.mask_rule:
        variant.mask_rule.require_sound()
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    # A user's function may read a global, so its jaxpr is part of the key of the compiled program.
    traced = functools.partial(_attend, kernel=kernel, variant=variant, scale=scale)
    digest = jaxpr_digest(jax.make_jaxpr(traced)(q, k, v)) if variant.is_opaque else None
    return _compiled(q, k, v, kernel, variant, scale, digest)


def _require_shapes(q: Array, k: Array, v: Array) -> None:
    if q.ndim == k.ndim == v.ndim == 4 and q.size and v.size:
        batch, queries, heads, size = q.shape
        _, keys, kv_heads, _ = v.shape
        agree = k.shape == (batch, keys, kv_heads, size) and len(v) == batch
        if agree and queries <= keys and heads % kv_heads == 0:
            return
    raise UserError(
        "attend needs q [B, T, N, H], k [B, S, K, H] and v [B, S, K, V], with T ≤ S and K dividing N; "
        f"got {q.shape}, {k.shape} and {v.shape}"
    )


def _attend(q: Array, k: Array, v: Array, kernel: str, variant: Softmax, scale: float) -> Array:
    (batch, queries, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": size, "position": "none", "kernel": kernel}
    unused = dict.fromkeys(("vocab_size", "d_model", "layers", "mlp_dim"), 1)
    config = ModelConfig.of(name="attend", attention=(variant,), dtype=q.dtype.name, **shape, **unused)
    parts = variant.parts_for(config)
    codecs = (parts.codecs[0], dataclasses.replace(parts.codecs[1], size=v.shape[-1]))
    layer = Attention(dataclasses.replace(parts, codecs=codecs), config, nnx.Rngs(0))
    if queries < keys and (workload := variant.workload(config, keys)) and not workload.needs_log_total:
        positions = jnp.arange(keys)[None]
        scoring = layer.scoring(positions[:, -queries:], positions, scale)
        return kernels.run(kernel, q, codecs[0].rounded(k), codecs[1].rounded(v), scoring)
    padded = jnp.pad(q, [(0, 0), (keys - queries, 0), (0, 0), (0, 0)])
    out, _ = layer(Inputs(lambda positions: padded, (k, v), scale), Span.whole(batch, keys), None)
    return out[:, -queries:]


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _compiled(
    q: Array, k: Array, v: Array, kernel: str, variant: Softmax, scale: float, digest: str | None
) -> Array:
    return _attend(q, k, v, kernel, variant, scale)
