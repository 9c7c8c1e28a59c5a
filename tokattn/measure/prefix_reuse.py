"""What a prefix cache saves on a second request, and how far one changed token moves later K and V."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import jax
import numpy as np
from jaxtyping import Float, Int

from tokattn.attention import kernels
from tokattn.errors import Unsupported
from tokattn.measure import programs, stages
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.model.generation import bucket, generate, prefill, require_finite
from tokattn.model.transformer import Transformer, require_positions
from tokattn.prompt_cache import layout
from tokattn.prompt_cache.engine import PrefixCache
from tokattn.theory import costs

MAP_TOKENS = 64


@dataclass
class CacheSettings:
    block_tokens: int
    state_tokens: int
    min_tokens: int
    ttl_s: float


@dataclass(frozen=True)
class SecondRequest:
    """A prompt of `length` tokens is sent at each of the `earlier_s`, and then with some tokens changed."""

    length: int
    changed: range = range(0)
    earlier_s: tuple[float, ...] = (0.0,)  # seconds before


def _prompts(
    point: ModelPoint, request: SecondRequest
) -> tuple[Int[np.ndarray, "1 T"], Int[np.ndarray, "1 T"]]:
    first = programs.prompt(point)[0][:, : request.length]
    return first, (first + np.isin(np.arange(request.length), request.changed)) % point.config.vocab_size


def hit_kernel(point: ModelPoint, new_tokens: int) -> str | None:
    """For the tokens after a hit. No fused kernel takes them, so under `auto` it may not be the row's."""
    variant, config = point.layer
    if (workload := variant.workload(config, point.context)) is None:
        return None
    if new_tokens == 1:
        return kernels.DECODE_KERNEL
    return kernels.choose(
        point.config.kernel, replace(workload, queries=new_tokens, aligned=False), point.chip
    )


def first_token(
    point: ModelPoint, bench: Bench, request: SecondRequest, settings: CacheSettings, read_price: float
) -> Iterator[Row]:
    """Times all of `generate` for one token, hashing, copying and storing included, with and without."""
    config, length = point.config, request.length
    require_positions(config, length)
    # The cache's blocks, their copy while it is being put together, and what the second request adds.
    peak = costs.peak_bytes(config, length, chip=point.chip) or 0
    bench.require_room(peak + 3 * (costs.kv_bytes(config, length) or 0))
    model, (first, second), now = stages.weights(point, bench), _prompts(point, request), [0.0]
    primed = PrefixCache(bench.device.memory_bytes, **asdict(settings), clock=lambda: now[0])
    for seconds in request.earlier_s:
        now[0] = -seconds
        generate(model, first, 1, prefix_cache=primed)
    now[0] = 0.0

    def send(cache: PrefixCache | None) -> Float[jax.Array, "1 1 V"]:
        return generate(model, second, 1, return_logits=True, prefix_cache=cache)[1]

    if bench.first:
        difference = np.abs(np.subtract(send(used := primed.copy()), send(None))).max()
        (reuse,) = used.last
        flops, whole = (costs.forward_flops(config, start, length) for start in (reuse.read_tokens, 0))
        yield {
            "prompt_tokens": length,
            "cache_read_tokens": reuse.read_tokens,
            "cache_write_tokens": reuse.written_tokens,
            "hit_kernel": hit_kernel(point, length - reuse.read_tokens) if reuse.read_tokens else None,
            "prefix_cache_bytes": used.nbytes,
            "logit_difference": float(difference),
            "prefill_flops": flops and flops.total,
            "uncached_flops": whole and whole.total,
            "flops_share": flops and whole and flops.total / whole.total,
            "price_share": 1 - (1 - read_price) * reuse.read_tokens / length,
        }
    # `generate` compiles as it goes, and a resumed run's process has not yet sent either request.
    has_run = bench.keep(("sent", point.resolved), lambda: bench.round) < bench.round or bench.first
    uncached = bench.time("uncached", lambda: send(None), has_run)
    # Each sample starts from the same entries.
    cached = bench.time("first_token", lambda: send(primed.copy()), has_run)
    yield {"uncached": uncached, "first_token": cached, "time_share": cached.seconds / uncached.seconds}


def _keys_and_values(model: Transformer, tokens: Int[np.ndarray, "1 T"]) -> Float[np.ndarray, "2 L T KH"]:
    length = tokens.shape[1]
    layers = prefill(model, tokens, layout.empty(model, bucket(length)))[1].layers
    held = [
        [store.read(np.dtype("float32"))[0, :length].reshape(length, -1) for store in pair] for pair in layers
    ]
    return np.asarray(held).swapaxes(0, 1)


def movement(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    """By layer and position, the length of the change in K and in V, as a share of their own length."""
    if not all(variant.is_plain for variant in point.pattern):
        raise Unsupported(f"attention {point.axes['attention']} keeps no separate K and V for each token")
    length = min(point.context, MAP_TOKENS)
    model, changed = stages.weights(point, bench), length // 8
    prompts = _prompts(point, SecondRequest(length, range(changed, changed + 1)))
    before, after = (_keys_and_values(model, tokens) for tokens in prompts)
    require_finite(point.config, np.isfinite(np.stack([before, after])))
    keys, values = (np.linalg.norm(after - before, axis=-1) / np.linalg.norm(before, axis=-1)).tolist()
    yield {"changed_position": changed, "k_moved_shares": keys, "v_moved_shares": values}
