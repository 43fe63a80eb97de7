"""Writes a run's checkpoints, one at a time, and decides when the next is due."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import math
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import _text
from .._errors import CheckpointError
from .._health import resources
from .._replay.setup_draws import SetUpDraws
from .._store.attempts import METRICS, Attempt, RunFolder, size_of
from .._store.staging import Staging
from .commit import Commit
from .control import Control
from .metrics import Metrics
from .options import DEFAULT_FOLDER, Options
from .snapshot import Snapshot
from .status import Written
from .team import Team

_SLOW_TO_DELETE = 2**26  # bytes; a pause does not wait for older checkpoints of this size to go
_PATIENCE = 0.1  # seconds that training waits for the previous write, once, before it goes on without saving


class Saver:
    def __init__(self, control: Control, metrics: Metrics, cell: str, team: Team) -> None:
        self.cell = hashlib.sha256(cell.encode()).hexdigest()[:16]
        self.folder = acquire(control.options) if team.is_leader else RunFolder(control.options.run_folder)
        self.attempt: Attempt | None = None
        self.staging = Staging()
        self.draws: SetUpDraws | None = None
        self.due_step = math.inf
        self.due_time = math.inf
        self._control, self._metrics, self._team = control, metrics, team
        self._writer: threading.Thread | None = None
        self._has_waited = self._has_complained = self._has_retired = self._is_owed = False
        self._proving = 0.0  # seconds that reading the large inputs last took
        self._told: set[str] = set()

    def begin(self, attempt: Attempt | None, step: int, earlier_metrics: Path | None = None) -> None:
        options = self._control.options
        self.schedule(step, 0.0)
        if not self._team.is_leader:
            self._metrics.keep_no_rows()
            return
        notebook = options.notebook_file and os.path.relpath(options.notebook_file, options.folder)
        if attempt:
            self.attempt = self.folder.take_over(attempt, self.cell, notebook)
        else:
            self.attempt = self.folder.start_attempt(self.cell, notebook)
        self._metrics.write_to(self.attempt.folder / METRICS, earlier_metrics)
        try:
            if self.draws:
                self.draws.write_to(self.attempt.folder)
        except (OSError, CheckpointError) as error:
            self._control.tell(
                f"What the set-up drew by chance could not be saved: {_text.cause(error)}. A resume after a restart "
                "needs the set-up to have a seed.",
                is_warning=True,
            )

    def schedule(self, step: int, stall: float) -> None:
        every = self._control.options.every
        self.due_step = (step // every.steps + 1) * every.steps if every.steps else math.inf
        self.due_step = min([self.due_step, *(later for later in self._control.options.trial if later > step)])
        interval = (
            max(every.seconds, 100 * (stall + self._proving) * every.stretches)
            if every.seconds and self._team.is_leader
            else math.inf
        )
        self.due_time = time.monotonic() + interval

    def is_due(self, step: int) -> bool:
        return self._is_owed or step >= self.due_step or time.monotonic() >= self.due_time

    def is_free(self) -> bool:
        if self._writer and not self._has_waited:
            self._has_waited = True
            self._writer.join(_PATIENCE)
        is_free = not self._team.any(self._writer and self._writer.is_alive())
        if not is_free and self._team.size > 1:
            self.schedule(self._control.step, 0.0)  # or the ranks would meet at every step until it is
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
        self._is_owed, tensors = False, snapshot.copied_parts()
        more = (more or {}) | (
            {"set_up": self.draws.embedded} if self.draws and self.draws.embedded and self.attempt else {}
        )
        if not (
            in_background and self.has_room_for(sum(tensor.numel() * tensor.itemsize for tensor in snapshot.tensors))
        ):
            self._write(snapshot, lambda: tensors, more)
            is_large = self._control.checkpoint and self._control.checkpoint.size > _SLOW_TO_DELETE
            self._start(self._tidy) if is_large else self._tidy()
            return
        copied = self.staging.copy(tensors)

        def write() -> None:
            self._write(snapshot, copied, more)
            self._tidy()

        self.staging.expect(snapshot.originals)
        snapshot.originals, self._has_waited = [], False
        self._start(write)

    def fail(self, error: Exception) -> None:
        """In place of `save`, for a state that could not be captured."""

        def decline() -> None:
            raise error

        self.wait()
        with contextlib.suppress(Exception):
            self._team.together(decline)
        self._control.save_error = (
            error
            if isinstance(error, CheckpointError)
            else CheckpointError(f"Could not capture the run's state: {_text.cause(error)}.")
        )

    def move(self, folder: Path, step: int) -> None:
        self.wait()
        options = dataclasses.replace(self._control.options, folder=folder)
        if options.run_folder != self.folder.path:
            new = acquire(options)
            self.folder.release()
            self.folder, self._control.options, earlier = new, options, self.attempt
            self.begin(None, step)
            for path in earlier.set_up_files() if earlier else ():
                shutil.copy(path, self.attempt.folder if self.attempt else folder)

    def close(self) -> None:
        self.wait()
        if self.attempt and not self.attempt.entries:
            self._metrics.detach_file()
            self.attempt.delete()
        self.folder.release()
        self.staging.release()

    def _write(self, snapshot: Snapshot, tensors: Callable[[], dict[str, Any]], more: dict[str, Any]) -> None:
        control, attempt = self._control, self.attempt
        if not self._prove(snapshot):
            self._is_owed = control.attention = True  # the next one will hold what has changed
            return
        try:
            self.folder.hold()
            path = Commit(self._team, attempt, more).run(lambda: dataclasses.replace(snapshot, **tensors()))
            control.checkpoint = Written(path, snapshot.step, size_of(path) if attempt else 0, time.time())
            control.save_error = None
            self._metrics.mend()
            self._metrics.mark_saved(snapshot.step)
        except Exception as error:
            folder = attempt.folder if attempt else self.folder.path
            control.save_error = CheckpointError(
                f"Could not write a checkpoint to {_text.path(folder)}: {_text.cause(error)}."
            )
            control.attention = True
        control.changed()

    def _prove(self, snapshot: Snapshot) -> bool:
        """Data that is unchanged now was unchanged at the safe point, so training need not wait for this."""
        started = time.monotonic()
        is_sound = all([mark.is_unchanged() for mark in snapshot.unproven])  # noqa: C419 - each has to learn its own
        self._proving = time.monotonic() - started if snapshot.unproven else self._proving
        return is_sound

    def _start(self, work: Callable[[], None]) -> None:
        self._writer = threading.Thread(target=work, name="train-checkpoint", daemon=True)
        self._writer.start()

    def _tidy(self) -> None:
        if self.attempt and not self._control.save_error:
            with contextlib.suppress(OSError):
                self.attempt.prune(self._control.options.keep)
                if not self._has_retired:
                    self._has_retired = True
                    self.folder.retire_before(self.attempt, self._control.options.source)

    def _describe(self, snapshot: Snapshot) -> None:
        """Say once what is saved, and each new thing that inflates a checkpoint or would make a resume inexact."""
        tell = self._control.tell
        if not self._told and self._team.is_leader:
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
        for gap in set(snapshot.gaps) - self._told:
            tell(gap, is_warning=True)
        if problems and snapshot.record.get("finished"):
            tell(f"This would not come back with `--resume`:{_text.bullets(problems)}", is_warning=True)
        elif problems:
            tell(f"A resume after a restart would be approximate, because:{_text.bullets(problems)}", is_warning=True)
        for obstacle in set(snapshot.record["obstacles"]) - self._told:
            tell(
                f"After a restart this run can be loaded (`%train load`) but not resumed: {obstacle}.", is_warning=True
            )
        self._told.update(snapshot.large, snapshot.gaps, problems, snapshot.record["obstacles"])


def acquire(options: Options) -> RunFolder:
    folder = RunFolder(options.run_folder)
    folder.acquire()
    ignore = options.folder / ".gitignore"
    if options.folder.name == DEFAULT_FOLDER and not ignore.exists() and os.access(options.folder, os.W_OK):
        ignore.write_text("*\n")
    return folder
