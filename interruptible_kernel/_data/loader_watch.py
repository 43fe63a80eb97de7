"""Watches the loaders that the training thread iterates: their passes and their workers."""

from __future__ import annotations

import collections
import contextlib
import os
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
        self._capture = capture

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        original, thread, process = DataLoader.__iter__, threading.current_thread(), os.getpid()

        def __iter__(loader: Loader) -> object:
            if os.getpid() != process:
                return original(loader)
            if threading.current_thread() is thread:
                return self._start(loader, original)
            # Another cell's pass would rewind the run's own iterator and use up its workers' random numbers.
            return loader._get_iterator() if loader in self.passes else original(loader)

        with replace_attribute(DataLoader, "__iter__", __iter__):
            yield

    def worker_reports(self, *, live_stacks: bool = False) -> list[WorkerReport]:
        return read_reports(self.workers(), self.probe_folder, live_stacks=live_stacks) if self.probe_folder else []

    def history(self, loader: Loader) -> list[Pass]:
        passes = self.passes.get(loader, [])
        if passes and (iterator := loaders.persistent_iterator(loader)) is not None:
            passes[-1].drawn = loaders.position(iterator)
        return passes

    def forget_passes(self) -> None:
        for loader in list(self.passes):
            loader._iterator = None
        self.passes.clear()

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
        self.starts += 1
        if getattr(loader, "persistent_workers", False):
            if loader not in self.passes and loaders.persistent_iterator(loader) is not None:
                self.started_earlier.add(loader)
            self.passes[loader] = [*self.history(loader), Pass(self._capture())]
        if getattr(loader, "num_workers", 0) and os.name == "posix" and start_method(loader) != "fork":
            # Spawning would start the tracker itself, which unblocks SIGINT just before the worker inherits the mask.
            self.spawns = True
            resource_tracker.ensure_running()
            block_sigint()
        users_own = vars(loader).get("worker_init_fn")
        with contextlib.ExitStack() as undo:
            if getattr(loader, "num_workers", 0) and self.probe_folder:
                undo.enter_context(
                    replace_item(vars(loader), "worker_init_fn", WorkerProbe(str(self.probe_folder), users_own))
                )
            if self.outlive_termination:
                undo.enter_context(blocking_sigterm())
            iterator = original(loader)
        self.worker_ids.extend(worker.pid or 0 for worker in loaders.workers_of(iterator))
        if loaders.is_loader_iterator(iterator):
            self.iterators.add(iterator)
            self.latest = weakref.ref(iterator)
            if len(loaders.workers_of(iterator)) > 1 and not getattr(loader, "in_order", True):
                self.unordered.add(loader)
        return self.on_start(iterator) if self.on_start else iterator
