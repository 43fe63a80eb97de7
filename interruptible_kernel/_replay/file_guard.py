"""Protects the run's files from writers that go round Python's `open`, such as HDF5, Arrow and other programs.

Before a statement runs again, each file that it names and that the run may have written is copied. If the statement
then changes the file, the copy takes its place, and the writer is left with the one that it spoilt. That is the end of
it if the writer closes its file. If it still has it open on arrival, the run cannot go on.

A file whose name is made inside the library is not seen here.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from .._tracing.written_files import open_for_writing

_CLOCK_SLACK = 2.0  # seconds; some file systems round their times
_replace, _unlink = os.replace, os.unlink  # the side-effect guard holds back the ones in `os`


class FileGuard:
    """The copies made during one resume."""

    def __init__(self, began: float, step: int) -> None:
        self._since = began - _CLOCK_SLACK
        self._suffix = f"{began:.0f}-{step}"
        self._copies: dict[Path, tuple[int, ...]] = {}  # each file that has a copy, with its size and time
        self._spoilt: dict[Path, Path] = {}

    def protect(self, texts: Iterable[str]) -> None:
        for text in texts:
            if not os.path.isfile(text) or (path := Path(text).resolve()) in self._copies:
                continue
            if self._copy_of(path).exists():  # an earlier try at this resume was killed
                _replace(self._copy_of(path), path)
            if path.stat().st_mtime >= self._since and os.access(path.parent, os.W_OK):
                partial = self._copy_of(path).with_suffix(".partial")
                try:
                    shutil.copy2(path, partial)
                    _replace(partial, self._copy_of(path))
                finally:
                    _remove(partial)
                self._copies[path] = _stamp(path)

    def repair(self) -> None:
        for path in [path for path, stamp in self._copies.items() if _stamp(path) != stamp]:
            if path.exists() and filecmp.cmp(path, self._copy_of(path), shallow=False):
                self._copies[path] = _stamp(path)
                continue
            if path.exists():
                spoilt = self._copy_of(path).with_suffix(f".discarded-{len(self._spoilt)}")
                _replace(path, spoilt)
                self._spoilt[spoilt] = path
            _replace(self._copy_of(path), path)
            del self._copies[path]

    def still_open(self) -> list[Path]:
        self.repair()
        held = open_for_writing() if self._spoilt else ()
        return [path for spoilt, path in self._spoilt.items() if str(spoilt) in held]

    def close(self) -> None:
        self.repair()
        for path in [*map(self._copy_of, self._copies), *self._spoilt]:
            _remove(path)
        self._copies, self._spoilt = {}, {}

    def _copy_of(self, path: Path) -> Path:
        return path.with_name(f".{path.name}.{self._suffix}.kept")


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ino


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        _unlink(path)
