"""Counts what is drawn from an iterator, so that a new one can be brought to the same place.

An iterator cannot be saved. It can be made again under the random state that it first saw, and drawn from
until it gets there. A plain loader or list needs only the state at its first draw. A generator may reshuffle
at any draw, so the random state is compared round each one, and kept for those that moved it. When they
become too many, only the unusual ones are kept, and the iterator's own state is saved as well.

Digests of the first and the latest item tell whether the new iterator went the same way. A difference in between
them is not noticed.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._owner import is_user_file
from .._state import fingerprint, iterator_insides
from .._state.objects import user_code
from .._state.objects.looking import is_a
from .._state.objects.randomness import States
from . import loaders
from .iterables import TRANSPARENT, Proxy, fixed_parts, is_untouched, may_be_state, passed_on, uses_no_random_numbers
from .rng import RandomState

_MOST_RECORDS = 512
_MOST_RECORDS_WHEN_LOSSY = 32
_LOADER_START = (-1,)
_RANGE_ITERATOR = type(iter(range(0)))
_digest_of_a_number = functools.lru_cache(maxsize=16)(fingerprint.digest)
_NOTHING: Any = object()


@dataclass
class IteratorPosition:
    """What a checkpoint keeps of an iterator."""

    count: int = 0
    records: dict[int, States] = field(default_factory=dict)  # the random state before some of the draws
    strides: dict[int, tuple[int, ...]] = field(default_factory=dict)  # how far each of those moved the generators
    first: int | None = None
    last: int | None = None
    item: Any = None  # the latest, which stays in memory only
    is_lossy: bool = False  # drawing again cannot repeat it: its own state has to be saved
    bookmarks: bytes | None = None  # of the loaders that it draws from


class TrackedIterator:
    """Draws from one iterator, and records or follows its position."""

    def __init__(self, iterator: Iterator[Any], rng: RandomState, *, weakly: bool = False) -> None:
        self.count = 0
        self.waited = 0.0
        self.source: Any = None  # for the result of `iter(source)`, with the random state at that call
        self.opened: States = {}
        self.differs = self.is_lossy = self.has_looked_ahead = False
        self.before_failure: States = {}  # the random state that a failed draw began with, where that is known
        self.head_start = IteratorPosition()  # draws that were made before this run, and are only acted out again
        self.inner: weakref.ref[object] | None = None  # the loader's iterator that a generator is drawing from
        self.on_error: Callable[[TrackedIterator, BaseException], None] | None = None
        self.get: Callable[[], Any] = lambda: iterator
        if weakly:
            with contextlib.suppress(TypeError):
                self.get = weakref.ref(iterator)
        self._rng = rng
        self._records: dict[int, States] = {}
        self._strides: dict[int, tuple[int, ...]] = {}
        self._first: int | None = None
        self._last: object = _NOTHING
        self._last_digest: int | None = None
        self._is_predictable = self._uses_no_random_numbers = False
        self._following: IteratorPosition | None = None

    def draw(self) -> Any:
        if self._is_predictable:
            item = next(self.get())
            self.count += 1
            return item
        if self._uses_no_random_numbers and not self._following:
            self._last = item = next(self.get())
            self.count, self._last_digest = self.count + 1, None
            return item
        return self._follow(self._following) if self._following else self._watch()

    def note_untracked(self, count: int) -> None:
        """That many items have been drawn past this object."""
        if count:
            self.count, self._last, self._last_digest = self.count + count, _NOTHING, None

    def position(self, count: int | None = None) -> IteratorPosition:
        if not self._is_predictable and self.count and _cannot_be_repeated(self.get(), self._rng):
            self.is_lossy, self._first = True, None
        if count is not None and count != self.count:
            first = self._first if count else None
            return IteratorPosition(count, dict(self._records), dict(self._strides), first, is_lossy=self.is_lossy)
        if self._last is not _NOTHING and is_untouched(self._last):
            self._last_digest = fingerprint.digest(self._last)
        # A lossy iterator draws other items on its way back, and is put right afterwards.
        last = None if self.is_lossy and not iterator_insides.has_workers(self.get()) else self._last_digest
        return IteratorPosition(
            self.count, dict(self._records), dict(self._strides), self._first, last, self._last, self.is_lossy
        )

    def bookmarks(self, count: int) -> bytes | None:
        if self._is_predictable and not self._rng.loaders.bookmarked:
            return None
        return self._rng.catching_up.bookmarks(passed_on(self.get()), count, self.count)

    def follow(self, position: IteratorPosition) -> None:
        self.differs |= max(self.count, self.head_start.count) > position.count
        if self._following is None and self.count <= position.count:
            # A statement that ran again may have drawn from it, as a prefetcher's constructor does.
            self.differs |= self.count > 0 and (self._first is None or self._first != position.first)
            self._following, self._is_predictable = position, False
            self._records, self._first, self._last_digest = dict(position.records), position.first, position.last
            self._strides, self.is_lossy = dict(position.strides), position.is_lossy

    def catch_up(self, count: int) -> None:
        try:
            if self.count == 0 and count:
                self.draw()
            self._follow_bookmarks(count)
            skippable = self._skippable() if count - self.count > 2 else None
            if skippable:
                with loaders.skipping(skippable):
                    self._draw_until(count - 1)
            self._draw_until(count)
        except StopIteration:
            self.differs = True

    def has_more(self) -> bool:
        """Looks ahead by one item, which the next draw then gives."""
        iterator = self.get()
        ahead, self.has_looked_ahead = list(itertools.islice(iterator, 1)), True
        self.get = functools.partial(lambda rest: rest, itertools.chain(ahead, iterator))
        return bool(ahead)

    def stop_following(self) -> None:
        self.differs |= self._following is not None and self.count != self._following.count
        self._following = None
        self._is_predictable = self.count > 0 and fixed_parts(self.get()) is not None
        if self._is_predictable:
            self._last_digest = None  # later draws will not keep it up to date

    def may_have_used_random_numbers(self) -> bool:
        """After a failed draw. Workers have their own random state; a loader in this process shares the loop's."""
        in_process = [iterator for iterator in self.loader_iterators() if not loaders.workers_of(iterator)]
        return not self.before_failure and not all(map(loaders.loads_deterministically, in_process))

    def loader_iterators(self) -> list[object]:
        return list(
            {id(part): part for part in fixed_parts(self.get()) or () if loaders.is_loader_iterator(part)}.values()
        )

    def _follow_bookmarks(self, count: int) -> None:
        """Only on the way to the last item: skipped batches are None, which no statement must be given."""
        wanted, starts = self._following, -1
        while wanted and wanted.bookmarks and self.count < count >= wanted.count - 1 and not self.differs:
            if starts != self._rng.loaders.starts:  # a generator may begin one pass after another
                self._rng.catching_up.skip_ahead(passed_on(self.get()), wanted.bookmarks, self.count, count)
                starts = self._rng.loaders.starts
            self._draw_until(self.count + 1, count)

    def _draw_until(self, count: int, total: int = 0) -> None:
        while self.count < count:
            self.draw()
            self._rng.note_progress(self.count, total or count)

    def _skippable(self) -> list[object] | None:
        parts = fixed_parts(self.get()) or []
        found = self.loader_iterators()
        remembers = any(type(part) is itertools.cycle for part in parts)
        return found if not remembers and all(map(loaders.can_skip, found)) else None

    def _follow(self, position: IteratorPosition) -> Any:
        if self.count < self.head_start.count:
            self.count += 1
            return self.head_start.item
        if self.count in position.records:
            self._rng.restore(position.records[self.count])
        item = next(self.get())
        self.count += 1
        for count, digest in ((1, position.first), (position.count, position.last)):
            if self.count == count and digest is not None and digest != fingerprint.digest(item):
                self.differs = True
        return item

    def _watch(self) -> object:
        starts = self._rng.loaders.starts
        try:
            return self._watch_random_state(starts)
        finally:
            if self._rng.loaders.starts != starts:
                self.inner = self._rng.loaders.latest

    def _watch_random_state(self, starts: int) -> Any:
        if self.count == 0:
            if type(self.get()) is _RANGE_ITERATOR:  # the inner loop of a short epoch has no time for more
                item, self.count, self._is_predictable = next(self.get()), 1, True
                self._first = _digest_of_a_number(item)
                return item
            self._records[0] = self.before_failure = self._rng.capture()
            item = next(self.get())
            self.before_failure = {}
            self.count = 1
            parts = fixed_parts(self.get())
            self._is_predictable, self._last = parts is not None, item if parts is None else _NOTHING
            self._uses_no_random_numbers = parts is None and uses_no_random_numbers(self.get())
            # A named iterator checks its own items.
            is_named = any(is_a(part, Proxy) for part in parts or ())
            is_in_memory = parts is not None and not self.loader_iterators()
            self._first = None if is_named or may_be_state(item, is_in_memory) else fingerprint.digest(item)
            return item
        probes = self._rng.current_probes()
        before = [probe.read() for probe in probes.values()]
        try:
            item = next(self.get())
        except BaseException:
            self.before_failure = {name: probes[name].as_state(old) for name, old in zip(probes, before, strict=True)}
            raise
        moved, strides = {}, []
        for (name, probe), reading in zip(probes.items(), before, strict=True):
            if (after := probe.read()) != reading:
                moved[name] = probe.as_state(reading)
                strides.append(probe.stride(reading, after))
        if moved:
            self._record(moved, _LOADER_START if self._rng.loaders.starts != starts else tuple(strides))
        self.count += 1
        self._last, self._last_digest = item, None
        return item

    def _record(self, states: States, stride: tuple[int, ...]) -> None:
        self._records[self.count], self._strides[self.count] = states, stride
        if len(self._strides) > (2 * _MOST_RECORDS_WHEN_LOSSY if self.is_lossy else _MOST_RECORDS):
            tally = collections.Counter(self._strides.values())
            tally[_LOADER_START] = min(tally[_LOADER_START], 1)
            by_worth = sorted(self._strides, key=lambda index: (tally[self._strides[index]], -index))
            latest = list(self._strides)[-_MOST_RECORDS_WHEN_LOSSY // 2 :]
            for index in {*by_worth[_MOST_RECORDS_WHEN_LOSSY // 2 :]} - {*latest}:
                del self._records[index], self._strides[index]
            self.is_lossy = True


def _cannot_be_repeated(iterator: Any, rng: RandomState) -> bool:
    """A generator that runs the model, or keeps its place in attributes, would meet other values the second time."""
    frame = iterator.gi_frame if iterator_insides.is_generator(iterator) else None
    if frame is None or not is_user_file(frame.f_code.co_filename):
        is_a_wrapper = frame or type(iterator) in TRANSPARENT or loaders.is_loader_iterator(iterator)
        return bool(is_a_wrapper) and any(_cannot_be_repeated(one, rng) for one in iterator_insides.inner(iterator))
    if "self" in frame.f_code.co_varnames and any(
        step.opname == "STORE_ATTR" for step in dis.get_instructions(frame.f_code)
    ):
        return True
    used = {name: frame.f_globals[name] for name in user_code.global_names(frame.f_code) & frame.f_globals.keys()}
    return rng.reaches_weights(used | iterator_insides.variables(iterator))
