"""Keeps a restore point from which the run could go on if the statement that is running raised.

Going on from the failing line is not enough: it may have drawn random numbers or filled a list before it failed, and
the mistake is often a few lines above it. So the point is the first statement after the training, and all that runs
from there is imaged first. It moves on past whatever must not be repeated or cannot be undone: a line that writes or
sends, one that changes the weights, and one that frees memory.

A step has a point at its top, which holds until it changes a weight, and one for each statement after its update.
Where steps or epochs are so short that images would slow them down, only the first ones have them.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVarTuple

import torch

from .. import _log
from .._source import liveness
from .._source.lineage import changed_in_place
from .._source.sites import Scope, Site
from .._state import fingerprint
from .._state.objects import kinds
from .._state.objects.kinds import Kind
from .._state.objects.looking import is_a
from .._state.objects.stateless import is_a_figure
from .._state.samples import SMALL
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import UNBOUND, Frame, Loop, Role, value_at
from .._tracing.pending_graphs import holds_a_graph
from .._tracing.trace import Trace
from .budget import Budget
from .random_mark import RandomMark
from .repeated_part import ALWAYS_SEARCHED, RepeatedPart, objects_among
from .restore_point import RestorePoint

_Arguments = TypeVarTuple("_Arguments")
_BETWEEN_MARKINGS = 0.05  # seconds
_ENTERABLE = (Role.OUTER, Role.STEP)


class _Step(NamedTuple):
    """What is known of a training loop from its source."""

    head: RepeatedPart  # up to its update
    targets: frozenset[str]
    scratch: frozenset[str]
    changes_its_batch: bool


class _Budgets(dict[Site | Scope, Budget]):
    """Made as they are first asked for."""

    def __missing__(self, place: Site | Scope) -> Budget:
        return self.setdefault(place, Budget(ALWAYS_SEARCHED, is_library=place.is_library))


def _harmless(report: Callable[[RestorePoints, *_Arguments], None]) -> Callable[[RestorePoints, *_Arguments], None]:
    """An object that cannot be imaged must not end the run. An error before the next point counts as half a step."""

    def guarded(points: RestorePoints, /, *arguments: *_Arguments) -> None:
        try:
            report(points, *arguments)
        except Exception:
            points.release()
            _log.ignored("making a restore point")

    return guarded


class RestorePoints:
    """The trace's `StatementWatcher`. Belongs to the training thread."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._point: RestorePoint | None = None
        self._step_point: RestorePoint | None = None
        self._moves_on = False  # at the next statement
        self._top: Site | None = None  # the statement of the step's body that the point lies in
        self._budgets, self._next_marking = _Budgets(), 0.0
        self._parts: dict[Site, RepeatedPart] = {}  # the statements after an update
        self._steps: dict[Site, _Step] = {}  # by the first statement
        self._last_training: dict[Site, int] = {}  # of each training loop, the index of its last statement that trains

    def for_an_error(self) -> RestorePoint | None:
        """Where to go on from, if the error that is being raised ends the run."""
        point, step, frame = self._point, self._trace.step, self._trace.step_frame
        if step and frame and frame.site and step.is_inside and step.site in self._last_training:
            if self._is_training():
                point = self._step_point
            elif step.site.child_holding(frame.site) is not self._top or not (point and point.holds()):
                is_unwatched = frame.site.parent is step.site and frame.loops[-1] is step
                point = self._bare_point(frame, frame.site) if is_unwatched else None
        return point if point and point.holds() else None

    def carries_a_graph(self, *, or_a_used_one: bool) -> bool:
        """Whether the open step's training would read a graph from an earlier step, which no checkpoint can hold."""
        step, frame = self._trace.step, self._trace.step_frame
        head = next((one.head for site, one in self._steps.items() if step and site.parent is step.site), None)
        if not (head and frame):
            return False
        visits = self._trace.registry.reachable(
            objects_among(frame.lookup(head.carried)),
            lambda value: or_a_used_one and is_a(value, torch.nn.Module),
        )
        tensors = [visit.value for visit in visits if visit.kind is Kind.TENSOR and not kinds.is_lazy(visit.value)]
        return holds_a_graph(tensors) or (or_a_used_one and not all(one.is_leaf for one in tensors))

    # What the hooks report

    @_harmless
    def before(self, frame: Frame, site: Site) -> None:
        trace = self._trace
        step = trace.step
        if step is None:
            self._between_steps(frame, site)
        elif site.parent is step.site and site in self._steps:
            self._step_begins(frame, site)
        elif step.site not in self._last_training or self._is_training():
            pass  # a framework's step; or the step's own point covers it
        elif frame is trace.step_frame and frame.loops[-1] is step:
            self._after_the_update(frame, site, step)
        elif not frame.quick:
            self._between_steps(frame, site)

    @_harmless
    def loop_opens(self, frame: Frame, loop: Loop) -> None:
        """Its statements will not be reported one by one, unless they are marked."""
        point, site = self._point, loop.site
        if site.comprehension or isinstance(frame, FitFrame):
            return
        if loop.role is Role.STEP and site not in self._last_training:
            self._study(frame, loop)
        elif loop.role is Role.STEP:
            if (now := time.monotonic()) > self._next_marking:
                self._next_marking = now + _BETWEEN_MARKINGS
                for marked in (*self._steps, *self._parts):
                    marked.is_watched = True  # this epoch's steps may be slower
        elif point and point.random and point.open_frame is frame:
            self._add(point, frame, _names_of(site) - liveness.scratch_names(frame.scope, site))
            self._budgets[site].note_done()

    @_harmless
    def function_returns(self, frame: Frame) -> None:
        """The caller may yet fail to use the result, so a point in the function stays until its statement ends."""
        point, caller = self._point, frame.caller
        point = point if point and point.holds() and not self._moves_on else None
        if point and point.open_frame is not frame:
            return
        self._point = None
        if not caller or not caller.site or isinstance(caller, FitFrame) or caller.quick:
            return
        budget = self._budgets[frame.scope]
        if (point or (frame.value is None and self._can_stop_in(frame))) and budget.allows():
            self._point = point = point or self._new_point(frame, len(frame.scope.sites))
            point.note_return(frame)
            self._add(point, caller, _names_of(caller.site, is_whole=False))
            budget.note_done()

    def release(self) -> None:
        self._point = self._step_point = None
        self._release_images()

    def _release_images(self) -> None:
        for part in [*self._parts.values(), *(step.head for step in self._steps.values())]:
            part.release()

    # Between steps

    def _between_steps(self, frame: Frame, site: Site) -> None:
        point, budget = self._point, self._budgets[site]
        if self._trace.has_written_outside:
            self._moves_on, self._trace.has_written_outside = True, False
        if point and (not point.holds() or (point.has_returned and point.open_frame is frame)):
            point = None
        is_covered = point is not None and point.open_frame is not frame  # by the image for the call that led here
        is_allowed = budget.allows()
        is_new = point is None or self._moves_on or site.frees or not (is_allowed or is_covered)
        if is_new or (point and is_allowed and point.has_new_weights(reads_them=self._trace.step is None)):
            if self._can_stop_in(frame):
                point = self._new_point(frame, site.index) if is_allowed else self._bare_point(frame, site)
            elif site.frees or not (is_allowed or is_covered):
                point = None
        if point and point.random and point.open_frame is frame and not site.frees:
            self._add(point, frame, _names_of(site, is_whole=frame.quick), changes_lists=not site.only_binds)
        self._point = point
        self._moves_on |= site.writes or site.frees or not (is_allowed or is_covered)
        if is_allowed:
            self._moves_on |= _lets_go_of_much(frame, site) or _draws_on_an_older_figure(frame, site)
            budget.note_done()

    def _new_point(self, frame: Frame, statement: int) -> RestorePoint:
        self._moves_on = False
        return RestorePoint(self._trace, frame, statement, RandomMark(self._trace.rng))

    def _bare_point(self, frame: Frame, site: Site) -> RestorePoint:
        """With nothing to turn back. It is exact only for a statement that changes nothing before it fails."""
        point = RestorePoint(self._trace, frame, site.index, None)
        point.is_complete = site.is_atomic or site.frees
        return point

    def _add(self, point: RestorePoint, frame: Frame, names: Iterable[str], *, changes_lists: bool = True) -> None:
        values = frame.lookup({*names} | self._trace.journal.names_behind(frame, names))
        point.keep(frame, values)
        point.add_image(objects_among({n: one for n, one in values.items() if changes_lists or type(one) is not list}))

    def _can_stop_in(self, frame: Frame) -> bool:
        """An exception that is being handled cannot be raised again on the way back."""
        for one in frame.stack():
            if isinstance(one, FitFrame) or (one.caller and not one.serial):
                return False
            for loop in one.loops:
                if loop.role not in _ENTERABLE:
                    return False
        return sys.exception() is None

    # Inside a step

    def _is_training(self) -> bool:
        step, frame = self._trace.step, self._trace.step_frame
        return bool(step and frame and frame.site and frame.site.index <= self._last_training[step.site])

    def _study(self, frame: Frame, loop: Loop) -> None:
        """Mark the step's first statement, and those after its update that may do something before they fail."""
        sites, own = frame.scope.sites, loop.site
        first = next(site for site in sites[own.index + 1 :] if site.arm == "body" and site.parent is own)
        last = self._last_training[own] = min(self._trace.roles.training_span(loop, frame)[1], own.last)
        for site in sites[last + 1 : own.last + 1]:
            is_rare = site.is_conditional or site.parent is not own
            is_in_an_inner_loop = next(outer for outer in site.ancestors() if outer.is_loop) is not own
            if not is_in_an_inner_loop and (is_rare or site.frees or not site.is_atomic):
                site.is_watched = True
                names = _names_of(site, is_whole=site.is_loop)
                self._parts[site] = RepeatedPart(
                    self._trace, names, can_go_unwatched=not (is_rare or site.is_compound), is_library=site.is_library
                )
        first.is_watched = True
        names = frozenset().union(*(_names_of(site, is_whole=False) for site in sites[first.index : last + 1]))
        scratch, targets = liveness.scratch_names(frame.scope, own), liveness.targets(own)
        head = RepeatedPart(self._trace, names - scratch - targets, can_go_unwatched=True, is_library=own.is_library)
        self._steps[first] = _Step(head, targets, scratch - targets, bool(targets & changed_in_place([own.node])))

    def _step_begins(self, frame: Frame, site: Site) -> None:
        step, self._point, self._step_point = self._steps[site], None, None
        if (point := step.head.add_to(None, frame, site)) is None:
            return
        self._step_point, point.scratch = point, step.scratch
        point.keep(frame, batch := frame.lookup(step.targets))
        parts = objects_among(batch)
        if step.changes_its_batch or any(type(part) is not torch.Tensor for part in parts.values()):
            point.add_image(parts)
            step.head.budget.note_done()
        else:
            point.watch(parts)

    def _after_the_update(self, frame: Frame, site: Site, step: Loop) -> None:
        if (part := self._parts.get(site)) is None:
            return
        top, point, is_handling = step.site.child_holding(site), self._point, sys.exception() is not None
        if not (point and point.random and top is self._top and point.holds()) or (
            not is_handling and (self._moves_on or point.has_new_weights(reads_them=False))
        ):
            point = None
        if point or not is_handling:
            point = None if site.frees else part.add_to(point, frame, site)
        self._point, self._top = point or (None if is_handling else self._bare_point(frame, site)), top
        self._moves_on = site.writes or point is None
        if site.is_conditional and site.unbinds and _lets_go_of_much(frame, site):
            self._step_point = None  # as in `best = deepcopy(model)`: no image may keep the old one
            self._release_images()


