"""The ranks of `--nproc` or torchrun."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _log, _text
from .._control.control import Control
from .._control.schedule import Schedule
from .._errors import CheckpointError
from .._tracing.frames import Loop
from .._tracing.trace import Trace
from .ranks import Ranks, Value
from .stop_consensus import StopConsensus
from .store import RankStore


class StoreRanks(Ranks):
    """Ranks that agree through a key-value store."""

    def __init__(self) -> None:
        self._store = RankStore()
        self.rank, self.size = self._store.rank, self._store.size
        self._consensus: StopConsensus | None = None

    def begin(self, control: Control, trace: Trace, schedule: Schedule) -> None:
        self._consensus = StopConsensus(self._store, control, trace, schedule)

    def end(self, *, has_failed: bool) -> None:
        consensus, self._consensus = self._consensus, None
        self._store.close(has_failed=has_failed)
        if consensus:
            consensus.close()

    def all_reach(self, loop: Loop) -> bool:
        assert self._consensus
        return self._consensus.all_reach(loop)

    def meet(self, loop: Loop, timeout: float) -> bool:
        keys, name = self._store.keys, f"meeting/{loop.ordinal}/{loop.passes}"
        if keys.add(name, 1) == self.size:
            self._store.decide(f"{name}/verdict", b"met")
        self._store.wait_until(lambda: keys.check([f"{name}/verdict"]) or keys.check(["left the cell"]), timeout)
        return self._store.decide(f"{name}/verdict", b"off") == b"met"

    def leave_the_cell(self) -> None:
        with _log.ignoring(RuntimeError, "using a store that has gone with its node"):
            self._store.keys.set("left the cell", "")

    def gather(self, value: Value) -> list[Value]:
        return self._store.gather(value, "training")

    def together(self, action: Callable[[], Value]) -> list[Value]:
        result: Any = None
        problem = ""
        try:
            result = action()
        except Exception as error:
            problem = f"on rank {self.rank}, {_text.cause(error)}"
        results = self._store.gather((result, problem), "writing")
        if problem := next((problem for _, problem in results if problem), ""):
            raise CheckpointError(problem)
        return [result for result, _ in results]
