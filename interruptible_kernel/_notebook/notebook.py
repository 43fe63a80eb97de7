"""Starts runs in a shell, and waits for them in a cell."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import InteractiveShell

from .._attempts.notebooks import Filing
from .._control import runs
from .._control.advice import while_a_cell_waits
from .._control.cell import Cell
from .._control.changes import Change
from .._control.control import Control
from .._control.options import Options, notebook_folder
from .._control.runner import Runner
from .._control.runs import Run
from .._control.status import State
from .._errors import BadInput, Interrupted, TrainingError
from . import hosted
from .cell_identity import CellIdentity
from .host import NotebookHost
from .kernel import figures
from .kernel.channel import Channel
from .kernel.crash_notices import CrashNotices
from .kernel.fixes import Fixes
from .kernel.interference import InterferenceWatch
from .kernel.interrupts import Interrupts
from .kernel.output import Route, Router
from .kernel.questions import Questions
from .kernel.signals import Signals
from .kernel.tracebacks import Tracebacks
from .mirrors import Mirrors
from .panel.presenter import Presenter

if TYPE_CHECKING:
    from .._distributed.ranks import Ranks

_FORCE_TIME = 8.0  # seconds; a loader looks up from its queue every 5 s
_PANELS_KEPT = 5
_IN_THE_BACKGROUND = "goes on in the background. `%train wait` waits for it"


class Notebook:
    """The extension in one shell. Belongs to the main thread."""

    def __init__(self, shell: InteractiveShell, undo: contextlib.ExitStack) -> None:
        self._shell, self._kernel = shell, getattr(shell, "kernel", None)
        self._signals, self._channel = Signals(shell, undo, self._leave_the_panels), Channel(shell, undo)
        self._router, self.tracebacks = Router(shell, undo), Tracebacks(shell, undo)
        self._interference, self.crash_notices = InterferenceWatch(shell, undo), CrashNotices(shell, undo)
        self.mirrors = Mirrors()
        self.mirror_given = ""  # on the command line
        self._presenters: dict[Control, Presenter] = {}
        self._questions, self.identity = Questions(), CellIdentity(shell, undo)
        self._switching: Run | None = None  # to the unfinished attempt that it has offered
        self._finishes_at_once = self._has_warned_of_the_disk = False
        self._route: Route | None = None  # for the next run, if no cell starts it
        self._interrupts: Interrupts | None = None  # while a cell takes them
        self._fixes: dict[str, Fixes] = {}  # by the run's name
        for callback in (self._separate_figures, self._take_over_settings):
            shell.events.register("pre_execute", callback)
            undo.callback(shell.events.unregister, "pre_execute", callback)
        shell.events.register("post_execute", self._switch)
        undo.callback(shell.events.unregister, "post_execute", self._switch)
        undo.callback(self._close_panels, 0)

    @property
    def namespace(self) -> dict[str, Any]:
        return self._shell.user_ns  # type: ignore[no-any-return]

    @property
    def has_buttons(self) -> bool:
        return self._channel.works

    def file(self) -> str:
        """The notebook's file, where the front end names it."""
        names = (
            self.namespace.get("__vsc_ipynb_file__"),
            self.namespace.get("__session__"),
            os.environ.get("JPY_SESSION_NAME"),
        )
        name = next((name for name in names if isinstance(name, str) and name.endswith(".ipynb")), "")
        if not name or hosted.is_a_placeholder(name):
            return ""
        return name if os.path.isabs(name) else os.path.abspath(os.path.basename(name))

    def folder_name(self) -> str:
        file = self.file()
        return notebook_folder(file) if file else hosted.folder_without_a_file(self.namespace.get("__session__"))

    @contextlib.contextmanager
    def taking_interrupts(self) -> Iterator[None]:
        """Round all that a cell does to start, resume or wait for a run, so that no interrupt falls in between."""

        def on_interrupt() -> None:
            if self._questions.is_asking:
                raise KeyboardInterrupt
            interrupts.note()

        outer = self._interrupts
        interrupts = self._interrupts = Interrupts()
        try:
            with self._signals.caught(on_interrupt):
                yield
        finally:
            self._interrupts = outer

    def start(self, cell: Cell, options: Options, *, continues: bool = False) -> Run:
        self._interference.stop_watching()
        self._end_if_interrupted()
        self._refuse_beside_a_running_one()
        if options.mirror and not continues:
            self._prepare_the_mirror(options)
        options = options if continues else self._identified(cell, options)
        self._stop_the_paused_one()
        if (options.resume or options.source) and (earlier := runs.find(options.name)) and earlier.error:
            self._fixes.get(options.name, Fixes(self._shell, cell)).apply()
        fixes = self._fixes[options.name] = Fixes(self._shell, cell)
        route, self._route = self._route or Route(self._kernel), None
        history = list(self._shell.history_manager.input_hist_parsed) if self._shell.history_manager else []
        host = NotebookHost(self.namespace, history, self._router, route, self._questions)
        runner = self._new_runner(cell, options, host)
        control = runner.control
        if options.mirror and runner.is_rank_zero:
            self.mirrors.follow(control)
        self.crash_notices.deaths.guard()
        self.crash_notices.remember_folder(options)
        self.identity.note(control)
        if not self._has_warned_of_the_disk and (text := hosted.warning(options)):
            self._has_warned_of_the_disk = True
            print(text, file=sys.stderr, flush=True)
        for other in runs.all_runs():
            other._control.previous_run = None
            self.drop_failure(other)

        def restart(source: Path | None = None, changes: tuple[Change, ...] = ()) -> None:
            if not (source or isinstance(control.error, TrainingError)):
                changes = control.options.changes
            source = source or control.restart_from()
            again = dataclasses.replace(control.options, resume=True, source=source, changes=changes)
            self.start(fixes.cell(), again, continues=True)

        run = runs.add(runner, restart, continues=continues)
        self._close_panels(_PANELS_KEPT - 1)
        self._presenters[control] = self._new_presenter(run, route)
        self._presenters[control].show(route)
        if self._interrupts is not None:
            self._interrupts.send_to(runner)
        if self._finishes_at_once:
            runner.finish()
        runner.start()
        return run

    def show(self, run: Run) -> None:
        self._presenter(run).show()

    def resume(self, run: Run) -> None:
        self._interference.end()
        if run.state._is_live:
            self._presenter(run).move_to_this_cell()
        if not (self._interrupts and run.state._is_live):
            run.resume()
        if self._interrupts is not None:
            self._interrupts.send_to(run._runner)

    def resume_to_finish(self, run: Run) -> None:
        """The request is in place before the run starts, so that it takes no step more than it has to."""
        self._finishes_at_once = True
        try:
            run.resume()
        finally:
            self._finishes_at_once = False

    def finish(self, run: Run) -> None:
        self._interference.end()
        self._presenter(run).move_to_this_cell()
        run._runner.finish()

    def rewind(self, run: Run, source: Path, changes: tuple[Change, ...] = ()) -> None:
        """Stop it if it is live, and run its cell again from that checkpoint."""
        assert run._restart
        self._interference.end()
        if run.state._is_live and changes:
            run._set(tuple(dataclasses.replace(change, is_only_checked=True) for change in changes))
        if run.state._is_live:
            self._presenter(run).is_superseded = True
            try:
                run.stop()
            finally:
                self._presenter(run).is_superseded = not run.state._is_live
            if run.state._is_live:
                raise TrainingError(run._control.summary)
            self._presenter(run).refresh()
        run._restart(source, changes)

    @contextlib.contextmanager
    def undoing_a_refusal(self, run: Run) -> Iterator[None]:
        """A rewind that is refused leaves the run as it had ended, and not as a failed one."""
        runner, restart = run._runner, run._restart
        try:
            yield
        except TrainingError:
            if (
                run._runner is not runner
                and isinstance(run.error, TrainingError)
                and not run._runner.has_work_to_keep()
            ):
                runner.control.previous_run = run._control.previous_run
                runs.add(runner, restart, continues=True)
            raise

    def request(self, run: Run, action: Callable[[], None]) -> None:
        """Pause or stop from a cell, and say there what came of it."""
        with self._presenter(run).claimed() as presenter:
            action()
            self.mirrors.wait(run._control, lambda: False, is_brief=True)
            presenter.refresh()
            print(presenter.take_summary() or run._control.summary)

    def force(self, run: Run) -> None:
        control = run._control
        self._interference.stop_watching()
        run._runner.force()
        if not control.wait_for(lambda: not control.state._is_live, _FORCE_TIME):
            raise TrainingError(
                f"`{control.options.name}` is not stopped: it is in a call that cannot be left from "
                f"outside.{run._runner.where()}\n"
                "It will stop as soon as that call returns. If it never does, restart the kernel and resume from the "
                f"last checkpoint{f', {control.checkpoint}' if control.checkpoint else ' (there is none yet)'}."
            )

    def wait(self, run: Run, *, is_by_verb: bool = False) -> object:
        """Behave as the plain cell would until the run ends. `is_by_verb` is for `%train wait`."""
        control, interrupts = run._control, self._interrupts
        assert interrupts is not None
        self._interference.stop_watching()
        interrupts.send_to(run._runner)
        with self._presenter(run).claimed(is_waiting=True) as presenter:
            self._channel.cell_begins()
            self._questions.is_waiting = True
            try:
                self._wait_for_an_outcome(presenter, control, interrupts, is_by_verb)
            finally:
                self._questions.is_waiting = False
                self._separate_figures()
            if not (presenter.is_released or self._switching or control.state is State.running):
                count = len(interrupts)
                is_brief = count > 0 or control.state in (State.paused, State.failed)
                self.mirrors.wait(control, lambda: len(interrupts) > count, is_brief=is_brief)
            presenter.refresh()
            if self._switching is run and not control.state._is_live:
                self._switch()
                return self.wait(run)
            if presenter.is_released:
                is_paused = control.state is State.paused
                now = "stays paused. `%train resume` continues it" if is_paused else _IN_THE_BACKGROUND
                print(f"`{control.options.name}` {now}.")
                return None
            if control.state is State.running:
                raise Interrupted(runs.overdue(run._runner))
            return self._outcome(control, presenter.take_summary() or control.summary, was_interrupted=bool(interrupts))

    def drop_failure(self, run: Run) -> None:
        """Free the tensors that a failed run has kept."""
        run._control.half_step = None
        self.tracebacks.drop(run._control)

    def stop_live_run(self) -> None:
        if run := runs.live():
            self.request(run, run.stop)

    def goes_on_in_the_background(self) -> bool:
        return not self._interrupts

    def _new_runner(self, cell: Cell, options: Options, host: NotebookHost) -> Runner:
        # Imported only now, since they import torch.
        from .._frameworks.adapters import adapting
        from .._session.session import Session
        from .._tracing.baseline import PreviousRun

        left = earlier._control.previous_run if (earlier := runs.find(options.name)) else None
        previous = left if isinstance(left, PreviousRun) else None
        if not options.is_isolated:
            return Session(cell, options, host, adapting, previous, self._ranks())

        from .._isolation.isolated_run import IsolatedRun
        from .child_shell import ChildShell

        return IsolatedRun(cell, options, host, previous, ChildShell(self._shell), host.route)

    def _ranks(self) -> Ranks | None:
        return None

    def _wait_for_an_outcome(
        self, presenter: Presenter, control: Control, interrupts: Interrupts, is_by_verb: bool
    ) -> None:
        nobody_can_resume = not presenter.has_buttons or (is_by_verb and control.state is State.paused)
        while not presenter.is_released:
            state = control.state
            if not state._is_live or (
                state is State.paused
                and not control.wanted
                and (interrupts or control.needs_a_decision or nobody_can_resume)
            ):
                return
            if state is State.running and interrupts.has_waited_enough():
                return
            if state is State.paused and not interrupts and (summary := presenter.take_summary(State.paused)):
                print(while_a_cell_waits(summary), flush=True)
            self._channel.pump()
            self._questions.answer()
            control.wait_for(lambda: control.state is not state, 0.02 if self._channel.needs_pumping else 0.1)  # noqa: B023

    def _outcome(self, control: Control, summary: str, *, was_interrupted: bool) -> object:
        self._take_over_settings()
        if control.error is not None:
            if summary and control.state is State.failed:
                print(summary, flush=True)
            raise control.error.with_traceback(control.traceback)
        if control.state is not State.finished or was_interrupted:
            raise Interrupted(summary)
        if summary:
            print(summary, file=sys.stderr if control.divergence else sys.stdout)
        return control.take_value()

    def _end_if_interrupted(self) -> None:
        if self._interrupts:
            raise Interrupted("Interrupted before the run had started. Nothing was changed.")

    def _prepare_the_mirror(self, options: Options) -> None:
        self.mirrors.prepare(options, self._end_if_interrupted)

    def _identified(self, cell: Cell, options: Options) -> Options:
        for moved in Filing(options, self.identity.history).settle():
            print(moved, flush=True)
        return self.identity.identify(cell, options)

    def _refuse_beside_a_running_one(self) -> None:
        if runs.current.session:
            raise BadInput("`%%train` cannot be used inside a run.")
        if (run := runs.live()) and run.state is State.running:
            self._presenter(run).show_after_a_refusal()
            raise BadInput(
                f"`{run._control.options.name}` is still running, and a kernel has one live run. "
                "Wait for it with `%train wait`, or stop it with `%train stop`; then run this cell again."
            )

    def _stop_the_paused_one(self) -> None:
        if (run := runs.live()) is None:
            return
        name = run._control.options.name
        with self._presenter(run).claimed() as presenter:
            run.stop()
            presenter.refresh()
            presenter.take_summary()
        saved = f"its checkpoint is {run._control.checkpoint}" if run.checkpoint else "it has no checkpoint"
        print(f"Stopped the paused run `{name}`; {saved}.", flush=True)

    def _presenter(self, run: Run) -> Presenter:
        if run._control not in self._presenters:
            self._presenters[run._control] = self._new_presenter(run, Route(self._kernel))
            self._presenters[run._control].take_summary()
        return self._presenters[run._control]

    def _new_presenter(self, run: Run, route: Route) -> Presenter:
        def ask_to_switch() -> None:
            """A click may come in any thread, and only the main one starts runs: at once, if no cell is running."""
            self._switching, presenter.is_superseded = run, True
            run._runner.stop()
            if threading.current_thread() is threading.main_thread() and not self._channel.is_in_a_cell:
                self._switch()

        presenter = Presenter(self._shell, run, route, self._channel, self.tracebacks, ask_to_switch)
        return presenter

    def _switch(self) -> None:
        run, self._switching = self._switching, None
        if run and (earlier := run._control.continuable):
            self._route = self._presenter(run).route
            self.rewind(run, earlier.path)

    def _leave_the_panels(self) -> None:
        for presenter in list(self._presenters.values()):
            presenter.leave()

    def _close_panels(self, kept: int) -> None:
        for control in list(self._presenters)[: -kept or None]:
            self._presenters.pop(control).close()

    def _take_over_settings(self) -> None:
        for run in runs.all_runs():
            if not run.state._is_live:
                run._control.take_over_settings()

    def _separate_figures(self) -> None:
        if (run := runs.live()) and (thread := run._runner.thread):
            figures.separate(thread)
