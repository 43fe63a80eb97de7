"""Records where a run is: its open loops, the statements that lead there, and its iterators and workers."""

from __future__ import annotations

import ast
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .. import _platform, _text
from .._data import loaders
from .._data.iterator_tracking import TrackedIterator
from .._owner import is_user_class
from .._state import iterator_insides, value_snapshot
from .._state.codecs.table import new_encoder
from .._state.graph.nodes import Saved, SavedPosition, SavedStates
from .._state.object_registry import maker
from .._state.objects import user_code
from .._state.objects.randomness import States
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import UNBOUND, Entry, Frame, Loop, Role, Seen
from .._tracing.trace import Trace
from .._tracing.written_files import ADVICE
from .schema import EntryRecord, FrameRecord, LoopRecord, SeenRecord, WorkersRecord


@dataclass(frozen=True)
class Earlier:
    """What a checkpoint takes as not having happened yet, because of an error."""

    undrawn: TrackedIterator | None = None  # its latest draw has failed, and a resume is to make it again
    draws: Mapping[TrackedIterator, int] | None = None  # where the named iterators were
    workers: States | None = None  # the passes that persistent workers had begun


class PositionRecorder:
    """For one checkpoint. It makes the encoder, which asks it how far each iterator has got."""

    def __init__(self, trace: Trace, earlier: Earlier) -> None:
        self.encoder = new_encoder(trace.registry, weakref.proxy(self))  # no cycle, as in the encoder
        self.obstacles: list[str] = []
        self.kept_results: list[tuple[str, int, int, Saved]] = []
        self._trace, self._registry, self._undrawn = trace, trace.registry, earlier.undrawn
        self._earlier = earlier

    def add_to(self, records: list[FrameRecord], *, repeat_pass: bool) -> None:
        frames = self._trace.frame.stack()
        for frame, record in zip(frames, records, strict=True):
            variables = frame.visible()
            record.entries = [self._entry(entry, frame, variables) for entry in frame.entries]
            if isinstance(frame, FitFrame):
                self.encoder.problems += sorted(frame.doubts)
                record.note, record.opened = dict(frame.note), self._states(frame.opened)
                record.validation_opened = self._states(frame.validation_opened)
                record.loaders = self.encoder.variable("a loader", frame.loaders.record())
            record.loops = [self._loop(loop, repeat_pass and loop is frames[-1].loops[-1]) for loop in frame.loops]
        self.kept_results = [
            (one.name, one.serial, one.work, self.encoder.variable(one.name, one.value))
            for one in self._trace.journal.results_in_use(frames[-1])
        ]
        self._check_the_way_back(frames, records)

    def random_state(self) -> SavedStates:
        rng, workers = self._trace.rng, self._earlier.workers
        states = rng.capture() | (self._undrawn.before_failure if self._undrawn else {})
        if workers is not None:
            later = rng.worker_passes()
            states = {name: state for name, state in states.items() if name not in later} | workers
        return self._states(states)

    def saved_position(self, iterator: object) -> SavedPosition | None:
        draws = self._trace.iterators.find(iterator)
        if draws is None:
            return None
        counts = self._earlier.draws
        saved = self._position(draws, draws.count if counts is None else counts.get(draws, 0))
        if saved["lossy"] and saved["count"] != draws.count:
            self.encoder.problem(iterator, "cannot be put back to before the items that the failed step drew")
        saved["lossy"] &= draws is not self._undrawn
        if draws.source is not None:
            saved["source"], saved["opened"] = self.encoder.encode(draws.source), self._states(draws.opened)
        return saved

    def _position(self, draws: TrackedIterator, count: int) -> SavedPosition:
        at = draws.position(count)
        records = [(index, self._states(states), at.strides.get(index)) for index, states in at.records.items()]
        saved = SavedPosition(count=at.count, first=at.first, last=at.last, records=records, lossy=at.is_lossy)
        if bookmarks := draws.bookmarks(count):
            saved["bookmarks"] = self.encoder.variable("a loader", bookmarks)
        return saved

    def _entry(self, entry: Entry, frame: Frame, variables: Mapping[str, object]) -> EntryRecord:
        record = EntryRecord(
            entry.serial, entry.site.index, list(entry.passes), entry.work, entry.steps, entry.is_early, entry.rerun
        )
        if entry.rerun:
            is_header = any(loop.header is entry for loop in frame.loops)
            names = self._trace.journal.names_behind(frame, entry.site.reads) if is_header else entry.seen
            record.whole, record.built, record.rebuilds = entry.whole, entry.built, entry.rebuilds
            record.results, record.random = entry.results, self._states(entry.random or {})
            record.seen = {
                name: self._seen(name, seen, variables) for name, seen in entry.seen.items() if name in names
            }
            record.calls = [
                (call.name, call.worked, self.encoder.variable(call.name, call.value)) for call in entry.calls
            ]
        return record

    def _check_the_way_back(self, frames: list[Frame], records: list[FrameRecord]) -> None:
        """Each statement that has to run again must have all that it reads, and must empty no file."""
        kept = [
            (entry, saved)
            for frame, record in zip(frames, records, strict=True)
            for entry, saved in zip(frame.entries, record.entries, strict=True)
            if entry.rerun
        ]
        makers = {"", "0", *(str(entry.serial) for entry, _ in kept), *(str(frame.serial) for frame in frames)}
        headers = {loop.header for frame in frames for loop in frame.loops}
        for entry, saved in kept:
            for name, seen in saved.seen.items() if entry in headers else ():
                if seen.origin and maker(seen.origin) not in makers and seen.value is None:
                    self.encoder.problems.append(
                        f"the loop on line {entry.site.line} began with a `{name}` that is gone. Keep it "
                        "under that name"
                    )
            for path in sorted(_platform.open_for_writing(entry.writes)):
                self.obstacles.append(
                    f"line {entry.site.line} has {_text.path(Path(path))} open for writing through a library, and "
                    f"would empty it if it ran again. {ADVICE}"
                )

    def _seen(self, name: str, seen: Seen, variables: Mapping[str, object]) -> SeenRecord:
        value = variables.get(name, UNBOUND)
        if seen.held is not UNBOUND or id(value) != seen.identity:
            value = seen.held
        saved: Saved = None
        earlier = value_snapshot.checked(seen.snapshot)
        if earlier and earlier[0] == "is":
            pass
        elif value is not UNBOUND and (seen.held is not UNBOUND or self.encoder.has_met(value)):
            saved, earlier = self.encoder.variable(name, value), value_snapshot.changes(earlier, value)
        elif seen.is_fresh or (earlier and earlier[0] == "length"):
            earlier = None
        return SeenRecord(seen.is_fresh, seen.origin, seen.drawn, self.encoder.variable(name, earlier), saved)

    def _loop(self, loop: Loop, repeat_pass: bool) -> LoopRecord:
        if loop.role is Role.INNER or loop.has_lost_items:
            self._trace.unrepeatable.append(f"the loop on line {loop.site.line} cannot be entered part-way")
        passes, kept = loop.passes - repeat_pass, loop.restored + loop.kept
        if isinstance(loop.site.comprehension, ast.DictComp) and len(kept) % 2:
            kept.pop()  # a key whose value is still being worked out
        draws, text = loop.draws, _text.clip(loop.site.text)
        # This also finds out whether it is lossy.
        position = self._position(draws, draws.count - repeat_pass) if draws else None
        is_in_place = draws and draws is not self._undrawn and not repeat_pass and not draws.has_looked_ahead
        is_saved = (
            draws
            and draws.is_lossy
            and is_in_place
            and iterator_insides.position(draws.get()) != iterator_insides.FINISHED
        )
        if draws and draws.is_lossy and not is_in_place:
            self.encoder.problems.append(
                f"`{text}` cannot be put back to before its latest item. Use `--from` with an earlier checkpoint"
            )
        return LoopRecord(
            iterator=self.encoder.variable(text, draws.get()) if draws and is_saved else None,
            site=loop.site.index,
            role=loop.role,
            passes=passes,
            pass_id=loop.pass_id,
            inside=loop.is_inside and not repeat_pass,
            work=loop.work,
            pass_work=loop.pass_work,
            first_call=loop.first_call,
            has_trained=self._trace.backwards != loop.pass_backwards,
            total=loop.total if loop.span is None else len(loop.span),
            cut=loop.is_cut,
            draws=position,
            kept=self.encoder.variable(f"the comprehension on line {loop.site.line}", kept),
        )

    def _states(self, states: States) -> SavedStates:
        return {name: self.encoder.variable("random state", state) for name, state in states.items()}

    def workers(self) -> dict[str, WorkersRecord]:
        rng, found = self._trace.rng, {}
        for origin, loader in rng.persistent_loaders().items():
            is_plain = loaders.is_deterministic(loader.dataset, loader.collate_fn)
            was_running = loader in rng.loaders.started_earlier
            if was_running and not is_plain:
                name = origin.rpartition("#")[2]
                self.encoder.problems.append(
                    f"the workers of `{name}` were started before the run, and may draw random numbers. Make the "
                    "loader again first"
                )
            passes = [(self._states({} if is_plain else old.random), old.drawn) for old in rng.loaders.history(loader)]
            bookmarks = None if is_plain else rng.catching_up.bookmarks_of_passes(loader)
            found[origin] = WorkersRecord(was_running, passes, self.encoder.variable("a loader", bookmarks))
        for loader in list(rng.loaders.unordered):
            name = tracked.origin.rpartition("#")[2] if (tracked := self._registry.of(loader)) else "DataLoader"
            self.encoder.problems.append(
                f"`{name}` gives batches in the order in which they are ready, so some may be skipped or repeated. "
                "Drop `in_order=False`"
            )
        if self.encoder.queues and any(map(_runs_users_code, threading.enumerate())):
            self.encoder.problems.append(
                f"`{self.encoder.queues[0]}` may be filled by a thread, whose place cannot be saved. Load with a "
                "DataLoader"
            )
        return found


def _runs_users_code(thread: threading.Thread) -> bool:
    target = getattr(thread, "_target", None)
    return is_user_class(type(thread)) or any(user_code.functions_of(getattr(target, "__func__", target)))
