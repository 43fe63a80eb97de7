"""Passes `input()` from the training thread to the waiting cell, which alone has a place for the answer."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from ..._errors import TrainingError
from .output import Route


class Questions:
    """The training thread asks, and the main thread answers."""

    def __init__(self) -> None:
        self.is_waiting = self.is_asking = False  # set by the main thread
        self._pending: queue.SimpleQueue[tuple[Callable[[], str], Future[str], Route]] = queue.SimpleQueue()

    def ask(self, question: Callable[[], str], route: Route) -> str:
        answer: Future[str] = Future()
        self._pending.put((question, answer, route))
        asked = time.monotonic()
        while self.is_waiting or time.monotonic() - asked < 0.5:
            with contextlib.suppress(TimeoutError):
                return answer.result(0.05)
        if answer.cancel():
            raise TrainingError(
                "`input()` needs a cell that waits, and this run is in the background. Drop `--background`."
            )
        return answer.result()

    def answer(self) -> None:
        while not self._pending.empty() and threading.current_thread() is threading.main_thread():
            question, answer, route = self._pending.get()
            if not answer.set_running_or_notify_cancel():
                continue
            route.flush()
            try:
                self.is_asking = True
                answer.set_result(question())
            except BaseException as error:
                answer.set_exception(error)
            finally:
                self.is_asking = False
