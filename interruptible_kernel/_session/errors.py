"""Saves what can be saved as an error leaves the training loops.

The frames and loops that a checkpoint describes are gone once the error reaches the top of the cell, so this happens
on its way there. The objects are turned back only while the checkpoint is written: `finally` blocks, `%debug` and the
next cell see them as the error left them.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator

from .. import _log, _text
from .._checkpoint.snapshot import Snapshot
from .._devices import backends
from .._recovery.restore_point import RestorePoint
from .._recovery.restore_points import RestorePoints
from .._source.sites import dotted, walk_scope
from .._state.objects.looking import is_a
from .._tracing.frames import Frame, Loop, Role, value_at
from .._tracing.trace import Trace
from .checkpointer import Checkpointer
from .status_updates import StatusUpdater


class ErrorSaver:
    """Belongs to the training thread."""

    def __init__(self, trace: Trace, points: RestorePoints, checkpointer: Checkpointer, status: StatusUpdater) -> None:
        self._half_step: Snapshot | None = None  # not written unless the user asks
        self.problem = ""  # why a resume from the error's checkpoint is approximate
        self._trace, self._points, self._checkpointer, self._status = trace, points, checkpointer, status
        self._met: BaseException | None = None
        self._is_saved = False

    def is_saved(self, outcome: BaseException | None) -> bool:
        """Whether the newest checkpoint was written for this error, or for one that led to it."""
        return self._is_saved and self._checkpointer.is_fresh and self._has_met(outcome)

    def half_step_of(self, outcome: BaseException) -> Snapshot | None:
        return self._half_step if self._has_met(outcome) else None

    def note_saved(self, error: BaseException) -> None:
        self._met, self._is_saved = error, True

    def leaves(self, frame: Frame, loop: Loop | None, error: Exception) -> None:
        """The error is about to close this loop; or, with none, the frame."""
        if self._has_met(error) or not self._trace.has_stepped:
            return
        point = self._points.for_an_error()
        if point and not (point.open_frame is frame and (loop is None or loop.role is not Role.SIDE)):
            return  # the point lies further out
        if point and loop and not point.has_returned and loop not in dict(point.loops):
            return
        if (point is None and loop is not self._trace.step) or _may_be_caught(error, frame):
            return
        self._met, self._is_saved, self._half_step = error, False, None
        if self._checkpointer.has_the_loop_end() or backends.failure_of(self._trace.registry.devices()):
            return
        with _log.ignoring(Exception, "saving as an error leaves the loop"):  # the user's error matters more
            self._status.note_position(frame, self._trace.waited)
            has_learnt = self._trace.journal.steps or (point and point.has_new_weights(reads_them=True))
            if not (point and self._save(point)) and has_learnt:
                self._half_step = self._checkpointer.of_half_a_step()

    def release(self) -> None:
        self._met = self._half_step = None
        self._points.release()

    def _save(self, point: RestorePoint) -> bool:
        is_in_a_step = point.scratch is not None
        if point.has_new_weights(reads_them=True) or (is_in_a_step and not self._trace.journal.steps):
            return False
        if is_in_a_step and self._trace.control.has_only_resumed_approximately():
            self._is_saved = self._checkpointer.is_fresh = True  # that checkpoint has what the resume left out
            return True
        has_gone_backward = is_in_a_step and any(image.has_new_gradients() for image in point.images)
        with point.restored() as lost:
            if (lost and is_in_a_step) or self._points.carries_a_graph(or_a_used_one=has_gone_backward):
                return False
            if lost or not point.is_complete:
                what = _text.names(lost) if lost else "something"
                self.problem = f"lines that run again may have changed {what} already, which could not be undone"
            for image in point.images:
                image.cut_files_back()
            self._checkpointer.save_at(point, self.problem)
        self._is_saved = True
        return True

    def _has_met(self, error: BaseException | None) -> bool:
        met: set[int] = set()
        while error is not None and error is not self._met and id(error) not in met:
            met.add(id(error))
            error = error.__context__
        return error is not None and error is self._met


def _may_be_caught(error: Exception, frame: Frame) -> bool:
    """By an `except` round the open statements that does not raise again."""
    for open_frame in frame.stack():
        inner = open_frame.loops[-1].site if open_frame is frame and frame.loops else open_frame.site
        for site in inner.ancestors() if inner else ():
            if isinstance(site.node, ast.Try) and inner and site.arm_towards(inner) == "body":
                names = vars(builtins) | dict(open_frame.visible())
                handler = next((one for one in site.node.handlers if isinstance(error, (*_caught(one, names),))), None)
                if not handler or any(isinstance(node, ast.Raise) for node in walk_scope(handler.body)):
                    continue
                if not open_frame.scope.is_library:
                    return True
                if not (_is_handed_on(handler) or _is_raised_later(error, handler, open_frame)):
                    return True
    return False


def _is_handed_on(handler: ast.ExceptHandler) -> bool:
    """As in `self._handle_exception(error)`, which raises it again unless the user has asked for something else."""
    calls = (node.value for node in handler.body if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
    return any(
        dotted(call.func).startswith("self.") and dotted(call.func).count(".") == 1
        for call in calls
        if any(dotted(argument) == handler.name for argument in call.args)
    )


def _is_raised_later(error: Exception, handler: ast.ExceptHandler, frame: Frame) -> bool:
    """A search notes any error of a trial and then raises it, unless it is of a class that it was told to catch."""
    if Exception not in _caught(handler, vars(builtins)):
        return False
    assignments = (node for node in handler.body if isinstance(node, ast.Assign) and dotted(node.value) == handler.name)
    kept_in = {dotted(node.targets[0]) for node in assignments}
    raised = {dotted(node.exc) for node in walk_scope(frame.scope.body) if isinstance(node, ast.Raise) and node.exc}
    told = [one for value in frame.variables().values() if type(value) is tuple for one in value if is_a(one, type)]
    return bool(kept_in & raised) and not any(cls in type(error).__mro__ for cls in told)


def _caught(handler: ast.ExceptHandler, names: dict[str, object]) -> Iterator[type]:
    if handler.type is None:
        yield BaseException
        return
    for node in handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]:
        if isinstance(found := value_at(dotted(node), names), type):
            yield found
