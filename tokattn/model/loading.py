"""Puts a model on the device."""

from pathlib import Path
from typing import Any

import jax
from flax import nnx

from tokattn.attention import mesh
from tokattn.errors import require_seed
from tokattn.model import inspection, trained_config
from tokattn.model.hub_weights import load_weights
from tokattn.model.sharding import place_weights
from tokattn.model.source import Source, find
from tokattn.model.transformer import Transformer, require_runnable
from tokattn.theory.config import SETTINGS


def load(source: str | Path, *, seed: int = 0, **settings: Any) -> Transformer:
    """A preset or a `config.json` with random weights, or a hub id, folder or training run with its own.

    Settings are `dtype`, `cache_dtype`, `kernel`, `tokenizer`, `attention` and that variant's own; without
    trained weights, any of `ModelConfig`'s fields.
    """
    require_seed(seed)
    of_variant = {key: settings.pop(key) for key in list(settings) if key not in SETTINGS}
    found = find(source, **settings).with_variant_settings(of_variant)
    inspection.require_cache_dtype_matters(found.config)
    return materialise(found, seed)


def materialise(source: Source, seed: int = 0) -> Transformer:
    require_runnable(source.config)
    if source.location is None:

        def build() -> Transformer:
            return place_weights(Transformer(source.config, nnx.Rngs(seed)))

        # Compiled, each device makes only its own share.
        return jax.jit(build)() if mesh.size() > 1 else build()
    if trained_config.folder_of(Path(source.location)):
        from tokattn.model.checkpoints import load_model  # Orbax is slow to import

        return place_weights(load_model(source.config, source.weight_files()[0]))
    return load_weights(source.config, source.weight_files())
