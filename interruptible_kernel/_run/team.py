"""The processes that run one cell together. By default there is one; `_process/group.py` has the other case."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from .frames import Loop
    from .session import Session

Value = TypeVar("Value")


class Team:
    """Every rank has to make the same calls in the same order: `together` as it writes, the others as it trains."""

    rank, size = 0, 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def begin(self, session: Session) -> None:
        """In the training thread, before the cell runs."""

    def end(self, *, has_failed: bool) -> None:
        pass

    def meet(self, loop: Loop) -> bool:
        """At a safe point: whether every rank is at this one."""
        return True

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def together(self, action: Callable[[], Value]) -> list[Value]:
        """Each rank's result. If it fails for one, it fails for all."""
        return [action()]

    def first(self, value: Value) -> Value:
        return self.gather(value)[0]

    def any(self, value: object) -> bool:
        return any(self.gather(bool(value)))
