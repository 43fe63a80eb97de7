"""Compares the losses of steps that run a second time, after a crash, with those that they gave the first time."""

from __future__ import annotations

import collections
import csv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_MOST_BYTES = 2**24  # of rows; a difference shows long before


@dataclass(frozen=True)
class RepeatOutcome:
    """How the repeated steps compared."""

    steps: int  # that agreed
    difference: str = ""


class RepeatedSteps:
    """Is shown each new value, under the history's lock, and reports once."""

    def __init__(self, file: Path, offset: int, until: float, on_outcome: Callable[[RepeatOutcome], None]) -> None:
        """The rows after `offset` are those that the checkpoint did not know of. None after step `until` counts."""
        self._on_outcome = on_outcome
        self._expected: dict[tuple[int, str], collections.deque[str]] = {}
        self._agreed: set[int] = set()
        if not (offset and file.is_file()):
            return
        with open(file, "rb") as rows:
            rows.seek(offset)
            text = rows.read(_MOST_BYTES).decode(errors="replace")
        for row in csv.reader(text[: text.rfind("\n") + 1].splitlines(keepends=True)):
            if len(row) == 3 and row[0].isdecimal() and int(row[0]) <= until and "loss" in row[1].lower():
                self._expected.setdefault((int(row[0]), row[1].removeprefix("'")), collections.deque()).append(row[2])
        self._last = max((step for step, _ in self._expected), default=0)

    @property
    def is_waiting(self) -> bool:
        return bool(self._expected)

    def see(self, step: int, name: str, value: float) -> None:
        if expected := self._expected.get((step, name)):
            if (before := expected.popleft()) != repr(value):
                self._end(f"at step {step:,}, `{name}` was {before} the first time and is now {value!r}")
                return
            self._agreed.add(step)
            if not expected:
                del self._expected[step, name]
        if self._agreed and (not self._expected or step > self._last):
            self._end()

    def close(self) -> None:
        """The run is ending, perhaps before it has repeated them all."""
        if self._expected and self._agreed:
            self._end()

    def _end(self, difference: str = "") -> None:
        outcome, self._expected, self._agreed = RepeatOutcome(len(self._agreed), difference), {}, set()
        self._on_outcome(outcome)
