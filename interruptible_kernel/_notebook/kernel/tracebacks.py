"""Shows a run's error as the plain cell would have, and leaves it for `%debug`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from traceback import clear_frames, walk_tb
from types import TracebackType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ..._control import runs
from ..._control.control import Control
from ..._patches import replace_attribute


class Tracebacks:
    """Wraps the shell's way of showing an error."""

    def __init__(self, shell: InteractiveShell, undo: contextlib.ExitStack) -> None:
        self._shell = shell
        show: Callable[..., object] = shell.showtraceback

        def showtraceback(exc_tuple: Any = None, *arguments: object, **keywords: object) -> object:
            error = exc_tuple[1] if exc_tuple else sys.exception()
            own = next((run._control for run in runs.all_runs() if run._control.error is error), None)
            if error is None or own is None or own.traceback is None:
                return show(exc_tuple, *arguments, **keywords)
            # Raising it again in the waiting cell has added the magic's frames.
            return show((type(error), error.with_traceback(own.traceback), own.traceback), tb_offset=0)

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
        formatter = self._shell.InteractiveTB
        return str(formatter.stb2text(formatter.structured_traceback(type(error), error, traceback, tb_offset=0)))
