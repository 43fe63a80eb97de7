"""A run's state, and the requests that wait for it.

A signal handler or a button may fire in the middle of a step, so it must not act. It only posts a request and sets
`attention`; the training thread acts at its next safe point. The lock is re-entrant, because a signal handler may post
while its own thread holds it. A step that never ends never sees a request: only a forced stop gets out of that.
"""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import Protocol

from .. import _log
from .._errors import BadInput, TrainingError
from .changes import Change
from .options import Options
from .status import Best, Divergence, Mirrored, Notice, State, Status, Written
from .threads import new_lock

OVERDUE_AFTER = 8.0  # seconds

_TRANSITIONS = {
    State.running: {State.paused, State.stopped, State.finished, State.failed},
    State.paused: {State.running, State.stopped, State.failed},
}


class StepCounter(Protocol):
    """Knows the number of finished steps at any moment."""

    @property
    def steps(self) -> int: ...


class SettingsAfter(Protocol):
    """Settings that a run has made in its thread, and that the waiting cell takes over."""

    def apply(self) -> None: ...


class Unsaved(Protocol):
    """What a failed run had in memory."""

    def write(self, folder: Path | None) -> tuple[Path, str]:
        """Return the file, and what to tell the user."""


class Mirroring(Protocol):
    """Uploads a run's checkpoints."""

    def status(self) -> Mirrored: ...

    def is_active(self) -> bool:
        """Whether its status may still change."""

    def is_stuck(self) -> bool:
        """Whether the mirror fails, or has long been silent."""

    def wait(self, gives_up: Callable[[], object]) -> None:
        """Until the mirror is current."""

    def sentence(self) -> str:
        """Whether the last checkpoint is there. If it is not, a notice follows when it is."""


