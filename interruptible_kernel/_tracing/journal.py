"""Records the statements that a resume would have to run again, and what each of them saw.

A model, a loader or a lambda cannot come out of a file, so the statement that made it runs again. One that
trained, ran a model or only reported does not: its results are in the checkpoint. Of a finished pass or loop,
only the statements whose objects are still in use are kept, so the journal does not grow with the run.

Nor does one that draws from a library's object, such as a search's next candidate, since it would get another.

A statement that only reports is known by the name that it calls. One with an unusual name runs again.
"""

from __future__ import annotations

import collections
import itertools
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from .._data.named_iterators import NamedIterators, can_count
from .._data.rng import RandomState
from .._owner import is_user_class
from .._source.sites import Site
from .._state import value_snapshot
from .._state.object_registry import Findings, ObjectRegistry, TrackedObject
from .._state.objects import kinds
from .._state.objects.kinds import Kind
from .._state.settings import settings_among
from . import written_files
from .frames import UNBOUND, Entry, Frame, KeptResult, Loop, Seen, value_at
from .module_methods import ModuleMethods

_DATA = (Kind.TENSOR, Kind.ARRAY, Kind.TABLE, Kind.SEQUENCE, Kind.MAPPING)
_PLAIN_CONTAINERS = (list, dict, collections.defaultdict)
_NUMBERS = {int, float, bool}
_HAS_NO_CODE = {*kinds.SCALARS, *_PLAIN_CONTAINERS, torch.Tensor, types.ModuleType}
_ALWAYS_WALKED = 3  # times that a statement is run


