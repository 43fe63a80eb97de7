"""The doctor's side that touches the user's data. All of it runs in child processes, which may crash or hang.

A child says where it is in mapped memory and appends findings to a file by name, so that a dataset which closes
descriptors cannot silence it.
"""

from __future__ import annotations

import collections
import copy
import itertools
import json
import math
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import time
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import data

from .. import _log, _text
from .._patches import replace_attribute, replace_handler, replace_item

_FILE_BYTES, _NUMBER_BYTES = 1024, 24
_NOT_DATA = (".py", ".pyc", ".so", ".pyd", ".dll", ".found", ".ready")
_TRIAL_SECONDS, _TRIAL_BATCHES = 3.0, 2000  # a short loader is repeated this far, to give a race its chance


class ProgressFile:
    """The item that a child is reading, how many it has read, how many workers it has begun, and its last file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "a+b") as file:
            if not file.tell():  # Windows resizes no file that another process has mapped
                file.truncate(_FILE_BYTES)
            self._memory = mmap.mmap(file.fileno(), _FILE_BYTES)
        self.numbers = memoryview(self._memory)[:_NUMBER_BYTES].cast("q")

    def __reduce__(self) -> tuple[object, ...]:
        return ProgressFile, (self.path,)

    def close(self) -> None:
        """So that Windows can delete the file. The last reading stays."""
        self.numbers.release()
        mapped, self._memory = self._memory, mmap.mmap(-1, _FILE_BYTES)
        self._memory[:] = mapped[:]
        mapped.close()
        self.numbers = memoryview(self._memory)[:_NUMBER_BYTES].cast("q")

    @property
    def file(self) -> str:
        return os.fsdecode(self._memory[_NUMBER_BYTES:].partition(b"\0")[0])

    def note_file(self, path: str) -> None:
        encoded = os.fsencode(path)[: _FILE_BYTES - _NUMBER_BYTES - 1] + b"\0"
        self._memory[_NUMBER_BYTES : _NUMBER_BYTES + len(encoded)] = encoded

    def note_ready(self) -> None:
        """The child, or one of its workers, has started. Appending is safe from several processes at once."""
        with open(self.path.with_suffix(".ready"), "ab") as file:
            file.write(b".")

    def starting(self) -> int:
        """How many of those have yet to."""
        ready = self.path.with_suffix(".ready")
        return 1 + self.numbers[2] - (ready.stat().st_size if ready.exists() else 0)

    def report(self, index: int, problem: str) -> None:
        with open(self.path.with_suffix(".found"), "a") as file:
            file.write(json.dumps([index, problem, self.file]) + "\n")

    def refusal(self) -> str:
        """Why the child could not unpickle its subject."""
        refused = self.path.with_suffix(".refused")
        return str(json.loads(refused.read_bytes())) if refused.exists() else ""

    def findings(self) -> list[list[Any]]:
        found = self.path.with_suffix(".found")
        return [json.loads(line) for line in found.read_text().split("\n")[:-1]] if found.exists() else []


@dataclass
class _WorkerStart:
    """Stands in for `worker_init_fn`."""

    progress: ProgressFile
    users_own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if self.users_own:
            self.users_own(worker)
        self.progress.note_ready()


@dataclass
class Subject:
    """The loader or dataset under examination, from torch or fastai."""

    loader: Any  # None for a bare dataset
    dataset: Any

    @classmethod
    def of(cls, value: Any) -> Subject:
        return cls(value, value.dataset) if is_loader(value) else cls(None, value)

    @property
    def is_fastai(self) -> bool:
        return hasattr(self.loader, "fake_l")

    @property
    def is_stream(self) -> bool:
        if self.is_fastai:
            return not self.loader.indexed
        return isinstance(self.dataset, data.IterableDataset) or not hasattr(self.dataset, "__getitem__")

    def item(self, index: int) -> Any:
        return self.loader.do_item(index) if self.is_fastai else self.dataset[index]

    def collate(self, items: list[Any]) -> None:
        if self.is_fastai:
            self.loader.do_batch(items)
        elif self.loader is None or self.loader.batch_sampler is not None:
            size = getattr(self.loader, "batch_size", None) or 2
            (self.loader.collate_fn if self.loader else data.default_collate)(items[-size:])

    def with_settings(self, settings: Mapping[str, Any]) -> Iterable[object]:
        torch.multiprocessing.set_sharing_strategy(settings["sharing"])
        multiprocessing.set_start_method(settings["start_method"], force=True)
        if settings["start_method"] != "fork" and settings["num_workers"]:
            # Such workers cannot import the notebook. This way the error names what they lack.
            replace_item(sys.modules, "__main__", types.ModuleType("__main__"))
        if self.is_fastai:
            self.loader.fake_l.num_workers = settings["num_workers"]
            return self.loader  # type: ignore[no-any-return]
        loader = copy.copy(self.loader) if self.loader is not None else data.DataLoader(self.dataset, 16)
        vars(loader).update(
            _iterator=None, persistent_workers=False, pin_memory=False, prefetch_factor=loader.prefetch_factor or 2
        )
        if not settings["num_workers"]:
            loader.timeout = 0
        loader.num_workers = settings["num_workers"]
        loader.multiprocessing_context = settings["start_method"] if loader.num_workers else None
        return loader


def is_loader(value: object) -> bool:
    return isinstance(value, data.DataLoader) or hasattr(value, "fake_l")


def in_child(progress: ProgressFile, task: Callable[..., None], subject: Subject | Path, *arguments: object) -> None:
    """A process that is spawned finds its subject in a file."""
    if sys.platform != "win32":
        os.setpgid(0, 0)  # out of an interrupt's way, and so that its own workers can be ended with it
        replace_handler(signal.SIGTERM, signal.SIG_DFL)
    null = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    replace_attribute(sys, "stdout", null)
    replace_attribute(sys, "stderr", null)
    os.dup2(sys.stdout.fileno(), 2)
    torch.set_num_threads(1)
    if isinstance(subject, Path):
        try:
            with open(subject, "rb") as file:
                subject = Subject.of(pickle.load(file))
        except Exception as error:
            progress.path.with_suffix(".refused").write_text(json.dumps(_said(error)))
            os._exit(0)

    def note_files(event: str, details: tuple[object, ...]) -> None:
        if event == "open" and isinstance(details[0], str | os.PathLike):
            path = os.fspath(details[0])
            if not path.endswith(_NOT_DATA) and not path.startswith(("/proc", "/dev")):
                progress.note_file(path)

    progress.note_ready()
    sys.addaudithook(note_files)
    task(progress, subject, *arguments)
    os._exit(0)


def read_items(progress: ProgressFile, subject: Subject, indices: range, known_bad: set[int]) -> None:
    if subject.is_stream:
        _read_stream(progress, subject)
        return
    count = len(subject.dataset)
    examples = []
    for index in sorted(set(range(0, count, max(1, count // 9))) - known_bad):
        _begin(progress, index)
        # It is read again below, and reported then.
        with _log.ignoring(Exception, "reading an example item"):
            examples.append(subject.item(index))
    checker = _Checker(progress, subject, examples)
    for index in indices:
        if index not in known_bad:
            _begin(progress, index)
            try:
                checker.check(index, subject.item(index))
            except IndexError as error:
                progress.report(index, f"out of range, although `__len__` is {count:,} ({_said(error)})")
            except Exception as error:
                progress.report(index, f"raises {_said(error)}")
        progress.numbers[1] += 1


def check_sampler(progress: ProgressFile, subject: Subject) -> None:
    count = len(subject.dataset)
    sampler = subject.loader.batch_sampler or ([index] for index in subject.loader.sampler)
    for index in itertools.islice(itertools.chain.from_iterable(sampler), 2 * count + 10_000):
        progress.numbers[1] += 1
        if isinstance(index, int) and not -count <= index < count:
            progress.report(index, f"out of range: the sampler asks for it, and `__len__` is {count:,}")


def read_batches(progress: ProgressFile, subject: Subject, settings: Mapping[str, object]) -> None:
    started = time.monotonic()
    try:
        loader = subject.with_settings(settings)
        inner: Any = getattr(loader, "fake_l", loader)
        inner.worker_init_fn = _WorkerStart(progress, inner.worker_init_fn)
        while True:
            progress.numbers[2] += inner.num_workers
            for _ in loader:
                progress.numbers[1] += 1
            progress.numbers[2] -= progress.starting()  # a worker with nothing to load may have been ended early
            if time.monotonic() - started > _TRIAL_SECONDS or not 0 < progress.numbers[1] < _TRIAL_BATCHES:
                return
    except Exception as error:
        progress.report(-1, _said(error, last_line=True))


def _read_stream(progress: ProgressFile, subject: Subject) -> None:
    index = 0
    try:
        _begin(progress, index)
        items = iter(subject.dataset)
        first = list(itertools.islice(items, 1))
        checker = _Checker(progress, subject, first)
        for index, item in enumerate(itertools.chain(first, items), 1):
            checker.check(index - 1, item)
            progress.numbers[0] = progress.numbers[1] = index
    except Exception as error:
        progress.report(index, f"raises {_said(error)}, which ends the stream")


def _begin(progress: ProgressFile, index: int) -> None:
    progress.numbers[0] = index
    progress.note_file("")


class _Checker:
    """Checks each item's values, and that it collates with a usual one."""

    def __init__(self, progress: ProgressFile, subject: Subject, examples: list[Any]) -> None:
        self._progress, self._subject = progress, subject
        forms = collections.Counter(map(_form, examples))
        self._usual = [item for item in examples if _form(item) == forms.most_common(1)[0][0]][:1]
        self._verdicts: dict[str, str] = {}

    def check(self, index: int, item: object) -> None:
        if not _is_finite(item):
            self._progress.report(index, "holds NaN or infinity")
        form = _form(item)
        if form not in self._verdicts:
            try:
                self._subject.collate([*self._usual, item])
                self._verdicts[form] = ""
            except Exception as error:
                usual = _form(self._usual[0]) if self._usual else form
                difference = f"it is {form}, and most are {usual}" if usual != form else _said(error)
                self._verdicts[form] = f"will not collate: {difference}"
        if self._verdicts[form]:
            self._progress.report(index, self._verdicts[form])


