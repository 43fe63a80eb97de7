"""Compares the set-up's objects with a checkpoint's before any of the cell runs, and sorts out the user's edits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from .._checkpoint.reading import SavedState
from .._checkpoint.schema import RANKS, FrameRecord, machine
from .._devices import backends
from .._source.assignments import is_computed
from .._state.checksum import checksum
from .._state.graph.decoder import Decoder
from .._state.graph.nodes import Node
from .._state.graph.report import ResumeReport
from .._state.graph.restorer import Restorer
from .._state.object_registry import TrackedObject, maker
from .._state.objects import closures, user_code
from .._state.objects.kinds import Kind
from .._state.objects.looking import is_a
from .._state.settings import is_seed, is_typed, same, setting
from .._tracing.baseline import Baseline
from .._tracing.frames import Frame


class SetUpCheck:
    """For one resume."""

    def __init__(self, saved_state: SavedState, restorer: Restorer, world_size: int) -> None:
        self.saved_state, self.restorer, self.report = saved_state, restorer, restorer.report
        # With another number of ranks, whatever the code works out from its rank has to stay as it is now.
        self.has_other_ranks = restorer.keeps_fixtures = saved_state.ranks != world_size
        self.edited: set[int] = set()  # objects from the set-up with a setting that the user has changed
        self._registry, self._decoder, self._world_size = restorer.registry, Decoder(saved_state.graph), world_size

    def check_set_up(self) -> None:
        """Compare the set-up's objects with the checkpoint's, changing nothing."""
        graph, trial = self.saved_state.graph, ResumeReport(unedited=self.report.unedited)
        for tracked in self._registry.inputs():
            if tracked.kind is Kind.TENSOR:
                self.restorer.placer.protect(tracked.get())
        for _, node, tracked in self._from_set_up():
            live = tracked.get()
            if node["kind"] == "input":
                self.restorer.keeps_fixtures |= not self.report.check_input(node, tracked, live, tracked.origin)
            elif node.get("same_shape") and tracked.shape not in (None, tuple(graph.tensors[node["tensor"]].shape)):
                self.report.misfit_tensor(tracked.origin, graph.tensors[node["tensor"]], live)
            elif tracked.settings and ("fields" in node or "pairs" in node):
                saved = node.get("fields") or {key: item for key, item in node.get("pairs", ()) if type(key) is str}
                if trial.merge_settings(graph, node, saved, tracked, "", overrides=False):
                    self.edited.add(id(live))
        self.report.refuse_misfits()
        code = [(node["code"], tracked.get()) for _, node, tracked in self._from_set_up() if "code" in node]
        if code and all(saved == closures.digest(user_code.functions_of(live)) for saved, live in code):
            entries = [entry for frame in self.saved_state.record.frames for entry in frame.entries]
            self.restorer.reshaping = {str(entry.serial) for entry in entries if not entry.early}
        self.report.reasons += self.saved_state.record.problems
        for name, now in machine(self._world_size).items():
            if (before := ({RANKS: 1} | self.saved_state.record.machine).get(name, now)) != now:
                self.report.reasons.append(
                    f"the {name} was {before} and is now {now}. For an exact resume, change it back"
                )

    def find_edits(self, cell: Frame, baseline: Baseline, history: Sequence[str]) -> None:
        """Sort the set-up's settings that differ into the user's edits, which stay, and the rest."""
        saved, lengths = self.saved_state.record.initial, _lengths(self.saved_state.record.frames)
        for name in sorted(saved.keys() & baseline.initial.keys() - self._registry.excluded):
            before, now = saved[name], baseline.initial[name]
            if same(before, now):
                continue
            may_be_drawn = not isinstance(now, str) and name not in lengths and not self.has_other_ranks
            if backends.parse(before) and backends.parse(now):
                cell.edits[name] = before, now  # the move of the tensors is reported
            elif before is None and self._was_never_set(name):
                cell.edits[name] = before, self._registry.namespace[name]
                self.report.edit(name, before, now, is_length=True)
            elif may_be_drawn and name in self.report.unedited and not is_typed(before, now):
                baseline.initial[name] = before
                self.report.restored.append(name)
            elif (may_be_drawn and is_computed(name, history)) or is_seed(name) or name in cell.scope.loop_binds:
                baseline.initial[name] = before
                if name not in cell.scope.loop_binds or "lr" in name:
                    self.report.override_variable(name, now, before)
            else:
                cell.edits[name] = before, self._registry.namespace[name]
                self.report.edit(name, before, now, is_length=name in lengths)

    def _was_never_set(self, name: str) -> bool:
        """As in `best = None`, in a run that an error has ended. Giving it a value is the fix."""
        record = self.saved_state.record
        is_the_loops = any(row[1].startswith(f"{name} = ") for row in record.frames[0].outline)
        return record.statement is not None and is_the_loops and record.frames[0].variables.get(name, "") is None

    def restore_fixtures(self, cell: Frame, baseline: Baseline) -> list[str]:
        """Small data that the set-up made differently, before any statement reads it. Return its origins."""
        edited = {id(self._registry.namespace[name]) for name in cell.edits}
        fixtures = [
            (index, tracked)
            for index, node, tracked in self._from_set_up()
            if node.get("unchanged")
            and tracked.kind in (Kind.TENSOR, Kind.ARRAY, Kind.SEQUENCE)
            and id(tracked.get()) not in edited
        ]
        differing = [
            (index, tracked)
            for index, tracked in fixtures
            if not _is_setting_of_an_object(tracked)
            and checksum(self._decoder.decode([index])) != checksum(_plain(tracked.get()))
        ]
        names = [tracked.origin for _, tracked in differing]
        if self.restorer.keeps_fixtures:
            self.report.reasons += [
                f"`{name}` holds other values than it did. Give the set-up a seed" for name in names
            ]
            return []
        # One that has outlived the run differs by what that did after the checkpoint.
        names = [tracked.origin for _, tracked in differing if id(tracked.get()) not in baseline.inherited]
        self.report.restored += names
        self.restorer.begin(early=True)
        for index, tracked in differing:
            self.restorer.resolve([index], tracked.get(), tracked.origin)
        self.restorer.commit()
        for _, tracked in differing:
            tracked.stamp(tracked.get())
        return names

    def _from_set_up(self) -> list[tuple[int, Node, TrackedObject]]:
        nodes = (
            (i, node) for i, node in enumerate(self.saved_state.graph.nodes) if not maker(node.get("origin", "1#"))
        )
        return [
            (i, node, tracked)
            for i, node in nodes
            if (tracked := self._registry.at(node["origin"])) and tracked.get() is not None
        ]


def _is_setting_of_an_object(tracked: TrackedObject) -> bool:
    """A short list inside a config is merged with the config's other settings; a tuple cannot change in place."""
    value = tracked.get()
    is_short = isinstance(value, list) and isinstance(setting(value), list) and not tracked.origin.isidentifier()
    return is_a(value, tuple | frozenset) or (is_short and not tracked.origin.endswith(".indices"))


def _plain(value: object) -> object:
    """As the decoder would give it."""
    return list(value) if isinstance(value, list) else value


def _lengths(frames: list[FrameRecord]) -> frozenset[str]:
    """The names that may decide how long the loops go on: those in their headers, and in the calls that lead there."""
    texts = []
    for frame in frames:
        outline = frame.outline
        texts += [outline[loop.site][1] for loop in frame.loops]
        texts += [row[1] for row, after in itertools.pairwise(outline) if after[0] == "Break"]
        texts += [outline[frame.entries[-1].site][1]] if frame is not frames[-1] else []
    return frozenset(
        word for text in texts for word in "".join(c if c.isalnum() or c == "_" else " " for c in text).split()
    )
