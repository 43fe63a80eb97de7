"""Pictures of attempts on disk: one as its panel was, or several on common axes."""

from __future__ import annotations

from collections.abc import Sequence

from ..._attempts import figures, overview, selection
from ..._control import advice
from ..._control.options import Options
from ..._control.status import Curve, Divergence, State, Status, Written
from ..._store.attempts import Attempt, size_of
from . import card, chart, summary

_MOST_CHARTS = 6


def status(attempts: list[Attempt], attempt: Attempt) -> dict[str, str]:
    about, last, state = attempt.about, attempt.last, overview.state_of(attempt)
    parent = selection.parent_of(attempts, attempt)
    divergence = None
    if state == "diverged":
        began = about.diverged_at or overview.step_of(attempt)
        divergence = Divergence(began, f"The loss diverged at step {began:,}.")
    ended = about.state or ("finished" if last and last.finished else "")
    shown = Status(
        f"{attempt.folder.parent.name}, {attempt}",
        State(ended) if ended in tuple(State) else State.stopped,
        activity="unfinished" * (not ended and not divergence),
        step=overview.step_of(attempt),
        elapsed=about.elapsed,
        checkpoint=Written(path := attempt.folder / last.file, last.step, size_of(path), last.time) if last else None,
        curves=figures.of(attempt).curves(),
        abandoned=figures.of(parent, after=about.branch.step).curves() if parent and about.branch else (),
        best=selection.best_of(attempts, attempt),
        divergence=divergence,
        saved_at=tuple(entry.step for entry in attempt.checkpoints),
    )
    return {"text/html": card.whole(shown), "text/plain": summary.paragraph(shown)}


def what_next(attempts: list[Attempt], attempt: Attempt, place: Options) -> str:
    state, set_up = overview.state_of(attempt), "run your set-up cells, then"
    if state == "diverged" and (good := selection.last_good(attempts, attempt, attempt.about.diverged_at or 2**62)):
        line = advice.resume_line(place).replace("--resume", f"--from {good.entry.step}")
        return f"To go back to before it diverged, {set_up} the training cell with `{line}`."
    if state in ("finished", "diverged") or not attempt.last:
        return ""
    return f"To continue, {set_up} the training cell with `{advice.resume_line(place)}`."


def comparison(attempts: Sequence[Attempt]) -> dict[str, str]:
    table = overview.comparison(attempts)
    winners = figures.winners(list(attempts))
    ranked = sorted(attempts, key=lambda one: (one in winners, one.about.started))
    drawn = [attempt for attempt in attempts if attempt in ranked[-chart.MOST_OVERLAID :]]
    is_one_run = len({attempt.folder.parent for attempt in attempts}) == 1
    labels = [str(attempt) if is_one_run else overview.label(attempt) for attempt in drawn]
    names = [goal.metric for goal in figures.goals(drawn)] + [n for one in drawn for n in figures.of(one).series]
    last_step = max(map(overview.step_of, drawn))
    charts = [
        chart.overlay(name, [_curve(one, name, label) for one, label in zip(drawn, labels, strict=True)], last_step)
        for name in list(dict.fromkeys(names))[:_MOST_CHARTS]
    ]
    note = f"The charts show {len(drawn)} of {len(attempts)} attempts: the best and the latest." * (drawn != attempts)
    return {"text/html": card.comparison(table, charts, note), "text/plain": overview.as_text(table)}


def _curve(attempt: Attempt, metric: str, label: str) -> Curve | None:
    series = figures.of(attempt).series.get(metric)
    return series.curve(label + " (diverged)" * (attempt.about.diverged_at is not None)) if series else None
