"""The code of a run, and what the place that it runs in has to provide. Imports no torch."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Cell:
    tree: ast.Module
    filename: str
    flags: int = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    shows_value: bool = True


@dataclass
class Host:
    namespace: dict[str, Any]
    history: Sequence[str] = ()  # the cells run before
    in_thread: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    # The frameworks' way in: applied round the run, and gives a function to call between statements.
    adapting: Callable[[Any], contextlib.AbstractContextManager[Callable[[], None]]] = lambda session: (
        contextlib.nullcontext(lambda: None)
    )
    ask: Callable[..., str] = lambda function, *arguments, **keywords: str(function(*arguments, **keywords))
