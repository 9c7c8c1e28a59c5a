"""The models and loads that `calibrate` times. None is a preset, so the presets can test its predictions."""

from typing import Any

from tokattn.model.source import build_config
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Experts

# Batch and context.
DENSE_LOADS = ((1, 32), (1, 384), (1, 1536), (3, 160), (8, 48), (12, 320), (24, 24), (48, 16), (80, 12))
OTHER_LOADS = ((1, 32), (1, 768), (6, 96), (24, 24))
SHAPES: dict[str, dict[str, int]] = {
    "deep": {"d_model": 448, "layers": 14, "heads": 7, "kv_heads": 1, "mlp_dim": 1280, "vocab_size": 8192},
    "even": {"d_model": 640, "layers": 6, "heads": 10, "kv_heads": 10, "mlp_dim": 1792, "vocab_size": 40960},
    "wide": {"d_model": 1024, "layers": 3, "heads": 8, "kv_heads": 2, "mlp_dim": 3072, "vocab_size": 16384},
    "recurrent": {
        "d_model": 768,
        "layers": 4,
        "heads": 8,
        "kv_heads": 8,
        "mlp_dim": 1536,
        "vocab_size": 8192,
    },
    "experts": {"d_model": 768, "layers": 3, "heads": 6, "kv_heads": 2, "mlp_dim": 512, "vocab_size": 8192},
}
ATTENTION = {"recurrent": "gated_delta"}


def loads(name: str, scale: float) -> list[tuple[int, int]]:
    listed = OTHER_LOADS if name in ("recurrent", "experts") else DENSE_LOADS
    return [(batch, max(round(scale * context), 2)) for batch, context in listed]


def model(name: str, scale: float, dtype: str) -> ModelConfig:
    """Larger, it has more heads of the same size; smaller, narrower ones."""
    shape, more = SHAPES[name], max(round(scale), 1)
    sizes = {key: 16 * max(round(scale * shape[key] / 16), 1) for key in ("d_model", "mlp_dim", "vocab_size")}
    heads = {key: more * shape[key] for key in ("heads", "kv_heads")}
    head_dim = 2 * max(round(min(scale, 1) * shape["d_model"] / shape["heads"] / 2), 1)
    own: dict[str, Any] = {"name": name, "dtype": dtype, "head_dim": head_dim}
    if name in ATTENTION:
        own["attention"] = ATTENTION[name]
    if name == "experts":
        own["experts"] = Experts(count=16, active=2, dim=sizes["mlp_dim"])
    return build_config(shape | sizes | heads | own)
