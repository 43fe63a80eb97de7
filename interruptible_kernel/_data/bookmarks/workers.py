"""The run's side: reads the workers' bookmarks for a checkpoint, and on a resume sends the workers to them.

The loader's iterator goes through the whole pass as ever, sampler included. Only the tasks before a worker's bookmark
are answered here, with None, and never reach the worker. If a bookmark proves wrong, new workers begin the pass again.
"""

from __future__ import annotations

import collections
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import _utils

from ..._patches import replace_attribute
from ..loaders import Loader
from . import keeper, log, plain
from .keeper import Answer, Request, Starter
from .log import ENDED, NEW_PASS, Route, Routes

_ITERATORS = {  # by the module of a loader's `_get_iterator`
    "torch.utils.data.dataloader": "_MultiProcessingDataLoaderIter",
    "torchdata.stateful_dataloader.stateful_dataloader": "_StatefulMultiProcessingDataLoaderIter",
}
NEEDS = """_base_seed _get_data _index_queues _index_sampler _num_yielded _rcvd_idx _reset _sampler_iter _send_idx
    _shutdown_workers _task_info _try_get_data _worker_pids_set _workers _workers_status""".split()  # noqa: SIM905
_REQUEST = -1  # in place of a task's number


def can_have_bookmarks(loader: Any) -> bool:
    count = getattr(loader, "num_workers", 0)
    return (
        count > 0
        and getattr(type(loader)._get_iterator, "__module__", None) in _ITERATORS
        and (count == 1 or getattr(loader, "in_order", True))
        and not isinstance(loader.dataset, getattr(torch.utils.data, "IterDataPipe", ()))  # each pass sends it a seed
        and getattr(loader, "next_iter_state", None) is None  # or the user has loaded a state into it
    )


def copy_of(loader: Loader, **changes: object) -> Any:
    copy = object.__new__(type(loader))
    vars(copy).update(vars(loader), _iterator=None, **changes)
    return copy


def start_with(loader: Any, seed: int, indices: Iterable[object] | None) -> Any:
    """An iterator whose workers have this seed. It draws no random number, and leaves a sampler alone."""
    module = type(loader)._get_iterator.__module__
    cls = getattr(sys.modules[module], _ITERATORS[module])
    fixed = {"_base_seed": seed} | ({} if indices is None else {"_index_sampler": indices})
    members = {name: property(lambda _, one=one: one, lambda *_: None) for name, one in fixed.items()}  # type: ignore[misc]
    arguments = [copy_of(loader, generator=torch.Generator()), *[None] * module.startswith("torchdata")]
    iterator = type(cls.__name__, (cls,), members)(*arguments)
    iterator.__class__ = cls
    vars(iterator).update(_base_seed=seed, _index_sampler=loader._index_sampler)
    return iterator


