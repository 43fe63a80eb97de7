"""Acts on requests between two steps.

A loop boundary is safe only if nothing of a step is under way: no inner loop is open, and no graph is waiting for its
backward pass. With several ranks, all have to be at the same one. A run whose steps never pass a boundary that we can
see has no safe point, and can only be stopped by force.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import NoReturn

from .._checkpoint.saver import Saver
from .._data.iterator_tracking import TrackedIterator
from .._devices import backends
from .._distributed.ranks import Ranks
from .._metrics.collector import MetricCollector
from .._recovery.restore_points import RestorePoints
from .._source.sites import Site
from .._state.objects import kinds
from .._tracing.baseline import Baseline
from .._tracing.endings import finishing
from .._tracing.frames import Frame, Loop, Role
from .._tracing.live_variables import carried_variables
from .._tracing.pending_graphs import PendingGraphs, holds_a_graph
from .._tracing.protocols import Unwind
from .._tracing.trace import Trace
from .checkpointer import Checkpointer
from .errors import ErrorSaver
from .monitor import Monitor
from .pausing import Pausing
from .status_updates import StatusUpdater

_SLOW_SIDE_LOOP = 0.5  # seconds that a request waits before any loop between steps will do as a safe point


class Stop(Unwind):
    """Leaves the cell because the user has asked to."""


class SafePoints:
    """The trace's listener. Belongs to the training thread."""

    def __init__(
        self,
        trace: Trace,
        baseline: Baseline,
        checkpointer: Checkpointer,
        saver: Saver,
        status: StatusUpdater,
        collector: MetricCollector,
        monitor: Monitor,
        ranks: Ranks,
    ) -> None:
        points = RestorePoints(trace)
        self._steering = checkpointer.steering
        # Ranks save together, and at an error or in a step the others have gone on.
        trace.watcher = (
            self._steering.watcher(points, checkpointer.save_the_best) if ranks.size == 1 else self._steering.watcher()
        )
        self.errors = ErrorSaver(trace, points, checkpointer, status)
        self._control, self._trace, self._baseline, self._ranks = trace.control, trace, baseline, ranks
        self._checkpointer, self._saver, self._schedule = checkpointer, saver, saver.schedule
        self._status, self._collector, self._monitor = status, collector, monitor
        self._pausing = Pausing(trace, baseline, checkpointer, status.clock, ranks)
        self._graphs = PendingGraphs()

    def stepping_begins(self) -> None:
        self._collector.ignore_stale(self._trace.frame)

    def step_done(self, frame: Frame, loop: Loop) -> None:
        trace = self._trace
        loss, trace.loss = trace.loss, None
        trace.wants_loss = self._collector.after_step(frame, loop, trace.journal.steps, loss)
        self.fit_step_done(frame, loop)

    def fit_step_done(self, frame: Frame, loop: Loop) -> None:
        step, progress = self._trace.journal.steps, self._status.progress
        if progress.step_loop is not loop:
            if progress.step_loop is None:
                self._checkpointer.reserve_memory(frame)
                self._steering.first_step_done()
            progress.enter(frame, loop)
        self._monitor.note_step(step)
        self._status.visit_the_devices()
        self._steering.step_done(frame, loop)
        if step >= self._schedule.due_step:
            self._control.attention = True

    def fit_logged(self, values: Mapping[str, object]) -> None:
        self._collector.add(self._control.step, values)

    def fit_epoch_done(self, epochs: Loop) -> None:
        self._status.metrics.epochs.add(epochs.passes, self._control.step)
        self._steering.epoch_done(epochs)

    def fit_ends(self, frame: Frame, loop: Loop) -> None:
        self._status.note_completed(loop)
        self._steering.epoch_done(loop)

    def pass_done(self, frame: Frame, loop: Loop) -> None:
        step = self._control.step
        self._collector.after_pass(frame, loop, step)
        if not loop.is_over_phases:
            self._status.metrics.epochs.add(loop.passes, step)
        self._status.visit_the_devices()
        self._steering.epoch_done(loop)

    def training_ends(self, frame: Frame, loop: Loop, breaking_at: Site | None) -> None:
        if breaking_at is None:
            self._status.note_completed(loop)
        self._checkpointer.note_loop_end(frame, loop, breaking_at)

    def fetch_failed(self, frame: Frame, loop: Loop, undrawn: TrackedIterator, error: BaseException) -> None:
        """The weights are between two steps, so the work so far can be kept, unless other ranks have gone on."""
        if (
            self._control.step
            and self._ranks.size == 1
            and self._is_safe(frame, loop)
            and not isinstance(error, KeyboardInterrupt)
        ):
            self._status.note_position(frame, self._trace.waited)
            self._checkpointer.save_now(undrawn, repeat_pass=loop.is_inside)
            self.errors.note_saved(error)

    def error_leaves(self, frame: Frame, loop: Loop | None, error: Exception) -> None:
        if self._ranks.size == 1 and not self._trace.unwinding:
            self.errors.leaves(frame, loop, error)

    def safe_point(self, frame: Frame, loop: Loop) -> None:
        control = self._control
        if self._trace.unwinding:
            raise Stop
        self._steering.look_at_the_losses()
        if not self._is_safe(frame, loop):
            if control.wanted == "stop" and not self._trace.has_stepped:
                self._unwind()
            return
        control.attention = self._checkpointer.is_fresh = False
        if (trial := control.options.trial) and self._schedule.is_due(control.step):
            control.stop() if control.step >= trial[-1] else control.save()
            control.attention = False
        have_met = self._steering.meet(loop)
        if self._ranks.all_reach(loop) or have_met:
            self._act(frame)

    def release(self) -> None:
        self.errors.release()
        self._graphs.release()

    def _act(self, frame: Frame) -> None:
        control, ranks, wanted = self._control, self._ranks, set()
        is_epoch_due, self._steering.is_epoch_due = self._steering.is_epoch_due, False
        if ranks.any(control.wanted in ("pause", "stop") or control.saves_asked()):
            self._checkpointer.save_now()
            wanted = set(ranks.gather(control.wanted))
        elif ranks.any(self._steering.best.is_owed):
            self._checkpointer.save_the_best()
        elif not ranks.any(control.save_error) and (
            ranks.any(is_epoch_due) or (ranks.any(self._schedule.is_due(control.step)) and self._saver.is_free())
        ):
            self._checkpointer.save_periodic()
        if control.save_error and (failure := backends.failure_of(self._trace.registry.devices())):
            raise failure  # a pause would be of no use
        stops = "stop" in wanted
        if ranks.any(control.save_error and not control.is_forced) or ("pause" in wanted and not stops):
            if "pause" not in wanted:
                self._saver.wait()  # for the error that another rank has met
            self._status.clock.stop()
            self._status.update()
            stops = not self._pausing.hold(frame)
            self._schedule.restart(control.step)
        if stops:
            self._unwind()
        if ranks.any(control.wanted == "finish"):
            finishing.begin(self._trace)
            self._checkpointer.save_now()  # so that a crash does not lose the request
            control.save_error = None  # which would pause the run. The last checkpoint meets it too, and reports it
            control.note_finishing()

    def _unwind(self) -> NoReturn:
        self._status.update()
        self._trace.unwinding = self._control.attention = True
        raise Stop

    def _is_safe(self, frame: Frame, loop: Loop) -> bool:
        trace, control = self._trace, self._control
        if self._ranks.size > 1 and loop.role is not Role.STEP:
            return False  # the other ranks need not be in this loop at all
        if loop.role is Role.SIDE:
            if loop.has_lost_items or any(outer.role is Role.INNER for one in frame.stack() for outer in one.loops):
                return False
            is_slow = trace.has_stepped and control.wanted and time.monotonic() - control.wanted_since > _SLOW_SIDE_LOOP
            if trace.journal.work == loop.work and not (is_slow and loop.effects and not loop.effects.minor):
                return False
        return control.is_forced or not self._awaits_a_backward_pass(loop)

    def _awaits_a_backward_pass(self, loop: Loop) -> bool:
        trace, control = self._trace, self._control
        is_due = self._checkpointer.holds_graphs and self._schedule.is_due(control.step)
        if trace.roles.is_guessing or not (control.wanted or control.saves_asked() or is_due or self._ranks.size > 1):
            return False
        if self._ranks.size > 1:  # every rank has to give the same answer, whenever it was first asked
            has_skipped = loop.may_evaluate and loop.passes > 0 and trace.backwards == loop.pass_backwards
            return has_skipped and holds_a_graph(self._carried_objects())
        is_step = loop.role is Role.STEP
        may_evaluate = loop.role is Role.SIDE or (not is_step and trace.backwards > 0)
        return self._graphs.must_wait(self._carried_objects, is_in_a_step_loop=is_step, may_evaluate=may_evaluate)

    def _carried_objects(self) -> Iterator[object]:
        roots = carried_variables(self._trace, self._baseline)
        visits = self._trace.registry.reachable(
            roots, lambda value: kinds.is_optimizer_or_scheduler(value) or kinds.is_loader(value)
        )
        return (visit.value for visit in visits)
