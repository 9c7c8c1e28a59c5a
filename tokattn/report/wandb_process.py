"""Every call to the wandb library. Run as a script, it holds one run and takes calls on its input.

wandb changes the environment, logging and output streams of a process, and keeps one login and one set of
settings for all its runs. In a process of its own, it neither disturbs the caller nor depends on them.
"""

import contextlib
import io
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import wandb
from PIL import Image

# By default W&B would take the machine's and the user's names, the command line, printed output and code.
PRIVATE = {
    "host": "",
    "username": "",
    "email": "",
    "docker": "",
    "program": "tokattn",
    "git_remote_url": "",
    "git_commit": "",
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "label_disable": True,
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}
PATIENCE = {"init_timeout": 30, "finish_timeout": 300, "finish_timeout_raises": True}


def start(options: dict[str, Any]) -> Any:
    offline = options["mode"] == "offline"
    wandb.setup(wandb.Settings(**PRIVATE, **PATIENCE, silent=offline))
    if not offline and not wandb.login(prompt=False):
        raise PermissionError("not logged in: run `wandb login`, or set WANDB_API_KEY")
    # W&B would add any config-defaults.yaml in the working folder to the config.
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
        return wandb.init(**options, save_code=False)


def configure(run: Any, config: dict[str, Any]) -> None:
    run.config.update(config, allow_val_change=True)


def log(run: Any, row: dict[str, Any]) -> None:
    run.log(row)


def add_numbers(run: Any, numbers: dict[str, float]) -> None:
    run.summary.update(numbers)


def add_table(run: Any, key: str, columns: list[str], rows: list[list[Any]]) -> None:
    table = wandb.Table(columns=columns, data=rows, allow_mixed_types=True)
    # Left unbound it would also become an artifact, whose record holds a path in the user's home.
    table.bind_to_run(run, key, "summary")
    run.summary[key] = table


def add_image(run: Any, key: str, png: bytes) -> None:
    run.summary[key] = wandb.Image(Image.open(io.BytesIO(png)))


def finish(run: Any) -> None:
    run.finish()


CALLS: Mapping[str, Callable[..., None]] = {
    call.__name__: call for call in (configure, log, add_numbers, add_table, add_image, finish)
}


def serve() -> None:
    """Answers each call with None, or with what went wrong."""
    logging.raiseExceptions = False  # on a full disk, W&B's debug log would print a traceback a line
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # so that nothing printed is taken for an answer
    run = None
    while True:
        try:
            name, arguments = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            break
        problem = None
        try:
            if name == "start":
                run = start(*arguments)
            else:
                CALLS[name](run, *arguments)
        except Exception as error:  # noqa: BLE001
            problem = str(error) or type(error).__name__
        with contextlib.suppress(BrokenPipeError):  # the caller is gone, and its input ends next
            pickle.dump(problem, answers)
    if wandb.run:  # it was never told to finish
        wandb.run.finish(exit_code=1)


if __name__ == "__main__":
    serve()
