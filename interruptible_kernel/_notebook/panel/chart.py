"""Line charts as inline SVG. The lines stretch with the window; the labels are HTML, so they do not."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Sequence
from html import escape

from ... import _text
from ..._control.status import Curve, Point, Status
from ..._text import number

_MOST_CHARTS = 6
# Told apart by their dashes as well as their colours, which show on light and dark.
_PENS = (("#2b87db", ""), ("#e8790c", "5 3"), ("#1fa37a", "1.5 3"), ("#c464b4", "8 3 2 3"))
_MORE_PENS = (("#d64545", "3 2"), ("#8a8a8a", "10 3"), ("#a8a000", "1.5 2 5 2"), ("#00a5bd", "6 6"))
MOST_OVERLAID = len(_PENS + _MORE_PENS)
_FAMILIES = (re.compile("loss", re.I), re.compile(r"(^|[_./ ])acc", re.I))


def plain(text: str) -> str:
    """Escaped, and with dollar signs kept from MathJax."""
    return escape(text).replace("$", "<span>$</span>")


def charts(status: Status) -> str:
    groups: dict[object, list[Curve]] = {}
    for curve in sorted(status.curves, key=lambda curve: ("loss" not in curve.name.lower(), curve.name == "lr")):
        family = next((family for family in _FAMILIES if family.search(curve.name)), curve.name)
        groups.setdefault(family if len(groups.get(family, ())) < len(_PENS) else curve.name, []).append(curve)
    shown = list(groups.values())[:_MOST_CHARTS]
    rest = "".join(_label(curve, "") for group in list(groups.values())[_MOST_CHARTS:] for curve in group)
    drawn = "".join(_chart(group, status) for group in shown)
    return drawn and f'<div class="ik-charts">{drawn}</div>' + (rest and f'<div class="ik-legend">{rest}</div>')


def overlay(metric: str, curves: list[Curve | None], last_step: int) -> str:
    """One metric of several attempts. Each keeps its pen from chart to chart, whichever are missing."""
    pens = [pen for pen, curve in zip(_PENS + _MORE_PENS, curves, strict=False) if curve]
    return _chart([curve for curve in curves if curve], Status(metric, step=last_step), pens, metric)


def _chart(curves: list[Curve], status: Status, pens: Sequence[tuple[str, str]] = _PENS, metric: str = "") -> str:
    """With a `metric`, the curves are named after their attempts."""
    abandoned = {old.name: old for old in status.abandoned if any(old.name == curve.name for curve in curves)}
    ends = [curve.points[-1].step for curve in (*curves, *abandoned.values()) if curve.points]
    last_step = max(
        status.step, 1, *ends, *(step for one in (*curves, *abandoned.values()) for step in one.not_finite[:1])
    )
    # A branch that blew up must not flatten the one that counts, so it runs off the top instead.
    highest = 2 * max((point.high for curve in curves for point in curve.points), default=math.inf)
    in_view = [point for old in abandoned.values() for point in old.points if point.high <= highest]
    y, y_ticks = _vertical_axis(
        [point for curve in curves for point in curve.points] + in_view, metric or curves[0].name
    )

    def x(step: float) -> float:
        return 1000 * step / last_step

    paths = [_path("".join(f"M0 {y(tick):.0f}H1000" for tick in y_ticks) + "M0 1000H1000", "var(--ik-line)", 1)]
    paths.append(_path("".join(f"M{x(step):.0f} 0V1000" for step in status.resumed_at), "var(--ik-quiet)", 1, "2 3"))
    labels = [f'<span class="ik-y" style="top:{y(tick) / 10:.1f}%">{number(tick)}</span>' for tick in y_ticks]
    x_ticks = [tick for tick in _ticks(0, last_step) if tick == int(tick)]
    labels += [f'<span class="ik-x" style="left:{x(tick) / 10:.1f}%">{_steps(tick)}</span>' for tick in x_ticks]
    labels += [
        f'<span class="ik-mark" style="left:{x(step) / 10:.1f}%">▲</span>' for step in sorted(set(status.saved_at))
    ]
    legend = []
    for curve, (colour, dashes) in zip(curves, pens, strict=False):
        if old := abandoned.get(curve.name):
            paths.append(f'<g class="ik-abandoned">{_branch(old, curve, x, y, dashes)}</g>')
        paths += _lines(dataclasses.replace(curve, name=metric or curve.name), x, y, colour, dashes)
        if (best := status.best) and best.goal.metric == curve.name:
            place = f"left:{x(best.step) / 10:.1f}%;top:{y(best.value) / 10:.1f}%"
            labels.append(f'<span class="ik-best" style="{place}" title="best: {escape(str(best))}">★</span>')
        labels += [
            f'<span class="ik-bad" style="left:{x(s) / 10:.1f}%;top:0;transform:translateX(-50%)">✕</span>'
            for s in curve.not_finite
        ]
        legend.append(_label(curve, f'<svg viewBox="0 0 16 8">{_path("M0 4H16", colour, 2, dashes)}</svg>'))
    title = escape(metric or ", ".join(curve.name for curve in curves))
    legend[:0] = [f'<b class="ik-title">{plain(_text.clip(metric, 40))}</b>'] * bool(metric)
    return (
        f'<div class="ik-chart"><div class="ik-legend">{"".join(legend)}</div><div class="ik-plot">'
        f'<svg viewBox="0 0 1000 1000" preserveAspectRatio="none" role="img" aria-label="{title} by step">'
        f"{''.join(paths)}</svg>{''.join(labels)}</div></div>"
    )


def _label(curve: Curve, swatch: str) -> str:
    flag = f' <span class="ik-bad">✕ not finite at step {curve.not_finite[0]:,}</span>' if curve.not_finite else ""
    return f"<span>{swatch}{plain(_text.clip(curve.name, 40))} <b>{number(curve.last)}</b>{flag}</span>"


def _lines(
    curve: Curve, x: Callable[[float], float], y: Callable[[float], float], colour: str, dashes: str
) -> list[str]:
    def through(points: Iterable[tuple[float, float]]) -> str:
        return "M" + " ".join(f"{x(step):.0f} {y(value):.0f}" for step, value in points)

    points = curve.points
    if not points:
        return []
    if not curve.is_dense or curve.name == "lr":
        dots = (
            "".join(f"M{x(p.step):.0f} {y(p.mean):.0f}h.01" for p in points)
            if len(points) <= 40 and not curve.is_dense
            else ""
        )
        spread = "".join(
            f"M{x(p.step):.0f} {y(p.low):.0f}V{y(p.high):.0f}" for p in points if y(p.low) - y(p.high) > 30
        )
        line = through((point.step, point.mean) for point in points)
        return [
            _path(spread, colour, 1, more="opacity:.3"),
            _path(line, colour, 1.75, dashes),
            _path(dots, colour, 5, more="stroke-linecap:round"),
        ]
    raw = through((p.step, value) for p in points for value in dict.fromkeys((p.high, p.low)))
    smoothed = zip((point.step for point in points), _smoothed([point.mean for point in points]), strict=True)
    return [_path(raw, colour, 1, more="opacity:.3"), _path(through(smoothed), colour, 1.75, dashes)]


def _branch(old: Curve, kept: Curve, x: Callable[[float], float], y: Callable[[float], float], dashes: str) -> str:
    """From the last point that the two have in common."""
    shared = [point for point in kept.points if old.points and point.step < old.points[0].step]
    places = [(round(x(point.step)), round(y(point.mean))) for point in (*shared[-1:], *old.points)]
    # Where it has run off the top, a line along the edge would pass for a level.
    line = "".join(
        f"{'L' if count and (top or places[count - 1][1]) else 'M'}{left} {top}"
        for count, (left, top) in enumerate(places)
    )
    return _path(line, "var(--ik-quiet)", 1.25, dashes)


def _smoothed(values: list[float]) -> list[float]:
    """A centred mean, which narrows at the ends so that it does not lag."""
    reaches = (min(len(values) // 40 + 1, place, len(values) - place + 1) for place in range(len(values)))
    windows = (values[place - reach : place + reach + 1] for place, reach in enumerate(reaches))
    return [sum(value / len(window) for value in window) for window in windows]


def _path(data: str, colour: str, width: float, dashes: str = "", more: str = "") -> str:
    dashed = f"stroke-dasharray:{dashes};" if dashes else ""
    return data and f'<path d="{data}" style="stroke:{colour};stroke-width:{width};{dashed}{more}"/>'


def _vertical_axis(points: list[Point], name: str) -> tuple[Callable[[float], float], list[float]]:
    low, high = min((p.low for p in points), default=0.0), max((p.high for p in points), default=1.0)
    if low > 0 and high > 100 * min(p.mean for p in points) and name != "lr":
        bottom, top = math.log10(low), math.log10(high)
        powers = range(math.ceil(bottom), math.floor(top) + 1)
        return lambda v: 1000 * (top - math.log10(min(high, max(v, low)))) / (top - bottom), [
            10.0**p for p in powers[:: len(powers) // 4 + 1]
        ]
    low, high = max(low, -1e300), min(high, 1e300)
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-290):
        return lambda value: 500.0, [low]
    low = 0.0 if 0 < low < high / 4 else low
    ticks = _ticks(low, high)
    if len(ticks) > 1 and (above := 2 * ticks[-1] - ticks[-2]) - high < (high - low) / 8:
        high, ticks = above, [*ticks, above]
    return lambda value: 1000 * (high - min(high, max(low, value))) / (high - low), ticks


def _ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) < 4.5)
    return [gap * count for count in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]


def _steps(count: float) -> str:
    return f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k" if count >= 1e3 else f"{count:g}"
