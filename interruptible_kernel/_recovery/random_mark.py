"""The state of the run's generators, noted quickly enough to do so on every step."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._data.rng import RandomState
from .._state.objects import randomness
from .._state.objects.randomness import Probe, States


class RandomMark:
    """Of the generators that exist when it is made."""

    def __init__(self, rng: RandomState) -> None:
        self.workers: States = {}  # how many passes each loader's persistent workers had begun
        self._rng = rng
        self._readers, self._writers = zip(*map(_accessors, rng.generators().values()), strict=True)

    def take(self) -> None:
        self._states = [read() for read in self._readers]
        self.workers = self._rng.worker_passes() if self._rng.loaders.passes else {}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        now = [read() for read in self._readers]
        self._write(self._states)
        try:
            yield
        finally:
            self._write(now)

    def _write(self, states: list[object]) -> None:
        for write, state in zip(self._writers, states, strict=True):
            write(state)


def _accessors(generator: Any) -> tuple[Callable[[], object], Callable[[Any], object]]:
    if isinstance(generator, torch.Generator):
        return generator.get_state, generator.set_state
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    probe, reading, state = Probe(generator), None, b""

    def read() -> bytes:
        """NumPy is slow to give its state, and most loops never use it."""
        nonlocal reading, state
        if (now := probe.read()) != reading or probe.may_miss_a_change(state):
            reading, state = now, randomness.state_of(generator)
        return state

    return read, lambda state: randomness.set_state(generator, state)
