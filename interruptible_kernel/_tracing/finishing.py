"""Finish: leaves the open training loops as `break` would."""

from __future__ import annotations

from .trace import Trace


def begin(trace: Trace) -> None:
    """Every rank calls it at the same safe point."""
