"""A mixture of experts. Only those that a token is sent to are read and computed."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tokattn.attention.dense import Dense
from tokattn.attention.tiles import places_in_tiles
from tokattn.devices.matmul import project, project_by_one_of
from tokattn.model.mlp import Mlp, activated, make_norm
from tokattn.theory import layers
from tokattn.theory.activations import expert_tile
from tokattn.theory.config import ModelConfig


class Stack(nnx.Module):
    """A linear layer for each expert."""

    def __init__(self, count: int, inputs: int, outputs: int, bias: bool, dtype: str, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(
            jax.random.normal(rngs.params(), (count, outputs, inputs), dtype) * inputs**-0.5
        )
        self.bias = nnx.Param(jnp.zeros((count, outputs), dtype)) if bias else None

    def __call__(self, x: Float[Array, "R I"], expert: Int[Array, ""]) -> Float[Array, "R O"]:
        out = project_by_one_of(x, self.weight[...], expert)
        return (out if self.bias is None else out + self.bias[...][expert]).astype(x.dtype)


class Experts(nnx.Module):
    def __init__(self, spec: layers.FeedForward, config: ModelConfig, rngs: nnx.Rngs) -> None:
        assert spec.experts
        self.spec, self.kind, self.limit = spec.experts, spec.shared.kind, config.details.swiglu_limit
        stack = functools.partial(
            Stack, self.spec.count, bias=spec.shared.bias, dtype=config.dtype, rngs=rngs
        )
        self.up = stack(config.d_model, spec.expert.inputs * self.spec.dim)
        self.down = stack(self.spec.dim, config.d_model)

    def __call__(
        self, x: Float[Array, "T D"], chosen: Int[Array, "T A"], shares: Float[Array, "T A"]
    ) -> Float[Array, "T D"]:
        """Tokens are sorted into tiles by expert, and each tile is one small MLP."""
        tile, chosen = expert_tile(self.spec, len(x)), chosen.ravel()
        tiles = (len(chosen) + min(self.spec.count, len(chosen)) * (tile - 1)) // tile
        places = places_in_tiles(chosen, self.spec.count, tile)

        def tiled(values: Array, padding: int) -> Array:
            return jnp.full(tiles * tile, padding, values.dtype).at[places].set(values).reshape(tiles, tile)

        def compute(rows: Int[Array, "R"], expert: Int[Array, ""]) -> Float[Array, "R D"]:
            hidden = self.up(x.at[rows].get(mode="clip"), expert)
            return self.down(activated(hidden, self.kind, self.limit), expert)

        def skip(rows: Int[Array, "R"], expert: Int[Array, ""]) -> Float[Array, "R D"]:
            return jnp.zeros((tile, x.shape[1]), x.dtype)

        def add_tile(total: Float[Array, "T D"], one: tuple[Array, Array, Array]) -> tuple[Array, None]:
            rows, expert, share = one
            # There are enough tiles for the most uneven choice, so some stay empty.
            out = (
                compute(rows, expert)
                if tile == 1
                else jax.lax.cond(rows[0] < len(x), compute, skip, rows, expert)
            )
            return total.at[rows].add(share[:, None] * out, mode="drop"), None

        rows = tiled(jnp.arange(len(chosen)) // self.spec.active, padding=len(x))
        zeros = 0 * jax.lax.stop_gradient(x).astype(
            jnp.float32
        )  # or XLA would make every layer's at the start
        total, _ = jax.lax.scan(add_tile, zeros, (rows, tiled(chosen, 0)[:, 0], tiled(shares.ravel(), 0)))
        return total.astype(x.dtype)


class Mixture(nnx.Module):
    """A router, its experts, and any MLP that all tokens share."""

    def __init__(self, spec: layers.FeedForward, config: ModelConfig, rngs: nnx.Rngs) -> None:
        assert spec.experts
        self.spec = experts = spec.experts
        dense = functools.partial(Dense, config.d_model, dtype=config.dtype, rngs=rngs)
        self.router = dense(experts.count, bias=experts.router_bias)
        # Balancing sets it, not gradients. Its values differ by less than 16 bits resolve.
        self.choice_bias = nnx.Variable(jnp.zeros(experts.count, jnp.float32)) if experts.sigmoid else None
        self.experts = Experts(spec, config, rngs)
        self.shared = Mlp(spec.shared, config, rngs) if spec.shared.hidden else None
        self.shared_gate = dense(1) if experts.shared_gate else None

    def route(self, x: Float[Array, "T D"]) -> tuple[Int[Array, "T A"], Float[Array, "T A"]]:
        """Each token's experts, and the share that each has of its output."""
        spec, logits = self.spec, project(x, self.router.weight[...])
        if self.router.bias is not None:
            logits += self.router.bias[...]
        scores = jax.nn.sigmoid(logits) if spec.sigmoid else jax.nn.softmax(logits)
        ranks = logits if self.choice_bias is None else scores + self.choice_bias[...]
        if spec.top_groups < spec.groups:  # a group is judged by its two best experts
            grouped = ranks.reshape(len(x), spec.groups, -1)
            _, best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), spec.top_groups)
            is_open = (jnp.arange(spec.groups)[:, None] == best[:, None]).any(-1, keepdims=True)
            ranks = jnp.where(is_open, grouped, -jnp.inf).reshape(ranks.shape)
        _, chosen = jax.lax.top_k(ranks, spec.active)
        shares = jnp.take_along_axis(scores, chosen, -1)
        if spec.renormalised:
            shares /= shares.sum(-1, keepdims=True) + 1e-20
        return chosen, spec.scale * shares

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        tokens = x.reshape(-1, x.shape[-1])
        out = self.experts(tokens, *self.route(tokens)).reshape(x.shape)
        if self.shared is None:
            return out
        return out + self.shared(x) * (jax.nn.sigmoid(self.shared_gate(x)) if self.shared_gate else 1)


class NormedMixture(Mixture):
    """Gemma 4's. It takes the layer's input as it is, since each of its parts has its own norms."""

    def __init__(self, spec: layers.FeedForward, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(spec, config, rngs)
        self.router_norm, self.experts_norm, self.shared_norm = (make_norm(config, rngs) for _ in range(3))
        self.after_experts, self.after_shared = (make_norm(config, rngs) for _ in range(2))
        self.expert_scales = nnx.Param(jnp.ones(self.spec.count, config.dtype))

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        assert self.shared
        tokens = x.reshape(-1, x.shape[-1])
        chosen, shares = self.route(self.router_norm(tokens) * x.shape[-1] ** -0.5)
        out = self.experts(self.experts_norm(tokens), chosen, shares * self.expert_scales[...][chosen])
        return self.after_experts(out.reshape(x.shape)) + self.after_shared(self.shared(self.shared_norm(x)))
