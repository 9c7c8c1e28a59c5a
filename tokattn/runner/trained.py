"""What the experiments that train have in common: their data, and a vocabulary to match it."""

import dataclasses
from dataclasses import dataclass

from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure.model_point import ModelPoint
from tokattn.model import trained_config
from tokattn.model.data import Data, load_data
from tokattn.model.recipe import Recipe
from tokattn.runner import axes, sweep
from tokattn.runner.experiment import Plan
from tokattn.runner.request import Request

PUBLIC_SETTINGS = (*sweep.PUBLIC_SETTINGS, "train")


@dataclass
class TrainedSettings(sweep.SweepSettings):
    data: str
    tokenizer: str | None
    train: Recipe


@dataclass(frozen=True)
class Course:
    """What a point is trained on, and how."""

    data: Data
    recipe: Recipe
    tokenizer: str | None  # None for bytes, and for data that is not text


def _course(settings: TrainedSettings, location: str | None) -> Course:
    """Text is read as the loaded weights read it, unless the user says otherwise."""
    tokenizer = settings.tokenizer
    if not tokenizer and settings.data != "recall":
        own = trained_config.tokenizer_of(location)
        tokenizer = None if own == "bytes" else own
    return Course(load_data(settings.data, tokenizer), settings.train, tokenizer)


def _fitted(request: Request, point: ModelPoint, course: Course) -> ModelPoint:
    course.data.require_context(point.context)
    needed, config, source = course.data.vocab_size, point.config, point.source
    if source.location is None and not request.set_by_user("model.vocab_size"):
        source = source.changed(vocab_size=needed)
    elif source.location and not course.tokenizer and needed != config.vocab_size:
        raise UserError(f"{config.name} was trained on other tokens than these: set data and its tokenizer")
    elif needed > config.vocab_size:
        raise UserError(
            f"the data has {needed:,} kinds of token, and {config.name} only {config.vocab_size:,}"
        )
    return dataclasses.replace(point, source=source, inputs=course)


def plan(request: Request, device: Device, timed: bool = False) -> Plan:
    """A sweep whose points each have a `Course` for their inputs."""
    base = axes.base_model(request.settings.model)
    trained_config.require_storable(base.config)
    course = _course(request.settings, base.location)
    planned = sweep.plan(request, device, base, timed=timed)
    points = [_fitted(request, point, course) for point in planned.points]
    resolved = planned.resolved | {"data": course.data.digest}
    if not timed:  # what a model has learnt holds, whatever its programs now cost
        del resolved["programs_version"]
    return dataclasses.replace(planned, points=points, resolved=resolved)
