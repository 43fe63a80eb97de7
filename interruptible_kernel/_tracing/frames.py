"""Where a run is: the user's open functions, and the open loops in each."""

from __future__ import annotations

import ctypes
import enum
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from .._data.iterator_tracking import TrackedIterator
from .._data.untracked_draws import UntrackedDraws
from .._source.effects import Effects
from .._source.sites import Scope, Site
from .._state.object_registry import TrackedObject
from .._state.objects.looking import own_attributes
from .._state.objects.randomness import States
from .._state.settings import Setting
from .._state.value_snapshot import ValueSnapshot

UNBOUND: object = object()
_LOCALS_ARE_A_COPY = sys.version_info < (3, 13)
# A comprehension then runs in the frame round it, where its variables hide those of the same names while it lasts.
COMPREHENSIONS_ARE_INLINED = sys.version_info >= (3, 12)


class Role(enum.StrEnum):
    """What a loop is for."""

    OUTER = enum.auto()  # holds the training loop: epochs, folds, trials
    STEP = enum.auto()  # the training loop
    SIDE = enum.auto()  # between steps, and does not train: preparing data, evaluating
    INNER = enum.auto()  # part of a step, so never a safe point


@dataclass(eq=False, slots=True)
class Seen:
    """A variable as a statement read it."""

    identity: int
    snapshot: ValueSnapshot
    origin: str | None = None
    held: Any = UNBOUND  # the object itself, if running statements again would not bring it back
    is_fresh: bool = False  # nothing has trained since it was made
    drawn: int | None = None  # an iterator's position


@dataclass(eq=False, slots=True)
class Call:
    """A finished call of a user's function, within the open statement."""

    name: str
    worked: bool
    value: Any = None


@dataclass(eq=False, slots=True)
class KeptResult:
    """What a call gave that would give something else if it were made again, as `study.ask()` would."""

    name: str
    serial: int  # later than that of the statement that made the call
    work: int
    value: object


@dataclass(eq=False, slots=True)
class Entry:
    """One execution of a statement, with what running it again would need."""

    serial: int
    site: Site
    passes: tuple[int, ...]  # which pass of each loop round it
    work: int  # the tracer's count of work when it began
    steps: int
    is_early: bool  # before anything had trained
    seen: dict[str, Seen] = field(default_factory=dict)
    random: States | None = None
    rerun: bool = True
    whole: bool = False  # a loop that did no work, and is run again as one statement
    built: bool = False
    rebuilds: bool = False  # a library's method changed what a module is made of
    writes: list[str] = field(default_factory=list)  # files that a library's own code has opened afresh
    editable: bool = False
    results: dict[str, Setting] = field(default_factory=dict)
    bound: dict[str, int] = field(default_factory=dict)
    objects: list[TrackedObject] = field(default_factory=list)
    older: set[int] = field(default_factory=set)  # unmarked objects that it could reach, which it did not make
    asked: list[tuple[object, object]] = field(default_factory=list)  # see `Journal._objects_asked`
    exposed: dict[str, object] = field(default_factory=dict)  # in a library: what to look for those under, if needed
    needs: list[Entry] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Loop:
    """An open loop."""

    site: Site
    role: Role
    iterator: Iterator[Any] | None = None
    draws: TrackedIterator | None = None
    untracked: UntrackedDraws | None = None  # while a plain loop's items come in chunks
    effects: Effects | None = None
    header: Entry | None = None
    total: int | None = None
    expected: int | None = None  # in place of a total, for a library's `while` loop; and its counter's latest value
    reading: int | None = None
    is_estimated: bool = False
    ordinal: int = 0  # among the training loops that this process has opened
    training_loops_before: int = 0
    passes: int = 0  # begun
    pass_id: int = 0
    is_inside: bool = False  # in a pass, as opposed to between two
    has_ended: bool = False
    is_guess: bool = False  # taken for the training loop only because nothing seems to train
    role_unless_it_trains: Role | None = None  # for an outer loop whose first pass has to show that it is one
    may_evaluate: bool = False  # some passes may skip the backward call
    over_loader: bool = False
    work: int = 0  # the tracer's counts when the loop, and the current pass, began
    pass_work: int = 0
    pass_backwards: int = 0
    first_entry: int = 0
    kept_entries: int = 0
    first_call: int = 0
    handled: BaseException | None = None
    restored: list[Any] = field(default_factory=list)  # a comprehension's items from before a resume
    kept: list[Any] = field(default_factory=list)
    has_lost_items: bool = False  # made before any model ran, when it still looked like preparing data
    hidden: dict[str, object] = field(default_factory=dict)  # the function's variables that this comprehension hides
    assigned: dict[str, object] = field(default_factory=dict)  # new values for those, to be set when it has ended
    is_cut: bool = False  # by Finish: it ends at its next boundary
    is_over_phases: bool = False  # such as "train" and "val"
    span: range | None = None  # what it goes over, if that is a range; and the tqdm bar round that
    bar: object = None
    name: str = ""  # for messages, if it has no line of source


@dataclass(slots=True)
class Finish:
    """How far a request to finish has got."""

    is_waiting: bool = False  # for a boundary at which the loops can be cut
    step: int | None = None  # at which they were, if that left anything out
    statement: int = 0  # the serial of the one whose `fit` was cut
    has_left_out_a_fit: bool = False  # a later one of that statement
    has_told: bool = False  # of a loop that trains after that


