"""All that touches a DataLoader's insides. Each use checks for the private attributes that it needs."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import operator
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from torch.utils import data
from torch.utils.data import dataloader

from .._health.workers import Witness, start_method
from .._state.randomness import States
from .thread import ignore_interrupts_here

_STOCK_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


@dataclass
class Pass:
    """One pass over a loader with persistent workers, whose random state carries over to the next."""

    random: States
    drawn: int = 0


class Loaders:
    """Watches every loader that the training thread iterates, by wrapping `DataLoader.__iter__` during the run."""

    def __init__(self, capture: Callable[[], States]) -> None:
        self.passes: weakref.WeakKeyDictionary[Any, list[Pass]] = weakref.WeakKeyDictionary()
        self.started_earlier: weakref.WeakSet[Any] = weakref.WeakSet()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.unordered: weakref.WeakSet[Any] = weakref.WeakSet()  # loaders that give batches as they are ready
        self.starts = 0
        self.spawns = self.outlive_termination = False
        self.witness_folder: Path | None = None
        self.worker_ids: collections.deque[int] = collections.deque(maxlen=256)
        self.latest: Callable[[], Any] = lambda: None
        self.on_start: Callable[[Any, Any], Any] | None = None
        self._capture = capture

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        original, thread, process = data.DataLoader.__iter__, threading.current_thread(), os.getpid()

        def __iter__(loader: Any) -> Any:
            if os.getpid() != process:
                return original(loader)
            if threading.current_thread() is thread:
                return self._start(loader, original)
            # Another cell's pass would rewind the run's own iterator and use up its workers' random numbers.
            return loader._get_iterator() if loader in self.passes else original(loader)

        data.DataLoader.__iter__ = __iter__  # type: ignore[method-assign]
        try:
            yield
        finally:
            if data.DataLoader.__iter__ is __iter__:
                data.DataLoader.__iter__ = original  # type: ignore[method-assign]

    def history(self, loader: Any) -> list[Pass]:
        passes = self.passes.get(loader, [])
        if passes and (iterator := persistent_iterator(loader)) is not None:
            passes[-1].drawn = position(iterator)
        return passes

    def forget_passes(self) -> None:
        for loader in list(self.passes):
            loader._iterator = None
        self.passes.clear()

    def workers(self) -> list[Any]:
        return [worker for iterator in list(self.iterators) for worker in workers_of(iterator)]

    def end_workers(self, spared: list[Any], *, at_once: bool) -> None:
        for iterator in list(self.iterators):
            if workers_of(iterator) and iterator not in spared:
                for worker in workers_of(iterator) if at_once else ():
                    worker.kill()  # one that hangs would be waited for
                with contextlib.suppress(Exception):
                    iterator._shutdown_workers()
                vars(iterator).get("_task_info", {}).clear()  # batches fetched ahead, perhaps pinned
        for loader in list(self.passes):
            if persistent_iterator(loader) not in spared:
                loader._iterator = None

    def _start(self, loader: Any, original: Callable[[Any], Any]) -> Any:
        self.starts += 1
        if getattr(loader, "persistent_workers", False):
            if loader not in self.passes and persistent_iterator(loader) is not None:
                self.started_earlier.add(loader)
            self.passes[loader] = [*self.history(loader), Pass(self._capture())]
        if getattr(loader, "num_workers", 0) and os.name == "posix" and start_method(loader) != "fork":
            # Spawning would start the tracker itself, which unblocks SIGINT just before the worker inherits the mask.
            self.spawns = True
            resource_tracker.ensure_running()
            ignore_interrupts_here()
        users_own = vars(loader).get("worker_init_fn")
        if getattr(loader, "num_workers", 0) and self.witness_folder:
            vars(loader)["worker_init_fn"] = Witness(str(self.witness_folder), users_own)
        try:
            with _deaf_to_termination() if self.outlive_termination else contextlib.nullcontext():
                iterator = original(loader)
        finally:
            vars(loader)["worker_init_fn"] = users_own
        self.worker_ids.extend(worker.pid for worker in workers_of(iterator))
        if is_loader_iterator(iterator):
            self.iterators.add(iterator)
            self.latest = weakref.ref(iterator)
            if len(workers_of(iterator)) > 1 and not getattr(loader, "in_order", True):
                self.unordered.add(loader)
        return self.on_start(loader, iterator) if self.on_start else iterator


@contextlib.contextmanager
def _deaf_to_termination() -> Iterator[None]:
    """For workers, which inherit the mask: a scheduler signals every process, and the last step needs its batch."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def is_loader_iterator(value: object) -> bool:
    return isinstance(value, getattr(dataloader, "_BaseDataLoaderIter", ()))