class Workers:
    """Those of one iterator, which is passed to each method since this must not keep it alive."""

    def __init__(self, loader: Any, users_own: Callable[[int], None] | None) -> None:
        self.passes = 0  # begun so far
        self.original = weakref.ref(loader)
        self._folder = log.Folder()
        lead, inner = loader.num_workers * loader.prefetch_factor + 4, loader.worker_init_fn
        self.starter = Starter(self._folder.path, loader.persistent_workers, lead, keeper.PATIENCE, users_own, inner)
        self._loader = copy_of(loader, worker_init_fn=self.starter)

    @staticmethod
    def can_steer(iterator: object) -> bool:
        return type(iterator).__name__ in _ITERATORS.values() and all(hasattr(iterator, name) for name in NEEDS)

    def routes_into_the_pass(self, iterator: Any, margin: int) -> Routes:
        """Each ends before the latest `margin` batches, which a wrapper may still hold or the run may use again."""
        count = len(iterator._workers)
        unused = collections.Counter(info[0] for info in iterator._task_info.values())
        margin = margin if _is_a_stream(iterator) else -(-margin // count)
        found: Routes = []
        for worker in range(count):
            routes = log.read(self._folder, worker)
            used = self._tasks_done(routes) - unused[worker]  # or more, if the worker is still busy
            found.append(log.latest_before(routes, self.passes, used - margin))
        return found

    def routes_to_the_ends(self, iterator: Any) -> dict[int, Routes]:
        """For persistent workers, by the number of passes: to the end of the latest, and of the one before it."""
        logs = [log.read(self._folder, worker) for worker in range(len(iterator._workers))]
        found = {self.passes - 1: [_up_to_the_start_of(self.passes, routes) for routes in logs]}
        if all(routes and _last_step(routes[0]).passes == self.passes for routes in logs):
            have_ended = all(_last_step(routes[0]).digest == ENDED for routes in logs)
            if have_ended or sum(map(self._tasks_done, logs)) == iterator._send_idx:
                found[self.passes] = [routes[0].as_bytes() for routes in logs]
        return {passes: routes for passes, routes in found.items() if all(routes)}

    def go_to_the_end(self, iterator: Any, routes: Routes, on_waiting: Callable[[], None]) -> bool:
        """For workers that have just started, with nothing to do. If it fails, they have to be ended."""
        requests = {worker: Request(route) for worker, route in enumerate(routes)}
        answers = _ask(iterator, requests, collections.deque(), on_waiting)
        if len(answers) != len(routes) or set(answers.values()) != {Answer.ARRIVED.encode()}:
            return False
        ends = (_last_step(Route.from_bytes(route)) for route in routes if route)
        iterator._send_idx = iterator._rcvd_idx = sum(step.task + 1 for step in ends)
        return True

    def skip_ahead(
        self, iterator: Any, routes: Routes, on_waiting: Callable[[], None], repeat_passes: Callable[[Any], None]
    ) -> bool:
        """False if a bookmark has failed. `repeat_passes` takes a copy of the loader through the earlier passes."""
        if len(routes) != len(iterator._workers):
            return True
        results: collections.deque[object] = collections.deque()
        alive = [worker for worker, is_alive in enumerate(iterator._workers_status) if is_alive]
        answers = _ask(iterator, dict.fromkeys(alive, Request()), results, on_waiting)
        done = {worker: plain.loads(answer) for worker, answer in answers.items()}
        skips = {}
        if None not in done.values() and (_is_a_stream(iterator) or len(done) == len(routes)):
            ends = {worker: Route.from_bytes(route).steps[-1] for worker in done if (route := routes[worker])}
            skips = {one: end.task + 1 - len(done[one]) for one, end in ends.items() if end.passes == self.passes}
        requests = {worker: Request(routes[worker]) for worker, count in skips.items() if count > 0}
        answers = _ask(iterator, requests, results, on_waiting)
        if len(answers) != len(requests) or Answer.SPOILT.encode() in answers.values():
            self._begin_again(iterator, [done[worker] for worker in sorted(done)], repeat_passes)
            return False
        arrived = {worker: skips[worker] for worker, answer in answers.items() if answer == Answer.ARRIVED.encode()}
        _answer_here(iterator, arrived, results)
        return True

    def skip_an_earlier_pass(self, iterator: Any, most: int) -> None:
        """Its workers end with it, so nothing of it matters. Only batches among the next `most` are skipped."""
        count = len(iterator._workers)
        each = (most - len(iterator._task_info)) // count
        if each > 0 and not (self._loader.persistent_workers or _is_a_stream(iterator)):
            _answer_here(iterator, dict.fromkeys(range(count), each), collections.deque())

    def _tasks_done(self, routes: list[Route]) -> int:
        return _last_step(routes[0]).task + 1 if routes and _last_step(routes[0]).passes == self.passes else 0

    def _begin_again(self, iterator: Any, done: list[list[object]], repeat_passes: Callable[[Any], None]) -> None:
        """Put new workers behind the same iterator, give them the same tasks, and draw as much as had been drawn."""
        rounds = itertools.zip_longest(*done, fillvalue=done)
        sent = None if _is_a_stream(iterator) else [one for tasks in rounds for one in tasks if one is not done]
        iterator._shutdown_workers()
        self._folder.empty()
        if self.passes == 1:
            new = start_with(self._loader, iterator._base_seed, sent)
        else:
            repeat_passes(loader := copy_of(self._loader))
            new = loader._iterator
            new._index_sampler = iterator._index_sampler if sent is None else sent
            new._reset(loader)
        for _ in range(iterator._num_yielded):
            next(new)
        vars(new).update(_index_sampler=iterator._index_sampler, _sampler_iter=iterator._sampler_iter)
        iterator.__dict__, new.__dict__ = vars(new), vars(iterator)
        if iterator._worker_pids_set:
            torch._C._remove_worker_pids(id(new))
            torch._C._set_worker_pids(id(iterator), tuple(worker.pid for worker in iterator._workers))


def _is_a_stream(iterator: Any) -> bool:
    return isinstance(iterator._dataset, torch.utils.data.IterableDataset)


def _is_torchdatas(iterator: object) -> bool:
    """Its tasks also say whether to take a state, and its results carry the worker's number and that state."""
    return type(iterator).__module__.startswith("torchdata")


def _last_step(route: Route) -> log.Step:
    return route.steps[-1] if route.steps else log.Step(1, NEW_PASS)


def _up_to_the_start_of(passes: int, routes: list[Route]) -> bytes | None:
    for route in routes:
        for place, step in enumerate(route.steps):
            if step[:2] == (passes, NEW_PASS) and place >= len(route.checked().steps):
                return Route(route.bookmark, route.steps[:place]).as_bytes()
    return None


def _ask(
    iterator: Any, requests: Mapping[int, Request], results: collections.deque[object], on_waiting: Callable[[], None]
) -> dict[int, bytes]:
    """The answers, by worker. One whose stream has ended gives none. Batches that come meanwhile go into `results`."""
    for worker, request in requests.items():
        task = (request, False) if _is_torchdatas(iterator) else request
        iterator._index_queues[worker].put((_REQUEST - worker, task))
    answers, waiting = {}, set(requests)
    while waiting:
        has_come, result = iterator._try_get_data(0.2)
        if not has_come:
            on_waiting()
            continue
        number, content = result[0], result[1][0] if _is_torchdatas(iterator) else result[1]
        if number > _REQUEST:
            results.append(result)
            if isinstance(content, _utils.worker._IterableDatasetStopIteration):
                waiting.discard(content.worker_id)
            continue
        waiting.discard(_REQUEST - number)
        if isinstance(content, bytes):
            answers[_REQUEST - number] = content
    return answers


def _answer_here(iterator: Any, skips: Mapping[int, int], results: collections.deque[object]) -> None:
    """The patches undo themselves as they are used up, so that nothing keeps the iterator alive."""
    left, get_data, reference = dict(skips), type(iterator)._get_data, weakref.ref(iterator)
    is_torchdatas = _is_torchdatas(iterator)

    def skip(worker: int, queue: Any) -> None:
        def put(task: Any) -> None:
            is_a_task = type(task) is tuple  # or the pass has been left
            left[worker] = left[worker] - 1 if is_a_task else 0
            if not left[worker]:
                del left[worker]
                patch.close()
            if is_a_task:
                results.append((task[0], (None, worker, None) if is_torchdatas else None))
            else:
                queue.put(task)

        patch = replace_attribute(queue, "put", put)

    def get() -> object:
        if results:
            return results.popleft()
        if not left:
            del vars(reference())["_get_data"]
        return get_data(reference())

    for worker in skips:
        skip(worker, iterator._index_queues[worker])
    replace_attribute(iterator, "_get_data", get)
