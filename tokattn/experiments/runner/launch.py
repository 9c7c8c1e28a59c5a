"""From a composed Hydra config into the runner, and `run_experiment`, which composes one."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hydra.errors import HydraException
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from tokattn import configs
from tokattn.errors import UserError
from tokattn.experiments.runner import overrides as typed
from tokattn.experiments.runner.experiment import Request
from tokattn.report.wandb_trial import current_trial

if TYPE_CHECKING:
    from tokattn.experiments.runner.results import Results

CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError)


def run_composed(
    config: DictConfig, hydra: Any, folder: str, variants: Mapping[str, Any]
) -> "Results | None":
    from tokattn.experiments.runner.run import run

    if "_target_" not in config:
        raise UserError(
            f"choose an experiment with +experiment=NAME: {', '.join(configs.options('experiment'))}"
        )
    sources = [Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"]
    folders = tuple(source.resolve() for source in sources if source.resolve() != configs.BUILT_IN.resolve())
    # A variant's code may lie beside its YAML.
    sys.path += [
        str(path)
        for folder in folders
        for path in (folder, folder / "attention")
        if str(path) not in sys.path
    ]
    choices, overridden = dict(hydra.runtime.choices), typed.keys(hydra.overrides.task)
    name = choices.get("experiment", "experiment")
    return run(
        Request(name, config, Path(folder).expanduser().absolute(), choices, overridden, folders, variants)
    )


def run_experiment(
    name: str, overrides: Sequence[str] = (), *, attention: Any = None, config_dir: str | Path | None = None
) -> "Results":
    """Runs `+experiment=name` with the same overrides as the command line takes.

    `attention` is a variant, a list of variants and names to compare, or a dict of them by label.
    Where `processes.index` is above 0 there are no results, and it gives None.
    """
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.utils import create_config_search_path
    from hydra.core.config_search_path import SearchPathQuery
    from hydra.core.utils import setup_globals
    from hydra.types import RunMode

    if isinstance(overrides, str):
        raise UserError(f"overrides must be a list, such as {overrides.split()}")
    if trial := current_trial(overrides):
        overrides = trial.overrides(overrides)
    variants = {} if attention is None else _by_label(attention)
    given = [f"+experiment={name}", *overrides]
    if variants:
        if typed.keys(overrides) & {"attention", "sweep.attention"}:
            raise UserError("attention is given both as an argument and as an override: give one of them")
        given.append(f"sweep.attention={list(variants)}")
    # Hydra's public compose() would refuse to run inside the caller's own Hydra app.
    setup_globals()
    search_path = create_config_search_path(str(configs.BUILT_IN))
    if config_dir:
        folder = f"file://{Path(config_dir).expanduser().absolute()}"
        search_path.prepend("command-line", folder, SearchPathQuery(provider="schema"))
    try:
        normal = [typed.normalise(override) for override in given]
        config = ConfigLoaderImpl(search_path).load_configuration(
            "config", normal, RunMode.RUN, from_shell=False
        )
        with open_dict(config):
            hydra = config.hydra
            folder = str(hydra.run.dir)
            del config["hydra"]
    except CONFIG_ERRORS as error:
        raise typed.explain(error) from error
    if trial:
        folder = str(trial.folder(Path(folder)))
    return cast("Results", run_composed(config, hydra, folder, variants))


def _by_label(attention: Any) -> dict[str, Any]:
    from tokattn.attention import pattern

    if isinstance(attention, Mapping):
        return dict(attention)
    items = attention if isinstance(attention, list | tuple) else [attention]
    names = [item if isinstance(item, str) else pattern.label(pattern.resolve(item)) for item in items]
    if len(set(names)) < len(names):
        raise UserError(
            f"attention lists {max(names, key=names.count)} twice: pass a dict, with a label for each"
        )
    return dict(zip(names, items, strict=True))
