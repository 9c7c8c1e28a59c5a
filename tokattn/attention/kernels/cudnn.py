"""cuDNN's fused attention on NVIDIA GPUs, from Ampere on. Its scores never leave the chip."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tokattn.attention.kernels import Kernel, Workload
from tokattn.attention.scoring import Scoring
from tokattn.theory.chip import AMPERE, HOPPER, Chip


def causal(q: Array, k: Array, v: Array, scale: float, window: int | None) -> Array:
    # `jax.nn.dot_product_attention` forwards to this, but refuses values with a size of their own.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    return dot_product_attention(
        q, k, v, scale=scale, mask_type=MaskType.CAUSAL, sliding_window_length=window
    )


def attend(
    q: Float[Array, "B T N H"], k: Float[Array, "B T K H"], v: Float[Array, "B T K V"], scoring: Scoring
) -> Float[Array, "B T N V"]:
    length, keep = q.shape[1], scoring.mask.keep
    window = keep.last if keep and keep.last < length else None
    plain = functools.partial(causal, scale=scoring.scale, window=window)
    if length % 2 == 0:
        return plain(q, k, v)

    def even(*inputs: Array) -> Array:
        # The added token lies in every real query's future.
        padded = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in inputs)
        return plain(*padded)[:, :length]

    # Only gradients need an even length, so only they pay for the padded copies.
    odd = jax.custom_vjp(lambda *inputs: plain(*inputs))
    odd.defvjp(lambda *inputs: jax.vjp(even, *inputs), lambda backward, d_out: backward(d_out))
    return odd(q, k, v)


def refusal(workload: Workload, chip: Chip) -> str | None:
    sizes = (workload.key_dim, workload.value_dim)
    # Blackwell has gradients for no larger head but DeepSeek's.
    is_large = chip.capability == HOPPER or (chip.is_at_least(HOPPER) and sizes == (192, 128))
    largest = 256 if is_large else 128
    if not chip.is_at_least(AMPERE):
        return "needs an NVIDIA GPU of compute capability 8.0 or more"
    if workload.dtype == "float32":
        return "needs bfloat16 or float16"
    if any(size % 8 or size > largest for size in sizes):
        return f"needs a head size that is a multiple of 8, up to {largest} on this GPU"
    if workload.key_dim != workload.value_dim and not chip.is_at_least(HOPPER):
        return "needs values of the same size as keys, before compute capability 9.0"
    # Anything else would reach cuDNN as a dense T×S bias, which is the memory it exists to save.
    if workload.biased or not (workload.aligned and workload.mask.is_band):
        return "fuses only causal attention or a plain window over a whole prompt, without ALiBi"
    return None


KERNEL = Kernel(
    attend,
    scores_held=lambda workload: 0,
    scratch_bytes=lambda workload, chip: 0,
    refusal=refusal,
    preferred_on="gpu",
)
