"""Brings loaders' workers to where they were: by their bookmarks where those hold, and else by loading again."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _log
from .._state.objects import randomness
from . import loaders
from .bookmarks import plain, workers
from .bookmarks.log import Routes
from .bookmarks.workers import Workers
from .loader_watch import LoaderWatch, Pass
from .loaders import Loader

_SAMPLERS = ("sampler", "batch_sampler")


@dataclass
class EarlierPasses:
    """What a checkpoint has of one loader's persistent workers."""

    was_running: bool
    passes: list[Pass]
    bookmarks: bytes | None


class CatchingUp:
    """Also gives a checkpoint the bookmarks."""

    def __init__(
        self, watch: LoaderWatch, generators: Callable[[], dict[str, Any]], on_progress: Callable[[int, int], None]
    ) -> None:
        self.earlier: dict[str, EarlierPasses] = {}  # by the loader's origin
        self._watch, self._generators, self._on_progress = watch, generators, on_progress
        self._origins: weakref.WeakKeyDictionary[Loader, str] = weakref.WeakKeyDictionary()
        self._idle: weakref.WeakKeyDictionary[Loader, Any] = weakref.WeakKeyDictionary()  # their iterators
        self._steered: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # in which pass
        watch.before_start = self._make_up

    def bookmarks(self, iterators: Sequence[Any], count: int, drawn: int) -> bytes | None:
        """For the way to item `count` of something that draws from these iterators, and has given `drawn` items."""
        found: list[object] = []
        for iterator in iterators:
            known, began = self._watch.bookmarked.get(iterator), drawn - loaders.position(iterator)
            # A wrapper may be one batch ahead. If it is more, it drops or gathers batches, and the counts say nothing.
            routes = known.routes_into_the_pass(iterator, drawn - count + 2) if known and began >= -1 else []
            found.append((began, loaders.seed_of(iterator), routes) if any(routes) or (routes and began > 0) else None)
        return plain.dumps(found) if any(found) else None

    def bookmarks_of_passes(self, loader: Loader) -> bytes | None:
        iterator = loaders.persistent_iterator(loader)
        known = None if iterator is None else self._watch.bookmarked.get(iterator)
        if not isinstance(known, Workers) or known.passes != len(self._watch.passes[loader]):
            return None
        return plain.dumps((loaders.seed_of(iterator), known.routes_to_the_ends(iterator)))

    def skip_ahead(self, iterators: Sequence[Any], bookmarks: bytes, drawn: int, count: int) -> None:
        """After this, the batches before the bookmarks cost nothing, and are None."""
        watch, saved = self._watch, plain.loads(bookmarks)
        for iterator, entry in zip(iterators, saved, strict=True) if len(saved) == len(iterators) else ():
            known = watch.bookmarked.get(iterator)
            if not entry or not known or self._steered.get(iterator) == known.passes:
                continue
            (began, seed, routes), self._steered[iterator] = entry, known.passes
            if drawn - loaders.position(iterator) == began and any(routes):
                repeat = functools.partial(self._repeat_on_a_copy, iterator)
                with watch.protecting_workers():
                    has_held = known.skip_ahead(iterator, routes, lambda: self._on_progress(drawn, count), repeat)
                watch.note_workers(iterator)
                if isinstance(known, Workers) and not has_held:
                    del watch.bookmarked[iterator]
                    watch.without_bookmarks.update(one for one in [known.original()] if one is not None)
            elif drawn < began and loaders.seed_of(iterator) != seed and isinstance(known, Workers):
                known.skip_an_earlier_pass(iterator, began - drawn)

    def prepare(self, loader: Loader, origin: str) -> None:
        """Before a resume: have the loader's workers running if and only if they were when the run began."""
        was_running = self.earlier[origin].was_running
        iterator = loaders.persistent_iterator(loader)
        if iterator is not None and not was_running:
            loader._iterator = None
        elif iterator is None and was_running:
            iter(loader)
            del self._watch.passes[loader]

    def to_the_end_of(self, loader: Any, origin: str, count: int) -> None:
        """Bring persistent workers to where `count` passes left them, unless a bookmark may soon take them further."""
        watch = self._watch
        if origin not in self.earlier or not getattr(loader, "persistent_workers", False):
            return
        passes, begun = self.earlier[origin].passes, len(watch.history(loader))
        if begun >= count:
            return
        if loaders.is_deterministic(loader.dataset, loader.collate_fn):
            iter(loader)  # a later pass draws one random number fewer than the first
        else:
            watch.behind.setdefault(loader, begun)
            self._origins[loader] = origin
        watch.passes[loader] = [Pass(old.random, old.drawn) for old in passes[:count]]
        seed, routes = self._routes(origin)
        if all(end <= count for end in routes):
            self._make_up(loader)
        elif not begun and loader not in self._idle:  # now, before later statements change the dataset
            self._idle[loader] = self._start_idle(loader, seed)

    def finish(self) -> None:
        for loader in list(self._watch.behind):
            self._make_up(loader)
        for earlier in self.earlier.values():
            earlier.bookmarks = None

    def _routes(self, origin: str) -> tuple[int, dict[int, Routes]]:
        earlier = self.earlier[origin]
        return plain.loads(earlier.bookmarks) if earlier.bookmarks and not earlier.was_running else (0, {})

    def _make_up(self, loader: Loader) -> None:
        """The passes that the workers are behind by."""
        watch = self._watch
        if (made := watch.behind.pop(loader, None)) is None:
            return
        passes, (seed, routes) = watch.passes.pop(loader), self._routes(self._origins[loader])
        with self._keeping_the_random_state():
            if end := max((end for end in routes if made < end <= len(passes)), default=0):
                made = end if self._start_at(loader, seed, routes[end], passes[:end]) else 0
            self._idle.pop(loader, None)
            if made:
                watch.passes[loader] = passes[:made]
            self._repeat(passes[made:], lambda: iter(loader))

    def _start_at(self, loader: Loader, seed: int, routes: Routes, passes: list[Pass]) -> bool:
        if (earlier := loaders.persistent_iterator(loader)) is not None:
            earlier._shutdown_workers()
        loader._iterator = None
        iterator = self._idle.pop(loader) if loader in self._idle else self._start_idle(loader, seed)
        known = None if iterator is None else self._watch.bookmarked.get(iterator)
        is_alike = len(routes) == loader.num_workers
        if isinstance(known, Workers) and is_alike and known.go_to_the_end(iterator, routes, self._check_for_a_stop):
            loader._iterator, iterator._num_yielded, known.passes = iterator, passes[-1].drawn, len(passes)
            return True
        if iterator is not None:
            iterator._shutdown_workers()
            self._watch.without_bookmarks.add(loader)
        return False

    def _start_idle(self, loader: Loader, seed: int) -> Any:
        with _log.ignoring((AttributeError, TypeError), "starting workers for a bookmark"):
            if workers.can_have_bookmarks(loader):
                return self._watch.start_workers(loader, lambda one: workers.start_with(one, seed, ()))
        return None

    def _check_for_a_stop(self) -> None:
        self._on_progress(0, 1)

    def _repeat(self, passes: Sequence[Pass], start: Callable[[], Iterator[object]]) -> None:
        total, progress = sum(old.drawn for old in passes), itertools.count(1)
        for old in passes:
            randomness.restore(old.random, self._generators())
            for _ in itertools.islice(start(), old.drawn):
                self._on_progress(next(progress), total)

    def _repeat_on_a_copy(self, iterator: object, stand_in: Any) -> None:
        """The passes before the one that the iterator is in. Its sampler is in use, and must not be disturbed."""

        def start() -> Any:
            if stand_in._iterator is None:
                stand_in._iterator = stand_in._get_iterator()
            else:
                stand_in._iterator._reset(stand_in)
            return stand_in._iterator

        shared = {id(one): one for one in (stand_in.dataset, *self._generators().values())}
        with _log.ignoring(Exception, "copying a sampler"):
            vars(stand_in).update(copy.deepcopy({name: vars(stand_in)[name] for name in _SAMPLERS}, shared))
        passes = (one for loader, one in self._watch.passes.items() if loaders.persistent_iterator(loader) is iterator)
        with self._keeping_the_random_state():
            self._repeat(next(passes)[:-1], start)

    @contextlib.contextmanager
    def _keeping_the_random_state(self) -> Iterator[None]:
        states = randomness.capture(self._generators())
        yield
        randomness.restore(states, self._generators())
