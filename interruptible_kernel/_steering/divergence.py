"""Notices a loss that is not finite or has blown up, and says which checkpoint is from before that."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from .. import _text
from .._checkpoint.saver import Saver
from .._control import advice
from .._control.control import Control
from .._control.status import Divergence, Notice
from .._metrics.history import MetricHistory

# A loss has blown up when, for some steps in a row, it is far above both its recent level and its first value. A new
# fold goes back only to the first value, and the recent level follows a slow rise.
_OVER_THE_LEVEL, _OVER_THE_START, _IN_A_ROW = 100, 30, 5
_RISING, _FOLLOWS = 10, 0.01  # times the level at which a rise begins; the weight of each value in the level
_MOST_TOLD = 3


@dataclass
class _Loss:
    """One loss, as far as it has been seen."""

    start: float
    level: float  # a running geometric mean, which stands still while the loss is far above it
    rising_since: int | None = None
    far_above: int = 0

    def add(self, step: int, value: float) -> bool:
        """Return whether it looks wrong."""
        level, is_finite = self.level, math.isfinite(value)
        is_rising = not is_finite or (value > _RISING * level and value > 2 * self.start)
        self.rising_since = (self.rising_since or step) if is_rising else None
        if is_rising and (not is_finite or value > max(_OVER_THE_LEVEL * level, _OVER_THE_START * max(self.start, 1))):
            self.far_above += 1
            return self.far_above >= _IN_A_ROW or not is_finite
        self.level, self.far_above = level * ((abs(value) + 1e-12) / level) ** _FOLLOWS, 0
        return False


class DivergenceWatch:
    """Is shown each new value, under the history's lock, by whichever thread drains it."""

    def __init__(self, control: Control, history: MetricHistory, saver: Saver) -> None:
        self._control, self._history, self._saver = control, history, saver
        self._losses: dict[str, _Loss] = {}
        self._wrong: dict[str, Divergence] = {}
        self._told = 0

    def see(self, step: int, name: str, value: float) -> None:
        is_new = name not in self._losses
        loss = self._first_seen(name, value) if is_new else self._losses[name]
        was_rising = loss.rising_since
        is_wrong = loss.add(step, value)
        if loss.rising_since != was_rising or is_new:
            self._saver.retention.bad_from = min(one.rising_since or math.inf for one in self._losses.values())
        known = self._wrong.get(name)
        if is_wrong and (known is None or (known.is_finite and not math.isfinite(value))):
            self._report(step, name, value, loss)
        elif (known or is_new) and not (is_wrong or loss.far_above):
            self._wrong.pop(name, None)
            self._publish()
            if known and not self._wrong and self._told <= _MOST_TOLD:
                self._control.tell(f"`{name}` has recovered: it is {_text.number(value)} at step {step:,}.")

    def checkpoint_written(self) -> None:
        """It may have been on its way to the disk when the loss went wrong."""
        with self._history.lock:
            for name, one in list(self._wrong.items()):
                self._wrong[name] = dataclasses.replace(one, way_back=self._way_back(one.step))
                self._publish()

    def _first_seen(self, name: str, value: float) -> _Loss:
        """After a resume, the chart knows how it began, and the attempt whether it had diverged."""
        points = curve.points if (curve := self._history.curve(name)) else ()
        first = abs(points[0].high if points else value)
        first = max(first, 1e-12) if math.isfinite(first) else 1.0
        loss = self._losses[name] = _Loss(first, first)
        for point in points:
            loss.add(math.ceil(point.step), point.mean)
        if loss.rising_since and self._saver.attempt and self._saver.attempt.about.diverged_at:
            loss.rising_since = self._saver.attempt.about.diverged_at
        return loss

    def _report(self, step: int, name: str, value: float, loss: _Loss) -> None:
        control, began, is_finite = self._control, loss.rising_since or step, math.isfinite(value)
        if is_finite:
            what = (
                f"`{name}` blew up at step {began:,}, from about {_text.number(loss.level)} to {_text.number(value)}."
            )
            why = "Likely cause: too high a learning rate."
        else:
            rise = f", after rising from step {began:,}" * (began < step)
            what = f"`{name}` stopped being finite at step {step:,} ({value}){rise}."
            why = "Likely cause: too high a learning rate, or a NaN in the data, which `%train doctor LOADER` finds."
        is_first = not self._wrong
        is_news = all(one.is_finite and not is_finite for one in self._wrong.values())
        began = min([began, *(one.step for one in self._wrong.values())])
        way_back = self._way_back(began) if self._saver.attempt else ""
        pauses = is_news and not is_finite and control.options.pauses_on_nan
        self._wrong[name] = Divergence(began, f"{what} {why}" if pauses else what, way_back, is_finite)
        self._publish()
        self._told += is_news
        if pauses:
            control.pause()  # whose summary tells of it
        elif is_news and self._told <= _MOST_TOLD:
            # Not among the panel's warnings, since it shows the divergence itself for as long as that lasts.
            control.pass_on(Notice(f"{what} {why}\n{way_back}".strip() if is_first else what, is_warning=True))

    def _way_back(self, bad_step: int) -> str:
        good = self._saver.last_good(bad_step)
        rates = curve.points if (curve := self._history.curve("lr")) else ()
        rate = next((point.low for point in reversed(rates) if good and point.step <= max(1, good.entry.step)), 0.0)
        return advice.way_back(self._control.options, good.entry.step if good else None, rate / 10)

    def _publish(self) -> None:
        first = min(self._wrong.values(), key=lambda one: (one.step, one.is_finite), default=None)
        self._control.divergence = first
        if attempt := self._saver.attempt:
            attempt.about.diverged_at = first.step if first else None
