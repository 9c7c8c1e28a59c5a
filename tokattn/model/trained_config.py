"""`tokattn.json`: the shape and tokenizer of a model trained here. Reading it imports nothing it names."""

import dataclasses
import json
from pathlib import Path
from typing import Any, cast

from tokattn.attention import pattern
from tokattn.attention.variant import Variant
from tokattn.errors import Unsupported, UserError
from tokattn.model.hub_config import read_json
from tokattn.theory.config import Details, Extras, ModelConfig
from tokattn.theory.rope import Llama3Scaling
from tokattn.tokens.tokenizer import FILE, HuggingFace, Tokenizer, built_in

FORMAT_VERSION = 1
NAME = "tokattn.json"
FIELDS = (
    *("name", "vocab_size", "d_model", "layers", "heads", "kv_heads", "head_dim", "mlp_dim", "mlp", "norm"),
    *("norm_eps", "position", "rope_theta", "max_context", "tied_embeddings", "qkv_bias", "out_bias"),
    *("mlp_bias", "qk_norm", "dtype"),
)


@dataclasses.dataclass(frozen=True)
class Absent(Variant):
    """Stands for a user's variant, whose code a checkpoint does not hold."""

    description: str

    @property
    def is_opaque(self) -> bool:
        return False

    def build(self, config: ModelConfig, rngs: Any) -> Any:
        raise UserError(f"{config.name} was trained with your own {self.description}: pass it as attention=")


def folder_of(path: Path) -> Path | None:
    """The checkpoints' folder, given it or the run's folder that holds it."""
    return next((folder for folder in (path, path / "checkpoints") if (folder / NAME).is_file()), None)


def require_storable(config: ModelConfig) -> None:
    """What this file has no field for would be lost, and the weights misread."""
    plain = vars(Extras()) | vars(Details())
    lost = [name for name, value in plain.items() if config.settings[name] != value]
    if not isinstance(config.rope_scaling, Llama3Scaling | None):
        lost.append("its RoPE scaling")
    if lost:
        raise Unsupported(
            f"{config.name} can be run but not trained here, since it has {lost[0]}: use a preset"
        )


def write(folder: Path, config: ModelConfig, tokenizer: Tokenizer | None) -> None:
    fields = {name: getattr(config, name) for name in FIELDS}
    fields["rope_scaling"] = config.rope_scaling and vars(config.rope_scaling)
    fields["attention"] = [
        {"built_in": one.name, "settings": one.settings} if one.is_built_in else {"own": repr(one)}
        for one in cast(pattern.Pattern, config.attention)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    name = tokenizer and tokenizer.name
    if isinstance(tokenizer, HuggingFace):  # its file may move or change, unlike an encoding
        tokenizer.save(folder / (name := FILE))
    stored = {"format_version": FORMAT_VERSION, "model": fields, "tokenizer": name}
    (folder / NAME).write_text(json.dumps(stored, indent=1) + "\n")


def tokenizer_of(location: str | None) -> str | None:
    """A name for `load_tokenizer`, if this is a training run's folder that states one."""
    if location is None or (folder := folder_of(Path(location))) is None:
        return None
    name = read_json(folder / NAME).get("tokenizer")
    return name if name is None or name in built_in() else str(folder / FILE)


def read(folder: Path) -> dict[str, Any]:
    """The settings from which to build its config."""
    stored = read_json(folder / NAME)
    if (version := stored.get("format_version")) != FORMAT_VERSION:
        raise UserError(
            f"{folder / NAME} has format version {version!r}, not {FORMAT_VERSION}: upgrade tokattn"
        )

    def variant(entry: dict[str, Any]) -> Variant:
        if "own" in entry:
            return Absent(str(entry["own"]))
        return pattern.configure(pattern.resolve(str(entry["built_in"])), entry["settings"])[0]

    try:
        # One that is missing must not take its default: the weights would still load, and be misread.
        if missing := {*FIELDS, "rope_scaling"} - {*stored["model"]}:
            raise KeyError(min(missing))
        return stored["model"] | {"attention": list(map(variant, stored["model"]["attention"]))}
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / NAME} is damaged: it lacks {error}; copy it again") from error


def latest(folder: Path) -> Path | None:
    """The newest step's folder. Orbax gives it a bare number only once it is whole."""
    return max(
        (path for path in folder.glob("*") if path.name.isdigit()), key=lambda p: int(p.name), default=None
    )
