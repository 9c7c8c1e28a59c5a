"""Splash attention for TPUs, from JAX's Pallas ops. It skips hidden blocks, and has its own backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tokattn.attention import mask_blocks
from tokattn.attention.kernels import Kernel, Workload
from tokattn.attention.mask import Mask
from tokattn.attention.scoring import Scoring
from tokattn.theory.chip import Chip

LANES = 128
BLOCK = 512  # modest, so that a block's scores and inputs fit in any TPU's on-chip memory

Tables = dict[str, Any]


def _narrowed(table: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
    """The tables lie in a TPU's scalar memory, which is small."""
    dtype = next(dtype for dtype in (np.int8, np.int16, np.int32) if table.max() <= np.iinfo(dtype).max)
    return table.astype(dtype)


def _visits(grid: Int[np.ndarray, "R R"], idle_first: bool) -> dict[str, Int[np.ndarray, "1 R steps"]]:
    """The blocks that each row visits, in splash's terms. A row with fewer than the most has idle steps."""
    is_visited = grid != mask_blocks.HIDDEN_BLOCK
    counts = is_visited.sum(1)
    is_busy = np.arange(max(counts.max(), 1)) < counts[:, None]
    if idle_first:
        is_busy = is_busy[:, ::-1]

    def by_step(values: Int[np.ndarray, "visits"]) -> Int[np.ndarray, "1 R steps"]:
        table = np.zeros(is_busy.shape, np.int32)
        table[is_busy] = values
        return _narrowed(table)[None]

    visits = grid[is_visited]
    is_partial = visits >= 0
    tables = {
        "data_next": by_step(np.nonzero(is_visited)[1]),
        "block_mask": by_step(np.where(is_partial, 1, 2)),
    }
    if is_partial.any():
        # Each step names the next pattern that is needed, so that it is fetched ahead, and only once.
        patterns = visits[is_partial]
        earlier = np.cumsum(is_partial) - is_partial
        tables["mask_next"] = by_step(patterns[earlier % len(patterns)])
    return tables


@functools.lru_cache(maxsize=8)  # a model's layers mostly share a mask
def _tables(mask: Mask, length: int, block: int, pattern_dtype: np.dtype | None) -> tuple[Tables, Tables]:
    """For the passes by rows of queries, and by columns of keys. Without a dtype, no patterns are stored."""
    blocks = mask_blocks.lay_out(mask, length, block)
    rows: Tables = _visits(blocks.grid, idle_first=False)
    columns: Tables = {name: x.swapaxes(1, 2) for name, x in _visits(blocks.grid.T, idle_first=True).items()}
    if pattern_dtype is None:
        computed = {"mask_next": None, "q_sequence": np.arange(length, dtype=np.int32)}
        return rows | computed, columns | computed
    if not len(blocks.patterns):
        unmasked = {"mask_next": None, "partial_mask_blocks": None}
        return rows | unmasked, columns | unmasked
    patterns = blocks.patterns.view(pattern_dtype)
    turned = patterns.swapaxes(1, 2)
    return rows | {"partial_mask_blocks": patterns}, columns | {"partial_mask_blocks": turned}


def _kernel(mask: Mask, length: int, block: int, interpret: bool) -> Any:
    """JAX's kernel for one block, given the tables of the whole mask, which are private.

    JAX would make the same tables by evaluating every pair of positions four times over.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    # The kernel works out a plain causal mask itself. Any other is stored, so any function will do.
    stored = splash.NumpyMask(np.tri(block, dtype=bool))
    one_block = splash.CausalMask((block, block)) if mask == Mask() else stored
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    sizes: dict[str, Any] = dict.fromkeys(names, block)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([one_block]), block_sizes=splash.BlockSizes(**sizes), interpret=interpret
    )
    info = kernel.fwd_mask_info
    pattern_dtype = None if info.partial_mask_blocks is None else info.partial_mask_blocks.dtype
    rows, columns = _tables(mask, length, block, pattern_dtype)
    kernel.fwd_mask_info = kernel.dq_mask_info = info._replace(**rows)
    kernel.dkv_mask_info = info._replace(**columns)
    return kernel


def _at_precision(precision: str | None, function: Callable[..., Array]) -> Callable[..., Array]:
    """Splash's backward kernels are traced long after the call, so a `with` around it would miss them."""
    within = functools.partial(jax.default_matmul_precision, precision)

    @jax.custom_vjp
    def pinned(*inputs: Array) -> Array:
        with within():
            return function(*inputs)

    def forward(*inputs: Array) -> tuple[Array, Any]:
        with within():
            return jax.vjp(function, *inputs)

    def backward(pull_back: Any, cotangent: Array) -> tuple[Array, ...]:
        with within():
            return pull_back(cotangent)

    pinned.defvjp(forward, backward)
    return pinned


def attend(
    q: Float[Array, "B T N H"],
    k: Float[Array, "B T K H"],
    v: Float[Array, "B T K V"],
    scoring: Scoring,
    interpret: bool = False,
) -> Float[Array, "B T N V"]:
    length = q.shape[1]
    block = min(BLOCK, length + -length % LANES)
    padding = -length % block

    def laid_out(x: Float[Array, "B T N H"]) -> Float[Array, "B N padded_T H"]:
        # Added tokens lie in every real query's future.
        return jnp.pad(x.swapaxes(1, 2), [(0, 0), (0, 0), (0, padding), (0, 0)])

    # A TPU refuses bfloat16 operands at a higher precision, and their products are exact without it.
    precision = "default" if q.dtype == jnp.bfloat16 else jax.config.jax_default_matmul_precision
    kernel = _at_precision(precision, jax.vmap(_kernel(scoring.mask, length + padding, block, interpret)))
    out = kernel(laid_out(q * scoring.scale), laid_out(k), laid_out(v))
    return out[:, :, :length].swapaxes(1, 2)


def refusal(workload: Workload, chip: Chip) -> str | None:
    if workload.dtype == "float16":
        return "needs bfloat16 or float32"
    return "runs only whole prompts, without ALiBi" if workload.biased or not workload.aligned else None


def scratch_bytes(workload: Workload, chip: Chip) -> int:
    """Its inputs and its output once more, with the heads first."""
    return workload.input_bytes + workload.output_bytes


KERNEL = Kernel(
    attend, scores_held=lambda workload: 0, scratch_bytes=scratch_bytes, refusal=refusal, preferred_on="tpu"
)
