"""The interrupts that come while one cell starts, resumes or waits for a run."""

from __future__ import annotations

import time

from ..._control.control import OVERDUE_AFTER
from ..._control.runner import Runner

_INSISTING_AFTER = 1.0  # seconds; a later interrupt is a decision, not a bounce of the first


class Interrupts:
    """Those that come before there is a run to take them are kept for it. Belongs to the main thread."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._runner: Runner | None = None

    def __len__(self) -> int:
        return len(self._times)

    def note(self) -> None:
        self._times.append(time.monotonic())
        if self._runner:
            self._runner.interrupt()

    def send_to(self, runner: Runner) -> None:
        if runner is not self._runner:
            self._runner = runner
            if self._times:
                self._times[:] = [time.monotonic()]  # starting may have taken seconds, and the step deserves its own
                runner.interrupt()

    def has_waited_enough(self) -> bool:
        if not self._times:
            return False
        first = self._times[0]
        return self._times[-1] - first > _INSISTING_AFTER or time.monotonic() - first > OVERDUE_AFTER
