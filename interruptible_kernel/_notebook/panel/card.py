"""A run's status as HTML. Everything that came from the user is escaped here or in `chart`."""

from __future__ import annotations

import dataclasses
import re
import time
from html import escape
from pathlib import Path

from ... import _text
from ..._control.status import Bar, State, Status
from . import chart, summary

_SHEET = Path(__file__).with_name("panel.css").read_text(encoding="utf-8")
STYLE = "<style>" + re.sub(r"/\*.*?\*/|\s*\n\s*", "", _SHEET) + "</style>"
_SIGNS = {"running": "●", "paused": "❚❚", "stalled": "▲", "stopped": "■", "finished": "✓", "failed": "✕"}


def whole(status: Status, charts: chart.Charts | None = None, copy_of: str = "") -> str:
    """With no widget round it: what a saved or exported notebook shows. `copy_of` names the widget that hides it."""
    classes = f"ik-copy ik-copy-{copy_of}" * bool(copy_of)
    drawn = (charts or chart.charts(status)).lasting
    content = head(status, is_a_copy=True) + body(dataclasses.replace(status, resources=None), drawn)
    return f'{STYLE}<div class="ik-panel tex2jax_ignore mathjax_ignore {classes}">{content}</div>'


def style_hiding(copy_of: str) -> str:
    """For the widget, so that its copy is hidden for just as long as the widget is there."""
    copy = f".ik-copy-{copy_of}"
    return STYLE.replace("</style>", f"{copy}{{display:none}}.jp-OutputArea-child:has({copy}){{display:none}}</style>")


def veil(beat: int) -> str:
    text = "<b>No news from the kernel.</b> It has died, is blocked or is out of reach. This is the last known state."
    return f'<div class="ik-veil" data-beat="{beat}"><span>{text}</span></div>'


def comparison(table: list[tuple[str, ...]], charts: list[str], note: str) -> str:
    rows = "".join(
        "<tr>" + "".join(f"<{tag}>{chart.plain(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th"] + ["td"] * len(table), table, strict=False)
    )
    return (
        f'{STYLE}<div class="ik-panel tex2jax_ignore mathjax_ignore"><div class="ik-table"><table>{rows}</table></div>'
        f'<div class="ik-charts">{"".join(charts)}</div>{note and _facts([("", note)], "ik-facts ik-foot")}</div>'
    )


def head(status: Status, *, is_a_copy: bool = False) -> str:
    tone = "stalled" if status.activity == "stalled" else "failed" if status.divergence else status.state.value
    state = summary.state(status)
    if is_a_copy and status.state._is_live:  # it may be read long after the kernel has gone
        tone, state = "stopped", f"{state} as of {time.strftime('%d %b, %H:%M:%S %Z')}"
    facts = [
        ("step", f"{status.step:,}"),
        ("speed", summary.speed(status) if status.state is State.running else ""),
        ("elapsed", _text.duration(status.elapsed)),
        ("left", summary.left(status)),
        ("best", chart.plain(str(status.best or ""))),
    ]
    divergence = status.divergence
    alerts = [_alert("paused", one) for one in status.warnings]
    alerts += [_alert("failed", f"{divergence.what}\n{divergence.way_back}")] if divergence else []
    alerts += [_alert("failed", status.error)] * bool(status.error)
    if status.is_overdue:
        alerts.append(
            _alert("paused", "The step has not ended yet. Force gives up on it, and keeps the last checkpoint.")
        )
    here, there = "checkpoint", ""
    if mirror := status.mirror:
        alerts += [_alert("paused", f"The mirror is failing: {mirror.problem}.")] * bool(mirror.problem)
        here, label = "saved here", '<span class="ik-quiet">in the mirror</span>'
        there = f'<span title="{escape(mirror.url)}">{label} {summary.mirrored(status)}</span>'
    path = escape(_text.path(status.checkpoint.path)) if status.checkpoint else ""
    return (
        f'<div class="ik-{tone}"><div class="ik-top"><b class="ik-name">{chart.plain(status.name)}</b> '
        f'<span class="ik-state"><span aria-hidden="true">{_SIGNS[tone]}</span> {escape(state)}</span> '
        f'<span class="ik-saved" title="{path}"><span class="ik-quiet">{here}</span> '
        f"{summary.saved(status, with_age=not is_a_copy)}</span> {there}</div>"
        f'<div class="ik-bars">{"".join(map(_bar, status.bars))}</div>'
        f"{_facts(facts, 'ik-facts')}{''.join(alerts)}</div>"
    )


def body(status: Status, charts: str) -> str:
    facts: list[tuple[str, str]] = []
    if (used := status.resources) and status.state._is_live:
        workers = f" with {used.workers} worker{'s' * (used.workers > 1)}" if used.workers else ""
        limit = _text.size(used.memory_limit) + " limit" * used.is_container
        facts += [
            ("CPU", f"{used.cpu:.1f} of {used.cores:g} cores"),
            ("memory", f"{_text.size(used.memory)} of {limit}{workers}"),
        ]
        facts += [("GPU memory", f"{_text.size(used.gpu[0])} of {_text.size(used.gpu[1])}")] if used.gpu else []
    if status.waiting_share is not None and status.waiting_share >= 0.005:
        facts.append(("waiting for data", f"{status.waiting_share:.0%}"))
    if status.curves:
        facts += [("▲", "checkpoint")] * bool(status.saved_at) + [("┊", "resumed")] * bool(status.resumed_at)
        facts += [("★", "best")] * bool(status.best) + [("━", "before the rewind")] * bool(status.abandoned)
        facts += [("▒", "squeezed scale")] * ("ik-band" in charts)
    if not status.best:
        facts.append(("best", chart.plain(status.best_note)))
    return charts + _facts(facts, "ik-facts ik-foot")


def _bar(bar: Bar) -> str:
    done = bar.done + bar.is_inside
    if bar.total:
        fill, count = f'class="ik-fill" style="width:{min(1, bar.done / bar.total):.1%}"', f"{done:,} / {bar.total:,}"
    else:
        fill, count = 'class="ik-fill ik-open"', f"{done:,}"
    known = f' aria-valuenow="{bar.done}" aria-valuemax="{bar.total}"' if bar.total else ""
    return (
        f'<div><span class="ik-quiet">{chart.plain(bar.label)}</span> <span class="ik-track" role="progressbar" '
        f'aria-label="{escape(bar.label)}"{known}><span {fill}></span></span>'
        f'<span class="ik-count">{count}</span></div>'
    )


def _facts(facts: list[tuple[str, str]], classes: str) -> str:
    shown = " ".join(f'<span class="ik-quiet">{name} <b>{value}</b></span>' for name, value in facts if value)
    return shown and f'<div class="{classes}">{shown}</div>'


def _alert(tone: str, text: str) -> str:
    """The first line or two: the whole notice is in the cell's output."""
    brief = _text.clip(" ".join(line.strip(" -") for line in text.strip().splitlines()[:2]).removesuffix(" at:"), 240)
    return f'<div class="ik-alert ik-{tone}">⚠ {chart.plain(brief.replace("`", ""))}</div>'
