"""Turns the running cell into the `Status` that the panel shows."""

from __future__ import annotations

import dataclasses
import math

from .. import _log
from .._control.control import Control
from .._control.status import Bar, Curve
from .._control.threads import new_lock
from .._devices import backends
from .._health.resources import Resources
from .._metrics.history import MetricHistory
from .._metrics.progress import Clock, Progress
from .._tracing.frames import Frame, Loop
from .._tracing.trace import Trace


class StatusUpdater:
    """The training thread and the monitor both call it. Its lock guards `progress` and the control's `latest`."""

    def __init__(self, control: Control, trace: Trace, metrics: MetricHistory) -> None:
        self.metrics, self.clock, self.progress = metrics, Clock(), Progress()
        self._control, self._trace = control, trace
        self._lock = new_lock()
        self._gpu: tuple[int, int] | None = None
        self._wants_memory, self._has_devices = True, False

    def visit_the_devices(self) -> None:
        """The training thread reads there what the monitor must not. It is called for each step, and never waits."""
        metrics, pauses_on_nan = self.metrics, self._control.options.pauses_on_nan
        if metrics.is_held_up or (pauses_on_nan and self._has_devices):
            arrived = metrics.fetch()
            if pauses_on_nan and not all(math.isfinite(value) for _, _, value in arrived):
                metrics.drain(waits=False)
        if self._wants_memory:
            self._wants_memory, self._has_devices = False, bool(backends.started())
            with _log.ignoring(RuntimeError, "reading how much of a device's memory is in use"):
                self._gpu = backends.memory()

    def update(self, *, with_curves: bool = True) -> None:
        trace, progress, metrics = self._trace, self.progress, self.metrics
        metrics.drain()
        with self._lock:
            if trace.replay is None and not trace.unwinding:
                self.note_position(trace.frame, trace.waited + sum(draws.waited for draws in trace.iterators.all()))
            self._control.latest = dataclasses.replace(
                self._control.latest,
                bars=progress.bars,
                rate=progress.rate,
                remaining=progress.remaining,
                waiting_share=progress.waiting_share,
                elapsed=self.clock.elapsed,
                curves=metrics.curves() if with_curves else self._control.latest.curves,
                saved_at=tuple(metrics.saved_at),
                resumed_at=tuple(metrics.resumed_at),
                epochs=metrics.epochs.marks,
            )

    def note_position(self, frame: Frame, waited: float) -> None:
        with self._lock:
            self.progress.update(frame, self._control.step, waited, self.clock.elapsed)

    def go_on_from(self, elapsed: float, began: float) -> None:
        """Take over a checkpoint's clock. What was measured by this run's own would not fit with it."""
        with self._lock:
            self.clock.before, self.clock.began = elapsed, began
            self.clock.start()
            self.progress.forget_the_pace()

    def note_completed(self, loop: Loop) -> None:
        with self._lock:
            self.progress.complete(loop)

    def show_bars(self, *bars: Bar) -> None:
        with self._lock:
            self.progress.bars = bars

    def show_abandoned(self, curves: tuple[Curve, ...]) -> None:
        with self._lock:
            self._control.latest = dataclasses.replace(self._control.latest, abandoned=curves)

    def note_resources(self, used: Resources) -> None:
        used, self._wants_memory = dataclasses.replace(used, gpu=self._gpu), True
        with self._lock:
            self._control.latest = dataclasses.replace(self._control.latest, resources=used)