class Control:
    """The state machine of one run, with its outcome. Any thread may call any method."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.state = State.running
        self.attention = False  # read by the training thread at each safe point
        self.wanted = ""
        self.wanted_since = 0.0
        self.is_forced = False
        self.is_torn = False  # a forced stop has cut a step short
        self.has_an_error_coming = False  # sent by a signal handler, and not yet raised
        self.can_abort = True  # until the first step, an interrupt ends the cell as it would without us
        self.counter: StepCounter | None = None  # for a run in this process
        self.activity = "starting"
        self.summary = ""  # what happened at the latest transition, and what to type next
        self.checkpoint: Written | None = None
        self.mirror: Mirroring | None = None
        self.best: Best | None = None
        self.best_note = ""
        self.divergence: Divergence | None = None
        self.continuable: Written | None = None
        self.is_out_of_time = False
        self.obstacle = ""  # why the newest checkpoint cannot be resumed
        self.half_step: Unsaved | None = None
        self.save_error: TrainingError | None = None
        self.move_to: Path | None = None
        self.changes: tuple[Change, ...] = ()  # to be made before the next checkpoint that is asked for
        self.changes_outcome: str | TrainingError = ""
        self.error: BaseException | None = None
        self.traceback: TracebackType | None = None  # the error's own, whoever raises it again
        self.value: object = None
        self.transitions = 0
        self.previous_run: object = None  # for a resume in this process
        self.settings_after: SettingsAfter | None = None
        self.warnings: list[str] = []
        self.reasons: tuple[str, ...] | None = None  # why it is approximate; None if it has never been resumed
        self.latest = Status(options.name)
        self.on_notice: Callable[[Notice], None] | None = None
        self.on_change: list[Callable[[], None]] = []
        # Not the condition's own `with`, which is Python code that a forced stop could leave half-way.
        self.lock = new_lock()
        self._condition = threading.Condition(self.lock)
        self._saves_asked = self._saves_done = 0

    @property
    def step(self) -> int:
        return self.counter.steps if self.counter else self.latest.step

    def restart_from(self) -> Path | None:
        """The checkpoint for `%train resume` after the run has ended, unless that is simply its newest."""
        if self.checkpoint is None and not (self.options.resume or self.options.source):
            raise BadInput(
                f"`{self.options.name}` {self.state} before its first checkpoint. To start afresh, run the cells that "
                "make the model and optimizer, and then its own."
            )
        is_own = self.checkpoint and self.checkpoint.path != self.options.source
        return None if is_own else self.options.source

    def take_over_settings(self) -> None:
        """In the main thread, once the run has ended."""
        settings, self.settings_after = self.settings_after, None
        if settings:
            settings.apply()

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
            mirror=self.mirror.status() if self.mirror else None,
            best=self.best,
            best_note=self.best_note,
            divergence=self.divergence,
            continuable=self.continuable,
            warnings=(*self.warnings, *self.latest.warnings),
            wanted=self.wanted,
            reasons=self.reasons,
            is_overdue=self.is_overdue(),
            error=f"{type(self.error).__name__}: {self.error}"
            if self.state is State.failed and not isinstance(self.error, TrainingError)
            else "",
        )

    @property
    def needs_a_decision(self) -> bool:
        """Whether it has paused by itself, so that a waiting cell has to make way for the user's."""
        is_nan = self.options.pauses_on_nan and self.divergence is not None and not self.divergence.is_finite
        return self.state is State.paused and (is_nan or self.save_error is not None)

    def is_overdue(self) -> bool:
        is_pending = bool(self.wanted) and self.state is State.running and self.activity != "saving"
        return is_pending and time.monotonic() - self.wanted_since > OVERDUE_AFTER

    # Requests

    def pause(self) -> None:
        with self.lock:
            if self.state is State.running and self.wanted in ("", "finish"):
                self._want("pause")

    def stop(self) -> None:
        with self.lock:
            if self.state._is_live and self.wanted != "stop":
                self._want("stop")

    def finish(self) -> None:
        with self.lock:
            if self.state._is_live and self.wanted != "stop":
                self._want("finish")
                if self.state is State.paused:
                    self.enter(State.running)

    def resume(self) -> None:
        with self.lock:
            if self.wanted == "pause":
                self._want("")
            elif self.state is State.paused and not self.wanted:
                self.enter(State.running)

    def save(self, folder: Path | None = None, changes: tuple[Change, ...] = ()) -> Callable[[], bool]:
        """Ask for a checkpoint, after any new settings. The result tells whether the request has been dealt with."""
        with self.lock:
            if changes:
                self.changes, self.changes_outcome = changes, ""
            self._saves_asked += 1
            self.move_to = folder or self.move_to
            asked = self._saves_asked
            self._posted()
        return lambda: self._saves_done >= asked or not self.state._is_live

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

    def has_only_resumed_approximately(self) -> bool:
        return bool(self.reasons and self.checkpoint and self.checkpoint.step == self.step)

    def note_finishing(self) -> None:
        with self.lock:
            if self.wanted == "finish":
                self._want("")

    def note_first_step(self) -> None:
        with self.lock:
            self.can_abort = False
        self.set_activity("")

    def note_stall(self, *, is_stalled: bool) -> None:
        with self.lock:
            if is_stalled and self.activity not in ("saving", "ending"):  # which keep a forced stop out
                self.activity = "stalled"
            elif not is_stalled and self.activity == "stalled":
                self.activity = ""
            self.warnings = [text for text in self.warnings if is_stalled or not text.startswith("No step")]

    def set_activity(self, activity: str) -> None:
        with self.lock:
            self.activity = activity
        self.changed()

    def tell(self, text: str, *, is_warning: bool = False) -> None:
        if is_warning:
            with self.lock:
                self.warnings = [*self.warnings[-3:], text]
        self.pass_on(Notice(text, is_warning))

    def pass_on(self, notice: Notice) -> None:
        if self.on_notice:
            self.on_notice(notice)

    def changed(self) -> None:
        for observer in list(self.on_change):
            with _log.ignoring(Exception, "updating a view"):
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
