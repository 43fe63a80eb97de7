"""Writes a run's checkpoints, one at a time, and decides when the next is due."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import _text
from .._errors import CheckpointError
from .._health import resources
from .._store import file
from .._store.attempts import METRICS, Attempt, RunFolder
from .._store.staging import Staging
from .control import Control
from .metrics import Metrics
from .options import DEFAULT_FOLDER, Options
from .snapshot import Snapshot
from .status import Written

_PATIENCE = 0.1  # seconds that training waits for the previous write, once, before it goes on without saving


class Saver:
    def __init__(self, control: Control, metrics: Metrics, cell: str) -> None:
        self.cell = hashlib.sha256(cell.encode()).hexdigest()[:16]
        self.folder = _acquire(control.options)
        self.attempt: Attempt | None = None
        self.staging = Staging()
        self.due_step = math.inf
        self.due_time = math.inf
        self._control, self._metrics = control, metrics
        self._writer: threading.Thread | None = None
        self._has_waited = self._has_complained = self._has_retired = False
        self._told: set[str] = set()

    def begin(self, attempt: Attempt | None, step: int, earlier_metrics: Path | None = None) -> None:
        options = self._control.options
        notebook = options.notebook_file and os.path.relpath(options.notebook_file, options.folder)
        if attempt:
            self.attempt = self.folder.take_over(attempt, self.cell, notebook)
        else:
            self.attempt = self.folder.start_attempt(self.cell, notebook)
        self._metrics.write_to(self.attempt.folder / METRICS, earlier_metrics)
        self.schedule(step, 0.0)

    def schedule(self, step: int, stall: float) -> None:
        every = self._control.options.every
        self.due_step = (step // every.steps + 1) * every.steps if every.steps else math.inf
        interval = max(every.seconds, 100 * stall * every.stretches) if every.seconds else math.inf
        self.due_time = time.monotonic() + interval

    def is_due(self, step: int) -> bool:
        return step >= self.due_step or time.monotonic() >= self.due_time

    def is_free(self) -> bool:
        if self._writer and not self._has_waited:
            self._has_waited = True
            self._writer.join(_PATIENCE)
        is_free = not (self._writer and self._writer.is_alive())
        if not is_free and not self._has_complained:
            self._has_complained = True
            self._control.tell(
                "The disk is slower than the checkpoints asked for. Training goes on; each waits for the one before."
            )
        return is_free

    def has_room_for(self, size: int) -> bool:
        """A copy of the state must not be what fills the memory."""
        return size <= self.staging.size or 2 * size < resources.memory_bounds()[1] + self.staging.size

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def save(self, snapshot: Snapshot, *, in_background: bool, more: dict[str, Any] | None = None) -> None:
        """On failure `control.save_error` says why."""
        self.wait()
        self._describe(snapshot)
        tensors = {"objects": snapshot.objects, "tensors": snapshot.tensors, "weights": snapshot.weights}
        if not (
            in_background and self.has_room_for(sum(tensor.numel() * tensor.itemsize for tensor in snapshot.tensors))
        ):
            self._write(snapshot, lambda: tensors, more or {})
            return
        write = functools.partial(self._write, snapshot, self.staging.copy(tensors), {})
        self.staging.expect(snapshot.originals)
        snapshot.originals, self._has_waited = [], False
        self._writer = threading.Thread(target=write, name="train-checkpoint", daemon=True)
        self._writer.start()

    def move(self, folder: Path, step: int) -> None:
        self.wait()
        options = dataclasses.replace(self._control.options, folder=folder)
        if options.run_folder != self.folder.path:
            new = _acquire(options)
            self.folder.release()
            self.folder, self._control.options = new, options
            self.begin(None, step)

    def close(self) -> None:
        self.wait()
        if self.attempt and not self.attempt.entries:
            self._metrics.detach_file()
            self.attempt.delete()
        self.folder.release()
        self.staging.release()

    def _write(self, snapshot: Snapshot, tensors: Callable[[], dict[str, Any]], more: dict[str, Any]) -> None:
        control, attempt = self._control, self.attempt
        assert attempt
        try:
            snapshot = dataclasses.replace(snapshot, **tensors())
            contents = snapshot.contents() | more
            path = attempt.add(
                snapshot.step,
                lambda path: file.write(path, contents),
                finite=all(map(_is_finite, snapshot.weights)),
                finished=bool(snapshot.record.get("finished")),
            )
            control.checkpoint, control.save_error = (
                Written(path, snapshot.step, path.stat().st_size, time.time()),
                None,
            )
            self._metrics.mark_saved(snapshot.step)
            attempt.prune(control.options.keep)
            if not self._has_retired:
                self._has_retired = True
                self.folder.retire_before(attempt, control.options.source)
        except Exception as error:
            cause = (
                error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
            )
            control.save_error = CheckpointError(
                f"Could not write a checkpoint to {_text.path(attempt.folder)}: {cause}."
            )
            control.attention = True
        control.changed()

    def _describe(self, snapshot: Snapshot) -> None:
        """Say once what is saved, and each new thing that inflates a checkpoint or would make a resume inexact."""
        tell = self._control.tell
        if not self._told:
            self._told.add("")
            objects = _text.names(snapshot.objects) + ", " if snapshot.objects else ""
            tell(
                f"Checkpoints hold {objects}the random state and {len(snapshot.variables)} other "
                f"variable{'s' * (len(snapshot.variables) != 1)}."
            )
            if snapshot.frozen and not self._control.options.skips_frozen:
                tell(
                    f"{_text.size(snapshot.frozen)} of each checkpoint is frozen weights. If your set-up "
                    "loads them, `--skip-frozen` leaves them out."
                )
            if snapshot.unmatched:
                tell(
                    f"`--exclude` names {_text.names(sorted(snapshot.unmatched))}, and there is no such variable.",
                    is_warning=True,
                )
        for name in snapshot.large.keys() - self._told:
            tell(
                f"`{name}` adds {_text.size(snapshot.large[name])} to each checkpoint. If a resume can do "
                f"without it: `--exclude {name}`."
            )
        problems = [problem for problem in snapshot.record["problems"] if problem not in self._told]
        if problems and not snapshot.record.get("finished"):
            tell(f"A resume after a restart would be approximate, because:{_text.bullets(problems)}", is_warning=True)
        for obstacle in set(snapshot.record["obstacles"]) - self._told:
            tell(
                f"After a restart this run can be loaded (`%train load`) but not resumed: {obstacle}.", is_warning=True
            )
        self._told.update(snapshot.large, problems, snapshot.record["obstacles"])


def _acquire(options: Options) -> RunFolder:
    folder = RunFolder(options.run_folder)
    folder.acquire()
    ignore = options.folder / ".gitignore"
    if options.folder.name == DEFAULT_FOLDER and not ignore.exists() and os.access(options.folder, os.W_OK):
        ignore.write_text("*\n")
    return folder


def _is_finite(weights: torch.Tensor) -> bool:
    if weights.layout is not torch.strided or weights.element_size() < 2 or not weights.numel():
        return True
    if weights.dtype is torch.float32 and weights.is_cpu and "numpy" in sys.modules:
        # One pass, on this thread alone: torch would start a pool beside the one that trains.
        with sys.modules["numpy"].errstate(all="ignore"):
            if math.isfinite(weights.numpy().sum()):
                return True
    low, high = torch.aminmax(weights.abs() if weights.is_complex() else weights)
    return math.isfinite(low) and math.isfinite(high)
