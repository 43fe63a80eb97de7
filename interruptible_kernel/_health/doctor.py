"""`%train doctor`: finds what is wrong with a loader, without the kernel itself reading a single item."""

from __future__ import annotations

import collections
import functools
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils import data

from .. import _log, _platform, _text
from .._errors import BadInput
from . import data_checks, resources, stacks
from .data_checks import ProgressFile, Subject, is_loader
from .diagnosis import NO_WORKERS
from .workers import start_method

HANG_AFTER = 30.0  # seconds
START_WITHIN = 300.0  # for a process to import, and to run `worker_init_fn`
_NEVER_STARTS = "is still starting after {:g} s, in an import or in `worker_init_fn`"
_MOST_CRASHES = 200  # each costs a new process

_CURES: list[tuple[str, dict[str, object]]] = [
    ('`torch.multiprocessing.set_sharing_strategy("file_system")`', {"sharing": "file_system"}),
    ('`multiprocessing_context="spawn"`', {"start_method": "spawn"}),
    ('`multiprocessing_context="fork"`', {"start_method": "fork"}),
    (NO_WORKERS, {"num_workers": 0}),
]


class _Child:
    """One process that reads the user's data."""

    def __init__(self, folder: str, task: Callable[..., None], subject: Subject | Path, *arguments: Any) -> None:
        descriptor, path = tempfile.mkstemp(dir=folder)
        os.close(descriptor)
        self.progress, self.arguments = ProgressFile(Path(path)), arguments
        context = multiprocessing.get_context("spawn" if isinstance(subject, Path) else "fork")
        self._process = context.Process(target=data_checks.in_child, args=(self.progress, task, subject, *arguments))  # type: ignore[attr-defined]
        self._process.start()
        self._seen: list[int] = []
        self._moved_at = time.monotonic()

    def outcome(self) -> str | None:
        """None while it works, nothing if it has finished, else what became of it."""
        code = self._process.exitcode
        starting = self.progress.starting()
        if (now := [*self.progress.numbers.tolist(), starting]) != self._seen:
            self._seen, self._moved_at = now, time.monotonic()
        if code is None:
            waited = time.monotonic() - self._moved_at
            if starting > 0:
                return _NEVER_STARTS.format(START_WITHIN) if waited > START_WITHIN else None
            return f"hangs: nothing came for {HANG_AFTER:g} s" if waited > HANG_AFTER else None
        if refusal := self.progress.refusal():
            raise pickle.UnpicklingError(refusal)
        crash = stacks.crash_name(code)
        return f"crashes the process with {crash}" if crash else f"ends the process with code {code}" * bool(code)

    def end(self) -> None:
        _platform.kill_group(self._process.pid)
        self._process.kill()
        self._process.join()
        self.progress.close()


