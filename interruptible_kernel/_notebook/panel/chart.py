"""Line charts as SVG, whose lines stretch with the window while the labels keep their size.

An untrusted notebook, or one on a website, loses style sheets and inline SVG. So each chart also comes as an image,
which the style sheet hides, while the chart proper is hidden until the style sheet shows it.
"""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from ... import _text
from ..._control.status import Curve, Point, Status
from . import lines, readout
from .axis import HEIGHT, Axis, round_numbers

_MOST_CHARTS = 6
_MOST_DOTS = 40
# Told apart by their dashes as well as their colours, which show on light and dark.
_PENS = (("#2b87db", ""), ("#d96f08", "5 2"), ("#1fa37a", "1.5 2"), ("#c464b4", "8 2 2 2"))
_MORE_PENS = (("#d64545", "3 2"), ("#8a8a8a", "10 3"), ("#948d00", "1.5 2 5 2"), ("#009bb3", "6 6"))
MOST_OVERLAID = len(_PENS + _MORE_PENS)
_ACCURACY = re.compile(r"(^|[_./ ])acc", re.I)
_INK = "currentColor"


@dataclass(frozen=True)
class Charts:
    """As HTML."""

    live: str = ""
    lasting: str = ""  # with the images


def plain(text: str) -> str:
    """Escaped, and with dollar signs kept from MathJax."""
    return escape(text).replace("$", "<span>$</span>")


def charts(status: Status) -> Charts:
    groups: dict[object, list[Curve]] = {}
    steady = [curve for curve in status.curves if _is_a_steady_setting(curve) and not status.abandoned]
    varying = [curve for curve in status.curves if curve not in steady]
    for curve in sorted(varying, key=lambda curve: ("loss" not in curve.name.lower(), curve.name == "lr")):
        family = _family_of(curve)
        groups.setdefault(family if len(groups.get(family, ())) < len(_PENS) else curve.name, []).append(curve)
    drawn = [_Chart(group, status).html() for group in list(groups.values())[:_MOST_CHARTS]]
    others = [*steady, *(curve for group in list(groups.values())[_MOST_CHARTS:] for curve in group)]
    rest = " ".join(f"<span>{_name(curve)} <b>{_text.number(curve.last)}</b></span>" for curve in others)
    rest = rest and f'<div class="ik-facts ik-quiet">{rest}</div>'
    forms = "".join(one.live for one in drawn), "".join(one.lasting for one in drawn)
    return Charts(*((form and f'<div class="ik-charts">{form}</div>') + rest for form in forms))


def overlay(metric: str, curves: list[Curve | None], last_step: int) -> str:
    """One metric of several attempts. Each keeps its pen from chart to chart, whichever are missing."""
    pens = [pen for pen, curve in zip(_PENS + _MORE_PENS, curves, strict=False) if curve]
    return _Chart([curve for curve in curves if curve], Status(metric, step=last_step), pens, metric).html().lasting


