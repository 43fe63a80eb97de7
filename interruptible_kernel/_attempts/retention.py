"""Decides which checkpoints go: by `--keep` or by thinning, and then to stay within the disk budget."""

from __future__ import annotations

import functools
import math
import shutil
from collections.abc import Iterator

from .. import _text
from .._control.goal import goal_of
from .._control.options import Options
from .._store.attempts import Attempt, size_of
from .._store.manifest import CheckpointEntry
from . import figures, selection
from .selection import Found

_DEFAULT_BUDGET, _SHARE_OF_THE_DISK = 10**10, 1 / 4
_NEWEST, _LATEST_ATTEMPTS = 2, 3  # checkpoints that thinning leaves; attempts whose last one the budget leaves


class Retention:
    """For one run. Whichever thread has just written a checkpoint calls it."""

    def __init__(self) -> None:
        self.bad_from = math.inf  # the step from which the loss looks wrong
        self._has_told = False
        self._size_of = functools.cache(lambda checkpoint, written_at: size_of(checkpoint))

    def apply(self, attempts: list[Attempt], current: Attempt, options: Options) -> str:
        """Return what to tell the user."""
        needed = {found.path for found in self._needed(attempts, current)} | {options.source}
        sound = current.checkpoints
        kept = sound[-options.keep :] if options.keep else thinned(sound)
        names = {entry.file for entry in kept} | {one.name for one in needed if one and one.parent == current.folder}
        current.remove([entry for entry in current.entries if entry.file not in names])
        on_disk = [
            Found(one, entry) for one in attempts for entry in one.checkpoints if (one.folder / entry.file).exists()
        ]
        sizes = {found.path: self._size_of(found.path, found.entry.time) for found in on_disk}
        total = sum(sizes.values())
        budget = options.disk_budget or min(
            _DEFAULT_BUDGET, int(_SHARE_OF_THE_DISK * (shutil.disk_usage(current.folder).free + total))
        )
        deleted: list[Found] = []
        for found in _least_useful_first(attempts, current, options) if total > budget else ():
            if found.path not in needed and found.path in sizes:  # one that is only in a mirror takes no room
                found.attempt.remove([found.entry])
                if found.entry in found.attempt.entries:
                    break  # it is held open; a more useful one must not go in its place
                deleted.append(found)
                if (total := total - sizes[found.path]) <= budget:
                    break
        for attempt in {found.attempt for found in deleted} - {current}:
            attempt.save_manifest()
        return self._describe(deleted, current, options.name, budget)

    def _needed(self, attempts: list[Attempt], current: Attempt) -> Iterator[Found]:
        for attempt in attempts:
            goal = goal_of(attempt.about.goal)
            if goal and (best := selection.best_among(selection.leading_to(attempts, attempt), goal)):
                yield best
        pinned = current.pinned()
        yield from (Found(current, entry) for entry in current.checkpoints if entry.file in pinned)
        if good := selection.last_good(attempts, current, self.bad_from):
            yield good

    def _describe(self, deleted: list[Found], current: Attempt, name: str, budget: int) -> str:
        """The current attempt may lose one at every checkpoint from now on, which is said once."""
        if self._has_told:
            deleted = [found for found in deleted if found.attempt is not current]
        if not deleted:
            return ""
        self._has_told |= any(found.attempt is current for found in deleted)
        lines = [
            f"{attempt}: step {', '.join(str(found.entry.step) for found in deleted if found.attempt is attempt)}"
            + (", and more of its older ones as it goes on" if attempt is current else "")
            + ("" if attempt.last else ", which leaves it no weights")
            for attempt in dict.fromkeys(found.attempt for found in deleted)
        ]
        return (
            f"To keep `{name}` within its disk budget of {_text.size(budget)}, these checkpoints were deleted:"
            f"{_text.bullets(lines)}\nAll metrics and settings stay. For more room, run "
            f'`%config TrainMagics.disk_budget = "{max(1, round(5 * budget / 1e9))}GB"` before the next `%%train`.'
        )


def thinned(entries: list[CheckpointEntry]) -> list[CheckpointEntry]:
    """No gap is made wider than half its age, so their number grows with the logarithm of the run's length."""
    kept = list(entries)
    for place in reversed(range(1, len(kept) - _NEWEST)):
        if 2 * (kept[place + 1].step - kept[place - 1].step) <= kept[-1].step - kept[place + 1].step:
            del kept[place]
    return kept


def _least_useful_first(attempts: list[Attempt], current: Attempt, options: Options) -> Iterator[Found]:
    earlier = [attempt for attempt in attempts if attempt is not current and attempt.last]
    for attempt in earlier:
        good = selection.last_good([attempt], attempt, attempt.about.diverged_at or math.inf)
        yield from (Found(attempt, one) for one in attempt.checkpoints[:-1] if not good or one != good.entry)
    while not options.keep and len(own := current.checkpoints) > _NEWEST + 1:
        gaps = sorted(range(1, len(own) - _NEWEST), key=lambda place: _relative_gap(own, place))
        for place in gaps:
            yield Found(current, own[place])
            if len(current.checkpoints) < len(own):
                break
        else:
            break
    spared = _spared(attempts, earlier)
    yield from (Found(one, entry) for one in earlier if one not in spared for entry in one.checkpoints)
    yield from (Found(current, entry) for entry in current.checkpoints[:-_NEWEST] if not options.keep)


def _relative_gap(entries: list[CheckpointEntry], place: int) -> float:
    return (entries[place + 1].step - entries[place - 1].step) / (entries[-1].step - entries[place].step + 1)


def _spared(attempts: list[Attempt], earlier: list[Attempt]) -> set[Attempt]:
    """Those whose last checkpoint stays until `%train clean`."""
    furthest = sorted(earlier, key=lambda attempt: attempt.checkpoints[-1].step)[-1:]
    each_cells = {attempt.about.facts.owner: attempt for attempt in attempts}.values()
    return {*earlier[-_LATEST_ATTEMPTS:], *furthest, *each_cells, *figures.winners(earlier)}
