"""Counts what is drawn from an iterator, so that a new one can be brought to the same place.

An iterator cannot be saved. It can be made again under the random state that it first saw, and drawn from
until it gets there. A plain loader or list needs only the state at its first draw. A generator may reshuffle
at any draw, so the random state is compared round each one, and kept for those that moved it. When they
become too many, only the ones that stand out are kept, and the iterator's own state is saved as well.
Digests of the first and the latest item tell whether the new iterator really went the same way.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import gc
import itertools
import sys
import time
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._owner import is_user_class, is_user_file
from .._state import fingerprint, iterators, kinds
from .._state.kinds import Kind
from .._state.randomness import States
from . import loaders
from .chance import Chance

_MOST_RECORDS = 512
_MOST_RECORDS_WHEN_LOSSY = 32
_LOADER_START = (-1,)
_SEE_THROUGH = (enumerate, zip, itertools.islice, reversed)
_SIMPLE_SOURCES: tuple[Any, ...] = ([], (), range(0), range(2**70), "", "é", {}, {}.items(), {}.values(), set())
_SIMPLE = {type(iter(source)) for source in _SIMPLE_SOURCES} | {itertools.count, itertools.product, itertools.repeat}
_NOTHING: Any = object()


@dataclass
class Trail:
    """What a checkpoint keeps of an iterator."""

    count: int = 0
    records: dict[int, States] = field(default_factory=dict)  # the random state before some of the draws
    strides: dict[int, tuple[int, ...]] = field(default_factory=dict)  # how much chance each of those used
    first: int | None = None
    last: int | None = None
    item: Any = None  # the latest, which stays in memory only
    is_lossy: bool = False  # drawing again cannot repeat it: its own state has to be saved


class Draws:
    def __init__(self, iterator: Iterator[Any], chance: Chance, *, weakly: bool = False) -> None:
        self.count = 0
        self.waited = 0.0
        self.source: Any = None  # for the result of `iter(source)`, with the random state at that call
        self.opened: States = {}
        self.differs = self.is_lossy = self.has_looked_ahead = False
        self.before_failure: States = {}  # the random state that a failed draw began with, where that is known
        self.head_start = Trail()  # draws that were made before this run, and are only acted out again
        self.inner: Callable[[], Any] = lambda: None  # the loader's iterator that a generator is drawing from
        self.on_error: Callable[[Draws, BaseException], None] | None = None
        self.get: Callable[[], Any] = lambda: iterator
        if weakly:
            with contextlib.suppress(TypeError):
                self.get = weakref.ref(iterator)
        self._chance = chance
        self._records: dict[int, States] = {}
        self._strides: dict[int, tuple[int, ...]] = {}
        self._first: int | None = None
        self._last: Any = _NOTHING
        self._last_digest: int | None = None
        self._is_calm = False
        self._following: Trail | None = None

    def draw(self) -> Any:
        if self._is_calm:
            item = next(self.get())
            self.count += 1
            return item
        return self._follow(self._following) if self._following else self._watch()

    def trail(self, count: int | None = None) -> Trail:
        if not self._is_calm and self.count and _cannot_be_repeated(self.get(), self._chance):
            self.is_lossy, self._first = True, None
        if count is not None and count != self.count:
            first = self._first if count else None
            return Trail(count, dict(self._records), dict(self._strides), first, is_lossy=self.is_lossy)
        if self._last is not _NOTHING and _is_untouched(self._last):
            self._last_digest = fingerprint.digest(self._last)
        # A lossy iterator draws other items on its way back, and is put right afterwards.
        last = None if self.is_lossy and not iterators.has_workers(self.get()) else self._last_digest
        return Trail(self.count, dict(self._records), dict(self._strides), self._first, last, self._last, self.is_lossy)

    def follow(self, trail: Trail) -> None:
        self.differs |= max(self.count, self.head_start.count) > trail.count
        if self._following is None and self.count <= trail.count:
            # A statement that ran again may have drawn from it, as a prefetcher's constructor does.
            self.differs |= self.count > 0 and (self._first is None or self._first != trail.first)
            self._following, self._is_calm = trail, False
            self._records, self._first, self._last_digest = dict(trail.records), trail.first, trail.last
            self._strides, self.is_lossy = dict(trail.strides), trail.is_lossy

    def catch_up(self, count: int) -> None:
        try:
            if self.count == 0 and count:
                self.draw()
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
        self._is_calm = self.count > 0 and _parts(self.get()) is not None
        if self._is_calm:
            self._last_digest = None  # later draws will not keep it up to date

    def may_have_used_chance(self) -> bool:
        """After a failed draw. Workers have their own random state; a loader in this process shares the loop's."""
        in_process = [iterator for iterator in self.loader_iterators() if not loaders.workers_of(iterator)]
        return not self.before_failure and not all(map(loaders.loads_deterministically, in_process))

    def loader_iterators(self) -> list[Any]:
        return list({id(part): part for part in _parts(self.get()) or () if loaders.is_loader_iterator(part)}.values())

    def _draw_until(self, count: int) -> None:
        while self.count < count:
            self.draw()
            self._chance.on_progress(self.count, count)

    def _skippable(self) -> list[Any] | None:
        parts = _parts(self.get()) or []
        found = self.loader_iterators()
        remembers = any(type(part) is itertools.cycle for part in parts)
        return found if not remembers and all(map(loaders.can_skip, found)) else None

    def _follow(self, trail: Trail) -> Any:
        if self.count < self.head_start.count:
            self.count += 1
            return self.head_start.item
        if self.count in trail.records:
            self._chance.restore(trail.records[self.count])
        item = next(self.get())
        self.count += 1
        for position, digest in ((1, trail.first), (trail.count, trail.last)):
            if self.count == position and digest is not None and digest != fingerprint.digest(item):
                self.differs = True
        return item

    def _watch(self) -> Any:
        starts = self._chance.loaders.starts
        try:
            return self._watch_for_chance(starts)
        finally:
            if self._chance.loaders.starts != starts:
                self.inner = self._chance.loaders.latest

    def _watch_for_chance(self, starts: int) -> Any:
        if self.count == 0:
            self._records[0] = self.before_failure = self._chance.capture()
            item = next(self.get())
            self.before_failure = {}
            self.count = 1
            parts = _parts(self.get())
            self._is_calm, self._last = parts is not None, item if parts is None else _NOTHING
            # A named iterator checks its own items.
            is_named = any(isinstance(part, Counted) for part in parts or ())
            is_in_memory = parts is not None and not self.loader_iterators()
            self._first = None if is_named or _may_be_state(item, is_in_memory) else fingerprint.digest(item)
            return item
        probes = self._chance.current_probes()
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
            self._record(moved, _LOADER_START if self._chance.loaders.starts != starts else tuple(strides))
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