class Journal:
    """Counts work and steps, and keeps each frame's entries."""

    def __init__(self, registry: ObjectRegistry, rng: RandomState, iterators: NamedIterators) -> None:
        self.serials = itertools.count(1)
        self.work = 0  # calls of a model, backward passes and steps
        self.steps = 0
        self.kept_results: list[KeptResult] = []
        self._runs: collections.Counter[Site] = collections.Counter()  # since each last built something
        self.methods = ModuleMethods(self._count_work)
        self._registry, self._rng, self.iterators = registry, rng, iterators

    def begin(self, frame: Frame, site: Site, serial: int | None = None) -> Entry:
        passes = tuple(loop.pass_id for loop in frame.loops if not loop.site.comprehension)
        entry = Entry(serial or next(self.serials), site, passes, self.work, self.steps, is_early=self.work == 0)
        frame.entry = entry
        frame.entries.append(entry)
        self._runs[site] += 1
        if (site.has_call or site.is_loop) and not (site.needs_no_random_state and self._runs[site] > _ALWAYS_WALKED):
            entry.random = self._rng.capture()
        if site.kind != "Delete":
            self.look(frame, entry, site.reads)
        if site.kind in ("Assign", "AnnAssign") and site.has_call and not frame.is_replayed:
            entry.asked = [(one, value_snapshot.top_of(one)) for one in self._objects_asked(frame, entry)]
        return entry

    def look(self, frame: Frame, entry: Entry, names: Iterable[str]) -> None:
        variables, cell, exposed = frame.visible(), frame.stack()[0], {}
        for name in self._names_behind(frame, names, variables) - entry.seen.keys() - self._registry.excluded:
            value = variables[name]
            binder = (frame if frame is cell or frame.owns(name) else cell).binders.get(name)
            binder = binder if binder and binder.bound.get(name) == id(value) else None
            if binder and binder.built:
                entry.needs.append(binder)
            # What a library's function is given has been put back by its caller.
            is_fresh = self.work == (binder.work if binder else frame.work * frame.scope.is_library)
            if type(value) in _NUMBERS:
                entry.seen[name] = Seen(id(value), ("is", value), is_fresh=is_fresh)
                continue
            kind, tracked = kinds.kind_of(value), self._registry.of(value)
            if kind in (Kind.CODE, Kind.IGNORED, Kind.FILE) and tracked:
                continue
            is_unread = name == entry.site.only_appends_to and not entry.is_early and type(value) in _PLAIN_CONTAINERS
            seen = entry.seen[name] = Seen(id(value), None if is_unread else value_snapshot.remember(value))
            seen.is_fresh = is_fresh
            if seen.snapshot is None and entry.site.is_library and entry.site.is_loop:
                seen.snapshot = value_snapshot.of_attributes(value, entry.site.attributes_read(name))
            if tracked:
                seen.origin = tracked.origin
                if binder and not binder.built and kind in _DATA:
                    seen.held = value  # the statement that made it will not be kept
            elif kind not in (Kind.SCALAR, Kind.VALUE):
                seen.held = value
            if kind is Kind.ITERATOR and can_count(value):
                seen.drawn = draws.count if (draws := self.iterators.find(value)) else 0
            if kind not in (Kind.SCALAR, Kind.VALUE) and (seen.held is not UNBOUND or not seen.is_fresh):
                exposed[name] = value
        if entry.site.is_library or self._runs[entry.site] > _ALWAYS_WALKED:
            entry.exposed |= exposed  # a walk would take as long as a short epoch, and longer as its history grows
        elif exposed and not entry.site.only_collects:
            entry.older |= self._registry.untracked(exposed)

    def end(self, frame: Frame) -> None:
        entry, frame.entry, rebuilds = frame.entry, None, self.methods.stop()
        if entry is None:
            return
        entry.calls = []
        entry.rebuilds |= rebuilds
        site = entry.site
        is_output = not site.is_compound and (site.is_output or (not site.binds and _writes_to_a_store(site, frame)))
        if self.steps != entry.steps or site.is_jump or is_output:
            entry.rerun = False
        if entry.rerun:
            self._note_results(frame, entry, site.all_binds if entry.whole else site.binds)
        entry.asked = []
        entry.exposed = {}
        if not entry.rerun:
            entry.seen, entry.random, entry.needs = {}, None, []
        elif not (entry.built or entry.is_early or site.is_structural or entry.rebuilds):
            entry.random = None
            for seen in entry.seen.values():
                seen.held = UNBOUND  # it only counts or reports, and is forgiven if it fails
        elif entry.random and not site.is_loop and entry.random == self._rng.capture():
            entry.random = None
        if frame.quick and not entry.whole and not (entry.rerun and (entry.built or site.is_structural)):
            site.notable = site.is_jump
            frame.entries.remove(entry)

    def end_pass(self, frame: Frame, loop: Loop) -> None:
        self.end(frame)
        if len(frame.entries) > loop.first_entry:
            self._prune(frame, loop.first_entry)

    def end_loop(self, frame: Frame, loop: Loop) -> None:
        self.end_pass(frame, loop)
        header = loop.header
        if header is None:
            return
        if self.work == loop.work and not frame.is_replayed:
            self.drop(frame, frame.entries[loop.first_entry :])
            header.whole, frame.entry = True, header
        else:
            self.drop(frame, [header])

    def drop(self, frame: Frame, entries: list[Entry]) -> None:
        if not entries:
            return
        gone = set(entries)
        frame.entries = [entry for entry in frame.entries if entry not in gone]
        frame.binders = {name: entry for name, entry in frame.binders.items() if entry not in gone}
        for entry in gone:
            self._registry.forget(entry.objects)

    def enter(self, frame: Frame, serial: int) -> None:
        variables = frame.variables()
        frame.serial, frame.arguments = serial, settings_among(variables)
        editable = bool(frame.caller and frame.caller.entry and frame.caller.entry.editable)
        older = self._older(frame.caller.entry, variables) if frame.caller and frame.caller.entry else set()
        found = self._registry.track(variables, f"{serial}#", editable=editable, older=older)
        frame.objects = found.objects
        if frame.caller and frame.caller.entry:
            self._confirm_inputs(found.objects, frame.caller, frame.caller.entry)

    def leave(self, frame: Frame) -> None:
        self._registry.forget(objects_of(frame))

    def keep_result(self, frame: Frame, name: str, value: object) -> None:
        """The way back gets this value from `ReplayHooks.kept_result`, and does not make the call."""
        if self.kept_results and self.kept_results[-1].work != self.work:
            self.kept_results = self.results_in_use(frame)
        self.kept_results.append(KeptResult(name, next(self.serials), self.work, value))

    def results_in_use(self, frame: Frame) -> list[KeptResult]:
        """A statement that did work does not run again, so one that does has the same count as its calls."""
        counts = {entry.work for one in frame.stack() for entry in one.entries if entry.rerun}
        counts |= {loop.pass_work for one in frame.stack() for loop in one.loops}
        return [result for result in self.kept_results if result.work in counts]

    def _note_results(self, frame: Frame, entry: Entry, names: Collection[str]) -> None:
        if not (names or entry.is_early):
            entry.rerun, entry.older = self.work == entry.work or entry.site.is_compound, set()
            return
        variables = frame.visible()
        results = {name: value for name in names if (value := value_at(name, variables)) is not UNBOUND}
        entry.results = settings_among(results)
        if entry.is_early:
            results |= self._grown_into_data(entry, variables)
        found = self._registry.track(
            results, f"{entry.serial}#", editable=entry.editable, older=self._older(entry, results)
        )
        entry.older = set()
        ran_a_model = self.work != entry.work
        if (ran_a_model or _has_drawn(entry, found)) and not found.irreplaceable and not entry.site.is_compound:
            entry.rerun = False
            self._registry.forget(found.objects)
            return
        self._confirm_inputs(found.objects, frame, entry)
        is_alias = any(kinds.kind_of(v) not in (Kind.SCALAR, Kind.VALUE, *_DATA) for v in results.values())
        entry.objects, entry.built = (
            found.objects,
            found.built or (is_alias and all(map(self._is_known, results.values()))),
        )
        if found.built:
            self._runs[entry.site] = 0
        entry.writes = written_files.started_natively(entry.site, variables, found.objects)
        entry.bound = {name: id(value) for name, value in results.items()}
        frame.binders |= dict.fromkeys(results, entry)

    def _objects_asked(self, frame: Frame, entry: Entry) -> list[object]:
        """Libraries' objects whose methods the statement calls, and that earlier passes may have changed.

        The way back has them as the checkpoint does. Only of the user's own objects does it know the earlier state.
        """
        old = [name for name, root in entry.site.asks if (seen := entry.seen.get(root)) and not seen.is_fresh]
        variables = frame.visible() if old else {}
        found = (value_at(name, variables) for name in old)
        return [one for one in found if kinds.kind_of(one) is Kind.INSTANCE and not is_user_class(type(one))]

    def _older(self, entry: Entry, new: Mapping[str, object]) -> set[int]:
        """For a library's statement or a frequent one, they are looked for only if it names some unknown object."""
        unknown = {name: one for name, one in new.items() if self._may_be_older(one)} if entry.exposed else {}
        if not unknown:
            return entry.older
        assigned = {id(one) for name, one in unknown.items() if "." in name}
        return self._registry.untracked(entry.exposed, but_not=assigned)

    def _may_be_older(self, value: Any) -> bool:
        kind = kinds.kind_of(value)
        is_empty = type(value) in (list, tuple, dict) and not value
        return not (kind in (Kind.SCALAR, Kind.VALUE, Kind.CODE, Kind.IGNORED) or is_empty or self._registry.of(value))

    def _count_work(self) -> None:
        self.work += 1

    def _is_known(self, value: object) -> bool:
        return kinds.kind_of(value) in (Kind.SCALAR, Kind.VALUE) or bool(self._registry.of(kinds.unwrapped(value)))

    def _grown_into_data(self, entry: Entry, variables: Mapping[str, object]) -> dict[str, object]:
        """`samples = []` and then a loop that fills it: the list is an input, made by the loop."""
        grown = {}
        for name, seen in entry.seen.items():
            value: Any = variables.get(name)
            tracked = self._registry.of(value) if id(value) == seen.identity else None
            if (
                tracked
                and tracked.kind in _DATA
                and (entry.whole or name in entry.site.binds)
                and tracked.shape is None
            ):
                is_changed = (
                    not tracked.is_unchanged()
                    if tracked.is_watched
                    else value_snapshot.changes(seen.snapshot, value) or len(value) > 200
                )
                if is_changed:
                    self._registry.forget([tracked])
                    grown[name] = value
        return grown

    def _confirm_inputs(self, made: list[TrackedObject], frame: Frame, entry: Entry) -> None:
        """New data is an input only if the statement would make the same again: it read no weights."""
        inputs = [tracked for tracked in made if tracked.is_input]
        if not inputs:
            return
        variables = frame.visible()
        read = self._registry.inspect({name: variables[name] for name in entry.seen if name in variables})
        for tracked in inputs:
            tracked.is_input = not read.learns and self.work == entry.work
            tracked.sources = [source for source in read.inputs if source not in inputs]

    def names_behind(self, frame: Frame, names: Iterable[str]) -> set[str]:
        """The variables among the names, and those that the functions among them read."""
        return self._names_behind(frame, names, frame.visible())

    def _names_behind(self, frame: Frame, names: Iterable[str], variables: Mapping[str, object]) -> set[str]:
        assert frame.python is not None
        in_notebook = frame.python.f_globals is self._registry.namespace
        found = {name for name in names if name in variables and (in_notebook or frame.owns(name))}
        pending = list(found) if in_notebook else []
        while pending:
            if type(value := variables[pending.pop()]) in _HAS_NO_CODE:
                continue
            code = value if kinds.kind_of(value) is Kind.CODE else type(value) if is_user_class(type(value)) else None
            new = {name for name in self._registry.globals_of(code) - found if not frame.owns(name)} if code else set()
            found |= new
            pending += new
        return found

    def _prune(self, frame: Frame, first: int) -> None:
        built = [(name, one) for name, one in frame.binders.items() if one.built]
        variables = frame.visible() if built else {}
        current = {one for name, one in built if one.bound.get(name) == id(value_at(name, variables))}
        kept = {
            entry
            for entry in frame.entries[first:]
            if entry.rerun and (_is_structural(entry, frame) or (entry.built and entry in current) or _is_in_use(entry))
        }
        pending = list(kept)
        while pending:
            needed = set(pending.pop().needs) - kept
            kept |= needed
            pending += needed
        self.drop(frame, [entry for entry in frame.entries[first:] if entry not in kept])


