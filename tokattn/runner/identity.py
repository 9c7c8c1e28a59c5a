"""What a run is, so that a folder resumes only as itself."""

import contextlib
import dataclasses
import hashlib
import inspect
import json
import os
from pathlib import Path
from typing import Any

from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure.bench import Workspace
from tokattn.measure.quantities import Row, key_of
from tokattn.runner import environment
from tokattn.runner.executors import Executor
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.record import Record
from tokattn.runner.request import Request

NO_BEARING = ("about", "wandb", "limits")  # on the rows


def settings_of(request: Request, plan: Plan) -> Row:
    settings = dataclasses.asdict(request.settings) | plan.resolved
    return {key: value for key, value in settings.items() if key not in NO_BEARING}


def _own_code(experiment: Experiment) -> str:
    """The text of a user's `measure`. Their `report` may change, since that is how a folder is redrawn."""
    if not getattr(experiment.measure, "__module__", "").startswith("tokattn."):
        with contextlib.suppress(OSError, TypeError):  # it has no file to read
            return inspect.getsource(experiment.measure)
    return ""


def digest_of(experiment: Experiment, plan: Plan) -> str:
    """Of every whole point, so it misses nothing that a summary of the settings might."""
    parts = [_own_code(experiment), *(point.resolved for point in plan.points)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def environment_of(device: Device | None, plan: Plan) -> Row:
    machine: Row = {}
    if device:
        machine = {"device": device.kind, "platform": device.platform}
        machine |= {"matmul_precision": device.matmul_precision, "xla_flags": os.environ.get("XLA_FLAGS", "")}
    if device and plan.resolved.get("timing"):
        machine["threads"] = device.threads
    return machine | {"versions": environment.versions()}


def require_agreement(experiment: Experiment, request: Request, plan: Plan, executor: Executor) -> None:
    """Processes that share a mesh would wait for ever on programs that differ."""
    shared = settings_of(request, plan) | {"weights": None}  # each host's copy has its own file times
    number = int(hashlib.sha256(repr((shared, digest_of(experiment, plan))).encode()).hexdigest()[:12], 16)

    def extremes(workspace: Workspace) -> list[float]:
        return [workspace.largest(number), -workspace.largest(-number)]

    if set(executor.run(extremes)) != {number}:
        raise UserError("the processes have different settings or variants: only processes.index may differ")


def first_difference(old: Any, new: Any, name: str) -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        found = (first_difference(old.get(key), new.get(key), f"{name}.{key}") for key in old | new)
        return next(filter(None, found), None)
    return None if old == new else f"{name} was {old!r:.60}, and is now {new!r:.60}"


def _other_points(old: Row, new: Row, stored: Record, plan: Plan) -> str | None:
    if "digest" in old:
        return (
            None
            if old["digest"] == new["digest"]
            else "a point's model, its order of layers or `measure` has changed"
        )
    # A folder with no digest states its variants but not their order, and may name its rows otherwise.
    for point in plan.points:
        names = {variant.name for variant in getattr(point, "pattern", ())}
        if len(names) > 1 or (names - {"full"} and point.parts is None):
            return "its variants were measured by an earlier release"
    axes = [key for key in new["keys"] if all(key in point.axes for point in plan.points)]
    planned = {key_of(point.axes, axes) for point in plan.points}
    return (
        None if all(key_of(row, axes) in planned for row in stored.rows) else "its rows are of other points"
    )


def _refusal(folder: Path, difference: str) -> UserError:
    return UserError(f"{folder} holds another run ({difference}): set another hydra.run.dir")


def require_same(stored: Record, description: Row, plan: Plan) -> None:
    """Refuses to add to rows that were made under anything else."""
    old, new = stored.description or {}, json.loads(json.dumps(description))
    for part in ("settings", "environment"):
        # What is stored but no longer asked about has no bearing. Nor has the name of tokattn's own code.
        for key, value in new[part].items():
            is_renamed = key == "_target_" and str(old[part].get(key)).split(".")[:3] == value.split(".")[:3]
            if not is_renamed and (difference := first_difference(old[part].get(key), value, key)):
                raise _refusal(stored.folder, difference)
    if difference := _other_points(old, new, stored, plan):
        raise _refusal(stored.folder, difference)
