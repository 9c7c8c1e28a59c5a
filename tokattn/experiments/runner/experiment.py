"""What an experiment is: typed settings, rows, and a report drawn from the rows."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tokattn.errors import UserError, first_line
from tokattn.report.content import Report
from tokattn.report.record import Row
from tokattn.report.tracking import WandbSettings

if TYPE_CHECKING:
    import pandas as pd

TRIED_AGAIN = ("error", "timeout", "skipped")  # the cause may have been mended since


@dataclass
class Settings:
    """Subclasses add the types of an experiment's settings. Their defaults are in its YAML."""

    _target_: str
    about: str
    wandb: WandbSettings


@dataclass(frozen=True)
class Request:
    """One job, as composed by Hydra."""

    name: str
    config: DictConfig
    folder: Path
    choices: Mapping[str, str] = field(default_factory=dict)  # the option chosen from each config group
    overridden: frozenset[str] = frozenset()  # the keys that the user set
    config_folders: tuple[Path, ...] = ()
    variants: Mapping[str, Any] = field(default_factory=dict)  # Python objects, by the names used in config


def as_list(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value])]


class Experiment:
    """The constructor checks the settings and raises `UserError`. It does no work and writes nothing."""

    Settings: ClassVar[type[Any]] = Settings
    keys: ClassVar[tuple[str, ...]]  # the columns that tell rows apart
    columns: ClassVar[tuple[str, ...]] = ()  # always present, even if no row has them
    # All that W&B is sent, besides the numbers in rows. Never list what may hold users' text or paths.
    public_settings: ClassVar[tuple[str, ...]] = ()
    public_columns: ClassVar[tuple[str, ...]] = ()
    revises: ClassVar[bool] = False
    follows = False  # whether another process decides what is run, and records it

    def __init__(self, request: Request) -> None:
        self.request, self.folder = request, request.folder
        try:
            self.settings: Any = OmegaConf.to_object(
                OmegaConf.merge(OmegaConf.structured(self.Settings), request.config)
            )
        except OmegaConfBaseException as error:
            problem = (
                "is not a setting of this experiment" if isinstance(error, KeyError) else first_line(error)
            )
            raise UserError(f"{error.full_key}: {problem}") from error

    def identity(self) -> Row:
        """All that decides the results. A folder resumes only if it is unchanged, so add input digests."""
        settings = dataclasses.asdict(self.settings)
        return {key: value for key, value in settings.items() if key not in ("about", "wandb", "limits")}

    def public_config(self) -> Row:
        settings = dataclasses.asdict(self.settings)
        return {key: settings[key] for key in self.public_settings}

    def prepare(self) -> Row:
        """Gets ready to make rows. Returns the facts of the machine that they depend on."""
        return {}

    def notes(self) -> Row:
        """Anything besides rows that the report needs. It is kept in `run.json`."""
        return {}

    def count(self) -> int | None:
        """How many rows a whole run has, if that is known beforehand."""
        return None

    def is_done(self, row: Row) -> bool:
        """Whether a resume may keep this stored row."""
        return row["status"] not in TRIED_AGAIN

    def rows(self, done: set[tuple[Any, ...]]) -> Iterator[Row | list[Row]]:
        """Yields each row as it ends. Rows whose keys are in `done` need not be made again.

        If the experiment `revises`, every run of rows is followed by a list of their final forms.
        """
        raise NotImplementedError

    def follow(self) -> None:
        """All that is called if the experiment `follows`."""
        raise NotImplementedError

    def close(self) -> None:
        """Releases what `prepare` took."""

    @classmethod
    def derived(cls, table: "pd.DataFrame") -> "pd.DataFrame":
        """Adds the columns that follow from several rows."""
        return table

    @classmethod
    def report(cls, table: "pd.DataFrame", description: Row) -> Report:
        """Drawn from the rows and `run.json` alone, so that a folder can be redrawn anywhere."""
        raise NotImplementedError
