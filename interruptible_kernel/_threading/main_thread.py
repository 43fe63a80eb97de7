"""Has the main thread make a call, whether it waits in a cell, runs another, or is idle.

Only a signal reaches it in all three states. SIGURG is used, which nothing else wants and which is ignored by default.
"""

from __future__ import annotations

import contextlib
import queue
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .._patches import replace_handler

_Result = TypeVar("_Result")
_pending: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


def listen() -> contextlib.ExitStack:
    """Does nothing outside the main thread, or where there are no such signals. Close the result with `post`."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return contextlib.ExitStack()
    return replace_handler(signal.SIGURG, _make_the_calls)


def is_listening() -> bool:
    return sys.platform != "win32" and signal.getsignal(signal.SIGURG) is _make_the_calls


def post(function: Callable[[], _Result]) -> Future[_Result]:
    result: Future[_Result] = Future()

    def make_the_call() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    _pending.put(make_the_call)
    if sys.platform != "win32":
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
    return result


def call(function: Callable[[], _Result]) -> _Result:
    """Handlers of signals that arrived earlier have run by the time that it returns."""
    result = post(function)
    while not result.done():
        with contextlib.suppress(TimeoutError):
            result.exception(0.05)  # in slices, so that an exception sent to this thread is raised
    return result.result()


def _make_the_calls(number: int, frame: object) -> None:
    while True:
        try:
            function = _pending.get_nowait()
        except queue.Empty:
            return
        function()
