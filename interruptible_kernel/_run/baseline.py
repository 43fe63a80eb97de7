"""The notebook's variables as the run found them, and as it leaves them for a resume in the same kernel."""

from __future__ import annotations

import ast
import contextlib
import dis
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .._source.sites import Scope, names_read
from .._state import kinds
from .._state.checksum import checksum
from .._state.kinds import Kind
from .._state.marks import Mark, Marks, same, setting, settings_among
from .draws import Draws, Trail


@dataclass
class Leftovers:
    """The objects from the set-up cells now hold the run's state, so what they first held is remembered here."""

    marks: list[Mark]
    initial: dict[str, Any]
    left: dict[str, Any]
    replaced: dict[str, tuple[Any, int]]  # as in `X = X / 255`: the first value, and the id of the one left
    iterators: list[tuple[Any, Trail]] = field(default_factory=list)


class Baseline:
    def __init__(self, cell: Scope, marks: Marks, earlier: Leftovers | None) -> None:
        namespace = marks.namespace
        self.bound = frozenset(name for site in cell.sites for name in site.all_binds if "." not in name)
        self.names = self.bound | names_read([cell.module])
        own = _bound_before_read(cell, marks)
        for name, (first, left) in earlier.replaced.items() if earlier else ():
            if id(namespace.get(name)) == left:
                namespace[name] = first
        marks.inherited = {id(mark.get()): mark for mark in earlier.marks if mark.get() is not None} if earlier else {}
        roots = {name: namespace[name] for name in self.names - own if name in namespace}
        found = marks.survey(roots)
        self.marks = found.marks
        inherited = [mark.get() for mark in found.marks if marks.inherited.get(id(mark.get())) is mark]
        self.survivors = {
            id(value) for value in inherited if kinds.kind_of(value) is Kind.MODULE or kinds.is_tunable(value)
        }
        marks.inherited = {}
        self.initial = settings_among(roots | {name: namespace[name] for name in found.globals - own})
        for name in self.initial.keys() & earlier.left.keys() & earlier.initial.keys() if earlier else ():
            if earlier and same(self.initial[name], earlier.left[name]):
                self.initial[name] = earlier.initial[name]
        self.globals = frozenset(found.globals)
        self.needed = frozenset(roots) | (self.globals - own)
        functions = [f for mark in found.marks if mark.kind is Kind.CODE for f in kinds.functions_of(mark.get())]
        steps = [step for f in functions if f.__globals__ is namespace for step in dis.get_instructions(f)]
        declared = [name for node in ast.walk(cell.module) if isinstance(node, ast.Global) for name in node.names]
        self.assigned_by_functions = frozenset([*declared, *(s.argval for s in steps if s.opname == "STORE_GLOBAL")])
        self._namespace = namespace
        self._first = {name: roots[name] for name in (self.bound - cell.loop_binds) & roots.keys()}
        self._excluded = {name: _digest(namespace[name]) for name in marks.excluded if name in namespace}
        self._stale: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        for name in own & namespace.keys():
            with contextlib.suppress(TypeError):
                if kinds.kind_of(namespace[name]) is not Kind.CODE:
                    self._stale[name] = namespace[name]

    def is_stale(self, name: str, value: object) -> bool:
        """Left by an earlier execution of the cell, and not yet assigned by this one."""
        return value is not None and self._stale.get(name) is value

    def note_restored(self, names: Iterable[str]) -> None:
        for name in names:
            self._stale.pop(name, None)

    def has_changed(self, excluded: str, value: object) -> bool:
        return self._excluded.get(excluded) != _digest(value)

    def leftovers(self, marks: Marks, iterators: Iterable[Draws]) -> Leftovers:
        for mark in self.marks:
            if mark.others is not None and (value := mark.get()) is not None:
                mark.left = settings_among(kinds.parts(value, mark.kind))
        namespace = self._namespace
        left = {name: setting(namespace[name]) for name in self.initial if name in namespace}
        replaced = {name: (first, id(namespace.get(name))) for name, first in self._first.items()}
        own = set(self.marks)
        trails = [(d.get(), d.trail()) for d in iterators if marks.of(d.get()) in own]
        return Leftovers(self.marks, self.initial, left, replaced, trails)


def _bound_before_read(cell: Scope, marks: Marks) -> set[str]:
    own: set[str] = set()
    read: set[str] = set()
    for site in cell.sites:
        # A function of the set-up may read a variable that the cell assigns only further down.
        pending = list(site.reads - read)
        while pending:
            read.add(name := pending.pop())
            value = marks.namespace.get(name) if name not in own else None
            pending += marks.globals_of(value if kinds.kind_of(value) is Kind.CODE else type(value)) - read
        targets = site.binds
        if isinstance(site.node, ast.For):
            targets = frozenset(part.id for part in ast.walk(site.node.target) if isinstance(part, ast.Name))
        if not any(outer.kind in ("If", "ExceptHandler") for outer in site.ancestors()):
            own |= targets - read
    return own


def _digest(value: Any) -> int | None:
    is_stateful = kinds.kind_of(value) in (Kind.MODULE, Kind.WRAPPER, Kind.PROTOCOL) or kinds.is_tunable(value)
    return checksum(value.state_dict() if is_stateful else value)
