"""Fills a Transformer from Hugging Face safetensors files, by its family's weight map."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from tokattn.errors import UserError
from tokattn.families import FAMILIES
from tokattn.families.family import Arrange
from tokattn.model.sharding import place_weight
from tokattn.model.tensor_files import TensorFiles
from tokattn.model.transformer import Transformer, abstract_model
from tokattn.theory import blocks
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import LayerSpec

OUR_NAME = re.compile(r"(?:blocks\.(\d+)\.)?(.*?)(?:\.(weight|scale|bias))?\.value")
RENAMED = {
    "attention.q_down.layers.0": "attention.q_down",
    "attention.q_down.layers.1": "attention.q_down_norm",
}
NOT_WEIGHTS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
NOT_TEXT = re.compile(
    r"(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio|mtp)\."
)
ALIGNMENT = 64  # a CPU then takes the buffer as it is, without a copy


def _parts(module: str, spec: LayerSpec) -> list[str]:
    """The names in the weight map for one of our modules, which may stack several of theirs."""
    module = RENAMED.get(module, module)
    if spec.mixer and module.startswith("attention."):
        module = module.replace("attention", spec.mixer.weights_prefix, 1)
    if module == "attention.qkv":
        return [f"attention.{name}" for name in "qkv" if name in blocks.projections(spec.config)]
    gate = module.removesuffix("up") + "gate"
    return [gate, module] if module.endswith(".up") and gate in spec.other_matrices else [module]


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + len(raw) - ALIGNMENT].view(dtype).reshape(shape)


def _fill(out: np.ndarray, pieces: Iterator[np.ndarray], name: str) -> None:
    problem = (
        f"{name} has another shape than config.json implies, which for it and any that join it is {out.shape}"
    )
    row = 0
    try:
        for piece in pieces:
            if piece.shape[1:] != out.shape[1:] or row + len(piece) > len(out):
                raise UserError(problem)
            out[row : row + len(piece)] = piece
            row += len(piece)
    except UserError:
        raise
    except (ValueError, IndexError) as error:  # it could not be rearranged
        raise UserError(problem) from error
    if row != len(out):
        raise UserError(problem)


class Reader:
    def __init__(self, config: ModelConfig, files: Sequence[Path]) -> None:
        assert config.origin.family
        self.config, self.family, self.files = config, FAMILIES[config.origin.family], TensorFiles(files)

    def find(self, part: str, layer: int | None, is_bias: bool) -> str:
        modules = self.family.spellings(part, layer)
        if part == "embedding" and self.config.tied_embeddings:  # either copy may be the one that was saved
            modules += self.family.spellings("head", None)
        endings = (".bias", "_bias") if is_bias else (".weight", "")
        names = [module + ending for module in modules for ending in endings]
        if found := next((name for name in names if name.format(expert=0) in self.files), None):
            return found
        missing = names[0].format(expert=0) if names else f"for {part}"
        raise UserError(
            f"the checkpoint of {self.config.name} lacks the tensor {missing}, which its config needs"
        )

    def weight(self, path: jax.tree_util.KeyPath, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        match = OUR_NAME.fullmatch(jax.tree_util.keystr(path, simple=True, separator="."))
        assert match
        layer, module = int(match[1]) if match[1] else None, match[2]
        spec = self.config.layer_specs[layer or 0]
        # A tensor that holds several parts, already stacked, is read once.
        sources: dict[tuple[str, Arrange | None], None] = dict.fromkeys(
            (self.find(part, layer, match[3] == "bias"), self.family.arrange.get(part))
            for part in _parts(module, spec)
        )

        def pieces(expert: int | None) -> Iterator[np.ndarray]:
            for name, arrange in sources:
                if expert is None and arrange is None:
                    yield from self.files.in_pieces(name)
                    continue
                index = None if "{expert}" in name else expert
                tensor = self.files.read(name.format(expert=expert), index, count=len(out))
                yield arrange(tensor, spec) if arrange else tensor

        out, name = _empty(wanted.shape, wanted.dtype), next(iter(sources))[0]
        if module.startswith("mlp.experts."):
            for expert, own in enumerate(out):
                _fill(own, pieces(expert), name.format(expert=expert))
        else:
            _fill(out, pieces(None), name)
        sharding = place_weight(path, wanted).sharding
        return jax.block_until_ready(
            jax.device_put(out, sharding, may_alias=True)
        )  # so the host holds one at a time

    def require_all_read(self) -> None:
        config, files = self.config, self.files
        if config.tied_embeddings and "lm_head.weight" in files.unread:
            head, embedding = (
                files.in_pieces("lm_head.weight"),
                files.in_pieces(self.find("embedding", None, False)),
            )
            if not all(np.array_equal(*pair) for pair in itertools.zip_longest(head, embedding)):
                raise UserError("lm_head.weight differs from the embedding: set tie_word_embeddings to false")
        for name in sorted(files.unread):
            if not (
                NOT_WEIGHTS.fullmatch(name) or NOT_TEXT.match(name) or self.family.is_spare(name, config)
            ):
                raise UserError(
                    f"the checkpoint of {config.name} holds {name}, which its config has no place for"
                )


def load_weights(config: ModelConfig, files: Sequence[Path]) -> Transformer:
    reader = Reader(config, files)
    model = jax.tree.map_with_path(reader.weight, abstract_model(config))
    reader.require_all_read()
    return model
