"""Each softmax variant against its paper's rule, written out in float64, a token and a head at a time."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from support import MICRO

import tokattn
from tokattn.attention import pattern
from tokattn.attention.positions import Span
from tokattn.model.source import find

HEADS, GROUP, SIZE, LENGTH = 4, 2, 8, 75
X = 2 * np.random.default_rng(0).standard_normal((2, LENGTH, 32)).astype(np.float32)
PROMPTS = np.array([41, 30], np.int32)


def matrix(dense):
    return np.asarray(dense.weight[...], np.float64).T


def rope(x, position):
    half = x.shape[-1] // 2
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * position * 1e4 ** -(np.arange(half) / half))
    return np.concatenate([turned.real, turned.imag], -1)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class Head:
    """One KV head under full attention. A subclass changes one step."""

    def __init__(self, q, k, v, first, prompt):
        self.raw_q, self.raw_k, self.first, self.prompt = q, k, first, prompt
        self.q = np.stack([rope(x, t) for t, x in enumerate(q)])
        self.k, self.v = self.stored(np.stack([rope(x, t) for t, x in enumerate(k)])), self.stored(v)
        self.held, self.tally = [], np.zeros(LENGTH)

    def stored(self, vectors):
        return vectors

    def keys(self, t):
        return list(range(t + 1))

    def scores(self, t, keys):
        return self.q[t] @ self.k[keys].T / SIZE**0.5

    def output(self, t):
        keys = self.keys(t)
        weights = softmax(self.scores(t, keys))
        self.tally[keys] += weights.sum(0)
        return weights @ self.v[keys]


def masked(rule):
    return type("Masked", (Head,), {"keys": lambda self, t: [s for s in range(t + 1) if rule(t, s)]})


class Streaming(Head):
    def keys(self, t):
        return sorted({*range(min(3, t + 1)), *range(max(t - 9, 0), t + 1)})

    def scores(self, t, keys):
        renumbered = np.stack([rope(self.raw_k[key], slot) for slot, key in enumerate(keys)])
        return rope(self.raw_q[t], len(keys) - 1) @ renumbered.T / SIZE**0.5


@tokattn.score_variant()
def by_position(score, query, key, head):
    return score * jnp.log(query + 2) + key / 4


class StreamingByPosition(Streaming):
    def scores(self, t, keys):
        return super().scores(t, keys) * np.log(len(keys) + 1) + np.arange(len(keys)) / 4


def top_blocks(block, top, base=Head):
    class TopBlocks(base):
        def keys(self, t):
            seen = super().keys(t)
            *earlier, own = (seen[at : at + block] for at in range(0, len(seen), block))
            earlier.sort(key=lambda keys: -(self.q[t] @ self.k[keys].mean(0)).sum())
            return [key for keys in (*earlier[: top - 1], own) for key in keys]

    return TopBlocks


class H2O(Head):
    def keys(self, t):
        if len(self.held) == 12:
            self.held.remove(min(self.held[:-5], key=lambda key: self.tally[key]))
        self.held.append(t)
        return self.held


class SnapKV(Head):
    """A budget of 16, with 4 voters and a pool of 3."""

    def keys(self, t):
        if t < self.prompt:
            return super().keys(t)
        earlier = self.prompt - 4
        if t == self.prompt:
            voters = range(earlier, t)
            votes = sum(softmax(self.scores(voter, range(voter + 1)))[:, :earlier].sum(0) for voter in voters)
            pooled = [votes[max(key - 1, 0) : key + 2].max() for key in range(earlier)]
            self.ranked = sorted(range(earlier), key=lambda key: (pooled[key], key), reverse=True)
        recent = list(range(max(earlier, t - 8), t + 1))
        return self.ranked[: 16 - len(recent)] + recent


@tokattn.score_variant(params=lambda config: {"slopes": jnp.linspace(0.1, 1, config.heads)})
def capped(score, query, key, head, params, cap=3.0):
    return cap * jnp.tanh(score / cap) - params["slopes"][head] * jnp.log1p(query - key)


def with_cap(base):
    class Capped(base):
        def scores(self, t, keys):
            slopes = np.linspace(0.1, 1, HEADS)[self.first : self.first + GROUP, None]
            return 3 * np.tanh(super().scores(t, keys) / 3) - slopes * np.log1p(t - np.array(keys))

    return Capped


@tokattn.storage_variant(decode=lambda bits, scale, size: (2.0 * jnp.unpackbits(bits, -1, size) - 1) * scale)
def signs(vectors):
    return jnp.packbits(vectors > 0, -1), abs(vectors).mean(-1, keepdims=True)


def storing(rounding, base=Head):
    return type("Storing", (base,), {"stored": lambda self, vectors: rounding(vectors)})


def as_signs(x):
    return np.sign(x) * abs(x).mean(-1, keepdims=True)


def as_int8(x):
    step = abs(x).max(-1, keepdims=True) / 127
    return np.round(x / step) * step


def as_int4(x):
    lowest = x.min(-1, keepdims=True).astype(ml_dtypes.bfloat16).astype(float)
    step = ((x.max(-1, keepdims=True) - lowest) / 15).astype(ml_dtypes.bfloat16).astype(float)
    return lowest + step * np.round((x - lowest) / step).clip(0, 15)


def standard(kind, layer, x, prompt):
    heads = (x @ matrix(layer.qkv)).reshape(LENGTH, -1, SIZE)
    q, k, v = np.split(heads, [HEADS, HEADS + HEADS // GROUP], 1)
    groups = [kind(q[:, n : n + GROUP], k[:, n // GROUP], v[:, n // GROUP], n, prompt) for n in (0, GROUP)]
    out = np.array([[group.output(t) for group in groups] for t in range(LENGTH)])
    return out.reshape(LENGTH, -1) @ matrix(layer.out)


def latent(top, layer, x, prompt):
    """With every head's keys and values made in full. The latent has 6 entries, and a position 4."""

    def norm(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)

    def placed(x):
        return np.stack(
            [np.concatenate([rope(one[..., :4], t), one[..., 4:]], -1) for t, one in enumerate(x)]
        )

    query_input = norm(x @ matrix(layer.q_down.layers[0]))
    q = (query_input @ matrix(layer.q_up)).reshape(LENGTH, HEADS, -1)
    down = x @ matrix(layer.kv_down)
    k, v = ((norm(down[:, :6]) @ matrix(up)).reshape(LENGTH, HEADS, -1) for up in (layer.k_up, layer.v_up))
    scores = np.einsum("tnh,snh->nts", q[..., :-4], k)
    scores += np.einsum("tnh,sh->nts", placed(q[..., -4:]), placed(down[:, 6:]))
    seen = np.tri(LENGTH, dtype=bool)
    if top:
        weights = {name: np.asarray(w[...], float).T for name, w in layer.attend.params["selection"].items()}
        key = x @ weights["key"]
        key = (key - key.mean(-1, keepdims=True)) / np.sqrt(key.var(-1, keepdims=True) + 1e-6)
        queries = placed((query_input @ weights["queries"]).reshape(LENGTH, -1, 6))
        ranks = np.einsum("tn,tns->ts", x @ weights["shares"], np.maximum(queries @ placed(key).T, 0))
        seen &= np.where(seen, -ranks, np.inf).argsort(-1, kind="stable").argsort(-1) < top
    weights = softmax(np.where(seen, scores / q.shape[-1] ** 0.5, -np.inf))
    return np.einsum("nts,snh->tnh", weights, v).reshape(LENGTH, -1) @ matrix(layer.out)


