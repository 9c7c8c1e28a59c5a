"""The FLOPs of the matmuls in a function, read from its jaxpr. Nothing is compiled or run."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params


class Uncountable(Exception):
    """The function multiplies in a loop of unknown length, or in a kernel of its own."""


def traced_flops(function: Callable[..., Any], *shapes: Any) -> int:
    # JAX remembers its trace of any function that it has met, hence the new lambda.
    return _flops(jax.make_jaxpr(lambda *arguments: function(*arguments))(*shapes).jaxpr)


def _flops(jaxpr: Any) -> int:
    return sum(map(_equation_flops, jaxpr.eqns))


def _equation_flops(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
        return 2 * depth * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        taps = equation.invars[1].aval
        depth = taps.size // taps.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * depth * equation.outvars[0].aval.size
    inner = list(map(_flops, jaxprs_in_params(params)))
    if name in ("while", "pallas_call") and any(inner):
        raise Uncountable(name)
    return max(inner) if name == "cond" else sum(inner) * (params["length"] if name == "scan" else 1)