def _names_of(site: Site, *, is_whole: bool = True) -> frozenset[str]:
    names = site.all_reads | site.all_binds if is_whole else site.reads | site.binds
    return frozenset(name.partition(".")[0] for name in names)


def _lets_go_of_much(frame: Frame, site: Site) -> bool:
    variables = frame.lookup({name.partition(".")[0] for name in site.unbinds})
    return any(_is_large(value_at(name, variables)) for name in site.unbinds)


def _draws_on_an_older_figure(frame: Frame, site: Site) -> bool:
    """One that the pass makes itself is drawn afresh. Any other would have the line twice."""
    names = {name.partition(".")[0] for name in site.acts_on} - frame.scope.loop_binds if site.in_loop else ()
    return any(map(is_a_figure, frame.lookup(names).values()))


def _is_large(value: object) -> bool:
    """Whether its name may be all that keeps much memory in use."""
    kind = kinds.kind_of(value)
    if kind in (Kind.TENSOR, Kind.ARRAY):
        return kinds.is_lazy(value) or fingerprint.byte_count(value) > SMALL or bool(getattr(value, "grad_fn", None))
    return value is not UNBOUND and kind not in (Kind.SCALAR, Kind.VALUE, Kind.CODE, Kind.IGNORED, Kind.FILE)