def objects_of(frame: Frame) -> list[TrackedObject]:
    return [*frame.objects, *(tracked for entry in frame.entries for tracked in entry.objects)]


def _has_drawn(entry: Entry, found: Findings) -> bool:
    """As `candidate = search.ask()` does: it would give the next one if it ran again, so its result is saved."""
    if not any(value_snapshot.top_of(one) != before for one, before in entry.asked):
        return False
    made = [tracked.get() for tracked in found.objects]
    is_code_or_data = any(tracked.is_input or tracked.kind is Kind.CODE for tracked in found.objects)
    builds = any(kinds.is_loader(one) or kinds.is_optimizer_or_scheduler(one) for one in made)
    return not (is_code_or_data or builds or entry.site.is_structural)


def _is_structural(entry: Entry, frame: Frame) -> bool:
    last = entry.site.last if entry.whole else entry.site.index
    return entry.rebuilds or any(site.is_structural for site in frame.scope.sites[entry.site.index : last + 1])


def _writes_to_a_store(site: Site, frame: Frame) -> bool:
    if not site.acts_on:
        return False
    variables = frame.visible()
    return any(written_files.is_a_writable_store(value_at(name, variables)) for name in site.acts_on)


def _is_in_use(entry: Entry) -> bool:
    """An earlier fold's model, say, kept in a list."""
    first = next((tracked for tracked in entry.objects if tracked.kind in (Kind.MODULE, Kind.PROTOCOL)), None)
    return first is not None and first.get() is not None
