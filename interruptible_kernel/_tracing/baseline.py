"""The notebook's variables as the run found them, and as it leaves them for a resume in the same kernel."""

from __future__ import annotations

import ast
import contextlib
import dis
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .._data.iterator_tracking import IteratorPosition, TrackedIterator
from .._source.sites import Scope, names_read
from .._state.checksum import checksum
from .._state.object_registry import ObjectRegistry, TrackedObject
from .._state.objects import kinds, members, user_code
from .._state.objects.kinds import Kind
from .._state.settings import Setting, same, setting, settings_among
from .._threading.run_settings import RunSettings
from .frames import Frame


@dataclass
class PreviousRun:
    """The objects from the set-up cells now hold the run's state, so what they first held is remembered here."""

    objects: list[TrackedObject]
    initial: dict[str, Setting]
    left: dict[str, Any]
    replaced: dict[str, tuple[Any, int]]  # as in `X = X / 255`: the first value, and the id of the one left
    iterators: list[tuple[Any, IteratorPosition]] = field(default_factory=list)


class Baseline:
    """The names that the run uses, and the tracked objects that the set-up left under them."""

    def __init__(self, cell: Scope, registry: ObjectRegistry, earlier: PreviousRun | None) -> None:
        namespace, self.process = registry.namespace, RunSettings(cell.module)
        self.bound = frozenset(name for site in cell.sites for name in site.all_binds if "." not in name)
        self.names = self.bound | names_read([cell.module])
        own = _bound_before_read(cell, registry)
        for name, (first, left) in earlier.replaced.items() if earlier else ():
            if id(namespace.get(name)) == left:
                namespace[name] = first
        registry.inherited = (
            {id(tracked.get()): tracked for tracked in earlier.objects if tracked.get() is not None} if earlier else {}
        )
        roots = {name: namespace[name] for name in self.names - own if name in namespace}
        found = registry.track(roots)
        self.objects = found.objects
        self.drawn_earlier = earlier.iterators if earlier else []
        inherited = [tracked.get() for tracked in found.objects if registry.inherited.get(id(tracked.get())) is tracked]
        self.inherited = set(map(id, inherited))
        self.survivors = {
            id(value)
            for value in inherited
            if kinds.kind_of(value) is Kind.MODULE or kinds.is_optimizer_or_scheduler(value)
        }
        registry.inherited = {}
        self.initial = settings_among(roots | {name: namespace[name] for name in found.globals - own})
        for name in self.initial.keys() & earlier.left.keys() & earlier.initial.keys() if earlier else ():
            if earlier and same(self.initial[name], earlier.left[name]):
                self.initial[name] = earlier.initial[name]
        self.globals = frozenset(found.globals)
        self.needed = frozenset(roots) | (self.globals - own)
        functions = [
            f for tracked in found.objects if tracked.kind is Kind.CODE for f in user_code.functions_of(tracked.get())
        ]
        steps = [step for f in functions if f.__globals__ is namespace for step in dis.get_instructions(f)]
        declared = [name for node in ast.walk(cell.module) if isinstance(node, ast.Global) for name in node.names]
        self.assigned_by_functions = frozenset([*declared, *(s.argval for s in steps if s.opname == "STORE_GLOBAL")])
        self._namespace, self._loop_binds = namespace, cell.loop_binds
        self._edited: set[str] = set()
        self._first = {name: roots[name] for name in (self.bound - cell.loop_binds) & roots.keys()}
        self._excluded = {name: _digest(namespace[name]) for name in registry.excluded if name in namespace}
        self._stale: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
        for name in own & namespace.keys():
            with contextlib.suppress(TypeError):
                if kinds.kind_of(namespace[name]) is not Kind.CODE:
                    self._stale[name] = namespace[name]

    @property
    def own_names(self) -> frozenset[str]:
        """The variables that the run's loops and functions assign."""
        return self._loop_binds | self.assigned_by_functions

    def roots(self, frame: Frame) -> dict[str, object]:
        """The variables of the notebook that the run uses, and those of its open functions."""
        roots = {name: self._namespace[name] for name in self.names | self.globals if name in self._namespace}
        for depth, open_frame in enumerate(frame.stack()[1:]):
            roots |= {f"{depth} {name}": value for name, value in open_frame.variables().items()}
        return roots

    def is_stale(self, name: str, value: object) -> bool:
        """Left by an earlier execution of the cell, and not yet assigned by this one."""
        return value is not None and self._stale.get(name) is value

    def forget(self, names: Iterable[str]) -> None:
        """The user is freeing these, so a resume in this kernel will not have their first values."""
        for name in names:
            self._first.pop(name, None)

    def note_restored(self, names: Iterable[str]) -> None:
        for name in names:
            self._stale.pop(name, None)

    def note_edits(self, names: Iterable[str]) -> None:
        """The user has assigned these during a pause, so a resume must not take their values for the run's doing."""
        self._edited |= set(names) - self.bound - self.assigned_by_functions

    def has_changed(self, excluded: str, value: object) -> bool:
        return self._excluded.get(excluded) != _digest(value)

    def previous_run(self, registry: ObjectRegistry, iterators: Iterable[TrackedIterator]) -> PreviousRun:
        for tracked in self.objects:
            if tracked.others is not None and (value := tracked.get()) is not None:
                parts = members.parts(value, tracked.kind)
                tracked.left, tracked.left_names = settings_among(parts), frozenset(n for n in parts if type(n) is str)
        namespace = self._namespace
        left = {name: setting(namespace[name]) for name in self.initial.keys() - self._edited if name in namespace}
        replaced = {name: (first, id(namespace.get(name))) for name, first in self._first.items()}
        own = set(self.objects)
        positions = [(d.get(), d.position()) for d in iterators if registry.of(d.get()) in own]
        return PreviousRun(self.objects, self.initial, left, replaced, positions)


def _bound_before_read(cell: Scope, registry: ObjectRegistry) -> set[str]:
    own: set[str] = set()
    read: set[str] = set()
    for site in cell.sites:
        # A function of the set-up may read a variable that the cell assigns only further down.
        pending = list(site.reads - read)
        while pending:
            read.add(name := pending.pop())
            value = registry.namespace.get(name) if name not in own else None
            pending += registry.globals_of(value if kinds.kind_of(value) is Kind.CODE else type(value)) - read
        targets = site.binds
        if isinstance(site.node, ast.For):
            targets = frozenset(part.id for part in ast.walk(site.node.target) if isinstance(part, ast.Name))
        if not any(outer.kind in ("If", "ExceptHandler") for outer in site.ancestors()):
            own |= targets - read
    return own


def _digest(value: Any) -> int | None:
    is_stateful = kinds.kind_of(value) in (Kind.MODULE, Kind.WRAPPER, Kind.PROTOCOL) or kinds.is_optimizer_or_scheduler(
        value
    )
    return checksum(value.state_dict() if is_stateful else value)
