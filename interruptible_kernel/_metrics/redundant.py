"""Finds the curves that would tell nothing: constants, and copies of another curve. Imports no torch.

They are only left off the charts. Their values stay in `run.metrics`, and a curve appears in full once it differs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from msgspec import Struct, field

from .._control.goal import is_validation
from . import words

_FEWEST_OF_A_CONSTANT = 3


class RedundantRecord(Struct):
    """What a checkpoint keeps."""

    copies: dict[str, str] = field(default_factory=dict)  # the curve whose values each has had so far
    constants: dict[str, int] = field(default_factory=dict)  # how often each has had its first value
    scraps: list[str] = field(default_factory=list)  # what is left in a variable when an inner loop ends


class RedundantCurves:
    """Used under the history's lock. Any thread may add to `wanted` and `scraps`."""

    def __init__(self) -> None:
        self.wanted: set[str] = set()  # asked for by name
        self.scraps: set[str] = set()
        self._copies: dict[str, str] = {}
        self._constants: dict[str, int] = {}
        self._latest: dict[str, tuple[int, float]] = {}

    def record(self) -> RedundantRecord:
        return RedundantRecord(dict(self._copies), dict(self._constants), sorted(self.scraps))

    def adopt(self, record: RedundantRecord, latest: dict[str, float]) -> None:
        self._copies, self._constants = record.copies, record.constants
        self.scraps.update(record.scraps)
        self._latest = {name: (-1, value) for name, value in latest.items()}

    def see(self, step: int, name: str, value: float) -> None:
        if name not in self._latest or (name in self._copies and not self._has(self._copies[name], step, value)):
            self._look_for_the_original(step, name, value)
        self.count(name, value, step)

    def count(self, name: str, value: float, step: int = -1) -> None:
        """Only to tell whether it moves. Without a `step`, no other curve is taken for its copy."""
        before = self._latest.get(name)
        if before is None:
            self._constants[name] = 1
        elif name in self._constants and before[1] == value:
            self._constants[name] += 1
        elif name in self._constants:
            del self._constants[name]
        self._latest[name] = step, value

    def shown(self, names: Iterable[str]) -> list[str]:
        names = [name for name in names if name in self.wanted or not (name in self._copies or name in self.scraps)]
        constants = {name for name in names if self._constants.get(name, 0) >= _FEWEST_OF_A_CONSTANT}
        # That the loss or a validation figure does not move is just what its reader has to see.
        has_a_moving_loss = any(words.is_a_loss(name) and not is_validation(name) for name in {*names} - constants)
        kept = {name for name in constants if is_validation(name) or (words.is_a_loss(name) and not has_a_moving_loss)}
        return [name for name in names if name not in constants - kept - self.wanted - {"lr"}]

    def _look_for_the_original(self, step: int, name: str, value: float) -> None:
        self._copies.pop(name, None)
        for other in self._latest:
            is_fit = other not in self._copies and other not in self.scraps and "lr" not in (name, other)
            if is_fit and other != name and self._has(other, step, value) and _may_stand_for(other, name):
                self._copies[name] = other
                return

    def _has(self, name: str, step: int, value: float) -> bool:
        its_step, its_value = self._latest.get(name, (-1, 0.0))
        return its_step == step and is_the_same(value, its_value)


def is_the_same(one: float, other: float) -> bool:
    """Also as a percentage, and in the 32 bits that TensorBoard keeps."""
    return (
        math.isclose(one, other, rel_tol=1e-6)
        or math.isclose(one, other * 100, rel_tol=1e-6)
        or math.isclose(one * 100, other, rel_tol=1e-6)
        or (math.isnan(one) and math.isnan(other))
    )


def _may_stand_for(original: str, copy: str) -> bool:
    """Two accuracies, or two losses of 0, may well be equal by chance."""
    measures = {words.measure_of(original), words.measure_of(copy)} - {""}
    phase = words.phase_of(copy)
    return phase in ("", words.phase_of(original) or "train") and (len(measures) < 2 or words.is_a_loss(original))
