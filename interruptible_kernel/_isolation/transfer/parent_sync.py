"""The notebook's side of a run in other processes: what it hands over, and what it gets back."""

from __future__ import annotations

import dataclasses
import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ... import _text
from ..._checkpoint.reading import Checkpoint
from ..._checkpoint.setup_draws import SetUpDraws
from ..._control.cell import Cell
from ..._control.options import Options
from ..._control.status import Written
from ..._errors import TrainingError
from ..._frameworks.adapters import describe_objects
from ..._replay import loading
from ..._source.sites import Scope
from ..._state.object_registry import ObjectRegistry
from ..._state.objects import kinds, members, randomness
from ..._state.objects.kinds import Kind
from ..._state.settings import same, settings_among
from ..._state.walk import variable_of
from ..._tracing.baseline import Baseline, PreviousRun
from . import changes, child_inputs
from .child_inputs import ChildInputs
from .child_sync import CHANGES, TABLE, VALUE, Results, apply_parts, is_missing
from .pickling import Pickled, Pickling, unpack

_CANVASES = ("matplotlib.axes", "matplotlib.figure", "matplotlib.lines", "plotly", "bokeh", "queue", "livelossplot")
_NOT_MISSED = ("tqdm", "TextIOWrapper", "Buffered", "writer", "DictWriter")  # bars and the files that were written


