"""Keeps a dead loader worker from raising an error in code that has nothing to do with it.

torch's SIGCHLD handler raises in the main thread: in whichever cell is running, or in an idle kernel's event
loop, which ends it for good. A loop that waits for the dead worker finds out by itself.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import traceback
from types import FrameType

from .._patches import replace_handler


class WorkerDeaths:
    """Collects torch's messages about dead workers, in the main thread."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.messages: list[str] = []
        self._undo, self._process = undo, os.getpid()
        self._is_installed = False

    def guard(self) -> None:
        """Call often: there is nothing to do until the user has imported torch."""
        handling = sys.modules.get("torch.utils.data._utils.signal_handling")
        is_possible = threading.current_thread() is threading.main_thread()
        if self._is_installed or not is_possible or not hasattr(handling, "_set_SIGCHLD_handler"):
            return
        self._is_installed = True
        handling._set_SIGCHLD_handler()  # type: ignore[union-attr]
        if sys.platform != "win32":
            self._wrap(signal.SIGCHLD)

    def _wrap(self, child_signal: int) -> None:
        torchs = signal.getsignal(child_signal)

        def handle(number: int, frame: FrameType | None) -> None:
            try:
                if callable(torchs):
                    torchs(number, frame)
            except RuntimeError as error:
                if os.getpid() != self._process or _is_waiting_for(str(error), frame):
                    raise
                self.messages.append(str(error).strip())

        self._undo.enter_context(replace_handler(child_signal, handle))


def _is_waiting_for(message: str, frame: FrameType | None) -> bool:
    callers = [caller for caller, _ in traceback.walk_stack(frame)] if frame else []
    iterators = [caller.f_locals.get("self") for caller in callers if caller.f_code.co_name == "_try_get_data"]
    return any(
        f"(pid {worker.pid})" in message for iterator in iterators for worker in getattr(iterator, "_workers", ())
    )
