"""Keeps a `config.json` from being misread: what would change a cost is counted, refused or noted.

`stated` is what the file says, and `filled` is transformers' config, with its family's defaults.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from tokattn.attention.variants.full import full
from tokattn.errors import Unsupported, UserError, require_count
from tokattn.families import WRAPPERS
from tokattn.families.family import Family, Fields
from tokattn.families.pieces import FULL, SLIDING, refuse
from tokattn.theory.config import ModelConfig

SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
# Only some families have these.
LAYOUT_KEYS = (
    *("sliding_window", "interleaved_sliding_window", "attention_chunk_size", "index_topk"),
    *("kv_lora_rank", "kv_sharing_modes", "num_kv_shared_layers"),
    *("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"),
    *("multi_query", "attention_head_type", "num_kv_heads", "n_head_kv"),
)
OTHER_SIZES = ("num_key_value_heads", "head_dim", "ffn_dim", "moe_intermediate_size", "q_lora_rank")
DRAFT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def require_plain_decoder(stated: Fields, architectures: Sequence[str] | None) -> None:
    keys = ("is_encoder_decoder", "add_cross_attention")
    refuse(
        use_bidirectional_attention=stated.get("use_bidirectional_attention") not in (None, False, "vision")
    )
    refuse(**{key: stated.get(key) for key in keys}, **{"is_causal=false": stated.get("is_causal") is False})
    for name in architectures or ():
        refuse(**{f"the architecture {name}": not name.endswith((*GENERATORS, "Model"))})


def require_layers_read(stated: Fields, family: Family) -> None:
    for changes in (stated.get("per_layer_config") or {}).values():
        refuse(**{f"{key} in per_layer_config": key not in family.layer_keys for key in changes})


def require_counts(filled: Any) -> None:
    require_count(num_attention_heads=filled.num_attention_heads, num_hidden_layers=filled.num_hidden_layers)
    for key in ("layer_types", "mlp_layer_types", "indexer_types"):
        if (kinds := getattr(filled, key, None)) and len(kinds) != filled.num_hidden_layers:
            raise UserError(f"{key} lists {len(kinds)} layers of {filled.num_hidden_layers}: make them agree")


def _name(filled: Any, key: str) -> str:
    """One name for a key that has several."""
    return "hidden_size" if key == "n_embed" else filled.attribute_map.get(key, key)


def _declared(filled: Any) -> dict[str, dataclasses.Field[Any]]:
    """The family's own keys. The config itself takes any."""
    return {_name(filled, field.name): field for field in dataclasses.fields(filled)}


def defaulted(
    filled: Any, stated: Fields, keys: Sequence[str] = (*SIZES, *OTHER_SIZES, *LAYOUT_KEYS)
) -> list[str]:
    """Those of the keys whose values are one member of the family's, and not the file's."""
    unstated = {_name(filled, key) for key in keys} - {_name(filled, key) for key in stated}
    fields = [field for name, field in _declared(filled).items() if name in unstated]
    return [field.name for field in fields if field.default and getattr(filled, field.name)]


def require_sizes(filled: Any, stated: Fields) -> None:
    if missing := defaulted(filled, stated, SIZES):
        raise UserError(f"it does not state {missing[0]}: add it")


def require_all_read(filled: Any, stated: Fields, config: ModelConfig) -> None:
    """transformers passes over a key that the family lacks, but the model's own code may not have."""
    declared = _declared(filled)
    read: Fields = {}
    if _name(filled, "layer_types") not in declared:
        read["layer_types"] = [FULL if spec.mixer == full else SLIDING for spec in config.layer_specs]
    # Latent attention has sizes of its own, and so may single layers.
    if "kv_lora_rank" not in declared and not config.details.by_layer:
        read |= {"num_key_value_heads": config.kv_heads, "head_dim": config.head_dim}
    if stated.get("use_sliding_window") is False:
        stated = stated | {"sliding_window": None}
    unread = [key for key, value in read.items() if (stated.get(key) or value) != value]
    unread += [key for key in LAYOUT_KEYS if stated.get(key) and _name(filled, key) not in declared]
    if unread:
        raise Unsupported(
            f"it sets {unread[0]}, which a {filled.model_type} does not follow: "
            "remove it, or correct model_type"
        )


def notes(stated: Fields, defaults: Sequence[str]) -> Iterator[str]:
    if stated["model_type"] in WRAPPERS:
        yield "Only the text model is counted, not the vision encoder or its projector."
    if defaults:
        yield f"The config does not state {', '.join(defaults)}: transformers' default is used."
    if any(one.get(key) for one in (stated, stated.get("text_config") or {}) for key in DRAFT_KEYS):
        yield "The layers for multi-token prediction are not counted."
    if stated.get("auto_map"):
        yield "The config names code of its own, which was not read: the layout is the one in transformers."
    for name in stated.get("architectures") or ():
        if not name.endswith(GENERATORS):
            yield f"{name} is counted with an output head, since generating needs one."
