"""The notebook's side of a run in other processes: what it hands over, and what it gets back."""

from __future__ import annotations

import dataclasses
import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .. import _text
from .._errors import TrainingError
from .._replay.setup_draws import SetUpDraws
from .._run import loading
from .._run.baseline import Baseline, Leftovers
from .._run.cell import Cell
from .._run.checkpoint import Checkpoint
from .._run.options import Options
from .._run.status import Written
from .._source.sites import Scope
from .._state import kinds, randomness
from .._state.kinds import Kind
from .._state.marks import Marks
from . import contents, luggage
from .luggage import Luggage
from .mirror import CHANGES, TABLE, VALUE, Results, apply_parts, is_missing
from .parcel import Packing, Parcel, unpack

_CANVASES = ("matplotlib.axes", "matplotlib.figure", "matplotlib.lines", "plotly", "bokeh", "queue", "livelossplot")
_NOT_MISSED = ("tqdm", "TextIOWrapper", "Buffered", "writer", "DictWriter")  # bars and the files that were written


class Home:
    def __init__(
        self, cell: Cell, options: Options, namespace: dict[str, Any], history: Sequence[str], earlier: Leftovers | None
    ) -> None:
        self._history = history
        self.leftovers = earlier  # of the last run whose state the notebook's objects hold
        self._cell, self._options, self._namespace = cell, options, namespace
        self._step: int | None = None  # whose state the objects were last given
        self._shared: dict[int, Any] = {}
        self._paths: dict[int, str] = {}
        self._stamps: dict[int, Any] = {}
        self._bound: dict[str, object] = {}
        self._names: frozenset[str] = frozenset()
        self._one_way: list[str] = []
        self._told: set[str] = set()
        self._baseline: Baseline
        self._marks: Marks

    def depart(self, start_method: str, provided: dict[str, Any]) -> Luggage | Parcel:
        """Raises if something that the cell needs cannot cross."""
        scope, options = Scope("<cell>", self._cell.tree.body, self._cell.tree), self._options
        self._marks = Marks(self._namespace, options.exclude, skips_frozen=options.skips_frozen)
        self._baseline = Baseline(scope, self._marks, self.leftovers)
        drawn = SetUpDraws(self._namespace, self._history, options.exclude).names  # a resume may put them back
        wanted = self._baseline.needed | drawn | luggage.named_in_text(self._cell.tree)
        names = {name for name in wanted & self._namespace.keys() if provided.get(name) is not self._namespace[name]}
        found = contents.walk(names, self._namespace)
        self._shared = dict(enumerate(found.values()))
        self._one_way = [
            f"any change to the {type(one).__name__} in `{name}`"
            for path, one in found.items()
            if (name := path.partition("/")[0]) in self._baseline.needed and _goes_one_way(one)
        ]
        earlier = self.leftovers and dataclasses.replace(self.leftovers, replaced={})
        own = Luggage(frozenset(names), self._shared, earlier)
        if start_method == "fork":
            return luggage.checked_for_a_fork(own, self._namespace)
        return luggage.pack(own, self._namespace, self._baseline.needed, provided)

    def welcome(self, results: Results, step: int, checkpoint: Written | None, *, is_pause: bool) -> tuple[object, str]:
        """Return the cell's value, and a note of what has not come back."""
        namespace = self._namespace
        reader: Any = functools.cache(lambda: checkpoint and Checkpoint.read(checkpoint.path))
        parts = dict(unpack(results.parcel, namespace, self._shared.__getitem__, lambda n: reader().sharded(n)))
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
        return None if is_missing(parts[VALUE]) else parts[VALUE], self._note(results.parcel, parts)

    def edits(self) -> tuple[Parcel, frozenset[str]] | None:
        """What other cells have done to the run's variables since it paused."""
        namespace, tokens = self._namespace, {id(self._shared[t]): path for t, path in self._paths.items() if path}
        changes = [(self._shared[t], contents.change(self._shared[t], stamp)) for t, stamp in self._stamps.items()]
        changes = [pair for pair in changes if pair[1] is not None]
        rebound = [
            name for name in sorted(self._names & namespace.keys()) if self._bound.get(name) is not namespace[name]
        ]
        if not changes and not rebound:
            return None
        packing = Packing(namespace, tokens, follows_globals=lambda name: name not in self._names)
        parcel = packing.pack({name: namespace[name] for name in rebound} | {CHANGES: changes})
        self._stamp()
        return parcel, self._names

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

    def _load(self, path: Path) -> str:
        _, reasons = loading.load_into(Checkpoint.read(path), self._namespace, strict=False)
        return f" Not restored:{_text.bullets(reasons)}" if reasons else ""

    def _settle(self, step: int) -> None:
        unmoved = self.leftovers.iterators if self.leftovers else []  # only their copies have been drawn from
        self.leftovers = dataclasses.replace(self._baseline.leftovers(self._marks, ()), iterators=unmoved)
        self._step = step

    def _stamp(self) -> None:
        self._stamps = {token: contents.stamp(self._shared[token]) for token, path in self._paths.items() if path}
        self._bound = {name: self._namespace[name] for name in self._names & self._namespace.keys()}

    def _note(self, parcel: Parcel, parts: dict[str, Any]) -> str:
        notes = list(self._one_way)
        for name, classes in parcel.left.items():
            missed = [cls for cls in classes if not cls.startswith(_NOT_MISSED)]
            if missed and name not in (VALUE, TABLE):
                whose = "an object's" if name == CHANGES else f"`{name}`:" + " its" * (not is_missing(parts[name]))
                notes.append(f"{whose} {', '.join(missed)}")
        notes = [note for note in notes if note not in self._told]
        self._told.update(notes)
        return f"This stays in the training process:{_text.bullets(notes)}" if notes else ""


def _goes_one_way(value: object) -> bool:
    """Made to be changed, and not to be changed from outside."""
    is_drawn_from = kinds.kind_of(value) is Kind.ITERATOR and contents.is_sealed(value)
    is_drawn_on = kinds.kind_of(value) is Kind.IGNORED and type(value).__module__.startswith(_CANVASES)
    return is_drawn_from or is_drawn_on or isinstance(value, io.StringIO | io.BytesIO)
