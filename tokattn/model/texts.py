"""Text into `generate` and out of it, by the checkpoint's own tokenizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from tokattn.errors import UserError
from tokattn.theory.config import ModelConfig
from tokattn.tokens.given import checked
from tokattn.tokens.tokenizer import Tokenizer, kept_tokenizer, local_file


def tokenizer_for(config: ModelConfig, prompts: Any) -> Tokenizer | None:
    """None if the prompts are token ids already."""
    listed = prompts if isinstance(prompts, list | tuple) else [prompts]
    if not any(isinstance(prompt, str) for prompt in listed):
        return None
    if not all(isinstance(prompt, str) for prompt in listed):
        raise UserError("the prompts must be all texts or all lists of token ids")
    name = config.origin.tokenizer
    if name is None or ((file := local_file(name)) and not file.exists()):
        raise UserError(
            f"{config.name} has no tokenizer.json: pass token ids, or load it with tokenizer=NAME"
        )
    return kept_tokenizer(name)


def encoded(tokenizer: Tokenizer, prompts: Any) -> list[list[int]]:
    rows = [
        tokenizer.encode_prompt(checked(text) if text else "")
        for text in np.atleast_1d(np.array(prompts, object))
    ]
    if not all(rows):
        raise UserError(f"{tokenizer.name} makes no token of an empty prompt: write some text")
    return rows


def continuations(
    tokenizer: Tokenizer,
    prompts: Sequence[Int[np.ndarray, "T"]],
    new: Int[np.ndarray, "B M"],
    is_stop: Bool[np.ndarray, "V"],
) -> list[str]:
    def one(prompt: list[int], tokens: Int[np.ndarray, "M"]) -> str:
        # Embeddings are often padded to a round count, with rows that spell nothing.
        spelled = tokens[~is_stop[tokens] & (tokens < tokenizer.vocab_size)].tolist()
        # Some tokenizers drop the space that starts a text, so it is decoded after its prompt.
        return tokenizer.decode(prompt + spelled)[len(tokenizer.decode(prompt)) :]

    return [one(prompt.tolist(), tokens) for prompt, tokens in zip(prompts, new, strict=True)]
