"""Finds out what a model's name stands for, without touching a device or loading weights."""

import contextlib
import dataclasses
import difflib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jax
from flax import nnx
from safetensors import SafetensorError, safe_open

from tokattn import configs, hub
from tokattn.attention import kernels, pattern
from tokattn.attention.softmax_variant import Softmax
from tokattn.attention.variant import Variant
from tokattn.attention.variants.full import full
from tokattn.attention.variants.gated_delta import GatedDelta
from tokattn.attention.variants.latent import Latent
from tokattn.attention.variants.mamba2 import Mamba2
from tokattn.errors import Unreachable, Unsupported, UserError, first_line, require_count
from tokattn.families.pieces import repeating
from tokattn.model import trained_config
from tokattn.model.hub_config import (
    CONFIG,
    GENERATION,
    QUANTIZATION,
    from_stated,
    read_config,
    read_json,
    stop_tokens,
)
from tokattn.theory.config import SETTINGS, ModelConfig
from tokattn.theory.rope import Llama3Scaling

# What may change under trained weights: none of these alters what a weight means.
RUNTIME_SETTINGS = ("name", "dtype", "cache_dtype", "kernel", "attention", "tokenizer")
REBUILT = (
    "This is another model: its latent or recurrent layers are rebuilt as ordinary attention. With its real "
    "weights they would stay. To keep a layer, list it as native: attention=[native,native,native,sliding]."
)
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclasses.dataclass(frozen=True)
class Source:
    config: ModelConfig
    location: str | None = None  # the hub id or folder of the weights; None for random ones

    def changed(self, **settings: Any) -> "Source":
        require_settings(settings)
        if self.location and (fixed := [key for key in settings if key not in RUNTIME_SETTINGS]):
            raise UserError(
                f"{fixed[0]} is fixed by the weights of {self.config.name}: use a preset, or name its "
                "config.json for the same shape with random weights"
            )
        old = self.config
        for key in settings:
            old.require_uniform(key)
        if "attention" in settings:
            asked = _by_layer(_own_if_meant, pattern.resolve(settings["attention"] or full) or (full,), old)
            settings["attention"] = fitted = _within_own_layers(asked, old)
            if fitted != asked and not self.location:
                settings |= {"attention": asked, "notes": (*old.caveats.notes, REBUILT)}
        config = _checked(old.settings | settings)
        if self.location and not _same_weights(config, old):
            label = pattern.label(cast(pattern.Pattern, config.attention))
            raise UserError(f"attention {label} needs other weights than {old.name} has: use a preset")
        return Source(config, self.location)

    def with_variant_settings(self, settings: Mapping[str, Any]) -> "Source":
        variants = cast(pattern.Pattern, self.config.attention)
        known = [name for variant in variants for name in variant.settings]
        require_settings(settings, [*known, *SETTINGS])
        return self.changed(attention=pattern.configure(variants, settings)) if settings else self

    def downloaded(self) -> "Source":
        """The same, with its weights in a folder on this machine."""
        if self.location:
            _require_readable(self.config)
        if self.location is None or Path(self.location).is_dir():
            return self
        return Source(self.config, str(download(self.location, "model*.safetensors", WEIGHTS_INDEX)))

    def weight_files(self) -> list[Path]:
        if (location := self.downloaded().location) is None:
            return []
        if trained := trained_config.folder_of(Path(location)):
            if (step := trained_config.latest(trained)) is None:
                raise UserError(f"{trained} holds no finished checkpoint yet: resume its training")
            return [step]
        index = Path(location, WEIGHTS_INDEX)
        is_sharded = index.exists() and not Path(location, WEIGHTS).exists()  # an index may be left over
        names = sorted(set(read_json(index).get("weight_map", {}).values())) if is_sharded else [WEIGHTS]
        files = [Path(location, name) for name in names]
        for path in files:
            if not path.is_file():
                raise UserError(
                    f"{self.config.name} has no {path.name}: tokattn reads safetensors only. "
                    "For the shape with random weights, name its config.json"
                )
            try:
                safe_open(path, "numpy")
            except (SafetensorError, OSError) as error:
                raise UserError(
                    f"{path} is damaged ({first_line(error)}): download or copy it again"
                ) from error
        return files


