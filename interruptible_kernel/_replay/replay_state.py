"""Brings a checkpoint's values back during a resume: first those that each statement saw, at the end all."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from .._checkpoint import device_record, logs
from .._checkpoint.reading import SavedState
from .._checkpoint.schema import LoopRecord, SeenRecord
from .._data.catching_up import EarlierPasses
from .._data.iterator_tracking import IteratorPosition
from .._data.loader_watch import Pass
from .._devices import backends
from .._state import value_snapshot
from .._state.codecs.table import new_encoder, new_restorer
from .._state.graph.compare import Comparison
from .._state.graph.decoder import Decoder
from .._state.graph.graph import Graph
from .._state.graph.moves import Moves
from .._state.graph.nodes import Node, Saved, SavedPosition
from .._state.graph.report import ResumeReport
from .._state.graph.restorer import MISSING
from .._state.object_registry import maker
from .._state.objects import kinds, randomness
from .._state.objects.kinds import Kind
from .._state.objects.randomness import States
from .._state.objects.stateless import is_a_figure
from .._state.settings import same, setting
from .._text import clip
from .._tracing.baseline import Baseline
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import Frame, Loop
from .._tracing.temporary_folders import SavedFolders
from .._tracing.trace import Trace
from .loading import note_devices

SAME_DATA = "Seed any split, and keep the files and variables that it reads as they were"


class _PlacingDecoder(Decoder):
    """For earlier values of variables, whose tensors have to be where the code expects them."""

    def __init__(self, graph: Graph, moves: Moves, live: object, name: str) -> None:
        super().__init__(graph)
        self._moves, self._live, self._name = moves, live, name

    def _node(self, node: Node, depth: int) -> Any:
        value = super()._node(node, depth)
        return value.to(self._moves.device(node, self._live, self._name)) if node["kind"] == Kind.TENSOR else value


class ReplayState:
    """Restores variables and iterators, and checks the result."""

    def __init__(self, saved_state: SavedState, trace: Trace, report: ResumeReport) -> None:
        self.saved_state, self.report = saved_state, report
        self.restorer = new_restorer(saved_state.graph, trace.registry, report)
        self.restorer.is_resuming = True
        self._trace, self._registry = trace, trace.registry
        self._decoder = Decoder(saved_state.graph)
        self._restored: list[dict[str, object]] = []
        # These statements run again without their random state, so what they make need not be what they made.
        entries = (entry for frame in saved_state.record.frames for entry in frame.entries)
        self._loosely_run = {str(entry.serial) for entry in entries if not (entry.early or entry.built)}

    def prepare_devices(self, assigned: Collection[str]) -> None:
        note_devices(self.restorer, self.saved_state, assigned)
        self.restorer.moves.update(is_resuming=True)
        moved = self.restorer.moves.moved
        given_up = {name.partition(":")[0] for name in moved} - {device.type for device in moved.values()}
        randomness.wake(name for name in self.saved_state.record.random if name.partition(":")[0] not in given_up)

    def prepare_workers(self) -> None:
        rng = self._trace.rng
        for origin, saved in self.saved_state.record.workers.items():
            passes = [Pass(self.saved_state.states(states), drawn) for states, drawn in saved.passes]
            rng.catching_up.earlier[origin] = EarlierPasses(saved.was_running, passes, self.decoded(saved.bookmarks))
            if (tracked := self._registry.at(origin)) and getattr(tracked.get(), "persistent_workers", False):
                rng.catching_up.prepare(tracked.get(), origin)

    def temporary_folders(self) -> SavedFolders:
        return dict(self._decoder.decode(self.saved_state.record.temporary))

    def decoded(self, saved: Saved) -> Any:
        return self._decoder.decode(saved)

    def restore_logs(self, frames: list[Frame], baseline: Baseline) -> None:
        if saved := self._decoder.decode(self.saved_state.record.logs):
            self.report.reasons += logs.restore(saved, logs.of_the_run(frames, baseline))

    def show_as_seen(self, frame: Frame, seen: dict[str, SeenRecord], read: frozenset[str], *, is_source: bool) -> None:
        """Give a statement's variables the values that it first saw. A loop's source gets all of its data back."""
        visible, values = frame.visible(), {}
        self.restorer.begin(early=True)
        for name, record in seen.items():
            live = visible.get(name, MISSING)
            tracked = self._registry.at(record.origin) if record.origin else None
            if tracked and tracked.get() is not None and tracked.get() is not kinds.unwrapped(live):
                live = tracked.get()
            is_gone = bool(record.origin) and tracked is None  # the name may hold what an earlier pass left
            is_a_guess = tracked is not None and not tracked.editable and maker(tracked.origin) in self._loosely_run
            if record.value is not None and (is_source or not record.fresh or live is MISSING or is_gone or is_a_guess):
                if live is MISSING and not record.origin:  # so the statement that named it later has not made it
                    self.restorer.pending -= {maker(self.saved_state.graph.node(record.value).get("origin", ""))}
                values[name] = self.restorer.resolve(record.value, live, name)
            elif live is not MISSING or record.past:
                values[name] = live
        self.restorer.commit()
        for name, value in values.items():
            earlier = _PlacingDecoder(self.saved_state.graph, self.restorer.moves, value, name).decode(seen[name].past)
            if earlier and (earlier[0] == "is" or is_source or not seen[name].fresh):
                values[name] = value_snapshot.roll_back(earlier, value, self.restorer.as_it_is_here, name)
        frame.assign(self._with_edits(frame, values))
        for name, record in seen.items():
            if (
                record.drawn is not None
                and (record.value is not None or name in read)
                and values.get(name, MISSING) is not MISSING
            ):
                self._advance(self.saved_state.graph.node(record.value), values[name], record.drawn)

    def value(self, saved: Saved, name: str) -> Any:
        self.restorer.begin(early=True)
        value = self.restorer.resolve(saved, MISSING, name)
        self.restorer.commit()
        return None if value is MISSING else value

    def position(self, saved: SavedPosition) -> IteratorPosition:
        records = {index: self.saved_state.states(states) for index, states, _ in saved["records"]}
        strides = {index: tuple(stride) for index, _, stride in saved["records"] if stride}
        position = IteratorPosition(saved["count"], records, strides, saved["first"], saved["last"])
        position.is_lossy, position.bookmarks = saved.get("lossy", False), self.decoded(saved.get("bookmarks"))
        return position

    def check_fit(self, frames: list[Frame]) -> None:
        self._resolve_variables(frames)
        self.report.refuse_misfits()

    def catch_up_iterators(self) -> None:
        for index, path in list(self.restorer.iterators.items()):
            saved, live = self.saved_state.graph.nodes[index]["draws"], self.restorer.partner(index)
            draws, tracked = self._trace.iterators.find(live), self._registry.of(live)
            is_remade = draws and tracked and tracked.origin == self.saved_state.graph.nodes[index].get("origin")
            if "source" in saved and not is_remade:
                source = self.value(saved["source"], path)
                self._trace.rng.restore(self.saved_state.states(saved["opened"]))
                self.restorer.pair(index, live := self._trace.iterators.start(source, of_anything=True))
            if live is MISSING:
                self.report.reasons.append(
                    f"the iterator `{path}` could not be made again. Make it in the cell, before the loop"
                )
                continue
            self._advance(self.saved_state.graph.nodes[index], live, saved["count"])
            draws = self._trace.iterators.track(live)
            draws.stop_following()
            if draws.head_start.count > saved["count"]:
                self.report.reasons.append(
                    f"`{path}` has been drawn from since the checkpoint, and those items are skipped. Make it in the "
                    "training cell"
                )
            elif draws.differs:
                self.report.reasons.append(f"`{path}` gives other data than it did. {SAME_DATA}")

    def restore_ahead(self, frames: list[Frame]) -> None:
        resolved = self._resolve_variables(frames)
        self.restorer.commit()
        for frame, values in zip(frames, resolved, strict=True):
            frame.assign(self._with_edits(frame, values))

    def restore_all(self, frames: list[Frame], loops: Mapping[Loop, LoopRecord]) -> None:
        # Before the variables: a generator object may now stand for a later one that the run made.
        states = self.saved_state.states(self.saved_state.record.random)
        self._trace.rng.restore(states)
        self._trace.rng.catching_up.finish()
        self.restorer.has_caught_up = True
        resolved = self._restored = self._resolve_variables(frames)
        for loop, saved in loops.items():
            if loop.draws and saved.iterator:
                self.restorer.resolve(saved.iterator, loop.draws.get(), clip(loop.site.text))
        kept = {
            loop: self.restorer.resolve(saved.kept, MISSING, "results")
            for loop, saved in loops.items()
            if loop.site.comprehension
        }
        self.restorer.commit()
        for loop, items in kept.items():
            loop.restored = items
        for frame, values in zip(frames, resolved, strict=True):
            for name, (before, now) in frame.edits.items():
                if name in values and not same(setting(values[name]), before) and not same(values[name], now):
                    self.report.override_variable(name, now, values[name])
            frame.assign(self._with_edits(frame, values))
            if isinstance(frame, FitFrame):
                self.report.reasons += [
                    f"the {name} are not the ones that the run had" for name in frame.replaced(values)
                ]
        randomness.restore(states, randomness.global_generators())
        self._arrive_on_the_devices(states)

    def _arrive_on_the_devices(self, states: States) -> None:
        moves, record, generators = self.restorer.moves, self.saved_state.record.devices, backends.generators()
        self.report.reasons += [f"tensors were on {name} and are now on {now}" for name, now in moves.moved.items()]
        for name, now in moves.moved.items():
            if name in states and name.startswith(f"{now.type}:"):
                randomness.restore({str(now): states[name]}, generators)
        if record:
            places = {name: moves.place_of(name) for name in record.cards}
            self.report.reasons += device_record.differences(record, places)
            self.report.notes += device_record.notes(places)
            for name in set(record.current) - moves.moved.keys():
                backends.make_current(places[name])

    def note_empty_figures(self, frames: list[Frame]) -> None:
        """Those that the loops draw on, and that the way back has just made anew."""
        for frame in frames:
            drawn = {name for site in frame.scope.sites if site.in_loop for name in site.reads} - frame.scope.loop_binds
            for name, value in frame.lookup(sorted(drawn & frame.binders.keys())).items() if drawn else ():
                if is_a_figure(value):
                    self.report.notes.append(
                        f"`{name}` is a figure, which no checkpoint holds, so what was drawn on it before is gone. "
                        "Plot from a list after the loop."
                    )

    def verify(self, frames: list[Frame]) -> None:
        """Capture the state again, and name whatever is not as the checkpoint has it."""
        if self.report.reasons:
            return  # each of those would show here again
        encoder, pairs = new_encoder(self._registry), []
        encoder.defers = encoder.skips_insides = True
        encoder.own_objects = {id(own["self"]) for frame in frames[1:] if "self" in (own := frame.variables())}
        for frame, record, restored in zip(frames, self.saved_state.record.frames, self._restored, strict=True):
            live = frame.variables()
            for name in [name for name in restored if name in live and name not in frame.edits]:
                pairs.append((record.variables[name], encoder.variable(name, live[name]), name))
        now = encoder.graph()
        comparison = Comparison(self.saved_state.graph, now, self.restorer.kept)
        self.report.reasons += [
            f"`{path}` did not come back as it was saved. Give its owner state_dict() and load_state_dict()"
            for saved, captured, name in pairs
            for path in comparison.differences(saved, captured, name)
        ]
        for tracked in encoder.unproven:
            if tracked in self.restorer.inputs and not tracked.is_unchanged():
                self.report.other_data(self.restorer.inputs[tracked])

    def _resolve_variables(self, frames: list[Frame]) -> list[dict[str, Any]]:
        self.restorer.begin()
        resolved = []
        for frame, record in zip(frames, self.saved_state.record.frames, strict=True):
            live, values = frame.variables(), {}
            for name, saved in record.variables.items():
                if name in self._registry.excluded or (frame.caller and not frame.owns(name)):
                    continue
                is_edited_list = name in frame.edits and same(
                    setting(self._decoder.decode(saved)), frame.edits[name][0]
                )
                if not is_edited_list:
                    values[name] = self.restorer.resolve(saved, live.get(name, MISSING), name)
            resolved.append(values)
        return resolved

    def _with_edits(self, frame: Frame, values: dict[str, Any]) -> dict[str, object]:
        cell, result = frame.stack()[0], {}
        for name, value in values.items():
            edit = (frame if frame.owns(name) else cell).edits.get(name)
            if value is not MISSING:
                result[name] = edit[1] if edit and same(setting(value), edit[0]) else value
        return result

    def _advance(self, node: Node, live: object, count: int) -> None:
        if kinds.kind_of(live) is not Kind.ITERATOR:
            return
        draws = self._trace.iterators.track(live)
        if "draws" in node:
            draws.follow(self.position(node["draws"]))
        draws.catch_up(count)
