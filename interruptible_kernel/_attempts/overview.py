"""Attempts side by side: as data for `ik.attempts()`, and as the tables of `%train list` and `%train compare`."""

from __future__ import annotations

import datetime
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from .. import _text
from .._control import runs
from .._control.options import DEFAULT_FOLDER
from .._store.attempts import Attempt, RunFolder, receipt_path, size_of
from . import figures, selection

Table = list[tuple[str, ...]]
_MOST_FIGURES, _MOST_SETTINGS = 3, 8  # in a table; `ik.attempts()` has them all


def _under_the_default_folder() -> list[Path]:
    return sorted(Path(DEFAULT_FOLDER).absolute().glob("*/*/"))


# While the extension is loaded, the last one gives its notebook's runs.
run_finders: list[Callable[[], list[Path]]] = [_under_the_default_folder]


def as_data(name: str | None) -> list[dict[str, object]]:
    rows = []
    for folder in (folder for folder in run_finders[-1]() if name in (None, folder.name)):
        attempts = RunFolder(folder).attempts()
        rows += [_row(attempts, attempt) for attempt in attempts]
    return rows


def state_of(attempt: Attempt) -> str:
    """A run's state, or "diverged"; or "unfinished", if it is live in another kernel or has died with one."""
    live = runs.live()
    is_live = live and (output := live._runner.output_file()) and output.parent == attempt.folder
    last = attempt.last
    if attempt.about.diverged_at is not None or (last and not last.finite):
        return "diverged"
    if live and is_live:
        return live.state.value
    return attempt.about.state or ("finished" if last and last.finished else "unfinished")


def step_of(attempt: Attempt) -> int:
    return max(attempt.about.step, figures.of(attempt).step, *(entry.step for entry in attempt.entries))


def label(attempt: Attempt) -> str:
    return f"{attempt.folder.parent.name} {attempt}"


def comparison(attempts: Sequence[Attempt]) -> Table:
    """A row for each attempt: its last and best figures, and the settings that are not the same in all."""
    goals = figures.goals(attempts)[:_MOST_FIGURES]
    recorded = [attempt.about.settings for attempt in attempts if attempt.about.settings]
    keys = dict.fromkeys(key for settings in recorded for key in settings)
    # An attempt that ended early has recorded only some of them.
    differing = [key for key in keys if len({repr(one[key]) for one in recorded if key in one}) > 1]
    differing += [key for key in keys if key not in differing and _is_sometimes_absent(key, attempts)]
    differing = differing[:_MOST_SETTINGS]
    best_column = [f"best {goal.metric}" for goal in goals[:1]]
    rows: Table = [("run", "attempt", "state", "step", *(goal.metric for goal in goals), *best_column, *differing)]
    for attempt in attempts:
        found, branch = figures.of(attempt), attempt.about.branch
        last = [_text.number(found.series[goal.metric].last) if goal.metric in found.series else "" for goal in goals]
        bests = [found.best(goal) for goal in goals[:1]]
        rows.append(
            (
                attempt.folder.parent.name,
                f"{attempt.number}" + (f" (from {branch.attempt} at {branch.step:,})" if branch else ""),
                state_of(attempt) + ("" if attempt.last else ", no checkpoint"),
                f"{step_of(attempt):,}",
                *last,
                *(f"{_text.number(best[0])} at {best[1]:,}" if best else "" for best in bests),
                *(_shown(attempt.about.settings.get(key, "")) for key in differing),
            )
        )
    return rows


def checkpoints(attempts: Sequence[Attempt]) -> Table:
    rows: Table = [("run", "attempt", "step", "saved", "size", "state", "file")]
    for attempt in attempts:
        best = selection.best_of([one for one in attempts if one.folder.parent == attempt.folder.parent], attempt)
        for entry in attempt.checkpoints:
            path = attempt.folder / entry.file
            state = "finished" if entry.finished else "unfinished"
            if not entry.finite or attempt.is_diverged_at(entry.step):
                state = "diverged" if entry.finite else "NaN weights"
            state += ", best" * bool(best and best.path == path)
            if receipt_path(path).exists():
                state += ", mirrored" if path.exists() else ", only in the mirror"
            when, size = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.time)), _text.size(size_of(path))
            rows.append(
                (
                    attempt.folder.parent.name,
                    str(attempt.number),
                    f"{entry.step:,}",
                    when,
                    size,
                    state,
                    _text.path(path),
                )
            )
    return rows


def as_text(rows: Iterable[tuple[str, ...]]) -> str:
    rows = [tuple(" ".join(cell.split()) for cell in row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(attempts: list[Attempt], attempt: Attempt) -> dict[str, object]:
    found, about, best = figures.of(attempt), attempt.about, selection.best_of(attempts, attempt)
    row: dict[str, object] = {
        "name": attempt.folder.parent.name,
        "attempt": attempt.number,
        "state": state_of(attempt),
        "step": step_of(attempt),
        "started": datetime.datetime.fromtimestamp(about.started),
        "elapsed": about.elapsed,
        "from_attempt": about.branch and about.branch.attempt,
        "from_step": about.branch and about.branch.step,
        "checkpoint": attempt.folder / last.file if (last := attempt.last) else None,
        "best": best and best.path,
    }
    row |= {f"last_{name}": series.last for name, series in found.series.items()}
    for goal in figures.goals([attempt]):
        if extreme := found.best(goal):
            row[f"best_{goal.metric}"], row[f"best_{goal.metric}_step"] = extreme
    return row | {f"setting_{key}" if key in row else key: value for key, value in about.settings.items()}


def _is_sometimes_absent(key: str, attempts: Sequence[Attempt]) -> bool:
    """As an optimizer's setting is, where it has its default."""
    whole = [one.about.settings for one in attempts if one.about.settings and step_of(one)]
    is_one_cell = len({one.about.facts.owner for one in attempts}) == 1
    return is_one_cell and any(key not in settings for settings in whole)


def _shown(value: object) -> str:
    return _text.clip(f"{value:g}" if isinstance(value, float) else str(value), 30)
