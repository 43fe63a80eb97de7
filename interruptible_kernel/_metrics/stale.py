"""Finds the numbers that a loop's variables hold before its first step. Most must not be charted as new.

They were left by an earlier run, are placeholders such as `float("inf")`, or were charted before the run was resumed.
"""

from __future__ import annotations

import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._tracing.frames import UNBOUND, Frame, value_at
from .history import MetricHistory


class StaleValues:
    """Made as the run starts."""

    def __init__(self, namespace: Mapping[str, object], history: MetricHistory) -> None:
        self._history = history
        self._from_the_start = {name: value for name, value in list(namespace.items()) if _is_a_number(value)}

    def find(self, innermost: Frame) -> Iterator[tuple[str, object]]:
        """Only once."""
        earlier, self._from_the_start = self._from_the_start, {}
        for frame in (one for one in innermost.stack() if one.python and one.site):
            variables = frame.visible()
            for name in frame.scope.loop_binds:
                value = value_at(name, variables)
                if _is_a_number(value) and (
                    value is earlier.get(name) or not _is_computed_above(frame, name) or self._is_charted(name, value)
                ):
                    yield name, value

    def _is_charted(self, name: str, value: Any) -> bool:
        curve = self._history.curve(name)
        return curve is not None and bool(value == curve.last)


def _is_a_number(value: Any) -> bool:
    """A tensor with a graph is left out, since holding it would keep that graph's memory."""
    if type(value) is torch.Tensor:
        return not (value.ndim or value.requires_grad or value.is_meta)
    return issubclass(type(value), numbers.Real)


def _is_computed_above(frame: Frame, name: str) -> bool:
    """By a line that reads more than builtins and modules, as `float("inf")` and `np.inf` do."""
    assert frame.site
    above = (site for site in frame.scope.sites[: frame.site.index] if name in site.binds)
    read = frame.lookup({one.partition(".")[0] for site in above for one in site.reads})
    return any(value is not UNBOUND and type(value) is not types.ModuleType for value in read.values())
