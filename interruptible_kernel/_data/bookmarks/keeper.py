"""Runs in a worker: makes a bookmark from time to time, and on a resume goes to one.

A bookmark costs a walk over the dataset and a checksum of its data. So the next is due only when the worker has loaded
for many times as long as the last one took. The batches since the bookmark are what a resume loads again.
"""

from __future__ import annotations

import enum
import functools
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from ... import _log
from ..._patches import replace_attribute
from ..._state import fingerprint
from ..._state.checksum import checksum
from ..._state.objects import randomness
from ..._state.objects.randomness import States
from .. import loaders
from . import log, plain
from .log import ENDED, NEW_PASS, Bookmark, Route, Step
from .plain import Unknown
from .streams import Stream
from .worker_state import WorkerState

PATIENCE = 50  # seconds of loading for each second spent on bookmarks
_SHARE_OF_A_PASS, _MOST_EXTRA_WAIT = 0.02, 1.0  # late in a long pass, bookmarks are rarer still
_MOST_REMEMBERED = 256  # tasks at the start of a pass
# Time in which other processes had the core is not a cost of the bookmark. Windows counts a thread's too coarsely.
_clock = time.perf_counter if sys.platform == "win32" else time.thread_time


class Answer(enum.StrEnum):
    """To a route."""

    ARRIVED = enum.auto()
    DECLINED = enum.auto()  # and the worker is as it was
    SPOILT = enum.auto()  # the worker has to be replaced


@dataclass
class Request:
    """Takes the place of a task's indices. With no route, it asks for the indices of this pass so far."""

    route: bytes | None = None


@dataclass
class Starter:
    """Stands in for `worker_init_fn`."""

    folder: str
    is_persistent: bool
    lead: int
    patience: float
    users_own: Callable[[int], None] | None
    inner: Callable[[int], None] | None  # which calls the user's own

    def __call__(self, worker: int) -> None:
        if self.inner:
            self.inner(worker)
        with _log.ignoring(AttributeError, "starting to keep bookmarks"):
            Keeper(self, worker).install()


def _are_enough_to_check(indices: list[Any]) -> bool:
    sizes = [len(one) if isinstance(one, list) or getattr(one, "ndim", None) else 1 for one in indices]
    return len(indices) >= 8 or (len(indices) >= 2 and sum(sizes) >= 16)


def _due_after(cost: float, loading: float, patience: float) -> float:
    """The seconds of loading until the next bookmark, after that many in this pass."""
    return max(cost * patience, min(loading * _SHARE_OF_A_PASS, _MOST_EXTRA_WAIT, patience))


