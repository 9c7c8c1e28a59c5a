"""The one suite that every variant must pass before its numbers mean anything."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, PyTree

from tokattn.attention import kernels, pattern
from tokattn.attention.counting import count_pairs
from tokattn.attention.mask_rule import MaskRule
from tokattn.attention.matmuls import Uncountable, traced_flops
from tokattn.attention.positions import Span
from tokattn.attention.softmax_variant import Softmax
from tokattn.attention.variant import Variant
from tokattn.devices import memory, platform
from tokattn.errors import Unsupported, UserError, first_line, require_count
from tokattn.model.source import build_config
from tokattn.theory.config import ModelConfig

SMALL = {"vocab_size": 1, "d_model": 32, "layers": 1, "heads": 4, "kv_heads": 2, "mlp_dim": 1}
SHORTEST, LONGEST = 301, 4099  # odd, and more than one block of the blockwise kernel
TOLERANCE = 1e-3  # of the largest output
FEW_TOKENS = 8  # so few that no mask can hide more than 7/8 of a square of scores
LEAST_SHARE = 1 / 8  # of the traced matmuls' FLOPs, that declared ones must reach


class BrokenVariant(UserError):
    """A variant that fails the conformance suite."""


class NotApplicable(Exception):
    """A check that has nothing to try on this variant, and why."""


class Checked(list[str]):
    """The names of the checks that passed. `covered` says what each tried, and `skipped` why not others."""

    def __init__(self, covered: dict[str, str], skipped: dict[str, str]) -> None:
        super().__init__(covered)
        self.covered, self.skipped = covered, skipped

    def __repr__(self) -> str:
        passed = [f"passed: {name} ({what})" for name, what in self.covered.items()]
        return "\n".join([*passed, *(f"not checked: {name} ({why})" for name, why in self.skipped.items())])


class Trial:
    """One layer of a variant on two random sequences. Each check yields what it finds wrong."""

    def __init__(self, variant: Variant, config: ModelConfig, length: int, seed: int) -> None:
        self.variant, self.config, self.length = variant, config, length
        # JAX keeps a function's traces, with the globals that a layer read then. A new partial has none.
        self.call, self.whole, self.steps, self.gradients = (
            jax.jit(functools.partial(function)) for function in (_call, _whole, _steps, _gradients)
        )
        self.layer: Any = variant.build(config, nnx.Rngs(0))
        self.random = np.random.default_rng(seed)
        self.x = self.random.standard_normal((2, length, config.d_model), np.float32)
        self.expected = np.asarray(self.whole(self.layer, self.x))
        self.covered = ""  # what the last check tried

    def first_wrong(self, out: Any, start: int = 0, expected: Any = None) -> str | None:
        """Where `out` leaves the uncached output from `start` on."""
        expected = self.expected if expected is None else np.asarray(expected)
        error = np.abs(np.asarray(out) - expected[:, start : start + out.shape[1]])
        error = error.reshape(*error.shape[:2], -1).max((0, 2))
        wrong = np.flatnonzero(~(error <= TOLERANCE * np.abs(expected).max()))
        return f"at position {start + wrong[0]}, by {error[wrong[0]]:.2g}" if len(wrong) else None

    @property
    def acts_on_prompt(self) -> bool:
        return self.variant.refusal_for("decoding without a cache") is not None

    def mask(self) -> Iterator[str]:
        if not (rule := self.variant.mask_rule):
            raise NotApplicable("it has none")
        self.covered = f"every pair of {self.length:,} tokens, and a sample far beyond"
        yield from [*_mask_faults(rule, self.length)] or rule.sampled_faults()

    def causality(self) -> Iterator[str]:
        self.covered = f"{self.length:,} tokens"
        for cut in (1, self.length // 2, self.length - 1):
            changed = np.concatenate([self.x[:, :cut], -3 * self.x[::-1, cut:]], 1)
            if wrong := self.first_wrong(np.asarray(self.whole(self.layer, changed))[:, :cut]):
                yield f"changing the tokens from {cut} on changes the output {wrong}"
                return

    def cached_equals_uncached(self) -> Iterator[str]:
        prompt = self.length if self.acts_on_prompt else 5
        self.covered = f"a prompt of {prompt:,}, then {self.length - prompt:,} decode steps"
        empty = self.layer.init_cache(2, self.length)
        out, cache = self.call(self.layer, self.x[:, :prompt], Span.whole(2, prompt), empty)
        if wrong := self.first_wrong(out):
            yield f"a prefill into a cache differs from one without {wrong}"
        elif prompt < self.length:
            decoded = self.steps(self.layer, self.x[:, prompt:], np.full(2, prompt, np.int32), cache)
            if wrong := self.first_wrong(decoded, prompt):
                yield f"decoding from the cache differs from recomputing {wrong}"

    def chunked_equals_whole(self) -> Iterator[str]:
        """Two padded chunks, in which the rows differ in length, as in a batch of unequal prompts."""
        self.covered = "two padded chunks of unequal rows"
        width = 2 * self.length // 3
        count: Any = np.array([width - 1, self.length // 2], np.int32)
        first = np.where((np.arange(width) < count[:, None])[..., None], self.x[:, :width], 7.0)
        empty = self.layer.init_cache(2, self.length)
        _, cache = self.call(self.layer, first, Span(0 * count, count, width, True), empty)
        twice = np.concatenate([self.x, self.x], 1)
        second = np.stack([twice[row, start : start + width] for row, start in enumerate(count)])
        out, _ = self.call(self.layer, second, Span(count, self.length - count, width, False), cache)

        def joined(rest: Any) -> np.ndarray:
            rows = (np.concatenate([self.expected[row, :at], rest[row]]) for row, at in enumerate(count))
            return np.stack([row[: self.length] for row in rows])

        # A policy that acts on the prompt has no uncached form, so it is held to its own decode steps.
        expected = joined(self.steps(self.layer, second, count, cache)) if self.acts_on_prompt else None
        if wrong := self.first_wrong(joined(out), expected=expected):
            yield f"two padded chunks differ from the whole {wrong} (see span.real)"

    def kernels_agree(self) -> Iterator[str]:
        if not (isinstance(self.variant, Softmax) and (workload := self.variant.workload(self.config, 1))):
            raise NotApplicable("it uses no kernel")
        tried, naive = [], functools.cache(functools.partial(self._by_kernel, "naive", workload))
        for name in sorted(set(kernels.names()) - {"naive"}):
            for queries, keys in kernels.get(name).paths:
                one = dataclasses.replace(workload, queries=queries, keys=keys, aligned=queries == keys)
                try:
                    kernels.choose(name, one, platform.current())
                except Unsupported:
                    continue
                tried.append(f"{name} {queries}×{keys}")
                if wrong := self.first_wrong(
                    self._by_kernel(name, workload, queries, keys), 0, naive(queries, keys)
                ):
                    yield f"{name} differs from naive {wrong}, with {queries:,} queries and {keys:,} keys"
                    break
        self.covered = ", ".join(tried)

    def _by_kernel(self, name: str, workload: kernels.Workload, queries: int, keys: int) -> Array:
        """After a cache, the keys come in no order."""
        random = np.random.default_rng(keys)
        sizes = [(queries, workload.heads, workload.key_dim), (keys, workload.kv_heads, workload.key_dim)]
        sizes.append((keys, workload.kv_heads, workload.value_dim))
        q, k, v = (random.standard_normal((1, *size)).astype(workload.dtype) for size in sizes)
        positions = np.arange(keys, dtype=np.int32)[None]
        order = positions if queries == keys else random.permutation(positions, axis=1)
        scoring = self.layer.attend.scoring(positions[:, -queries:], order, workload.key_dim**-0.5)
        mask = scoring.mask if workload.mask.sees else workload.mask
        scoring = dataclasses.replace(scoring, mask=mask, aligned=queries == keys)
        return jax.jit(functools.partial(kernels.get(name).attend))(q, k, v, scoring)

    def declared_costs(self) -> Iterator[str]:
        variant, config = self.variant, self.config
        counts = {"params": variant.params(config), "cache_bytes": variant.cache_bytes(config, self.length)}
        self.covered = ", ".join(name for name, count in counts.items() if count is not None)
        if not self.covered:
            raise NotApplicable("it declares neither params nor cache_bytes")
        real = sum(leaf.size for leaf in jax.tree.leaves(self.layer))
        if counts["params"] not in (None, real):
            yield f"params says {counts['params']:,}, but the layer has {real:,}"
        if (rule := variant.mask_rule) and not rule.sees_all_kept:
            real = count_pairs(rule.mask, 0, self.length)
            if (pairs := rule.pairs(0, self.length)) != real:
                yield f"pairs says {pairs:,} at {self.length:,} tokens, but the mask has {real:,}"
        for context in (3, self.length, 2**20):
            real = memory.whole_bytes(self._cache_shapes(context))
            if (declared := variant.cache_bytes(config, context)) not in (None, real):
                yield f"cache_bytes says {declared:,} at {context:,} tokens, but the buffers take {real:,}"
                return

    def _cache_shapes(self, capacity: int) -> PyTree:
        return jax.eval_shape(lambda layer: layer.init_cache(1, capacity), self.layer)

    def _traced_flops(self, start: int, stop: int) -> int:
        rows: Any = jax.ShapeDtypeStruct((1,), jnp.int32)
        x = jax.ShapeDtypeStruct((1, stop - start, self.config.d_model), self.config.dtype)
        span = Span(rows, rows, stop - start, fresh=start == 0)
        try:
            return traced_flops(_call, self.layer, x, span, self._cache_shapes(stop))
        except Uncountable as error:
            raise NotApplicable(f"its matmuls cannot be counted within a {error}") from error

    def declared_flops(self) -> Iterator[str]:
        """Masked work is traced but not declared, so a share is enough, at either of two lengths."""
        variant, config = self.variant, self.config
        projections, has_flops = variant.projection_flops(config), variant.flops(config, 0, 1) is not None
        if projections is None and not has_flops:
            raise NotApplicable("it declares none")
        self.covered = "against the traced matmuls of a prompt and of a decode step"
        matrices = 2 * sum(leaf.size for leaf in jax.tree.leaves(self.layer) if leaf.ndim > 1)
        step = self._traced_flops(FEW_TOKENS - 1, FEW_TOKENS)
        if projections is not None and not LEAST_SHARE * min(matrices, step) <= projections <= step:
            yield f"projection_flops says {projections:,}, but its matrices take {min(matrices, step):,}"
            return
        if has_flops:
            yield from itertools.islice(
                self._mixing_faults(matrices if projections is None else projections), 1
            )

    def _mixing_faults(self, projection_flops: int) -> Iterator[str]:
        def declared(start: int, stop: int) -> int:
            return self.variant.flops(self.config, start, stop) or 0

        def traced(start: int, stop: int) -> int:
            return max(self._traced_flops(start, stop) - (stop - start) * projection_flops, 0)

        short, long = FEW_TOKENS, self.length
        for passes in ([(0, long), (0, short)], [(long - 1, long), (short - 1, short)]):
            counts = {one: (declared(*one), traced(*one)) for one in passes}
            wrong = [one for one, (ours, real) in counts.items() if ours > real]
            if all(ours < LEAST_SHARE * real for ours, real in counts.values()):
                wrong = passes
            for one in wrong:
                yield (
                    f"flops{one} says {counts[one][0]:,}, but its matmuls beside the projections take "
                    f"{counts[one][1]:,}: declare from an eighth of that to all of it. "
                    "Only matmuls count, at 2 for each multiply-add, so write products with einsum"
                )
        if declared(0, long) / long < declared(0, short) / short / 2:
            yield f"flops{0, long} is not even {long // short} times flops{0, short}: count every token"

    def finite_gradients(self) -> Iterator[str]:
        self.covered = "of the input and every parameter"
        for path, gradient in jax.tree.leaves_with_path(self.gradients(self.layer, self.x)):
            if not np.isfinite(gradient).all():
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                yield f"the gradient of {name} is not finite"
                return


CHECKS: dict[str, Callable[[Trial], Iterator[str]]] = {
    "mask": Trial.mask,
    "causality": Trial.causality,
    "cached equals uncached": Trial.cached_equals_uncached,
    "chunked equals whole": Trial.chunked_equals_whole,
    "kernels agree": Trial.kernels_agree,
    "declared costs": Trial.declared_costs,
    "declared FLOPs": Trial.declared_flops,
    "finite gradients": Trial.finite_gradients,
}
TURNED_BY_TIES = ("causality", "cached equals uncached", "chunked equals whole")


def _mask_faults(rule: MaskRule, length: int) -> Iterator[str]:
    query: Any = np.arange(length, dtype=np.int32)[:, None]
    key = query.T
    seen = (key <= query) & np.asarray(rule.sees(query, key))
    if rule.is_current:  # a model runs the function on one pair at a time, which must change nothing
        with jax.disable_jit():
            at_once = rule.call(jnp.asarray(query), jnp.asarray(key))
        for row, column in np.argwhere(seen != (key <= query) & np.asarray(at_once))[:1]:
            yield f"what the query at {row} sees at {column} depends on the other positions"
    for row in np.flatnonzero(~seen.any(1))[:1]:
        yield f"the query at {row} sees no key: let it see at least its own"
    yield from rule.broken_promises(np.arange(length))


def _call(layer: Any, x: Array, span: Span, cache: PyTree) -> tuple[Array, PyTree]:
    return layer(x, span, cache)


def _whole(layer: Any, x: Array) -> Array:
    return layer(x, Span.whole(*x.shape[:2]), None)[0]


def _steps(layer: Any, x: Array, start: Int[Array, "B"], cache: PyTree) -> Array:
    def step(cache: PyTree, item: tuple[Array, Array]) -> tuple[PyTree, Array]:
        offset, token = item
        out, cache = layer(token[:, None], Span(start + offset, jnp.ones_like(start), 1, fresh=False), cache)
        return cache, out[:, 0]

    return jax.lax.scan(step, cache, (jnp.arange(x.shape[1]), x.swapaxes(0, 1)))[1].swapaxes(0, 1)


def _gradients(layer: Any, x: Array) -> dict[str, Any]:
    return jax.grad(lambda at: (_whole(at["layer"], at["input"]) ** 2).sum())({"layer": layer, "input": x})


def _length(variant: Variant) -> int:
    """Long enough to lap a ring, or to pass whatever size the settings name."""
    sizes = [value for value in variant.settings.values() if isinstance(value, int)]
    if variant.mask_rule and variant.mask_rule.keep:
        sizes.append(variant.mask_rule.keep.size)
    if isinstance(variant, Softmax) and variant.selection:
        sizes.append(variant.selection.block * variant.selection.top)
    return min(max(SHORTEST, 2 * max(sizes, default=0) + 45), LONGEST)


def _check_one(variant: Variant, config: ModelConfig, length: int) -> Checked:
    trial = functools.cache(functools.partial(Trial, variant, config, length))
    faults, covered, skipped, name = [], {}, {}, "running it"
    try:
        if not np.isfinite(trial(0).expected).all():
            raise UserError("its output is NaN or infinite")
        for name, one in CHECKS.items():
            try:
                found = list(one(trial(0)))
            except NotApplicable as why:
                skipped[name] = str(why)
                continue
            # Rounding can turn a tie in a choice or in a narrow cache. A real fault shows on any input.
            is_a_tie = found and name in TURNED_BY_TIES and not any(one(trial(1)))
            faults += [f"{name}: {fault}" for fault in found if not is_a_tie]
            covered[name] = trial(0).covered
    except Unsupported:
        raise
    except Exception as error:  # the variant is someone's draft, and may fail in any way
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        faults.append(f"{name}: {kind}{first_line(error)}")
        raise BrokenVariant(f"attention {variant.name} fails. {'. '.join(faults)}") from error
    if faults:
        raise BrokenVariant(f"attention {variant.name} fails. {'. '.join(faults)}")
    return Checked(covered, skipped)


def check(attention: Any, *, length: int | None = None, **model: Any) -> Checked:
    """Says which checks applied and passed, or raises `BrokenVariant` with all that is wrong.

    It runs one small layer in float32. `model` changes that layer's settings, such as `position="alibi"`.
    """
    if length is not None:
        require_count(FEW_TOKENS, length=length)
    covered: dict[str, str] = {}
    skipped: dict[str, str] = {}
    for variant in dict.fromkeys(pattern.resolve(attention) or pattern.resolve("full")):
        variant = variant.with_mask_pinned()
        config = build_config(SMALL | {"kernel": "naive", "attention": variant} | model)
        with jax.default_matmul_precision("highest"):
            checked = _check_one(variant, config, length or _length(variant))
        covered |= checked.covered
        skipped |= checked.skipped
    return Checked(covered, {name: why for name, why in skipped.items() if name not in covered})
