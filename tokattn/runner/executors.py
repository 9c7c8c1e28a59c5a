"""Where a run's jobs are done. A job is a generator, so what it yielded before a failure is kept."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from tokattn.devices.device import ANY_CPU, Device
from tokattn.errors import Failure, Unsupported, UserError, first_line, is_out_of_memory
from tokattn.measure.bench import Bench, Workspace
from tokattn.measure.quantities import Row

Job = Callable[[Workspace], Iterable[Any]]


class Executor(Protocol):
    @property
    def isolation(self) -> str | None:
        """For the column of that name. None if no device is used."""

    @property
    def follows(self) -> bool:
        """Whether another process decides what is run, and records it. If so, this has a `follow` method."""

    def start(self) -> Device: ...

    def run(self, job: Job) -> Iterator[Any]:
        """Raises `Failure` for what should cost only the job's own row."""

    def release(self) -> None:
        """Frees the weights and programs that earlier jobs left."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Turn:
    """The job of measuring one point in one round. It yields columns, each with the run's answers so far."""

    measure: Callable[[Any, Bench], Iterable[Row]]
    index: int | None  # in the plan; None for a job that follows from the one before it
    point: Any
    bench: Bench

    def __call__(self, workspace: Workspace) -> Iterator[tuple[Row, dict[Any, Any]]]:
        bench = dataclasses.replace(self.bench, workspace=workspace)
        for columns in self.measure(self.point.ready(bench), bench):
            yield columns, bench.answers


class Direct:
    """For an experiment that times nothing on a device. An error in it stops the run."""

    isolation, follows = None, False

    def __init__(self) -> None:
        self._workspace = Workspace()

    def start(self) -> Device:
        return ANY_CPU

    def run(self, job: Job) -> Iterator[Any]:
        return iter(job(self._workspace))

    def release(self) -> None:
        pass  # it has no device to make room on

    def close(self) -> None:
        self._workspace.kept.clear()


def attempt(job: Job, workspace: Workspace) -> Iterator[Any]:
    """Runs a job here, and makes a `Failure` of whatever goes wrong."""
    try:
        yield from job(workspace)
    except Failure:
        raise
    except Unsupported as error:
        raise Failure("unsupported", str(error)) from error
    except UserError as error:
        raise Failure("error", str(error)) from error
    except Exception as error:
        traceback.print_exc()
        status = "oom" if is_out_of_memory(error) else "error"
        raise Failure(status, f"{type(error).__name__}: {first_line(error)}") from error


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], workspace: Workspace) -> Iterator[Any]:
    yield function(*arguments)


def call(executor: Executor, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function where the device is. Whatever goes wrong is a `Failure`."""
    (answer,) = executor.run(functools.partial(_call, function, arguments))
    return answer


def ask(executor: Executor, purpose: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """The same, for something without which the run cannot start."""
    try:
        return call(executor, function, *arguments)
    except Failure as failure:
        reason = f"{purpose} was {failure.reason}" if failure.status == "timeout" else failure.reason
        raise UserError(f"the run cannot start: {reason}") from failure
