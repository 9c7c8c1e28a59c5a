"""Runs measurements in a process of their own, so that a crash or a hang costs one point and no more.

A job is a generator. What it yielded before it failed has already reached the driver.
"""

import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import cloudpickle

from tokattn.errors import Unsupported, UserError, first_line

Job = Callable[[], Iterator[Any]]


class Failure(Exception):
    """A job that did not finish, with the status and reason for its row."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason


def attempt(job: Job) -> Iterator[Any]:
    """Runs a job in this process."""
    try:
        yield from job()
    except Failure:
        raise
    except Unsupported as error:
        raise Failure("unsupported", str(error)) from error
    except UserError as error:
        raise Failure("error", str(error)) from error
    except Exception as error:
        traceback.print_exc()
        out_of_memory = isinstance(error, MemoryError) or re.search(
            "RESOURCE_EXHAUSTED|Out of memory", str(error)
        )
        raise Failure(
            "oom" if out_of_memory else "error", f"{type(error).__name__}: {first_line(error)}"
        ) from error


def holds_accelerator() -> bool:
    """Whether this process has already claimed a GPU or TPU, which a worker then could not."""
    import jax
    from jax._src import xla_bridge  # asking through the public API would itself claim the device

    return xla_bridge.backends_are_initialized() and jax.default_backend() != "cpu"


def _oom_kills() -> str:
    counters = Path("/proc/vmstat")
    return "".join(re.findall(r"oom_kill \d+", counters.read_text())) if counters.exists() else ""


class Worker:
    """Starts its process when first needed, and again after each failure or `stop`."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        import jax

        ours, theirs = Pipe()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment["MALLOC_ARENA_MAX"] = "1"  # see memory.method
        # XLA takes a CPU's scratch afresh at every call. In small pages, faulting it in outlasts the work.
        environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        for option in ("jax_default_matmul_precision", "jax_platforms"):  # a caller may have set them in code
            if value := getattr(jax.config, option):
                environment[option.upper()] = value
        command = [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
        with theirs, self._log.open("ab") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver alone
            )
        return process, ours

    def run(self, job: Job, timeout_s: float) -> Iterator[Any]:
        process, connection = self._running = self._running or self._start()
        deadline, kills = time.monotonic() + timeout_s, _oom_kills()
        try:
            connection.send_bytes(cloudpickle.dumps(job))
            while connection.poll(max(0, deadline - time.monotonic())):
                message = connection.recv()
                if message is StopIteration:
                    return
                if isinstance(message, Failure):
                    failure = message
                    break
                yield message
            else:
                failure = Failure("timeout", f"not finished within limits.timeout_s={timeout_s:g}")
        except (EOFError, ConnectionError):
            code = process.wait()
            if code == -signal.SIGKILL and _oom_kills() != kills:
                failure = Failure("oom", "the system ran out of memory and killed the worker")
            else:
                cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                failure = Failure("error", f"the worker died ({cause}): see {self._log.name}")
        if failure.status not in ("skipped", "unsupported"):
            self.stop()
        raise failure

    def stop(self) -> None:
        if self._running:
            process, connection = self._running
            process.kill()
            process.communicate()
            connection.close()
            self._running = None


def _exit_with_driver() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns only when the driver's end closes, however the driver died
    os._exit(1)


def serve(descriptor: int) -> None:
    threading.Thread(target=_exit_with_driver, daemon=True).start()
    connection = Connection(descriptor)
    while True:
        pickled = connection.recv_bytes()
        try:
            for message in attempt(lambda: cloudpickle.loads(pickled)()):  # noqa: B023
                connection.send(message)
            connection.send(StopIteration)
        except Failure as failure:
            connection.send(failure)
