"""Sorts a mask's blocks into hidden, partly seen and wholly seen, without visiting the whole square.

Most steps of a mask's function depend only on the query, only on the key, or only on their distance, so the
square's first row and column hold all their values. The other steps are followed a block at a time, by their
bounds and by which blocks must be alike. The mask itself then runs on one block of each undecided kind. So
the answer is exact for any function: one that cannot be followed only takes longer.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jaxtyping import Array, Bool, Int, Shaped
from numpy.lib.stride_tricks import sliding_window_view

from tokattn.attention.mask import Mask
from tokattn.attention.mask_trace import trace_mask
from tokattn.errors import Unsupported

HIDDEN_BLOCK, SEEN_BLOCK = -2, -1
# These give the same answer when the query and the key move together.
OF_DISTANCE = ("sub", "lt", "le", "gt", "ge", "eq", "ne")


@dataclasses.dataclass(frozen=True)
class Blocks:
    # For each block of queries and of keys: HIDDEN_BLOCK, SEEN_BLOCK, or its place among the patterns.
    grid: Int[np.ndarray, "R R"]
    patterns: Bool[np.ndarray, "P block block"]  # all different, in the order in which the rows meet them


@dataclasses.dataclass(frozen=True)
class Known:
    """What is known of one of the function's values in each block. Blocks of one kind are equal."""

    low: Shaped[np.ndarray, "#R #R"]
    high: Shaped[np.ndarray, "#R #R"]
    kind: Int[np.ndarray, "#R #R"]


def _dependence(jaxpr: ClosedJaxpr) -> dict[Var, set[str]]:
    """Which of the query, the key and their distance each variable is computed from."""
    query, key = jaxpr.jaxpr.invars
    depends: dict[Var, set[str]] = {constant: set() for constant in jaxpr.jaxpr.constvars}
    depends |= {query: {"query"}, key: {"key"}}
    for step in jaxpr.eqns:
        inputs = {x for x in step.invars if isinstance(x, Var)}
        sources = {source for x in inputs for source in depends[x]}
        if inputs == {query, key} and step.primitive.name in OF_DISTANCE:
            sources = {"distance"}
        depends |= dict.fromkeys(step.outvars, sources)
    return depends


def _is_whole_number(variable: Any) -> bool:
    """A boolean or an integer that float64, in which bounds are added, holds exactly."""
    dtype = variable.aval.dtype
    is_integer = jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize <= 4
    return variable.aval.shape == () and (is_integer or dtype == jnp.bool_)


def _on_the_edges(jaxpr: ClosedJaxpr, variables: list[Var], length: int) -> list[Shaped[np.ndarray, "2*T-1"]]:
    """Their values along the first row from its end to the corner, then down the first column."""
    distances = np.arange(1 - length, length, dtype=np.int32)
    unnamed = jaxpr.jaxpr.debug_info._replace(result_paths=None)
    inner = ClosedJaxpr(jaxpr.jaxpr.replace(outvars=variables, debug_info=unnamed), jaxpr.consts)
    values = jax.jit(jax.vmap(jaxpr_as_fun(inner)))(np.maximum(distances, 0), np.maximum(-distances, 0))
    return [np.asarray(value) for value in values]


