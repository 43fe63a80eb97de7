"""Line charts as inline SVG. The lines stretch with the window; the labels are HTML, so they do not."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from html import escape

from ... import _text
from ..._control.status import Curve, Status
from .summary import number

_MOST_CHARTS = 6
# Told apart by their dashes as well as their colours, which show on light and dark.
_PENS = (("#2b87db", ""), ("#e8790c", "5 3"), ("#1fa37a", "1.5 3"), ("#c464b4", "8 3 2 3"))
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


def _chart(curves: list[Curve], status: Status) -> str:
    last_step = max(status.step, 1, *(curve.points[-1].step for curve in curves if curve.points))
    y, y_ticks = _vertical_axis(curves)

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
    for curve, (colour, dashes) in zip(curves, _PENS, strict=False):
        paths += _lines(curve, x, y, colour, dashes)
        labels += [
            f'<span class="ik-bad" style="left:{x(s) / 10:.1f}%;top:0;transform:translateX(-50%)">✕</span>'
            for s in curve.not_finite
        ]
        legend.append(_label(curve, f'<svg viewBox="0 0 16 8">{_path("M0 4H16", colour, 2, dashes)}</svg>'))
    title = escape(", ".join(curve.name for curve in curves))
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


def _smoothed(values: list[float]) -> list[float]:
    """A centred mean, which narrows at the ends so that it does not lag."""
    reaches = (min(len(values) // 40 + 1, place, len(values) - place + 1) for place in range(len(values)))
    windows = (values[place - reach : place + reach + 1] for place, reach in enumerate(reaches))
    return [sum(value / len(window) for value in window) for window in windows]


def _path(data: str, colour: str, width: float, dashes: str = "", more: str = "") -> str:
    dashed = f"stroke-dasharray:{dashes};" if dashes else ""
    return data and f'<path d="{data}" style="stroke:{colour};stroke-width:{width};{dashed}{more}"/>'


def _vertical_axis(curves: list[Curve]) -> tuple[Callable[[float], float], list[float]]:
    points = [point for curve in curves for point in curve.points]
    low, high = min((p.low for p in points), default=0.0), max((p.high for p in points), default=1.0)
    if low > 0 and high > 100 * min(p.mean for p in points) and curves[0].name != "lr":
        bottom, top = math.log10(low), math.log10(high)
        powers = range(math.ceil(bottom), math.floor(top) + 1)
        return lambda v: 1000 * (top - math.log10(max(v, low))) / (top - bottom), [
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
