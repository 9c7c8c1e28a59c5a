"""Weights & Biases. Only numbers and public words are sent, and a failure here never stops a run."""

import contextlib
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

from tokattn.errors import first_line, require_choice
from tokattn.measure.quantities import Row
from tokattn.report import files
from tokattn.report.content import Report
from tokattn.report.privacy import Censor
from tokattn.report.wandb_trial import Trial, current_trial, open_run

if TYPE_CHECKING:
    import pandas as pd

MAX_STEPS = 10_000  # W&B thins longer histories anyway, and each step costs a message
# Every mode that wandb accepts. A job never shares its run, so `shared` is plain `online`.
MODES = {
    "offline": "offline",
    "online": "online",
    "disabled": "disabled",
    "dryrun": "offline",
    "run": "online",
    "shared": "online",
}
PUBLIC_FACTS = (
    "device",
    "platform",
    "matmul_precision",
    "threads",
    "versions",
)  # of a description's environment
# These would tie the run to another run or process, or add the user's own files to it.
NOT_INHERITED = (
    "WANDB_SERVICE",
    "WANDB_RUN_ID",
    "WANDB_RESUME",
    "WANDB_RESUME_FROM",
    "WANDB_FORK_FROM",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_LAUNCH",
    "WANDB_CONFIG_PATHS",
    "WANDB_CODE_DIR",
)
OF_A_TRIAL = ("WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_PROJECT", "WANDB_ENTITY")

DrawReport = Callable[["pd.DataFrame", Row], Report]


@dataclass
class WandbSettings:
    mode: str | None
    project: str
    entity: str | None
    group: str | None
    public_names: list[str]

    def __post_init__(self) -> None:
        if self.mode:
            require_choice("wandb.mode (or WANDB_MODE)", self.mode, MODES)


class Tracker:
    """One W&B run. It starts with the first row, so that it never holds up the first measurement.

    `description` is what `run.json` holds, and `config` the settings to show. `labels` are the columns and
    settings whose words tokattn chooses. Any other word is checked here, so callers pass the real values.
    """

    def __init__(
        self, settings: WandbSettings, folder: Path, description: Row, config: Row, labels: Collection[str]
    ) -> None:
        self._settings = settings
        self._folder = folder.absolute()
        self._description = description
        self._config = config
        self._censor = Censor(labels, settings.public_names)
        self._trial = current_trial()
        # A sweep's results are of use only on the server that handed out the trial.
        self._mode = MODES[settings.mode or ("online" if self._trial else "offline")]
        self._run: _OwnRun | _CallersRun | None = None
        self._stopped = self._mode == "disabled"
        self._steps = 0

    def step(self, row: Row) -> None:
        self._steps += 1
        if self._stopped or self._steps > MAX_STEPS:
            return
        sent = {column: value for column, value in row.items() if self._censor.may_send(column, value)}
        self._send("log", self._censor.row(sent))

    def summarise(self, table: "pd.DataFrame", report: DrawReport | None) -> None:
        """Sends the table, and the figures and fits that `report` draws once private words are replaced."""
        if self._stopped:
            return
        public = self._censor.table(table)
        columns = [column for column in table if self._may_send_all(column, table[column])]
        self._send_table("results", public[columns])
        self._send("add_numbers", _metrics(table))
        if report:
            self._send_report(report, public)

    def finish(self, failed: bool) -> None:
        if self._run is None:
            return
        try:
            self._run.close(failed or self._stopped)
        except _Failure as failure:
            self._stop(failure)
        self._run = None
        self._stopped = True

    def _may_send_all(self, column: str, cells: "pd.Series") -> bool:
        return all(self._censor.may_send(column, cell) for cell in cells.dropna())

    def _send_table(self, key: str, table: "pd.DataFrame") -> None:
        shown = table.head(MAX_STEPS)
        cells = shown.astype(object).where(shown.notna(), None)
        self._send("add_table", key, list(cells.columns), cells.to_numpy().tolist())

    def _send_report(self, draw: DrawReport, public_table: "pd.DataFrame") -> None:
        try:
            report = draw(public_table, self._censor.description(self._description))
            images = {chart.name: files.png(chart) for chart in report.charts if not chart.private}
        except Exception as error:  # noqa: BLE001
            warnings.warn(
                f"W&B gets no figures or fits: the report cannot be drawn without private names "
                f"({error!r:.200}); those in the run's folder are unaffected",
                stacklevel=1,
            )
            return
        for name, png in images.items():
            self._send("add_image", f"figures/{name}", png)
        if report.fits is not None and len(report.fits):
            self._send_table("fits", report.fits)
            self._send("add_numbers", _exponents(report.fits))

    def _send(self, call: str, *arguments: Any) -> None:
        if self._stopped:
            return
        try:
            run = self._run or self._start()
            run.call(call, *arguments)
        except _Failure as failure:
            self._stop(failure)

    def _stop(self, failure: "_Failure") -> None:
        if not self._stopped:
            warnings.warn(
                f"W&B logging stopped ({first_line(failure):.200}); the results are unaffected, "
                "and running again into the same folder logs them all",
                stacklevel=1,
            )
        self._stopped = True

    def _start(self) -> "_OwnRun | _CallersRun":
        name = self._censor.word(self._description["experiment"])
        config = self._censor.config(self._config) | {"experiment": name} | _software(self._description)
        if self._trial:  # the top level is the sweep's, whose `model` is a name where ours is a shape
            config = {"tokattn": config}
        callers = self._trial.open_run if self._trial else None
        if callers and (self._mode == "online" or callers.offline):
            self._run = _CallersRun(callers)
            self._run.call("configure", config)
            return self._run
        self._run = _OwnRun(_environment(self._settings, self._mode, None if callers else self._trial))
        options = {"mode": self._mode, "group": self._settings.group, "dir": str(self._folder)}
        self._run.call("start", options | {"job_type": name, "config": config})
        return self._run


