"""The code of a run, and what the place that it runs in has to provide."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Cell:
    """Parsed code, ready to be instrumented."""

    tree: ast.Module
    filename: str
    flags: int = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    shows_value: bool = True
    redefined: frozenset[str] = frozenset()  # its functions that a later cell has replaced


class Host(Protocol):
    """A notebook, or a child process that stands in for one."""

    @property
    def namespace(self) -> dict[str, object]: ...

    @property
    def history(self) -> Sequence[str]:
        """The cells that were run before."""

    def in_training_thread(self) -> AbstractContextManager[object]:
        """Entered round the whole run."""

    def ask(self, question: Callable[[], str]) -> str:
        """Call `input` or `getpass` where the user can answer."""
