"""The processes that run one cell together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

from .._control.control import Control
from .._control.schedule import Schedule
from .._tracing.frames import Loop
from .._tracing.trace import Trace

Value = TypeVar("Value")


class Ranks(Protocol):
    """Every rank has to make the same calls in the same order: `together` as it writes, the others as it trains."""

    rank: int
    size: int

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def begin(self, control: Control, trace: Trace, schedule: Schedule) -> None:
        """In the training thread, before the cell runs."""

    def end(self, *, has_failed: bool) -> None: ...

    def all_reach(self, loop: Loop) -> bool:
        """Call after clearing `attention`. Returns whether all ranks reached this safe point."""

    def meet(self, loop: Loop, timeout: float) -> bool:
        """For a safe point that each rank has chosen by itself. Returns whether all came to it."""

    def leave_the_cell(self) -> None: ...

    def gather(self, value: Value) -> list[Value]: ...

    def together(self, action: Callable[[], Value]) -> list[Value]:
        """Each rank's result. If it fails for one, it fails for all."""

    def first(self, value: Value) -> Value:
        return self.gather(value)[0]

    def any(self, value: object) -> bool:
        return any(self.gather(bool(value)))


class SingleRank(Ranks):
    """A run in one process, which has nobody to agree with."""

    rank, size = 0, 1

    def begin(self, control: Control, trace: Trace, schedule: Schedule) -> None:
        pass

    def end(self, *, has_failed: bool) -> None:
        pass

    def all_reach(self, loop: Loop) -> bool:
        return True

    def meet(self, loop: Loop, timeout: float) -> bool:
        return True

    def leave_the_cell(self) -> None:
        pass

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def together(self, action: Callable[[], Value]) -> list[Value]:
        return [action()]
