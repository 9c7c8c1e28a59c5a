"""The one suite that every variant must pass before its numbers mean anything."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PyTree

from tokattn.attention import kernels, pattern
from tokattn.attention.counting import count_pairs
from tokattn.attention.mask import Mask
from tokattn.attention.mask_variant import MaskVariant
from tokattn.attention.positions import Span
from tokattn.attention.variant import Variant
from tokattn.devices import memory, platform
from tokattn.errors import Unsupported, UserError, first_line
from tokattn.model.source import build_config
from tokattn.theory.config import ModelConfig

SMALL = {"vocab_size": 1, "d_model": 32, "layers": 1, "heads": 4, "kv_heads": 2, "mlp_dim": 1}
SHORTEST, LONGEST = 301, 4099  # odd, and more than one block of the blockwise kernel
TOLERANCE = 1e-3  # of the largest output


class BrokenVariant(UserError):
    """A variant that fails the conformance suite."""


class Trial:
    """One layer of a variant on two random sequences. Each check yields what it finds wrong."""

    def __init__(self, variant: Variant, config: ModelConfig, length: int) -> None:
        self.variant, self.config, self.length = variant, config, length
        # JAX keeps a function's traces, with the globals that a layer read then. A new partial has none.
        self.call, self.whole, self.steps, self.gradients = (
            jax.jit(functools.partial(function)) for function in (_call, _whole, _steps, _gradients)
        )
        self.layer = variant.build(config, nnx.Rngs(0))
        self.x = np.random.default_rng(0).standard_normal((2, length, config.d_model), np.float32)
        self.expected = np.asarray(self.whole(self.layer, self.x))

    def first_wrong(self, out: Any, start: int = 0) -> str | None:
        """Where `out` leaves the uncached output from `start` on."""
        expected = self.expected[:, start : start + out.shape[1]]
        error = np.abs(np.asarray(out) - expected).max((0, 2))
        wrong = np.flatnonzero(~(error <= TOLERANCE * np.abs(self.expected).max()))
        return f"at position {start + wrong[0]}, by {error[wrong[0]]:.2g}" if len(wrong) else None

    def mask(self) -> Iterator[str]:
        if isinstance(variant := self.variant, MaskVariant):
            # The cache's far edge may lie past the length that is run, so look there too.
            edge = variant.keep.size if variant.keep else 0
            early = list(_mask_faults(variant, 0, self.length))
            yield from early or _mask_faults(variant, edge, edge + 8)

    def causality(self) -> Iterator[str]:
        for cut in (1, self.length // 2, self.length - 1):
            changed = np.concatenate([self.x[:, :cut], -3 * self.x[::-1, cut:]], 1)
            if wrong := self.first_wrong(np.asarray(self.whole(self.layer, changed))[:, :cut]):
                yield f"changing the tokens from {cut} on changes the output {wrong}"
                return

    def cached_equals_uncached(self) -> Iterator[str]:
        prompt = 5
        out, cache = self.call(
            self.layer, self.x[:, :prompt], Span.whole(2, prompt), self.layer.init_cache(2, self.length)
        )
        if wrong := self.first_wrong(out):
            yield f"a prefill into a cache differs from one without {wrong}"
        elif wrong := self.first_wrong(self.steps(self.layer, self.x[:, prompt:], prompt, cache), prompt):
            yield f"decoding from the cache differs from recomputing {wrong}"

    def chunked_equals_whole(self) -> Iterator[str]:
        """Two padded chunks, in which the rows differ in length, as in a batch of unequal prompts."""
        width = 2 * self.length // 3
        count: Any = np.array([width - 1, self.length // 2], np.int32)
        padded = np.concatenate([self.x, self.x], 1)
        first = np.where((np.arange(width) < count[:, None])[..., None], self.x[:, :width], 7.0)
        _, cache = self.call(
            self.layer, first, Span(0 * count, count, width, True), self.layer.init_cache(2, self.length)
        )
        second = np.stack([padded[row, start : start + width] for row, start in enumerate(count)])
        out, _ = self.call(self.layer, second, Span(count, self.length - count, width, False), cache)
        joined = [
            np.concatenate([self.expected[row, :start], out[row]])[: self.length]
            for row, start in enumerate(count)
        ]
        if wrong := self.first_wrong(np.stack(joined)):
            yield f"two padded chunks differ from the whole {wrong} (see span.real)"

    def kernels_agree(self) -> Iterator[str]:
        for name in kernels.names():
            config = dataclasses.replace(self.config, kernel=name)
            try:
                if name == self.config.kernel or not self.variant.kernel(
                    config, self.length, platform.current()
                ):
                    continue
            except Unsupported:
                continue
            if wrong := self.first_wrong(self.whole(self.variant.build(config, nnx.Rngs(0)), self.x)):
                yield f"{name} differs from {self.config.kernel} {wrong}"

    def declared_costs(self) -> Iterator[str]:
        real = sum(leaf.size for leaf in jax.tree.leaves(self.layer))
        if (declared := self.variant.params(self.config)) not in (None, real):
            yield f"params says {declared:,}, but the layer has {real:,}"
        if isinstance(variant := self.variant, MaskVariant) and not variant.sees_all_kept:
            real = count_pairs(variant.mask, 0, self.length)
            if (declared := variant.pairs(0, self.length)) != real:
                yield f"pairs says {declared:,} at {self.length:,} tokens, but the mask has {real:,}"
        for context in (3, self.length, 2**20):
            cache = jax.eval_shape(lambda layer, context=context: layer.init_cache(1, context), self.layer)
            real = memory.whole_bytes(cache)
            if (declared := self.variant.cache_bytes(self.config, context)) not in (None, real):
                yield f"cache_bytes says {declared:,} at {context:,} tokens, but the buffers take {real:,}"
                return

    def finite_gradients(self) -> Iterator[str]:
        for path, gradient in jax.tree.leaves_with_path(self.gradients(self.layer, self.x)):
            if not np.isfinite(gradient).all():
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                yield f"the gradient of {name} is not finite"
                return


CHECKS: tuple[Callable[[Trial], Iterator[str]], ...] = (
    Trial.mask,
    Trial.causality,
    Trial.cached_equals_uncached,
    Trial.chunked_equals_whole,
    Trial.kernels_agree,
    Trial.declared_costs,
    Trial.finite_gradients,
)


def _mask_faults(variant: MaskVariant, start: int, stop: int) -> Iterator[str]:
    query: Any = np.arange(start, stop, dtype=np.int32)[:, None]
    key: Any = np.arange(stop, dtype=np.int32)[None]
    seen = (key <= query) & np.asarray(variant.sees(query, key))
    kept = np.asarray(Mask(variant.keep)(query, key))
    if variant.is_current:  # a model runs the function on one pair at a time, which must change nothing
        with jax.disable_jit():
            at_once = variant.definition(jnp.asarray(query), jnp.asarray(key), **variant.settings)
        for row, column in np.argwhere(seen != (key <= query) & np.asarray(at_once))[:1]:
            yield f"what the query at {start + row} sees at {column} depends on the other positions"
    for row in np.flatnonzero(~seen.any(1))[:1]:
        yield f"the query at {start + row} sees no key: let it see at least its own"
    for row, column in np.argwhere(seen & ~kept)[:1]:
        yield f"the query at {start + row} sees the key at {column}, which {variant.keep} has dropped"
    for row, column in np.argwhere(kept & ~seen)[:1] if variant.sees_all_kept else ():
        yield f"sees_all_kept is set, but the query at {start + row} does not see the key at {column}"


def _call(layer: Any, x: Array, span: Span, cache: PyTree) -> tuple[Array, PyTree]:
    return layer(x, span, cache)


def _whole(layer: Any, x: Array) -> Array:
    return layer(x, Span.whole(*x.shape[:2]), None)[0]


def _steps(layer: Any, x: Array, start: int, cache: PyTree) -> Array:
    def step(cache: PyTree, item: tuple[Array, Array]) -> tuple[PyTree, Array]:
        ones = jnp.ones(len(x), jnp.int32)
        out, cache = layer(item[1][:, None], Span(item[0] * ones, ones, 1, fresh=False), cache)
        return cache, out[:, 0]

    return jax.lax.scan(step, cache, (start + jnp.arange(x.shape[1]), x.swapaxes(0, 1)))[1].swapaxes(0, 1)


def _gradients(layer: Any, x: Array) -> dict[str, Any]:
    return jax.grad(lambda at: (_whole(at["layer"], at["input"]) ** 2).sum())({"layer": layer, "input": x})


def _length(variant: Variant) -> int:
    """Long enough to lap a ring, or to pass whatever size the settings name."""
    sizes = [value for value in variant.settings.values() if isinstance(value, int)]
    if isinstance(variant, MaskVariant) and variant.keep:
        sizes.append(variant.keep.size)
    return min(max(SHORTEST, 2 * max(sizes, default=0) + 45), LONGEST)


def check(attention: Any, *, length: int | None = None, **model: Any) -> list[str]:
    """Gives the names of the checks passed, or raises `BrokenVariant` with all that is wrong.

    It runs one small layer in float32. `model` changes that layer's settings, such as `position="alibi"`.
    """
    for variant in dict.fromkeys(pattern.resolve(attention) or pattern.resolve("full")):
        if isinstance(variant, MaskVariant):
            variant = variant.pinned()
        config = build_config(SMALL | {"kernel": "naive", "attention": variant} | model)
        faults, stage = [], "running it"
        with jax.default_matmul_precision("highest"):
            try:
                trial = Trial(variant, config, length or _length(variant))
                for one in CHECKS:
                    stage = one.__name__.replace("_", " ")
                    faults += [f"{stage}: {fault}" for fault in one(trial)]
            except Unsupported:
                raise
            except Exception as error:  # the variant is someone's draft, and may fail in any way
                faults.append(f"{stage}: {type(error).__name__}: {first_line(error)}")
                raise BrokenVariant(f"attention {variant.name} fails. {'. '.join(faults)}") from error
        if faults:
            raise BrokenVariant(f"attention {variant.name} fails. {'. '.join(faults)}")
    return [one.__name__.replace("_", " ") for one in CHECKS]
