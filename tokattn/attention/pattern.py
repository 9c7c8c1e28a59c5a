"""From whatever users name attention by, to the variants that repeat down a model's layers."""

import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from tokattn import configs
from tokattn.attention.decorators import mask_variant
from tokattn.attention.softmax_variant import Softmax
from tokattn.attention.variant import Variant
from tokattn.errors import Unsupported, UserError, first_line

Pattern = tuple[Variant, ...]


@dataclasses.dataclass(frozen=True)
class Native(Variant):
    """`native` within a list: whatever the model has on that layer."""


OWN = Native()


def resolve(attention: Any, folders: Sequence[Path] = ()) -> Pattern:
    """Takes a name, a YAML's contents, a variant, its class, a mask function, or a list of these.

    The empty pattern, named `native`, stands for the model's own.
    """
    match attention:
        case Variant():
            return (attention,)
        case str() if "&" in attention:
            return (combined(attention, folders),)
        case str():
            return resolve(configs.read("attention", attention, folders), folders)
        case {"_target_": target, **settings}:
            return configure(resolve(_import(target)), settings)
        case {"layers": layers, **settings}:
            return configure(resolve(layers, folders), settings)
        case Mapping() if not attention:
            return ()
        case [_, *_]:
            return tuple(variant for item in attention for variant in resolve(item, folders) or (OWN,))
        case type() if issubclass(attention, Variant):
            return (attention(),)
        case _ if callable(attention) and not isinstance(attention, type):
            return (mask_variant()(attention),)
    raise UserError(
        f"attention must be a name, a Variant, a mask function or a list of these, not {attention!r}"
    )


def combined(name: str, folders: Sequence[Path] = ()) -> Softmax:
    """The layer that a name such as `sliding&h2o` stands for. Of two defaults, the first holds."""
    patterns: list[Any] = [resolve(part.strip(), folders) for part in name.split("&")]
    if not all(len(pattern) == 1 and isinstance(pattern[0], Softmax) for pattern in patterns):
        raise UserError(f"attention {name}: only the parts of one softmax layer combine with &")
    variants = [pattern[0] for pattern in patterns]
    defaults = {key: value for variant in reversed(variants) for key, value in variant.settings.items()}
    agreeing = (variant(**{key: defaults[key] for key in variant.settings}) for variant in variants)
    return functools.reduce(operator.and_, agreeing)


def configure(pattern: Pattern, settings: Mapping[Any, Any]) -> Pattern:
    """Gives each setting to the variants that have it. One that none has is refused."""
    for key in settings:
        if not has_setting(pattern, key):
            known = ", ".join(sorted({name for variant in pattern for name in variant.settings})) or "none"
            raise UserError(f"attention {label(pattern)} has no setting {key!r}: it has {known}")
    # Configuring a mask traces it, and a model's layers share a few variants.
    distinct = {id(one): one for one in pattern}
    configured = {
        place: one(**{key: settings[key] for key in settings if key in one.settings})
        for place, one in distinct.items()
    }
    return tuple(configured[id(one)] for one in pattern)


def has_setting(pattern: Pattern, key: str) -> bool:
    return any(key in variant.settings for variant in pattern)


def label(pattern: Pattern) -> str:
    return "+".join(dict.fromkeys(variant.name for variant in pattern))


def window(pattern: Pattern) -> int | None:
    return next((variant.settings["window"] for variant in pattern if "window" in variant.settings), None)


def require_fit_for(use: str, pattern: Iterable[Any]) -> None:
    for variant in pattern:
        if reason := variant.refusal_for(use):
            raise Unsupported(f"attention {variant.name} does not work with {use}: {reason}")


@contextlib.contextmanager
def pickled_by_value(variants: Iterable[Variant]) -> Iterator[None]:
    """Within it, cloudpickle sends the code of these variants' files with their globals as they are now.

    Otherwise it sends names, and a worker imports those files afresh.
    """
    names = {one.__module__ or "" for variant in variants for one in variant.definitions}
    names -= cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names & sys.modules.keys() if not name.startswith("tokattn.")]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _import(target: str) -> Any:
    from hydra.utils import get_object

    try:
        return get_object(target)
    except ImportError as error:
        raise UserError(f"cannot import _target_ {target}: {first_line(error.__cause__ or error)}") from error
