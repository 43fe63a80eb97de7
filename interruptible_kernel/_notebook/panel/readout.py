"""What pointing at a chart shows. Invisible columns lie over it, and the style sheet shows the text of one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from html import escape

from ..._control.status import Point
from .lines import MOST_DRAWN

_NEAR = 3  # columns to either side that also tell of a lone point, which is wider than one


def columns(curves: Sequence[tuple[str, Sequence[Point]]], last_step: int, text: Callable[[float], str]) -> str:
    told: list[dict[int, str]] = []
    for name, points in curves:
        told.append(own := {})
        for column, group in itertools.groupby(points, lambda point: round(MOST_DRAWN * point.last / last_step)):
            some = list(group)
            some = [functools.reduce(Point.joined, some)] if len(some) > 3 else some
            own[column] = "\n".join([describe(name, point, text) for point in some])
    used = sorted({column for own in told for column in own})
    if not used:
        return ""
    offsets = sorted(range(-_NEAR, _NEAR + 1), key=abs)
    edges = [0, *(left + right for left, right in itertools.pairwise(used)), 2 * MOST_DRAWN]  # in half columns
    parts = []
    for column, (left, right) in zip(used, itertools.pairwise(edges), strict=True):
        said = [own.get(column) or next((own[column + by] for by in offsets if column + by in own), "") for own in told]
        words, line = escape("\n".join(filter(None, said))), 100 * (2 * column - left) // max(1, right - left)
        parts.append(f'<i style="flex:{right - left};--at:{line}%" data-says="{words}"></i>')
    return f'<div class="ik-readout">{"".join(parts)}</div>'


def describe(name: str, point: Point, text: Callable[[float], str]) -> str:
    if point.first == point.last and point.low == point.high:
        return f"{name} {text(point.end)} at step {point.last:,}"
    steps = f"steps {point.first:,} to {point.last:,}"
    if point.low == point.high:
        return f"{name} {text(point.end)} in {steps}"
    low, high = text(point.low) + at(point.low_step), text(point.high) + at(point.high_step)
    return f"{name}, {steps}: mean {text(point.mean)}\n   min {low}, max {high}"


def at(step: int) -> str:
    return f" at {step:,}" if step >= 0 else ""
