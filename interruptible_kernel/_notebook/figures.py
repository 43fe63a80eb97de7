"""Gives the training thread its own pyplot figures. Otherwise any cell that ends would show and close them."""

from __future__ import annotations

import collections
import sys
import threading
from collections.abc import Iterator, MutableMapping
from typing import Any


class _ByThread(MutableMapping[Any, Any]):
    def __init__(self, thread: threading.Thread, its_figures: collections.OrderedDict[Any, Any]) -> None:
        self.thread, self.its_figures = thread, its_figures
        self.others: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    @property
    def _figures(self) -> collections.OrderedDict[Any, Any]:
        return self.its_figures if threading.current_thread() is self.thread else self.others

    def __getitem__(self, key: Any) -> Any:
        return self._figures[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._figures[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._figures[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def values(self) -> Any:
        return self._figures.values()

    def move_to_end(self, key: Any) -> None:
        self._figures.move_to_end(key)


def separate(thread: threading.Thread) -> None:
    """Call before any other code gets a turn: the figures open until now are the thread's."""
    registry = _registry()
    if registry and not isinstance(registry.figs, _ByThread):
        registry.figs = _ByThread(thread, registry.figs)


def show_and_rejoin() -> None:
    """In the training thread, as its cell ends."""
    registry = _registry()
    if registry is None:
        return
    inline = sys.modules.get("matplotlib_inline.backend_inline")
    try:
        if inline and registry.figs and "inline" in str(sys.modules["matplotlib"].get_backend()):
            inline.show()
    finally:
        if isinstance(figures := registry.figs, _ByThread):
            registry.figs = collections.OrderedDict([*figures.its_figures.items(), *figures.others.items()])


def _registry() -> Any:
    return getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
