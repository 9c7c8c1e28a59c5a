"""Writes into a run's folder, and never over a file that the user made or has edited."""

import contextlib
import hashlib
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

WRITTEN = "tokattn.sha256"  # a line for each version of each file that tokattn has written
PAGE, PAGE_MARK = "report.html", " · tokattn</title>".encode()
SAME_TIME_S = 2  # as coarse as a file system's clock gets


@contextlib.contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    path = folder / f".tokattn-{uuid.uuid4().hex}"
    try:
        path.touch()
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`: whole, or not at all."""
    with _draft(path.parent) as draft:
        yield draft
        draft.replace(path)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _drawn_until(folder: Path) -> float:
    """A folder with no list of its files was drawn by an earlier release, which wrote the page last."""
    page = folder / PAGE
    drawn = not (folder / WRITTEN).exists() and page.is_file() and PAGE_MARK in page.read_bytes()
    return page.stat().st_mtime + SAME_TIME_S if drawn else -1


class Outputs:
    def __init__(self, folder: Path) -> None:
        self._folder, self._drawn_until = folder, _drawn_until(folder)
        listed = folder / WRITTEN
        self._written = set(listed.read_text("utf-8-sig").splitlines()) if listed.exists() else set()

    def _is_ours(self, path: Path) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        return path.stat().st_mtime < self._drawn_until or f"{_digest(path)}  {path.name}" in self._written

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A file to write, which then gets that name; or `tokattn-` and the name, if it is taken."""
        with _draft(self._folder) as draft:
            yield draft
            path, digest = self._folder / name, _digest(draft)
            while (path.exists() or path.is_symlink()) and not self._is_ours(path):
                if path.is_file() and _digest(path) == digest:
                    return
                path = path.with_name(f"tokattn-{path.name}")
            if path.name != name:
                warnings.warn(f"{name} in {self._folder} is yours, so the run's is {path.name}", stacklevel=1)
            # Listed first: after a crash, a line without its file does no harm.
            if (line := f"{digest}  {path.name}") not in self._written:
                with (self._folder / WRITTEN).open("a", encoding="utf-8") as listed:
                    listed.write(line + "\n")
                self._written.add(line)
            draft.replace(path)

    def write(self, name: str, contents: bytes) -> None:
        with self.writing(name) as path:
            path.write_bytes(contents)

    def remove(self, *names: str) -> None:
        """Those of them that tokattn wrote."""
        for name in names:
            for path in (self._folder / name, self._folder / f"tokattn-{name}"):
                if self._is_ours(path):
                    path.unlink()