class Counted:
    """Stands in for a named iterator wherever the user's code draws from it."""

    def __init__(self, iterator: Iterator[Any], draws: Draws) -> None:
        self._iterator, self._draws = iterator, draws

    def __iter__(self) -> Counted:
        return self

    def __next__(self) -> Any:
        started = time.perf_counter()
        try:
            return self._draws.draw()
        except StopIteration:
            raise
        except BaseException as error:
            if self._draws.on_error:
                self._draws.on_error(self._draws, error)
            raise
        finally:
            self._draws.waited += time.perf_counter() - started

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


class _SizedCounted(Counted):
    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]


class NamedIterators:
    """The draws of each iterator that the user keeps in a variable or attribute."""

    def __init__(self, chance: Chance) -> None:
        self.on_error: Callable[[Draws, BaseException], None] | None = None
        self._chance = chance
        self._draws: dict[int, Draws] = {}

    def find(self, iterator: object) -> Draws | None:
        draws = self._draws.get(id(iterator))
        return draws if draws and draws.get() is iterator else None

    def track(self, iterator: Any) -> Draws:
        draws = self.find(iterator)
        if draws is None:
            self._drop_unused()
            draws = self._draws[id(iterator)] = Draws(iterator, self._chance, weakly=True)
            draws.on_error = self.on_error
        return draws

    def counted(self, value: Any) -> Any:
        draws = self.find(value)
        if draws is None and not can_count(value):
            return value
        return (_SizedCounted if hasattr(value, "__len__") else Counted)(value, draws or self.track(value))

    def start(self, source: Any, *rest: Any) -> Any:
        """Stands in for `iter`. An iterator over a loader can be made again from the loader alone."""
        if rest or not kinds.is_loader(source):
            return iter(source, *rest)
        opened = self._chance.capture()
        iterator = iter(source)
        self._draws.pop(id(iterator), None)  # persistent workers give the same iterator each time
        draws = self.track(iterator)
        draws.source, draws.opened = source, opened
        return iterator

    def inherit(self, iterator: Any, trail: Trail) -> None:
        """For an iterator from the set-up cells, which a stopped run of this kernel left where the trail ends."""
        self.track(iterator).head_start = trail

    def all(self) -> list[Draws]:
        return list(self._draws.values())

    def _drop_unused(self) -> None:
        self._draws = {key: draws for key, draws in self._draws.items() if _is_in_use(draws)}


def _is_in_use(draws: Draws) -> bool:
    if isinstance(draws.get, weakref.ref):
        return draws.get() is not None
    return sys.getrefcount(draws.get()) > 2  # zip and its like cannot be held weakly; two references are ours


def can_count(value: Any) -> bool:
    if kinds.kind_of(value) is not Kind.ITERATOR:
        return False
    rewinds = bool(getattr(getattr(getattr(type(value), "__iter__", None), "__code__", None), "co_names", ()))
    if not is_user_class(type(value)):
        return not rewinds
    # Otherwise its attributes are all of its state, and they are saved.
    return not rewinds and any(kinds.kind_of(part) is Kind.ITERATOR for part in kinds.attributes(value).values())


