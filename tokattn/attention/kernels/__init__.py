"""Kernels, one file each. A file that defines `KERNEL` is found by its name."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

from tokattn.attention import mesh
from tokattn.attention.mask import Mask, View
from tokattn.devices import platform
from tokattn.errors import Unsupported, require_choice
from tokattn.theory.chip import Chip

DECODE_KERNEL = "naive"  # one query has one row of scores: there is nothing to block or fuse


@dataclass(frozen=True)
class Problem:
    """All that decides whether a kernel can run, and how much memory it takes. For one sequence."""

    queries: int
    keys: int
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: str
    mask: Mask
    biased: bool = False
    aligned: bool = True


@dataclass(frozen=True)
class Kernel:
    attend: Callable[
        [Float[Array, "B T N H"], Float[Array, "B S K H"], Float[Array, "B S K V"], View],
        Float[Array, "B T N V"],
    ]
    scores_held: Callable[[Problem], int]  # scores in main memory at one time
    score_copies: int = 2  # float32 buffers of that size: the scores, and their softmax
    refusal: Callable[[Problem, Chip], str | None] = lambda problem, chip: None
    preferred_on: str | None = None  # the platform on which `auto` tries it first


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def get(name: str) -> Kernel:
    return importlib.import_module(f"{__name__}.{name}").KERNEL


def require_known(name: str) -> None:
    require_choice("kernel", name, ("auto", *names()))


def choose(name: str, problem: Problem, chip: Chip) -> str:
    """The kernel that will run. `auto` takes the platform's fused kernel if it can, and else `blockwise`."""
    require_known(name)
    if name == "auto":
        fused = (other for other in names() if get(other).preferred_on == chip.platform)
        return next((other for other in fused if not get(other).refusal(problem, chip)), "blockwise")
    if (home := get(name).preferred_on) not in (None, chip.platform):
        here = chip.platform.upper()
        raise Unsupported(f"kernel {name} needs a {home.upper()}, and this device is a {here}")
    if refusal := get(name).refusal(problem, chip):
        raise Unsupported(f"kernel {name} {refusal}")
    return name


def for_ring(name: str) -> str:
    if name not in ("auto", "blockwise"):
        raise Unsupported(f"kernel {name} cannot run on mesh.sequence: ring attention is blockwise")
    return "blockwise"


def run(
    name: str, q: Float[Array, "B T N H"], k: Float[Array, "B S K H"], v: Float[Array, "B S K V"], view: View
) -> Float[Array, "B T N V"]:
    (_, queries, heads, key_dim), (_, keys, kv_heads, value_dim) = q.shape, v.shape
    sizes = (queries, keys, heads, kv_heads, key_dim, value_dim)
    problem = Problem(*sizes, q.dtype.name, view.mask, view.slopes is not None, view.aligned)
    spread = view.aligned and mesh.size() > 1
    chosen = choose(
        for_ring(name) if spread and mesh.size("sequence") > 1 else name, problem, platform.current()
    )
    with jax.named_scope(chosen):
        if spread:
            from tokattn.attention.spread import over_mesh  # it builds on a kernel, which builds on this file

            return over_mesh(get(chosen).attend, q, k, v, view)
        return get(chosen).attend(q, k, v, view)
