"""Weights & Biases. A run is an id, which `wandb.init` is given again with `resume="allow"`.

The patches lie below `wandb.init` and `Run.log`, since callers have often bound those already.
"""

from __future__ import annotations

import glob
import importlib
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from .. import _text
from .._patches import replace_attribute
from . import wandb_files
from .ledger import Ledger, TrackerRun
from .tracker import Tracker, wrap
from .wandb_history import STEP, History, plain_values

Run: TypeAlias = Any
Settings: TypeAlias = Any
Starter: TypeAlias = Any
_KIND = "wandb"
_ADDRESS = ("entity", "project", "run_name")
_NEAR_THE_END = 2**20  # bytes


class WandB(Tracker):
    """Offline, each resume is one more folder with the same id."""

    TITLE = "W&B"
    NEEDS = """sdk.wandb_init._WandbInit.set_run_id sdk.wandb_init._WandbInit.init sdk.wandb_init._set_global_run
        sdk.wandb_init._WandbInit.make_disabled_run sdk.wandb_run.Run._log sdk.wandb_run.Run._finish"""

    def __init__(self, ledger: Ledger, module: ModuleType) -> None:
        super().__init__(ledger, module)
        self._starting = module.sdk.wandb_init
        self._live: dict[TrackerRun, Run] = {}
        self._histories: dict[int, History] = {}  # by the id of each of those objects
        self._opening: TrackerRun | None = None
        self._of_the_set_up: Run = None

    def patches(self) -> list[AbstractContextManager[object]]:
        starter, run = self._starting._WandbInit, self._module.sdk.wandb_run.Run
        return [
            wrap(starter, "set_run_id", self._set_run_id),
            wrap(starter, "make_disabled_run", self._make_disabled_run),
            wrap(starter, "init", self._init),
            wrap(run, "_log", self._log),
            wrap(run, "_finish", self._finish),
            wrap(run, "__exit__", self._exit),
        ]

    def begin(self, objects: Mapping[str, object]) -> None:
        live = self._module.run
        if not _is_running(live):
            return
        run = self._ledger.find(_KIND, live.id)
        if run and run.record.is_open and not run.is_later and _has_never_closed(run, live):
            self._live[run] = live
        elif any(not one.record.places for one in self._ledger.awaited(_KIND)):
            self._of_the_set_up = live
        elif not run:
            run = self._ledger.add(_KIND, live.id, is_from_the_set_up=True)
            run.record.set_up = run.record.counts[STEP] = live.step
            self._follow(run, live)

    def arrive(self) -> None:
        for run in self._ledger.of(_KIND):
            live: Run = self._live.get(run)
            record = run.record
            if not record.is_open or run.is_later or (not run.is_claimed and not live and not self._is_global(run)):
                continue
            is_stale = self._ledger.forks and _is_running(live) and live.id == record.identity
            if is_stale or not _is_running(live):
                live = self._open_again(run, live if is_stale else None if record.places else self._of_the_set_up)
            if live:
                self._go_on(run, live)

    def restore_the_end(self) -> None:
        for run in self._ledger.of(_KIND):
            live, record = self._live.get(run), run.record
            if not record.is_open and not record.places and self._of_the_set_up:
                self._discard(self._of_the_set_up, run)
            elif not record.is_open and _is_running(live):
                self._module.sdk.wandb_run.Run.finish(live)
            elif record.is_open and self._is_global(run):
                live = live or self._open_again(run, None if record.places else self._of_the_set_up)
                self._skip_to(live, record.counts.get(STEP, 0))

    def flush(self) -> None:
        """A finished run has written all its rows. Only the latest may have ended in an error, and be opened again."""
        for history in [one for one in self._histories.values() if not one.run.record.is_open][:-1]:
            history.run.record.rows = []
            self._live.pop(history.run, None)
            self._histories = {key: one for key, one in self._histories.items() if one is not history}
        for history in self._histories.values():
            history.flush()

    def end(self) -> None:
        """A child process ends without the exit handler that would write the last rows."""
        for live in list(self._live.values()) if self._ledger.is_isolated else ():
            if _is_running(live) and live._init_pid == os.getpid():
                live.finish()

    # The patches

    def _set_run_id(self, original: Callable[..., None], starter: Starter, settings: Settings) -> None:
        if self._ledger.is_the_cell and not settings._noop:
            run = self._opening = self._opening if self._is_busy else self._ledger.claim(_KIND)
            settings.symlink = settings.symlink and not self._ledger.is_replaying  # the way back may not replace one
            if run and (not run.record.is_open or (_is_running(self._live.get(run)) and not self._ledger.forks)):
                settings.mode = "disabled"  # so that nothing is opened
            if run and self._ledger.forks and run.record.is_open:
                settings.run_id = settings.resume = None
            elif run:
                settings.run_id, settings.resume = run.record.identity, "allow"
                settings.resume_from = settings.fork_from = None
                for name in _ADDRESS:
                    setattr(settings, name, run.record.details.get(name) or getattr(settings, name))
        original(starter, settings)

    def _make_disabled_run(self, original: Callable[..., Run], *arguments: object) -> Run:
        run, self._opening = self._opening if self._ledger.is_the_cell else None, None
        if run and run.record.is_open and _is_running(live := self._live.get(run)):
            self._starting._set_global_run(live)
            return live
        return original(*arguments)

    def _init(self, original: Callable[..., Run], starter: Starter, *arguments: object, **keywords: object) -> Run:
        if self._ledger.is_the_cell and self._opening and self._ledger.has_crashed and not self._ledger.forks:
            service = starter._wl.ensure_service()
            # The kernel's outlives a child process, and has its run still open.
            if not getattr(service, "owns_service", True):
                service.inform_finish(run_id=self._opening.record.identity)
        live = original(starter, *arguments, **keywords)
        if self._ledger.is_the_cell and not self._is_busy:
            run, self._opening = self._opening, None
            if run:
                self._live[run] = live
                if not self._ledger.is_replaying:
                    self._go_on(run, live)
            elif live not in (*self._live.values(), self._of_the_set_up):
                run = self._ledger.add(_KIND, live.id)
                run.record.counts[STEP] = live.step
                self._follow(run, live)
        return live

    def _log(
        self,
        original: Callable[..., None],
        live: Run,
        data: Mapping[str, object],
        step: int | None = None,
        commit: bool | None = None,
    ) -> None:
        ledger, history = self._ledger, self._histories.get(id(live))
        if ledger.is_muted and not (history or self._is_busy):
            return
        if not (history and ledger.is_in_this_process and isinstance(data, Mapping)) or self._is_busy:
            original(live, data, step, commit)
            return
        is_own, values = ledger.before_sending(), plain_values(data)
        if not (is_own and history.is_repeated(step, values)):
            is_late = step is not None and step == history.unfinished and step < history.held
            if is_late and not live.settings._offline:  # the server has closed that row, and would drop the rest of it
                original(live, data, history.held, False)
            else:
                if step is None and history.held:
                    self._catch_up(live, history)
                original(live, data, step, commit)
        history.add(values, step, commit)
        ledger.chart(values)

    def _finish(self, original: Callable[..., None], live: Run, exit_code: int | None = None) -> None:
        original(live, 0 if exit_code and self._ledger.is_stopping else exit_code)
        if not self._is_busy and (history := self._histories.get(id(live))):
            self._ledger.close(history.run)

    def _exit(self, original: Callable[..., object], live: Run, *error: object) -> object:
        """It would also print the traceback of our own way out of the cell."""
        return original(live, *((None, None, None) if self._ledger.is_stopping else error))

    # Going on with a run

    def _is_global(self, run: TrackerRun) -> bool:
        return bool(run.record.details.get("global"))

    def _follow(self, run: TrackerRun, live: Run) -> History:
        settings = live.settings
        run.is_claimed, self._live[run] = True, live
        run.record.details = {name: getattr(settings, name) or "" for name in (*_ADDRESS, "mode", "root_dir")}
        run.record.details |= {"started": repr(settings.x_start_time), "global": "yes" * (self._module.run is live)}
        history = self._histories[id(live)] = History(self._ledger, run)
        self._ledger.save()
        return history

    def _go_on(self, run: TrackerRun, live: Run) -> None:
        is_new, is_same = live.id != run.record.identity, _has_never_closed(run, live)
        if is_new:
            old = run.record.identity
            self._ledger.tell(f"W&B gets a run of its own for this attempt, {live.id}. Earlier steps stay in {old}.")
            self._ledger.rename(run, live.id)
            run.record.rows = []
        history = self._follow(run, live)
        held = live.step if is_same or not live.settings._offline else None
        if held is None and (last := _last_row(live)):
            held, history.last_names = last[0] + 1, last[1]
        if not is_new and held is None and history.step:
            text = (
                f"The earlier folders of W&B's run {live.id} are not in {_text.path(Path(live.settings.wandb_dir))}. "
                "Unless they were synced, its curves begin at this step."
            )
            self._ledger.tell(text, is_warning=True)
        elif not (is_new or is_same) and held is not None:
            for step, values in history.rows_from(held):
                self._send(live, values, step)
        history.held = 0 if is_new else held or 0
        self._skip_to(live, history.step)
        if self._ledger.has_crashed and history.held > history.step + 1:
            self._ledger.tell(
                f"W&B's run {live.id} has rows up to its step {history.held - 1:,} already, and cannot delete any. "
                "They stay, and are not sent again."
            )

    def _catch_up(self, live: Run, history: History) -> None:
        """Past the rows that were left out."""
        self._skip_to(live, history.step)
        if history.step >= history.held:
            history.held = 0

    def _skip_to(self, live: Run, step: int) -> None:
        if step > live.step:
            self._send(live, {}, step)

    def _send(self, live: Run, values: Mapping[str, object], step: int) -> None:
        with self._busy():
            live._log(values, step, False)

    def _open_again(self, run: TrackerRun, shell: Run) -> Run:
        """No statement has. The user's object `shell` stays theirs, and becomes the run."""
        details, init = run.record.details, self._module.init
        self._is_busy, self._opening = True, run
        try:
            if not _is_running(shell):
                folder = details["root_dir"] if os.path.isdir(details["root_dir"]) else None
                return init(
                    project=details["project"], entity=details["entity"] or None, dir=folder, mode=details["mode"]
                )
            config, settings = dict(shell.config), shell.settings
            given = {name: getattr(settings, name) for name in ("project", "entity", "mode", "sync_tensorboard")}
            given |= {name: getattr(settings, f"run_{name}") for name in ("group", "job_type", "name", "notes", "tags")}
            self._discard(shell, run)

            def refill(**keywords: object) -> Run:
                shell.__dict__.clear()
                shell.__init__(**keywords)
                return shell

            with replace_attribute(self._starting, "Run", refill):
                return init(dir=settings.root_dir, config=config, **given)
        finally:
            self._is_busy, self._opening = False, None

    def _discard(self, live: Run, run: TrackerRun) -> None:
        """The run that the set-up has begun once more. Only an offline one that holds nothing else is deleted."""
        settings, is_spare = live.settings, live.step == run.record.set_up and live is self._of_the_set_up
        is_the_kernels = live._init_pid != os.getpid()
        if not is_the_kernels:
            live.finish()
        else:
            live._wl.remove_active_run(live)  # or `init` would finish it, and the kernel would wait for it for ever
        if is_spare and settings._offline and not is_the_kernels:
            shutil.rmtree(settings.sync_dir)
        if live.id != run.record.identity:
            left = f" The run that the set-up has begun, {live.id}, is not used." * os.path.isdir(settings.sync_dir)
            self._ledger.tell(f"W&B goes on with run {run.record.identity}.{left}")


def _is_running(live: Run) -> bool:
    return live is not None and not live.settings._noop and not live._is_finished


def _has_never_closed(run: TrackerRun, live: Run) -> bool:
    """Whether it is the very object that the record is of, as after a stop in this kernel."""
    return run.record.details.get("started") == repr(live.settings.x_start_time)


def _last_row(live: Run) -> tuple[int, set[str]] | None:
    """Its step and names, in the run's earlier folders. None if there is no such folder."""
    record_class = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
    files = Path(live.settings.wandb_dir).glob(f"*run-*/run-{glob.escape(live.id)}.wandb")
    earlier = [path for path in files if not path.parent.samefile(live.settings.sync_dir)]
    rows = []
    for path in earlier:
        for last_bytes in (_NEAR_THE_END, None):
            records = map(record_class.FromString, wandb_files.records(path, last_bytes))
            if found := [one.history for one in records if one.HasField("history")]:
                rows.append(found[-1])
                break
    last = max((row.step.num for row in rows), default=-1)
    names = {item.key or ".".join(item.nested_key) for row in rows if row.step.num == last for item in row.item}
    return (last, names) if earlier else None