def _form(item: object) -> str:
    if isinstance(item, Mapping):
        return "{" + ", ".join(f"{key}: {_form(part)}" for key, part in item.items()) + "}"
    if isinstance(item, list | tuple):
        return f"({', '.join(map(_form, item))})" if len(item) <= 8 else f"{len(item)} of {_form(item[0])}"
    if hasattr(item, "shape") and hasattr(item, "dtype"):
        return f"{str(item.dtype).removeprefix('torch.')}{list(item.shape)}"
    return type(item).__name__


def _is_finite(item: object) -> bool:
    if isinstance(item, Mapping | list | tuple):
        return all(map(_is_finite, item.values() if isinstance(item, Mapping) else item))
    if isinstance(item, torch.Tensor):
        return item.layout is not torch.strided or bool(torch.isfinite(item).all())
    if getattr(getattr(item, "dtype", None), "kind", "") in ("f", "c"):
        return bool(sys.modules["numpy"].isfinite(item).all())
    return not isinstance(item, float) or math.isfinite(item)


def _said(error: BaseException, *, last_line: bool = False) -> str:
    lines = str(error).strip().splitlines() or [""]
    return _text.clip(lines[-1] if last_line and len(lines) > 1 else f"{type(error).__name__}: {lines[0]}", 200)
