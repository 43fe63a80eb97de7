"""Lets `EPOCHS = 20`, in a cell during a pause, count for a `range(EPOCHS)` that has begun.

No header runs again: its arithmetic is only worked out anew. What the run has recorded of the old value is then
corrected, so that later checkpoints are those of a run that had the new value from its start.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from ... import _text
from ..._control.advice import resume_line
from ..._state import value_snapshot
from ..._state.objects import kinds, members
from ..baseline import Baseline
from ..fit_frame import FitFrame
from ..frames import Loop, Role
from ..trace import Trace
from . import formulas, ranges
from .arithmetic import UNKNOWN, is_a_number, value_of
from .formulas import Input, Term


@dataclass
class _Change:
    """A loop's new length, and the inputs that lead to it, with the terms that read them and their new values."""

    loop: Loop
    length: int = 0
    inputs: list[tuple[Term, Input, object]] = field(default_factory=list)
    edited: list[Input] = field(default_factory=list)  # by the user; the others follow from these


class Resizing:
    """Made by the training thread as a pause begins. While that waits, the main thread may ask it."""

    def __init__(self, trace: Trace, baseline: Baseline) -> None:
        self._trace, self._baseline = trace, baseline
        frames = [frame for frame in trace.frame.stack() if not isinstance(frame, FitFrame)]
        loops = [(frame, loop) for frame in frames for loop in frame.loops if loop.role in (Role.OUTER, Role.STEP)]
        self._stops = [(loop, stop) for frame, loop in loops if (stop := formulas.stop_of(frame, loop))]
        # The statements that will not begin again: the calls that lead to the outermost loop, and its header.
        begun = [(one, one.site) for one in itertools.takewhile(lambda one: not one.loops, frames) if one.site]
        begun += [(frame, loop.site) for frame, loop in loops[:1] if loop.site.kind != "While"]
        self._others = [(site, term) for frame, site in begun for term in formulas.counts_read(frame, site)]

    def effect_of(self, name: str) -> str:
        for change in self._changes():
            if any(one.name == name and one.frame.caller is None for one in change.edited):
                if obstacle := self._obstacle(change):
                    return obstacle
                return f"`{name}` counts: {_outcome(change, 'will have')} once the run goes on."
        return ""

    def apply(self) -> None:
        """Call once the loop's own variables have been put back."""
        control, changes = self._trace.control, self._changes()
        for change in changes:
            if obstacle := self._obstacle(change):
                control.tell(obstacle, is_warning=True)
                continue
            again = f"After a restart, give {_edited(change)} the new value too, before you resume."
            control.tell(f"{_outcome(change, 'now has')}. {self._schedules()}{again}")
            ranges.resize(change.loop, change.length)
            for term, one, value in change.inputs:
                self._adopt(term, one, value, is_derived=one not in change.edited)
        handled = {ast.unparse(one.node) for change in changes for _, one, _ in change.inputs}
        for site, term in self._others:
            name = ast.unparse(term.node)
            if name not in handled and _differs(value_of(term.node, term.frame.visible()), term.before):
                text = f"`{name}` does not count for `{_text.clip(site.text)}`, which has begun."
                control.tell(f"{text} {self._cure(term.node)}", is_warning=True)

    def _changes(self) -> list[_Change]:
        changes = []
        for loop, stop in self._stops:
            change, span = _Change(loop), loop.span
            end = self._value(stop, change)
            if any(term is stop and ast.unparse(one.node) in stop.fixed for term, one, _ in change.inputs):
                continue
            if span is not None and type(end) is int and end != span.stop and abs(end) < 2**62:
                change.length = len(range(span.start, end, span.step))
                changes += [change] * bool(change.edited)
        return changes

    def _value(self, term: Term, change: _Change) -> object:
        variables = dict(term.frame.visible())
        for one in term.inputs:
            now, is_a_variable = value_of(one.node, variables), isinstance(one.node, ast.Name)
            if not (is_a_variable and is_a_number(one.before)) and variables.get(one.name) is not one.root:
                return UNKNOWN  # another object, which a resume would not find under that name
            if not is_a_number(one.before):
                continue
            if is_a_variable and one.frame.caller is None and one.name in self._baseline.own_names:
                now = one.before  # the loop's own, which is put back
            if _differs(now, one.before):
                change.edited.append(one)
            elif one.source:
                now = self._value(one.source, change)
            if is_a_variable:
                variables[one.name] = now
            if _differs(now, one.before):
                change.inputs.append((term, one, now))
        return value_of(term.node, variables)

    def _adopt(self, term: Term, one: Input, value: object, *, is_derived: bool) -> None:
        if not isinstance(one.node, ast.Name):
            self._adopt_a_setting(term, one, value)
            return
        name, frame = one.name, one.frame
        assert term.frame.python
        if not (frame.caller or term.frame.python.f_globals is self._trace.registry.namespace):
            return  # another module's variable, of which the run records nothing
        if is_derived:
            frame.assign({name: value})
        if term.entry and name in term.entry.seen:
            term.entry.seen[name].snapshot = value_snapshot.remember(value)
        for caller in term.frame.stack()[:-1] if frame is not term.frame else ():  # each reads it through its callee
            if caller.entry and name in caller.entry.seen and not (caller.caller and caller.owns(name)):
                caller.entry.seen[name].snapshot = value_snapshot.remember(value)
        binder = frame.binders.get(name)
        known = binder.results if binder else frame.arguments if frame.caller else self._baseline.initial
        if name in known and isinstance(value, int | float):
            known[name] = value
        if binder:
            binder.bound[name] = id(value)

    def _adopt_a_setting(self, term: Term, one: Input, value: object) -> None:
        node, variables = one.node, term.frame.visible()
        assert isinstance(node, ast.Attribute | ast.Subscript)
        owner = value_of(node.value, variables)
        key = node.attr if isinstance(node, ast.Attribute) else value_of(node.slice, variables)
        if (tracked := self._trace.registry.of(owner)) and key in tracked.settings:
            tracked.settings[key] = value
        for frame in self._trace.frame.stack():
            visible = frame.visible()
            for name, seen in (pair for entry in frame.entries for pair in entry.seen.items()):
                if id(visible.get(name)) == seen.identity:
                    for parts in _parts_of(owner, seen.snapshot, visible[name]):
                        parts[key] = value_snapshot.remember(value)

    def _obstacle(self, change: _Change) -> str:
        is_longer = change.loop.total is not None and change.length > change.loop.total
        if not (is_longer and (name := self._scheduler_with("total_steps"))):
            return ""
        return (
            f"{_edited(change)} does not count for `{_text.clip(change.loop.site.text)}`: `{name}` was made for the "
            f"old length, and fails beyond it. {self._cure(change.edited[0].node, and_first=name)}"
        )

    def _schedules(self) -> str:
        name = self._scheduler_with("T_max", "total_iters", "lr_lambdas")
        return f"The schedule of `{name}` stays as it was made. " * bool(name)

    def _scheduler_with(self, *attributes: str) -> str:
        visits = self._trace.registry.reachable(self._baseline.roots(self._trace.frame), kinds.is_loader)
        for value, _, path, _ in visits:
            if kinds.is_optimizer_or_scheduler(value) and any(name in vars(value) for name in attributes):
                return path.rpartition(" ")[2]
        return ""

    def _cure(self, edited: ast.expr, and_first: str = "") -> str:
        edit = "run the training cell"
        if not isinstance(edited, ast.Name):  # a resume would show each line the object as that first saw it
            edit = f"write the new number into the lines that read it, and {edit}"
        elif edited.id in self._baseline.bound:
            edit = "change it in the training cell and run that"
        first = f"make `{and_first}` again, and " * (and_first in self._baseline.needed - self._baseline.bound)
        return f"To make it count, {first}{edit} with `{resume_line(self._trace.control.options)}`."


def _differs(now: object, before: object) -> bool:
    return not is_a_number(now) or now != before


def _edited(change: _Change) -> str:
    return _text.names(dict.fromkeys(ast.unparse(one.node) for one in change.edited))


def _outcome(change: _Change, verb: str) -> str:
    loop, count = change.loop, max(change.length, change.loop.passes)
    begun = f", since {count:,} have begun" * (count > change.length)
    return f"`{_text.clip(loop.site.text)}` {verb} {count:,} pass{'es' * (count != 1)} instead of {loop.total:,}{begun}"


def _parts_of(owner: object, snapshot: value_snapshot.ValueSnapshot, value: object) -> Iterator[dict[object, object]]:
    """The tables, in the snapshot of a value, that are those of `owner`."""
    if snapshot and snapshot[0] == "parts":
        if value is owner:
            yield snapshot[1]
        parts = members.parts(value, kinds.kind_of(value))
        for key, inner in snapshot[1].items():
            yield from _parts_of(owner, inner, parts.get(key))
