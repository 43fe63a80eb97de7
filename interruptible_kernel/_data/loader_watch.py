"""Watches the loaders that the training thread iterates: their passes and their workers."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from .. import _log
from .._control.threads import block_sigint
from .._health.workers import WorkerProbe, WorkerReport, read_reports, start_method
from .._patches import replace_attribute, replace_item
from .._state.objects.randomness import States
from . import loaders
from .bookmarks.in_process import OwnStream
from .bookmarks.workers import Workers, can_have_bookmarks
from .loaders import Loader
from .worker_signals import blocking_sigterm


@dataclass
class Pass:
    """One pass over a loader with persistent workers, whose random state carries over to the next."""

    random: States
    drawn: int = 0


class LoaderWatch:
    """Watches every loader that the training thread iterates, by wrapping `DataLoader.__iter__` during the run."""

    def __init__(self, capture: Callable[[], States]) -> None:
        self.passes: weakref.WeakKeyDictionary[Loader, list[Pass]] = weakref.WeakKeyDictionary()
        self.started_earlier: weakref.WeakSet[Loader] = weakref.WeakSet()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.unordered: weakref.WeakSet[Loader] = weakref.WeakSet()  # loaders that give batches as they are ready
        self.starts = 0
        self.spawns = self.outlive_termination = False
        self.probe_folder: Path | None = None
        self.worker_ids: collections.deque[int] = collections.deque(maxlen=256)
        self.latest: weakref.ref[object] | None = None  # the iterator that was started last
        self.on_start: Callable[[Any], object] | None = None
        self.before_start: Callable[[Loader], None] | None = None
        self.bookmarked: weakref.WeakKeyDictionary[object, Workers | OwnStream] = weakref.WeakKeyDictionary()
        # One of theirs has failed its check, so they have state out of sight, which the next check might miss.
        self.without_bookmarks: weakref.WeakSet[Loader] = weakref.WeakSet()
        self.behind: weakref.WeakKeyDictionary[Loader, int] = weakref.WeakKeyDictionary()  # the passes really made
        self._capture = capture

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        stateful = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)
        with contextlib.ExitStack() as undo:
            for cls in filter(None, (DataLoader, stateful)):
                undo.enter_context(replace_attribute(cls, "__iter__", self._watched(cls.__iter__)))
            yield

    def _watched(self, original: Callable[[Loader], object]) -> Callable[[Loader], object]:
        thread, process = threading.current_thread(), os.getpid()

        def __iter__(loader: Loader) -> object:
            if os.getpid() != process:
                return original(loader)
            if threading.current_thread() is thread:
                return self._start(loader, original)
            # Another cell's pass would rewind the run's own iterator and use up its workers' random numbers.
            return loader._get_iterator() if loader in self.passes else original(loader)

        return __iter__

    def worker_reports(self, *, live_stacks: bool = False) -> list[WorkerReport]:
        return read_reports(self.workers(), self.probe_folder, live_stacks=live_stacks) if self.probe_folder else []

    def history(self, loader: Loader) -> list[Pass]:
        passes = self.passes.get(loader, [])
        if passes and loader not in self.behind and (iterator := loaders.persistent_iterator(loader)) is not None:
            passes[-1].drawn = loaders.position(iterator)
        return passes

    def forget_passes(self) -> None:
        for loader in list(self.passes):
            loader._iterator = None
        self.passes.clear()
        self.behind.clear()

    def workers(self) -> list[BaseProcess]:
        return [worker for iterator in list(self.iterators) for worker in loaders.workers_of(iterator)]

    def end_workers(self, spared: Collection[object], *, at_once: bool) -> None:
        for iterator in list(self.iterators):
            if loaders.workers_of(iterator) and iterator not in spared:
                for worker in loaders.workers_of(iterator) if at_once else ():
                    worker.kill()  # one that hangs would be waited for
                with _log.ignoring(Exception, "shutting down a loader's workers"):
                    iterator._shutdown_workers()
                vars(iterator).get("_task_info", {}).clear()  # batches fetched ahead, perhaps pinned
        for loader in list(self.passes):
            if loaders.persistent_iterator(loader) not in spared:
                loader._iterator = None

    def _start(self, loader: Loader, original: Callable[[Loader], object]) -> object:
        if self.before_start:
            self.before_start(loader)
        self.starts += 1
        if getattr(loader, "persistent_workers", False):
            if loader not in self.passes and loaders.persistent_iterator(loader) is not None:
                self.started_earlier.add(loader)
            self.history(loader)
            self.passes.setdefault(loader, []).append(Pass(self._capture()))
        iterator = self.start_workers(loader, original)
        if loaders.is_loader_iterator(iterator):
            self.latest = weakref.ref(iterator)
            if workers := self.bookmarked.get(iterator):
                workers.passes += 1
            if len(loaders.workers_of(iterator)) > 1 and not getattr(loader, "in_order", True):
                self.unordered.add(loader)
        return self.on_start(iterator) if self.on_start else iterator

    def start_workers(self, loader: Loader, start: Callable[[Loader], object]) -> Any:
        if getattr(loader, "num_workers", 0) and os.name == "posix" and start_method(loader) != "fork":
            # Spawning would start the tracker itself, which unblocks SIGINT just before the worker inherits the mask.
            self.spawns = True
            resource_tracker.ensure_running()
            block_sigint()
        users_own, earlier = vars(loader).get("worker_init_fn"), loaders.persistent_iterator(loader)
        with contextlib.ExitStack() as undo:
            if getattr(loader, "num_workers", 0) and self.probe_folder:
                undo.enter_context(
                    replace_item(vars(loader), "worker_init_fn", WorkerProbe(str(self.probe_folder), users_own))
                )
            workers = None
            is_trusted = loader not in self.without_bookmarks
            if is_trusted and can_have_bookmarks(loader) and (earlier is None or not loader.persistent_workers):
                with _log.ignoring(OSError, "making a folder for bookmarks"):
                    workers = Workers(loader, users_own)
                    undo.enter_context(replace_item(vars(loader), "worker_init_fn", workers.starter))
            undo.enter_context(self.protecting_workers())
            iterator = start(loader)
        if iterator is not earlier:
            with _log.ignoring(OSError, "making a folder for bookmarks"):
                if known := workers if Workers.can_steer(iterator) else OwnStream.of(iterator):
                    self.bookmarked[iterator] = known
        self.note_workers(iterator)
        return iterator

    def protecting_workers(self) -> contextlib.AbstractContextManager[None]:
        return blocking_sigterm() if self.outlive_termination else contextlib.nullcontext()

    def note_workers(self, iterator: object) -> None:
        self.worker_ids.extend(worker.pid or 0 for worker in loaders.workers_of(iterator))
        if loaders.is_loader_iterator(iterator):
            self.iterators.add(iterator)
