"""Keeps a restore point from which the run could go on if the statement that is running raised.

Going on from the failing line is not enough: it may have drawn random numbers or filled a list before it failed, and
the mistake is often a few lines above it. So the point is the first statement after the training, and all that runs
from there is imaged first. It moves on past whatever must not be repeated or cannot be undone: a line that writes or
sends, one that changes the weights, and one that frees memory.

A step has a point at its top, which holds until it changes a weight, and one for each statement after its update.
On a step of under a millisecond those would cost too much, and only the first few hundred have them.
"""

from __future__ import annotations

import dataclasses
import sys
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch

from .._source import liveness
from .._source.lineage import changed_in_place
from .._source.sites import Site
from .._state import fingerprint
from .._state.objects import kinds
from .._state.objects.kinds import Kind
from .._state.samples import SMALL
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import UNBOUND, Frame, Loop, Role
from .._tracing.trace import Trace
from .before_image import BeforeImage
from .random_mark import RandomMark
from .restore_point import RestorePoint, top_statement

_ALWAYS_IMAGED = 500  # executions of a statement in a step; most mistakes show in the first
_LARGEST_SHARE = 0.02  # of the time between two later executions
_now = time.perf_counter


@dataclasses.dataclass(slots=True)
class _Repeated:
    """A part of a step, with the image that is used again each time that it runs."""

    names: frozenset[str]
    count: int = 0
    cost: float = 0.0
    last_time: float = 0.0
    random: RandomMark | None = None
    image: BeforeImage | None = None
    with_globals: frozenset[str] = frozenset()


class _Step(NamedTuple):
    """What is known of a training loop from its source."""

    head: _Repeated  # up to its update
    targets: frozenset[str]
    scratch: frozenset[str]
    changes_its_batch: bool