def _require_readable(config: ModelConfig) -> None:
    if (stored := config.caveats.quantization) and stored.method != "mxfp4":
        raise Unsupported(
            f"{config.name} is quantised ({stored.method}), which the engine does not read: use unquantised "
            "weights, or name its config.json for random ones. +experiment=estimate costs it as it is"
        )


def _by_layer(choose: Callable[[Any, Any], Any], asked: pattern.Pattern, old: ModelConfig) -> pattern.Pattern:
    """Chooses on each layer between what is asked for and what the model has there."""
    repeated = [asked[layer % len(asked)] for layer in range(old.layers)]
    layers = [choose(new, old.attention[layer % len(old.attention)]) for layer, new in enumerate(repeated)]
    return asked if layers == repeated else repeating(layers)


def _own_if_meant(new: Variant, own: Variant) -> Variant:
    """A recurrence that is only named keeps the sizes that the model gives it."""
    is_bare_name = type(new) is type(own) and new in (GatedDelta(), Mamba2())
    return own if new == pattern.OWN or is_bare_name else new


def _within_own_layers(asked: pattern.Pattern, old: ModelConfig) -> pattern.Pattern:
    """A mask or another part goes into a checkpoint's latent layers, and passes over its recurrent ones."""

    def fitted(new: Any, own: Any) -> Any:
        if type(new) is not Softmax or not own.is_built_in:
            return new
        if isinstance(own, Softmax):
            return dataclasses.replace(own, parts=new.parts) if type(own) is Latent else new
        return own if own.weights_prefix != new.weights_prefix and has_softmax else new

    has_softmax = any(isinstance(own, Softmax) for own in old.attention)
    return _by_layer(fitted, asked, old)


def _require_caches_shareable(config: ModelConfig) -> None:
    for spec in config.layer_specs if config.details.by_layer else ():
        if (lender := spec.config.details.kv_from) is not None:
            variant = cast(Variant, spec.mixer)
            if not variant.can_share_cache or variant != config.layer_specs[lender].mixer:
                raise Unsupported(
                    f"{config.name}'s last layers read earlier layers' caches, which attention "
                    f"{variant.name} cannot do here: give both the same mask, score function or storage"
                )


def _same_weights(config: ModelConfig, other: ModelConfig) -> bool:
    """Whether the layers' parameters have the same names and shapes."""

    def shapes(variant: Any, config: ModelConfig) -> list[Any]:
        layer = jax.eval_shape(lambda: variant.build(config, nnx.Rngs(0)))
        return [(jax.tree_util.keystr(path), leaf.shape) for path, leaf in jax.tree.leaves_with_path(layer)]

    def fits(new: Any, old: Any, own: ModelConfig) -> bool:
        if new == old or isinstance(old, trained_config.Absent):  # whose shapes loading checks
            return True
        if all(
            type(one) is Softmax and not any(part.has("params") for part in one.parts) for one in (new, old)
        ):
            return True  # known without running a user's code
        return shapes(new, own) == shapes(old, own)

    pairs = zip(config.layer_specs, other.layer_specs, strict=True)
    return all(fits(*kind) for kind in {(new.mixer, old.mixer, new.config) for new, old in pairs})


def require_settings(settings: Mapping[str, Any], known: Sequence[str] = SETTINGS) -> None:
    for key in settings:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            raise UserError(f"a model has no setting {key!r}: try {close[0] if close else ', '.join(known)}")


def build_config(settings: Mapping[str, Any]) -> ModelConfig:
    """A config from a preset's settings. Under `config` it may have those of a `config.json`."""
    if "config" in settings:
        own = dict(settings)
        name = own.pop("name", "custom")
        if not isinstance(stated := own.pop("config"), Mapping):
            raise UserError(
                "a model's config must hold the settings of a config.json: name a file with source"
            )
        return Source(from_stated(dict(stated), name, f"model {name}")).changed(**own).config
    require_settings(settings)
    return _checked(settings)


