"""What the notebook needs of a run, whether it trains in a thread or in child processes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from .changes import Change
from .control import Control


class Runner(Protocol):
    """Carries out one run. Requests return at once; `control` shows what has come of them."""

    @property
    def control(self) -> Control: ...

    @property
    def thread(self) -> threading.Thread | None:
        """The training thread, if the run shares this process and its variables."""

    @property
    def is_rank_zero(self) -> bool: ...

    def start(self) -> None: ...

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def stop(self) -> None: ...

    def finish(self) -> None: ...

    def save(self, folder: Path | None = None, changes: tuple[Change, ...] = ()) -> Callable[[], bool]:
        """The result tells whether the request has been dealt with."""

    def interrupt(self) -> None:
        """Pause; or, before the first step, end the cell."""

    def force(self) -> None:
        """Stop without waiting for the step to end."""

    def leave(self, seconds: float) -> None:
        """The process is ending: checkpoint in the time that is left."""

    def metrics(self) -> dict[str, list[float]]: ...

    def where(self) -> str:
        """The user's lines that the run is in."""

    def output_file(self) -> Path | None:
        """Where prints go that the page cannot take."""

    def has_work_to_keep(self) -> bool: ...

    def variables_in_use(self) -> dict[str, bool]:
        """The notebook's variables that the run uses, and whether each is put back after a pause."""

    def explain_rebinding(self, names: Collection[str]) -> list[str]:
        """For each of those variables, which a cell has assigned during this pause: whether the new value counts."""

    def owns_worker(self, message: str) -> bool:
        """Whether torch's message about a dead loader worker is about one of this run's."""
