"""What the experiments that train have in common: their data, and a vocabulary to match it."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, ClassVar

from tokattn.errors import UserError
from tokattn.experiments.runner.sweep import Stepwise, SweepSettings
from tokattn.measure.point import Point, Row
from tokattn.model import trained_config
from tokattn.model.data import Data, load_data
from tokattn.model.recipe import Recipe


@dataclass
class TrainedSettings(SweepSettings):
    data: str
    tokenizer: str | None
    train: Recipe


class Trained(Stepwise):
    Settings: ClassVar[type[Any]] = TrainedSettings
    public_settings: ClassVar[tuple[str, ...]] = (*Stepwise.public_settings, "train")

    @functools.cached_property
    def tokenizer(self) -> str | None:
        """Text is read as the loaded weights read it, unless the user says otherwise."""
        if self.settings.tokenizer or self.settings.data == "recall":
            return self.settings.tokenizer
        own = trained_config.tokenizer_of(self.axes.base.location)
        return None if own == "bytes" else own

    @functools.cached_property
    def data(self) -> Data:
        return load_data(self.settings.data, self.tokenizer)

    def plan(self, platform: str) -> list[Point]:
        return [self._fitted(point) for point in super().plan(platform)]

    def _fitted(self, point: Point) -> Point:
        self.data.require_context(point.context)
        needed, config = self.data.vocab_size, point.config
        if point.source.location is None and "model.vocab_size" not in self.request.overridden:
            return dataclasses.replace(point, source=point.source.changed(vocab_size=needed))
        if point.source.location and not self.tokenizer and needed != config.vocab_size:
            raise UserError(
                f"{config.name} was trained on other tokens than these: set data and its tokenizer"
            )
        if needed > config.vocab_size:
            raise UserError(
                f"the data has {needed:,} kinds of token, and {config.name} only {config.vocab_size:,}"
            )
        return point

    def identity(self) -> Row:
        return super().identity() | {"data": self.data.digest}
