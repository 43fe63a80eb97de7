"""A chart's vertical axis.

The bulk of the values get a linear or a logarithmic scale. Values far from them would flatten the rest, and cutting
them off would hide them. So they are squeezed into a band at the top or the bottom, labelled with the extreme.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence

from ... import _text
from ..._control.goal import goal_of
from ..._control.status import Point
from . import lines

HEIGHT = 1000  # places run from 0 at the top to this
_TOP_BAND, _BOTTOM_BAND = 200, 130
_LARGEST = 1e300  # differences of larger values overflow


class Axis:
    """Fitted to the `curves`. The `others` are only kept in view."""

    def __init__(self, name: str, curves: Sequence[Sequence[Point]], others: Iterable[Point] = ()) -> None:
        points = [point for curve in curves for point in curve]
        values = [value for point in (*points, *others) for value in (point.low, point.high)] or [0.0]
        self.lowest, self.highest = min(values), max(values)
        goal, is_held = goal_of(name), lines.is_held(name)
        if is_held:
            bulk = [value for point in points for value in (point.low, point.high)]
        else:
            bulk = [level for curve in curves for level in _bulk(lines.levels(curve), bool(goal and goal.goes_down))]
        bulk = sorted(bulk or values)
        # A schedule that glides down to nothing is best known by its shape; one that falls in a few steps is not.
        may_be_log = len(set(bulk)) <= 8 if is_held else not goal or goal.goes_down
        self.is_log = may_be_log and _needs_a_log_scale(bulk)
        self._floor = math.log10(min(value for value in (*values, *bulk) if value > 0)) - 1 if self.is_log else 0.0
        self._bottom, self._top = self._scaled(self.lowest), self._scaled(self.highest)
        self._low, self._high = self._main_range(bulk, points, values)
        self.upper_edge = _TOP_BAND * (self._top > self._high)
        self.lower_edge = HEIGHT - _BOTTOM_BAND * (self._bottom < self._low)
        self._digits = 4
        self._ticks = self._find_ticks()

    def place(self, value: float) -> float:
        scaled, low, high = self._scaled(value), self._low, self._high
        if scaled > high:
            return self.upper_edge * (1 - self._squeezed(scaled - high, self._top - high))
        if scaled < low:
            return self.lower_edge + (HEIGHT - self.lower_edge) * self._squeezed(low - scaled, low - self._bottom)
        if high == low:
            return HEIGHT / 2
        return self.upper_edge + (self.lower_edge - self.upper_edge) * ((high - scaled) / (high - low))

    def is_squeezed(self, value: float) -> bool:
        return self._low < self._high and not self._low <= self._scaled(value) <= self._high

    def ticks(self) -> list[tuple[float, str]]:
        values = [*[self.lowest] * (self.lower_edge < HEIGHT), *self._ticks, *[self.highest] * (self.upper_edge > 0)]
        return [(value, self.text(value)) for value in values]

    def text(self, value: float) -> str:
        """With as many digits as it takes to tell this chart's values apart."""
        if self._digits <= 4 or not abs(value - self._low) < max(abs(self._low), abs(self._high)) / 4:
            return _text.number(value)
        return f"{value:.{self._digits}g}"

    def _scaled(self, value: float) -> float:
        if self.is_log:
            return math.log10(value) if value > 0 else self._floor
        return value if -_LARGEST < value < _LARGEST else math.copysign(_LARGEST, value)

    def _squeezed(self, distance: float, farthest: float) -> float:
        unit = self._high - self._low
        if distance >= farthest or not unit:
            return 1.0
        whole = math.log(farthest + unit) - math.log(unit)
        return (math.log(distance + unit) - math.log(unit)) / whole if whole else 0.0

    def _main_range(self, bulk: list[float], points: list[Point], values: list[float]) -> tuple[float, float]:
        """The bulk, and all that is near enough not to flatten it."""
        if self.is_log:
            bulk, values = [value for value in bulk if value > 0], [value for value in values if value > 0]
        low, high = self._scaled(bulk[0]), self._scaled(bulk[-1])
        if self.is_log:
            reach = 0.75 * (high - low)
        else:
            noise = statistics.median([min(p.mean - p.low, p.high - p.mean, _LARGEST) for p in points] or [0.0])
            reach = max(1.5 * (high - low), 4 * noise)
        if _is_flat(low - reach, high + reach):
            low, high = self._bottom, self._top
        else:
            near = [low, high, *(one for one in map(self._scaled, values) if low - reach <= one <= high + reach)]
            low, high = min(near), max(near)
        if _is_flat(low, high):
            if _is_flat(self._bottom, self._top):
                self._bottom = self._top
            return self._bottom, self._top
        return 0.0 if not self.is_log and 0 < low < high / 4 and self._bottom >= 0 else low, high

    def _find_ticks(self) -> list[float]:
        low, high = self._low, self._high
        if low == high:
            return [self.highest]
        if self.is_log:
            powers = range(math.ceil(low), math.floor(high) + 1)
            if len(powers) > 1:
                return [10.0**power for power in powers[:: (len(powers) + 3) // 4]]
            near = [factor * 10.0**power for power in range(math.floor(low), math.floor(high) + 1) for factor in (1, 3)]
            return [tick for tick in near if tick and low <= math.log10(tick) <= high]
        ticks = round_numbers(low, high)
        gap = ticks[1] - ticks[0]
        if not self.upper_edge and high < ticks[-1] + gap < high + (high - low) / 8:
            ticks.append(ticks[-1] + gap)
        self._low, self._high = min(low, ticks[0]), max(high, ticks[-1])
        errors = [abs(float(_text.number(tick).replace(",", "")) - tick) for tick in ticks]
        if max(errors) > gap / 100 or gap < abs(low) / 100:
            self._digits = max(5, math.ceil(math.log10(max(-low, high) / gap)) + 2)
        return ticks


def round_numbers(low: float, high: float) -> list[float]:
    """Two to six of them, evenly spaced."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) < 5.1)
    return [gap * count for count in range(math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9) + 1)]


def _is_flat(low: float, high: float) -> bool:
    return high - low <= 1e-9 * max(abs(low), abs(high), 1e-290)


def _needs_a_log_scale(bulk: list[float]) -> bool:
    """Whether a linear one would press a good part of these sorted values against the bottom."""
    positive = [value for value in bulk if value > 0]
    if bulk[0] < 0 or 2 * len(positive) <= len(bulk):
        return False
    return positive[-1] > 50 * positive[0] and positive[-1] > 12 * positive[len(positive) // 4]


def _bulk(levels: list[float], goes_down: bool) -> list[float]:
    """Without brief spikes, and without a blow-up, however long that lasts."""
    if not levels:
        return []
    start = abs(levels[0])
    # A reward may well grow a hundredfold, and a loss may fall far below zero.
    limit = max(1.0, start) * 1e4
    ceiling = limit / 1e3 if goes_down else limit
    if blown := next((place for place, level in enumerate(levels) if not -limit <= level <= ceiling), 0):
        usual = 2 * max(start, statistics.median_low(map(abs, levels[:blown])))
        if max(map(abs, levels)) > 5 * usual:
            levels = [level for level in levels if abs(level) <= usual]
    if len(levels) < 8:
        return levels
    medians = [sorted(levels[place : place + 5])[2] for place in range(len(levels) - 4)]
    return [levels[0], *medians]  # the start belongs to it, however fast the curve leaves it
