"""The little that can be done to a thread from outside, and to the errors that come out of it."""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
import types
import weakref

from .. import _log
from .._owner import is_our_file

_locks: list[weakref.ref[threading.RLock]] = []


def new_lock() -> threading.RLock:
    """For one that the training thread may take while the cell runs."""
    lock = threading.RLock()
    _locks.append(weakref.ref(lock, _locks.remove))
    return lock


def release_our_locks() -> None:
    """From Python 3.14, an error from `raise_in` can land between taking a lock and the block that releases it."""
    for reference in list(_locks):
        while (lock := reference()) and lock._is_owned():  # type: ignore[attr-defined]
            lock.release()


def block_sigint() -> None:
    """Loader workers inherit this thread's signal mask, whether forked or spawned."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def raise_in(thread: threading.Thread, error: type[BaseException]) -> None:
    """Takes effect at the thread's next line of Python. Until then, on 3.11, a thread with a profiler spins."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(error))


def without_our_frames(error: BaseException) -> BaseException:
    _log.logger.debug("An error has ended the cell", exc_info=error)  # with all its frames, in case the fault is ours
    pending, done = [error], set()
    while pending:
        current = pending.pop()
        done.add(id(current))
        entries = []
        entry = current.__traceback__
        while entry:
            entries += [] if is_our_file(entry.tb_frame.f_code.co_filename) else [entry]
            entry = entry.tb_next
        current.__traceback__ = None
        for entry in reversed(entries):
            current.__traceback__ = types.TracebackType(
                current.__traceback__, entry.tb_frame, entry.tb_lasti, entry.tb_lineno
            )
        pending += [link for link in (current.__cause__, current.__context__) if link and id(link) not in done]
    return error
