"""A model's matrices, each in the format that `weight_format` gives it."""

import functools
from collections import Counter
from typing import NamedTuple

from tokattn.errors import Unsupported
from tokattn.theory.config import ModelConfig
from tokattn.theory.formats import FORMATS, USUALLY_PLAIN, Format
from tokattn.theory.layers import LayerSpec, Matrix


class Stored(NamedTuple):
    name: str
    matrix: Matrix
    format: Format | None  # None: the model's dtype
    spec: LayerSpec | None  # None outside the layers

    def tokens_through(self, start: int, stop: int) -> int:
        """Of one sequence's. Only the last reaches the head."""
        if self.spec:
            return stop - self.spec.first_needed(start, stop)
        return stop - start if self.name.startswith("layer_inputs.") else 1


@functools.lru_cache(maxsize=32)
def stored(config: ModelConfig) -> Counter[Stored]:
    """Each kind of matrix, and how many layers have it."""
    declared = config.caveats.quantization if config.runtime.weight_format == "native" else None
    if declared and declared.unknown:
        raise Unsupported(
            f"{config.name} is quantised, but {declared.unknown}: set weight_format to the nearest of "
            f"{', '.join(FORMATS)}, or set dtype to count every weight in that"
        )
    asked = FORMATS.get(config.runtime.weight_format or "")

    def format_of(name: str, layer: int | None) -> Format | None:
        if declared:
            listed = declared.outer if layer is None else declared.layers[layer % len(declared.layers)]
            return dict(listed).get(name)
        return None if name in USUALLY_PLAIN else asked

    found = Counter(Stored(name, one, format_of(name, None), None) for name, one in config.matrices.items())
    for layer, spec in enumerate(config.layer_specs):
        found.update(Stored(name, one, format_of(name, layer), spec) for name, one in spec.matrices.items())
    return found


def each_bytes(one: Stored, config: ModelConfig) -> int:
    return one.format.nbytes(one.matrix) if one.format else one.matrix.size * config.item_bytes


def saved_bytes(config: ModelConfig) -> int:
    """Against holding every matrix in the model's dtype."""
    return sum(
        layers * one.matrix.copies * (one.matrix.size * config.item_bytes - each_bytes(one, config))
        for one, layers in stored(config).items()
    )


def label(config: ModelConfig) -> str:
    """The narrow formats, the one with the most weights first. Without any, the dtype."""
    weights: Counter[str] = Counter()
    for one, layers in stored(config).items():
        if one.format:
            weights[one.format.name] += layers * one.matrix.copies * one.matrix.size
    return "+".join(name for name, _ in weights.most_common()) or config.dtype