class Doctor:
    """One examination of a loader or dataset."""

    def __init__(
        self,
        name: str,
        subject: Any,
        show_progress: Callable[[str, int, int | None], None],
        *,
        can_fork: bool = sys.platform == "linux",
        portable: Callable[[object], object] = lambda value: value,
    ) -> None:
        """`portable` gives what is pickled in the subject's place, for a process that is not forked."""
        self._name, self._show_progress = name, show_progress
        self._subject, self._can_fork = Subject.of(subject), can_fork
        self._portable = functools.partial(portable, subject)
        self._found: dict[tuple[int, str], str] = {}
        self._children: list[_Child] = []
        self._read = 0

    def examine(self) -> str:
        with tempfile.TemporaryDirectory(prefix="train-doctor-", ignore_cleanup_errors=True) as self._folder:
            try:
                self._read_items()
                return (
                    self._findings()
                    if self._found
                    else f"Each of the {self._read:,} items of `{self._name}` is fine alone. {self._try_workers()}"
                )
            except pickle.PickleError as error:
                raise BadInput(
                    f"The doctor cannot fork here, and cannot send `{self._name}` to another process: {error}. Open "
                    "files and connections in `__getitem__`, on first use, as spawned workers need too."
                ) from None
            finally:
                for child in self._children:
                    self._collect(child)

    def so_far(self) -> str:
        return self._findings() if self._found else f"None of the {self._read:,} items read so far is bad."

    def _read_items(self) -> None:
        subject = self._subject
        try:
            count = None if subject.is_stream else len(subject.dataset)
        except Exception as error:
            raise BadInput(
                f"The items of `{self._name}` cannot be counted: `len()` gives {_text.cause(error)}."
            ) from None
        lanes = 1 if count is None else max(1, min(4, int(resources.cores()), count // 8))
        bad: set[int] = set()
        for lane in range(lanes):
            self._start(data_checks.read_items, range(lane, count or 0, lanes), set())
        while self._children:
            time.sleep(0.02)
            for child in list(self._children):
                if (outcome := child.outcome()) is None:
                    continue
                self._collect(child)
                self._children.remove(child)
                if outcome:
                    bad.add(index := child.progress.numbers[0])
                    self._found[index, outcome] = child.progress.file
                    if count and len(bad) < _MOST_CRASHES:
                        self._start(data_checks.read_items, child.arguments[0][child.progress.numbers[1] :], set(bad))
            self._show_progress("items", self._read + sum(child.progress.numbers[1] for child in self._children), count)
        if count and isinstance(subject.loader, data.DataLoader):
            child = self._finish("sampler", data_checks.check_sampler)[0]
            self._found |= {(index, problem): "" for index, problem, _ in child.progress.findings()}

    def _try_workers(self) -> str:
        loader = self._subject.loader
        workers = getattr(getattr(loader, "fake_l", loader), "num_workers", 0) or 2
        sharing = torch.multiprocessing.get_sharing_strategy()
        usual = {"num_workers": workers, "start_method": start_method(loader), "sharing": sharing}
        problem = self._trial(usual, {"num_workers": workers})
        if not problem:
            return f"A pass with {workers} worker{'s' * (workers > 1)} is fine too."
        text = f"With {workers} worker{'s' * (workers > 1)} it fails: {problem}"
        cures = [name for name, change in _CURES if self._can_try(usual, change) and not self._trial(usual, change)]
        if not cures:
            return f"{text}\nIt fails without workers too, so the fault is in the sampler or the collate function."
        descriptors = any(
            word in problem for word in ("Bad file descriptor", "EOFError", "Connection", "unable to resize")
        )
        cause = (
            " Likely cause: the dataset closes a file descriptor that it does not own, or closes one twice."
            * descriptors
        )
        if "__main__" in problem and usual["start_method"] != "fork":
            cause = (
                f" Likely cause: workers start by {usual['start_method']} here, and cannot use a class or function "
                "that is defined in the notebook. Move it into a .py file, and import it."
            )
        return (
            f"{text}\nSo the fault is in the worker set-up, not in an item.{cause}\nEach of these cured "
            f"it:{_text.bullets(cures)}"
        )

    def _can_try(self, usual: Mapping[str, object], change: Mapping[str, object]) -> bool:
        if "start_method" in change and self._subject.is_fastai:  # it chooses its own
            return False
        is_unsafe = change.get("start_method") == "fork" and sys.platform != "linux"
        return not is_unsafe and not change.items() <= usual.items()

    def _trial(self, usual: Mapping[str, object], change: Mapping[str, object]) -> str:
        label, settings = ", ".join(f"{name}={value}" for name, value in change.items()), {**usual, **change}
        # A fork would take the kernel's fork server for its own child.
        spawns = settings["start_method"] == "forkserver" and bool(settings["num_workers"])
        try:
            child, outcome = self._finish(f"batches with {label}", data_checks.read_batches, settings, spawns=spawns)
        except pickle.PickleError as error:
            return str(error)
        return next((problem for _, problem, _ in child.progress.findings()), outcome and f"it {outcome}")

    def _start(self, task: Callable[..., None], *arguments: object, spawns: bool = False) -> _Child:
        subject = self._subject if self._can_fork and not spawns else self._pickled()
        self._children.append(_Child(self._folder, task, subject, *arguments))
        return self._children[-1]

    def _pickled(self) -> Path:
        path = Path(self._folder, "subject")
        if not path.exists():
            portable = self._portable()
            with open(path, "wb") as file:
                pickle.dump(portable, file, 5)
        return path

    def _finish(
        self, label: str, task: Callable[..., None], *arguments: object, spawns: bool = False
    ) -> tuple[_Child, str]:
        child = self._start(task, *arguments, spawns=spawns)
        while (outcome := child.outcome()) is None:
            is_starting = child.progress.numbers[2] > 0 and child.progress.starting() > 0
            self._show_progress(label + " (workers are starting)" * is_starting, child.progress.numbers[1], None)
            time.sleep(0.02)
        child.end()
        self._children.remove(child)
        return child, outcome

    def _collect(self, child: _Child) -> None:
        child.end()
        if len(child.arguments) == 2:
            self._read += child.progress.numbers[1]
            self._found |= {(index, problem): file for index, problem, file in child.progress.findings()}

    def _findings(self) -> str:
        by_problem = collections.defaultdict(list)
        for (index, problem), file in sorted(self._found.items()):
            file = _listed_file(self._subject.dataset, index) or file
            by_problem[problem].append(f"{index} ({file})" if file else str(index))
        lines = []
        for problem, items in by_problem.items():
            shown = (
                ", ".join(items)
                if len(items) <= 50
                else f"{', '.join(items[:50])} and {len(items) - 50:,} more, up to {items[-1]}"
            )
            lines.append(f"item{'s' * (len(items) > 1)} {shown}: {problem}")
        count = len({index for index, _ in self._found})
        return (
            f"`{self._name}` has {count:,} bad item{'s' * (count > 1)} among {self._read:,} "
            f"read:{_text.bullets(lines, 100)}"
        )


def can_examine(value: object) -> bool:
    if is_loader(value) or isinstance(value, data.Dataset):
        return True
    # These have a length and items too, which are layers, keys or columns.
    is_other = isinstance(value, torch.nn.Module | Mapping | str | bytes) or hasattr(type(value), "iterrows")
    return not is_other and hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")


def _listed_file(dataset: Any, index: int) -> str:
    """From a list of files that the dataset keeps, such as ImageFolder's `samples`."""
    with _log.ignoring((IndexError, TypeError), "looking for an item's file"):
        if isinstance(dataset, data.Subset):
            return _listed_file(dataset.dataset, int(dataset.indices[index]))
        for listed in getattr(dataset, "__dict__", {}).values():
            if isinstance(listed, list | tuple) and len(listed) == len(dataset):
                entry = listed[index][0] if isinstance(listed[index], tuple) else listed[index]
                if isinstance(entry, os.PathLike) or (
                    isinstance(entry, str) and 1 < len(os.path.splitext(entry)[1]) < 7 and " " not in entry
                ):
                    return str(entry)
    return ""
