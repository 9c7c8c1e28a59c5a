"""Which words may leave the machine. A word is private unless it is known to be tokattn's own."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from tokattn import configs
from tokattn.measure.quantities import Row

if TYPE_CHECKING:
    import pandas as pd

NAMED_BY_USERS = ("model", "attention", "hardware")  # columns that are sent, but checked name by name
BETWEEN_NAMES = re.compile(r"[+&(]|=[\d.]+(?:, |\))")  # as in sliding+full, or sliding(window=128)
PIXELS = re.compile(r"[0-9a-f]{65,}")  # a picture in hexadecimal, longer than any digest that names a folder


class Censor:
    """Puts `private-1`, `private-2` and so on in place of private words, each always in place of the same."""

    def __init__(self, labels: Collection[str], public_names: Collection[str]) -> None:
        self._labels = {"status", *labels} - set(NAMED_BY_USERS)
        self._public_names = public_names
        self._stand_ins: dict[str, str] = {}

    @functools.cached_property
    def _public(self) -> set[str]:
        """Read on first use, so that a run without W&B does not pay for it."""
        return {*_built_in_words(), *self._public_names}

    def may_send(self, column: str, value: Any) -> bool:
        """Other text is left out, since even its stand-ins would show the pattern of a user's tokens."""
        if isinstance(value, str):
            return column in self._labels or column in NAMED_BY_USERS
        return isinstance(value, int | float)

    def word(self, text: str) -> str:
        names = filter(None, BETWEEN_NAMES.split(text))
        if text in self._public or self._public.issuperset(names) or PIXELS.fullmatch(text):
            return text
        return self._stand_ins.setdefault(text, f"private-{len(self._stand_ins) + 1}")

    def value(self, key: str, value: Any) -> Any:
        """The keys of a mapping are checked too: they can be names of files."""
        if value is None or isinstance(value, Real | np.bool_):
            return value
        if isinstance(value, Mapping):
            return {self.word(str(inner)): self.value(inner, item) for inner, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(key, item) for item in value]
        if isinstance(value, str) and key in self._labels:
            self._public.add(value)  # a report may look for it in the description
            return value
        return self.word(str(value))

    def config(self, config: Row) -> Row:
        """Its keys are the names of settings, at every depth."""
        return {
            key: self.config(value) if isinstance(value, dict) else self.value(key, value)
            for key, value in config.items()
        }

    def row(self, row: Row) -> Row:
        return {column: self.value(column, value) for column, value in row.items()}

    def table(self, table: "pd.DataFrame") -> "pd.DataFrame":
        public = table.copy()
        for column in table.select_dtypes(exclude=["number", "bool"]):
            public[column] = self._column(table[column])
        return public

    def _column(self, cells: "pd.Series") -> "pd.Series":
        return cells.map(lambda cell: self.value(str(cells.name), cell), na_action="ignore")

    def description(self, description: Row) -> Row:
        """Only its sections, and the entries directly in them, are named by code."""
        return {
            key: self.row(section) if isinstance(section, dict) else self.value(key, section)
            for key, section in description.items()
        }


def _built_in_words() -> Iterator[str]:
    """The names, keys and values of tokattn's own config files."""
    for path in configs.BUILT_IN.rglob("*.yaml"):
        yield path.stem
        for token in yaml.scan(path.read_text("utf-8")):
            if isinstance(token, yaml.ScalarToken):
                yield token.value
