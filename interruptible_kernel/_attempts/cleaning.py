"""`%train clean`: which attempts go, and why the others stay."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from .. import _text
from .._store.attempts import Attempt, size_of
from . import figures, selection
from .owners import owner_of


def kept(attempts: list[Attempt], in_use: Collection[Path], is_sound: Callable[[Path], bool]) -> dict[Attempt, str]:
    """Each with its reason. `in_use` has the checkpoints that this kernel has loaded, or is training from."""
    reasons: dict[Attempt, str] = {}
    cells = dict.fromkeys(map(_cell_of, attempts))
    for cell in cells:
        own = [attempt for attempt in attempts if _cell_of(attempt) == cell]
        reasons[own[-1]] = "the latest" + " of its cell" * (len(cells) > 1)
        for attempt in reversed(own):
            good = [one for one in attempt.checkpoints if one.finite and not attempt.is_diverged_at(one.step)]
            if any(is_sound(attempt.folder / entry.file) for entry in reversed(good)):
                reasons.setdefault(attempt, "it has the last sound checkpoint")
                break
    for path in in_use:
        reasons = {one: "this kernel has loaded it" for one in attempts if one.folder == path.parent} | reasons
    bests = [best for attempt in attempts if (best := selection.best_of(attempts, attempt))]
    for goal in dict.fromkeys(best.goal for best in bests):
        winner = min((best for best in bests if best.goal == goal), key=lambda best: goal.rank(best.value))
        reasons = {
            one: f"it has the best {goal.metric}" for one in attempts if one.folder == winner.path.parent
        } | reasons
    return reasons


def describe(attempt: Attempt) -> str:
    size = sum(size_of(attempt.folder / entry.file) for entry in attempt.checkpoints)
    if attempt.last:
        return f"{attempt.folder.name} (up to step {attempt.last.step:,}, {_text.size(size)})"
    return f"{attempt.folder.name} ({'only metrics' if figures.of(attempt).series else 'no checkpoint'})"


def _cell_of(attempt: Attempt) -> str:
    """In format 1 every edit looks like another cell, so those count as one."""
    return owner_of(attempt) if attempt.about.facts.owner else ""
