"""The one rule of precedence, wherever a setting was written.

Settings come in layers: tokattn's defaults, then each of the user's YAML files, then the command line or
Python. A later layer replaces what an earlier one says about the same thing, under any of its names. Two
names for one thing in the same layer are refused. Hydra does this for a key; here it is done for an axis,
which `kernel`, `sweep.kernel`, `model.kv_heads` and `attention.window` each reach under another key.
"""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokattn import configs
from tokattn.errors import UserError

Key = tuple[str, ...]
Layer = dict[Key, Any]
GROUPS = ("model", "attention", "hardware")
DELETED = object()  # by `~key`
DEFINITIONS = (("attention", "layers"), ("attention", "_target_"))  # each makes a variant, and so chooses it


@dataclass(frozen=True)
class Choice:
    """An option of a config group that Hydra has already merged."""

    name: str


@dataclass
class Settled:
    config: dict[str, Any]
    choices: dict[str, str]
    chosen: set[Key]  # what the user set, less what a later layer of theirs replaced


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from leaves(inner, (*key, name))
    else:
        yield key, value


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def _put(config: dict[str, Any], key: Key, value: Any) -> None:
    *parents, name = key
    for parent in parents:
        if not isinstance(config.get(parent), dict):
            config[parent] = {}
        config = config[parent]
    if value is DELETED:
        config.pop(name, None)
    else:
        config[name] = value


def _names(axis: str) -> list[Key]:
    """The keys that give an axis its values."""
    if axis == "attention":
        return [("sweep", axis), (axis,), *DEFINITIONS]
    if axis == "window":
        return [("sweep", axis), (axis,), ("attention", axis)]
    if axis in ("d_model", "kv_heads", "position"):
        return [("sweep", axis), (axis,), ("model", axis)]
    return [("sweep", axis), (axis,)]


def _said(layer: Layer, names: Collection[Key]) -> list[Key]:
    """Which of these names a layer uses. A null only asks for the default, so it yields to a value."""
    used = [name for name in names if name in layer]
    return [name for name in used if layer[name] not in (None, DELETED)] or used[-1:]


def _conflict(first: Key, second: Key, thing: str) -> UserError:
    return UserError(f"{dotted(first)} and {dotted(second)} both set {thing}: give one of them")


def _winner(axis: str, layers: Sequence[Layer]) -> tuple[int, Key] | None:
    """The last layer that speaks of an axis, and the name that it uses."""
    winner = None
    for index, layer in enumerate(layers):
        said = _said(layer, _names(axis))
        if axis == "d_model" and said[1:]:  # the axis scales a model whose own width `model.d_model` has set
            said = [name for name in said if name != ("model", axis)]
        if axis == "attention" and (axis,) in said:  # beside a chosen variant, a definition only edits it
            said = [name for name in said if name not in DEFINITIONS]
        if said[1:]:
            raise _conflict(said[1], said[0], axis)
        winner = (index, said[0]) if said else winner
    return winner


def _settle_axis(axis: str, layers: Sequence[Layer], settled: Settled) -> None:
    """Leaves `sweep.AXIS` empty unless it won, and the plain setting as what holds in its place."""
    if (winner := _winner(axis, layers)) is None:
        return
    (index, name), config = winner, settled.config
    settled.chosen -= {other for other in _names(axis) if other not in layers[index]}
    if name[0] != "sweep":
        config["sweep"][axis] = None
    if name[0] in ("model", "attention") and axis != "attention" and axis in config:
        # The model or the variant holds the value. KV heads are repeated, or they would grow with the width.
        config[axis] = config["model"].get(axis) if axis == "kv_heads" else None


def _settle_attention(layers: Sequence[Layer], settled: Settled, folders: Sequence[Path]) -> None:
    """Takes a variant that has been replaced out of `attention`, and keeps the settings given beside it."""
    if (winner := _winner("attention", layers)) is None:
        return
    index, name = winner
    replaced = [layer for layer in layers[:index] if _said(layer, _names("attention"))]
    # What was written for the variants that are gone is now a default: it need not find a variant to act on.
    tuning = ("attention", "attention_settings", "window")
    for layer in replaced:
        settled.chosen -= {key for key in layer if key[0] in tuning or key == ("sweep", "window")}
    settled.chosen |= {key for layer in layers[index:] for key in layer if key[0] == "attention"}
    defined = [layer for layer in replaced if layer.keys() & set(DEFINITIONS)]
    listed = name[0] == "sweep" and settled.config["sweep"].get("attention") is not None
    if listed or (name in DEFINITIONS and replaced):
        settled.choices["attention"] = "native"
    elif not defined:
        return
    edits_pattern = name == ("attention", "layers") and not listed
    kept = [layer for layer in layers if edits_pattern or not any(layer is gone for gone in defined)]
    settled.config["attention"] = configs.read("attention", settled.choices["attention"], folders)
    for layer in kept:
        for key, value in layer.items():
            if key[0] == "attention" and key[1:]:
                _put(settled.config, key, value)


def _settle_tuning(layers: Sequence[Layer], settled: Settled, objects: Collection[str]) -> None:
    """`attention_settings.NAME.KEY` is applied last, so it is taken out wherever something replaces it."""
    by_variant = settled.config.get("attention_settings")
    for key, _ in list(leaves(by_variant, ("attention_settings",))):
        if len(key) != 3:
            continue
        _, variant, setting = key
        rivals = _names(setting) if setting == "window" else [("attention", setting)]
        replaced = variant in objects  # a Python object's own settings are the user's
        for layer in layers:
            said = [rival for rival in rivals if layer.get(rival) not in (None, DELETED)]
            if said and key in layer:
                raise _conflict(said[0], key, setting)
            replaced = bool(said) or (replaced and key not in layer)
        if replaced:
            _put(settled.config, key, DELETED)
            settled.chosen.discard(key)


def settle(
    composed: Mapping[str, Any],
    choices: Mapping[str, str],
    layers: Sequence[Layer],
    folders: Sequence[Path] = (),
    objects: Collection[str] = (),
) -> Settled:
    """`composed` is Hydra's merge of everything; `layers` are the user's alone, in order."""
    settled = Settled(
        copy.deepcopy(dict(composed)), dict(choices), {key for layer in layers for key in layer}
    )
    for group in GROUPS:
        given = [layer[(group,)] for layer in layers if isinstance(layer.get((group,)), str | Choice)]
        # `attention: sliding` in a YAML is only a word to Hydra, where `attention=sliding` chooses a file.
        if group in choices and any(isinstance(value, str) for value in given):
            settled.choices[group] = given[-1] if isinstance(given[-1], str) else given[-1].name
            settled.config[group] = configs.read(group, settled.choices[group], folders)
    for layer in layers:  # again, since a YAML may have put `_self_` before the defaults that it builds on
        for key, value in layer.items():
            if not (key[0] in choices and not key[1:] and isinstance(value, str | Choice)):
                _put(settled.config, key, value)
    if isinstance(sweep := settled.config.get("sweep"), dict):
        _settle_attention(layers, settled, folders)
        _settle_tuning(layers, settled, objects)
        for axis in list(sweep):
            _settle_axis(axis, layers, settled)
    return settled
