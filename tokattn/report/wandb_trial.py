"""One trial of a W&B sweep, as `wandb agent` or `wandb.agent` describes it in the environment."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tokattn.errors import UserError, first_line


@dataclass(frozen=True)
class Trial:
    run_id: str
    parameter_file: str | None
    open_run: Any  # the trial's W&B run, if the caller has opened it

    def folder(self, parent: Path) -> Path:
        """Every trial is given the same command, and so the same `hydra.run.dir`."""
        return parent / self.run_id

    def overrides(self, given: Sequence[str]) -> list[str]:
        """The given overrides, with the sweep's parameters in the form that Hydra reads."""
        # An agent writes values as Python does, so None would become a string, and a dict an error.
        parameters = self._parameters()
        as_python = {key: f"{key}={value}" for key, value in parameters.items()}
        own = [override for override in given if override not in as_python.values()]
        if self.open_run:  # the caller can read them, so some may be its own and no settings of ours
            parameters = {key: value for key, value in parameters.items() if as_python[key] in given}
        swept = [override for override in _as_overrides(parameters) if override not in own]
        own_by_key = {_key(override): override for override in own}
        for override in swept:
            if other := own_by_key.get(_key(override)):
                raise UserError(f"the W&B sweep sets {override}, and so does {other}: give one of them")
        return [*own, *swept]

    def _parameters(self) -> dict[str, Any]:
        if not self.parameter_file:
            return {}
        try:
            entries = yaml.safe_load(Path(self.parameter_file).read_text("utf-8"))
            return {key: entry["value"] for key, entry in entries.items() if key != "wandb_version"}
        except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            raise UserError(
                f"cannot read the W&B sweep's parameters from {self.parameter_file} ({first_line(error)}): "
                "start the trial with `wandb agent`, or unset WANDB_SWEEP_ID"
            ) from error


def open_run() -> Any:
    """The caller's own W&B run, if there is one. Importing wandb to ask would change their logging."""
    return getattr(sys.modules.get("wandb"), "run", None)


def current_trial(overrides: Sequence[str] = ()) -> Trial | None:
    """A run that is told not to log is no part of the trial: it may be a step of another experiment."""
    run_id = os.environ.get("WANDB_RUN_ID")
    if not run_id or not os.environ.get("WANDB_SWEEP_ID") or "wandb.mode=disabled" in overrides:
        return None
    run = open_run()
    return Trial(run_id, os.environ.get("WANDB_SWEEP_PARAM_PATH"), run if run and run.id == run_id else None)


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _as_overrides(parameters: Mapping[str, Any], prefix: str = "") -> list[str]:
    overrides = []
    for key, value in parameters.items():
        if isinstance(value, dict):
            overrides += _as_overrides(value, f"{prefix}{key}.")
        else:
            overrides.append(f"{prefix}{key}={_as_typed(value)}")
    return overrides


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    return "null" if value is None else str(value)
