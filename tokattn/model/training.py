"""AdamW on the one Transformer. Weights are kept in float32, and cast to the model's dtype for each pass."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from tokattn.attention import pattern
from tokattn.errors import UserError
from tokattn.model.data import UNSCORED, Batch, Data
from tokattn.model.recipe import Recipe
from tokattn.model.transformer import Transformer, abstract_model

FLOAT16_LOSS_SCALE = 1024.0  # each token's share of a mean's gradient would otherwise underflow

HELD_OUT_SEED = 2**32  # the same held-out batches for every run


class State(NamedTuple):
    weights: Transformer
    optimiser: optax.OptState


def schedule(recipe: Recipe) -> optax.Schedule:
    warmup, peak = int(recipe.warmup_share * recipe.steps), recipe.learning_rate
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, recipe.steps, peak / 10)


def optimiser(recipe: Recipe) -> optax.GradientTransformation:
    def matrices(weights: Transformer) -> Transformer:
        return jax.tree.map(lambda leaf: leaf.ndim > 1, weights)

    adamw = optax.adamw(schedule(recipe), b2=0.95, weight_decay=recipe.weight_decay, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(recipe.clip_norm), adamw)


def start(model: Transformer, recipe: Recipe) -> State:
    pattern.require_fit_for("training", model.config.attention)
    weights = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.float32), model)  # a copy: steps overwrite it
    return State(weights, optimiser(recipe).init(weights))


def as_model(weights: Transformer) -> Transformer:
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), weights, abstract_model(weights.config))


@jax.jit
def score(weights: Transformer, batch: Batch) -> tuple[Float[Array, "B T"], Bool[Array, "B T"]]:
    """Each position's loss in nats, and whether its target was the likeliest token."""
    logits, targets = as_model(weights)(batch.tokens), jnp.asarray(batch.targets)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
    return losses, logits.argmax(-1) == targets


def loss_and_gradients(weights: Transformer, batch: Batch) -> tuple[Float[Array, ""], Transformer]:
    def mean_loss(weights: Transformer) -> Float[Array, ""]:
        return score(weights, batch)[0].mean(where=batch.targets != UNSCORED)

    scale = FLOAT16_LOSS_SCALE if weights.config.dtype == "float16" else 1.0
    loss, backward = jax.vjp(mean_loss, weights)
    (scaled,) = backward(jnp.float32(scale))
    return loss, jax.tree.map(lambda gradient: gradient / scale, scaled)


def step(recipe: Recipe, batch: Batch, state: State) -> tuple[Float[Array, ""], State]:
    loss, gradients = loss_and_gradients(state.weights, batch)
    updates, moments = optimiser(recipe).update(gradients, state.optimiser, state.weights)
    return loss, State(optax.apply_updates(state.weights, updates), moments)


class Trainer:
    def __init__(
        self, model: Transformer, data: Data, recipe: Recipe, rows: int, context: int, seed: int
    ) -> None:
        self.data, self.recipe, self.rows, self.context, self.seed = data, recipe, rows, context, seed
        self.state, self.steps_done = start(model, recipe), 0
        structure = jax.tree.structure(self.state)

        @functools.partial(jax.jit, donate_argnums=1)
        def flat_step(batch: Batch, leaves: list[Array]) -> tuple[Array, list[Array]]:
            loss, state = step(recipe, batch, jax.tree.unflatten(structure, leaves))
            return loss, jax.tree.leaves(state)

        self._step = flat_step  # on flat lists, since walking the modules would cost as much as a small step

    def _batch(self, index: int) -> Batch:
        return self.data.batch(np.random.default_rng([self.seed, index]), self.rows, self.context, False)

    def step_bytes(self) -> int:
        """What the compiler reserves for a step."""
        sizes = self._step.lower(self._batch(0), jax.tree.leaves(self.state)).compile().memory_analysis()
        assert sizes is not None
        return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes

    def train_to(self, stop: int) -> float | None:
        """Gives the mean loss of the steps that it took."""
        leaves, structure = jax.tree.flatten(self.state)
        losses = []
        for index in range(self.steps_done, stop):
            loss, leaves = self._step(self._batch(index), leaves)
            losses.append(loss)
        self.state, self.steps_done = jax.tree.unflatten(structure, leaves), stop
        mean = float(np.mean(jax.device_get(losses))) if losses else None
        self._require_finite(mean or 0)
        return mean

    def _require_finite(self, losses: float | Float[np.ndarray, "N"]) -> None:
        if not np.isfinite(losses).all():
            raise UserError(
                f"the loss is not finite by step {self.steps_done}: lower train.learning_rate, or use float32"
            )

    def held_out(self, context: int) -> tuple[Float[np.ndarray, "R T"], Float[np.ndarray, "R T"]]:
        """Each held-out position's loss and hit, with NaN where it is not scored."""
        random = np.random.default_rng(HELD_OUT_SEED)
        batches = [self.data.batch(random, self.rows, context, True) for _ in range(self.recipe.eval_batches)]
        scored = np.concatenate([batch.targets for batch in batches]) != UNSCORED
        scores = (score(self.state.weights, batch) for batch in batches)
        losses, hits = map(np.concatenate, zip(*scores, strict=True))
        self._require_finite(losses[scored])  # or it would pass for a position that is not scored
        return np.where(scored, losses, np.nan), np.where(scored, hits, np.nan)
