"""The state of the run's generators, noted quickly enough to do so on every step."""

from __future__ import annotations

import contextlib
import ctypes
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from .._data.rng import RandomState
from .._state.objects import randomness
from .._state.objects.randomness import Probe, States

_State = TypeVar("_State")
_TWISTER_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__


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
        memory = (ctypes.c_char * _TWISTER_BYTES).from_address(id(generator) + object.__basicsize__)
        return _if_moved(lambda: (memory.raw, vars(generator)["gauss_next"]), generator.getstate), generator.setstate
    probe = Probe(generator)
    read = _if_moved(probe.read, lambda: randomness.state_of(generator), probe.may_miss_a_change)
    return read, lambda state: randomness.set_state(generator, state)


def _if_moved(
    look: Callable[[], object], read: Callable[[], _State], is_unsure: Callable[[_State], bool] = lambda state: False
) -> Callable[[], _State]:
    """Python and NumPy are slow to give their states, and most steps use neither. A look at the memory is quick."""
    seen, state = None, read()

    def read_if_moved() -> _State:
        nonlocal seen, state
        if (now := look()) != seen:
            state = read()
            seen = None if is_unsure(state) else now
        return state

    return read_if_moved
