"""Identifies code by what it computes: its jaxpr and constants. Its name and its comments play no part."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal


def digest(*parts: Any) -> str:
    """Of plain values, whose `repr` is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def jaxpr_digest(traced: ClosedJaxpr) -> str:
    # The text leaves out what arrays hold, and may name a function by its address.
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", str(traced))
    return digest(text, *map(_contents, _constants(traced)))


def _constants(part: Any) -> Iterator[Any]:
    """Those of a jaxpr, and of the jaxprs within it."""
    if isinstance(part, tuple | list):
        for item in part:
            yield from _constants(item)
    elif isinstance(part, Literal):
        yield part.val
    elif isinstance(part, ClosedJaxpr | Jaxpr):
        jaxpr: Any = part
        if isinstance(part, ClosedJaxpr):
            yield from part.consts
            jaxpr = part.jaxpr
        for equation in jaxpr.eqns:
            yield from _constants([*equation.invars, *equation.params.values()])
        yield from _constants(jaxpr.outvars)


def _contents(constant: Any) -> str:
    if isinstance(constant, jax.core.Tracer):  # it has no value yet, so it equals only itself
        return str(id(constant))
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    return hashlib.sha256(np.asarray(constant).tobytes()).hexdigest()
