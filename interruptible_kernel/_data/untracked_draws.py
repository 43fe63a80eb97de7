"""Draws many items at the speed of C, and only counts them. It is for a loop whose passes are too short for a hook."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator

from .iterables import as_it_stands, uses_no_random_numbers
from .iterator_tracking import TrackedIterator
from .named_iterators import CountingIterator
from .rng import RandomState


class UntrackedDraws:
    """Follows a tracked draw. With no iterator, as for a `while` loop, its items are None."""

    def __init__(self, draws: TrackedIterator | None, rng: RandomState) -> None:
        self._counters = [draws] if draws else []
        self._iterator = draws.get() if draws else itertools.repeat(None)
        if isinstance(self._iterator, CountingIterator):
            self._counters.append(self._iterator._tracked)
            self._iterator = self._counters[-1].get()
        is_certain = uses_no_random_numbers(self._iterator)
        # A named iterator outlives the loop, so every draw of it has to stay repeatable.
        self.is_allowed = is_certain or len(self._counters) == 1
        self._rng, self._random = rng, None if is_certain or not self.is_allowed else rng.capture()
        self._iterator = as_it_stands(self._iterator)
        self._left: Iterator[object] = iter(())
        self._size = 0

    def chunk(self, size: int) -> Iterable[object]:
        self._size, self._left = size, itertools.repeat(True, size)
        return itertools.islice(itertools.compress(self._iterator, self._left), size)

    def count(self) -> int:
        """The items that the latest chunk has given. Call it when that has ended, or the loop has been left."""
        count, self._size = self._size - operator.length_hint(self._left) if self._size else 0, 0
        for counter in self._counters:
            counter.note_untracked(count)
        return count

    def can_be_repeated(self) -> bool:
        """If random numbers were used, nothing says whether the iterator or the loop's body used them."""
        return self._random is None or self._random == self._rng.capture()
