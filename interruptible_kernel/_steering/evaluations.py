"""Reads a figure while the weights are still those that it was measured on.

The end of a pass is soon enough for a loop that trains and then evaluates. One that evaluates first has its figure read
as its training begins. If that is in the middle of a step's body, the checkpoint is taken there.
"""

from __future__ import annotations

from collections.abc import Callable

from .._metrics.collector import MetricCollector, as_metric
from .._source.sites import Site
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import Frame, Loop, Role, value_at
from .._tracing.protocols import StatementWatcher
from .._tracing.trace import Trace
from .best import BestKeeper


class Evaluations:
    """A `StatementWatcher` that passes everything on to another. Belongs to the training thread."""

    def __init__(
        self,
        trace: Trace,
        best: BestKeeper,
        collector: MetricCollector,
        other: StatementWatcher | None,
        save_before: Callable[[Site], None] | None,
    ) -> None:
        """Without `save_before`, as with several ranks, no checkpoint can be taken inside a step."""
        self._trace, self._best, self._other, self._save_before = trace, best, other, save_before
        self._collector = collector
        self._assigning: tuple[Frame, str] | None = None
        self._studied: set[Site] = set()
        self._early: dict[Site, str] = {}  # in a step's body: the statements that assign the figure before it trains
        self._next: Site | None = None  # the first statement after such an evaluation
        self._name, self._was_watched = "", False

    def before(self, frame: Frame, site: Site) -> None:
        if site is self._next:
            self._after_the_evaluation(frame, site)
        elif site in self._early:
            self._name = self._early[site]
            self._watch_after(site)
        elif not frame.quick or self._assigning:
            self._follow_assignments(frame, site)
        if self._other:
            self._other.before(frame, site)

    def loop_opens(self, frame: Frame, loop: Loop) -> None:
        if loop.role is Role.STEP and not isinstance(frame, FitFrame):
            self._collector.flush(self._trace.control.step)
            self._read_what_came_first(frame, loop)
            if loop.site not in self._studied and not loop.site.comprehension:
                self._study(frame, loop)
        if self._other:
            self._other.loop_opens(frame, loop)

    def function_returns(self, frame: Frame) -> None:
        if self._assigning and self._assigning[0] is frame:
            self._assigning = None
        if self._other:
            self._other.function_returns(frame)

    def release(self) -> None:
        if self._other:
            self._other.release()

    def logged(self) -> None:
        """By `ik.log`, which may be called from anywhere in a step."""
        step, frame = self._trace.step, self._trace.step_frame
        if self._best.is_owed and step and step.is_inside and frame and frame.site and step.site in self._studied:
            self._watch_after(frame.site)

    def _follow_assignments(self, frame: Frame, site: Site) -> None:
        if self._assigning and self._assigning[0] is frame:
            name, self._assigning = self._assigning[1], None
            has_run_a_model = frame.loops and self._trace.journal.work != frame.loops[-1].pass_work
            if has_run_a_model and (value := as_metric(value_at(name, frame.visible()))) is not None:
                self._best.mark(name, float(value))
        if site.in_loop and not frame.quick and (name := self._figure_of(site)):
            self._assigning = frame, name

    def _read_what_came_first(self, inner: Frame, step: Loop) -> None:
        for frame in inner.stack():
            outer = next((loop for loop in reversed(frame.loops) if loop.role is Role.OUTER), None)
            here = step.site if frame is inner else frame.site
            if not (outer and here):
                continue
            body = frame.scope.sites[outer.site.index + 1 : outer.site.last + 1]
            name = next(filter(None, (self._figure_of(site) for site in body if site.index < here.index)), "")
            if not name or any(name in site.binds for site in body if site.index >= here.index):
                continue
            if (value := as_metric(value_at(name, frame.visible()))) is not None:
                self._best.pass_over(name, float(value)) if step.passes else self._best.see(name, value)

    def _study(self, frame: Frame, step: Loop) -> None:
        self._studied.add(step.site)
        first = self._trace.roles.training_span(step, frame)[0]
        for site in frame.scope.sites[step.site.index + 1 : max(first, 0)]:
            if (name := self._figure_of(site)) and self._best.is_an_evaluation(name, site):
                is_in_an_inner_loop = next(one for one in site.ancestors() if one.is_loop) is not step.site
                marked = step.site.child_holding(site) if is_in_an_inner_loop else site
                self._early[marked], marked.is_watched = name, True

    def _watch_after(self, site: Site) -> None:
        step, frame = self._trace.step, self._trace.step_frame
        if not (step and frame) or self._next:
            return
        after = step.site.child_holding(site).last + 1
        if after <= self._trace.roles.training_span(step, frame)[0]:
            self._next = frame.scope.sites[after]
            self._was_watched, self._next.is_watched = self._next.is_watched, True

    def _after_the_evaluation(self, frame: Frame, site: Site) -> None:
        name, site.is_watched = self._name, self._was_watched
        self._next, self._name = None, ""
        if name and (value := as_metric(value_at(name, frame.visible()))) is not None:
            self._best.see(name, value)
        if self._best.is_owed and self._save_before:
            self._save_before(site)
        if site in self._early:
            self._name = self._early[site]
            self._watch_after(site)

    def _figure_of(self, site: Site) -> str:
        """The first that it assigns."""
        return min(filter(self._best.wants, site.binds), key=lambda name: site.text.find(name), default="")
