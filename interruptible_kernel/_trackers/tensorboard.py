"""TensorBoard, through torch's `SummaryWriter` or tensorboardX's. A run is a folder.

A writer asks `_get_file_writer` before it makes its file and before each event, and every event passes through
`FileWriter.add_event`. So those two cover any logger that is built on a writer.
"""

from __future__ import annotations

import difflib
import itertools
import os
import re
import time
import weakref
import zlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from .. import _text
from .._state.objects.looking import is_a
from . import event_files
from .ledger import Ledger, TrackerRun
from .records import Span
from .tracker import Tracker, wrap

Writer: TypeAlias = Any
FileWriter: TypeAlias = Any
Event: TypeAlias = Any
_LARGEST_SET_UP = 2**25  # bytes; a writer that holds more has been used for more than a set-up


class TensorBoard(Tracker):
    """torch's writer."""

    TITLE = "TensorBoard"
    NEEDS = "SummaryWriter._get_file_writer SummaryWriter.close FileWriter.add_event event_pb2.Event"
    _KIND, _FOLDER = "tensorboard", "log_dir"

    def __init__(self, ledger: Ledger, module: ModuleType) -> None:
        super().__init__(ledger, module)
        self._runs: weakref.WeakKeyDictionary[Writer, TrackerRun] = weakref.WeakKeyDictionary()
        self._files: weakref.WeakKeyDictionary[FileWriter, tuple[TrackerRun, str]] = weakref.WeakKeyDictionary()

    def patches(self) -> list[AbstractContextManager[object]]:
        return [
            wrap(self._module.SummaryWriter, "_get_file_writer", self._get_file_writer),
            wrap(self._module.SummaryWriter, "close", self._close),
            wrap(self._module.FileWriter, "add_event", self._add_event),
        ]

    def begin(self, objects: Mapping[str, object]) -> None:
        writers = {name: one for name, one in objects.items() if is_a(one, self._module.SummaryWriter)}
        names = {run.record.name for run in self._ledger.awaited(self._KIND)}
        for name in sorted(writers, key=lambda name: name not in names):
            self._adopt(writers[name], name)

    def arrive(self) -> None:
        for run in self._ledger.of(self._KIND):
            record, folder = run.record, Path(run.record.identity)
            writers = [writer for writer, own in self._runs.items() if own is run and record.is_open]
            repeated = event_files.beyond(folder, run.spans, record.counts)
            is_gone = bool(record.counts) and not any((folder / name).is_file() for name in record.counts)
            run.is_claimed |= bool(writers)
            is_in_use = record.is_open and (bool(writers) or record.is_lazy or not record.places)
            forks = self._ledger.forks and is_in_use
            moving = [one for one in writers if repeated or is_gone or forks or not self._is_settled(one, run)]
            for writer in moving:
                self._leave_its_file(writer, run)
            for part in repeated:
                event_files.cut(*part)
            run.spans = []
            if is_gone and is_in_use:
                text = f"TensorBoard's files in {_text.path(folder)} are gone, so its curves there begin at this step."
                self._ledger.tell(text, is_warning=True)
            elif forks:
                self._fork(run)
            for writer in moving:
                self._reopen(writer, run)
            if run.displaced not in ("", record.identity):
                event_files.remove_if_empty(Path(run.displaced))
        self._drop_the_finished()

    def restore_the_end(self) -> None:
        for writer, run in list(self._runs.items()):
            if not self._is_settled(writer, run):
                self._leave_its_file(writer, run)
                self._point_at(writer, run)

    def flush(self) -> None:
        for writer, run in list(self._runs.items()):
            for file_writer in list((writer.all_writers or {}).values()):
                if file_writer in self._files:
                    file_writer.flush()
                    self._measure(run, self._files[file_writer][1])

    # The patches

    def _get_file_writer(self, original: Callable[[Writer], FileWriter], writer: Writer) -> FileWriter:
        if self._is_busy or not self._ledger.is_the_cell:
            return original(writer)
        if writer not in self._runs and getattr(writer, "_write_to_disk", True):
            self._adopt(writer, "") if hasattr(writer, "default_bins") else self._open(writer)
        is_new, file_writer = writer.file_writer is None, original(writer)
        if is_new and (run := self._runs.get(writer)) and not self._ledger.is_replaying:
            if not run.record.is_open:
                self._ledger.add(self._KIND, run.record.identity, is_from_the_set_up=True)
            self._before_writing(file_writer)
        return file_writer

    def _close(self, original: Callable[[Writer], None], writer: Writer) -> None:
        run = self._runs.get(writer) if self._ledger.is_in_this_process and not self._is_busy else None
        names = (
            [self._files[one][1] for one in (writer.all_writers or {}).values() if one in self._files] if run else []
        )
        original(writer)
        if run:
            for name in names:
                self._measure(run, name)
            self._ledger.close(run)

    def _add_event(
        self, original: Callable[..., None], file_writer: FileWriter, event: Event, *more: object, **named: object
    ) -> None:
        ledger = self._ledger
        if ledger.is_muted and (found := self._owner(file_writer)) and not found[0].opened_at:
            return
        found = self._before_writing(file_writer) if ledger.is_in_this_process and not ledger.is_replaying else None
        original(file_writer, event, *more, **named)
        if found:
            ledger.count(*found, event.ByteSize() + event_files.FRAMING)
            ledger.chart(self._scalars(event, *found))

    # Which run a writer is

    def _open(self, writer: Writer) -> None:
        if run := self._ledger.claim(self._KIND, self._identity(writer)):
            run.displaced = self._identity(writer) if self._ledger.is_replaying else ""
            self._point_at(writer, run)
        self._runs[writer] = run or self._ledger.add(self._KIND, self._identity(writer))

    def _adopt(self, writer: Writer, name: str) -> None:
        """One that is older than the run. If no variable leads to it, it is first seen when it writes."""
        ledger, identity = self._ledger, self._identity(writer)

        def likeness(run: TrackerRun) -> tuple[bool, float]:
            return run.record.name == name, difflib.SequenceMatcher(None, run.record.identity, identity).ratio()

        awaited = [one for one in ledger.awaited(self._KIND) if not one.record.places]
        awaited = [one for one in awaited if bool(one.record.name) == bool(name)]
        if run := ledger.find(self._KIND, identity) or max(awaited, key=likeness, default=None):
            self._runs[writer] = ledger.add(self._KIND, run.record.identity, is_from_the_set_up=True)
            if not (ledger.is_replaying or self._is_settled(writer, run)):
                self._leave_its_file(writer, run)
                self._reopen(writer, run)
            return
        run = self._runs[writer] = ledger.add(self._KIND, identity, is_from_the_set_up=True)
        run.record.name, run.record.set_up = name, self._checksum(writer)
        for file_writer in (writer.all_writers or {}).values():
            if found := self._owner(file_writer):
                self._measure(*found)

    def _identity(self, writer: Writer) -> str:
        return str(getattr(writer, self._FOLDER))

    def _owner(self, file_writer: FileWriter) -> tuple[TrackerRun, str] | None:
        """The run, and the file's name in its folder."""
        if file_writer not in self._files:
            for writer, run in list(self._runs.items()):
                if file_writer in (writer.all_writers or {}).values():
                    self._files[file_writer] = run, os.path.relpath(self._path(file_writer), self._identity(writer))
        return self._files.get(file_writer)

    def _path(self, file_writer: FileWriter) -> Path:
        return Path(file_writer.event_writer._file_name)

    def _checksum(self, writer: Writer) -> int | None:
        """Of the tags and steps in its file; 0 for none. The values may be of a random batch."""
        if writer.file_writer is None:
            return None
        writer.flush()
        if not 0 < event_files.size(path := self._path(writer.file_writer)) < _LARGEST_SET_UP:
            return None
        events = map(self._module.event_pb2.Event.FromString, itertools.islice(event_files.events(path), 1, None))
        return zlib.crc32("".join(f"{one.step}{[value.tag for value in one.summary.value]}" for one in events).encode())

    # What the attempt has written

    def _before_writing(self, file_writer: FileWriter) -> tuple[TrackerRun, str] | None:
        if (found := self._owner(file_writer)) and self._ledger.before_sending():
            run, name = found
            if not any(span.end is None and span.file == name for span in reversed(run.spans)):
                with self._ledger.lock:
                    is_known = name in run.record.counts
                    file_writer.flush()
                    self._measure(run, name)
                    run.spans.append(Span(name, run.record.counts[name] if is_known else 0))
                    self._ledger.save()
        return found

    def _measure(self, run: TrackerRun, name: str) -> None:
        if not self._ledger.is_replaying or name in run.record.counts or run.latest is None:
            run.record.counts[name] = event_files.size(Path(run.record.identity, name))

    def _scalars(self, event: Event, run: TrackerRun, name: str) -> dict[str, object]:
        """`add_scalars` tells its curves apart by subfolders, and a pair of writers by their own folders."""
        found: dict[str, object] = {}
        for value in event.summary.value:
            if value.HasField("simple_value"):
                found[value.tag] = value.simple_value
            elif value.metadata.plugin_data.plugin_name == "scalars":
                found[value.tag] = next(iter([*value.tensor.float_val, *value.tensor.double_val]), None)
        if subfolder := os.path.dirname(name):
            return {subfolder: next(iter(found.values()), None)}
        parent, own = os.path.split(run.record.identity)
        others = (one.record for one in self._runs.values() if one is not run and one.record.is_open)
        is_one_of_several = any(os.path.dirname(other.identity) == parent for other in others)
        return {f"{own}/{tag}": value for tag, value in found.items()} if is_one_of_several else found

    # Moving a writer

    def _is_settled(self, writer: Writer, run: TrackerRun) -> bool:
        """Whether it still writes to a file of the run, as it does in the kernel that opened it."""
        found = self._owner(writer.file_writer) if writer.file_writer else None
        is_in_place = self._identity(writer) == run.record.identity
        return is_in_place and (found is None or found[1] in run.record.counts)

    def _leave_its_file(self, writer: Writer, run: TrackerRun) -> None:
        """The file goes too, if all that it holds is what the set-up has sent once more."""
        found = self._owner(writer.file_writer) if writer.file_writer else None
        is_new = found and found[1] not in run.record.counts and all(span.file != found[1] for span in run.spans)
        path = self._path(writer.file_writer) if is_new else None
        is_spare = path and self._checksum(writer) in {0, run.record.set_up} - {None}
        with self._busy():
            self._module.SummaryWriter.close(writer)
        if path and is_spare:
            event_files.delete(path)
        if (folder := self._identity(writer)) != run.record.identity:
            left = f" {_text.path(Path(folder))} is kept, since it holds other things." * os.path.isdir(folder)
            self._ledger.tell(f"TensorBoard goes on in {_text.path(Path(run.record.identity))}.{left}")

    def _point_at(self, writer: Writer, run: TrackerRun) -> None:
        writer.purge_step = None  # which would hide the steps so far
        if self._identity(writer) != run.record.identity:
            setattr(writer, self._FOLDER, run.record.identity)

    def _reopen(self, writer: Writer, run: TrackerRun) -> None:
        self._point_at(writer, run)
        path = self._path(writer._get_file_writer())
        # TensorBoard reads files in the order of their names, which within one second is not that of their making.
        if any(path.name < name for name in run.record.counts if not os.path.dirname(name)) and path.is_file():
            del run.record.counts[path.name]
            run.spans = [span for span in run.spans if span.file != path.name]
            self._leave_its_file(writer, run)
            time.sleep(1 - time.time() % 1)
            writer._get_file_writer()

    def _fork(self, run: TrackerRun) -> None:
        old = run.record.identity
        stem = re.sub(r"(-attempt[-0-9]*)?[/\\]*$", f"-{self._ledger.attempt}", old, count=1)
        names = (f"{stem}-{count}" if count > 1 else stem for count in itertools.count(1))
        new = next(name for name in names if not os.path.exists(name))
        event_files.copy(Path(old), Path(new), run.record.counts)
        self._ledger.rename(run, new)
        self._ledger.tell(f"TensorBoard gets a folder of its own for this attempt: {_text.path(Path(new))}.")

    def _drop_the_finished(self) -> None:
        """The way back has opened an earlier fold's writer again, which left an empty file."""
        for writer, run in list(self._runs.items()):
            if not (run.record.is_open or self._is_settled(writer, run)):
                self._leave_its_file(writer, run)
                self._point_at(writer, run)


class TensorBoardX(TensorBoard):
    """The package from which torch's writer comes."""

    TITLE = "tensorboardX"
    _KIND, _FOLDER = "tensorboardX", "logdir"

    def _path(self, file_writer: FileWriter) -> Path:
        return Path(file_writer.event_writer._ev_writer._file_name)
