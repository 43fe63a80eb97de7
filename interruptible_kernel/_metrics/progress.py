"""Bars, speed and time left, worked out from the open loops. Pauses do not count."""

from __future__ import annotations

import collections
import re
import time

from .._control.status import Bar
from .._source.sites import last_name, walk_scope
from .._tracing.frames import Frame, Loop, Role

_LABELS = re.compile(r"epoch|fold|trial|phase|stage|round|episode|seed|run|task")
_WINDOW = 20.0  # seconds over which speed is measured


class Clock:
    """The time spent training, over all of a run's resumes."""

    def __init__(self) -> None:
        self.before = 0.0
        self.began = time.time()  # when the first of the runs that this one continues did
        self._since: float | None = time.monotonic()

    @property
    def elapsed(self) -> float:
        since = self._since
        return self.before + (0.0 if since is None else time.monotonic() - since)

    def stop(self) -> None:
        self.before, self._since = self.elapsed, None

    def start(self) -> None:
        self._since = time.monotonic()


class Progress:
    """The bars and estimates of one run."""

    def __init__(self) -> None:
        self.bars: tuple[Bar, ...] = ()
        self.step_loop: Loop | None = None  # the latest
        self._latest: list[Loop] = []  # that one and those round it, for when they have been left
        self.rate: float | None = None
        self.remaining: float | None = None
        self.waiting_share: float | None = None
        self._samples: collections.deque[tuple[float, int, float]] = collections.deque()
        self._outermost: Loop | None = None
        self._done: collections.deque[tuple[float, float]] = collections.deque()  # when, and what share of it

    def enter(self, frame: Frame, loop: Loop) -> None:
        """Another training loop has made its first step."""
        self.step_loop, self._latest = loop, _open_loops(frame)

    def update(self, frame: Frame, step: int, waited: float, elapsed: float) -> None:
        loops = _open_loops(frame)
        if not any(loop.role is not Role.SIDE for loop in loops):
            if latest := self._latest:  # left by a break, a return or an error
                self.bars, self.remaining = _bars(latest), None
            return
        self.bars = (*_bars(loops), *self._finished_batches()) if loops[-1].role is Role.OUTER else _bars(loops)
        self._measure(step, waited, elapsed)
        self._estimate(loops, elapsed)

    def complete(self, loop: Loop) -> None:
        """The outermost loop has run out."""
        self._latest = []
        inner = self._finished_batches() if loop.role is Role.OUTER else ()
        self.bars, self.remaining = (Bar(_label(loop, [loop]), loop.passes, _total(loop)), *inner), None

    def _finished_batches(self) -> tuple[Bar, ...]:
        """Between two epochs the bar of batches stays, so that the panel does not jump."""
        loop = self.step_loop
        return (Bar("batch", loop.passes - loop.is_inside, _total(loop)),) if loop else ()

    def forget_the_pace(self) -> None:
        self._samples.clear()
        self._outermost = self.rate = self.remaining = self.waiting_share = None

    def release(self) -> None:
        self._outermost = self.step_loop = None
        self._latest = []

    def _measure(self, step: int, waited: float, elapsed: float) -> None:
        samples = self._samples
        if step and (not samples or step != samples[-1][1]):
            samples.append((elapsed, step, waited))
        while len(samples) > 5 and elapsed - samples[0][0] > _WINDOW:
            samples.popleft()
        if len(samples) > 1 and (span := samples[-1][0] - samples[0][0]) > 0:
            self.rate = (samples[-1][1] - samples[0][1]) / span
            self.waiting_share = min(1.0, (samples[-1][2] - samples[0][2]) / span)

    def _estimate(self, loops: list[Loop], elapsed: float) -> None:
        """By the recent pace: that of three epochs, since each may have a validation, and of at least the window."""
        done, weight, epoch = 0.0, 1.0, 0.0
        for loop in loops:
            if loop.role is Role.SIDE:
                done += weight * (self.rate is not None)
                break
            if not (total := _total(loop)):
                break
            weight /= total
            epoch = weight if loop.role is Role.OUTER and not loop.is_over_phases else epoch
            done += weight * (loop.passes - loop.is_inside)
        past = self._done
        if self._outermost is not loops[0]:
            self._outermost, self.remaining = loops[0] if self._samples else None, None
            past.clear()
        if not past or elapsed - past[-1][0] > max(1.0, (elapsed - past[0][0]) / 20):
            past.append((elapsed, done))
        while len(past) > 1 and elapsed - past[1][0] > _WINDOW and done - past[1][1] > 3 * (epoch or weight):
            past.popleft()
        if done > past[0][1]:
            self.remaining = max(0.0, (1 - done) * (elapsed - past[0][0]) / (done - past[0][1]))


def _open_loops(frame: Frame) -> list[Loop]:
    return [loop for open_frame in frame.stack() for loop in list(open_frame.loops) if loop.role is not Role.INNER]


def _bars(loops: list[Loop]) -> tuple[Bar, ...]:
    counted = None if loops[-1].role is Role.OUTER else loops[-1]  # by the passes that it has ended
    return tuple(
        Bar(_label(loop, loops), loop.passes - loop.is_inside, _total(loop), loop.is_inside and loop is not counted)
        for loop in loops
    )


def _total(loop: Loop) -> int | None:
    return loop.total if loop.expected is None else max(loop.expected, loop.passes - loop.is_inside)


def _label(loop: Loop, loops: list[Loop]) -> str:
    if loop.role is Role.SIDE:
        return "collecting" if loop.site.is_library and loop.site.kind == "While" else "evaluating"
    if loop.role is Role.STEP:
        return "batch" if loop.over_loader or len(loops) > 1 else "step"
    target = getattr(loop.site.node, "target", None)
    names = [
        match[0]
        for node in walk_scope([target] if target else [])
        if (match := _LABELS.search(last_name(node).lower()))
    ]
    if loop.site.is_library and not names:  # whose loops often have no variable
        words = " ".join([*sorted(loop.site.reads), *sorted(loop.site.all_binds)]).lower()
        return next((word for word in ("trial", "fold", "epoch") if word in words), "round")
    is_innermost = not any(inner.role is Role.OUTER for inner in loops[loops.index(loop) + 1 :])
    return names[0] if names else "epoch" if is_innermost else "round"
