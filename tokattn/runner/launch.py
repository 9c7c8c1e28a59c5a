"""From a composed Hydra config into the runner, and `run_experiment`, which composes one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from tokattn import configs
from tokattn.errors import UserError
from tokattn.report.wandb_trial import current_trial
from tokattn.runner import catalogue, composing, precedence, request, run
from tokattn.runner import overrides as typed
from tokattn.runner.request import Request
from tokattn.runner.results import Results

CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError)


def folder_of(hydra: Any) -> Path:
    """The trials of a W&B sweep all have the same command, so each gets a folder inside the one it names."""
    folder, trial = Path(hydra.runtime.output_dir), current_trial(composing.typed_overrides(hydra))
    return trial.folder(folder) if trial else folder


def run_composed(composed: DictConfig, hydra: Any, variants: Mapping[str, Any]) -> Results | None:
    folders = composing.user_folders(hydra)
    objects = [label for label, variant in variants.items() if not isinstance(variant, str)]
    plain = cast(dict[str, Any], OmegaConf.to_container(composed))
    settled = precedence.settle(plain, hydra.runtime.choices, composing.layers(hydra), folders, objects)
    settled.config.pop("experiment", None)  # the layers have put its settings where they belong
    if "_target_" not in settled.config:
        raise UserError(
            f"choose an experiment with +experiment=NAME: {', '.join(configs.options('experiment'))}"
        )
    config = OmegaConf.create(settled.config)
    with catalogue.importable(folders):
        experiment = catalogue.find(config["_target_"])
        job = Request(
            name=settled.choices.get("experiment", "experiment"),
            config=config,
            settings=request.typed(config, experiment.settings),
            folder=folder_of(hydra).expanduser().absolute(),
            choices=settled.choices,
            chosen=frozenset(map(precedence.dotted, settled.chosen)),
            config_folders=folders,
            variants=variants,
        )
        job.refuse(experiment.unused)
        return run.run(experiment, job)


def run_experiment(
    name: str, overrides: Sequence[str] = (), *, attention: Any = None, config_dir: str | Path | None = None
) -> Results:
    """Runs `+experiment=name` with the same overrides as the command line takes.

    `attention` is a variant, a list of variants and names to compare, or a dict of them by label.
    Where `processes.index` is above 0 there are no results, and it gives None.
    """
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
    try:
        config, hydra = composing.compose([typed.normalise(override) for override in given], config_dir)
    except CONFIG_ERRORS as error:
        raise typed.explain(error) from error
    return cast(Results, run_composed(config, hydra, variants))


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
