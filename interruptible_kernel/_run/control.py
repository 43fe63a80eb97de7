"""A run's state machine. Handlers, buttons and verbs only post requests; the training thread acts on them.

Imports no torch. The lock is re-entrant, because a signal handler may post while its own thread holds it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import Any

from .._errors import BadInput, TrainingError
from .options import Options
from .status import Notice, State, Status, Written

OVERDUE_AFTER = 8.0  # seconds

_TRANSITIONS = {
    State.running: {State.paused, State.stopped, State.finished, State.failed},
    State.paused: {State.running, State.stopped, State.failed},
}


class Control:
    shares_variables = False  # with the notebook's other cells
    is_spokesman = True  # as opposed to one of the other ranks

    def __init__(self, options: Options) -> None:
        self.options = options
        self.state = State.running
        self.attention = False  # read by the training thread at each safe point
        self.wanted = ""
        self.wanted_since = 0.0
        self.is_forced = False
        self.activity = "starting"
        self.summary = ""  # what happened at the latest transition, and what to type next
        self.checkpoint: Written | None = None
        self.save_error: TrainingError | None = None
        self.move_to: Path | None = None
        self.error: BaseException | None = None
        self.traceback: TracebackType | None = None  # the error's own, whoever raises it again
        self.value: object = None
        self.transitions = 0
        self.leftovers: Any = None  # for a resume in this process
        self.settings_after: Callable[[], None] = lambda: None
        self.warnings: list[str] = []
        self.reasons: tuple[str, ...] | None = None  # why it is approximate; None if it has never been resumed
        self.latest = Status(options.name)
        self.on_notice: Callable[[Notice], None] = lambda notice: None
        self.on_change: list[Callable[[], None]] = []
        # Not the condition's own `with`, which is Python code that a forced stop could leave half-way.
        self.lock = threading.RLock()
        self._condition = threading.Condition(self.lock)
        self._saves_asked = self._saves_done = 0

    @property
    def step(self) -> int:
        return self.latest.step

    def metrics(self) -> dict[str, list[float]]:
        raise NotImplementedError

    def where(self) -> str:
        """The user's lines that the run is in."""
        raise NotImplementedError

    def interrupt(self) -> None:
        raise NotImplementedError

    def force(self) -> None:
        raise NotImplementedError

    def start(self) -> None:
        raise NotImplementedError

    def has_work_to_keep(self) -> bool:
        return self.step > 0

    def is_training_thread(self) -> bool:
        return False

    def variables_in_use(self) -> dict[str, bool]:
        """The notebook's variables that the run uses, and whether each is put back after a pause."""
        return {}

    def owns_worker(self, message: str) -> bool:
        return False

    def output_file(self) -> Path | None:
        return None

    def restart_from(self) -> Path | None:
        """The checkpoint for `%train resume` after the run has ended, unless that is simply its newest."""
        if self.checkpoint is None and not (self.options.resume or self.options.source):
            raise BadInput(
                f"`{self.options.name}` {self.state} before its first checkpoint. Run its cell again to start afresh."
            )
        is_own = self.checkpoint and self.checkpoint.path != self.options.source
        return None if is_own else self.options.source

    def take_value(self) -> object:
        value, self.value = self.value, None
        return value

    def fail_with(self, error: BaseException) -> None:
        self.error, self.traceback = error, error.__traceback__

    def status(self) -> Status:
        wanted = self.wanted if self.state is State.running else ""
        activity = self.activity or (wanted and "finishing the step")
        return dataclasses.replace(
            self.latest,
            state=self.state,
            step=self.step,
            activity=activity if self.state is State.running or (activity == "saving" and self.state._is_live) else "",
            checkpoint=self.checkpoint,
            warnings=tuple(self.warnings),
            wanted=self.wanted,
            reasons=self.reasons,
            is_overdue=self.is_overdue(),
            error=f"{type(self.error).__name__}: {self.error}"
            if self.state is State.failed and not isinstance(self.error, TrainingError)
            else "",
        )

    def is_overdue(self) -> bool:
        is_pending = bool(self.wanted) and self.state is State.running and self.activity != "saving"
        return is_pending and time.monotonic() - self.wanted_since > OVERDUE_AFTER

    # Requests

    def pause(self) -> None:
        with self.lock:
            if self.state is State.running and not self.wanted:
                self._want("pause")

    def stop(self) -> None:
        with self.lock:
            if self.state._is_live and self.wanted != "stop":
                self._want("stop")

    def resume(self) -> None:
        with self.lock:
            if self.wanted == "pause":
                self._want("")
            elif self.state is State.paused and not self.wanted:
                self.enter(State.running)

    def save(self, folder: Path | None = None) -> Callable[[], bool]:
        """Ask for a checkpoint. The result tells whether the request has been dealt with."""
        with self.lock:
            self._saves_asked += 1
            self.move_to = folder or self.move_to
            asked = self._saves_asked
            self._posted()
        return lambda: self._saves_done >= asked or not self.state._is_live

    def leave(self, seconds: float) -> None:
        """The process is ending: checkpoint in the time that is left."""
        self.pause()
        self.wait_for(lambda: self.state is not State.running or self.step == 0, seconds)

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with self.lock:
            return bool(self._condition.wait_for(condition, timeout))

    # For the side that trains

    def enter(self, state: State, summary: str = "") -> None:
        with self.lock:
            if state not in _TRANSITIONS.get(self.state, ()):
                raise TrainingError(f"A {self.state} run cannot become {state}.")
            self.state, self.summary, self.transitions = state, summary, self.transitions + 1
            if state is not State.running and (state, self.wanted) != (State.paused, "stop"):
                self.wanted = ""
            self._posted()

    def saves_asked(self) -> int:
        """A token for `saved`, or 0 if no save is waiting."""
        return self._saves_asked if self._saves_asked > self._saves_done else 0

    def saved(self, token: int) -> None:
        with self.lock:
            self._saves_done = max(self._saves_done, token)
            self._condition.notify_all()

    def resumed(self, reasons: Iterable[str] = ()) -> None:
        """Reasons add up: a run that was once approximate stays so."""
        with self.lock:
            self.reasons = tuple(dict.fromkeys([*(self.reasons or ()), *reasons]))
        self.changed()

    def set_activity(self, activity: str) -> None:
        self.activity = activity
        self.changed()

    def tell(self, text: str, *, is_warning: bool = False) -> None:
        if is_warning:
            self.warnings = [*self.warnings[-3:], text]
        self.on_notice(Notice(text, is_warning))

    def changed(self) -> None:
        for observer in list(self.on_change):
            with contextlib.suppress(Exception):  # a broken view must not harm the run
                observer()

    def _want(self, what: str) -> None:
        if not self.wanted:
            self.wanted_since = time.monotonic()
        self.wanted = what
        self._posted()

    def _posted(self) -> None:
        self.attention = True
        self._condition.notify_all()
        self.changed()
