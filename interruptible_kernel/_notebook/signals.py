"""Turns interrupts, SIGTERM and a kernel's shutdown into requests to the live run.

ipykernel installs Python's default SIGINT handler round each message, and between messages puts back whatever it
holds in `saved_sigint_handler`. So the idle handler goes there, the waiting cell installs its own, and any other
cell keeps the default. Forked children inherit handlers, hence the checks of the process id.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .._patches import replace_attribute
from .._run import registry
from .._run.status import State

_BURST = 2.0  # seconds after a waiting cell's end in which further interrupts are taken to be meant for it
_SHUTDOWN_TIME = 4.5  # Jupyter kills a kernel 5 s after asking it to shut down
_TERMINATION_TIME = 60.0


class Signals:
    def __init__(self, shell: Any, undo: contextlib.ExitStack) -> None:
        self._process = os.getpid()
        self._lingering: tuple[Any, Any] | None = None
        kernel = getattr(shell, "kernel", None)
        if hasattr(kernel, "saved_sigint_handler"):
            self._handle_when_idle(kernel, undo)
        if kernel is not None:
            undo.enter_context(replace_attribute(kernel, "do_shutdown", self._saving_first(kernel.do_shutdown)))
        if threading.current_thread() is threading.main_thread():
            self._handle_termination(undo)
        atexit.register(self._leave, _TERMINATION_TIME)
        undo.callback(atexit.unregister, self._leave)
        shell.events.register("pre_execute", self._stop_lingering)
        undo.callback(shell.events.unregister, "pre_execute", self._stop_lingering)

    @contextlib.contextmanager
    def caught(self, on_interrupt: Callable[[], None]) -> Iterator[None]:
        """While a cell waits. After an interrupt the handler stays a moment, so that a burst cannot break the reply."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._stop_lingering()
        ended, was_used = None, False

        def handle(number: int, frame: FrameType | None) -> None:
            nonlocal was_used
            if os.getpid() != self._process:
                return
            if ended is None:
                was_used = True
                on_interrupt()
            elif time.monotonic() - ended > _BURST and callable(previous):
                previous(number, frame)

        previous = signal.signal(signal.SIGINT, handle)
        try:
            yield
        finally:
            ended, self._lingering = time.monotonic(), (handle, previous)
            if not was_used:
                self._stop_lingering()

    def _stop_lingering(self) -> None:
        if self._lingering and threading.current_thread() is threading.main_thread():
            (ours, previous), self._lingering = self._lingering, None
            if signal.getsignal(signal.SIGINT) is ours:
                signal.signal(signal.SIGINT, previous)

    def _handle_when_idle(self, kernel: Any, undo: contextlib.ExitStack) -> None:
        previous = kernel.saved_sigint_handler

        def handle(number: int, frame: FrameType | None) -> None:
            if os.getpid() == self._process and (run := registry.live()):
                run._control.interrupt()

        def put_back() -> None:
            if kernel.saved_sigint_handler is handle:
                kernel.saved_sigint_handler = previous

        kernel.saved_sigint_handler = handle
        undo.callback(put_back)

    def _handle_termination(self, undo: contextlib.ExitStack) -> None:
        def handle(number: int, frame: FrameType | None) -> None:
            self._leave(_TERMINATION_TIME)
            if callable(previous):
                previous(number, frame)
            elif previous != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)

        previous = signal.signal(signal.SIGTERM, handle)
        undo.callback(lambda: signal.getsignal(signal.SIGTERM) is handle and signal.signal(signal.SIGTERM, previous))

    def _saving_first(self, shut_down: Callable[..., Any]) -> Callable[..., Any]:
        def do_shutdown(restart: bool) -> Any:
            self._leave(_SHUTDOWN_TIME)
            return shut_down(restart)

        return do_shutdown

    def _leave(self, seconds: float) -> None:
        if os.getpid() == self._process and (run := registry.live()) and run.state in (State.running, State.paused):
            run._control.leave(seconds)
