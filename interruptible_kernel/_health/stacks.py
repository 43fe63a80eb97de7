"""Stacks of threads and of other processes, cut down to the user's lines."""

from __future__ import annotations

import functools
import gc
import linecache
import operator
import os
import re
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Mapping
from traceback import FrameSummary
from typing import Any

from .._owner import is_our_file, is_user_file

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
}
# The exit codes of a crash on Windows. faulthandler shows each by its name here, or as a number.
WINDOWS_FAULTS = {
    0xC0000005: "an access violation",
    0xC0000006: "a page error",
    0xC000001D: "an illegal instruction",
    0xC0000094: "an int divide by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
}
_HEADING = re.compile(r"(?:Fatal Python error|Windows fatal exception): (.*)")


def describe(stack: list[FrameSummary]) -> str:
    """The user's lines, and the library's function under them."""
    lines = [f"{_place(frame)}: {frame.line}" for frame in stack if is_user_file(frame.filename)][-4:]
    if stack and not is_user_file(stack[-1].filename) and not is_our_file(stack[-1].filename):
        lines.append(f"inside {stack[-1].name}() of {os.path.basename(stack[-1].filename)}")
    return "".join(f"\n    {line}" for line in lines)


def cell_sources() -> dict[str, list[str]]:
    """The lines of the user's code that is in no file."""
    return {
        name: entry[2]
        for name, entry in linecache.cache.copy().items()  # listing the items may start a finalizer that adds one
        if is_user_file(name) and len(entry) == 4 and not os.path.isfile(name)
    }


def from_dump(text: str, sources: Mapping[str, list[str]] | None = None) -> list[FrameSummary]:
    """The stack in faulthandler's latest dump: of the thread that crashed, or else of the one that runs user code."""
    threads = re.split(r"^(?=Current thread|Thread 0x|Stack \()", _HEADING.split(text)[-1], flags=re.M)
    stacks = []
    for thread in threads[1:]:
        frames = [(_file(file, sources or {}), int(line), name) for file, line, name in _FRAME.findall(thread)[::-1]]
        stack = [FrameSummary(file, line, name, line=_source(file, line, sources or {})) for file, line, name in frames]
        is_users = any(is_user_file(frame.filename) for frame in stack)
        stacks.append((is_users, not thread.startswith("Thread"), stack))
    return max(reversed(stacks), key=lambda found: found[:2])[2] if stacks else []


def signal_in_dump(text: str) -> str:
    """Nothing if it tells of no crash: on Windows, faulthandler also notes exceptions that a library has handled."""
    if not (found := [*_HEADING.finditer(text)]):
        return ""
    heading, what = found[-1][0], found[-1][1].strip()
    if heading.startswith("Windows"):
        known = WINDOWS_FAULTS.items()
        return next((crash_name(code) for code, name in known if name.endswith(what) or what == f"code {code:#x}"), "")
    name = _SIGNALS.get(what, "SIGFPE")
    return signal_name(getattr(signal, name)) if hasattr(signal, name) else name


def crash_name(exit_code: int) -> str:
    """The signal, or the exception of Windows, that has ended a process. Nothing if it has ended itself."""
    if exit_code >= 0xC0000000:
        return f"{WINDOWS_FAULTS.get(exit_code, 'an exception')} ({exit_code:#x})"
    return signal_name(-exit_code) if exit_code < 0 else ""


def ending(exit_code: int) -> str:
    return crash_name(exit_code) or f"exit code {exit_code}"


def is_a_native_fault(exit_code: int) -> bool:
    return exit_code in WINDOWS_FAULTS or -exit_code in (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


def signal_name(number: int) -> str:
    try:
        return f"{signal.Signals(number).name} ({(signal.strsignal(number) or '').lower()})"
    except ValueError:
        return f"signal {number}"


def _place(frame: FrameSummary) -> str:
    is_cell = frame.filename.startswith("<") or "ipykernel_" in frame.filename
    function = "" if frame.name.startswith("<") else f" in {frame.name}()"
    return f"line {frame.lineno}{function}" + ("" if is_cell else f" of {os.path.basename(frame.filename)}")


def _source(file: str, line: int, sources: Mapping[str, list[str]]) -> str:
    return "".join(sources[file][line - 1 : line]) if file in sources else linecache.getline(file, line)


def _file(name: str, sources: Mapping[str, list[str]]) -> str:
    """faulthandler escapes what is not ASCII, but not the backslashes of a Windows path, as in `C:\\users\\x64`."""
    if name in sources or os.path.isfile(name):
        return name
    return _ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), name)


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
