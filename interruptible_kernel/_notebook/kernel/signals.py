"""Turns interrupts, SIGTERM and a kernel's shutdown into requests to the live run.

ipykernel installs Python's default SIGINT handler round each message, and between messages puts back whatever it
holds in `saved_sigint_handler`. So the idle handler goes there, the waiting cell installs its own, and any other
cell keeps the default. A cell that starts or resumes a run keeps the idle handler until then, because IPython
swallows a KeyboardInterrupt in its hooks, and ipykernel sends no reply after one in its own code.

Forked children inherit handlers, hence the checks of the process id.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ..._control import runs
from ..._control.status import State
from ..._patches import replace_attribute, replace_handler

_BURST = 2.0  # seconds after a waiting cell's end in which further interrupts are taken to be meant for it
_SHUTDOWN_TIME = 4.5  # Jupyter kills a kernel 5 s after asking it to shut down
_TERMINATION_TIME = 60.0
_WAKE_EVERY = 250  # milliseconds
_RUNS_OR_WAITS = re.compile(r"\s*(%%train\s|%train +(resume|wait)\b.*\s*\Z)")


class Signals:
    """The handlers, which all run in the main thread."""

    def __init__(self, shell: InteractiveShell, undo: contextlib.ExitStack, on_leaving: Callable[[], None]) -> None:
        """`on_leaving` is called as the kernel ends, once a live run has been saved."""
        self._process, self._on_leaving = os.getpid(), on_leaving
        self._late_handler = contextlib.ExitStack()
        self._kernel = kernel = getattr(shell, "kernel", None)
        self._interrupted: object = None  # the request that was the latest when the idle handler last ran
        if hasattr(kernel, "saved_sigint_handler"):
            self._handle_when_idle(kernel, undo)
            if sys.platform == "win32" and threading.current_thread() is threading.main_thread():
                _keep_waking(undo)
        if kernel is not None:
            undo.enter_context(replace_attribute(kernel, "do_shutdown", self._saving_first(kernel.do_shutdown)))
        if threading.current_thread() is threading.main_thread():
            self._handle_termination(undo)
        atexit.register(self._leave, _TERMINATION_TIME)
        undo.callback(atexit.unregister, self._leave)
        shell.events.register("pre_execute", self._remove_late_handler)
        undo.callback(shell.events.unregister, "pre_execute", self._remove_late_handler)

    @contextlib.contextmanager
    def caught(self, on_interrupt: Callable[[], None]) -> Iterator[None]:
        """While a cell waits. After an interrupt the handler stays a moment, so that a burst cannot break the reply."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._remove_late_handler()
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

        previous = signal.getsignal(signal.SIGINT)
        patch = replace_handler(signal.SIGINT, handle)
        try:
            if self._interrupted and self._interrupted is self._request():
                self._interrupted = None
                handle(signal.SIGINT, None)
            yield
        finally:
            ended, self._late_handler = time.monotonic(), patch
            if not was_used:
                self._remove_late_handler()

    def _remove_late_handler(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._late_handler.close()

    def _request(self) -> Any:
        return self._kernel.get_parent("shell") if self._kernel else {}

    def _handle_when_idle(self, kernel: Any, undo: contextlib.ExitStack) -> None:
        def handle(number: int, frame: FrameType | None) -> None:
            if os.getpid() == self._process:
                self._interrupted = self._request()
                if run := runs.live():
                    run._runner.interrupt()

        def before_a_request() -> None:
            code = self._request().get("content", {}).get("code")
            if not (isinstance(code, str) and _RUNS_OR_WAITS.match(code) and signal.getsignal(signal.SIGINT) is handle):
                allow_interrupts()

        allow_interrupts = kernel.pre_handler_hook
        undo.enter_context(replace_attribute(kernel, "pre_handler_hook", before_a_request))
        undo.enter_context(replace_attribute(kernel, "saved_sigint_handler", handle))

    def _handle_termination(self, undo: contextlib.ExitStack) -> None:
        def handle(number: int, frame: FrameType | None) -> None:
            self._leave(_TERMINATION_TIME)
            if callable(previous):
                previous(number, frame)
            elif previous != signal.SIG_IGN:
                replace_handler(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)

        previous = signal.getsignal(signal.SIGTERM)
        undo.enter_context(replace_handler(signal.SIGTERM, handle))

    def _saving_first(self, shut_down: Callable[..., object]) -> Callable[..., object]:
        def do_shutdown(restart: bool) -> object:
            self._leave(_SHUTDOWN_TIME)
            return shut_down(restart)

        return do_shutdown

    def _leave(self, seconds: float) -> None:
        if os.getpid() != self._process:
            return
        deadline = time.monotonic() + seconds
        if (run := runs.live()) and run.state in (State.running, State.paused):
            run._runner.leave(seconds)
            self._on_leaving()
        for mirror in filter(None, (run._control.mirror for run in runs.all_runs())):
            mirror.wait(lambda: time.monotonic() > deadline or mirror.is_stuck())  # noqa: B023


def _keep_waking(undo: contextlib.ExitStack) -> None:
    """On Windows an interrupt does not wake an idle ipykernel 6, whose handler would wait for the next message."""
    from tornado.ioloop import PeriodicCallback

    waking = PeriodicCallback(lambda: None, _WAKE_EVERY)
    waking.start()
    undo.callback(waking.stop)
