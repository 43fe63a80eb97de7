"""What a run looks like at one moment. Immutable, so any thread may show it. Imports no torch."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .. import _text
from .goal import Goal

if TYPE_CHECKING:
    from .._health.resources import Resources


class State(enum.StrEnum):
    """Where a run is in its life."""

    running = enum.auto()
    paused = enum.auto()
    stopped = enum.auto()
    finished = enum.auto()
    failed = enum.auto()

    @property
    def _is_live(self) -> bool:
        return self in (State.running, State.paused)


@dataclass(frozen=True)
class Bar:
    """The progress of one open loop."""

    label: str
    done: int
    total: int | None
    is_inside: bool = False  # the pass after the `done` ones has begun

    def __str__(self) -> str:
        return f"{self.label} {self.done + self.is_inside:,}" + (f"/{self.total:,}" if self.total else "")


@dataclass(frozen=True)
class Written:
    """A checkpoint that is safely on disk."""

    path: Path
    step: int
    size: int
    time: float

    def __str__(self) -> str:
        return f"{_text.path(self.path)} ({_text.size(self.size)})"


@dataclass(frozen=True)
class Mirrored:
    """What the mirror has of a run."""

    url: str
    step: int | None  # of the attempt's newest checkpoint there
    is_current: bool  # the newest checkpoint, the best and the records have all arrived
    problem: str = ""


@dataclass(frozen=True)
class Best:
    """The checkpoint of the weights with the best figure."""

    path: Path
    step: int
    goal: Goal
    value: float

    def __str__(self) -> str:
        return f"{self.goal.metric} {_text.number(self.value)} at step {self.step:,}"


@dataclass(frozen=True)
class Divergence:
    """A loss that is not finite, or has blown up, and has not recovered."""

    step: int  # at which it began to rise
    what: str
    way_back: str = ""
    is_finite: bool = True


class Point(NamedTuple):
    """The values of one metric from step `first` to step `last`."""

    first: int
    last: int
    low: float
    high: float
    mean: float
    size: int  # how many values there were
    low_step: int  # or -1, from a checkpoint that did not keep it
    high_step: int
    end: float  # the value at `last`

    @property
    def step(self) -> float:
        return (self.first + self.last) / 2

    def joined(self, later: Point) -> Point:
        lower, higher = later if later.low < self.low else self, later if later.high > self.high else self
        size = self.size + later.size
        mean = self.mean * (self.size / size) + later.mean * (later.size / size)
        return Point(
            self.first, later.last, lower.low, higher.high, mean, size, lower.low_step, higher.high_step, later.end
        )


@dataclass(frozen=True)
class Curve:
    """One metric, summarized for a chart."""

    name: str
    points: tuple[Point, ...]
    last: float
    not_finite: tuple[int, ...] = ()  # some of the steps at which it was NaN or infinite, the first among them
    is_dense: bool = False  # measured on about every step


@dataclass(frozen=True)
class Notice:
    """Something to tell the user in the cell's output."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Status:
    """All that the panel shows."""

    name: str
    state: State = State.running
    activity: str = ""  # what a running run is doing other than training
    step: int = 0
    bars: tuple[Bar, ...] = ()
    rate: float | None = None
    elapsed: float = 0.0
    remaining: float | None = None
    waiting_share: float | None = None
    checkpoint: Written | None = None
    mirror: Mirrored | None = None
    curves: tuple[Curve, ...] = ()
    abandoned: tuple[Curve, ...] = ()  # of the attempt that was rewound, after the branch
    best: Best | None = None
    best_note: str = ""  # why there is none
    divergence: Divergence | None = None
    continuable: Written | None = None  # an earlier attempt's unfinished work
    saved_at: tuple[int, ...] = ()
    resumed_at: tuple[int, ...] = ()
    epochs: tuple[tuple[int, int], ...] = ()  # the number and the last step of some that have ended
    resources: Resources | None = None
    warnings: tuple[str, ...] = ()
    wanted: str = ""  # "pause", "stop" or "finish", until it has happened
    is_overdue: bool = False
    error: str = ""
    reasons: tuple[str, ...] | None = None  # why it is approximate; None if it has never been resumed

    @property
    def position(self) -> str:
        bars = [str(bar) for bar in self.bars if bar.label != "step"]
        return f"{', '.join(bars)} (step {self.step:,})" if bars else f"step {self.step:,}"
