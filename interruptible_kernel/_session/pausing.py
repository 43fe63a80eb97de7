"""A paused run: the training thread waits here, and saves when asked, until it is to go on or to stop."""

from __future__ import annotations

from .. import _log
from .._control import summaries
from .._control.status import State
from .._distributed.ranks import Ranks
from .._metrics.progress import Clock
from .._tracing.baseline import Baseline
from .._tracing.endings.resizing import Resizing
from .._tracing.frames import Frame
from .._tracing.trace import Trace
from .checkpointer import Checkpointer
from .pause_guard import LOST, PauseGuard


class Pausing:
    """Rank zero takes the requests, and the other ranks follow it."""

    def __init__(
        self, trace: Trace, baseline: Baseline, checkpointer: Checkpointer, clock: Clock, ranks: Ranks
    ) -> None:
        self._control, self._trace, self._baseline = trace.control, trace, baseline
        self._checkpointer, self._clock, self._ranks = checkpointer, clock, ranks
        self._resizing: Resizing | None = None

    def hold(self, frame: Frame) -> bool:
        """Return whether the run goes on."""
        control = self._control
        guard = self._new_guard(frame)
        self._watch_the_lengths()
        with control.lock:
            if control.save_error:
                control.wanted = ""
            control.enter(State.paused, summaries.paused(control))
        goes_on = stops = False
        while not (goes_on or stops):
            saves, goes_on, stops = self._ranks.first(self._next_request(guard))
            if saves:
                self._release(guard)
                self._watch_the_lengths()  # before the save, whose end lets the next cell run
                self._checkpointer.save_now()
                guard = self._new_guard(frame)
        if goes_on:
            if not self._ranks.is_rank_zero:
                control.enter(State.running)
            control.resumed()
            self._release(guard)
            self._trace.roles.forget()
            self._clock.start()
            control.save_error = None
        self._resizing = self._trace.lengths = None
        return goes_on

    def _next_request(self, guard: PauseGuard) -> tuple[bool, bool, bool]:
        """Whether to save, to go on and to stop."""
        control = self._control
        if not self._ranks.is_rank_zero:
            return False, False, False
        control.wait_for(lambda: control.state is not State.paused or control.wanted or control.saves_asked())
        self._baseline.note_edits(guard.rebound())
        with control.lock:
            goes_on = control.state is State.running
            stops = not goes_on and bool(control.wanted)
        has_changed = (
            stops and not control.is_forced and (guard.is_tuned() or (control.save_error and not guard.rebound()))
        )
        return bool(control.saves_asked() or has_changed), goes_on, stops

    def _new_guard(self, frame: Frame) -> PauseGuard:
        self._checkpointer.steering.tuner.pause_begins()
        return PauseGuard(self._baseline.roots(frame), self._baseline.own_names, self._trace.registry, self._trace.rng)

    def _watch_the_lengths(self) -> None:
        with _log.ignoring(Exception, "reading what the loops' lengths come from"):  # which must not cost the pause
            self._resizing = self._trace.lengths = Resizing(self._trace, self._baseline)

    def _release(self, guard: PauseGuard) -> None:
        self._checkpointer.steering.tuner.pause_ends()
        for message in guard.release():
            if message is LOST:
                self._control.resumed([f"{LOST.rstrip('.')}. Evaluate a copy of the model during a pause"])
            self._control.tell(message, is_warning=True)
        resizing, self._resizing = self._resizing, None
        if resizing:
            resizing.apply()
