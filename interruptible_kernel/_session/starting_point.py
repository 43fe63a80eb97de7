"""Chooses where a run starts: afresh, or from which checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from .. import _text
from .._checkpoint import search
from .._checkpoint.reading import Checkpoint
from .._checkpoint.saver import Saver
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
    earlier = next((attempt for attempt in reversed(attempts) if attempt.last), None)
    if earlier and (last := earlier.last) and not last.finished:
        # Not `--resume`, which finds the new attempt from its first checkpoint on.
        control.tell(
            f"Starting afresh. An unfinished attempt (step {last.step:,}) is on disk and is kept; "
            f"{_how_to_go_on_from(earlier)}."
        )
    return None


def _of_another_notebook(control: Control, cell: str, warn: Callable[[str], None]) -> StartingPoint | None:
    attempts, namesake = search.of_other_notebooks(control.options, cell)
    if found := search.newest_sound(attempts, warn):
        control.tell(f"Found this run under the notebook name `{found[1].folder.parent.parent.name}`.")
        return StartingPoint(found[0])
    hint = f" Another notebook has a run of this name; {_how_to_go_on_from(namesake)}." if namesake else ""
    control.tell(
        f"There is no checkpoint of `{control.options.name}` to resume, so it starts from the beginning.{hint}"
    )
    return None


def _how_to_go_on_from(attempt: Attempt) -> str:
    flag = f"`--from {_text.argument(_text.path(attempt.folder))}`"
    return f"to continue that one instead, stop this run and add {flag} to the `%%train` line"
