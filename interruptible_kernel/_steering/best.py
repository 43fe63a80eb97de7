"""Decides when the weights are the best so far, and gives their checkpoint its score.

A score belongs to the weights that were evaluated. So it is checked against them as the checkpoint is taken, and what
cannot be kept is reported. `evaluations.py` finds the figures that have to be read before training goes on.
"""

from __future__ import annotations

import math
import time
import weakref
from dataclasses import dataclass

import torch

from .. import _text
from .._checkpoint.saver import Saver
from .._control.goal import goal_of, is_validation
from .._metrics.history import MetricHistory
from .._metrics.words import looks_like_a_metric
from .._source.sites import Site
from .._state.checksum import checksum
from .._state.objects import kinds, sharded
from .._state.objects.looking import is_a
from .._tracing.baseline import Baseline
from .._tracing.trace import Trace

_MOST_COST = 0.02  # of the time, for a figure that `--best` has not named
_FIRST_GUESS = 0.01  # seconds for a checkpoint, before one has been timed
_STEPS_IN_A_MEAN = 100  # where there are no epochs

_Weights = list[weakref.ref[torch.nn.Parameter]]


@dataclass
class _Evaluated:
    """The weights at one moment."""

    steps: int
    weights: _Weights
    digest: int | None
    value: float = math.nan


