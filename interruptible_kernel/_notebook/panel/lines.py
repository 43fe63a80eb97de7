"""What a chart draws of a curve: which values, at which steps."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..._control.status import Point

MOST_DRAWN = 120  # points of a curve: about two pixels each, so that each can be pointed at
_HELD = re.compile(r"(^|[_./ -])(lr|learning.rate)($|[_./ \d-])", re.I)


def is_held(name: str) -> bool:
    """Whether it is a setting, which keeps its value until the next one."""
    return bool(_HELD.search(name))


def thinned(points: Sequence[Point]) -> Sequence[Point]:
    if len(points) <= MOST_DRAWN:
        return points
    return [*map(Point.joined, points[::2], points[1::2]), *points[len(points) // 2 * 2 :]]


def outline(points: Sequence[Point]) -> list[tuple[int, float]]:
    """Values that did occur, each at its own step: every point's lowest, highest and last."""
    found: list[tuple[int, float]] = []
    for _, last, low, high, _, size, low_step, high_step, end in points:
        if size > 1:
            one, other = (last if low_step < 0 else low_step, low), (last if high_step < 0 else high_step, high)
            found += (one, other) if one[0] < other[0] else (other, one)
        if size == 1 or found[-1] != (last, end):
            found.append((last, end))
    return found


def levels(points: Sequence[Point]) -> list[float]:
    """The smoothed line, to be drawn at each point's last step.

    A moving average would spread a spike into a plateau, and a jump into a ramp. So each level is the mean of the
    point's own values without the lowest and the highest. In case that still holds a spike, it has to lie between the
    level before and the point's last value. It thus stays among the point's own values, and knows of no later ones.
    """
    found: list[float] = []
    for _, _, low, high, mean, size, _, _, end in points:
        one, other = low, high
        if size > 2:
            inner = mean + ((mean - low) + (mean - high)) / (size - 2)
            is_lost_in_rounding = not (low <= inner <= high and high - low < 1e12 * abs(inner))
            one, other = (low if abs(low) < abs(high) else high) if is_lost_in_rounding else inner, end
        found.append(sorted((one, other, found[-1] if found else one))[1])
    return found
