"""Weights & Biases. Only numbers and listed labels are sent, and a failure here never stops a run."""

import logging
import os
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokattn.errors import first_line, require_choice
from tokattn.report.content import Report

if TYPE_CHECKING:
    import pandas as pd

MAX_STEPS = 10_000  # W&B thins longer histories anyway, and each step costs a message


@dataclass
class WandbSettings:
    mode: str
    project: str
    entity: str | None
    group: str | None

    def __post_init__(self) -> None:
        require_choice("wandb.mode", self.mode, ("offline", "online", "disabled"))


class Tracker:
    """One W&B run. It starts with the first row, so that it never holds up the first measurement."""

    def __init__(
        self,
        settings: WandbSettings,
        folder: Path,
        name: str,
        config: dict[str, Any],
        labels: Collection[str],
    ) -> None:
        self._settings, self._folder, self._name, self._config = settings, folder, name, config
        self._labels = {"status", *labels}
        self._run: Any = None
        self._steps = 0
        self._off = settings.mode == "disabled"

    def _start(self) -> Any:
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # it reports home even when offline
        logging.raiseExceptions = False  # on a full disk, its debug log would print a traceback a line
        import wandb

        if self._settings.mode == "online" and not wandb.login(prompt=False):
            raise PermissionError("not logged in: run `wandb login`, or set WANDB_API_KEY")
        # By default W&B would also take the command line, all printed output and the git diff.
        private = {"console": "off", "x_disable_meta": True, "disable_git": True, "save_code": False}
        quiet = {"x_disable_stats": True, "x_disable_machine_info": True, "x_save_requirements": False}
        settings = wandb.Settings(
            **private, **quiet, silent=self._settings.mode == "offline", init_timeout=30
        )
        return wandb.init(
            **vars(self._settings),
            job_type=self._name,
            config=self._config,
            dir=self._folder,
            reinit="create_new",
            settings=settings,
        )

    def _send(self, action: Callable[[Any], None]) -> None:
        if self._off:
            return
        try:
            self._run = self._run or self._start()
            action(self._run)
        except Exception as error:  # noqa: BLE001
            self._off = True
            warnings.warn(
                f"W&B logging stopped ({first_line(error):.200}); the results are unaffected, "
                "and running again into the same folder logs them all",
                stacklevel=1,
            )

    def _may_send(self, column: str, value: Any) -> bool:
        return isinstance(value, int | float) or (isinstance(value, str) and column in self._labels)

    def step(self, row: dict[str, Any]) -> None:
        self._steps += 1
        if self._steps <= MAX_STEPS:
            self._send(
                lambda run: run.log({key: value for key, value in row.items() if self._may_send(key, value)})
            )

    def summarise(self, table: "pd.DataFrame", report: Report) -> None:
        def send(run: Any) -> None:
            import wandb

            def as_table(frame: "pd.DataFrame") -> Any:
                return wandb.Table(dataframe=frame.astype(object).where(frame.notna(), None))

            public = [
                name for name in table if all(self._may_send(name, value) for value in table[name].dropna())
            ]
            run.summary["results"] = as_table(table[public].head(MAX_STEPS))
            for chart in report.charts:
                if not chart.private:
                    run.summary[f"figures/{chart.name}"] = wandb.Image(
                        str(self._folder / f"{chart.name}.png")
                    )
            if report.fits is not None and len(report.fits):
                run.summary["fits"] = as_table(report.fits)
                for fit in report.fits.itertuples():
                    run.summary[f"exponent/{fit.quantity}/{fit.series}".rstrip("/")] = fit.exponent

        self._send(send)

    def finish(self, failed: bool) -> None:
        if self._run:
            self._off = False
            self._send(lambda run: run.finish(exit_code=int(failed)))
