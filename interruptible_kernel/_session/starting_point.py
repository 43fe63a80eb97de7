"""Chooses where a run starts: afresh, or from which checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from .. import _text
from .._attempts import overview, owners, selection
from .._attempts.selection import Found
from .._checkpoint import search
from .._checkpoint.reading import Checkpoint
from .._checkpoint.saver import Saver
from .._control import advice
from .._control.control import Control
from .._control.status import Divergence, Written
from .._distributed.ranks import Ranks
from .._errors import CheckpointError
from .._mirror import transfers
from .._store.attempts import Attempt, size_of


class StartingPoint(NamedTuple):
    """A checkpoint to resume, and its attempt if the run is to go on in that."""

    checkpoint: Checkpoint
    attempt: Attempt | None = None


def choose_start(control: Control, saver: Saver, ranks: Ranks) -> StartingPoint | None:
    """Rank zero chooses, and each other rank reads its own part of the same file."""
    start = _Choice(control, saver).make() if ranks.is_rank_zero else None
    path = ranks.first(start.checkpoint.path if start else None)
    return start or (StartingPoint(Checkpoint.read(path, ranks.rank)) if path else None)


class _Choice:
    """Among the run's attempts. It names those that the user may have meant instead."""

    def __init__(self, control: Control, saver: Saver) -> None:
        self._control, self._options, self._cell = control, control.options, saver.cell
        self._attempts = saver.folder.attempts()
        self._own = owners.own(control.options.facts, saver.cell, self._attempts)
        self._warn: Callable[[str], None] = functools.partial(control.tell, is_warning=True)

    def make(self) -> StartingPoint | None:
        source = self._options.source
        if not (source or self._options.resume):
            self._offer_unfinished_work()
            return None
        start = StartingPoint(search.at_path(source, self._warn)) if source else self._to_resume()
        for attempt in self._attempts:
            if start and attempt.folder == start.checkpoint.path.parent:
                self._control.best = selection.best_of(self._attempts, attempt)
                self._tell_if_diverged(attempt, start.checkpoint.step)
        self._fetch_the_best()
        return start

    def _fetch_the_best(self) -> None:
        """`run.best` is a path that the user's own code opens."""
        if (best := self._control.best) and not best.path.exists():
            try:
                transfers.fetch(best.path)
            except CheckpointError as error:
                self._warn(f"The best checkpoint is not on this machine. {error}")

    def _offer_unfinished_work(self) -> None:
        earlier = next((attempt for attempt in reversed(self._own) if attempt.last), None)
        if earlier and (last := earlier.last) and overview.state_of(earlier) not in ("finished", "diverged"):
            path = earlier.folder / last.file
            self._control.continuable = Written(path, last.step, size_of(path), last.time)
            self._control.tell(
                f"Starting afresh, since the line has no `--resume`. An unfinished attempt (step {last.step:,}) is on "
                f"disk and is kept; {_how_to_go_on_from(str(earlier))}."
            )

    def _to_resume(self) -> StartingPoint | None:
        own = list(self._own)
        if not any(attempt.last for attempt in self._attempts):
            return self._of_another_notebook()
        while own and not selection.leading_to(self._attempts, own[-1]):
            died = own.pop()
            before = next((one for one in reversed(own) if one.last), None)
            if before and before.checkpoints[-1].time < died.about.started and not _is_repeated(before, died):
                self._control.tell(
                    f"{died} has no checkpoint, so the run starts from the beginning. An earlier experiment, "
                    f"{before}, is "
                    f"{overview.state_of(before)} at step {overview.step_of(before):,}; "
                    f"{_how_to_go_on_from(str(before))}."
                )
                return None
        if not own:
            other = next(attempt for attempt in reversed(self._attempts) if attempt.last)
            self._control.tell(
                "This cell has no checkpoint to resume, so it starts from the beginning. "
                f"{other} is another cell's; {_how_to_go_on_from(str(other))}."
            )
            return None
        line = selection.leading_to(self._attempts, own[-1])
        # If all of those are damaged, an earlier try at the same experiment will do.
        spare = [Found(one, entry) for one in own[:-1] if _is_repeated(one, own[-1]) for entry in one.checkpoints]
        checkpoint, attempt = search.newest_sound(spare * (not own[-1].about.branch) + line, self._warn)
        self._name_one_that_got_further(own[-1], checkpoint.step)
        then, now = attempt.about.facts.follows, self._options.facts.follows
        if then and now and then != now:
            self._warn(
                f"{attempt} began from the weights of {then}. The model now holds those of {now}, and this resume "
                "replaces them. To build on the new ones, run the cell that made them again, and then this one without "
                "`--resume`."
            )
        return StartingPoint(checkpoint, attempt if attempt is own[-1] else None)

    def _name_one_that_got_further(self, chosen: Attempt, step: int) -> None:
        rewound: set[Attempt | None] = {chosen}
        while parent := selection.parent_of(self._attempts, chosen):
            rewound.add(chosen := parent)
        owner = self._options.facts.owner
        others = [one for one in self._attempts if one not in rewound and (not owner or owners.owner_of(one) == owner)]
        reached = {one: last.step for one in reversed(others) if (last := one.last) and last.step > step}
        if further := max(reached, key=reached.__getitem__, default=None):
            self._control.tell(
                f"{further} got further, to step {reached[further]:,} ({overview.state_of(further)}); "
                f"{_how_to_go_on_from(str(further))}."
            )

    def _tell_if_diverged(self, attempt: Attempt, step: int) -> None:
        began = attempt.about.diverged_at
        if began is not None and attempt.is_diverged_at(step):
            good = selection.last_good(self._attempts, attempt, began)
            way_back = advice.way_back(self._options, good.entry.step if good else None, 0)
            self._control.divergence = Divergence(began, f"The loss had diverged at step {began:,}.", way_back)
            self._warn(f"This checkpoint is from after the loss diverged, at step {began:,}. {way_back}")

    def _of_another_notebook(self) -> StartingPoint | None:
        attempts, namesake = search.of_other_notebooks(self._options, self._cell)
        if attempts:
            checkpoint, attempt = search.newest_sound(selection.leading_to(attempts, attempts[-1]), self._warn)
            self._control.tell(f"Found this run under the notebook name `{attempt.folder.parent.parent.name}`.")
            return StartingPoint(checkpoint)
        how = _how_to_go_on_from(_text.argument(_text.path(namesake.folder))) if namesake else ""
        hint = f" Another notebook has a run of this name; {how}." if how else ""
        self._control.tell(
            f"There is no checkpoint of `{self._options.name}` to resume, so it starts from the beginning.{hint}"
        )
        return None


def _is_repeated(before: Attempt, died: Attempt) -> bool:
    """Whether the one that died was the same unfinished experiment, begun again by a forgotten `--resume`."""
    first, second = before.about.settings, died.about.settings
    is_same = before.about.cell == died.about.cell and all(first[key] == second[key] for key in first.keys() & second)
    return is_same and overview.state_of(before) not in ("finished", "diverged")


def _how_to_go_on_from(which: str) -> str:
    return f"to continue that one instead, stop this run and add `--from {which}` to the `%%train` line"
