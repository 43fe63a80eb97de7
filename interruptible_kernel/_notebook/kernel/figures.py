"""Gives the training thread its own pyplot figures. Otherwise any cell that ends would show and close them."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Iterator, MutableMapping
from typing import Any

from ..._patches import replace_attribute

_patch = contextlib.ExitStack()


class _ByThread(MutableMapping[Any, Any]):
    """pyplot's table of figures, with one half for the training thread and one for all others."""

    def __init__(self, thread: threading.Thread, its_figures: collections.OrderedDict[Any, Any]) -> None:
        self.thread, self.its_figures = thread, its_figures
        self.others: collections.OrderedDict[Any, object] = collections.OrderedDict()

    @property
    def _figures(self) -> collections.OrderedDict[object, object]:
        return self.its_figures if threading.current_thread() is self.thread else self.others

    def __getitem__(self, key: object) -> Any:
        return self._figures[key]

    def __setitem__(self, key: object, value: object) -> None:
        self._figures[key] = value

    def __delitem__(self, key: object) -> None:
        del self._figures[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def values(self) -> Any:
        return self._figures.values()

    def move_to_end(self, key: object) -> None:
        self._figures.move_to_end(key)


def separate(thread: threading.Thread) -> None:
    """Call before any other code gets a turn: the figures open until now are the thread's."""
    registry = _registry()
    if registry and not isinstance(registry.figs, _ByThread):
        _patch.enter_context(replace_attribute(registry, "figs", _ByThread(thread, registry.figs)))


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
            figures.its_figures.update(figures.others)
            _patch.close()


def _registry() -> Any:
    return getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