class ParentSync:
    """Results come in while the run is not paused, and edits go out while it is, so one thread uses it at a time."""

    def __init__(
        self,
        cell: Cell,
        options: Options,
        namespace: dict[str, object],
        history: Sequence[str],
        earlier: PreviousRun | None,
    ) -> None:
        self._history = history
        self.previous_run = earlier  # of the last run whose state the notebook's objects hold
        self._cell, self._options, self._namespace = cell, options, namespace
        self._step: int | None = None  # whose state the objects were last given
        self._shared: dict[int, object] = {}
        self._paths: dict[int, str] = {}
        self._stamps: dict[int, object] = {}
        self._bound: dict[str, object] = {}
        self._names: frozenset[str] = frozenset()
        self._one_way: list[str] = []
        self._told: set[str] = set()
        self._baseline: Baseline
        self._registry: ObjectRegistry

    def export_inputs(self, start_method: str, provided: dict[str, object]) -> ChildInputs | Pickled:
        """Raises if something that the cell needs cannot cross."""
        describe_objects()  # as the training process does, or the two would see a trainer's parts differently
        scope, options = Scope("<cell>", self._cell.tree.body, self._cell.tree), self._options
        self._registry = ObjectRegistry(self._namespace, options.exclude, skips_frozen=options.skips_frozen)
        self._baseline = Baseline(scope, self._registry, self.previous_run)
        drawn = SetUpDraws(self._namespace, self._history, options.exclude).drawn.keys()  # a resume may put them back
        wanted = self._baseline.needed | {*drawn} | child_inputs.named_in_text(self._cell.tree)
        names = {name for name in wanted & self._namespace.keys() if provided.get(name) is not self._namespace[name]}
        found = changes.walk(names, self._namespace)
        self._shared = dict(enumerate(found.values()))
        self._one_way = [
            f"any change to the {type(one).__name__} in `{name}`"
            for path, one in found.items()
            if (name := variable_of(path)) in self._baseline.needed and _goes_one_way(one)
        ]
        earlier = self.previous_run and dataclasses.replace(self.previous_run, replaced={})
        own = ChildInputs(frozenset(names), self._shared, earlier)
        if start_method == "fork":
            return child_inputs.checked_for_a_fork(own, self._namespace)
        return child_inputs.pack(own, self._namespace, self._baseline.needed, provided)

    def import_results(
        self, results: Results, step: int, checkpoint: Written | None, *, is_pause: bool
    ) -> tuple[object, str]:
        """Return the cell's value, and a note of what has not come back."""
        namespace = self._namespace
        reader: Any = functools.cache(lambda: checkpoint and Checkpoint.read(checkpoint.path))
        parts = dict(unpack(results.pickled, namespace, self._shared.__getitem__, lambda n: reader().sharded(n)))
        apply_parts(parts, namespace)
        for name in results.deleted:
            namespace.pop(name, None)
        randomness.restore(results.random, randomness.global_generators())
        handles = torch.utils.hooks.RemovableHandle
        handles.next_id = max(handles.next_id, results.hooks_made)
        self._shared = {token: one for token, one in (self._shared | parts[TABLE]).items() if token in results.paths}
        self._paths, self._names = results.paths, results.names
        self._settle(step)
        if is_pause:
            self._stamp()
        return None if is_missing(parts[VALUE]) else parts[VALUE], self._note(results.pickled, parts)

    def edits(self) -> tuple[Pickled, frozenset[str]] | None:
        """What other cells have done to the run's variables since it paused."""
        namespace, tokens = self._namespace, {id(self._shared[t]): path for t, path in self._paths.items() if path}
        updates = [(self._shared[t], changes.change(self._shared[t], stamp)) for t, stamp in self._stamps.items()]
        updates = [pair for pair in updates if pair[1] is not None]
        rebound = [
            name for name in sorted(self._names & namespace.keys()) if self._bound.get(name) is not namespace[name]
        ]
        if not updates and not rebound:
            return None
        self._note_edits(rebound)
        pickling = Pickling(namespace, tokens, follows_globals=lambda name: name not in self._names)
        pickled = pickling.pack({name: namespace[name] for name in rebound} | {CHANGES: updates})
        self._stamp()
        return pickled, self._names

    def fall_back(self, checkpoint: Written | None) -> str:
        """For a run that has left no results. Say which state the notebook's objects hold."""
        problem, self._stamps, self._names = "", {}, frozenset()
        if checkpoint and checkpoint.step != self._step:
            try:
                gaps = self._load(checkpoint.path)
            except TrainingError as error:
                problem = f" The last checkpoint could not be put into them: {error}"
            else:
                self._settle(checkpoint.step)
                return f"The notebook's objects hold the last checkpoint, of step {checkpoint.step:,}.{gaps}"
        if self._step is None:
            return f"The notebook's objects hold their first state, from before this run.{problem}"
        which = "the last checkpoint, of" if checkpoint and not problem else "their state at"
        return f"The notebook's objects hold {which} step {self._step:,}.{problem}"

    def _note_edits(self, rebound: list[str]) -> None:
        """They are the user's, so a resume in this kernel must not take them for the run's doing."""
        self._baseline.note_edits(rebound)
        for tracked in self._baseline.objects:
            if (left := tracked.left) and (value := tracked.get()) is not None:
                now = settings_among(members.parts(value, tracked.kind))
                tracked.settings |= {key: now[key] for key in now.keys() & left.keys() if not same(now[key], left[key])}

    def _load(self, path: Path) -> str:
        _, reasons = loading.load_into(Checkpoint.read(path), self._namespace, strict=False)
        return f" Not restored:{_text.bullets(reasons)}" if reasons else ""

    def _settle(self, step: int) -> None:
        unmoved = self.previous_run.iterators if self.previous_run else []  # only their copies have been drawn from
        self.previous_run = dataclasses.replace(self._baseline.previous_run(self._registry, ()), iterators=unmoved)
        self._step = step

    def _stamp(self) -> None:
        self._stamps = {token: changes.stamp(self._shared[token]) for token, path in self._paths.items() if path}
        self._bound = {name: self._namespace[name] for name in self._names & self._namespace.keys()}

    def _note(self, pickled: Pickled, parts: dict[str, Any]) -> str:
        notes = list(self._one_way)
        for name, classes in pickled.left.items():
            missed = [cls for cls in classes if not cls.startswith(_NOT_MISSED)]
            if missed and name not in (VALUE, TABLE):
                whose = "an object's" if name == CHANGES else f"`{name}`:" + " its" * (not is_missing(parts[name]))
                notes.append(f"{whose} {', '.join(missed)}")
        notes = [note for note in notes if note not in self._told]
        self._told.update(notes)
        return f"This stays in the training process:{_text.bullets(notes)}" if notes else ""


def _goes_one_way(value: object) -> bool:
    """Made to be changed, and not to be changed from outside."""
    is_drawn_from = kinds.kind_of(value) is Kind.ITERATOR and changes.is_sealed(value)
    is_drawn_on = kinds.kind_of(value) is Kind.IGNORED and type(value).__module__.startswith(_CANVASES)
    return is_drawn_from or is_drawn_on or isinstance(value, io.StringIO | io.BytesIO)
