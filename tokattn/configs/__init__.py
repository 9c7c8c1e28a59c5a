"""Hydra config groups, and a way to read one option without starting Hydra."""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from tokattn.errors import require_choice

BUILT_IN = Path(__file__).parent


def options(group: str, folders: Sequence[Path] = ()) -> dict[str, Path]:
    """The files of one group by name. As in Hydra, built-in ones win over those in the user's folders."""
    found = {path.stem: path for folder in (*folders, BUILT_IN) for path in (folder / group).glob("*.yaml")}
    return dict(sorted(found.items()))


def read(group: str, name: str, folders: Sequence[Path] = ()) -> dict[str, Any]:
    known = options(group, folders)
    require_choice(group, name, known)
    return copy.deepcopy(_parsed(known[name].read_text("utf-8")))


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(text)))
