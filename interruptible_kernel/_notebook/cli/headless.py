"""Runs a notebook with no browser: alone, or as one rank of torchrun."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import InteractiveShell

from ... import _text
from ..._attempts import owners
from ..._control import runs
from ..._control.cell import Cell
from ..._control.control import Control
from ..._control.options import DEFAULT_FOLDER, Options
from ..._control.runs import Run
from ..._control.status import State
from ..._errors import BadInput, Interrupted, TrainingError
from ..._mirror import transfers
from ..._mirror.location import parse_mirror
from ..._patches import replace_handler
from ..._store.attempts import Attempt, RunFolder
from .. import extension
from ..notebook import Notebook
from ..plain_shell import PlainShell
from . import ipynb

if TYPE_CHECKING:
    from ..._distributed.ranks import Ranks

FINISHED, FAILED, REFUSED, STOPPED = 0, 1, 2, 75  # the last is EX_TEMPFAIL: try again later


def run(path: Path, *, resume: bool, mirror: str = "") -> int:
    try:
        mirror = parse_mirror(mirror, path.parent / DEFAULT_FOLDER)
        cells = ipynb.code_cells(path)
        ids = ipynb.cell_ids(path)
    except BadInput as error:
        print(error, file=sys.stderr)
        return REFUSED
    command = f"{_text.argument(str(path))} --resume" + f" --mirror {_text.argument(mirror)}" * bool(mirror)
    path = path.absolute()
    shell = start_shell(path)
    notebook = Headless(shell, command, resume)
    notebook.mirror_given = mirror
    attach(shell, notebook)
    try:
        code = _run_cells(shell, notebook, cells, ids)
        return code if notebook.mirrors.wait_to_exit() or code else STOPPED
    finally:
        end_workers()


def start_shell(path: Path) -> Any:
    os.chdir(path.parent)  # as a kernel starts
    sys.argv, sys.path[0] = sys.argv[:1], str(path.parent)
    for stream in (sys.stdout, sys.stderr):  # as in a notebook, whatever the locale of a batch job
        stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    shell = PlainShell.start()
    shell.user_ns["__session__"] = str(path)
    return shell


def attach(shell: InteractiveShell, notebook: Headless) -> None:
    extension.load_permanently(shell, notebook)
    for number in (signal.SIGINT, signal.SIGTERM):
        replace_handler(number, notebook.terminate)


def is_a_training_cell(source: str) -> bool:
    return source.split()[:1] == ["%%train"]


def _run_cells(shell: InteractiveShell, notebook: Headless, cells: dict[int, str], ids: dict[int, str]) -> int:
    for number, source in cells.items():
        result = shell.run_cell(source, store_history=True, cell_id=ids.get(number))
        error = result.error_before_exec or result.error_in_exec
        if isinstance(error, Interrupted) or (notebook.is_terminated and error is None):
            return STOPPED
        if isinstance(error, SystemExit):
            return error.code if isinstance(error.code, int) else FAILED * (error.code is not None)
        if error:
            first_line = _text.clip(source.strip().splitlines()[0], 50)
            print(f"Cell {number} failed (`{first_line}`), so those after it were not run.", file=sys.stderr)
            return FAILED
    return FINISHED


def _latest_attempt(options: Options) -> Attempt | None:
    """Of the cell that these options are for."""
    attempts = owners.own(options.facts, "", RunFolder(options.run_folder).attempts())
    return next((one for one in reversed(attempts) if one.last), None)


def end_workers() -> None:
    if "torch" in sys.modules:
        from ..._isolation import child

        child.end_workers()


class Headless(Notebook):
    """A notebook with nobody watching: every run waits, and a signal stops it."""

    def __init__(self, shell: InteractiveShell, command: str, resumes: bool) -> None:
        super().__init__(shell, contextlib.ExitStack())
        self.is_terminated = False
        self._resumes, self._process = resumes, os.getpid()
        self._is_a_rank = "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("WORLD_SIZE", "1")) > 1
        self._command = f"{'torchrun ...' if self._is_a_rank else 'python'} -m interruptible_kernel {command}"
        self._before: Control | None = None

    def terminate(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:
            return
        self.is_terminated = True
        runner = live._runner if (live := runs.live()) else None
        if runner and (runner.has_work_to_keep() or runner.control.options.is_isolated):
            runner.stop()
            return
        if runner:
            runner.leave(0)
        os.write(2, f"{signal.Signals(number).name} came while nothing was training.\n".encode())
        os.write(2, self.mirrors.unsent().encode())
        end_workers()
        os._exit(STOPPED)

    def start(self, cell: Cell, options: Options, *, continues: bool = False) -> Run:
        options = dataclasses.replace(options, command=self._command)
        if self._is_a_rank:  # torchrun has started the processes, and restarts them
            options = dataclasses.replace(options, isolate=False, ranks=0, retries=0)
        run = super().start(cell, options, continues=continues)
        self._before = run._control
        return run

    def taking_interrupts(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        """`terminate` takes them at all times."""
        return contextlib.nullcontext()

    def wait(self, run: Run, *, is_by_verb: bool = False) -> object:
        control = run._control
        with self._presenter(run).claimed(is_waiting=True) as presenter:
            while not control.wait_for(lambda: control.state is not State.running and not control.wanted, 0.1):
                self._questions.answer()
            self.mirrors.wait(control, lambda: False, is_brief=False)
            presenter.refresh()
            summary = presenter.take_summary()
            if control.needs_a_decision:
                run._runner.force()
                raise TrainingError(summary)
        return self._outcome(control, summary, was_interrupted=False)

    def goes_on_in_the_background(self) -> bool:
        return False

    def _ranks(self) -> Ranks | None:
        if not self._is_a_rank:
            return None
        from ..._distributed.store_ranks import StoreRanks

        return StoreRanks()

    def _prepare_the_mirror(self, options: Options) -> None:
        if not self._is_a_rank or os.environ.get("RANK", "0") == "0":
            super()._prepare_the_mirror(options)
        if ranks := self._ranks():  # which waits for all, so that none reads the folder before the first has filled it
            ranks.end(has_failed=False)

    def _identified(self, cell: Cell, options: Options) -> Options:
        if not self._resumes:
            return super()._identified(cell, options)
        identified = super()._identified(cell, dataclasses.replace(options, resume=True))
        return self._resuming(dataclasses.replace(identified, resume=options.resume))

    def _resuming(self, options: Options) -> Options:
        attempt = _latest_attempt(options)
        if attempt is None:
            return dataclasses.replace(options, resume=True)
        before = self._before
        above = _latest_attempt(before.options) if before else None
        if before and above and attempt.checkpoints[-1].time < above.checkpoints[-1].time:
            print(f"The checkpoints of `{options.name}` are older than the result of `{before.options.name}` above it.")
            return options
        source = options.source
        if source and not source.exists():
            transfers.fetch(source)
        is_further = (
            source and source.parent != attempt.folder != source and attempt.about.started > source.stat().st_mtime
        )
        return dataclasses.replace(options, resume=True, source=None if is_further else source)
