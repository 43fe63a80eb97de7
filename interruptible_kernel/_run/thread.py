"""What a thread needs to behave like the main one, and the little that can be done to it from outside."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import operator
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._owner import is_our_file
from .._patches import replace_attribute


def torch_settings() -> Callable[[], None]:
    """Note the settings that torch keeps for each thread. The result applies them to the thread that calls it."""
    threads, grad = torch.get_num_threads(), torch.is_grad_enabled()
    device, gpu = torch.get_default_device(), torch.cuda.current_device() if torch.cuda.is_initialized() else None
    casts = (
        torch.is_autocast_enabled(),
        torch.is_autocast_cpu_enabled() if torch.__version__ < "2.4" else torch.is_autocast_enabled("cpu"),
    )
    return functools.partial(_apply, threads, grad, device, gpu, casts)


def _apply(threads: int, grad: bool, device: torch.device, gpu: int | None, casts: tuple[bool, bool]) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(grad)
    if device != torch.get_default_device():
        torch.set_default_device(None if device.type == "cpu" else device)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    torch.set_autocast_enabled(casts[0])
    if casts[1]:
        torch.set_autocast_cpu_enabled(True)


def ignore_interrupts_here() -> None:
    """Loader workers inherit this thread's signal mask, whether forked or spawned."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


@contextlib.contextmanager
def allowing_signal_handlers() -> Iterator[None]:
    """Only the main thread may install one. The run has its own handlers, so the call is accepted and dropped."""
    install, training = signal.signal, threading.current_thread()

    def maybe_install(number: int, handler: Any) -> Any:
        is_forked = threading.main_thread() is training
        return (
            signal.getsignal(number)
            if threading.current_thread() is training and not is_forked
            else install(number, handler)
        )

    with replace_attribute(signal, "signal", maybe_install):
        yield


def raise_in(thread: threading.Thread, error: type[BaseException]) -> None:
    """Takes effect at the thread's next line of Python. Until then, on 3.11, a thread with a profiler spins."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(error))


def stack_of(thread: threading.Thread) -> list[traceback.FrameSummary]:
    frames = reversed(_frames_of(thread))
    return list(
        traceback.StackSummary.extract((frame, frame.f_lineno or frame.f_code.co_firstlineno) for frame in frames)
    )


def _frames_of(thread: threading.Thread) -> list[types.FrameType]:
    """Innermost first, taken at one instant.

    On Python 3.11, asking for a frame may start a garbage collection, and freeing a tensor lets the thread run on and
    leave that frame. The result is a segfault or a deadlock. So the collector is off, and all four actions run inside
    one call to C, where no other thread can see it off, or fork with it off.
    """
    frames: list[Any] = []
    innermost = map(operator.methodcaller("get", thread.ident), map(operator.call, [sys._current_frames]))
    callers = map(operator.attrgetter("f_back"), filter(None, frames))  # reads the list as it grows
    actions: list[Callable[[], None]] = [
        gc.disable,
        functools.partial(frames.extend, innermost),
        functools.partial(frames.extend, callers),
    ]
    restore = gc.enable if gc.isenabled() else gc.disable
    try:
        list(map(operator.call, [*actions, restore]))
    except BaseException:
        restore()
        raise
    return frames[:-1]


def without_our_frames(error: BaseException) -> BaseException:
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
