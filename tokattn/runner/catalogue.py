"""From a config's `_target_` to its experiment, and to the code that lies beside a user's YAML."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from tokattn import configs
from tokattn.errors import UserError, first_line
from tokattn.runner.experiment import Experiment

HOME = "tokattn.experiments."
UPGRADE = "an experiment is a value made of three functions: see 'To upgrade' in CHANGELOG.md"


def built_in(target: Any) -> Experiment | None:
    """The module names it, whatever stored folders and users' YAML files call the thing inside."""
    name = str(target).removeprefix(HOME).partition(".")[0]
    if str(target).startswith(HOME) and name in configs.options("experiment"):
        return importlib.import_module(HOME + name).EXPERIMENT
    return None


def find(target: Any) -> Experiment:
    try:
        found = built_in(target) or get_object(target)
    except (ImportError, ValueError) as error:
        cause = first_line(error.__cause__ or error)
        hint = f"; {UPGRADE}" if "tokattn." in cause else ""
        raise UserError(f"cannot import _target_ {target}: {cause}{hint}") from error
    if not isinstance(found, Experiment):
        raise UserError(f"_target_ {target} is not an Experiment; {UPGRADE}")
    return found


@contextlib.contextmanager
def importable(folders: Sequence[Path]) -> Iterator[None]:
    """Afterwards their modules are forgotten, so the next run reads an edit, or another folder's namesake."""
    wanted = [str(path) for folder in folders for path in (folder, folder / "attention")]
    added, before = [path for path in dict.fromkeys(wanted) if path not in sys.path], set(sys.modules)
    sys.path.extend(added)
    try:
        yield
    finally:
        new = sys.modules.keys() - before
        theirs = {name for name in new if "." not in name and _found_in(name) in added}
        for name in new:
            if name.partition(".")[0] in theirs:
                del sys.modules[name]
        for path in added:
            sys.path.remove(path)


def _found_in(name: str) -> str | None:
    """The entry of `sys.path` from which a top-level module was imported."""
    spec = getattr(sys.modules[name], "__spec__", None)
    place = spec and next(iter(spec.submodule_search_locations or [spec.origin]), None)
    return place and str(Path(place).parent)
