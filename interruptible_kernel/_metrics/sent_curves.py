"""Chooses which of the figures that a loop sends to a tracker, or that a tap finds, get a curve.

Most of them the panel has already, under the name of a variable, and only their values can tell. A framework may send
a figure a step before or after the panel reads it. So a new name waits for two steps, and stays hidden for as long as
its values are those of another curve.
"""

from __future__ import annotations

import collections
import math
import re

from msgspec import Struct, field

from .redundant import is_the_same

Row = tuple[int, str, float]
_MOST_CURVES, _MOST_MINOR_CURVES = 14, 8  # a tracker may be sent a norm for each layer, and the panel has room for 24
_MOST_WAITING, _MOST_REMEMBERED = 256, 6
_COUNTER = re.compile(
    r"(^|[/.])(_\w*|(global_?)?(epoch|step|iter(ation)?)s?|total_timesteps|batch(_idx)?|fold|hp_metric)$", re.I
)


class SentName(str):
    """Marks a row of the history's queue as one that was sent to a tracker, or found by a tap."""

    is_minor = False  # its name is not that of a loss or a score


class SentRecord(Struct):
    """What a checkpoint keeps."""

    labels: dict[str, str] = field(default_factory=dict)  # the curve of each name that has one
    waiting: list[tuple[int, str, float, bool]] = field(default_factory=list)  # with `is_minor`
    hidden: dict[str, tuple[tuple[int, float, bool], ...]] = field(default_factory=dict)  # with whether a curve had it
    own: dict[str, list[float]] = field(default_factory=dict)  # the latest values of the other curves


def is_a_counter(name: str) -> bool:
    return bool(_COUNTER.search(name))


class SentCurves:
    """Used under the history's lock. Its methods return the rows to chart now."""

    def __init__(self, record: SentRecord | None = None) -> None:
        record = record or SentRecord()
        self._labels, self._hidden, self.waiting = record.labels, record.hidden, collections.deque(record.waiting)
        self._own = {name: collections.deque(values, _MOST_REMEMBERED) for name, values in record.own.items()}
        self._latest: dict[str, collections.deque[tuple[int, float]]] = {}  # of each label

    def record(self) -> SentRecord:
        is_used = self._labels or self._hidden or self.waiting
        own = {name: list(values) for name, values in self._own.items()} if is_used else {}
        return SentRecord(dict(self._labels), list(self.waiting), dict(self._hidden), own)

    def see(self, name: str, value: float) -> None:
        """A value of one of the panel's own curves."""
        if name not in self._own:
            self._own[name] = collections.deque(maxlen=_MOST_REMEMBERED)
            if self._labels.get(name) == name:
                del self._labels[name]
        self._own[name].append(value)

    def add(self, step: int, name: SentName, value: float) -> list[Row]:
        if name in self._labels and not any(row[1] == name for row in self.waiting):
            return self._chart(step, name, value)
        if name in self._labels or self._has_room(is_minor=name.is_minor):
            self.waiting.append((step, str(name), value, name.is_minor))
        return []

    def take(self, now: float) -> list[Row]:
        """Call before the first row of step `now` is seen."""
        rows, waiting = [], self.waiting
        while waiting and (waiting[0][0] + 1 < now or len(waiting) > _MOST_WAITING):
            step, name, value, is_minor = waiting.popleft()
            if name in self._labels:
                rows += self._chart(step, name, value)
            elif self._has_room(is_minor=is_minor):
                rows += self._decide(step, name, value, is_minor=is_minor)
        return rows

    def _has_room(self, *, is_minor: bool) -> bool:
        return len(self._labels) < (_MOST_MINOR_CURVES if is_minor else _MOST_CURVES)

    def _decide(self, step: int, name: str, value: float, *, is_minor: bool) -> list[Row]:
        """One odd value does not count against earlier ones that agreed: the other curve may only have a gap."""
        known = [one for values in self._own.values() for one in values]
        known += [one for points in self._latest.values() for _, one in points]
        if is_minor:  # of two twins the score is kept, even if it is sent second
            known += [one for at, _, one, is_also_minor in self.waiting if at == step and not is_also_minor]
        earlier = self._hidden.get(name, ())
        # The very first value may be from before the other curve began, as a learning rate is.
        following = [row[2] for row in self.waiting if row[1] == name and row[0] > step][: not earlier]
        is_known = math.isnan(value) or any(is_the_same(own, one) for own in (value, *following) for one in known)
        if earlier and earlier[-1][0] == step and is_the_same(earlier[-1][1], value):
            return []  # sent to a second tracker
        points = self._hidden[name] = (*earlier[1 - _MOST_REMEMBERED :], (step, value, is_known))
        if is_known or (earlier and earlier[-1][2]):
            return []
        del self._hidden[name]
        self._labels[name] = f"{name} (logged)" if name in self._own else name
        return [row for step, value, _ in points for row in self._chart(step, name, value)]

    def _chart(self, step: int, name: str, value: float) -> list[Row]:
        label = self._labels[name]
        latest = self._latest.get(label) or self._latest.setdefault(label, collections.deque(maxlen=_MOST_REMEMBERED))
        if latest and latest[-1][0] == step and is_the_same(latest[-1][1], value):
            return []
        latest.append((step, value))
        return [(step, label, value)]
