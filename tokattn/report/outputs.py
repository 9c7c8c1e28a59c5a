"""Writes into a run's folder, and never over a file that the user made or has edited."""

import contextlib
import hashlib
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

WRITTEN = "tokattn.sha256"  # a line for each version of each file that tokattn has written
PAGE, PAGE_MARK = "report.html", " · tokattn</title>".encode()
DRAWN = (".png", ".pdf", ".md", ".tex", ".csv", ".html")
DRAWING_S = 120
SAME_TIME_S = 0.05  # in a copy of the folder, the files after the page are a moment newer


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


def _line(path: Path) -> str:
    return f"{_digest(path)}  {path.name}"


def _drawn_without_a_list(folder: Path) -> list[Path]:
    """An earlier release kept no list. It drew all of its files in the moments before the page."""
    page = folder / PAGE
    if not page.is_file() or PAGE_MARK not in page.read_bytes():
        return []
    end = page.stat().st_mtime + SAME_TIME_S
    files = [path for path in folder.iterdir() if path.is_file() and path.suffix in DRAWN]
    return [path for path in files if end - DRAWING_S < path.stat().st_mtime < end]


class Outputs:
    def __init__(self, folder: Path) -> None:
        self._folder, self._list = folder, folder / WRITTEN
        if not self._list.exists():
            self._list.write_text(
                "".join(_line(path) + "\n" for path in _drawn_without_a_list(folder)), "utf-8"
            )
        self._written = set(self._list.read_text("utf-8-sig").splitlines())

    def _is_ours(self, path: Path) -> bool:
        return path.is_file() and not path.is_symlink() and _line(path) in self._written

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
            path.parent.mkdir(exist_ok=True)
            if path != self._folder / name:
                warnings.warn(f"{name} in {self._folder} is yours, so the run's is {path.name}", stacklevel=1)
            # Listed first: after a crash, a line without its file does no harm.
            if (line := f"{digest}  {path.name}") not in self._written:
                with self._list.open("a", encoding="utf-8") as listed:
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
