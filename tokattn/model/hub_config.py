"""Reads a Hugging Face `config.json`. `AutoConfig` fills in each family's defaults; no hub code runs."""

import contextlib
import copy
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokattn.errors import Unsupported, UserError, first_line
from tokattn.families import FAMILIES, RESTATED, WRAPPERS
from tokattn.families.family import Fields
from tokattn.model import hub_checks, hub_formats
from tokattn.model.without_torch import without_torch
from tokattn.theory.config import ModelConfig

CONFIG, GENERATION, QUANTIZATION = "config.json", "generation_config.json", "hf_quant_config.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as JSON: {first_line(error)}") from error
    if not isinstance(contents, dict):
        raise UserError(f"{path} must hold a JSON object")
    return contents


def read_config(path: Path, name: str) -> ModelConfig:
    """A file of another name is not taken to be its folder's."""
    beside = path.with_name(QUANTIZATION)
    has_own_file = path.name == CONFIG and beside.exists()
    return from_stated(read_json(path), name, str(path), read_json(beside) if has_own_file else None)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """transformers warns about settings of published models, in words that read as errors."""
    loggers = [
        logging.getLogger(f"transformers.{name}") for name in ("modeling_rope_utils", "configuration_utils")
    ]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def from_stated(stated: Fields, name: str, where: str, quantization: Fields | None = None) -> ModelConfig:
    try:
        with without_torch(), _quiet():
            return _model(stated, name, quantization)
    except UserError as error:
        raise type(error)(f"{where}: {error}") from error
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        # transformers checks few values, so one of the wrong kind fails wherever it is first used.
        problem = " ".join(str(error).split())
        raise UserError(f"{where} is not a valid {stated['model_type']} config: {problem}") from error


def stop_tokens(folder: Path) -> tuple[int, ...]:
    """As transformers takes them: from the settings for generating, or else from the config."""
    path = folder / (GENERATION if (folder / GENERATION).exists() else CONFIG)
    stated, config = read_json(path), read_json(folder / CONFIG)
    places = (stated, config, config.get("text_config") or {})
    found: Any = next((one["eos_token_id"] for one in places if one.get("eos_token_id") is not None), [])
    ids = found if isinstance(found, list) else [found]
    if not all(type(one) is int for one in ids):
        raise UserError(f"{path}: eos_token_id={found!r} must be a token id, or a list of them")
    return tuple(ids)


def _model(stated: Fields, name: str, quantization: Fields | None) -> ModelConfig:
    _require_known(outer := stated.get("model_type"), *WRAPPERS, *RESTATED)
    stated = RESTATED.get(str(outer), dict)(stated)
    is_wrapped = (outer := stated["model_type"]) in WRAPPERS
    nested = stated.get("text_config") if is_wrapped else None
    own = nested or stated
    hub_checks.require_plain_decoder(own, stated.get("architectures"))
    whole = _with_defaults(stated)
    text = whole.text_config if is_wrapped else whole
    _require_known(inner := type(text).model_type)
    family = FAMILIES[inner]
    hub_checks.require_layers_read(own, family)
    first = text.per_layer_config[0] if family.layer_keys else text
    # An inner config may be saved with only what differs from its family's defaults. An outer one never is.
    if not nested:
        hub_checks.require_sizes(first, stated)
    hub_checks.require_counts(first)
    # transformers ties a mistral3 that does not say, but Mistral Small 3 does not say and is not tied.
    is_text_that_ties = outer == "llama4" or (outer == "mistral3" and "tie_word_embeddings" not in stated)
    ties = text if is_text_that_ties or not hasattr(whole, "tie_word_embeddings") else whole
    fields = {
        "name": name,
        "family": inner,
        "vocab_size": text.vocab_size,
        "d_model": text.hidden_size,
        "layers": text.num_hidden_layers,
        "heads": first.num_attention_heads,
        "max_context": getattr(text, "max_position_embeddings", None),
        "tied_embeddings": bool(ties.tie_word_embeddings),
    } | family.read(text)
    has_experts = bool(fields.get("experts"))
    defaults = [
        key for key in hub_checks.defaulted(first, own) if has_experts or not re.search("expert|moe", key)
    ]
    fields["notes"] = tuple(hub_checks.notes(stated, defaults))
    if declared := hub_formats.declared(stated, quantization):
        fields["quantization"] = hub_formats.quantization(
            declared, family, text.num_hidden_layers, has_experts
        )
    if not (family.runs and inner in (outer, f"{outer}_text")):
        fields["unimplemented"] = (f"model_type={outer}",)
    config = ModelConfig.of(**fields)
    hub_checks.require_all_read(first, own, config)
    return config


def _require_known(family: Any, *others: str) -> None:
    if family not in (known := sorted({*FAMILIES, *others})):
        listed = ", ".join(name for name in known if not name.endswith("_text"))
        raise Unsupported(f"tokattn has no formulas for model_type {family!r}: it reads {listed}")


def _with_defaults(stated: Fields) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is absent is no news
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**copy.deepcopy(stated))  # it edits inner dicts
    except StrictDataclassError as error:
        raise ValueError(error) from error
