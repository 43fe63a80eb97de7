"""Lets the cell handle signals, as in a time-out by SIGALRM.

Python installs and runs handlers only in the main thread. So that thread does both, and what a handler raises is sent
on to the training thread. It arrives at the next line of Python. Sleeping and waiting for a subprocess are cut into
slices for that; any other call that blocks has to return first, and the user is told if one does not.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .. import _log
from .._control import threads
from .._control.control import Control
from .._control.status import State
from .._health import stacks
from .._owner import is_our_file, is_user_file
from .._patches import Handler, replace_attribute
from . import main_thread

_SLICE = 0.01  # seconds
_LATE_AFTER = 2.0
_TIMERS = ("SIGALRM", "SIGVTALRM", "SIGPROF")
_SENDERS = [(signal, "alarm"), (signal, "setitimer"), (signal, "raise_signal"), (os, "kill")]


class SignalHandlers:
    """Made in the training thread."""

    def __init__(self, control: Control) -> None:
        self._control, self._thread, self._process = control, threading.current_thread(), os.getpid()
        self._install, self._get = signal.signal, signal.getsignal
        self._undo = contextlib.ExitStack()
        self._numbers: set[int] = set()
        self._told: set[str] = set()
        self._is_over = False

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        with self._undo:
            self._replace(signal, "signal", self._signal)
            for owner, name in _SENDERS if main_thread.is_listening() else ():
                self._replace(owner, name, self._send)
            for number in signal.valid_signals() - {signal.SIGINT} if main_thread.is_listening() else ():
                if _is_users(self._get(number)):
                    self._signal(self._install, number, self._get(number))
            try:
                yield
            finally:
                with self._control.lock:
                    self._is_over = True
                    _log.users_own.clear()
                if self._numbers:
                    main_thread.post(self._hand_back)

    def _replace(self, owner: object, name: str, replacement: Callable[..., object]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*arguments: object, **keywords: object) -> object:
            is_ours = threading.current_thread() is self._thread and os.getpid() == self._process and not self._is_over
            return replacement(original, *arguments, **keywords) if is_ours else original(*arguments, **keywords)

        self._undo.enter_context(replace_attribute(owner, name, patched))

    def _signal(self, install: Callable[[int, Handler], Handler], signalnum: int, handler: Handler) -> Handler:
        """An interrupt stays the run's own, and so does SIGTERM unless the user wants it."""
        number, current = signalnum, self._get(signalnum)
        is_taken = number == signal.SIGINT or number == getattr(signal, "SIGCHLD", None)
        is_taken |= number == signal.SIGTERM and not (_is_users(handler) or number in self._numbers)
        if is_taken or not main_thread.is_listening():
            if _is_users(handler) and number == signal.SIGINT:
                self._tell("Your SIGINT handler is not used: an interrupt pauses the run, and checkpoints it.")
            elif _is_users(handler):
                self._tell(f"Your handler for signal {number} is not used: a thread cannot install it here.")
            return current
        if not self._numbers:
            self._replace(time, "sleep", _sleep)
            self._replace(subprocess.Popen, "wait", _in_slices)
            self._replace(subprocess.Popen, "communicate", _communicate)
        self._numbers.add(number)
        handler = _unwrapped(handler)
        wrapped = _Forwarding(handler, self._run) if callable(handler) else handler
        return _unwrapped(main_thread.call(lambda: install(number, wrapped)))

    def _send(self, original: Callable[..., object], *arguments: object) -> object:
        """A signal that was due when its timer is cancelled must not be raised later, outside the user's `try`."""
        place = {"alarm": 0, "setitimer": 1}.get(original.__name__)  # of the seconds
        for number in (getattr(signal, name) for name in _TIMERS if place is not None):
            if callable(handler := self._get(number)) and not isinstance(handler, _Forwarding):
                self._signal(self._install, number, handler)
        result = original(*arguments)
        if self._numbers and (place is None or not arguments[place]):
            main_thread.call(lambda: None)
        return result

    def _hand_back(self) -> None:
        for number in self._numbers:
            if isinstance(handler := self._get(number), _Forwarding) and handler.run == self._run:
                self._install(number, handler.handler)

    def _run(self, handler: Callable[[int, FrameType | None], object], number: int, frame: FrameType | None) -> None:
        """In the main thread."""
        if self._is_over or os.getpid() != self._process:
            handler(number, frame)
            return
        if number == signal.SIGTERM:
            self._control.save()
        try:
            handler(number, sys._current_frames().get(self._thread.ident or 0, frame))
        except BaseException as error:
            if (profile := getattr(sys.getprofile(), "__code__", None)) and is_our_file(profile.co_filename):
                sys.setprofile(None)  # see `raise_in`
            arrived = threading.Event()
            is_sent = self._raise(error, arrived)
            threading.Thread(target=self._see_it_arrive, args=(error, arrived, is_sent), daemon=True).start()

    def _raise(self, error: BaseException, arrived: threading.Event) -> bool:
        """Not while the run is paused or saving, when none of the user's code is there to catch it."""

        def itself(cls: type) -> BaseException:
            self._control.has_an_error_coming = False
            arrived.set()
            return error

        with self._control.lock:
            can_raise = self._control.state is State.running and self._control.activity != "saving"
            if can_raise and not self._is_over:
                self._control.has_an_error_coming, _log.users_own[:] = True, [error]
                # Only a class can be sent, and this one makes the error itself.
                threads.raise_in(self._thread, type(type(error).__name__, (type(error),), {"__new__": itself}))
        return can_raise or self._is_over

    def _see_it_arrive(self, error: BaseException, arrived: threading.Event, is_sent: bool) -> None:
        while not is_sent:
            time.sleep(_SLICE)
            is_sent = self._raise(error, arrived)
        if not arrived.wait(_LATE_AFTER) and not self._is_over:
            self._tell(
                f"Your signal handler has raised {type(error).__name__}, but a signal cannot wake a thread from this "
                f"call:{stacks.describe(stacks.stack_of(self._thread))}\nThe error follows when the call returns. Give "
                "that call a time-out of its own."
            )

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._control.tell(text, is_warning=True)


class _Forwarding:
    """Stands in for one of the cell's handlers."""

    def __init__(self, handler: Any, run: Callable[..., None]) -> None:
        self.handler, self.run = handler, run

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.run(self.handler, number, frame)


def _unwrapped(handler: Handler) -> Handler:
    return handler.handler if isinstance(handler, _Forwarding) else handler


def _is_users(handler: object) -> bool:
    handler = handler.func if isinstance(handler, functools.partial) else handler
    code = getattr(handler, "__code__", None)
    return code is not None and is_user_file(code.co_filename)


def _sleep(sleep: Callable[[float], None], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while seconds > _SLICE:
        sleep(_SLICE)
        seconds = max(0.0, deadline - time.monotonic())
    sleep(seconds)


def _in_slices(wait: Callable[..., object], process: object, timeout: float | None = None) -> object:
    while timeout is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return wait(process, timeout=_SLICE)
    return wait(process, timeout=timeout)


def _communicate(
    communicate: Callable[..., object], process: object, input: object = None, timeout: float | None = None
) -> object:
    """One with input is left whole: after a time-out, the rest of that would not be sent."""
    return _in_slices(communicate, process, timeout) if input is None else communicate(process, input, timeout)