def _parts(iterator: Any) -> list[Any] | None:
    """The iterators that a started one is made of, or None if any of them might draw random numbers later."""
    cls = type(iterator)
    if cls in _SIMPLE or isinstance(iterator, Counted) or (cls.__name__ == "iterator" and _is_over_data(iterator)):
        return [iterator]
    if loaders.is_loader_iterator(iterator):
        return [iterator] if loaders.has_fixed_order(iterator) else None
    if cls in _SEE_THROUGH or cls is itertools.cycle:
        referents = gc.get_referents(iterator)
    elif cls is types.GeneratorType and iterator.gi_frame and _is_progress_bar(iterator):
        referents = loaders.referents(iterator)
    else:
        return None
    flat = [part for item in referents for part in (item if type(item) is tuple else [item])]
    inner = [_parts(part) for part in flat if hasattr(type(part), "__next__")]
    return None if None in inner else [iterator, *(part for parts in inner for part in parts or ())]


def _is_over_data(iterator: Any) -> bool:
    return all(kinds.kind_of(source) in (Kind.ARRAY, Kind.TENSOR) for source in gc.get_referents(iterator))


def _is_progress_bar(generator: Any) -> bool:
    return str(generator.gi_frame.f_globals.get("__name__")).startswith(("tqdm", "fastprogress"))


def _is_untouched(item: Any, depth: int = 0) -> bool:
    """Whether the latest item is still as it was drawn: a step may normalise its batch in place."""
    kind = kinds.kind_of(item)
    if kind is Kind.TENSOR:
        return not item.is_inference() and item._version == 0
    if kind in (Kind.SEQUENCE, Kind.MAPPING) and depth < 3 and len(item) < 100:
        return all(_is_untouched(part, depth + 1) for part in kinds.parts(item, kind).values())
    return kind in (Kind.SCALAR, Kind.VALUE, Kind.ARRAY)


def _cannot_be_repeated(iterator: Any, chance: Chance) -> bool:
    """A generator that runs the model, or keeps its place in attributes, would meet other values the second time."""
    frame = iterator.gi_frame if iterators.is_generator(iterator) else None
    if frame is None or not is_user_file(frame.f_code.co_filename):
        is_a_wrapper = frame or type(iterator) in _SEE_THROUGH or loaders.is_loader_iterator(iterator)
        return bool(is_a_wrapper) and any(_cannot_be_repeated(one, chance) for one in iterators.inner(iterator))
    if "self" in frame.f_code.co_varnames and any(
        step.opname == "STORE_ATTR" for step in dis.get_instructions(frame.f_code)
    ):
        return True
    used = {name: frame.f_globals[name] for name in kinds.global_names(frame.f_code) & frame.f_globals.keys()}
    return chance.reaches_weights(used | iterators.variables(iterator))


def _may_be_state(item: Any, is_in_memory: bool, depth: int = 0) -> bool:
    """As in `for net, history in zip(nets, histories)`: it changes with the run, and is saved in its own right."""
    kind = kinds.kind_of(item)
    if isinstance(item, tuple) and depth < 3:
        return any(_may_be_state(part, is_in_memory, depth + 1) for part in item[:32])
    if is_in_memory:
        return kind not in (Kind.SCALAR, Kind.VALUE)
    return kind in (Kind.MODULE, Kind.PROTOCOL) or kinds.is_tunable(item)


def sources_of(iterable: Any, depth: int = 0) -> Iterator[Any]:
    """The iterable, and what it wraps."""
    yield iterable
    if depth > 3:
        return
    if isinstance(iterable, Counted):
        inner: list[Any] = [iterable._iterator]
    elif type(iterable) in (*_SEE_THROUGH, itertools.cycle):
        inner = [p for item in gc.get_referents(iterable) for p in (item if type(item) is tuple else [item])]
        inner = [part for part in inner if hasattr(type(part), "__next__")]
    elif type(iterable) is types.GeneratorType and iterable.gi_frame and _is_progress_bar(iterable):
        inner = [iterable.gi_frame.f_locals.get("self")]
    else:
        inner = [vars(iterable).get("iterable")] if type(iterable).__module__.startswith("tqdm") else []
    for part in inner:
        yield from sources_of(part, depth + 1)


def length_of(iterable: Any) -> int | None:
    """How many items a loop will get, where that can be told without drawing."""
    sources = list(sources_of(iterable))
    if any(type(source) in (itertools.cycle, itertools.islice) for source in sources):
        return None
    lengths = []
    for source in sources:
        with contextlib.suppress(Exception):
            lengths.append(source.__length_hint__() if type(source) in _SIMPLE else _safe_length(source))
    return min(lengths, default=None)


def _safe_length(source: Any) -> int:
    if kinds.is_loader(source) and getattr(source, "_dataset_kind", None):
        # len() on a loader over a stream would make it warn later, if the stream turns out longer.
        return -(-len(source.dataset) // (source.batch_size or 1))
    return len(source)
