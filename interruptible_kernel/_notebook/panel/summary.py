"""A run's status as plain text, and the wording that the panel shares with it."""

from __future__ import annotations

import dataclasses
import time

from ... import _text
from ..._control.status import State, Status


def state(status: Status) -> str:
    if status.activity not in ("", "ending"):
        return status.activity
    if status.divergence:
        return "diverged" if status.state is State.finished else f"{status.state.value}, diverged"
    return status.state.value


def best(status: Status) -> str:
    return str(status.best) if status.best else status.best_note


def speed(status: Status) -> str:
    if not status.rate:
        return ""
    return f"{1 / status.rate:.1f} s/step" if status.rate < 1 else f"{status.rate:,.{int(status.rate < 100)}f} steps/s"


def left(status: Status) -> str:
    return _text.duration(status.remaining) if status.remaining is not None and status.state._is_live else ""


def saved(status: Status, *, with_age: bool = True) -> str:
    if status.checkpoint is None:
        return "none yet" if status.state._is_live else "none"
    age = f" · {_age(time.time() - status.checkpoint.time)}" if with_age and status.state._is_live else ""
    return f"step {status.checkpoint.step:,}{age} · {_text.size(status.checkpoint.size)}"


def mirrored(status: Status) -> str:
    if (mirror := status.mirror) is None:
        return ""
    has = f"step {mirror.step:,}" if mirror.step is not None else "none yet"
    is_sending = status.checkpoint is not None and not mirror.is_current
    return has + (" · failing" if mirror.problem else " · sending" * is_sending)


def line(status: Status) -> str:
    values = [f"{curve.name} {_text.number(curve.last)}" for curve in status.curves[:4]]
    pace = [speed(status), left(status) and f"{left(status)} left"] if status.state is State.running else []
    there = f"mirror {mirrored(status)}" if status.mirror else ""
    return f"{status.name}: " + " · ".join(filter(None, [state(status), status.position, *values, *pace, there]))


def paragraph(status: Status) -> str:
    where = f" · {_text.path(status.checkpoint.path)}" if status.checkpoint else ""
    return "\n".join(
        filter(
            None,
            [
                line(dataclasses.replace(status, mirror=None)),
                f"checkpoint: {saved(status)}{where}",
                f"mirror: {mirrored(status)} · {status.mirror.url}" if status.mirror else "",
                best(status) and f"best: {best(status)}",
                status.error,
            ],
        )
    )


def _age(seconds: float) -> str:
    if seconds < 60:
        return "just now" if seconds < 5 else f"{seconds // 5 * 5:.0f} s ago"
    return f"{seconds // 60:.0f} min ago" if seconds < 3600 else f"{seconds / 3600:.1f} h ago"
