"""Hydra's part in a job: composing its config, and telling apart the layers that the user wrote."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from tokattn import configs
from tokattn.runner.precedence import DELETED, GROUPS, Choice, Layer, leaves

NOT_SETTINGS = ("hydra", "experiment", "defaults")


def _loader(user_sources: Sequence[str]) -> ConfigLoader:
    """Hydra's public `compose` would refuse to run inside the caller's own Hydra app."""
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.utils import create_config_search_path

    search_path = create_config_search_path(str(configs.BUILT_IN))
    for source in user_sources:
        search_path.prepend("command-line", source, SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)


def compose(overrides: Sequence[str], config_dir: str | Path | None) -> tuple[DictConfig, DictConfig]:
    """The job's config, and Hydra's own."""
    setup_globals()
    loader = _loader([f"file://{Path(config_dir).expanduser().absolute()}"] if config_dir else [])
    config = loader.load_configuration("config", list(overrides), RunMode.RUN, from_shell=False)
    with open_dict(config):
        hydra = config.hydra
        hydra.runtime.output_dir = str(hydra.run.dir)
        del config["hydra"]
    return config, hydra


def typed_overrides(hydra: Any) -> list[str]:
    """As they were typed. Read in the usual way, the config would resolve any `${...}` in them."""
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))


def _is_users(source: Any) -> bool:
    if source.schema == "file":
        return Path(source.path).resolve() != configs.BUILT_IN.resolve()
    return source.provider.startswith("hydra.searchpath")


def user_folders(hydra: Any) -> tuple[Path, ...]:
    sources = [source for source in hydra.runtime.config_sources if source.schema == "file"]
    return tuple(Path(source.path).resolve() for source in sources if _is_users(source))


def _choices(defaults: Any) -> Layer:
    """The options that a YAML's `defaults` pick, as in `- override /attention: sliding`."""
    entries = [pair for entry in defaults or () if isinstance(entry, dict) for pair in entry.items()]
    picked = {group.split()[-1].lstrip("/"): option for group, option in entries}
    return {(group,): Choice(picked[group]) for group in GROUPS if isinstance(picked.get(group), str)}


def _yaml_layers(hydra: Any) -> Iterator[Layer]:
    """A file that is one option of a group, such as a model's, describes that option. It is not a layer."""
    own = [f"{source.schema}://{source.path}" for source in hydra.runtime.config_sources if _is_users(source)]
    if not own:
        return
    loader = _loader(own)
    chosen = [override for override in typed_overrides(hydra) if not override.startswith("hydra")]
    sources = loader.get_sources()
    for default in loader.compute_defaults_list(hydra.job.config_name, chosen, RunMode.RUN).defaults:
        path, package = default.config_path or "", default.package
        source = next(source for source in sources if source.is_config(path))
        is_option = path.partition("/")[0] in GROUPS and package in GROUPS
        if source.provider == "command-line" and not is_option:
            written: Any = OmegaConf.to_container(source.load_config(path).config)
            choices = _choices(written.pop("defaults", None))
            # Hydra misses `# @package _global_` after a BOM, and an experiment can mean nothing else.
            place = tuple(package.split(".")) if package and package != "experiment" else ()
            layer = choices | dict(leaves(written, place))
            yield {key: value for key, value in layer.items() if key[0] not in NOT_SETTINGS}


def _typed_layer(hydra: Any) -> Layer:
    layer: Layer = {}
    for override in OverridesParser.create().parse_overrides(typed_overrides(hydra)):
        name, value = override.key_or_group, override.value()
        if override.is_delete():
            layer[tuple(name.split("."))] = DELETED
        elif name in hydra.runtime.choices and not isinstance(value, dict):
            layer[(name,)] = Choice(str(value))
        else:
            layer |= leaves(value, tuple(name.split(".")))
    return {key: value for key, value in layer.items() if key[0] not in NOT_SETTINGS}


def layers(hydra: Any) -> list[Layer]:
    """Each of the user's YAML files in Hydra's order, and last the overrides."""
    return [*_yaml_layers(hydra), _typed_layer(hydra)]
