"""A run's folder: `run.json` says what was run, and `results.jsonl` gains a line as each row is measured.

Where lines share their keys the last one counts: it is a later round, or another try.
"""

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
from tokattn.measure.quantities import Row, key_of
from tokattn.report.outputs import replacing

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
RUN, RESULTS, LOCK = "run.json", "results.jsonl", ".tokattn.lock"
MENDS = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "make room, and resume into the same folder"),
    **dict.fromkeys(
        (errno.EROFS, errno.EACCES, errno.EEXIST, errno.ENOTDIR),
        "make it a folder that you can write, or set another hydra.run.dir",
    ),
}
LOG_HEADER = b"What tokattn's worker printed:\n"


def _parse(text: bytes, where: str) -> Row:
    try:
        entry = json.loads(text)
        version = entry.pop("format_version")
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise UserError(
            f"{where} is not a tokattn record: restore it, or set another hydra.run.dir"
        ) from error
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


def latest(rows: Sequence[Row], keys: Sequence[str]) -> dict[tuple[Any, ...], Row]:
    return {key_of(row, keys): row for row in rows}


def as_table(rows: Sequence[Row], keys: Sequence[str], columns: Sequence[str] = ()) -> "pd.DataFrame":
    import pandas as pd

    names = dict.fromkeys([*keys, "status", "reason", *columns, *(name for row in rows for name in row)])
    table = pd.DataFrame(list(rows), columns=list(names))
    numeric = [name for name in table if table[name].isna().all() and name != "reason"]
    return table.astype(dict.fromkeys(numeric, float))


def require_absent(folder: Path, *names: str) -> None:
    """For files that cannot go under another name: a new run refuses a folder that already has one."""
    if not (folder / RUN).exists() and (clash := [name for name in names if (folder / name).exists()]):
        raise UserError(f"{folder} holds a {clash[0]} that tokattn did not write: set another hydra.run.dir")


def worker_log(folder: Path) -> Path:
    """`worker.log`, unless that is someone else's."""
    path = folder / "worker.log"
    while path.exists():
        with path.open("rb") as file:
            if file.readline() in (LOG_HEADER, b""):
                return path
        path = path.with_name(f"tokattn-{path.name}")
    path.write_bytes(LOG_HEADER)
    return path


class Record:
    """The one writer of a folder."""

    def __init__(self, folder: Path) -> None:
        require_absent(folder, RESULTS, "results.csv", "config.yaml", "report.html")
        self.folder = folder
        self.description = read_description(folder) if (folder / RUN).exists() else None
        self.rows = read_rows(folder)

    def describe(self, description: Row) -> None:
        with replacing(self.folder / RUN) as draft:
            draft.write_bytes(_dump(description, indent=1))
        self.description = read_description(self.folder)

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

    def drop_earlier_rounds(self, keys: Sequence[str]) -> None:
        """A row's last line holds all of its samples, so a finished record needs no other."""
        if not any("rounds" in row for row in self.rows):
            return
        lines: dict[tuple[Any, ...], list[Row]] = {}
        for row in self.rows:
            failed = [line for line in lines.get(key_of(row, keys), ()) if "rounds" not in line]
            lines[key_of(row, keys)] = [*failed, row]
        if len(kept := [line for own in lines.values() for line in own]) < len(self.rows):
            with replacing(self.folder / RESULTS) as draft, draft.open("wb") as file:
                file.writelines(map(_dump, kept))
                file.flush()
                os.fsync(file.fileno())
            self.rows = kept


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
            stored = None
            try:
                stored = Record(folder)
                yield stored
            finally:
                if stored is None or stored.description is None:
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
            is_empty_log = path.name.endswith("worker.log") and path.read_bytes() == LOG_HEADER
            if path.name == LOCK or is_empty_log:  # a log with something in it may be wanted
                path.unlink()
        for path in made:
            path.rmdir()
