"""Notices when a setting that was written into an optimizer is changed by something other than its scheduler."""

from __future__ import annotations

import weakref

from ..._control.changes import Value
from . import schedules
from .reach import Reached


class Watch:
    """One setting of one optimizer."""

    def __init__(self, one: Reached, key: str) -> None:
        self.optimizer, self.key = one.optimizer, key
        self.values: list[Value] = self.optimizer.read(key)
        self._schedulers = [weakref.ref(scheduler) for scheduler in one.schedulers if key == "lr"]
        self._base = self._base_rates()

    def is_intact(self) -> bool:
        """After each step. A group that has been added has its own settings."""
        now = self.optimizer.read(self.key)
        if now[: len(self.values)] == self.values[: len(now)] or self._is_from_a_scheduler(now):
            self.values = now
            return True
        return False

    def adopt(self, one: Reached) -> bool:
        """Whether a scheduler that was made since has gone on from the rate as it was set."""
        is_continued = self.key == "lr" and self._base_rates() in (self._base, self.values)
        self._schedulers = [weakref.ref(scheduler) for scheduler in one.schedulers if is_continued]
        self._base = self._base_rates()
        return self.is_intact()

    def _is_from_a_scheduler(self, now: list[Value]) -> bool:
        return any((live := scheduler()) and schedules.last_rates(live) == now for scheduler in self._schedulers)

    def _base_rates(self) -> list[float]:
        return [float(group["initial_lr"]) for group in self.optimizer.groups() if "initial_lr" in group]
