"""An attempt's curves and figures, from its metrics.csv."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from .._control.goal import Goal, goal_of, is_validation
from .._control.status import Curve
from .._metrics.history import MOST_CURVES, Series, read_rows
from .._metrics.redundant import RedundantCurves
from .._store.attempts import METRICS, Attempt


@dataclass
class Figures:
    """All that is known of an attempt's metrics."""

    step: int = 0  # the last that has any
    series: dict[str, Series] = field(default_factory=dict)
    lowest: dict[str, tuple[float, int]] = field(default_factory=dict)  # the value, and its step
    highest: dict[str, tuple[float, int]] = field(default_factory=dict)
    redundant: RedundantCurves = field(default_factory=RedundantCurves)

    def curves(self) -> tuple[Curve, ...]:
        return tuple(self.series[name].curve(name) for name in self.redundant.shown(self.series))[:MOST_CURVES]

    def best(self, goal: Goal) -> tuple[float, int] | None:
        return (self.lowest if goal.goes_down else self.highest).get(goal.metric)


_known: weakref.WeakKeyDictionary[Attempt, Figures] = weakref.WeakKeyDictionary()


def of(attempt: Attempt, *, after: int = -1) -> Figures:
    """As they were when this `Attempt` was first asked about."""
    if after >= 0:
        return _read(attempt.folder / METRICS, after)
    return _known.get(attempt) or _known.setdefault(attempt, _read(attempt.folder / METRICS, after))


def goals(attempts: Iterable[Attempt]) -> list[Goal]:
    """For each figure with a known direction: those of `--best` first, then those of a validation."""
    attempts = list(attempts)
    names = dict.fromkeys(name for attempt in attempts for name in of(attempt).series)
    texts = [attempt.about.goal for attempt in reversed(attempts)] + sorted(names, key=lambda n: not is_validation(n))
    found: dict[str, Goal] = {}
    for goal in filter(None, map(goal_of, texts)):
        found.setdefault(goal.metric, goal)
    return list(found.values())


def winners(attempts: list[Attempt]) -> set[Attempt]:
    """For each figure, the attempt that ended with the best value, and the one that ever had it."""
    found = set()
    for goal in goals(attempts):
        ends = {one: of(one).series[goal.metric].last for one in attempts if goal.metric in of(one).series}
        bests = {one: best[0] for one in attempts if (best := of(one).best(goal))}
        for values in (ends, bests):
            ranks = {one: goal.rank(value) for one, value in values.items() if math.isfinite(value)}
            found |= {min(ranks, key=ranks.__getitem__)} if ranks else set()
    return found


def _read(path: Path, after: int) -> Figures:
    found = Figures()
    for step, name, value in read_rows(path):
        if step > after:
            found.step = max(found.step, step)
            (found.series.get(name) or found.series.setdefault(name, Series())).add(step, value)
            found.redundant.see(step, name, value)
            if -math.inf < value < found.lowest.get(name, (math.inf,))[0]:
                found.lowest[name] = value, step
            if math.inf > value > found.highest.get(name, (-math.inf,))[0]:
                found.highest[name] = value, step
    return found
