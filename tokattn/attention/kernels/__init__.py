"""Kernels, one file each. A file that defines `KERNEL` is found by its name."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

from tokattn.attention import mesh
from tokattn.attention.heads import Partial
from tokattn.attention.mask import Mask
from tokattn.attention.scoring import Scoring
from tokattn.devices import platform
from tokattn.errors import Unsupported, require_choice
from tokattn.theory.chip import Chip
from tokattn.theory.config import ITEM_BYTES

DECODE_KERNEL = "naive"  # one query has one row of scores: there is nothing to block or fuse


@dataclass(frozen=True)
class Workload:
    """All that decides whether a kernel can run, and how much memory it takes. For one sequence."""

    queries: int
    keys: int
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: str
    mask: Mask
    biased: bool = False  # by ALiBi
    aligned: bool = True
    has_score_mod: bool = False
    needs_log_total: bool = False  # to merge its output with another

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def input_bytes(self) -> int:
        keys_and_values = self.keys * self.kv_heads * (self.key_dim + self.value_dim)
        return (self.queries * self.heads * self.key_dim + keys_and_values) * self.item_bytes

    @property
    def output_bytes(self) -> int:
        return self.queries * self.heads * self.value_dim * self.item_bytes


@dataclass(frozen=True)
class Kernel:
    attend: Callable[
        [Float[Array, "B T N H"], Float[Array, "B S K H"], Float[Array, "B S K V"], Scoring],
        Float[Array, "B T N V"],
    ]
    scores_held: Callable[[Workload], int]  # scores in main memory at one time
    scratch_bytes: Callable[[Workload, Chip], int]  # all that it holds beside its inputs and its output
    refusal: Callable[[Workload, Chip], str | None] = lambda workload, chip: None
    preferred_on: str | None = None  # the platform on which `auto` tries it first
    with_log_total: Callable[[Array, Array, Array, Scoring], Partial] | None = None
    takes_score_mods: bool = False
    # Counts of queries and keys that between them take each of its paths, for `check` to try.
    paths: tuple[tuple[int, int], ...] = ((301, 301), (45, 301))

    def objection(self, workload: Workload, chip: Chip) -> str | None:
        if workload.has_score_mod and not self.takes_score_mods:
            return "takes no score function: use blockwise"
        if workload.needs_log_total and not self.with_log_total:
            return "can neither count positions within the cache nor take a sink logit: use blockwise"
        return self.refusal(workload, chip)


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def get(name: str) -> Kernel:
    return importlib.import_module(f"{__name__}.{name}").KERNEL


def require_known(name: str) -> None:
    require_choice("kernel", name, ("auto", *names()))


def choose(name: str, workload: Workload, chip: Chip) -> str:
    """The kernel that will run. `auto` takes the platform's fused kernel if it can, and else `blockwise`."""
    require_known(name)
    if name == "auto":
        fused = (other for other in names() if get(other).preferred_on == chip.platform)
        return next((other for other in fused if not get(other).objection(workload, chip)), "blockwise")
    if (home := get(name).preferred_on) not in (None, chip.platform):
        here = chip.platform.upper()
        raise Unsupported(f"kernel {name} needs a {home.upper()}, and this device is a {here}")
    if refusal := get(name).objection(workload, chip):
        raise Unsupported(f"kernel {name} {refusal}")
    return name


def for_ring(name: str) -> str:
    if name not in ("auto", "blockwise"):
        raise Unsupported(f"kernel {name} cannot run on mesh.sequence: ring attention is blockwise")
    return "blockwise"


def workload_of(q: Float[Array, "B T N H"], v: Float[Array, "B S K V"], scoring: Scoring) -> Workload:
    (_, queries, heads, key_dim), (_, keys, kv_heads, value_dim) = q.shape, v.shape
    sizes = (queries, keys, heads, kv_heads, key_dim, value_dim)
    biased = scoring.slopes is not None
    return Workload(*sizes, q.dtype.name, scoring.mask, biased, scoring.aligned, bool(scoring.score_mods))


def run(
    name: str,
    q: Float[Array, "B T N H"],
    k: Float[Array, "B S K H"],
    v: Float[Array, "B S K V"],
    scoring: Scoring,
) -> Float[Array, "B T N V"]:
    if scoring.sink_logits is not None:
        if mesh.size("sequence") > 1:
            raise Unsupported("a learned sink logit has no ring form: leave mesh.sequence out")
        plain = dataclasses.replace(scoring, sink_logits=None)
        return scoring.unsunk(*with_log_total(name, q, k, v, plain)).astype(q.dtype)
    is_sharded = scoring.aligned and mesh.size() > 1
    if is_sharded and mesh.size("sequence") > 1:
        name = for_ring(name)
    chosen = choose(name, workload_of(q, v, scoring), platform.current())
    with jax.named_scope(chosen):
        if is_sharded:
            from tokattn.attention.over_mesh import over_mesh  # it builds on a kernel, which builds on this

            return over_mesh(get(chosen).attend, q, k, v, scoring)
        return get(chosen).attend(q, k, v, scoring)


def with_log_total(
    name: str,
    q: Float[Array, "B T N H"],
    k: Float[Array, "B S K H"],
    v: Float[Array, "B S K V"],
    scoring: Scoring,
) -> Partial:
    workload = dataclasses.replace(workload_of(q, v, scoring), needs_log_total=True)
    chosen = choose(name, workload, platform.current())
    attend = get(chosen).with_log_total
    assert attend
    with jax.named_scope(chosen):
        return attend(q, k, v, scoring)
