"""A run's folder: `run.json` says what was run, and `results.jsonl` gains a line as each point ends."""

import contextlib
import errno
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from tokattn.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
RUN, RESULTS, LOCK = "run.json", "results.jsonl", ".lock"
MENDS = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "make room, and resume into the same folder"),
    **dict.fromkeys(
        (errno.EROFS, errno.EACCES, errno.EEXIST, errno.ENOTDIR),
        "make it a folder that you can write, or set another hydra.run.dir",
    ),
}
Row = dict[str, Any]


def _parse(text: bytes, where: str) -> Row:
    try:
        entry = json.loads(text)
        version = entry.pop("format_version")
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise UserError(f"{where} is not a tokattn record: restore or remove it") from error
    if version != FORMAT_VERSION:
        raise UserError(
            f"{where} has format version {version!r}, and this is {FORMAT_VERSION}: upgrade tokattn"
        )
    return {sys.intern(key): value for key, value in entry.items()}  # long runs share their columns' names


def _dump(entry: Row, indent: int | None = None) -> bytes:
    versioned = {"format_version": FORMAT_VERSION, **entry}
    return json.dumps(versioned, indent=indent, default=lambda value: value.tolist()).encode() + b"\n"


def _is_torn(line: bytes) -> bool:
    """A last line that a crash cut short. It was never a finished row."""
    if line.endswith(b"\n") or b"\r" in line:  # with old Mac line ends, the whole record is one line
        return False
    with contextlib.suppress(ValueError):
        return not json.loads(line)
    return True


def read_description(folder: Path) -> Row:
    if not (folder / RUN).is_file():
        raise UserError(f"{folder} is not a run's folder: it has no {RUN}")
    return _parse((folder / RUN).read_bytes(), str(folder / RUN))


def read_rows(folder: Path) -> list[Row]:
    if not (path := folder / RESULTS).exists():
        return []
    with path.open("rb") as file:
        lines = enumerate(file, 1)
        return [
            _parse(line, f"line {n} of {path}") for n, line in lines if line.strip() and not _is_torn(line)
        ]


def key_of(row: Row, keys: Sequence[str]) -> tuple[Any, ...]:
    return tuple(row.get(key) for key in keys)


def as_table(rows: Sequence[Row], keys: Sequence[str], columns: Sequence[str] = ()) -> "pd.DataFrame":
    """One row a point: where a point was tried again, the latest. Counts stay whole next to empty cells."""
    import pandas as pd

    latest = list({key_of(row, keys): row for row in rows}.values())
    names = dict.fromkeys([*keys, "status", "reason", *columns, *(name for row in latest for name in row)])
    table = pd.DataFrame(latest, columns=list(names))
    numeric = [name for name in table if table[name].isna().all() and name != "reason"]
    return table.astype(dict.fromkeys(numeric, float))


def first_difference(old: Any, new: Any, name: str = "") -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        found = (first_difference(old.get(key), new.get(key), f"{name}.{key}") for key in old | new)
        return next(filter(None, found), None)
    return None if old == new else f"{name.split('.', 2)[-1]} was {old!r:.60}, and is now {new!r:.60}"


class Record:
    """The one writer of a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows = read_rows(folder)
        ours = (RESULTS, "results.csv", "config.yaml", "report.html")
        if not (folder / RUN).exists() and (clash := [name for name in ours if (folder / name).exists()]):
            raise UserError(
                f"{folder} holds a {clash[0]} that tokattn did not write: set another hydra.run.dir"
            )

    def require_same(self, **parts: Row) -> None:
        """Refuses to add to rows that were made under anything else."""
        if self.rows:
            old = read_description(self.folder)
            # What is stored but no longer asked about has no bearing on the rows.
            asked = {name: {key: old[name].get(key) for key in part} for name, part in parts.items()}
            if difference := first_difference(asked, json.loads(json.dumps(parts))):
                raise UserError(f"{self.folder} holds another run ({difference}): set another hydra.run.dir")

    def describe(self, description: Row) -> None:
        (self.folder / RUN).write_bytes(_dump(description, indent=1))

    @contextlib.contextmanager
    def appending(self) -> Iterator[None]:
        self._file = (self.folder / RESULTS).open("a+b")
        try:
            self._file.seek(0)
            last = b"\n"
            for last in self._file:  # noqa: B007
                pass
            if _is_torn(last):
                self._file.truncate(self._file.tell() - len(last))
            elif not last.endswith(b"\n"):
                self._file.write(b"\n")
            yield
            os.fsync(self._file.fileno())
        finally:
            self._file.close()

    def append(self, row: Row) -> Row:
        line = _dump(row)
        self._file.write(line)
        self._file.flush()
        self.rows.append(_parse(line, "the new row"))
        return self.rows[-1]

    def replace_last(self, rows: Sequence[Row]) -> list[Row]:
        """Puts rows in place of the last ones appended, all at once or not at all."""
        self._file.seek(0)
        lines, draft = [_dump(row) for row in rows], self.folder / f".{RESULTS}"
        with draft.open("wb") as file:
            file.writelines(self._file.readlines()[: -len(rows)] + lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.folder / RESULTS)
        self._file.close()
        self._file = (self.folder / RESULTS).open("a+b")
        self.rows[-len(rows) :] = [_parse(line, "the new row") for line in lines]
        return self.rows[-len(rows) :]


def explain(error: OSError, folder: str | Path = "the run's folder") -> UserError:
    mend = MENDS.get(error.errno or 0)
    return UserError(f"{error.filename or folder}: {error.strerror or error}" + (f": {mend}" if mend else ""))


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Record]:
    """Holds the folder for one writer. A run that never got as far as `run.json` leaves no trace."""
    try:
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        before = {*folder.iterdir()}
        with FileLock(folder / LOCK).acquire(blocking=False):
            try:
                yield Record(folder)
            finally:
                if not (folder / RUN).exists():
                    _tidy(folder, before, made)
    except Timeout as error:
        raise UserError(
            f"another run is writing to {folder}: wait for it, or set another hydra.run.dir"
        ) from error
    except OSError as error:
        raise explain(error, folder) from error


def _tidy(folder: Path, before: set[Path], made: list[Path]) -> None:
    with contextlib.suppress(OSError):  # a folder that is not empty stays
        for path in {*folder.iterdir()} - before:
            if path.name == LOCK or not path.stat().st_size:  # a log with something in it may be wanted
                path.unlink()
        for path in made:
            path.rmdir()
