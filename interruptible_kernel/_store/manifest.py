"""What attempt.json holds. A field with a default may be absent, as all are in the folders of format 1."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, field


class CheckpointEntry(Struct, frozen=True):
    """One checkpoint."""

    file: str
    step: int
    time: float
    finite: bool = True
    finished: bool = False
    damaged: bool = False
    scores: dict[str, float] = field(default_factory=dict)  # figures that were measured on these very weights


class Stored(Struct, frozen=True):
    """One file in a mirror."""

    size: int
    md5: str


class Receipt(Struct, frozen=True):
    """Where a mirror has a checkpoint. With one, the checkpoint need not be on this machine until it is read."""

    mirror: str
    folder: str
    time: float  # the checkpoint's
    files: dict[str, Stored]


class CellFacts(Struct, frozen=True):
    """What tells one training cell from another, through edits."""

    owner: str = ""  # the same for all the attempts of one cell
    ids: tuple[str, ...] = ()  # that front ends have given it
    outline: tuple[str, ...] = ()  # its statements up to the end of the training, but for those that only report
    trains: tuple[str, ...] = ()  # the models, optimizers, data and functions that its training names
    set_up: dict[str, str] = field(default_factory=dict)  # for those, a digest of the cell that made each
    set_up_lines: str = ""  # short digests of those cells' lines, for a notebook that is not a file
    resumes: bool = False  # its line has `--resume`
    follows: str = ""  # the result of another cell, which its model held as it began
    inode: int = 0  # of the notebook's file


class Branch(Struct, frozen=True):
    """The checkpoint of the same run from which an attempt began."""

    attempt: int
    step: int


class Manifest(Struct):
    """One attempt."""

    started: float
    cell: str  # a digest of the cell's code
    notebook: str  # its file, where the front end names one
    checkpoints: list[CheckpointEntry]
    facts: CellFacts = CellFacts()
    branch: Branch | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    goal: str = ""  # as in "min:val_loss", while its best checkpoint is on disk
    is_goal_given: bool = False  # by `--best`
    state: str = ""  # as it last ended; empty while it is live, and after a crash
    step: int = 0
    elapsed: float = 0.0
    requests_at: list[int] = field(default_factory=list)  # the steps at which the user could have changed the run
    diverged_at: int | None = None
