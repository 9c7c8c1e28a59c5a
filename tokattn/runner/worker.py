"""An executor with a process of its own, so that a crash or a hang costs one point and no more."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import cloudpickle
import jax

from tokattn.attention import pattern
from tokattn.attention.variant import Variant
from tokattn.devices import cores, heap, target
from tokattn.devices.device import Device
from tokattn.errors import Failure
from tokattn.measure.bench import Workspace
from tokattn.runner import record
from tokattn.runner.executors import Job, ask, attempt
from tokattn.runner.in_process import Limits, describe
from tokattn.theory.hardware import Hardware

START_S = 600  # for imports and the device, which are no part of a job's time


def _oom_kills() -> str:
    counters = Path("/proc/vmstat")
    return "".join(re.findall(r"oom_kill \d+", counters.read_text())) if counters.exists() else ""


class Worker:
    """Starts its process when first needed, and again after each failure or `release`."""

    isolation, follows = "worker", False

    def __init__(
        self,
        folder: Path,
        limits: Limits,
        threads: int | None = None,
        variants: Sequence[Variant] = (),
        hardware: Hardware | None = None,
    ) -> None:
        """`variants` are sent with their code and globals, as they are here and now. `hardware` is a target."""
        self._folder, self._limits, self._threads, self._variants = folder, limits, threads, variants
        self._hardware = hardware
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def _environment(self) -> dict[str, str]:
        environment = heap.KEEP_PAGES | dict(os.environ) | heap.ONE_ARENA
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        if self._threads:
            environment[cores.POOL_SIZE] = str(self._threads)
        for option in ("jax_default_matmul_precision", "jax_platforms"):  # a caller may have set them in code
            if value := getattr(jax.config, option):
                environment[option.upper()] = value
        return environment | (target.ENVIRONMENT if self._hardware else {})

    def _launch(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        command = [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
        self._log = record.worker_log(self._folder)
        with theirs, self._log.open("ab") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver alone
            )
        return process, ours

    def start(self) -> Device:
        device = ask(self, "finding the device", describe, self._limits, self._hardware)
        is_accelerator = device.platform != "cpu" and not device.target
        if is_accelerator and self._threads:  # its runtime needs the host's threads
            self._threads = None
            self.release()
        return device

    def run(self, job: Job) -> Iterator[Any]:
        if self._running is None:
            self._running = self._launch()
            yield from self._receive(_get_ready, START_S)
        yield from self._receive(job, self._limits.timeout_s)

    def _receive(self, job: Job, timeout_s: float) -> Iterator[Any]:
        assert self._running
        process, connection = self._running
        deadline, kills = time.monotonic() + timeout_s, _oom_kills()
        with pattern.pickled_by_value(self._variants):
            pickled = cloudpickle.dumps(job)
        try:
            connection.send_bytes(pickled)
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
            self.release()
        raise failure

    def release(self) -> None:
        if self._running:
            process, connection = self._running
            process.kill()
            process.communicate()
            connection.close()
            self._running = None

    def close(self) -> None:
        self.release()


def _get_ready(workspace: Workspace) -> Iterator[Any]:
    import tokattn.model.transformer  # noqa: F401

    jax.devices()
    yield from ()


def _exit_with_driver() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns only when the driver's end closes, however the driver died
    os._exit(1)


def serve(descriptor: int) -> None:
    threading.Thread(target=_exit_with_driver, daemon=True).start()
    connection, workspace = Connection(descriptor), Workspace()
    while True:
        pickled = connection.recv_bytes()
        try:
            for message in attempt(lambda space: cloudpickle.loads(pickled)(space), workspace):  # noqa: B023
                connection.send(message)
            connection.send(StopIteration)
        except Failure as failure:
            connection.send(failure)
