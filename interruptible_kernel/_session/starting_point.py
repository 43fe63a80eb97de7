"""Chooses where a run starts: afresh, or from which checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from .. import _text
from .._checkpoint import search
from .._checkpoint.reading import Checkpoint
from .._checkpoint.saver import Saver
from .._control.advice import resume_line
from .._control.control import Control
from .._distributed.ranks import Ranks
from .._store.attempts import Attempt


class StartingPoint(NamedTuple):
    """A checkpoint to resume, and its attempt if the run is to go on in that."""

    checkpoint: Checkpoint
    attempt: Attempt | None = None


def choose_start(control: Control, saver: Saver, ranks: Ranks) -> StartingPoint | None:
    """Rank zero chooses, and each other rank reads its own part of the same file."""
    start = _choose(control, saver) if ranks.is_rank_zero else None
    path = ranks.first(start.checkpoint.path if start else None)
    return start or (StartingPoint(Checkpoint.read(path, ranks.rank)) if path else None)


def _choose(control: Control, saver: Saver) -> StartingPoint | None:
    options, attempts = control.options, saver.folder.attempts()
    warn = functools.partial(control.tell, is_warning=True)
    if options.source:
        return StartingPoint(search.at_path(options.source, warn))
    if options.resume:
        found = search.newest_sound(attempts, warn)
        return StartingPoint(*found) if found else _of_another_notebook(control, saver.cell, warn)
    if (last := next((one.last for one in reversed(attempts) if one.last), None)) and not last.finished:
        control.tell(
            f"Starting afresh. An unfinished attempt (step {last.step:,}) is on disk and is kept; "
            f"`{resume_line(options)}` would have continued it, and `%train list` shows it."
        )
    return None


def _of_another_notebook(control: Control, cell: str, warn: Callable[[str], None]) -> StartingPoint | None:
    attempts, namesake = search.of_other_notebooks(control.options, cell)
    if found := search.newest_sound(attempts, warn):
        control.tell(f"Found this run under the notebook name `{found[1].folder.parent.parent.name}`.")
        return StartingPoint(found[0])
    hint = ""
    if namesake:
        path = _text.argument(_text.path(namesake.folder))
        hint = f" Another notebook has a run of this name: `--from {path}` continues it."
    control.tell(
        f"There is no checkpoint of `{control.options.name}` to resume, so it starts from the beginning.{hint}"
    )
    return None