def _from_edges(values: Shaped[np.ndarray, "2*T-1"], depends: set[str], block: int) -> Known:
    corner = len(values) // 2
    if depends == {"distance"}:
        parts = sliding_window_view(values, 2 * block - 1)[::block]  # one for each diagonal of blocks
    elif depends == {"key"}:
        parts = values[corner::-1].reshape(-1, block)
    else:
        parts = values[corner:].reshape(-1, block)

    def over_the_grid(line: Shaped[np.ndarray, "parts"]) -> Shaped[np.ndarray, "#R #R"]:
        if depends == {"distance"}:
            return sliding_window_view(line, len(line) // 2 + 1)[:, ::-1]
        return line[None] if depends == {"key"} else line[:, None]

    kinds: dict[bytes, int] = {}
    kind = np.array([kinds.setdefault(part.tobytes(), len(kinds)) for part in parts])
    return Known(over_the_grid(parts.min(1)), over_the_grid(parts.max(1)), over_the_grid(kind))


def _any_value(variable: Any) -> tuple[Any, Any]:
    return (np.False_, np.True_) if variable.aval.dtype == jnp.bool_ else (-np.inf, np.inf)


def _bounds(step: JaxprEqn, inputs: list[Known]) -> tuple[Any, Any]:
    """The least and the most that a step can give, with False below True."""
    result = step.outvars[0]
    if not all(_is_whole_number(x) for x in (*step.invars, result)):
        return _any_value(result)
    is_boolean = result.aval.dtype == jnp.bool_  # type: ignore[attr-defined]
    x, y = inputs[0], inputs[-1]
    match step.primitive.name:
        case "add":
            low, high = np.add(x.low, y.low, dtype=float), np.add(x.high, y.high, dtype=float)
            return _unless_wrapped(result, low, high)
        case "sub":
            low, high = np.subtract(x.low, y.high, dtype=float), np.subtract(x.high, y.low, dtype=float)
            return _unless_wrapped(result, low, high)
        case "lt":
            return x.high < y.low, x.low < y.high
        case "le":
            return x.high <= y.low, x.low <= y.high
        case "gt":
            return x.low > y.high, x.high > y.low
        case "ge":
            return x.low >= y.high, x.high >= y.low
        case "eq":
            return (x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high)
        case "ne":
            return (x.low > y.high) | (y.low > x.high), (x.low != y.high) | (x.high != y.low)
        case "and" if is_boolean:
            return x.low & y.low, x.high & y.high
        case "or" if is_boolean:
            return x.low | y.low, x.high | y.high
        case "not" if is_boolean:
            return ~x.high, ~x.low
    return _any_value(result)


def _unless_wrapped(variable: Any, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    limits = np.iinfo(variable.aval.dtype)
    wraps = (low < limits.min) | (high > limits.max)
    return np.where(wraps, -np.inf, low), np.where(wraps, np.inf, high)


def _after(step: JaxprEqn, result: Var, inputs: list[Known], count: int) -> Known:
    """Blocks are of one kind if the step's inputs are, or if they are all False, or all True."""
    bounds = _bounds(step, inputs) if len(step.outvars) == 1 else _any_value(result)
    low, high = (np.broadcast_to(bound, (count, count)) for bound in bounds)
    is_open = low != high if low.dtype == bool else np.ones_like(low, bool)
    combined = np.zeros(is_open.sum(), np.int64)
    for x in inputs:
        combined = combined * (x.kind.max() + 1) + np.broadcast_to(x.kind, low.shape)[is_open]
        if combined.max(initial=0) >= count**2:  # numbered afresh, so that the next product cannot overflow
            _, combined = np.unique(combined, return_inverse=True)
    kind = (low == 1).astype(np.int64)  # kinds 0 and 1 are kept for all False and all True
    kind[is_open] = combined + 2
    return Known(low, high, kind)


def _follow(jaxpr: ClosedJaxpr, length: int, block: int) -> Known:
    """What is known of the function's result."""
    count, depends = length // block, _dependence(jaxpr)
    (result,) = jaxpr.jaxpr.outvars
    mixed = [step for step in jaxpr.eqns if any(len(depends[x]) > 1 for x in step.outvars)]
    used = [result, *(x for step in mixed for x in step.invars)]
    variables = dict.fromkeys(x for x in used if isinstance(x, Var))
    simple = [x for x in variables if len(depends[x]) <= 1 and _is_whole_number(x)]
    edges = zip(simple, _on_the_edges(jaxpr, simple, length), strict=True)
    known = {x: _from_edges(values, depends[x], block) for x, values in edges}

    def look_up(x: Var | Literal) -> Known:
        if isinstance(x, Literal):
            value = np.asarray(x.val)
            return Known(value, value, np.array(0))
        if x in known:
            return known[x]
        no_two_alike = np.arange(count**2).reshape(count, count)
        return Known(*_any_value(x), no_two_alike)

    for step in mixed:
        inputs = [look_up(x) for x in step.invars]
        known |= {x: _after(step, x, inputs, count) for x in step.outvars}
    return look_up(result)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate(mask: Mask, block: int, row: int, column: int) -> Bool[Array, "block block"]:
    offsets = jnp.arange(block, dtype=jnp.int32)
    return mask(row * block + offsets[:, None], column * block + offsets[None])


def _lay_out(mask: Mask, length: int, block: int) -> Blocks:
    jaxpr = trace_mask("mask", mask, mask.keep).jaxpr
    assert jaxpr is not None
    if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
        raise Unsupported(
            "kernel splash lays out its mask as it compiles, so the mask cannot read a traced array"
        )
    known, shape = _follow(jaxpr, length, block), (length // block,) * 2
    low, high, kind = (np.broadcast_to(x, shape) for x in (known.low, known.high, known.kind))
    rows, columns = np.nonzero(low != high)
    _, examples, example_of = np.unique(kind[rows, columns], return_index=True, return_inverse=True)

    patterns: dict[bytes, int] = {}
    answers = np.empty(len(examples), np.int32)
    for index in np.argsort(examples):
        example = examples[index]
        seen = np.asarray(_evaluate(mask, block, int(rows[example]), int(columns[example])))
        if seen.all():
            answers[index] = SEEN_BLOCK
        elif seen.any():
            answers[index] = patterns.setdefault(np.packbits(seen).tobytes(), len(patterns))
        else:
            answers[index] = HIDDEN_BLOCK

    grid = np.where(low, np.int32(SEEN_BLOCK), np.int32(HIDDEN_BLOCK))
    grid[rows, columns] = answers[example_of]
    bits = np.unpackbits(np.frombuffer(b"".join(patterns), np.uint8))
    return Blocks(grid, bits.view(bool).reshape(-1, block, block))


def lay_out(mask: Mask, length: int, block: int) -> Blocks:
    """`block` must divide `length`, and be a multiple of 4. It runs at once, even under a trace."""
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(no_mesh):
        return _lay_out(mask, length, block)
