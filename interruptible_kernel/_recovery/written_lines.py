"""Takes back what the statements that are to run again have written to an open file, such as half a line of JSON."""

from __future__ import annotations

import gc
import io
import os
from collections.abc import Iterator
from types import BuiltinMethodType
from typing import Any

from .. import _log
from .._state.objects import kinds
from .._state.objects.kinds import Kind


class FileEnd:
    """Where a file ended. It may have been closed by the time that it is cut back."""

    def __init__(self, file: Any) -> None:
        self._file, self._path = file, os.path.abspath(file.name)
        self._size = self._inode = -1

    def take(self) -> None:
        self._size = -1
        if not self._file.closed:
            self._file.flush()
            status = os.fstat(self._file.fileno())
            self._size, self._inode = status.st_size, status.st_ino

    def cut_back(self) -> None:
        with _log.ignoring(FileNotFoundError, "looking for a file that the run has moved"):
            if not self._file.closed:
                self._file.flush()
            status = os.stat(self._path)
            if status.st_ino == self._inode and 0 <= self._size < status.st_size:
                os.truncate(self._path, self._size)
                if not self._file.closed:
                    self._file.seek(0, os.SEEK_END)


def files_behind(value: Any, depth: int = 3) -> Iterator[object]:
    """The file that it is or, for a CSV writer, writes to. Only one that is written from front to back counts."""
    if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter):
        name, mode = getattr(value, "name", None), getattr(value, "mode", "")
        if not value.closed and isinstance(name, str) and mode[:1] in ("a", "w", "x") and os.path.isfile(name):
            yield value
    elif depth and (type(value) in (dict, BuiltinMethodType) or _is_a_csv_writer(value)):
        for part in gc.get_referents(value):
            yield from files_behind(part, depth - (type(part) is not dict))


def _is_a_csv_writer(value: object) -> bool:
    return kinds.kind_of(value) is Kind.IGNORED and type(value).__module__ in ("csv", "_csv")