class Keeper:
    """Stands between a worker's loop and its fetcher. At anything that it does not know, it stops for good."""

    def __init__(self, starter: Starter, worker: int, *, is_alone: bool = True) -> None:
        self._is_alone = is_alone  # or else the training runs in this process, between the batches
        self._starter, self._writer = starter, log.Writer(starter.folder, worker, starter.lead)
        self._is_keeping, self._is_loading = True, False
        self._passes = self._task = self._skips = 0
        self._fetcher: Any = None
        self._indices: list[object] = []
        self._first: list[object] = []  # the index of the first batch, once there has been one
        self._state: WorkerState | None = None
        self._stream: Stream | None = None
        self._first_variables: dict[str, int | None] = {}
        self._first_values: dict[str, object] = {}
        self._open: Route | None = None  # a bookmark whose checks are still to come
        self._loading = self._due = self._cost = 0.0

    def install(self) -> None:
        create: Callable[..., object] = data._DatasetKind.create_fetcher
        dataset = getattr(data.get_worker_info(), "dataset", None)

        def create_fetcher(kind: int, source: object, *rest: object) -> object:
            if source is not dataset or self._is_loading:  # the dataset has a loader of its own
                return create(kind, source, *rest)
            self._guarded(self._take_the_start)
            self.adopt(fetcher := create(kind, source, *rest))
            return fetcher

        replace_attribute(data._DatasetKind, "create_fetcher", staticmethod(create_fetcher))

    def adopt(self, fetcher: Any) -> None:
        """That of a new pass. Held weakly, so that a stream is closed as soon as its pass is left."""
        self._fetcher = weakref.proxy(fetcher)
        self._fetch = functools.partial(type(fetcher).fetch, self._fetcher)
        self._stream = Stream(self._fetcher) if hasattr(fetcher, "dataset_iter") else None
        replace_attribute(fetcher, "fetch", self.fetch)
        self._guarded(self._begin_a_pass)

    def skip_ahead(self, route: Route) -> None:
        """In the run's own process, which cannot be replaced: a route that fails is undone."""
        task, iterator, undo = self._task, self._fetcher.dataset_iter, None
        try:
            if task <= route.steps[-1].task and route.bookmark and self._fits(route.bookmark) and self._state:
                generators = self._state.generators()
                undo, random = self._state.undoer(), randomness.capture(generators)
                self._follow(route)
                self._skips = self._task - task
        except Exception:
            _log.ignored("going to a bookmark")
            if undo:
                self._task, self._fetcher.dataset_iter, self._fetcher.ended = task, iterator, False
                undo()
                randomness.restore(random, generators)
                self._stop()

    def fetch(self, index: object) -> object:
        if self._skips:
            self._skips -= 1
            return None
        if type(index) is Request:
            return self._answer(index)
        if self._loading >= self._due and not self._open:
            self._guarded(self._make_a_bookmark)
        random = randomness.capture(randomness.global_generators()) if self._open and not self._is_alone else None
        if self._task < _MOST_REMEMBERED:
            self._indices.append(index)
        began = time.perf_counter()
        try:
            batch = self._load(index)
        except StopIteration:
            self._guarded(self._note, index, ENDED, random) if self._stream else self._stop()
            raise
        except BaseException:
            self._stop()  # the run does not count this task as a batch
            raise
        self._loading += time.perf_counter() - began
        self._guarded(self._note, index, batch, random)
        return batch

    def _load(self, index: object) -> object:
        self._task, self._is_loading = self._task + 1, True
        try:
            return self._fetch(index)
        finally:
            self._is_loading = False

    def _guarded(self, action: Callable[..., None], *arguments: object) -> None:
        if self._is_keeping:
            try:
                action(*arguments)
            except Exception:  # a resume then loads the batches again
                _log.ignored("keeping a bookmark")
                self._stop()

    def _stop(self) -> None:
        self._is_keeping, self._state, self._open = False, None, None
        self._writer.close()

    def _begin_a_pass(self) -> None:
        if self._stream and not self._stream.has_a_place:
            raise Unknown("a stream without state_dict()")
        self._passes, self._task, self._indices = self._passes + 1, 0, []
        self._due, self._loading = self._due - self._loading, 0.0
        if self._passes > 1:
            self._add(Step(self._passes, NEW_PASS))
        elif self._starter.is_persistent:
            self._writer.begin(Route(None, []))

    def _take_the_start(self) -> None:
        if self._state or not self._first:
            return
        began, dataset, collate = time.perf_counter(), self._fetcher.dataset, self._fetcher.collate_fn
        roots = {"dataset": dataset, "collate_fn": collate, "worker_init_fn": self._starter.users_own}
        is_plain = loaders.is_deterministic(dataset, collate)
        self._state = WorkerState({} if is_plain else roots, trusts_streams=self._is_alone)
        self._first_variables = self._stream.variables() if self._stream else {}
        if self._stream:
            self._first_values = self._state.values()
        self._wait(min(time.perf_counter() - began, 0.001) + self._state.expected_cost)

    def _wait(self, cost: float) -> None:
        self._due = self._loading + _due_after(cost, self._loading, self._starter.patience)

    def _make_a_bookmark(self) -> None:
        if not (state := self._state):
            self._take_the_start()
            return
        if self._stream and (self._fetcher.ended or not self._task):  # before its first item, its place may be stale
            return
        state.generators()  # finding them costs only once
        began = _clock()
        place = state.dumps(self._stream.place()) if self._stream else None
        random = randomness.capture(state.generators())
        bookmark = Bookmark(self._passes, self._task, self._first[0], state.changes(), state.sums(), random, place)
        self._open, self._cost = Route(bookmark, []), _clock() - began

    def _note(self, index: object, batch: object, random: States | None) -> None:
        self._first = self._first or [index]
        if not self._open:
            is_kept = self._starter.is_persistent  # only the way to the end of a pass needs them
            self._add(Step(self._passes, self._task - 1, index if is_kept else None, ENDED if batch is ENDED else None))
            return
        began, route = _clock(), self._open
        is_last = _are_enough_to_check([*(step.indices for step in route.steps if step.task != NEW_PASS), index])
        outcome = self._outcome() if is_last else None
        self._add(Step(self._passes, self._task - 1, index, _digest(batch), outcome, random))
        if is_last:
            self._open = None
            self._writer.begin(route)
        self._cost += _clock() - began
        self._wait(self._cost)

    def _add(self, step: Step) -> None:
        if self._open:
            self._open.steps.append(step)
            step = step._replace(outcome=None)
        self._writer.add(step)

    def _outcome(self) -> tuple[int, dict[str, int | None]]:
        assert self._state
        variables = self._stream.variables() if self._stream else {}
        varying = {name: one for name, one in variables.items() if self._first_variables.get(name, -1) != one}
        if None in variables.values() or (total := self._sum()) is None:
            raise Unknown("a variable that cannot be read")
        return total, varying

    def _sum(self) -> int | None:
        """A stream's own code has run again from its start, and may have changed its attributes a second time."""
        assert self._state
        parts: list[object] = [randomness.capture(randomness.global_generators())]
        if self._stream:
            first, now = self._first_values, self._state.values()
            parts += [(name, now.get(name)) for name in sorted(first | now) if first.get(name) != now.get(name)]
        return checksum(parts)

    def _answer(self, request: Request) -> bytes:
        if request.route is None:
            return plain.dumps(self._indices if self._is_keeping and self._task == len(self._indices) else None)
        answer = Answer.DECLINED
        try:
            route = Route.from_bytes(request.route)
            if route.bookmark is None or self._fits(route.bookmark):
                answer = Answer.SPOILT
                self._follow(route)
                answer = Answer.ARRIVED
        except Exception:  # the user's code may raise anything at a state that is not right
            _log.ignored("going to a bookmark")
        return answer.encode()

    def _fits(self, bookmark: Bookmark) -> bool:
        if not self._first:
            self._load(bookmark.first_index)
            self._first = [bookmark.first_index]
        self._guarded(self._take_the_start)
        if not (state := self._state):
            return False
        state.loads(bookmark.changes)
        return bookmark.random.keys() <= state.generators().keys() and bookmark.sums == state.sums()

    def _follow(self, route: Route) -> None:
        if (bookmark := route.bookmark) and (state := self._state):
            state.apply(bookmark.changes)
            if self._stream and bookmark.place is not None:
                self._stream.go_to(state.loads(bookmark.place), state.streams)
            randomness.restore(bookmark.random, state.generators())
            self._passes, self._task, self._first = bookmark.passes, bookmark.task, [bookmark.first_index]
        for step in route.steps:
            self._take_the_start()
            self._repeat(step)
        self._open = None
        self._writer.begin(route)

    def _repeat(self, step: Step) -> None:
        if step.task == NEW_PASS:
            self._passes, self._task = step.passes, 0
            if self._stream:
                self._stream.start_again()
            return
        randomness.restore(step.random or {}, randomness.global_generators())
        try:
            batch = self._load(step.indices)
        except StopIteration:
            batch = ENDED
        self._first = self._first or [step.indices]
        if self._stream:
            self._stream.tidy()
        if (step.digest is not None or batch is ENDED) and step.digest != _digest(batch):
            raise Unknown("another batch")
        if step.outcome:
            variables = self._stream.variables() if self._stream else {}
            if step.outcome[0] != self._sum() or not step.outcome[1].items() <= variables.items():
                raise Unknown("another state")


def _digest(batch: object) -> int | str:
    return ENDED if batch is ENDED else fingerprint.digest(batch)
