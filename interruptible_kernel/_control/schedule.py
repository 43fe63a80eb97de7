"""When the next periodic checkpoint is due."""

from __future__ import annotations

import math
import time

from .options import Every, Options


class Schedule:
    """The training thread sets it. The monitor reads it, and asks for attention when the time has come."""

    def __init__(self, options: Options, *, keeps_time: bool) -> None:
        """Of several ranks only one `keeps_time`, since their clocks would not agree."""
        self.due_step = self.due_time = math.inf
        self.is_owed = False  # a checkpoint was dropped, so the next is due at once
        self.background_cost = 0.0  # seconds that checking the large inputs last took
        self._every, self._trial, self._keeps_time = options.every, options.trial, keeps_time

    def restart(self, step: int, stall: float = 0.0) -> None:
        every, interval = self._every, math.inf
        regular = (step // every.steps + 1) * every.steps if every.steps else math.inf
        self.due_step = min([regular, *(later for later in self._trial if later > step)])
        if every.seconds and self._keeps_time:
            interval = max(every.seconds, 100 * (stall + self.background_cost) if every.stretches else 0)
        self.due_time = time.monotonic() + interval

    def fall_back_on_time(self, step: int) -> None:
        self._every = Every()
        self.restart(step)

    def is_due(self, step: int) -> bool:
        return self.is_owed or step >= self.due_step or time.monotonic() >= self.due_time
