"""Text to tokens to IDs to vectors: what a model's first layer is given."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np
import psutil
from jaxtyping import Array, Float, Int

from tokattn.attention.positions import rope_rates, rotate, sinusoidal
from tokattn.attention.variant import Variant
from tokattn.errors import Unsupported, UserError, require_choice
from tokattn.model import trained_config
from tokattn.model.source import Source, find
from tokattn.theory import costs
from tokattn.theory.config import POSITIONS
from tokattn.tokens import given
from tokattn.tokens.tokenizer import GPT2, Tokenizer, load_tokenizer, local_file, shown
from tokattn.units import human_bytes

if TYPE_CHECKING:  # Flax is slow to import, and checking settings needs none
    from tokattn.model.transformer import Transformer

MAX_TOKENS = 1024
MAX_CHARACTERS = 50_000
PADDED_TO = 64  # so that a text of a new length is seldom compiled for


@dataclass(frozen=True)
class Stages:
    """Tokens on their way into the first layer's attention. Under RoPE, `q` and `k` are rotated."""

    embedding: Float[np.ndarray, "T D"]
    input: Float[np.ndarray, "T D"]
    unrotated: Float[np.ndarray, "T N H"]
    q: Float[np.ndarray, "T N H"]
    k: Float[np.ndarray, "T K H"]
    v: Float[np.ndarray, "T K H"]


@dataclass(frozen=True)
class Embedded:
    tokens: list[bytes]
    ids: list[int]
    position: str
    # A row a token: embedding and input; position_vector, if one is added; under RoPE, angles and queries.
    vectors: dict[str, Float[np.ndarray, "T X"]]

    def rows(self) -> list[dict[str, Any]]:
        return [
            row | {name: vector[index].tolist() for name, vector in self.vectors.items()}
            for index, row in enumerate(token_rows(self.tokens, self.ids))
        ]


def token_rows(tokens: list[bytes], ids: list[int]) -> list[dict[str, Any]]:
    """IDs spell the text, so here they are text: a row's numbers may be sent to W&B."""
    return [
        {"token_index": index, "token": shown(token), "token_hex": token.hex(" "), "token_id": str(id_)}
        for index, (token, id_) in enumerate(zip(tokens, ids, strict=True))
    ]


def tokenizer_for(source: Source, name: str | Path | None = None) -> Tokenizer:
    """A checkpoint's own tokenizer. Random weights have none, so they read bytes."""
    name = name or trained_config.tokenizer_of(source.location)
    if name is None and source.location and (own := local_file(source.location)) and not own.exists():
        raise UserError(f"{source.location} holds no {own.name}: set tokenizer to what it was trained with")
    tokenizer = load_tokenizer(name or source.location or "bytes")
    if tokenizer.vocab_size > source.config.vocab_size:
        mend = "name one that fits" if source.location else f"set model.vocab_size={tokenizer.vocab_size}"
        raise UserError(
            f"tokenizer {tokenizer.name} has {tokenizer.vocab_size:,} tokens, and {source.config.name} "
            f"only {source.config.vocab_size:,} embedding rows: {mend}"
        )
    return tokenizer


def token_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    if len(text) > MAX_CHARACTERS or len(ids := tokenizer.encode(given.checked(text))) > MAX_TOKENS:
        raise UserError(f"the text is over {MAX_TOKENS:,} tokens of {tokenizer.name}: use a part of it")
    if not ids:
        raise UserError(f"{tokenizer.name} makes no token of the text: write a sentence")
    return ids


def first_layer(source: Source, seed: int = 0) -> "Transformer":
    """A model of which the embedding and the first layer are used. Of random weights, no more are made."""
    from tokattn.model.loading import materialise
    from tokattn.model.transformer import require_runnable

    require_runnable(source.config)
    if not (first := cast(Variant, source.config.attention[0])).is_plain:
        raise Unsupported(
            f"{source.config.name}'s first layer has no ordinary queries and keys to show: "
            "use a model with full or windowed attention"
        )
    if source.location is None:
        source = source.changed(layers=1, attention=first, tied_embeddings=True)
    needed, free = costs.weight_bytes(source.config) or 0, psutil.virtual_memory().available
    if needed > free:
        raise UserError(
            f"the weights of {source.config.name} take {human_bytes(needed)}, and {human_bytes(free)} "
            "is free: use a smaller model"
        )
    return materialise(source, seed)


def with_position(model: "Transformer", position: str | None) -> "Transformer":
    """The same weights under another scheme."""
    if position is None or position == model.config.position:
        return model
    require_choice("position", position, POSITIONS)
    if position == "learned":
        raise UserError(f"{model.config.name} has learned no positions: choose another scheme, or GPT-2")
    changed = jax.tree.map(lambda weight: weight, model)  # new modules around the same buffers
    changed.config, changed.position_table = dataclasses.replace(model.config, position=position), None
    return changed


@jax.jit
def _stages(model: "Transformer", ids: Int[Array, "1 T"], positions: Int[Array, "1 T"]) -> tuple[Array, ...]:
    block: Any = model.blocks[0]
    x = model.embed(ids, positions)
    q, k, v = block.attention.split(block.attention_norm(x))
    rotated = (rotate(part, positions, model.config) for part in (q, k))
    return model.embedding[...][ids], x, q, *rotated, v


def stages(model: "Transformer", ids: Int[np.ndarray, "T"], positions: Int[np.ndarray, "T"]) -> Stages:
    padded = (np.pad(part, (0, -len(ids) % PADDED_TO))[None] for part in (ids, positions))
    with jax.default_matmul_precision("highest"):
        return Stages(*(np.asarray(part, np.float32)[0, : len(ids)] for part in _stages(model, *padded)))


def embed(model: "Transformer", tokenizer: Tokenizer, text: str) -> Embedded:
    from tokattn.model.transformer import require_positions

    config, ids = model.config, token_ids(tokenizer, text)
    require_positions(config, len(ids))
    positions = np.arange(len(ids))
    found = stages(model, np.array(ids), positions)
    vectors = {"embedding": found.embedding}
    if model.position_table is not None:
        vectors["position_vector"] = np.asarray(model.position_table[...], np.float32)[positions]
    elif config.position == "sinusoidal":
        table = sinusoidal(jax.numpy.arange(MAX_TOKENS), config.d_model)
        vectors["position_vector"] = np.asarray(table)[positions]
    vectors["input"] = found.input
    if config.position == "rope":
        angles = np.outer(positions, rope_rates(config.head_dim, config))
        vectors |= {"query": found.unrotated[:, 0], "angles": angles, "rotated_query": found.q[:, 0]}
    return Embedded([tokenizer.token_bytes(token) for token in ids], ids, config.position, vectors)


def embed_text(
    text: str, model: str | Path = GPT2, *, position: str | None = None, tokenizer: str | Path | None = None
) -> Embedded:
    """A text's tokens, IDs and vectors. `position` replaces the model's own scheme."""
    source = find(model)
    reader = tokenizer_for(source, tokenizer)
    token_ids(reader, text)  # refused before the weights are read
    return embed(with_position(first_layer(source), position), reader, text)
