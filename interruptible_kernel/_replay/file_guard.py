"""Protects the run's files from writers that go round Python's `open`, such as HDF5, Arrow and other programs.

Before a statement runs again, each file that it names and that the run may have written is copied. If the statement
then changes the file, the copy takes its place, and the writer is left with the one that it spoilt. That is the end of
it if the writer closes its file. If it still has it open on arrival, the run cannot go on.

Windows lets no open file be replaced, so there the copy has to wait until the writer has closed it.

A file whose name is made inside the library is not seen here.
"""

from __future__ import annotations

import filecmp
import functools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from .. import _log, _platform, _text
from .._store.atomic import when_free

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
                _replace_when_free(self._copy_of(path), path)
            if path.stat().st_mtime >= self._since and os.access(path.parent, os.W_OK):
                partial = self._copy_of(path).with_suffix(".partial")
                try:
                    shutil.copy2(path, partial)
                    _replace_when_free(partial, self._copy_of(path))
                finally:
                    _remove(partial)
                self._copies[path] = _stamp(path)

    def repair(self) -> None:
        for path in self._changed():
            with _log.ignoring(PermissionError, "putting back a file that is open"):  # `still_open` tells of it
                self._put_back(path)

    def still_open(self) -> list[Path]:
        for path in self._changed():
            with _log.ignoring(PermissionError, "putting back a file that is open"):
                when_free(functools.partial(self._put_back, path))
        held = _platform.open_for_writing([*map(str, self._spoilt)])
        return self._changed() + [path for spoilt, path in self._spoilt.items() if str(spoilt) in held]

    def whereabouts(self, path: Path) -> str:
        """A sentence for a file that could not be put back."""
        return (path in self._copies) * (
            f" If the library does not close it, what the run wrote stays in {_text.path(self._copy_of(path))}, and "
            "the next resume puts it back."
        )

    def close(self) -> None:
        """May be called again. A copy that could not be put back is kept."""
        self.repair()
        waiting = {path: self._copies.pop(path) for path in self._changed()}
        for path in map(self._copy_of, self._copies):
            _remove(path)
        for path in self._spoilt:
            with _log.ignoring(OSError, "deleting a spoilt file that is still open"):
                _unlink(path)
        self._copies, self._spoilt = waiting, {}

    def _changed(self) -> list[Path]:
        return [path for path, stamp in self._copies.items() if _stamp(path) != stamp]

    def _put_back(self, path: Path) -> None:
        if path.exists() and filecmp.cmp(path, self._copy_of(path), shallow=False):
            self._copies[path] = _stamp(path)
            return
        if path.exists():
            spoilt = self._copy_of(path).with_suffix(f".discarded-{len(self._spoilt)}")
            _replace(path, spoilt)
            self._spoilt[spoilt] = path
        _replace_when_free(self._copy_of(path), path)
        del self._copies[path]

    def _copy_of(self, path: Path) -> Path:
        return path.with_name(f".{path.name}.{self._suffix}.kept")


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ino


def _replace_when_free(source: Path, target: Path) -> None:
    when_free(lambda: _replace(source, target))


def _remove(path: Path) -> None:
    with _log.ignoring(FileNotFoundError, "deleting a copy that is gone"):
        when_free(lambda: _unlink(path))
