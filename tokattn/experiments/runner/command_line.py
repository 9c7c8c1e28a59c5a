"""What `python -m tokattn.run` prints, and its exit status."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from tokattn import configs
from tokattn.errors import UserError
from tokattn.experiments.runner import launch, overrides
from tokattn.report import record
from tokattn.report.wandb_trial import current_trial

# Here a failed job is noted, not raised: Hydra would add its own report, and `sys.exit` would cancel a
# multirun's other jobs. It is None in a process that a launcher started, where raising is the way to tell.
_failures: list[str] | None = None


def _fail(message: str) -> None:
    if _failures is None:
        raise UserError(message)
    _failures.append(message)
    print(f"error: {message}", file=sys.stderr)


def job(config: DictConfig) -> None:
    from rich.console import Console

    hydra = HydraConfig.get()
    folder = hydra.runtime.output_dir
    if trial := current_trial(hydra.overrides.task):
        folder = str(trial.folder(Path(folder)))
    try:
        results = launch.run_composed(config, hydra, folder, {})
    except UserError as error:
        _fail(str(error))
        return
    except KeyboardInterrupt:
        print(f"interrupted: to resume, run the same command with hydra.run.dir={folder}", file=sys.stderr)
        raise
    finally:
        with contextlib.suppress(OSError):
            Path(folder).rmdir()  # Hydra made it; it goes only if it is still empty
    if results is None:
        return
    results.show(Console(width=None if sys.stdout.isatty() else 140))
    if results.failed:
        reason = results.table.reason[results.table.status == "error"].iloc[0]
        _fail(f"some rows failed ({reason}); to retry them, run the same command with hydra.run.dir={folder}")


def main(hydra_main: Callable[[], None]) -> int:
    """Runs Hydra on `sys.argv`, and gives the exit status."""
    global _failures
    if not sys.argv[1:]:
        print("python -m tokattn.run +experiment=NAME\n")
        for name in configs.options("experiment"):
            print(f"  {name:<16} {configs.read('experiment', name)['about']}")
        return 0
    if trial := current_trial(sys.argv[1:]):
        try:
            sys.argv[1:] = trial.overrides(sys.argv[1:])
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    # Hydra's parser fails on a flag between two overrides, so flags and their values go last.
    flags = [word for word in sys.argv[1:] if word.startswith("-") or ("=" not in word and word[:1] != "~")]
    arguments = [overrides.normalise(word) for word in sys.argv[1:] if word not in flags] + flags
    if {"-m", "--multirun"} & set(arguments):  # a multirun would ignore hydra.run.dir
        arguments = [argument.replace("hydra.run.dir=", "hydra.sweep.dir=", 1) for argument in arguments]
    sys.argv[1:], _failures = arguments, []
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, so that errors are worded here
    warnings.formatwarning = lambda message, *where, **more: f"warning: {message}\n"
    try:
        hydra_main()
    except KeyboardInterrupt:
        return 130
    except (*launch.CONFIG_ERRORS, UserError) as error:
        _fail(str(overrides.explain(error)))
    except OSError as error:  # Hydra makes the folder
        _fail(str(record.explain(error)))
    return int(bool(_failures))