def referents(iterator: Any) -> list[Any]:
    """What a generator or a built-in iterator holds."""
    found = gc.get_referents(iterator)
    return found + [part for item in found if inspect.isframe(item) for part in gc.get_referents(item)]


def persistent_iterator(loader: Any) -> Any:
    return vars(loader).get("_iterator")


def position(iterator: Any) -> int:
    return int(getattr(iterator, "_num_yielded", 0))


def workers_of(iterator: Any) -> list[Any]:
    return list(getattr(iterator, "_workers", ()))


def dataset_of(iterator: Any) -> Any:
    return getattr(iterator, "_dataset", None)


def has_fixed_order(iterator: Any) -> bool:
    """Whether the whole pass is decided by the time of its first batch."""
    sampler = getattr(iterator, "_index_sampler", None)
    if type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    return type(sampler) in _STOCK_SAMPLERS


def is_deterministic(dataset: Any, collate: object) -> bool:
    """Whether loading provably draws no random numbers."""
    if collate not in (data.default_collate, data.default_convert):
        return False
    if type(dataset) is data.Subset:
        return is_deterministic(dataset.dataset, collate)
    if type(dataset) is data.ConcatDataset:
        return all(is_deterministic(part, collate) for part in dataset.datasets)
    return type(dataset).__name__ in ("TensorDataset", "list", "tuple", "Tensor", "ndarray", "range")


def loads_deterministically(iterator: Any) -> bool:
    return is_deterministic(dataset_of(iterator), getattr(iterator, "_collate_fn", None))


@contextlib.contextmanager
def skipping(iterators: Iterable[Any]) -> Iterator[None]:
    """Advance the samplers of in-process loaders without loading anything.

    Exact, because the random state and the dataset's own attributes are restored afterwards.
    """
    fetchers = [iterator._dataset_fetcher for iterator in iterators]
    for fetcher in fetchers:
        fetcher.fetch = lambda indices: None
    try:
        yield
    finally:
        for fetcher in fetchers:
            del fetcher.fetch


def can_skip(iterator: Any) -> bool:
    return hasattr(iterator, "_dataset_fetcher") and has_fixed_order(iterator)


def make_deaf(iterator: Any, *, is_idle: bool) -> None:
    """Make workers that were started before the run ignore SIGINT, which goes to the whole process group.

    Only a worker can change its own signal handling, so the change travels inside its next message.
    """
    resume = getattr(getattr(data._utils, "worker", None), "_ResumeIteration", None)
    queues = getattr(iterator, "_index_queues", ())
    if not queues or resume is None or getattr(iterator, "_shutdown", False) or vars(iterator).get("_is_deaf"):
        return
    iterator._is_deaf = True
    if not is_idle:
        for queue, worker in zip(queues, workers_of(iterator), strict=True):
            queue.put = functools.partial(_put_with_carrier, queue)
            with contextlib.suppress(OSError, AttributeError):
                os.setpgid(worker.pid, worker.pid)  # covers a forked worker until that message is sent
        return
    for queue in queues:
        queue.put(_Carrier(resume(getattr(iterator, "_shared_seed", None))))
    waiting = len(queues)
    while waiting:
        waiting -= isinstance(iterator._get_data()[0], resume)


def _put_with_carrier(queue: Any, message: object) -> None:
    del queue.put
    queue.put(_Carrier(message))


class _Carrier:
    def __init__(self, message: object) -> None:
        self._message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_IgnoreInterrupts(), self._message), 1)


class _IgnoreInterrupts:
    def __reduce__(self) -> tuple[Any, ...]:
        return _ignore_interrupts, ()


def _ignore_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
