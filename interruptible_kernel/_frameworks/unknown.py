"""A library with no adapter that iterates a DataLoader: asking for a batch, after an update, is a safe point."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from .._owner import is_our_file
from .._run.fits import FitFrame
from .._run.frames import Loop, Role
from .._run.session import Session

_OBSTACLE = "its loop is inside a library that %%train cannot enter part-way"
_IN_SIGHT = ("__iter__", "__next__", "<listcomp>", "<setcomp>", "<dictcomp>")


@contextlib.contextmanager
def watching(session: Session) -> Iterator[None]:
    updates = _Updates(session)

    def on_start(loader: Any, iterator: Any) -> Any:
        tracer = session.tracer
        if (
            (tracer.step and not tracer.step.is_guess)
            or tracer.fetching_since
            or tracer.replay
            or not _is_out_of_sight(tracer.frame.python)
        ):
            return iterator
        updates.listen()
        return _Batches(iterator, updates)

    session.tracer.chance.loaders.on_start = on_start
    try:
        yield
    finally:
        session.tracer.chance.loaders.on_start = None
        updates.close()


class _Updates:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._hook: Any = None
        self._optimizers: list[Any] = []
        self._has_updated = False

    def listen(self) -> None:
        self._hook = self._hook or register_optimizer_step_post_hook(self._note)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        self._optimizers = []

    def between_batches(self) -> None:
        session, tracer = self._session, self._session.tracer
        if not self._has_updated or not session.is_training_thread():
            return
        self._has_updated = False
        frame = FitFrame("a library's loop", tracer.frame, lambda: {"optimizers": self._optimizers})
        frame.loops.append(loop := Loop(frame.scope.sites[1], Role.STEP))
        if not tracer.has_stepped:
            tracer.has_stepped = True
            session.first_step()
        tracer.count_step()
        session.note_step(frame, loop)
        if session.attention:
            tracer.frame = frame
            tracer.unrepeatable.append(_OBSTACLE)
            try:
                session.safe_point(frame, loop)
            finally:
                tracer.frame = frame.caller or frame
                tracer.unrepeatable.remove(_OBSTACLE)

    def _note(self, optimizer: Any, arguments: Any, keywords: Any) -> None:
        if self._session.is_training_thread() and not (
            self._session.tracer.step and not self._session.tracer.step.is_guess
        ):
            self._has_updated = True
            self._optimizers = [*(known for known in self._optimizers[-3:] if known is not optimizer), optimizer]


class _Batches:
    def __init__(self, iterator: Any, updates: _Updates) -> None:
        self._iterator, self._updates = iterator, updates

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        self._updates.between_batches()
        return next(self._iterator)

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


def _is_out_of_sight(instrumented: object) -> bool:
    """Whether a function that is not instrumented stands between the innermost one that is and the loader."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame is instrumented:
            return False
        code = frame.f_code
        if not (is_our_file(code.co_filename) or code.co_flags & inspect.CO_GENERATOR or code.co_name in _IN_SIGHT):
            return not hasattr(instrumented, "f_code") or not is_our_file(instrumented.f_code.co_filename)
    return False
