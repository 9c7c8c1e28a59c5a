"""RoPE's settings, as transformers resolves them."""

import math
from collections.abc import Callable
from typing import Any

from tokattn.families.family import Fields
from tokattn.families.pieces import present
from tokattn.theory.rope import Llama3Scaling, LongRope, RopeScaling, Slowed, Yarn


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _factor(rope: Fields, config: Any) -> float:
    return rope.get("factor") or config.max_position_embeddings / rope["original_max_position_embeddings"]


def _llama3(rope: Fields, config: Any) -> RopeScaling:
    keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return Llama3Scaling(*(rope[key] for key in keys))


def _yarn(rope: Fields, config: Any) -> RopeScaling:
    factor = _factor(rope, config)
    magnitude = yarn_magnitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = yarn_magnitude(factor, rope["mscale"]) / yarn_magnitude(factor, rope["mscale_all_dim"])
    return Yarn(
        factor,
        rope["original_max_position_embeddings"],
        rope.get("attention_factor") or magnitude,
        fast_turns=rope.get("beta_fast") or 32,
        slow_turns=rope.get("beta_slow") or 1,
        whole_pairs=bool(config.rope_parameters.get("truncate", True)),
    )


def _longrope(rope: Fields, config: Any) -> RopeScaling:
    trained = rope["original_max_position_embeddings"]
    magnitude = rope.get("attention_factor") or math.sqrt(
        1 + math.log(max(_factor(rope, config), 1), trained)
    )
    short, long = (Slowed(tuple(rope[key]), magnitude) for key in ("short_factor", "long_factor"))
    return LongRope(short, long, trained)


SCALINGS: dict[str, Callable[[Fields, Any], RopeScaling | None]] = {
    "default": lambda rope, config: None,
    "linear": lambda rope, config: Slowed((rope["factor"],)),
    "proportional": lambda rope, config: Slowed(
        (rope.get("factor", 1),), rotated_share=rope.get("partial_rotary_factor", 1)
    ),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_of(config: Any, layer_type: str | None = None, rotates_part: bool = False) -> Fields:
    """Only a family that `rotates_part` of a head follows `partial_rotary_factor`."""
    # transformers does this again as it builds a model, and only then does a top-level key win.
    config.standardize_rope_params()
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = rope["rope_type"]
    share = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)
    return {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": SCALINGS[kind](rope, config) if kind in SCALINGS else None,
        "rope_share": share if rotates_part else 1.0,
        "unimplemented": present(
            partial_rotary_factor=share != 1 and not rotates_part,
            **{f"rope_type={kind}": kind not in SCALINGS},
        ),
    }
