"""What the module for each tracker provides."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import ClassVar

from .._patches import replace_attribute
from .ledger import Ledger


class Tracker:
    """One library, for the length of one run. Only `patches` has to be overridden."""

    TITLE: ClassVar[str]
    NEEDS: ClassVar[str]  # the attributes of the module that it relies on, by which another version is noticed

    def __init__(self, ledger: Ledger, module: ModuleType) -> None:
        self._ledger, self._module = ledger, module
        self._is_busy = False

    def patches(self) -> list[AbstractContextManager[object]]:
        raise NotImplementedError

    def begin(self, objects: Mapping[str, object]) -> None:
        """The cell is about to run, with these objects of the set-up."""

    def arrive(self) -> None:
        """The resume is certain: take over the set-up's runs, and deal with what was sent after the checkpoint."""

    def restore_the_end(self) -> None:
        """In place of `arrive`, for a run that had finished. The records are those of its end."""

    def flush(self) -> None:
        """Before a checkpoint: send what is waiting, and bring the records up to date."""

    def end(self) -> None:
        """The cell has been left."""

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Our own calls go straight through the patches."""
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> AbstractContextManager[object]:
    """The wrapper is given the original function, and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: object, **keywords: object) -> object:
        return wrapper(original, *arguments, **keywords)

    return replace_attribute(owner, name, wrapped)