class RestorePoints:
    """The trace's `StatementWatcher`. Belongs to the training thread."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._point: RestorePoint | None = None
        self._step_point: RestorePoint | None = None
        self._moves_on = False  # at the next statement
        self._top: Site | None = None  # the statement of the step's body that the point lies in
        self._repeated: dict[Site, _Repeated] = {}
        self._steps: dict[Site, _Step] = {}  # by the first statement
        self._last_training: dict[Site, int] = {}  # of each training loop, the index of its last statement that trains

    def for_an_error(self) -> RestorePoint | None:
        """Where to go on from, if the error that is being raised ends the run."""
        trace = self._trace
        point, step, frame = self._point, trace.step, trace.step_frame
        if step and frame and frame.site and step.is_inside and step.site in self._last_training:
            if self._is_training():
                point = self._step_point
            elif top_statement(frame.site, step.site) is not self._top or not (point and point.holds()):
                is_unwatched = frame.site.is_atomic and frame.loops[-1] is step
                point = RestorePoint(trace, frame, frame.site.index, None) if is_unwatched else None
        return point if point and point.holds() else None

    def release(self) -> None:
        self._point = self._step_point = None
        for part in [*self._repeated.values(), *(step.head for step in self._steps.values())]:
            part.image = part.random = None

    # What the hooks report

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

    def loop_opens(self, frame: Frame, loop: Loop) -> None:
        """Its statements will not be reported one by one, unless they are marked."""
        point, site = self._point, loop.site
        if site.comprehension or isinstance(frame, FitFrame):
            return
        if loop.role is Role.STEP and site not in self._last_training:
            self._study(frame, loop)
        elif loop.role is not Role.STEP and point and point.open_frame is frame:
            self._add(point, frame, _names_of(site) - liveness.scratch_names(frame.scope, site))

    def function_returns(self, frame: Frame) -> None:
        """The caller may yet fail to use the result, so a point in the function stays until its statement ends."""
        point, caller = self._point, frame.caller
        if point and point.holds() and not self._moves_on and point.open_frame is not frame:
            return
        if not (point and point.holds() and not self._moves_on):
            can_end_again = frame.value is None and self._can_stop_in(frame)
            point = self._new_point(frame, len(frame.scope.sites)) if can_end_again else None
        if point and caller and caller.site and not isinstance(caller, FitFrame) and not caller.quick:
            point.note_return(frame)
            self._add(point, caller, _names_of(caller.site, is_whole=False))
        else:
            point = None
        self._point = point

    # Between steps

    def _between_steps(self, frame: Frame, site: Site) -> None:
        point = self._point
        if point and (not point.holds() or (point.has_returned and point.open_frame is frame)):
            point = self._point = None
        if point is None or self._moves_on or site.frees or point.has_new_weights(reads_them=self._trace.step is None):
            if self._can_stop_in(frame):
                point = self._point = self._new_point(frame, site.index)
            elif site.frees:
                point = self._point = None
        if point and point.open_frame is frame and not site.frees:
            self._add(point, frame, _names_of(site, is_whole=frame.quick))
        self._moves_on |= site.writes or site.frees or any(map(_is_large, frame.lookup(site.rebinds).values()))

    def _new_point(self, frame: Frame, statement: int) -> RestorePoint:
        self._moves_on = False
        return RestorePoint(self._trace, frame, statement, RandomMark(self._trace.rng))

    def _add(self, point: RestorePoint, frame: Frame, names: Iterable[str]) -> None:
        values = frame.lookup({*names} | self._trace.journal.names_behind(frame, names))
        point.keep(frame, values)
        if roots := _roots(values):
            covered = {identity for image in point.images for identity in image.objects}
            point.images.append(BeforeImage(self._trace.registry, roots, covered))
            point.images[-1].take()

    def _can_stop_in(self, frame: Frame) -> bool:
        """An exception that is being handled cannot be raised again on the way back."""
        stack = frame.stack()
        is_enterable = all(loop.role in (Role.OUTER, Role.STEP) for one in stack for loop in one.loops) and not any(
            isinstance(one, FitFrame) or (one.caller and not one.serial) for one in stack
        )
        return is_enterable and sys.exception() is None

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
            site.is_watched = not is_in_an_inner_loop and (is_rare or site.frees or not site.is_atomic)
        first.is_watched = True
        names = frozenset().union(*(_names_of(site, is_whole=False) for site in sites[first.index : last + 1]))
        scratch, targets = liveness.scratch_names(frame.scope, own), liveness.targets(own)
        changes_them = bool(targets & changed_in_place([own.node]))
        self._steps[first] = _Step(_Repeated(names - scratch - targets), targets, scratch - targets, changes_them)

    def _step_begins(self, frame: Frame, site: Site) -> None:
        self._point = self._step_point = None
        step = self._steps[site]
        if not self._is_affordable(step.head):
            return
        point = self._step_point = self._repeated_point(frame, site.index, step.head)
        point.scratch, batch = step.scratch, frame.lookup(step.targets)
        point.keep(frame, batch)
        parts = _roots(batch)
        if step.changes_its_batch or any(type(part) is not torch.Tensor for part in parts.values()):
            covered = {identity for image in point.images for identity in image.objects}
            point.images.append(BeforeImage(self._trace.registry, parts, covered))
            point.images[-1].take()
        else:
            point.watch(parts)
        self._note_cost(step.head)

    def _after_the_update(self, frame: Frame, site: Site, step: Loop) -> None:
        if not site.is_watched:
            return
        if site not in self._repeated:
            self._repeated[site] = _Repeated(_names_of(site, is_whole=site.is_loop))
        part, top, point = self._repeated[site], top_statement(site, step.site), self._point
        if not (point and point.holds() and top is self._top):
            point = None
        if site.frees:
            point = RestorePoint(self._trace, frame, site.index, None)
        elif not self._is_affordable(part):
            point = RestorePoint(self._trace, frame, site.index, None) if sys.exception() is None else None
            if point:
                point.is_complete = site.is_atomic
        elif point and (sys.exception() or not (self._moves_on or point.has_new_weights(reads_them=False))):
            self._renew(point, frame, part)
            self._note_cost(part)
        else:
            point = self._repeated_point(frame, site.index, part) if sys.exception() is None else None
            self._note_cost(part)
        self._point, self._top = point, top
        self._moves_on = site.writes or site.frees or (point is not None and point.random is None)

    def _is_affordable(self, part: _Repeated) -> bool:
        earlier, part.last_time = part.last_time, _now()
        part.count += 1
        return part.count <= _ALWAYS_IMAGED or part.cost < _LARGEST_SHARE * (part.last_time - earlier)

    def _repeated_point(self, frame: Frame, statement: int, part: _Repeated) -> RestorePoint:
        # Objects appear as the run goes on, such as an optimizer's state, so it is searched anew, ever more rarely.
        if part.random is None or part.count & (part.count - 1) == 0:
            part.random = RandomMark(self._trace.rng)
        point = RestorePoint(self._trace, frame, statement, part.random)
        self._renew(point, frame, part)
        return point

    def _renew(self, point: RestorePoint, frame: Frame, part: _Repeated) -> None:
        if part.image is None or part.count & (part.count - 1) == 0:
            assert self._trace.step
            names = part.names | self._trace.journal.names_behind(frame, part.names)
            part.with_globals = names - liveness.scratch_names(frame.scope, self._trace.step.site)
            roots = _roots(frame.lookup(part.with_globals))
            drawn = (self._trace.iterators.find(value) for value in list(roots.values()))
            roots |= {f"loader {n}": one.source for n, one in enumerate(drawn) if one and one.source is not None}
            part.image = BeforeImage(self._trace.registry, roots)
        assert part.image
        part.image.take()
        point.images.append(part.image)
        point.unchecked |= part.with_globals
        point.keep(frame, frame.lookup(part.names | part.with_globals))

    def _note_cost(self, part: _Repeated) -> None:
        part.cost = min(_now() - part.last_time, 1.2 * part.cost or 1.0)  # one slow moment must not end the imaging


def _names_of(site: Site, *, is_whole: bool = True) -> frozenset[str]:
    names = site.all_reads | site.all_binds if is_whole else site.reads | site.binds
    return frozenset(name.partition(".")[0] for name in names)


def _roots(values: dict[str, object]) -> dict[str, object]:
    return {name: one for name, one in values.items() if one is not UNBOUND and kinds.kind_of(one) is not Kind.SCALAR}


def _is_large(value: object) -> bool:
    """Whether its name may be all that keeps much memory in use."""
    kind = kinds.kind_of(value)
    if kind in (Kind.TENSOR, Kind.ARRAY):
        return kinds.is_lazy(value) or fingerprint.byte_count(value) > SMALL or bool(getattr(value, "grad_fn", None))
    return value is not UNBOUND and kind not in (Kind.SCALAR, Kind.VALUE, Kind.CODE, Kind.IGNORED, Kind.FILE)
