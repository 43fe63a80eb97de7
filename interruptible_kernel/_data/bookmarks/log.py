"""The files in which a worker leaves its bookmarks, so that nothing has to travel with its batches.

A file holds one bookmark, and the steps that the worker took after it, until the next one is complete. A route is a
bookmark with some of those steps. It leads another worker to the same state.
"""

from __future__ import annotations

import os
import struct
import tempfile
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from ... import _log
from ..._state.objects.randomness import States
from . import plain

NEW_PASS = -1  # in place of a task's number
ENDED = "ended"  # in place of a digest: the stream had no more
_LENGTH = struct.Struct("<I")
Routes = list[bytes | None]  # one for each worker


class Bookmark(NamedTuple):
    """A worker's state before one task."""

    passes: int  # begun so far
    task: int  # in this pass
    first_index: object  # of the worker's first batch, which the changes count from
    changes: bytes
    sums: dict[str, int]
    random: States
    place: bytes | None  # of a stream


class Step(NamedTuple):
    """A task, or the start of a pass. The first few after a bookmark have a digest; the last of those, an outcome."""

    passes: int
    task: int
    indices: object = None
    digest: int | str | None = None
    outcome: tuple[int, dict[str, int | None]] | None = None  # checksums of the state, and of a stream's variables
    random: States | None = None  # before it, where the training shares the generators


class Route(NamedTuple):
    """With no bookmark, it begins with the worker's life."""

    bookmark: Bookmark | None
    steps: list[Step]

    def as_bytes(self) -> bytes:
        return plain.dumps((self.bookmark and tuple(self.bookmark), list(map(tuple, self.steps))))

    @classmethod
    def from_bytes(cls, data: bytes) -> Route:
        bookmark, steps = plain.loads(data)
        return cls(bookmark and Bookmark(*bookmark), [Step(*step) for step in steps])

    def checked(self) -> Route:
        """As far as the steps that check the bookmark."""
        ends = (place + 1 for place, step in enumerate(self.steps) if step.outcome)
        return Route(self.bookmark, self.steps[: next(ends, 0)])


class Writer:
    """Keeps the files that a checkpoint may need: the run is up to `lead` steps behind, or between two passes."""

    def __init__(self, folder: str, worker: int, lead: int) -> None:
        self._folder, self._worker, self._lead = Path(folder), worker, lead
        self._file: int | None = None
        self._steps = self._files = 0
        self._began: dict[int, int] = {}  # for each file, the count of steps at which it was made
        self._with_a_new_pass: list[int] = []

    def begin(self, route: Route) -> None:
        self.close()
        self._files += 1
        self._began[self._files] = self._steps
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)
        self._file = os.open(self._path(self._files), flags, 0o600)
        self._write(route.bookmark and tuple(route.bookmark), *map(tuple, route.steps))
        replaced = [number for number, began in self._began.items() if began < self._steps - self._lead][:-1]
        for number in set(replaced) - set(self._with_a_new_pass):
            with _log.ignoring(PermissionError, "deleting a bookmark that is being read"):
                self._path(number).unlink(missing_ok=True)
                del self._began[number]

    def add(self, step: Step) -> None:
        self._steps += 1
        if self._file is not None:
            self._write(tuple(step))
            if step.task == NEW_PASS:
                self._with_a_new_pass = [*self._with_a_new_pass[-1:], self._files]

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    __del__ = close

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._worker}-{number:012}"

    def _write(self, *records: object) -> None:
        assert self._file is not None
        data = b"".join([_LENGTH.pack(len(one)) + one for one in map(plain.dumps, records)])
        if os.write(self._file, data) != len(data):
            raise OSError("the disk is full")


class Folder:
    """Lasts as long as this object. A worker that finds it gone keeps no more bookmarks."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="bookmarks-")  # the run's own folder may be on a slow disk
        weakref.finalize(self, _remove, self.path, os.getpid())

    def empty(self) -> None:
        _empty(self.path)


def _empty(folder: str) -> None:
    for name in os.listdir(folder):
        with _log.ignoring(OSError, "deleting a bookmark"):
            os.remove(os.path.join(folder, name))


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker has copies of other iterators
        with _log.ignoring(OSError, "deleting a folder of bookmarks"):
            _empty(folder)
            os.rmdir(folder)


def latest_before(routes: list[Route], passes: int, task: int) -> bytes | None:
    """The route that is checked the latest in this pass, and yet before this task."""
    for route in map(Route.checked, routes):
        is_in_the_pass = route.bookmark and route.bookmark.passes == route.steps[-1].passes == passes
        if is_in_the_pass and route.steps[-1].task < task and all(step.digest != ENDED for step in route.steps):
            return route.as_bytes()
    return None


def read(folder: Folder, worker: int) -> list[Route]:
    """The newest first. The worker goes on meanwhile, so a file may end in the middle of a step, or be gone."""
    routes = []
    for path in sorted(Path(folder.path).glob(f"{worker}-*"), reverse=True):
        with _log.ignoring(Exception, "reading a worker's bookmark"):
            if records := _records(path.read_bytes()):
                route = Route(records[0] and Bookmark(*records[0]), [Step(*one) for one in records[1:]])
                routes += [route] * bool(route.bookmark is None or route.checked().steps)
    return routes


def _records(data: bytes) -> list[Any]:
    records, start = [], _LENGTH.size
    while start <= len(data) and (end := start + _LENGTH.unpack_from(data, start - _LENGTH.size)[0]) <= len(data):
        records.append(plain.loads(data[start:end]))
        start = end + _LENGTH.size
    return records
