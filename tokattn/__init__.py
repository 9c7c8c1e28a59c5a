"""tokattn: what does a token cost, and why?"""

import importlib
from typing import Any

# Imported on first use, since JAX and Flax take a second to load.
_HOMES = {
    "load": "model.loading",
    "generate": "model.generation",
    "prefill": "model.generation",
    "Transformer": "model.transformer",
    "attend": "attention.attend",
    "estimate": "model.estimating",
    "check": "model.conformance",
    "BrokenVariant": "model.conformance",
    "mask_variant": "attention.decorators",
    "score_variant": "attention.decorators",
    "selection_variant": "attention.decorators",
    "eviction_variant": "attention.decorators",
    "storage_variant": "attention.decorators",
    "plot_mask": "attention.picture",
    "Held": "attention.eviction",
    "Keep": "attention.mask",
    "mesh": "attention.mesh",
    "Span": "attention.positions",
    "ModelConfig": "theory.config",
    "Variant": "attention.variant",
    "Recurrent": "attention.recurrent",
    "Projections": "attention.projections",
    "PrefixCache": "prompt_cache.engine",
    "bill": "prompt_cache.billing.bill",
    "run_experiment": "runner.launch",
    "read_results": "runner.results",
    "load_tokenizer": "tokens.tokenizer",
    "train_bpe": "tokens.bpe",
    "compare_tokenizers": "tokens.languages",
    "embed_text": "embeddings.vectors",
    "UserError": "errors",
    "Unsupported": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokattn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tokattn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
