"""One job, as its experiment sees it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tokattn.errors import UserError, first_line
from tokattn.report.tracking import WandbSettings


@dataclass
class Settings:
    """Subclasses add the types of an experiment's settings. Their defaults are in its YAML."""

    _target_: str
    about: str
    wandb: WandbSettings


@dataclass(frozen=True)
class Request:
    name: str
    config: DictConfig  # once precedence is settled
    settings: Any  # the same, typed
    folder: Path
    choices: Mapping[str, str] = field(default_factory=dict)  # the option chosen from each config group
    chosen: frozenset[str] = frozenset()  # the keys that the user set, in a YAML or otherwise
    config_folders: tuple[Path, ...] = ()
    variants: Mapping[str, Any] = field(default_factory=dict)  # Python objects, by the names used in config

    @property
    def target(self) -> str | None:
        """The GPU to compile for. Only a sweep has that setting."""
        return self.config.get("target") if "sweep" in self.config else None

    def set_by_user(self, *names: str) -> list[str]:
        """The user's keys that are one of these, or lie under one."""
        return sorted(key for key in self.chosen if any(f"{key}.".startswith(f"{name}.") for name in names))

    def refuse(self, unused: Collection[str]) -> None:
        if idle := self.set_by_user(*unused, *(f"sweep.{name}" for name in unused)):
            raise UserError(f"{idle[0]} has no effect on {self.name}: leave it out")


def typed(config: DictConfig, schema: type[Any]) -> Any:
    try:
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), config))
    except OmegaConfBaseException as error:
        problem = "is not a setting of this experiment" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{error.full_key}: {problem}") from error


def as_list(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value])]
