"""Lets a loader's workers record what they were doing: the batch, a lost batch's error, their stack."""

from __future__ import annotations

import faulthandler
import mmap
import multiprocessing.queues
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from .. import _log, _text
from .._patches import replace_attribute, replace_handler
from . import stacks

ITEM_NOTE = "The dataset was asked for item "
_NOTE_BYTES = 256
_DEATH_SHOWS_WITHIN = 2.0  # seconds
_open: list[object] = []  # for the worker's lifetime


@dataclass
class WorkerProbe:
    """Stands in for `worker_init_fn`, so it runs in each worker however that was started."""

    folder: str
    users_own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        base = Path(self.folder, f"worker-{os.getpid()}")
        if sys.platform == "win32":  # Ctrl-C reaches every process of a console, and there is no mask to inherit
            replace_handler(signal.SIGINT, signal.SIG_IGN)
        with _log.ignoring((OSError, ImportError, AttributeError), "starting a worker's probe"):
            _start_probe(base)
        try:
            if self.users_own:
                self.users_own(worker)
        finally:
            with _log.ignoring(OSError, "noting that a worker has started"):
                base.with_suffix(".ready").touch()


@dataclass(frozen=True)
class WorkerReport:
    """What one worker was doing, from its probe's files."""

    pid: int
    exit_code: int | None
    state: str = ""
    batch: str = ""
    stack: str = ""
    lost_batch: str = ""  # an error while sending, which torch only prints
    is_starting: bool = False

    def __str__(self) -> str:
        if self.exit_code is None:
            state = "is still starting" if self.is_starting else self.state
        elif crash := stacks.crash_name(self.exit_code):
            state = f"was killed by {crash}"
        else:
            state = f"exited with code {self.exit_code}"
        batch = f" while loading items {self.batch}" if self.batch else ""
        lost = f"\n    It could not send a batch: {self.lost_batch}" if self.lost_batch else ""
        return f"Worker {self.pid} {state}{batch}.{self.stack}{lost}"


def start_method(loader: object = None) -> str:
    """Without fixing the default, as asking multiprocessing for it would."""
    context = getattr(loader, "multiprocessing_context", None) or multiprocessing
    return str(context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0])


def read_reports(workers: list[BaseProcess], folder: Path, *, live_stacks: bool = False) -> list[WorkerReport]:
    if sys.platform != "win32" and live_stacks:
        for worker in workers:
            # Only a worker that has left a file has a handler; the signal would kill any other.
            if worker.pid and worker.exitcode is None and (folder / f"worker-{worker.pid}.batch").exists():
                os.truncate(folder / f"worker-{worker.pid}.stack", 0)
                os.kill(worker.pid, signal.SIGUSR2)
        time.sleep(0.2)
    return [_report_of(worker, folder / f"worker-{worker.pid}") for worker in workers]


def is_starting(worker: BaseProcess, folder: Path) -> bool:
    """Still importing, as a spawned one has to, or in the user's `worker_init_fn`."""
    return worker.exitcode is None and folder.exists() and not (folder / f"worker-{worker.pid}.ready").exists()


def wait_for_a_death(workers: list[BaseProcess]) -> None:
    """A dying worker's connections break a moment before it has an exit code."""
    deadline = time.monotonic() + _DEATH_SHOWS_WITHIN
    while workers and all(worker.exitcode in (None, 0) for worker in workers) and time.monotonic() < deadline:
        time.sleep(0.01)


def forget(folder: Path, except_pids: set[int]) -> None:
    for path in folder.glob("worker-*"):
        pid = int(path.stem.partition("-")[2])
        if pid not in except_pids and not psutil.pid_exists(pid):  # a new one is not listed until all have begun
            with _log.ignoring(OSError, "deleting the notes of a worker that has ended"):
                path.unlink()


def item_in(error: BaseException) -> str | None:
    """The index that the innermost `__getitem__` of a dataset was given."""
    found = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if code.co_name == "__getitem__" and code.co_argcount > 1:
            is_dataset = any(
                "Dataset" in base.__name__ for base in type(frame.f_locals.get(code.co_varnames[0])).__mro__
            )
            if is_dataset or (frame.f_back and frame.f_back.f_code.co_filename.endswith("fetch.py")):
                found = _text.clip(str(frame.f_locals.get(code.co_varnames[1])))
    return found


def _start_probe(base: Path) -> None:
    from torch.utils.data._utils.fetch import _MapDatasetFetcher

    dump = open(base.with_suffix(".stack"), "a")  # noqa: SIM115
    faulthandler.disable()
    faulthandler.enable(dump, all_threads=False)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR2, dump, all_threads=True)
    with open(base.with_suffix(".batch"), "w+b") as file:
        file.write(bytes(_NOTE_BYTES))
        file.flush()
        note = mmap.mmap(file.fileno(), _NOTE_BYTES)
    _open.append(dump)
    fetch: Any = _MapDatasetFetcher.fetch

    def noting_fetch(fetcher: object, indices: object) -> Any:
        shown = f"{indices[:16]}{' and more' * (len(indices) > 16)}" if isinstance(indices, list) else str(indices)
        note[:] = shown.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0")
        try:
            batch = fetch(fetcher, indices)
        except Exception as error:
            if (item := item_in(error)) is not None:
                error.add_note(f"{ITEM_NOTE}{item}.")
            raise
        note[0] = 0
        return batch

    def note_lost_batch(error: BaseException, batch: object) -> None:
        with _log.ignoring(OSError, "noting a lost batch"):
            base.with_suffix(".lost").write_text(f"{type(error).__name__}: {error}", "utf-8", "replace")
        traceback.print_exception(error)

    replace_attribute(_MapDatasetFetcher, "fetch", noting_fetch)
    replace_attribute(multiprocessing.queues.Queue, "_on_queue_feeder_error", staticmethod(note_lost_batch))


def _report_of(worker: BaseProcess, base: Path) -> WorkerReport:
    def read(suffix: str) -> str:
        path = base.with_suffix(suffix)
        return path.read_text("utf-8", "replace").partition("\0")[0] if path.exists() else ""

    state, batch = "", read(".batch")
    if worker.exitcode is None:
        with _log.ignoring(psutil.Error, "reading a worker's state"):
            state = f"is {psutil.Process(worker.pid).status()}"
    stack = stacks.from_dump(read(".stack"))
    inside_worker = [place for place, frame in enumerate(stack) if frame.name == "_worker_loop"]
    stack = stack[inside_worker[0] :] if inside_worker else stack  # a forked worker has its parent's frames too
    if stack and state and not batch and not any(frame.name in ("fetch", "__call__") for frame in stack):
        state, stack = "is idle, waiting for work", []
    lost, starts = _text.clip(read(".lost"), 300), is_starting(worker, base.parent)
    return WorkerReport(worker.pid or 0, worker.exitcode, state, batch, stacks.describe(stack), lost, starts)
