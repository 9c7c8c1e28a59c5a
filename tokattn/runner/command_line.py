"""What `python -m tokattn.run` prints, and its exit status."""

import contextlib
import os
import sys
import warnings
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from rich.console import Console

from tokattn import configs
from tokattn.errors import UserError
from tokattn.report.wandb_trial import current_trial
from tokattn.runner import launch, overrides, record


def job(config: DictConfig) -> None:
    settings = HydraConfig.get()
    folder = settings.runtime.output_dir
    try:
        results = launch.run_composed(config, settings, {})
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
        mend = f"to retry them, run the same command with hydra.run.dir={folder}"
        raise UserError(f"some rows failed ({reason}); {mend}")


def for_hydra(words: list[str]) -> list[str]:
    if trial := current_trial(words):
        words = trial.overrides(words)
    # Hydra's parser fails on a flag between two overrides, so flags and their values go last.
    flags = [word for word in words if word.startswith("-") or ("=" not in word and word[:1] != "~")]
    arguments = [overrides.normalise(word) for word in words if word not in flags] + flags
    if {"-m", "--multirun"} & set(arguments):  # a multirun would ignore hydra.run.dir
        return [argument.replace("hydra.run.dir=", "hydra.sweep.dir=", 1) for argument in arguments]
    return arguments


def main() -> int:
    """Runs Hydra on `sys.argv`, and gives the exit status."""
    if not sys.argv[1:]:
        print("python -m tokattn.run +experiment=NAME\n")
        for name in configs.options("experiment"):
            print(f"  {name:<16} {configs.read('experiment', name)['about']}")
        return 0
    failures: list[UserError] = []
    launcher = os.getpid()

    def fail(error: UserError) -> None:
        failures.append(error)
        print(f"error: {error}", file=sys.stderr)

    @hydra.main(config_path=str(configs.BUILT_IN), config_name="config", version_base="1.3")
    def each_job(config: DictConfig) -> None:
        try:
            job(config)
        except UserError as error:
            if os.getpid() != launcher:  # a process on a cluster has no other way to tell
                raise
            fail(error)  # raised, it would get Hydra's own report too

    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, so that errors are worded here
    warnings.formatwarning = lambda message, *where, **more: f"warning: {message}\n"
    try:
        sys.argv[1:] = for_hydra(sys.argv[1:])
        each_job()
    except KeyboardInterrupt:
        return 130
    except (*launch.CONFIG_ERRORS, UserError) as error:
        fail(overrides.explain(error))
    except OSError as error:  # Hydra makes the folder
        fail(record.explain(error))
    return int(bool(failures))
