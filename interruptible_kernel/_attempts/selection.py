"""Picks a checkpoint among a run's attempts: the best, one by its step, or the last from before it diverged."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import NamedTuple

from .. import _text
from .._control.goal import Goal, goal_of
from .._control.status import Best
from .._errors import BadInput
from .._store.attempts import Attempt
from .._store.manifest import CheckpointEntry

_STEP = re.compile(r"\d[\d_,]{0,24}", re.A)
_ATTEMPT = re.compile(r"attempt-(\d{1,9})", re.A | re.I)


class Found(NamedTuple):
    """A checkpoint, with its attempt."""

    attempt: Attempt
    entry: CheckpointEntry

    @property
    def path(self) -> Path:
        return self.attempt.folder / self.entry.file


def is_which(word: str) -> bool:
    """Whether it names a checkpoint other than by its path."""
    return bool(word.lower() == "best" or _STEP.fullmatch(word) or _ATTEMPT.fullmatch(word))


def parent_of(attempts: list[Attempt], attempt: Attempt) -> Attempt | None:
    number = attempt.about.branch.attempt if attempt.about.branch else None
    return next((one for one in attempts if one.number == number and one.number < attempt.number), None)


def leading_to(attempts: list[Attempt], attempt: Attempt) -> list[Found]:
    """Its checkpoints, after those of the attempts that it branched from, up to the branch. Oldest first."""
    found, until = [Found(attempt, entry) for entry in attempt.checkpoints], math.inf
    while attempt.about.branch and (parent := parent_of(attempts, attempt)):
        until, attempt = min(until, attempt.about.branch.step), parent
        found[:0] = [Found(parent, entry) for entry in parent.checkpoints if entry.step <= until]
    return found


def latest(attempts: list[Attempt]) -> Attempt | None:
    """The one that was last trained. With several cells under one name, that need not have the highest number."""
    usable = [attempt for attempt in attempts if leading_to(attempts, attempt)]
    return max(reversed(usable), key=lambda one: one.last.time if one.last else one.about.started, default=None)


def best_among(checkpoints: list[Found], goal: Goal | None) -> Found | None:
    if goal is None:
        return None
    scored = [found for found in checkpoints if goal.metric in found.entry.scores]
    return min(scored, key=lambda found: goal.rank(found.entry.scores[goal.metric]), default=None)


def best_of(attempts: list[Attempt], attempt: Attempt) -> Best | None:
    goal = goal_of(attempt.about.goal)
    found = best_among(leading_to(attempts, attempt), goal)
    return Best(found.path, found.entry.step, goal, found.entry.scores[goal.metric]) if found and goal else None


def last_good(attempts: list[Attempt], attempt: Attempt, bad_step: float) -> Found | None:
    finite = [one for one in leading_to(attempts, attempt) if one.entry.finite]
    good = [one for one in finite if not attempt.is_diverged_at(one.entry.step, bad_step)]
    return good[-1] if good else None


def named(which: str, attempts: list[Attempt], current: Attempt | None) -> Found:
    """`best` and a step are looked for in the current attempt, and in what led to it."""
    if match := _ATTEMPT.fullmatch(which):
        usable = {attempt.number: Found(attempt, last) for attempt in attempts if (last := attempt.last)}
        if int(match[1]) not in usable:
            choices = _text.names((f"attempt-{number}" for number in usable), 20)
            others = f"These have one: {choices}" if choices else "No attempt of this run has one"
            raise BadInput(f"There is no checkpoint of {which}. {others}.")
        return usable[int(match[1])]
    line = leading_to(attempts, current) if current else []
    if not (current and line):
        raise BadInput(f"This run has no checkpoint on disk, so `{which}` names none.")
    if which.lower() == "best":
        if found := best_among(line, goal_of(current.about.goal)):
            return found
        raise BadInput(
            f"{current} has no best checkpoint: `%%train --best val_loss` keeps one, of a variable or of `ik.log`. "
            f"{_steps(line)}"
        )
    step = int(re.sub(r"\D", "", which))
    if earlier := [found for found in line if found.entry.step <= step]:
        return _as_first_saved(earlier)
    raise BadInput(f"{current} has no checkpoint at or before step {step:,}. {_steps(line)}")


def before(step: int, attempts: list[Attempt], current: Attempt | None) -> Found:
    line = leading_to(attempts, current) if current else []
    if earlier := [found for found in line if found.entry.step < step]:
        return _as_first_saved(earlier)
    raise BadInput(f"There is no checkpoint before step {step:,} to go back to. {_steps(line)}".strip())


def _as_first_saved(line: list[Found]) -> Found:
    """The last step's. A branch may have saved that step again, with its `--set`."""
    same = [found for found in line if found.entry.step == line[-1].entry.step]
    return [found for found in same if found.attempt is same[0].attempt][-1]


def _steps(line: list[Found]) -> str:
    steps = _text.names(map(str, dict.fromkeys(found.entry.step for found in line)), 30).replace("`", "")
    return steps and f"It has checkpoints of step{'s' * (' ' in steps)} {steps}."
