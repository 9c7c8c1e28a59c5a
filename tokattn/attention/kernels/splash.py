"""Splash attention for TPUs, from JAX's Pallas ops. It skips hidden blocks, and has its own backward pass."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tokattn.attention.kernels import Kernel, Problem
from tokattn.attention.mask import Mask, View
from tokattn.theory.chip import Chip

LANES = 128
BLOCK = 512  # modest, so that a block's scores and inputs fit in any TPU's on-chip memory


def _head_mask(mask: Mask, length: int) -> Any:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    if mask == Mask():
        return splash.CausalMask((length, length))

    class Blocks(splash.Mask):
        """Evaluated on the host a block at a time, so any function works and the square never exists."""

        shape = (length, length)

        def __getitem__(self, slices: Any) -> np.ndarray:
            queries, keys = (np.arange(*part.indices(length), dtype=np.int32) for part in slices)
            return np.asarray(mask(queries[:, None], keys[None]))  # type: ignore[arg-type]

    return Blocks()


def attend(
    q: Float[Array, "B T N H"],
    k: Float[Array, "B T K H"],
    v: Float[Array, "B T K V"],
    view: View,
    interpret: bool = False,
) -> Float[Array, "B T N V"]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    block = min(BLOCK, length + -length % LANES)

    def laid_out(x: Float[Array, "B T N H"]) -> Float[Array, "B N padded_T padded_H"]:
        # Added tokens lie in every real query's future, and added zeros change no dot product.
        return jnp.pad(x.swapaxes(1, 2), [(0, 0), (0, 0), (0, -length % block), (0, -x.shape[-1] % LANES)])

    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    sizes: dict[str, Any] = dict.fromkeys(names, block)
    with jax.ensure_compile_time_eval():
        masks = splash.MultiHeadMask([_head_mask(view.mask, length + -length % block)] * heads)
        kernel = splash.make_splash_mha_single_device(
            masks, block_sizes=splash.BlockSizes(**sizes), interpret=interpret
        )
    out = jax.vmap(kernel)(laid_out(q * view.scale), laid_out(k), laid_out(v))
    return out[:, :, :length, : v.shape[-1]].swapaxes(1, 2)


def refusal(problem: Problem, chip: Chip) -> str | None:
    if problem.dtype == "float16":
        return "needs bfloat16 or float32"
    return "runs only whole prompts, without ALiBi" if problem.biased or not problem.aligned else None


KERNEL = Kernel(attend, scores_held=lambda problem: 0, refusal=refusal, preferred_on="tpu")
