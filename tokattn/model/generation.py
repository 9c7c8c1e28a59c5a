"""Prefill and decoding. The whole decode loop runs on the device, and lengths are bucketed."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tokattn.attention import mesh, pattern
from tokattn.attention.positions import Span
from tokattn.devices import platform
from tokattn.devices.matmul import STREAMING_OPTIONS, streaming
from tokattn.errors import UserError, require_count
from tokattn.model import texts
from tokattn.model.sampling import Sampler
from tokattn.model.transformer import Cache, Transformer, checked_tokens, for_length, require_positions
from tokattn.theory.chip import CPU
from tokattn.theory.config import ModelConfig

Prompts = Int[Array | np.ndarray, "B T"] | Sequence[Sequence[int]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class History:
    """What naive decoding carries in place of a cache: the text itself."""

    tokens: Int[Array, "B T"]
    length: Int[Array, "B"]


class Prefiller(Protocol):
    """What `generate` asks of a prefix cache: `prefill` into a new cache, by whatever shortcut it has."""

    def prefill(
        self, model: Transformer, prompts: Sequence[Int[np.ndarray, "T"]], capacity: int
    ) -> tuple[Float[Array, "B V"], Cache]: ...


def bucket(length: int, finest: int = 32) -> int:
    """Rounds up to one of four sizes per doubling: few programs, and at most a quarter is padding."""
    step = max(finest, 2 ** ((length - 1).bit_length() - 3))
    return -(-length // step) * step


def feed(
    model: Transformer, tokens: Int[Array, "B T"], count: Int[Array, "B"], cache: Cache | None, fresh: bool
) -> tuple[Float[Array, "B V"], Any]:
    """Runs each row's first `count` tokens. Gives logits for the last of them only, and the cache."""
    start = cache.length if cache else jnp.zeros_like(count)
    x, cache = model.hidden(tokens, Span(start, count, tokens.shape[1], fresh), cache, last_only=True)
    return model.logits(x[:, 0]), cache


def advance(
    model: Transformer, token: Int[Array, "B"], state: Cache | History
) -> tuple[Float[Array, "B V"], Cache | History]:
    """One decode step: from the cache, or by recomputing the whole text."""
    if isinstance(state, Cache):
        return feed(model, token[:, None], jnp.ones_like(token), state, fresh=False)
    state = History(state.tokens.at[jnp.arange(len(token)), state.length].set(token), state.length + 1)
    return feed(model, state.tokens, state.length, None, fresh=True)[0], state


class Decoding(NamedTuple):
    step: Int[Array, ""]
    tokens: Int[Array, "B M"]
    logits: Float[Array, "B M V"] | None
    stopped: Bool[Array, "B"]
    finite: Bool[Array, "B"]  # whether all logits that a token was chosen from were numbers
    state: Cache | History


def decode(
    model: Transformer,
    logits: Float[Array, "B V"],
    state: Cache | History,
    steps: Int[Array, ""] | int,
    sampler: Sampler,
    is_stop: Bool[Array, "V"] | None,
    room: int,
    keep_logits: bool = False,
) -> Decoding:
    """Chooses up to `steps` tokens, the first from `logits`, into a buffer of `room`."""

    def choose(run: Decoding, logits: Float[Array, "B V"], state: Cache | History) -> Decoding:
        token = jnp.where(run.stopped, run.tokens[:, run.step - 1], sampler(logits, run.step))
        # Filling the rest of the row too leaves the stop token there if the loop ends early.
        tokens = jnp.where(jnp.arange(room) >= run.step, token[:, None], run.tokens)
        kept = None if run.logits is None else run.logits.at[:, run.step].set(logits)
        finite = run.finite & (run.stopped | jnp.isfinite(logits).all(-1))
        stopped = run.stopped if is_stop is None else is_stop[token]
        return Decoding(run.step + 1, tokens, kept, stopped, finite, state)

    batch, vocabulary = logits.shape
    kept = jnp.full((batch, room, vocabulary), jnp.nan, jnp.float32) if keep_logits else None
    tokens = jnp.zeros((batch, room), jnp.int32)
    start = Decoding(jnp.int32(0), tokens, kept, jnp.zeros(batch, bool), jnp.ones(batch, bool), state)
    return jax.lax.while_loop(
        lambda run: run.step < steps if is_stop is None else (run.step < steps) & ~run.stopped.all(),
        lambda run: choose(run, *advance(model, run.tokens[:, run.step - 1], run.state)),
        choose(start, logits, state),
    )


def require_finite(config: ModelConfig, finite: Bool[Array | np.ndarray, "..."] | np.bool_) -> None:
    """NaN logits would otherwise pass for token 0."""
    if not np.all(finite):
        overflows = "float16" in (config.dtype, config.cache_dtype)
        mend = (
            "float16 overflows at 65,504, so use bfloat16 or float32"
            if overflows
            else "check its weights and layers"
        )
        raise UserError(f"the logits of {config.name} are NaN or infinite: {mend}")


def streams(state: Cache | History) -> bool:
    """Whether decoding from this state is best traced under `streaming`, with `STREAMING_OPTIONS`."""
    one_sequence = isinstance(state, Cache) and state.length.shape == (1,)
    return one_sequence and platform.current() == CPU and mesh.size() == 1


_feed = jax.jit(feed, static_argnames="fresh", donate_argnames="cache")
_jit_decode = functools.partial(
    jax.jit, decode, static_argnames=("room", "keep_logits"), donate_argnames="state"
)
_decode = {False: _jit_decode(), True: _jit_decode(compiler_options=STREAMING_OPTIONS)}
_init_cache = jax.jit(Transformer.init_cache, static_argnums=(1, 2))


