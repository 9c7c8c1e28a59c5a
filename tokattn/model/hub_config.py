"""Reads a Hugging Face `config.json`. `AutoConfig` fills in each family's defaults; no hub code runs."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from tokattn.errors import Unsupported, UserError, first_line, require_count
from tokattn.model import hub_checks
from tokattn.model.families import ALIASES, FAMILIES, WRAPPERS, runnable
from tokattn.model.families.pieces import Fields, present
from tokattn.model.without_torch import without_torch
from tokattn.theory.config import ModelConfig


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as JSON: {first_line(error)}") from error
    if not isinstance(contents, dict):
        raise UserError(f"{path} must hold a JSON object")
    return contents


def read_config(path: Path, name: str) -> ModelConfig:
    stated = read_json(path)
    try:
        with without_torch():
            return _model(stated, name)
    except UserError as error:
        raise type(error)(f"{path}: {error}") from error
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        # transformers checks few values, so one of the wrong kind fails wherever it is first used.
        problem = " ".join(str(error).split())
        raise UserError(f"{path} is not a valid {stated['model_type']} config: {problem}") from error


def _model(stated: Fields, name: str) -> ModelConfig:
    family = stated.get("model_type")
    _require_known(family, *WRAPPERS, *ALIASES)
    nested = stated.get("text_config") if family in WRAPPERS else None
    hub_checks.require_plain_decoder(nested or stated, stated.get("architectures"))
    whole = _with_defaults(stated)
    text = whole.text_config if family in WRAPPERS else whole
    _require_known(text_family := type(text).model_type)
    # An inner config may be saved with only what differs from its family's defaults. An outer one never is.
    if not nested:
        hub_checks.require_sizes(text, stated)
    require_count(num_attention_heads=text.num_attention_heads)
    fields = FAMILIES[text_family](text)
    # transformers ties a mistral3 that does not say, but Mistral Small 3 does not say and is not tied.
    ties = text if family == "mistral3" and "tie_word_embeddings" not in stated else whole
    quantization = stated.get("quantization_config") or (nested or {}).get("quantization_config")
    fields["unimplemented"] = (
        *present(**{f"model_type={family}": family not in runnable.FAMILIES}),
        *fields.get("unimplemented", ()),
        *present(quantization_config=quantization),
    )
    config = ModelConfig.of(
        name=name,
        vocab_size=text.vocab_size,
        d_model=text.hidden_size,
        layers=text.num_hidden_layers,
        heads=text.num_attention_heads,
        max_context=getattr(text, "max_position_embeddings", None),
        tied_embeddings=bool(ties.tie_word_embeddings),
        quantization=str(quantization.get("quant_method", "method not stated")) if quantization else None,
        notes=tuple(hub_checks.notes(stated, hub_checks.defaulted(text, nested or stated))),
        **fields,
    )
    hub_checks.require_all_read(text, nested or stated, config)
    return config


def _require_known(family: Any, *others: str) -> None:
    if family not in (known := sorted([*FAMILIES, *others])):
        listed = ", ".join(name for name in known if not name.endswith("_text"))
        raise Unsupported(f"tokattn has no formulas for model_type {family!r}: it reads {listed}")


def _with_defaults(stated: Fields) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is absent is no news
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    family = ALIASES.get(stated["model_type"], stated["model_type"])
    try:
        return AutoConfig.for_model(**copy.deepcopy(stated) | {"model_type": family})  # it edits inner dicts
    except StrictDataclassError as error:
        raise ValueError(error) from error
