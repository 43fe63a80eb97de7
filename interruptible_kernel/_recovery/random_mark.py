"""The state of the run's generators, noted quickly enough to do so on every step."""

from __future__ import annotations

import contextlib
import functools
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
        self._readers, self._writers = zip(*map(_accessors, rng.probes().values()), strict=True)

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


def _accessors(probe: Probe) -> tuple[Callable[[], object], Callable[[Any], object]]:
    generator = probe.generator
    if isinstance(generator, torch.Generator):
        return generator.get_state, generator.set_state
    return probe.state, functools.partial(randomness.set_state, generator)
