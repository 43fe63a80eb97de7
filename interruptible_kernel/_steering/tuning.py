"""Changes optimizer settings between two steps."""

from __future__ import annotations

from .._distributed.ranks import Ranks
from .._state.settings import Setting
from .._tracing.baseline import Baseline
from .._tracing.trace import Trace


class Tuner:
    """Belongs to the training thread."""

    def __init__(self, trace: Trace, baseline: Baseline, ranks: Ranks) -> None:
        self._trace, self._baseline, self._ranks = trace, baseline, ranks

    def take_request(self) -> None:
        """Every rank calls it just before a checkpoint that was asked for."""

    def step_done(self) -> None:
        """After each step, so it has to be cheap."""

    def settings(self) -> dict[str, Setting]:
        """What the optimizers in reach were given, and what has been set since, for comparing attempts."""
        return {}

    def release(self) -> None:
        """The run has ended."""
