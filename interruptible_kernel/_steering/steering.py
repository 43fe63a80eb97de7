"""Ties a run's steering to its steps and epochs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from .. import _log
from .._checkpoint.saver import Saver
from .._distributed.ranks import Ranks
from .._metrics.collector import MetricCollector
from .._metrics.history import MetricHistory
from .._source.sites import Site
from .._tracing.baseline import Baseline
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import Frame, Loop
from .._tracing.protocols import StatementWatcher
from .._tracing.trace import Trace
from . import settings
from .best import BestKeeper
from .divergence import DivergenceWatch
from .evaluations import Evaluations
from .tuning import Tuner

_WAIT_AT_A_STEP = 60.0  # seconds; ranks with unequal numbers of batches do not all come


class Steering:
    """Belongs to the training thread."""

    def __init__(
        self,
        trace: Trace,
        baseline: Baseline,
        saver: Saver,
        history: MetricHistory,
        collector: MetricCollector,
        ranks: Ranks,
        cells: Sequence[str],
    ) -> None:
        self.tuner = Tuner(trace, baseline, ranks)
        self.best = BestKeeper(trace, baseline, saver, history, is_alone=ranks.size == 1)
        self.is_epoch_due = False
        self._trace, self._baseline, self._saver, self._cells = trace, baseline, saver, cells
        self._control, self._options, self._history, self._ranks = trace.control, trace.control.options, history, ranks
        self._evaluations: Evaluations | None = None
        self._epoch_ended_at, self._logs = -1, False
        # Only the first rank knows of a better figure, so all meet wherever there may be one.
        self._meets_for_the_best = ranks.size > 1 and self._options.best is not None
        self._meets_each_step: dict[Site, bool] = {}
        self._waits_for, self._has_seen_nan = 0.0, False
        watch = DivergenceWatch(trace.control, history, saver)
        history.on_loss, saver.on_written = watch.see, watch.checkpoint_written
        collector.observer, collector.wants, collector.rate_factors = self._see, self._wants, self.tuner.rate_factors
        collector.finder, self._collector = self._find, collector

    def watcher(
        self, other: StatementWatcher | None = None, save_before: Callable[[Site], None] | None = None
    ) -> StatementWatcher | None:
        self._evaluations = (
            Evaluations(self._trace, self.best, self._collector, other, save_before) if self.best.is_active else None
        )
        return self._evaluations or other

    def first_step_done(self) -> None:
        self.record_settings()
        if self._options.every.epochs and sum(len(frame.loops) for frame in self._trace.frame.stack()) == 1:
            self._saver.schedule.fall_back_on_time(self._control.step)
            self._control.tell("This loop has no epochs for `--every`, so a checkpoint is written each minute.")

    def step_done(self, frame: Frame, loop: Loop) -> None:
        self.tuner.step_done()
        if self._meets_for_the_best and self._may_evaluate(frame, loop):
            self._waits_for, self._control.attention = _WAIT_AT_A_STEP, True

    def epoch_done(self, loop: Loop) -> None:
        """Also called for the loops round the epochs, and for passes that have not trained."""
        has_trained, self._epoch_ended_at = self._control.step not in (0, self._epoch_ended_at), self._control.step
        goal = self.best.goal
        is_unbound = goal and not isinstance(self._trace.frame, FitFrame) and goal.metric not in loop.site.all_binds
        self.best.epoch_done(is_overdue=bool(is_unbound) and has_trained and loop.passes > 1 and not self._logs)
        if has_trained and (epochs := self._options.every.epochs) and not loop.passes % epochs:
            self.is_epoch_due = True
        if self.is_epoch_due or self._meets_for_the_best:
            self._waits_for, self._control.attention = math.inf, True

    def look_at_the_losses(self) -> None:
        """At a safe point, so that `--on-nan pause` need not wait for the monitor."""
        if self._has_seen_nan:
            self._has_seen_nan = False
            self._history.drain()

    def meet(self, loop: Loop) -> bool:
        """At a safe point: whether all ranks have come here for a reason of ours."""
        timeout, self._waits_for = self._waits_for, 0.0
        have_met = bool(timeout) and self._ranks.meet(loop, timeout)
        if timeout and not have_met:
            self._meets_each_step[loop.site] = False
        return have_met

    def logged(self) -> None:
        self._logs = True
        if self._evaluations:
            self._evaluations.logged()

    def take_request(self) -> None:
        has_changes = bool(self._control.changes)
        self.tuner.take_request()
        self._saver.note_a_request()
        if has_changes:
            self.record_settings()

    def record_settings(self) -> None:
        with _log.ignoring(Exception, "listing settings, which are only shown"):
            found = settings.of_the_run(self._trace, self._baseline, self._cells)
            own = self.tuner.settings()
            self._saver.record_settings({**own, **{name: value for name, value in found.items() if name not in own}})

    def release(self) -> None:
        self.tuner.release()
        self._history.on_loss = self._saver.on_written = self._evaluations = None

    def _wants(self, name: str) -> bool:
        return self._options.pauses_on_nan or self.best.wants(name)

    def _see(self, name: str, value: float | torch.Tensor, is_each_step: bool | None) -> None:
        self.best.see(name, value, is_each_step)
        if self._options.pauses_on_nan and type(value) is float and not math.isfinite(value):
            self._has_seen_nan = self._control.attention = True

    def _find(self, name: str, value: float | torch.Tensor, is_current: bool) -> bool:
        """A figure from a tap. By default, one that a loop has a name for comes first."""
        best = self.best
        if not (best.is_active and best.wants(name)) or (
            not best.goal and any(map(best.wants, self._collector.own_names))
        ):
            return False
        if is_current or name.startswith("train_"):
            best.see(name, value, None if self._trace.step and name.startswith("train_") else False)
            self.logged()
        elif best.goal:
            best.miss(name, float(value))
        return best.goal is not None

    def _may_evaluate(self, frame: Frame, loop: Loop) -> bool:
        if loop.site not in self._meets_each_step:
            name = self._options.best.metric if self._options.best else ""
            body = frame.scope.sites[loop.site.index + 1 : loop.site.last + 1]
            is_the_only_loop = sum(len(one.loops) for one in frame.stack()) == 1
            self._meets_each_step[loop.site] = is_the_only_loop or any(
                name in site.text and self.best.is_an_evaluation(name, site) for site in body
            )
        return self._meets_each_step[loop.site]