class BestKeeper:
    """Belongs to the training thread. With several ranks, only the first one's figures count."""

    def __init__(
        self, trace: Trace, baseline: Baseline, saver: Saver, history: MetricHistory, *, is_alone: bool
    ) -> None:
        options = trace.control.options
        self.goal = options.best
        self.is_owed = False  # a checkpoint, at the next safe point
        self.is_active = bool(options.best) or (options.finds_best and is_alone)
        self._trace, self._control, self._baseline = trace, trace.control, baseline
        self._saver, self._history, self._finds = saver, history, options.finds_best and is_alone
        self._is_given, self._has_begun, self._has_been_seen = bool(options.best), False, False
        self._bar, self._repeated = math.inf, math.nan
        self._pending: _Evaluated | None = None
        self._marked: _Evaluated | None = None
        self._sum: float | torch.Tensor = 0.0
        self._count, self._logged_at, self._is_per_step = 0, -2, False
        self._first_step, self._is_mean_partial = 0, False
        self._began = self._seen_at = time.monotonic()
        self._spent, self._cost = 0.0, _FIRST_GUESS
        self._told: set[str] = set()

    def wants(self, name: str) -> bool:
        if not self._has_begun:
            self._begin()
        if self.goal or not self._finds:
            return bool(self.goal and self.goal.metric == name)
        return is_validation(name) and looks_like_a_metric(name) and bool(goal_of(name))

    def is_an_evaluation(self, name: str, site: Site) -> bool:
        """As opposed to a figure that each step makes as it trains."""
        return is_validation(name) or site.is_conditional

    def see(self, name: str, value: float | torch.Tensor, is_each_step: bool | None = False) -> None:
        """`is_each_step` is None for a logged figure, of which only the next steps can tell."""
        if not (self._saver.attempt and self.wants(name)):
            return
        self._adopt(name)
        steps = self._trace.journal.steps
        if is_each_step is None and not is_validation(name):
            is_first_step = self._logged_at < 0 and steps <= self._first_step + 1 and self._trace.step is not None
            self._is_per_step |= steps == self._logged_at + 1
            self._logged_at, is_each_step = steps, self._is_per_step or is_first_step
        if is_each_step and not is_validation(name):
            self._add_to_the_mean(value)
        else:
            self._compare(float(value))

    def mark(self, name: str, value: float) -> None:
        """The figure has just been assigned, so these are the weights that it is of."""
        if not self._saver.attempt:
            return
        self._adopt(name)
        if self.goal and self.goal.rank(value) < self._bar and self._can_afford():
            self._marked = self._now()

    def miss(self, name: str, value: float) -> None:
        """A figure that may be of other weights than the present ones."""
        self._adopt(name)
        if self.goal and self._saver.attempt and self.goal.rank(value) < self._bar:
            self._bar = self.goal.rank(value)
            self.give_up("the weights may have changed since it was measured")

    def pass_over(self, name: str, value: float) -> None:
        """A figure from before the resume, whose weights are gone."""
        self._repeated = value if self.wants(name) else self._repeated

    def epoch_done(self, *, is_overdue: bool = False) -> None:
        """`is_overdue` if epochs have gone by, and nothing in their loop assigns the figure."""
        if self._count:
            self._compare_the_mean()
        seen = [curve.name for curve in self._history.curves()] if self._is_given and not self._has_been_seen else []
        if any(map(is_validation, seen)) or (seen and is_overdue):
            self.tell_if_unseen()

    def take_if_overwritten(self) -> dict[str, float]:
        """The scores that are owed to weights which have changed since. Only an earlier copy can have those."""
        pending = self._pending
        if not (self.is_owed and pending and self.goal) or _sum_of(pending.weights) == pending.digest:
            return {}
        self.is_owed = False
        return {self.goal.metric: pending.value}

    def scores(self) -> dict[str, float]:
        """For a checkpoint that is taken now."""
        pending, was_owed, self.is_owed = self._pending, self.is_owed, False
        if pending is None or self.goal is None:
            return {}
        if pending.steps != self._trace.journal.steps:
            self.give_up("the weights were trained before they could be saved") if was_owed else None
            return {}
        if (digest := _sum_of(pending.weights)) != pending.digest:
            if not was_owed:
                return {}
            if not self._is_given:
                self.give_up("your code changes the weights after it measures that")
                return {}
            self._tell(
                f"Your code changes the weights after it measures `{self.goal.metric}`, so the best checkpoint holds "
                "them as they are after that change."
            )
            pending.digest = digest
        return {self.goal.metric: pending.value}

    def give_up(self, why: str) -> None:
        """The best on disk is no longer the best, so it is not called that."""
        self.is_owed, self._pending = False, None
        assert self.goal
        self._saver.set_goal(None, is_given=False)
        self._control.best_note = f"{self.goal.metric} is not kept: {why}"
        if self._is_given:
            self._tell(f"The best `{self.goal.metric}` so far could not be kept: {why}.")

    def note_cost(self, seconds: float) -> None:
        self._spent, self._cost = self._spent + seconds, seconds

    def tell_if_unseen(self) -> None:
        if self.goal and self._is_given and self._saver.attempt and not self._has_been_seen:
            names = [curve.name for curve in self._history.curves()]
            if self.goal.metric not in names:
                choices = f" It has {_text.names(names, 12)}." if names else ""
                self._tell(
                    f"`--best`: the run has had no metric called `{self.goal.metric}` so far.{choices} `ik.log` "
                    "records any other number.",
                    "unseen",
                )

    def _begin(self) -> None:
        """The attempt is known only once a resume has arrived."""
        self._has_begun, self._first_step = True, self._trace.journal.steps
        self._is_mean_partial = self._first_step > 1
        about = self._saver.attempt.about if self._saver.attempt else None
        if about and about.goal and self._finds and not self.goal:
            self.goal, self._is_given = goal_of(about.goal), about.is_goal_given

    def _adopt(self, name: str) -> None:
        if self._has_been_seen:
            return
        goal = self.goal = self.goal or goal_of(name)
        assert goal
        self._has_been_seen = True
        earlier = self._history.curve(name)
        if (best := self._control.best) and best.goal == goal:
            self._bar = goal.rank(best.value)
        elif earlier and earlier.points and not self._is_given:
            self._bar = min(goal.rank(value) for point in earlier.points for value in (point.low, point.high))
        if earlier and math.isnan(self._repeated):
            self._repeated = earlier.last  # its variable still holds that

    def _compare(self, value: float) -> None:
        assert self.goal
        is_better = math.isfinite(value) and self.goal.rank(value) < self._bar and value != self._repeated
        if is_better:
            self._bar = self.goal.rank(value)
        if is_better and self._can_afford():
            marked = self._marked if self._marked and self._marked.steps == self._trace.journal.steps else self._now()
            self._pending, self._marked = _Evaluated(marked.steps, marked.weights, marked.digest, value), None
            self._saver.set_goal(self.goal, is_given=self._is_given)
            self._control.best_note = ""
            self.is_owed = self._control.attention = True
        elif is_better:
            self.give_up(f"it would cost over {_MOST_COST:.0%} of the time. --best {self.goal.metric} keeps it")
        self._seen_at = time.monotonic()

    def _can_afford(self) -> bool:
        now = time.monotonic()
        return (
            self._is_given
            or self._cost <= _MOST_COST * (now - self._seen_at)
            or self._spent + self._cost <= _MOST_COST * (now - self._began)
        )

    def _add_to_the_mean(self, value: float | torch.Tensor) -> None:
        self._sum, self._count = self._sum + value, self._count + 1
        if self._count == _STEPS_IN_A_MEAN and sum(len(frame.loops) for frame in self._trace.frame.stack()) == 1:
            self._compare_the_mean()

    def _compare_the_mean(self) -> None:
        assert self.goal
        total, count, is_partial = float(self._sum), self._count, self._is_mean_partial
        self._sum, self._count, self._is_mean_partial = 0.0, 0, False
        if count > 1:
            self._tell(
                f"`{self.goal.metric}` is a metric of each training step, so `--best` compares its mean over each "
                "epoch, "
                f"or over {_STEPS_IN_A_MEAN} steps where there are no epochs.",
                is_warning=False,
            )
        if not is_partial:
            self._compare(total / count)

    def _now(self) -> _Evaluated:
        visits = self._trace.registry.reachable(self._baseline.roots(self._trace.frame), kinds.is_dataset)
        found = [visit.value for visit in visits if is_a(visit.value, torch.nn.Parameter)]
        weights = [weakref.ref(one) for one in found if one.requires_grad and not kinds.is_lazy(one)]
        return _Evaluated(self._trace.journal.steps, weights, _sum_of(weights))

    def _tell(self, text: str, key: str = "", *, is_warning: bool = True) -> None:
        if (key or text) not in self._told:
            self._told.add(key or text)
            self._control.tell(text, is_warning=is_warning)


def _sum_of(weights: _Weights) -> int | None:
    return checksum([None if (one := reference()) is None else sharded.local(one).detach() for reference in weights])