def _software(description: Row) -> Row:
    facts = {key: value for key, value in description["environment"].items() if key in PUBLIC_FACTS}
    return {"commit": description["commit"], "environment": facts}


def _metrics(table: "pd.DataFrame") -> dict[str, float]:
    """What a sweep can optimise. A run that lacks its hardest point must not win, so it has none."""
    if table.empty or (table.status != "ok").any():
        return {}
    numbers = table.select_dtypes("number").astype(float)
    last = numbers.iloc[-1].dropna().add_prefix("last/")
    mean = numbers.mean().dropna().add_prefix("mean/")
    return {**last.to_dict(), **mean.to_dict()}


def _exponents(fits: "pd.DataFrame") -> dict[str, float]:
    return {f"exponent/{fit.quantity}/{fit.series}".rstrip("/"): fit.exponent for fit in fits.itertuples()}


def _environment(settings: WandbSettings, mode: str, trial: Trial | None) -> dict[str, str]:
    """The variables of the process that holds the run."""
    variables = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    variables["WANDB_MODE"] = mode
    variables["WANDB_ERROR_REPORTING"] = "false"  # it reports home even when offline
    variables["WANDB_DOCKER"] = ""  # or W&B would ask Kubernetes for the image's name
    variables["WANDB_PROJECT"] = settings.project or "tokattn"  # or it would be named after a folder
    if settings.entity:
        variables["WANDB_ENTITY"] = settings.entity
    if trial:
        variables |= {name: os.environ[name] for name in OF_A_TRIAL if name in os.environ}
    callers = open_run()
    if callers and callers.settings.api_key:  # a login made in code is known only to the caller's process
        variables["WANDB_API_KEY"] = callers.settings.api_key
        variables["WANDB_BASE_URL"] = callers.settings.base_url
    return variables


class _Failure(Exception):
    """W&B did not do what it was asked."""


class _OwnRun:
    """A run in a process of its own. Each call waits, so that W&B's work falls between measurements."""

    def __init__(self, environment: dict[str, str]) -> None:
        script = Path(__file__).with_name("wandb_process.py")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script],  # -P keeps the script's neighbours from hiding libraries
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # after Ctrl-C it still has a run to finish
            )
        except OSError as error:
            raise _Failure(error) from error
        self._calls = cast(IO[bytes], self._process.stdin)
        self._answers = cast(IO[bytes], self._process.stdout)

    def call(self, name: str, *arguments: Any) -> None:
        try:
            pickle.dump((name, arguments), self._calls)
            self._calls.flush()
            problem = pickle.load(self._answers)
        except (OSError, EOFError) as error:
            raise _Failure("its process ended") from error
        if problem:
            raise _Failure(problem)

    def close(self, failed: bool) -> None:
        # Leaving the block ends the process's input, which it takes as a failure unless the run is finished.
        with contextlib.suppress(BrokenPipeError), self._process:
            if not failed:
                self.call("finish")


class _CallersRun:
    """A trial's run that the caller has opened, and will finish."""

    def __init__(self, run: Any) -> None:
        self._run = run

    def call(self, name: str, *arguments: Any) -> None:
        from tokattn.report.wandb_process import CALLS  # it imports wandb, as this caller already has

        try:
            CALLS[name](self._run, *arguments)
        except Exception as error:
            raise _Failure(error) from error

    def close(self, failed: bool) -> None:
        """It stays open."""