class _Chart:
    """Curves on common axes. With a `metric`, they are named after their attempts."""

    def __init__(
        self, curves: list[Curve], status: Status, pens: Sequence[tuple[str, str]] = _PENS, metric: str = ""
    ) -> None:
        self._curves, self._status, self._pens, self._metric = curves, status, pens, metric
        self._points = [lines.thinned(curve.points) for curve in curves]
        names = {curve.name for curve in curves}
        self._abandoned = {old.name: lines.thinned(old.points) for old in status.abandoned if old.name in names}
        ends = [points[-1].last for points in (*self._points, *self._abandoned.values()) if points]
        self._last_step = max(status.step, 1, *ends, *(step for curve in curves for step in curve.not_finite))
        others = [point for points in self._abandoned.values() for point in points]
        self._axis = Axis(metric or curves[0].name, self._points, others)

    def html(self) -> Charts:
        axis, ticks = self._axis, self._axis.ticks()
        margin = max(40, 10 + 7 * max(len(text) for _, text in ticks))
        drawing = (
            '<svg viewBox="0 0 1000 1000" preserveAspectRatio="none" overflow="visible" fill="none" '
            f'stroke-linejoin="round">{self._grid(ticks)}{self._lines()}</svg>'
            f'<g fill="{_INK}" font-size="11" text-anchor="middle">{self._labels(ticks)}{self._marks()}</g>'
        )
        title = escape(self._metric or ", ".join(curve.name for curve in self._curves)) + " by step"
        named = [(_text.clip(curve.name, 24), points) for curve, points in zip(self._curves, self._points, strict=True)]
        start = (
            f'<div class="ik-chart"><div class="ik-legend">{self._legend()}</div>'
            f'<div class="ik-plot" hidden style="--margin:{margin}px">'
            f'<svg role="img" aria-label="{title}" width="0" height="0">{drawing}</svg>'
            f"{readout.columns(named, self._last_step, axis.text)}</div>"
        )
        image = f'<img class="ik-image" alt="{title}" src="{self._image(drawing, margin)}">'
        return Charts(f"{start}</div>", f"{start}{image}</div>")

    def _x(self, step: float) -> float:
        return 1000 * step / self._last_step

    def _legend(self) -> str:
        rows = [f"<div><b>{plain(_text.clip(self._metric, 40))}</b></div>"] * bool(self._metric)
        text = self._axis.text
        for curve, points, (colour, dashes) in zip(self._curves, self._points, self._pens, strict=False):
            row = f'<span><svg width="16" height="8">{_path("M0 4H16", colour, 2, dashes)}</svg>{_name(curve)} '
            row += f"<b>{text(curve.last)}</b></span> "
            if points:
                low, high = min(points, key=lambda point: point.low), max(points, key=lambda point: point.high)
                lowest, highest = f"min {text(low.low)}", f"max {text(high.high)}"
                where = f"{lowest}{readout.at(low.low_step)}, {highest}{readout.at(high.high_step)}"
                row += f'<span class="ik-range" title="{where}">{lowest} · {highest}</span> ' * (low.low < high.high)
            if curve.not_finite:
                row += f'<span class="ik-bad">✕ not finite at step {curve.not_finite[0]:,}</span>'
            rows.append(f"<div>{row}</div>")
        return "".join(rows)

    def _grid(self, ticks: list[tuple[float, str]]) -> str:
        axis, status = self._axis, self._status
        bands = [(0, axis.upper_edge), (axis.lower_edge, HEIGHT)]
        shaded = "".join(f"M0 {top}H1000V{bottom}H0z" for top, bottom in bands if top < bottom)
        across = "".join(f"M0 {axis.place(tick):.0f}H1000" for tick, _ in ticks) + "M0 1000H1000"
        return (
            (shaded and f'<path class="ik-band" d="{shaded}" fill="{_INK}" opacity=".13"/>')
            + _path(across, _INK, 1, more='opacity=".22"')
            + _path(
                "".join(f"M{self._x(step):.0f} -45V-10" for _, step in status.epochs),
                _INK,
                1,
                more='class="ik-epochs" opacity=".6"',
            )
            + _path("".join(f"M{self._x(step):.0f} 0V1000" for step in status.resumed_at), _INK, 1, "2 3")
        )

    def _labels(self, ticks: list[tuple[float, str]]) -> str:
        axis, epochs = self._axis, self._status.epochs
        beside = 'dx="-6" text-anchor="end"'
        labels = [_label(text, 0, axis.place(tick), f'class="ik-y" dy="4" {beside}') for tick, text in ticks]
        labels.append(_label("step", 0, HEIGHT, f'dy="17" {beside}'))
        steps = [tick for tick in round_numbers(0, self._last_step) if tick == int(tick) > 0]
        labels += [_label(_steps(tick), self._x(tick), HEIGHT, 'dy="17"') for tick in steps]
        if epochs:
            labels.append(_label("epoch", 0, 0, f'dy="-11" {beside}'))
            apart = self._x(epochs[-1][1]) / len(epochs)
            every = next((count for count in (1, 2, 5, 10, 20) if count * apart > 170), len(epochs))
            some = epochs[every - 1 :: every] or epochs[-1:]
            labels += [_label(f"{number:,}", self._x(step), 0, 'class="ik-epoch" dy="-11"') for number, step in some]
        if axis.is_log:
            labels.append(_label("log scale", 1000, axis.upper_edge, 'dy="12" text-anchor="end"'))
        return "".join(labels)

    def _marks(self) -> str:
        status, x = self._status, self._x
        marks = [_label("▲", x(step), HEIGHT, 'dy="5" font-size="8"') for step in sorted(set(status.saved_at))]
        for curve in self._curves:
            marks += [_label("✕", x(step), 0, 'dy="9" fill="#e5484d"') for step in curve.not_finite]
            if (best := status.best) and best.goal.metric == curve.name:
                star = 'dy="5" font-size="14" fill="#d19400"'
                marks.append(_label("★", x(best.step), self._axis.place(best.value), star))
        return "".join(marks)

    def _lines(self) -> str:
        faint, strong = [], []
        for curve, points, (colour, dashes) in zip(self._curves, self._points, self._pens, strict=False):
            is_held = lines.is_held(self._metric or curve.name)
            if old := self._abandoned.get(curve.name):
                branch = [*[point for point in points if point.last < old[0].first][-1:], *old]
                data = self._held(branch, 0) if is_held else self._smoothed(branch)
                faint.append(_path(data, _INK, 1.25, dashes, 'class="ik-abandoned" opacity=".6"'))
            if not points:
                continue
            if is_held:
                data = self._held(points, 0 if self._metric else self._status.step)
            elif points[0].size == 1:
                data = self._through((point.last, point.end) for point in points)
            else:
                raw, data = self._through(lines.outline(points)), self._smoothed(points)
                faint.append(_path(raw, colour, 1, more='class="ik-raw" opacity=".5"'))
                strong.append(_path(self._far_out(points), colour, 4, more='stroke-linecap="round"'))
            strong.append(_path(data, colour, 1.75, dashes, 'class="ik-line"'))
            if len(points) <= _MOST_DOTS and not (curve.is_dense or is_held):
                dots = "".join(f"{self._through([(point.last, point.end)])}h.01" for point in points)
                strong.append(_path(dots, colour, 5, more='stroke-linecap="round"'))
        return "".join(faint + strong)

    def _through(self, values: Iterable[tuple[int, float]]) -> str:
        scale, place = self._x(1), self._axis.place
        return "M" + " ".join([f"{round(step * scale)} {round(place(value))}" for step, value in values])

    def _smoothed(self, points: Sequence[Point]) -> str:
        return self._through(zip([point.last for point in points], lines.levels(points), strict=True))

    def _far_out(self, points: Sequence[Point]) -> str:
        """A dot on the tip of each spike that reaches into a band."""
        extremes = (tip for p in points for tip in ((p.high_step, p.high), (p.low_step, p.low)))
        tips = [tip for tip in extremes if self._axis.is_squeezed(tip[1])]
        return "".join(f"{self._through([tip])}h.01" for tip in tips if tip[0] >= 0) * (len(tips) <= _MOST_DOTS / 2)

    def _held(self, points: Sequence[Point], until: int) -> str:
        """Level until the next value, and then upright. Stairs too small to be seen as such are joined."""
        parts: list[str] = []
        before = (-math.inf, -math.inf)
        for step, value in lines.outline(points):
            x, y = round(self._x(step)), round(self._axis.place(value))
            is_small = x - before[0] <= 17 and abs(y - before[1]) <= 60
            parts.append(f"M{x} {y}" if not parts else f"L{x} {y}" if is_small else f"H{x}V{y}")
            before = x, y
        return "".join(parts) + f"H{round(self._x(max(until, points[-1].last)))}"

    def _image(self, drawing: str, margin: int) -> str:
        """Its grey shows on light and dark. It names its own colours, since the legend may have lost them."""
        names = ["".join(filter(str.isprintable, _text.clip(curve.name, 24))) for curve in self._curves]
        key = "".join(
            f'<text x="{margin + 130 * (place % 4)}" y="{12 + 14 * (place // 4)}" fill="{colour}">'
            f"━ {escape(name)}</text>"
            for place, (name, (colour, _)) in enumerate(zip(names, self._pens, strict=False))
        )
        top = 38 + 14 * (len(names) > 4)
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{margin + 536}" height="{top + 146}" color="#7a7a7a" '
            f'font-family="sans-serif" font-size="12">{key}'
            f'<svg x="{margin}" y="{top}" width="520" height="120" overflow="visible">{drawing}</svg></svg>'
        )
        return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _family_of(curve: Curve) -> object:
    """Curves of one family share a chart. A fraction would lie flat beside a percentage."""
    if "loss" in curve.name.lower():
        return ("losses",)
    if _ACCURACY.search(curve.name):
        return "accuracies", any(point.high > 1 for point in curve.points)
    return curve.name


def _is_a_steady_setting(curve: Curve) -> bool:
    return lines.is_held(curve.name) and all(point.low == point.high == curve.last for point in curve.points)


def _name(curve: Curve) -> str:
    return plain(_text.clip(curve.name, 40))


def _label(text: str, x: float, y: float, more: str) -> str:
    return f'<text x="{x / 10:.1f}%" y="{y / 10:.1f}%" {more}>{text}</text>'


def _path(data: str, colour: str, width: float, dashes: str = "", more: str = "") -> str:
    pen = f'stroke="{colour}" stroke-width="{width}"' + (dashes and f' stroke-dasharray="{dashes}"')
    return data and f'<path {more} d="{data}" {pen} vector-effect="non-scaling-stroke"/>'


def _steps(count: float) -> str:
    return f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k" if count >= 1e3 else f"{count:g}"
