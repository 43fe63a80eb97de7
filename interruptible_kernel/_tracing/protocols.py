"""What the tracer needs of the layers above it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from .._data.iterator_tracking import TrackedIterator
from .._data.loader_state import Values
from .._source.sites import Scope, Site
from .._state.graph.report import ResumeReport
from .._state.objects.randomness import States
from .frames import Frame, Loop


class Unwind(BaseException):
    """Leaves the user's code. No `except` of theirs catches it; `finally` and `with` do their work."""


class Listener(Protocol):
    """Is told what the cell does, in the training thread."""

    def stepping_begins(self) -> None:
        """Before the run's first step, or the first after a resume."""

    def step_done(self, frame: Frame, loop: Loop) -> None: ...

    def fit_step_done(self, frame: Frame, loop: Loop) -> None:
        """For a framework's step, whose metrics come through `fit_logged`."""

    def fit_logged(self, values: Mapping[str, object]) -> None: ...

    def fit_epoch_done(self, epochs: Loop) -> None:
        """As the next epoch is about to begin."""

    def fit_ends(self, frame: Frame, loop: Loop) -> None: ...

    def pass_done(self, frame: Frame, loop: Loop) -> None: ...

    def safe_point(self, frame: Frame, loop: Loop) -> None:
        """Called only while the control's `attention` is set. May raise `Unwind`."""

    def training_ends(self, frame: Frame, loop: Loop, breaking_at: Site | None) -> None: ...

    def fetch_failed(self, frame: Frame, loop: Loop, undrawn: TrackedIterator, error: BaseException) -> None: ...

    def error_leaves(self, frame: Frame, loop: Loop | None, error: Exception) -> None:
        """An error is about to close this loop; or, with none, the frame."""


class StatementWatcher(Protocol):
    """Is told what is about to run, except in the inner parts of a step."""

    def before(self, frame: Frame, site: Site, /) -> None: ...

    def loop_opens(self, frame: Frame, loop: Loop, /) -> None: ...

    def release(self) -> None:
        """Training has made all that it holds useless."""

    def function_returns(self, frame: Frame, /) -> None: ...


class OpenLengths(Protocol):
    """Knows, during a pause, what the lengths of the open loops come from."""

    def effect_of(self, name: str) -> str:
        """What the new value of a notebook's variable does to them. Nothing, if no length follows it."""


class SavedFit(NamedTuple):
    """Where a framework's `fit` had got to."""

    note: dict[str, Any]
    epochs_begun: int
    opened: States  # the random state as the epoch's loader was started
    is_between_epochs: bool
    is_finished: bool  # the whole run had, and goes on only if this fit is longer
    validation_opened: States | None  # if it had stopped in a validation
    loaders: dict[str, Values]


class Restored(NamedTuple):
    """A resume that has put the state back, and can no longer be refused. Its verdict is yet to be given."""

    roots: dict[str, object]
    report: ResumeReport
    written_at: float  # the checkpoint's time
    had_finished: bool
    goes_on: bool  # as opposed to only bringing back a finished run's end


class ReplayHooks(Protocol):
    """Answers the hooks' questions while a resume is on its way back into the cell."""

    def at(self, frame: Frame, site: Site) -> bool:
        """Whether the statement runs."""

    def decided(self, frame: Frame, site: Site) -> bool:
        """Whether an `if` or a loop goes on without evaluating its header."""

    def branch(self, frame: Frame, site: Site) -> bool: ...

    def attempted(self, frame: Frame, site: Site) -> None:
        """At the end of a `try` block. Raises if the way leads through a handler."""

    def forgives(self, frame: Frame) -> bool:
        """Whether the error that the statement has raised is passed over."""

    def runs_unwatched(self, frame: Frame, site: Site) -> bool:
        """Whether the loop runs in full, with no error in it to be forgiven."""

    def has_result(self, caller: Frame, scope: Scope) -> bool:
        """Whether the call had finished, so that its saved result stands in for it."""

    def kept_result(self, frame: Frame, name: str) -> object:
        """What the open statement's next call of that name gave the first time, or UNBOUND."""

    def expects(self, caller: Frame, name: str) -> bool:
        """Whether a function of that name was followed from here: it is open at the checkpoint, or has a result."""

    def enter(self, frame: Frame) -> None: ...

    def leave(self, frame: Frame) -> None:
        """A frame on the way has come to its end. Raises unless that is where the run goes on."""

    def open(self, frame: Frame, loop: Loop, source: object) -> None: ...

    def more(self, frame: Frame, loop: Loop) -> bool | None:
        """Whether to make another pass; None once the run has arrived, and the loop goes on for real."""

    def has_item(self, frame: Frame) -> bool: ...

    def is_inside(self, frame: Frame) -> bool: ...

    def saved_fit(self, frame: Frame) -> SavedFit: ...

    def note_edit(self, edit: str, note: str) -> None:
        """For the verdict: a change that applies from here on, and what else there is to know about it."""

    def note_reason(self, reason: str) -> None:
        """Why the resume is approximate."""

    def catch_up(self, frame: Frame, loop: Loop) -> None:
        """Bring a loop of a `fit` to its place, when the run had stopped in a loop inside it."""

    def restore_ahead(self, frame: Frame) -> None:
        """Restore the variables before `arrive` does so again, for code that reads them on the way there."""

    def end_if_finished(self) -> None:
        """There is nothing to train here. For a run that had finished, brings back its end state and raises."""

    def arrive(self, frame: Frame, loop: Loop) -> None:
        """Restore everything, and end the replay."""
