"""A user's mask at one moment. Its function may read globals that change later, and its trace does not."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import Array, Bool, Int

from tokattn.attention.digests import jaxpr_digest
from tokattn.attention.mask import Keep
from tokattn.errors import UserError, first_line


@dataclass(frozen=True)
class MaskTrace:
    keep: Keep | None
    digest: str
    jaxpr: ClosedJaxpr | None = field(default=None, compare=False, repr=False)  # of one query and one key

    def __reduce__(self) -> tuple[Any, ...]:
        return MaskTrace, (self.keep, self.digest)  # a jaxpr cannot be pickled


def trace_mask(name: str, sees: Callable[[Array, Array], Any], keep: Keep | None) -> MaskTrace:
    """Refuses a function that is not a mask. It needs no device."""
    position = jax.ShapeDtypeStruct((), jnp.int32)
    no_mesh = jax.sharding.AbstractMesh((), ())  # so that the jaxpr runs under any mesh, and within shard_map
    try:
        # JAX remembers its trace of any function that it has met: hence a new lambda, and no jitted helpers.
        with jax.disable_jit(), jax.sharding.use_abstract_mesh(no_mesh):
            jaxpr, seen = jax.make_jaxpr(lambda q, k: sees(q, k), return_shape=True)(position, position)
    except UserError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise UserError(
            f"attention {name} must work on arrays of positions of any shape "
            f"(write & | ~, not and, or, if): {first_line(error)}"
        ) from error
    if getattr(seen, "dtype", None) != jnp.bool_ or seen.size != 1:
        raise UserError(f"attention {name} must return booleans, one for each query and key: True where seen")
    jaxpr = jaxpr.replace(consts=[_host_copy(constant) for constant in jaxpr.consts])
    return MaskTrace(keep, jaxpr_digest(jaxpr), jaxpr)


def _host_copy(constant: Any) -> Any:
    """A NumPy array may later be changed in place, and a JAX array is tied to its mesh."""
    if isinstance(constant, jax.core.Tracer) or jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
        return constant
    return np.array(constant)


@functools.partial(jax.jit, static_argnums=0)
def evaluate(jaxpr: ClosedJaxpr, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
    def one_pair(query: Int[Array, ""], key: Int[Array, ""]) -> Bool[Array, ""]:
        (seen,) = jaxpr_as_fun(jaxpr)(query, key)
        return jnp.reshape(seen, ())

    return jnp.vectorize(one_pair)(jnp.asarray(query, jnp.int32), jnp.asarray(key, jnp.int32))
