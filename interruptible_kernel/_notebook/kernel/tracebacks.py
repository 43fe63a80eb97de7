"""Shows a run's error as the plain cell would have, and leaves it for `%debug`."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Callable
from traceback import clear_frames, extract_tb, format_exception, walk_tb
from types import TracebackType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from ..._control import runs
from ..._control.control import Control
from ..._patches import replace_attribute

_is_of_a_run = contextvars.ContextVar("is_of_a_run", default=False)


class Tracebacks:
    """Wraps the shell's way of showing an error."""

    def __init__(self, shell: InteractiveShell, undo: contextlib.ExitStack) -> None:
        self._shell = shell
        show: Callable[..., object] = shell.showtraceback
        get_records: Callable[..., list[object]] = shell.InteractiveTB.get_records

        def showtraceback(exc_tuple: Any = None, *arguments: object, **keywords: object) -> object:
            error = exc_tuple[1] if exc_tuple else sys.exception() or getattr(sys, "last_value", None)
            own = next((run._control for run in runs.all_runs() if run._control.error is error), None)
            if error is None or own is None or own.traceback is None:
                return show(exc_tuple, *arguments, **keywords)
            # Raising it again in the waiting cell has added the magic's frames.
            shown = type(error), error.with_traceback(own.traceback), own.traceback
            return _for_a_run(lambda: show(shown, *arguments[:1], **{**keywords, "tb_offset": 0}))

        def records_of(traceback: TracebackType, *arguments: object, **keywords: object) -> list[object]:
            records = get_records(traceback, *arguments, **keywords)
            if _is_of_a_run.get():
                _mark_the_failing_lines(records, traceback)
            return records

        undo.enter_context(replace_attribute(shell.InteractiveTB, "get_records", records_of))
        undo.enter_context(replace_attribute(shell, "showtraceback", showtraceback))

    def drop(self, control: Control) -> None:
        """Free what an ended run's traceback holds. The error and its lines stay."""
        error, control.traceback = control.error, None
        for link in {error, error.__cause__, error.__context__} if error else ():
            if link:
                clear_frames(link.__traceback__)
                for frame, _ in walk_tb(link.__traceback__):
                    len(frame.f_locals)  # before 3.13 this also empties the frame's copy of its variables

    def as_text(self, error: BaseException, traceback: TracebackType | None) -> str:
        """For a run that fails while no cell waits."""
        if hasattr(error, "_render_traceback_"):
            return str(error)
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, traceback
        if sys.version_info >= (3, 12):
            sys.last_exc = error
        return str(_for_a_run(lambda: self._formatted(error, traceback)))

    def _formatted(self, error: BaseException, traceback: TracebackType | None) -> object:
        """The choices of the shell's `showtraceback`, which can only print to the cell that is running."""
        formatter: Any = self._shell.InteractiveTB
        if isinstance(error, UsageError):
            return f"UsageError: {error}"
        if isinstance(error, BaseExceptionGroup):
            return "".join(format_exception(type(error), error, traceback))
        if isinstance(error, SyntaxError):
            formatter = self._shell.SyntaxTB
            return formatter.stb2text(formatter.structured_traceback(type(error), error, extract_tb(traceback)))
        return formatter.stb2text(formatter.structured_traceback(type(error), error, traceback, tb_offset=0))


def _for_a_run(show: Callable[[], object]) -> object:
    token = _is_of_a_run.set(True)
    try:
        return show()
    finally:
        _is_of_a_run.reset(token)


def _mark_the_failing_lines(records: list[Any], traceback: TracebackType) -> None:
    """Where IPython cannot open a file, it marks the last line that the frame ran. That is a hook's `finally`."""
    entries = walk_tb(traceback)
    for record in records:
        if getattr(record, "_sd", True) is None:
            record.lineno = next((line for frame, line in entries if frame is record.frame), record.lineno)