def _checked(settings: Mapping[str, Any]) -> ModelConfig:
    """Head size and KV heads follow from `heads` unless given."""
    fields = {"name": "custom", **settings}
    require_count(
        **{size: fields.get(size) for size in ("d_model", "heads", "layers", "vocab_size", "mlp_dim")}
    )
    if fields.get("head_dim") is None:
        if fields["d_model"] % fields["heads"]:
            raise UserError(
                f"heads={fields['heads']} must divide d_model={fields['d_model']}, or set head_dim"
            )
        fields["head_dim"] = fields["d_model"] // fields["heads"]
    if fields.get("kv_heads") is None:
        fields["kv_heads"] = fields["heads"]
    if isinstance(scaling := fields.get("rope_scaling"), Mapping):
        wanted = [field.name for field in dataclasses.fields(Llama3Scaling)]
        if scaling.keys() != set(wanted) or not all(
            isinstance(n, int | float) and n > 0 for n in scaling.values()
        ):
            raise UserError(f"rope_scaling needs {', '.join(wanted)}, each above 0")
        fields["rope_scaling"] = Llama3Scaling(**scaling)
    for flag in ("tied_embeddings", "qkv_bias", "out_bias", "mlp_bias", "qk_norm"):
        if fields.get(flag, False) not in (True, False):
            raise UserError(f"{flag}={fields[flag]!r} must be true or false")
    if fields.get("tokenizer") is not None:
        fields["tokenizer"] = str(fields["tokenizer"])
    variants = pattern.resolve(fields.get("attention") or full) or (full,)
    fields["attention"] = tuple(full if one == pattern.OWN else one for one in variants)
    config = ModelConfig.of(**fields)
    kernels.require_known(config.kernel)
    _require_caches_shareable(config)
    return config


def find(source: str | Path, **settings: Any) -> Source:
    """`source` is a preset, a `config.json`, a folder or a hub id, in that order of preference."""
    if settings.get("attention") in (None, "native"):
        settings.pop("attention", None)
    if source in presets():
        return Source(build_config(configs.read("model", str(source)) | settings))
    path = Path(source).expanduser()
    if path.is_file():
        name = path.resolve().parent.name if path.name == CONFIG else path.stem
        return Source(read_config(path, name)).changed(**settings)
    if trained := trained_config.folder_of(path):
        location = str(trained.resolve())
        config = build_config(
            trained_config.read(trained) | {"tokenizer": trained_config.tokenizer_of(location)}
        )
        return Source(config, location).changed(**settings)
    if path.is_dir():
        location, name = str(path.resolve()), path.resolve().name
    else:
        location = name = str(source)
        path = download(name, CONFIG, GENERATION, QUANTIZATION)
    config = read_config(path / CONFIG, name).changed(tokenizer=location, stop_tokens=stop_tokens(path))
    return Source(config, location).changed(**settings)


def presets() -> list[str]:
    return [name for name in configs.options("model") if name != "hub"]


def download(hub_id: str, *patterns: str) -> Path:
    """The folder in the hub's cache that holds these files of a repository."""
    not_found = f"model {hub_id!r} is not a preset ({', '.join(presets())}), a file or a folder"
    # Anything that looks like a path stays on this machine.
    if hub_id.count("/") != 1 or hub_id.startswith((".", "/", "~")) or hub_id.endswith(".json"):
        raise UserError(f"{not_found}; a hub id has the form owner/name")
    from huggingface_hub import errors, try_to_load_from_cache, utils

    try:
        watched = WEIGHTS_INDEX in patterns and not isinstance(try_to_load_from_cache(hub_id, WEIGHTS), str)
        with contextlib.nullcontext() if watched else utils.disable_progress_bars():
            return hub.snapshot(hub_id, patterns)
    except (OSError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise Unreachable(
            f"{not_found}, and the hub did not serve it ({first_line(error)}): check the name and the network"
        ) from error
