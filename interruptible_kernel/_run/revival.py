"""Brings a checkpoint's values back during a resume: first those that each statement saw, at the end all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._replay import logs
from .._source.settings import is_computed
from .._state import closures, kinds, past, randomness
from .._state.checksum import checksum
from .._state.compare import Comparison
from .._state.encode import Encoder
from .._state.graph import Graph
from .._state.kinds import Kind
from .._state.marks import Mark, Marks, maker, same, setting
from .._state.portable import Decoder
from .._state.report import Report, is_seed, is_typed
from .._state.restore import MISSING, Restorer
from .._text import clip
from .baseline import Baseline
from .checkpoint import Moment
from .draws import Trail
from .fits import FitFrame
from .frames import Frame
from .loaders import Pass
from .snapshot import RANKS, logs_of, machine
from .tracer import Tracer

SAME_DATA = "Seed any split, and keep the files and variables that it reads as they were"


class Revival:
    def __init__(self, moment: Moment, tracer: Tracer, marks: Marks, report: Report, ranks: int) -> None:
        self.moment, self.report = moment, report
        self.restorer = Restorer(moment.graph, marks, report)
        # Then whatever the code works out from its rank has to stay as it is worked out now.
        self.has_other_ranks = self.restorer.keeps_fixtures = moment.ranks != ranks
        self._machine = machine(ranks)
        self.edited: set[int] = set()  # objects from the set-up with a setting that the user has changed
        self._tracer, self._marks = tracer, marks
        self._decoder = Decoder(moment.graph)
        self._restored: list[dict[str, Any]] = []
        self.restorer.is_resuming = True

    def check_set_up(self) -> None:
        """Compare the set-up's objects with the checkpoint's, changing nothing."""
        graph, trial = self.moment.graph, Report(unedited=self.report.unedited)
        for mark in self._marks.inputs():
            if mark.kind is Kind.TENSOR:
                self.restorer.placer.protect(mark.get())
        for _, node, mark in self._from_set_up():
            live = mark.get()
            if node["kind"] == "input":
                self.restorer.keeps_fixtures |= not self.report.check_input(node, mark, live, mark.origin)
            elif node.get("same_shape") and mark.shape not in (None, tuple(graph.tensors[node["tensor"]].shape)):
                self.report.misfit_tensor(mark.origin, graph.tensors[node["tensor"]], live)
            elif mark.settings and ("fields" in node or "pairs" in node):
                saved = node.get("fields") or {key: item for key, item in node.get("pairs", ()) if type(key) is str}
                if trial.merge_settings(graph, node, saved, mark, "", overrides=False):
                    self.edited.add(id(live))
        self.report.refuse_misfits()
        code = [(node["code"], mark.get()) for _, node, mark in self._from_set_up() if "code" in node]
        if code and all(saved == closures.digest(kinds.functions_of(live)) for saved, live in code):
            entries = [entry for frame in self.moment.record["frames"] for entry in frame["entries"]]
            self.restorer.reshaping = {str(entry["serial"]) for entry in entries if not entry["early"]}
        self.report.reasons += self.moment.record["problems"]
        for name, now in self._machine.items():
            if (before := ({RANKS: 1} | self.moment.record["machine"]).get(name, now)) != now:
                self.report.reasons.append(
                    f"the {name} was {before} and is now {now}. For an exact resume, change it back"
                )

    def find_edits(self, cell: Frame, baseline: Baseline, history: Sequence[str], lengths: frozenset[str]) -> None:
        """Sort the set-up's settings that differ into the user's edits, which stay, and the rest."""
        saved = self.moment.record["initial"]
        for name in sorted(saved.keys() & baseline.initial.keys() - self._marks.excluded):
            before, now = saved[name], baseline.initial[name]
            if same(before, now):
                continue
            may_be_drawn = not isinstance(now, str) and name not in lengths and not self.has_other_ranks
            if may_be_drawn and name in self.report.unedited and not is_typed(before, now):
                baseline.initial[name] = before
                self.report.restored.append(name)
            elif (may_be_drawn and is_computed(name, history)) or is_seed(name) or name in cell.scope.loop_binds:
                baseline.initial[name] = before
                if name not in cell.scope.loop_binds or "lr" in name:
                    self.report.override_variable(name, now, before)
            else:
                cell.edits[name] = before, self._marks.namespace[name]
                self.report.edit(name, before, now, is_length=name in lengths)

    def restore_fixtures(self, cell: Frame) -> list[str]:
        """Small data that the set-up made differently, before any statement reads it. Return its origins."""
        edited = {id(self._marks.namespace[name]) for name in cell.edits}
        fixtures = [
            (index, mark)
            for index, node, mark in self._from_set_up()
            if node.get("unchanged")
            and mark.kind in (Kind.TENSOR, Kind.ARRAY, Kind.SEQUENCE)
            and id(mark.get()) not in edited
        ]
        differing = [
            (index, mark)
            for index, mark in fixtures
            if not _is_setting_of_an_object(mark)
            and checksum(self._decoder.decode([index])) != checksum(_plain(mark.get()))
        ]
        names = [mark.origin for _, mark in differing]
        if self.restorer.keeps_fixtures:
            self.report.reasons += [
                f"`{name}` holds other values than it did. Give the set-up a seed" for name in names
            ]
            return []
        self.report.restored += names
        self.restorer.begin(early=True)
        for index, mark in differing:
            self.restorer.resolve([index], mark.get(), mark.origin)
        self.restorer.commit()
        for _, mark in differing:
            mark.stamp(mark.get())
        return names

    def prepare_workers(self) -> None:
        chance = self._tracer.chance
        for origin, saved in self.moment.record["workers"].items():
            passes = [Pass(self.moment.states(states), drawn) for states, drawn in saved["passes"]]
            chance.earlier_passes[origin] = saved["was_running"], passes
            if (mark := self._marks.at(origin)) and getattr(mark.get(), "persistent_workers", False):
                chance.prepare_workers(mark.get(), origin)

    def temporary_folders(self) -> Any:
        return self._decoder.decode(self.moment.record["temporary"])

    def restore_logs(self, frames: list[Frame], baseline: Baseline) -> None:
        if saved := self._decoder.decode(self.moment.record.get("logs")):
            self.report.reasons += logs.restore(saved, logs_of(frames, baseline))

    def show_as_seen(self, frame: Frame, seen: dict[str, Any], read: frozenset[str], *, is_source: bool) -> None:
        """Give a statement's variables the values that it first saw. A loop's source gets all of its data back."""
        visible, values = frame.visible(), {}
        self.restorer.begin(early=True)
        for name, record in seen.items():
            live = visible.get(name, MISSING)
            mark = self._marks.at(record["origin"]) if record["origin"] else None
            if mark and mark.get() is not None and mark.get() is not kinds.unwrapped(live):
                live = mark.get()
            is_gone = bool(record["origin"]) and mark is None  # the name may hold what an earlier pass left
            if "value" in record and (is_source or not record["fresh"] or live is MISSING or is_gone):
                values[name] = self.restorer.resolve(record["value"], live, name)
            elif live is not MISSING or record["past"]:
                values[name] = live
        self.restorer.commit()
        for name, value in values.items():
            earlier = self._decoder.decode(seen[name]["past"])
            if earlier and (earlier[0] == "is" or is_source or not seen[name]["fresh"]):
                values[name] = past.roll_back(earlier, value)
        frame.assign(self._with_edits(frame, values))
        for name, record in seen.items():
            if (
                record["drawn"] is not None
                and ("value" in record or name in read)
                and values.get(name, MISSING) is not MISSING
            ):
                self._advance(record.get("value", [-1])[0], values[name], record["drawn"])

    def value(self, saved: Any, name: str) -> Any:
        self.restorer.begin(early=True)
        value = self.restorer.resolve(saved, MISSING, name)
        self.restorer.commit()
        return None if value is MISSING else value

    def trail(self, saved: dict[str, Any]) -> Trail:
        records = {index: self.moment.states(states) for index, states, _ in saved["records"]}
        strides = {index: tuple(stride) for index, _, stride in saved["records"] if stride}
        return Trail(
            saved["count"], records, strides, saved["first"], saved["last"], is_lossy=saved.get("lossy", False)
        )

    def check_fit(self, frames: list[Frame]) -> None:
        self._resolve_variables(frames)
        self.report.refuse_misfits()

    def catch_up_iterators(self) -> None:
        for index, path in list(self.restorer.iterators.items()):
            saved, live = self.moment.graph.nodes[index]["draws"], self.restorer.partner(index)
            draws, mark = self._tracer.iterators.find(live), self._marks.of(live)
            is_remade = draws and mark and mark.origin == self.moment.graph.nodes[index].get("origin")
            if "source" in saved and not is_remade:
                source = self.value(saved["source"], path)
                self._tracer.chance.restore(self.moment.states(saved["opened"]))
                self.restorer.pair(index, live := self._tracer.iterators.start(source))
            if live is MISSING:
                self.report.reasons.append(
                    f"the iterator `{path}` could not be made again. Make it in the cell, before the loop"
                )
                continue
            self._advance(index, live, saved["count"])
            draws = self._tracer.iterators.track(live)
            draws.stop_following()
            if draws.differs:
                self.report.reasons.append(f"`{path}` gives other data than it did. {SAME_DATA}")

    def restore_all(self, frames: list[Frame]) -> None:
        # Before the variables: a generator object may now stand for a later one that the run made.
        states = self.moment.states(self.moment.record["random"])
        self._tracer.chance.restore(states)
        self.restorer.has_caught_up = True
        resolved = self._restored = self._resolve_variables(frames)
        for frame in frames:
            for loop in frame.loops if frame.script else ():
                if loop.draws and frame.script and (saved := frame.script.open_loops[loop.site].get("iterator")):
                    self.restorer.resolve(saved, loop.draws.get(), clip(loop.site.text))
        loops = [(loop, frame.script) for frame in frames for loop in frame.loops if loop.site.comprehension]
        kept = [self.restorer.resolve(s.open_loops[loop.site]["kept"], MISSING, "results") for loop, s in loops if s]
        self.restorer.commit()
        for (loop, _), items in zip(loops, kept, strict=True):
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
        for before, now in self.restorer.placer.devices.items():
            if torch.device(before) != now:
                self.report.reasons.append(f"tensors were on {before} and are now on {now}")
        randomness.restore(states, randomness.global_generators())

    def verify(self, frames: list[Frame]) -> None:
        """Capture the state again, and name whatever is not as the checkpoint has it."""
        if self.report.reasons:
            return  # each of those would show here again
        encoder, pairs = Encoder(self._marks, lambda encoder, iterator: None), []
        encoder.defers = encoder.skips_insides = True
        encoder.own_objects = {id(own["self"]) for frame in frames[1:] if "self" in (own := frame.variables())}
        for frame, record, restored in zip(frames, self.moment.record["frames"], self._restored, strict=True):
            live = frame.variables()
            for name in [name for name in restored if name in live and name not in frame.edits]:
                pairs.append((record["variables"][name], encoder.variable(name, live[name]), name))
        now = Graph(encoder.nodes, encoder.tensors, bytes(encoder.blob))
        comparison = Comparison(self.moment.graph, now, self.restorer.kept)
        self.report.reasons += [
            f"`{path}` did not come back as it was saved. Give its owner state_dict() and load_state_dict()"
            for saved, captured, name in pairs
            for path in comparison.differences(saved, captured, name)
        ]
        for mark in encoder.unproven:
            if mark in self.restorer.inputs and not mark.is_unchanged():
                self.report.other_data(self.restorer.inputs[mark])

    def _resolve_variables(self, frames: list[Frame]) -> list[dict[str, Any]]:
        self.restorer.begin()
        resolved = []
        for frame, record in zip(frames, self.moment.record["frames"], strict=True):
            live, values = frame.variables(), {}
            for name, saved in record["variables"].items():
                if name in self._marks.excluded or (frame.caller and not frame.owns(name)):
                    continue
                is_edited_list = name in frame.edits and same(
                    setting(self._decoder.decode(saved)), frame.edits[name][0]
                )
                if not is_edited_list:
                    values[name] = self.restorer.resolve(saved, live.get(name, MISSING), name)
            resolved.append(values)
        return resolved

    def _with_edits(self, frame: Frame, values: dict[str, Any]) -> dict[str, Any]:
        cell, result = frame.stack()[0], {}
        for name, value in values.items():
            edit = (frame if frame.owns(name) else cell).edits.get(name)
            if value is not MISSING:
                result[name] = edit[1] if edit and same(setting(value), edit[0]) else value
        return result

    def _advance(self, index: int, live: Any, count: int) -> None:
        if kinds.kind_of(live) is not Kind.ITERATOR:
            return
        draws = self._tracer.iterators.track(live)
        if index >= 0 and "draws" in self.moment.graph.nodes[index]:
            draws.follow(self.trail(self.moment.graph.nodes[index]["draws"]))
        draws.catch_up(count)

    def _from_set_up(self) -> list[tuple[int, dict[str, Any], Mark]]:
        nodes = ((i, node) for i, node in enumerate(self.moment.graph.nodes) if not maker(node.get("origin", "1#")))
        return [
            (i, node, mark) for i, node in nodes if (mark := self._marks.at(node["origin"])) and mark.get() is not None
        ]


def _is_setting_of_an_object(mark: Mark) -> bool:
    """A short list inside a config is merged with the config's other settings; a tuple cannot change in place."""
    value = mark.get()
    is_short = isinstance(value, list) and isinstance(setting(value), list) and not mark.origin.isidentifier()
    return isinstance(value, tuple | frozenset) or (is_short and not mark.origin.endswith(".indices"))


def _plain(value: Any) -> Any:
    """As the decoder would give it."""
    return list(value) if isinstance(value, list) else value