def named(name, **settings):
    return pattern.resolve(name)[0](**settings)


def case(variant, kind, cache_dtype=None, slow=False):
    reference = kind if isinstance(kind, functools.partial) else functools.partial(standard, kind)
    name = "-".join(filter(None, [repr(variant).replace(" ", ""), cache_dtype]))
    return pytest.param(variant, reference, cache_dtype, id=name, marks=[pytest.mark.slow] * slow)


LATENT = {"kv_rank": 6, "rope_dim": 4, "q_rank": 10}
STREAMING, HEAVY = named("streaming", window=10, first=3), named("h2o", budget=12)
CASES = [
    case(named("full"), Head),
    case(named("sliding", window=7), masked(lambda t, s: s > t - 7)),
    case(named("sinks", window=7, first=2), masked(lambda t, s: s > t - 7 or s < 2), slow=True),
    case(
        named("block_sparse", block=4, local=2, stride=3),
        masked(lambda t, s: s // 4 >= t // 4 - 1 or s % 12 < 4),
        slow=True,
    ),
    case(STREAMING, Streaming),
    case(STREAMING & by_position, StreamingByPosition, slow=True),
    case(named("top_blocks", block=4, top=3), top_blocks(4, 3)),
    case(named("top_blocks", block=34, top=2), top_blocks(34, 2), slow=True),
    case(HEAVY, H2O),
    case(named("snapkv", budget=16, observed=4, pool=3), SnapKV),
    case(named("latent", **LATENT), functools.partial(latent, None)),
    case(named("indexed", **LATENT, top=9, index_heads=8, index_dim=6), functools.partial(latent, 9)),
    case(capped, with_cap(Head)),
    case(named("full"), storing(as_int8), "int8", slow=True),
    case(named("full"), storing(lambda x: x.astype(ml_dtypes.float8_e4m3fn).astype(float)), "fp8", slow=True),
    case(named("full"), storing(lambda x: x.astype(ml_dtypes.bfloat16).astype(float)), "bfloat16", slow=True),
    case(named("sliding", window=7), storing(as_int4, masked(lambda t, s: s > t - 7)), "int4"),
    case(
        named("top_blocks", block=4, top=3) & capped,
        storing(as_int8, with_cap(top_blocks(4, 3))),
        "int8",
        True,
    ),
    case(named("top_blocks", block=34, top=2) & capped, with_cap(top_blocks(34, 2)), slow=True),
    case(HEAVY & capped & signs, storing(as_signs, with_cap(H2O)), slow=True),
    case(
        named("sinks", window=30, first=1) & HEAVY(budget=40) & named("top_blocks", block=2, top=3) & capped,
        with_cap(top_blocks(2, 3, masked(lambda t, s: s > t - 30 or s < 1))),
        slow=True,
    ),
]


@jax.jit
def routes(layer, x):
    """In one call; and a padded prompt followed by one chunk, or by decode steps."""
    prompt, cache = layer(x[:, :45], Span(0 * PROMPTS, PROMPTS, 45, True), layer.init_cache(2, LENGTH))
    rest = jnp.stack([row[start : start + 34] for row, start in zip(x, PROMPTS, strict=True)])
    chunk, _ = layer(rest, Span(PROMPTS, np.full(2, 34), 34, False), cache)

    def step(cache, offset):
        out, cache = layer(rest[:, offset, None], Span(PROMPTS + offset, np.ones(2, int), 1, False), cache)
        return cache, out[:, 0]

    steps = jax.lax.scan(step, cache, jnp.arange(34))[1].swapaxes(0, 1)
    return layer(x, Span.whole(2, LENGTH), None)[0], prompt, chunk, steps


@pytest.mark.parametrize(("variant", "reference", "cache_dtype"), CASES)
def test_every_route_follows_the_rule(variant, reference, cache_dtype):
    config = find("tiny", **MICRO, attention=variant, cache_dtype=cache_dtype).config
    layer = variant.build(config, nnx.Rngs(0))
    whole, prompt, chunk, steps = routes(layer, X)
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=2e-4)
    for row, start in enumerate(PROMPTS):
        close(whole[row], reference(layer, X[row].astype(float), LENGTH))
        expected = reference(layer, X[row].astype(float), start)
        close(prompt[row, :start], expected[:start])
        close(chunk[row], expected[start : start + 34])
        close(steps[row], expected[start : start + 34])
