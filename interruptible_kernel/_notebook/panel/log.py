"""A run's notices, recent output and outcome, for a page that was loaded after the run had started.

Such a page gets no more output for the run's cell, but it does get the widgets, and asks for their whole state.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import ipywidgets as widgets

from .chart import plain

_LINES = 15
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\r")


class Log(widgets.HTML):  # type: ignore[misc]
    """A stock HTML widget, which stays empty until such a page asks."""

    def __init__(self, read: Callable[[], tuple[str, str, str]]) -> None:
        """`read` gives the notices, the output and the outcome."""
        self._is_wanted = self._has_opened = False
        super().__init__()
        self._read, self._has_opened = read, True

    def get_state(self, key: object = None, drop_defaults: bool = False) -> object:
        if key is None and self._has_opened:
            self._is_wanted = True
            self.refresh()
        return super().get_state(key, drop_defaults)

    def refresh(self) -> None:
        if self._is_wanted:
            notices, output, outcome = (_ESCAPES.sub("", text).strip("\n") for text in self._read())
            parts = [notices, "\n".join(output.split("\n")[-_LINES:]), outcome]
            shown = "".join(f"<pre>{plain(part)}</pre>" for part in parts if part.strip())
            title = '<div class="ik-foot ik-quiet">Notices and recent output</div>'
            self.value = shown and f'<div class="ik-log tex2jax_ignore mathjax_ignore">{title}{shown}</div>'
