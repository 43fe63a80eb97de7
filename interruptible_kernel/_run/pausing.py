"""A paused run: the training thread waits here, and saves when asked, until it is to go on or to stop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .frames import Frame
from .hold import LOST, Hold, is_put_back
from .status import State

if TYPE_CHECKING:
    from .session import Session


class Pausing:
    def __init__(self, session: Session) -> None:
        self._session = session

    def hold(self, frame: Frame) -> bool:
        """Return whether the run goes on."""
        session = self._session
        session.clock.stop()
        session.look()
        hold = self._new_hold(frame)
        with session.lock:
            if session.save_error:
                session.wanted = ""
            session.enter(State.paused, session.ending.paused())
        goes_on = stops = False
        while not (goes_on or stops):
            saves, goes_on, stops = session.team.first(self._next_request(hold))
            if saves:
                self._release(hold)
                session.save_now()
                hold = self._new_hold(frame)
        if goes_on:
            if not session.team.is_leader:
                session.enter(State.running)
            session.resumed()
            self._release(hold)
            session.clock.start()
            session.save_error = None
            session.saver.schedule(session.step, 0.0)
        return goes_on

    def variables_in_use(self) -> dict[str, bool]:
        baseline = self._session.baseline
        return {name: is_put_back(name, self._own_names()) for name in baseline.names | baseline.globals}

    def roots(self, frame: Frame) -> dict[str, Any]:
        namespace = self._session.marks.namespace
        roots = {name: namespace[name] for name in self.variables_in_use() if name in namespace}
        for depth, open_frame in enumerate(frame.stack()[1:]):
            roots |= {f"{depth} {name}": value for name, value in open_frame.variables().items()}
        return roots

    def _next_request(self, hold: Hold) -> tuple[bool, bool, bool]:
        """Whether to save, to go on and to stop. The leader decides for all."""
        session = self._session
        if not session.team.is_leader:
            return False, False, False
        session.wait_for(lambda: session.state is not State.paused or session.wanted or session.saves_asked())
        with session.lock:
            goes_on = session.state is State.running
            stops = not goes_on and bool(session.wanted)
        has_news = stops and not session.is_forced and (hold.is_tuned() or (session.save_error and not hold.rebound()))
        return bool(session.saves_asked() or has_news), goes_on, stops

    def _new_hold(self, frame: Frame) -> Hold:
        return Hold(self.roots(frame), self._own_names(), self._session.marks, self._session.tracer.chance)

    def _own_names(self) -> frozenset[str]:
        return self._session.scope.loop_binds | self._session.baseline.assigned_by_functions

    def _release(self, hold: Hold) -> None:
        for message in hold.release():
            if message is LOST:
                self._session.resumed([f"{LOST.rstrip('.')}. Evaluate a copy of the model during a pause"])
            self._session.tell(message, is_warning=True)
