"""Brings all ranks to the same safe point, with no communication on the steps in between.

Any rank may propose a stop. On each, a thread then names the next safe point that its rank has not passed, and the
furthest is chosen. So no rank is beyond it, and none that is behind lacks a partner for its collectives.

Ranks with unequal numbers of batches may never share that point. A proposal that not all of them reach in time is
dropped, and made again with twice the time.
"""

from __future__ import annotations

import itertools
import threading

from .. import _log
from .._control.control import Control
from .._control.schedule import Schedule
from .._control.status import State
from .._errors import TrainingError
from .._tracing.frames import Loop
from .._tracing.trace import Trace
from .store import RankStore

Place = tuple[int, int]  # which training loop, and after how many of its passes
_FIRST_TIMEOUT = 3.0  # seconds


class StopConsensus:
    """Its thread writes `_place` while `_is_proposed` is set; the training thread clears both once it is there."""

    def __init__(self, store: RankStore, control: Control, trace: Trace, schedule: Schedule) -> None:
        self._store, self._control, self._trace, self._schedule = store, control, trace, schedule
        self._is_proposed = False
        self._place: Place | None = None
        self._number = 0
        self._timeout = _FIRST_TIMEOUT
        self._steps_agree = True
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="train-consensus", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join()

    def all_reach(self, loop: Loop) -> bool:
        step = self._control.step
        if self._steps_agree and step >= self._schedule.due_step and not self._is_at_the_place(loop):
            # Every rank counts to this step by itself.
            self._steps_agree = self._wait_for_all(f"step/{step}")
            return self._steps_agree
        if not self._is_at_the_place(loop):
            return False
        have_all_come = self._wait_for_all(f"stop/{self._number}")
        self._place, self._is_proposed = None, False
        return have_all_come

    def _is_at_the_place(self, loop: Loop) -> bool:
        if not self._is_proposed:
            return False
        self._control.attention = True
        self._store.wait_until(lambda: self._place)
        assert self._place
        return (loop.ordinal, loop.passes) >= self._place

    def _wait_for_all(self, name: str) -> bool:
        keys, verdict = self._store.keys, f"{name}/verdict"
        if keys.add(name, 1) == self._store.size:
            self._store.decide(verdict, b"met")
        self._store.wait_until(lambda: keys.check([verdict]), self._timeout)
        have_all_come = self._store.decide(verdict, b"off") == b"met"
        self._timeout = _FIRST_TIMEOUT if have_all_come else 2 * self._timeout
        return have_all_come

    def _listen(self) -> None:
        # The training thread meets the same failure, and reports it.
        with _log.ignoring((TrainingError, RuntimeError), "listening for a proposal to stop"):
            for number in itertools.count(1):
                while self._is_proposed or not self._has_a_proposal(f"proposal/{number}"):
                    if self._is_closed.wait(self._store.interval):
                        return
                self._number, self._is_proposed = number, True
                self._control.attention = True
                self._place = max(self._store.gather(self._next_place(), "places"))

    def _has_a_proposal(self, key: str) -> bool:
        control = self._control
        is_due = self._schedule.is_due(control.step if not self._steps_agree and self._store.rank == 0 else -1)
        has_cause = control.wanted or control.saves_asked() or control.save_error or is_due
        if has_cause and control.state is State.running and control.activity in ("", "stalled"):
            self._store.keys.set(key, "")
        return bool(self._store.keys.check([key]))

    def _next_place(self) -> Place:
        """`attention` is set, so the training thread passes no further safe point. The order of the reads matters."""
        opened, loop = self._trace.training_loops, self._trace.step
        if loop is None:
            return opened + 1, 0
        is_inside = loop.is_inside
        return loop.ordinal, loop.passes + (not is_inside)
