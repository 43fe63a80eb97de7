"""Finds the checkpoint to resume from or to load."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from .. import _log, _text
from .._attempts import selection
from .._attempts.selection import Found
from .._control.options import COLAB_NOTEBOOK, UNNAMED_NOTEBOOK, Options
from .._errors import CheckpointError, DamagedCheckpoint
from .._store.attempts import Attempt, RunFolder
from .reading import Checkpoint

WHERE_TO_LOOK = "`%train list` shows the checkpoints on disk; give it the run's `--dir`, if that had one."
_START_AFRESH = "To start afresh, run the cell without `--resume`."


def newest_sound(
    checkpoints: list[Found], warn: Callable[[str], None], if_all_damaged: str = _START_AFRESH
) -> tuple[Checkpoint, Attempt]:
    """`checkpoints` has the oldest first."""
    for place, found in reversed(list(enumerate(checkpoints))):
        try:
            return Checkpoint.read(found.path), found.attempt
        except DamagedCheckpoint as error:
            warn(f"{error}{' Trying the checkpoint before it.' * bool(place)}")
            found.attempt.mark_damaged(found.entry)
    raise CheckpointError(f"Every checkpoint of this attempt is damaged. {if_all_damaged}")


def at_path(path: Path, warn: Callable[[str], None]) -> Checkpoint:
    """A checkpoint file, or the newest one in an attempt's or a run's folder."""
    if not path.is_dir():
        return Checkpoint.read(path)
    attempts = RunFolder(path).attempts() or [Attempt.read(path)]
    found = [Found(attempt, entry) for attempt in attempts for entry in attempt.checkpoints]
    if not found:
        raise CheckpointError(f"There is no checkpoint in {_text.path(path)}. {WHERE_TO_LOOK}")
    if len(attempts) > 1:
        latest = selection.latest(attempts)
        found.sort(key=lambda one: one.attempt is latest)
    return newest_sound(found, warn, WHERE_TO_LOOK)[0]


def is_sound(path: Path) -> bool:
    try:
        Checkpoint.read(path)
    except DamagedCheckpoint:
        return False
    except CheckpointError:  # such as a newer format
        _log.ignored("verifying a checkpoint")
    return True


def of_other_notebooks(options: Options, cell: str) -> tuple[list[Attempt], Attempt | None]:
    """The same run under a notebook's former name; and failing that, a namesake that may be worth a mention."""
    folders = [path / options.name for path in options.folder.iterdir() if path.name != options.notebook]
    runs = []
    for path in folders:
        with _log.ignoring(OSError, "reading a folder that may be someone else's"):
            if attempts := [attempt for attempt in RunFolder(path).attempts() if attempt.last]:
                runs.append(attempts)
    runs.sort(key=lambda attempts: attempts[-1].checkpoints[-1].time, reverse=True)
    for attempts in runs:
        latest = attempts[-1]
        # A copy of a notebook is a new experiment. Only one that is gone has been renamed.
        still_exists = latest.about.notebook and (options.folder / latest.about.notebook).exists()
        has_an_id = not latest.about.notebook and latest.folder.parents[1].name.startswith(COLAB_NOTEBOOK)
        if latest.about.cell == cell and not has_an_id and (not still_exists or options.notebook == UNNAMED_NOTEBOOK):
            return attempts, None
    return [], runs[0][-1] if runs else None
