"""What an experiment is: its points, what it measures at each, and a report drawn from the rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure.bench import Bench
from tokattn.measure.quantities import Row
from tokattn.measure.timing import Budget
from tokattn.report.content import Report
from tokattn.runner.executors import Direct, Executor
from tokattn.runner.request import Request, Settings

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Plan:
    """The points of a run, and what is to be recorded about them."""

    points: Sequence[Any]  # each a `Point`
    # Added to the stored settings: what defaults came to, and input files' digests. A change stops a resume.
    resolved: Row = field(default_factory=dict)
    notes: Callable[[], Row] = dict  # what the report needs besides rows; it is called where the device is
    timing: Budget = field(default_factory=Budget)
    public_config: Row = field(default_factory=dict)  # for W&B, beside the experiment's own lists
    public_columns: tuple[str, ...] = ()


class CompileOnly(NamedTuple):
    """What takes the place of `measure` and `report` under a `target`, where nothing can run."""

    measure: Callable[[Any, Bench], Iterable[Row]]
    report: Callable[["pd.DataFrame", Row], Report]


def direct(request: Request, plan: Plan) -> Executor:
    return Direct()


def as_planned(request: Request, plan: Plan, executor: Executor) -> Plan:
    return plan


@dataclass(frozen=True, kw_only=True)
class Experiment:
    # Refuses bad settings, and writes nothing. It is called for any CPU first, and again for another device.
    points: Callable[[Request, Device], Plan]
    # Yields columns as they become known, so that a failure keeps the earlier ones.
    measure: Callable[[Any, Bench], Iterable[Row]]
    # From the rows and `run.json` alone, so that a folder can be redrawn anywhere.
    report: Callable[["pd.DataFrame", Row], Report]
    # Measured once, after the point's first round. If it fails, the row lacks only its columns.
    extra: Callable[[Any, Bench], Iterable[Row]] | None = None
    derived: Callable[["pd.DataFrame"], "pd.DataFrame"] | None = None  # adds what follows from several rows
    compile_only: CompileOnly | None = None  # without it, `target` is refused

    settings: type[Any] = Settings
    unused: tuple[str, ...] = ()  # settings that it inherits but does not read, and so refuses
    keys: tuple[str, ...]  # the columns that tell rows apart
    columns: tuple[str, ...] = ()  # always present, even if no row has them
    # All that W&B is sent, besides the numbers in rows. Never list what may hold users' text or paths.
    public_settings: tuple[str, ...] = ()
    public_columns: tuple[str, ...] = ()

    executor: Callable[[Request, Plan], Executor] = direct
    check: Callable[[Request, Plan, Executor], Plan] = as_planned  # what can be settled only on the device

    def under(self, target: str | None) -> Self:
        if target is None:
            return self
        if self.compile_only is None:
            raise UserError("this experiment has to run its model, so it cannot take a target: leave it out")
        return replace(self, measure=self.compile_only.measure, report=self.compile_only.report)
