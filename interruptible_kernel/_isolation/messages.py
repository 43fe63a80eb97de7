"""All that the kernel and a training process say to each other."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._control.changes import Change
from .._control.status import Notice, State, Status
from .._errors import TrainingError
from .failures import Failure
from .transfer.child_sync import Results
from .transfer.pickling import Pickled

# From the kernel


class Request(enum.Enum):
    """Something to do that needs no more said."""

    PAUSE = enum.auto()
    STOP = enum.auto()
    FINISH = enum.auto()
    INTERRUPT = enum.auto()
    RESUME = enum.auto()
    LEAVE = enum.auto()  # the kernel is ending: checkpoint, and send no results
    ABANDON = enum.auto()  # another rank has died: exit at once


@dataclass
class SaveRequest:
    """Answered by `SaveDone` with the same token."""

    token: int
    folder: Path | None
    changes: tuple[Change, ...] = ()


@dataclass
class Edits:
    """What other cells have changed during a pause. Answered by `EditsTaken`."""

    pickled: Pickled
    names: frozenset[str]


@dataclass
class Answer:
    """To a `Question`."""

    value: str | Failure


# `Pickled` is the first message to a spawned process: its inputs.
ToChild = Request | SaveRequest | Edits | Answer | Pickled

# From a training process


@dataclass
class Started:
    """The first message of each process."""

    pid: int


@dataclass
class StatusUpdate:
    """Sent whenever the run has changed. Its curves are left out if they are the same as before."""

    status: Status
    activity: str
    has_stepped: bool
    where: str
    save_error: TrainingError | None
    folder: Path
    rows: tuple[Path | None, str]
    output_file: Path | None


@dataclass
class Outcome:
    """Of a pause, or of the whole run."""

    state: State
    summary: str = ""
    results: Results | str = ""  # or why there are none, if there should be
    failure: Failure | None = None
    is_secondary: bool = False  # it failed because another rank did
    resumes: int = 0  # how many the process had been asked for
    has_lost_a_worker: bool = False  # which is why it failed


@dataclass
class Paused:
    """Rank zero has paused."""

    outcome: Outcome


@dataclass
class FinishBegun:
    """The run is leaving its training loops."""


@dataclass
class SaveDone:
    """The request with this token has been dealt with, and so have the earlier ones."""

    token: int
    changes_outcome: str | TrainingError


@dataclass
class EditsTaken:
    """Says why they could not be applied, if they could not."""

    problem: str


@dataclass
class Printed:
    """Text for `stdout` or `stderr`."""

    stream: str
    text: str


@dataclass
class Published:
    """A Jupyter message for the cell: a display, or a widget's."""

    kind: str
    content: dict[str, Any]
    metadata: object
    buffers: list[bytes]


@dataclass
class Question:
    """From `input` or `getpass`."""

    prompt: str
    is_secret: bool


@dataclass
class RanksExited:
    """From the elastic agent: the exit codes of the ranks that it blames."""

    exit_codes: dict[int, int]


ToKernel = (
    Started
    | StatusUpdate
    | Outcome
    | Paused
    | FinishBegun
    | SaveDone
    | EditsTaken
    | Printed
    | Published
    | Question
    | RanksExited
    | Notice
)