def pack(
    model: Transformer, prompts: Prompts, finest: int = 32, least_width: int = 1
) -> tuple[Int[np.ndarray, "B T"], Int[np.ndarray, "B"]]:
    """Prompts of any lengths as one right-padded array, with each row's real length."""
    listed = np.atleast_1d(prompts) if not isinstance(prompts, list | tuple) else prompts
    if any(np.isscalar(prompt) or isinstance(prompt, Mapping) for prompt in listed):
        raise UserError(
            "tokens must be one list of ids for each prompt, such as [[5, 6, 7]]; generate also takes texts"
        )
    rows = [checked_tokens(model.config, prompt, ndim=1) for prompt in listed]
    if not rows:
        raise UserError("tokens must hold at least one prompt")
    count = np.array([len(row) for row in rows], np.int32)
    width = 1 if max(count.max(), least_width) == 1 else bucket(int(count.max()), finest)
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows]), count


def prefill(model: Transformer, tokens: Prompts, cache: Cache) -> tuple[Float[Array, "B V"], Cache]:
    """Appends tokens to a cache, empty or filled. Gives each row's next-token logits and the new cache.

    The cache is updated in place, so the one passed in cannot be used again.
    """
    return append(model, tokens, cache)


def append(
    model: Transformer, tokens: Prompts, cache: Cache, least_width: int = 1
) -> tuple[Float[Array, "B V"], Cache]:
    if any(leaf.is_deleted() for leaf in jax.tree.leaves(cache)):
        raise UserError("this cache was updated in place by an earlier call: use the one that it returned")
    held = np.asarray(cache.length)
    # After a filled cache, each token of padding attends to all of it, so there is less padding.
    padded, count = pack(model, tokens, 16 if held.any() else 32, least_width)
    if len(held) != len(count):
        raise UserError(f"the cache has {len(held)} rows, but there are {len(count)} prompts")
    needed = int((held + count).max())
    require_positions(model.config, needed)
    if needed > cache.capacity:
        raise UserError(
            f"{needed} tokens run past the cache's capacity of {cache.capacity}: make a larger one"
        )
    return _feed(model, padded, count, cache, fresh=not held.any())


def _is_stop(config: ModelConfig, stop_tokens: Iterable[int] | int | None) -> Bool[np.ndarray, "V"]:
    if stop_tokens is None:
        return np.isin(np.arange(config.vocab_size), config.origin.stop_tokens)
    ids = list(stop_tokens) if np.iterable(stop_tokens) else [stop_tokens]
    try:
        return np.isin(
            np.arange(config.vocab_size), checked_tokens(config, np.ravel(ids), ndim=1) if ids else []
        )
    except ValueError as error:
        raise UserError(
            f"stop_tokens must be token ids from 0 to {config.vocab_size - 1}, such as [2]"
        ) from error


def generate(
    model: Transformer,
    tokens: Prompts | str | Sequence[str],
    max_new_tokens: int = 64,
    cached: bool = True,
    *,
    temperature: float | None = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    stop_tokens: Iterable[int] | int | None = None,
    return_logits: bool = False,
    prefix_cache: Prefiller | None = None,
) -> Any:
    """The new tokens, [B, max_new_tokens]. A row that has stopped repeats its stop token.

    Given a text, or a list of texts, it gives what follows each, up to any stop token. `stop_tokens` are by
    default the checkpoint's own; with `[]`, it never stops early.
    With `return_logits`, also the logits that each was chosen from, [B, max_new_tokens, V]. Those after a
    row's stop token mean nothing. A `prefix_cache` keeps prompts' keys and values from one call to the next.
    """
    if prefix_cache is not None and not cached:
        raise UserError("a prefix cache holds keys and values, which cached=False never keeps: drop either")
    if not cached:
        pattern.require_fit_for("decoding without a cache", model.config.attention)
    require_count(max_new_tokens=max_new_tokens)
    sampler = Sampler.of(temperature, top_k, top_p, seed)
    tokenizer = texts.tokenizer_for(model.config, tokens)
    prompts = texts.encoded(tokenizer, tokens) if tokenizer else cast(Prompts, tokens)
    padded, count = pack(model, prompts)
    needed = int(count.max()) + max_new_tokens - 1  # the last token is chosen, but never run
    require_positions(model.config, needed)
    model, is_stop = for_length(model, needed), _is_stop(model.config, stop_tokens)
    rows = [row[:length] for row, length in zip(padded, count, strict=True)]

    state: Cache | History
    if prefix_cache is not None:
        logits, state = prefix_cache.prefill(model, rows, bucket(needed))
    elif cached:
        logits, state = _feed(
            model, padded, count, _init_cache(model, len(count), bucket(needed)), fresh=True
        )
    else:
        text = np.pad(padded, [(0, 0), (0, bucket(needed) - padded.shape[1])])
        logits, state = (
            _feed(model, padded, count, None, fresh=True)[0],
            History(*jax.device_put((text, count))),
        )
    with streaming(streams(state)):
        loop = _decode[streaming.value]
        run = loop(
            model, logits, state, max_new_tokens, sampler, is_stop, bucket(max_new_tokens), return_logits
        )
    require_finite(model.config, np.asarray(run.finite))
    # Cut on the host: on the device, each new length would compile a program of its own.
    cut = functools.partial(jax.tree.map, lambda x: jax.device_put(np.asarray(x)[:, :max_new_tokens]))
    new = cut(run.tokens)
    if tokenizer:
        new = texts.continuations(tokenizer, rows, np.asarray(new), is_stop)
        new = new[0] if isinstance(tokens, str) else new
    return (new, cut(run.logits)) if return_logits else new
