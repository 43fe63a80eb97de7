"""Brings all ranks to the same safe point, with no communication on the steps in between.

Any rank may call a meeting. On each, a thread then names the next safe point that its rank has not passed, and
the furthest is chosen. So no rank is beyond it, and none that is behind lacks a partner for its collectives.
Ranks with unequal numbers of batches may never share that point: a meeting that does not fill up is called off,
and called again.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import TYPE_CHECKING

from .._errors import TrainingError
from .._run.frames import Loop
from .._run.status import State

if TYPE_CHECKING:
    from .._run.session import Session
    from .group import Group

Place = tuple[int, int]  # which training loop, and after how many of its passes
_FIRST_PATIENCE = 3.0  # seconds; doubled whenever a meeting is called off


class Meetings:
    def __init__(self, group: Group, session: Session) -> None:
        self._group, self._session = group, session
        self._is_called = False
        self._place: Place | None = None
        self._number = 0
        self._patience = _FIRST_PATIENCE
        self._steps_agree = True
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="train-meetings", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join()

    def meet(self, loop: Loop) -> bool:
        """The session has just lowered its flag."""
        session, has_met = self._session, False
        if self._steps_agree and session.step >= session.saver.due_step and not self._is_at_the_place(loop):
            # Every rank counts to this step by itself.
            has_met = self._steps_agree = self._assemble(f"step/{session.step}")
            return has_met
        if self._is_at_the_place(loop):
            has_met = self._assemble(f"meeting/{self._number}")
            self._place, self._is_called = None, False
        return has_met

    def _is_at_the_place(self, loop: Loop) -> bool:
        if not self._is_called:
            return False
        self._session.attention = True
        self._group.wait_until(lambda: self._place)
        assert self._place
        return (loop.ordinal, loop.passes) >= self._place

    def _assemble(self, name: str) -> bool:
        store, verdict = self._group.store, f"{name}/verdict"
        if store.add(name, 1) == self._group.size:
            store.compare_set(verdict, "", "met")
        self._group.wait_until(lambda: store.check([verdict]), self._patience)
        has_met = bool(store.compare_set(verdict, "", "off") == b"met")
        self._patience = _FIRST_PATIENCE if has_met else 2 * self._patience
        return has_met

    def _listen(self) -> None:
        group = self._group
        with contextlib.suppress(TrainingError, RuntimeError):  # the training thread finds out by itself
            for number in itertools.count(1):
                while self._is_called or not self._is_there_a_call(f"call/{number}"):
                    if self._is_closed.wait(group.interval):
                        return
                self._number, self._is_called = number, True
                self._session.attention = True
                self._place = max(group.gather(self._next_place(), "meetings"))

    def _is_there_a_call(self, key: str) -> bool:
        session = self._session
        is_due = session.saver.is_due(session.step if not self._steps_agree and self._group.is_leader else -1)
        has_business = session.wanted or session.saves_asked() or session.save_error or is_due
        if has_business and session.state is State.running and session.activity in ("", "stalled"):
            self._group.store.set(key, "")
        return bool(self._group.store.check([key]))

    def _next_place(self) -> Place:
        """The flag is up, so the training thread passes no further safe point. The order of these reads matters."""
        tracer = self._session.tracer
        opened, loop = tracer.training_loops, tracer.step
        if loop is None:
            return opened + 1, 0
        is_inside = loop.is_inside
        return loop.ordinal, loop.passes + (not is_inside)