class Frame:
    """The cell, or an open call of one of the user's functions."""

    __slots__ = (
        *("arguments", "binders", "caller", "edits", "entries", "entry", "rerun_whole", "loops", "objects", "python"),
        *("quick", "scope", "is_replayed", "serial", "site", "value", "work", "handled", "_locals"),
    )

    def __init__(self, scope: Scope, python: FrameType | None, caller: Frame | None) -> None:
        self.scope, self.python, self.caller = scope, python, caller
        self.loops: list[Loop] = []
        self.site: Site | None = None
        self.entry: Entry | None = None
        self.entries: list[Entry] = []
        self.binders: dict[str, Entry] = {}
        self.quick = False  # in a loop whose statements are not recorded
        self.rerun_whole: Site | Scope | None = None  # a block that the way back runs in full, but for its output
        self.is_replayed = False  # a resume is leading it back to where it stopped
        self.arguments: dict[str, Setting] = {}
        self.edits: dict[str, tuple[Any, object]] = {}  # old and new value of each setting that the user changed
        self.objects: list[TrackedObject] = []
        self.value: Any = None
        self.serial = self.work = 0
        self.handled: BaseException | None = None  # the exception that was being handled when it was called
        self._locals: dict[str, Any] = {}

    def variables(self) -> dict[str, Any]:
        assert self.python is not None
        if self.caller is None:
            return self.python.f_globals
        users = self._locals.copy()
        variables = dict(live := self.python.f_locals)
        self._give_back(live, users)
        for loop in reversed(self.loops):
            if loop.hidden:
                merged = variables | loop.hidden | loop.assigned
                variables = {name: value for name, value in merged.items() if value is not UNBOUND}
        return variables

    def lookup(self, names: Iterable[str]) -> dict[str, object]:
        """The value that each name has here, or UNBOUND."""
        assert self.python is not None
        shared = self.python.f_globals
        if self.caller is None:
            return {name: shared.get(name, UNBOUND) for name in names}
        own = self.variables()
        return {name: (own if name in own or self.owns(name) else shared).get(name, UNBOUND) for name in names}

    def assign(self, values: Mapping[str, Any]) -> None:
        assert self.python is not None
        if self.caller is None:
            self.python.f_globals.update(values)
            return
        users = self._locals.copy()
        live = self.python.f_locals
        for name, value in values.items():
            own = next((loop.assigned for loop in self.loops if name in loop.hidden), live)
            (own if self.owns(name) else self.python.f_globals)[name] = value
        if _LOCALS_ARE_A_COPY:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.python), ctypes.c_int(0))
            self._give_back(live, users)

    def rebind(self, name: str, value: object) -> None:
        """A function's variable cannot be unbound from outside, and gets None instead."""
        assert self.python is not None
        if value is UNBOUND and not self.owns(name):
            del self.python.f_globals[name]
        else:
            self.assign({name: None if value is UNBOUND else value})

    def _give_back(self, live: dict[str, Any], users: dict[str, Any]) -> None:
        """Before 3.13, reading the variables refills the very dict that `locals()` returns.

        It gets back what it had. Usually that is nothing, so the frame does not keep one step's tensors for the next.
        """
        if _LOCALS_ARE_A_COPY and self.python and self.python.f_trace is None:
            self._locals = live
            live.clear()
            live.update(users)

    def owns(self, name: str) -> bool:
        assert self.python is not None
        if self.caller is None:
            return False
        code = self.python.f_code
        if COMPREHENSIONS_ARE_INLINED and name in self.scope.comprehension_variables:
            arguments = inspect.getargs(code)
            return name in (*arguments.args, arguments.varargs, arguments.varkw, *code.co_freevars)
        return name in code.co_varnames or name in code.co_cellvars or name in code.co_freevars

    def visible(self) -> Mapping[str, object]:
        """Its variables over its module's."""
        assert self.python is not None
        return self.python.f_globals if self.caller is None else _Visible(self.variables(), self.python.f_globals)

    def stack(self) -> list[Frame]:
        """The open frames from the cell down to this one."""
        frames = [self]
        while caller := frames[-1].caller:
            frames.append(caller)
        return frames[::-1]


class _Visible(Mapping[str, object]):
    """A notebook gains variables with each cell that it runs, so they are not copied. `ChainMap` is slower."""

    __slots__ = ("_own", "_shared")

    def __init__(self, own: dict[str, object], shared: dict[str, object]) -> None:
        self._own, self._shared = own, shared

    def __getitem__(self, name: str) -> object:
        return self._own[name] if name in self._own else self._shared[name]

    def __contains__(self, name: object) -> bool:
        return name in self._own or name in self._shared

    def get(self, name: str, default: Any = None) -> Any:
        return self._own[name] if name in self._own else self._shared.get(name, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shared | self._own)

    def __len__(self) -> int:
        return len(self._shared | self._own)


def value_at(name: str, variables: Mapping[str, object]) -> object:
    """The value of a dotted name, or UNBOUND."""
    if "." not in name:
        return variables.get(name, UNBOUND)
    root, *attributes = name.split(".")
    value = variables.get(root, UNBOUND)
    for attribute in attributes:
        own = own_attributes(value)
        holders = [own, *(own.get(group, {}) for group in ("_modules", "_parameters", "_buffers"))]
        value = next((holder[attribute] for holder in holders if attribute in holder), UNBOUND)
    return value
