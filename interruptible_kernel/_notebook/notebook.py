"""Starts runs in a shell, and waits for them in a cell."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from .._errors import BadInput, Interrupted, TrainingError
from .._run import registry
from .._run.cell import Cell, Host
from .._run.control import OVERDUE_AFTER, Control
from .._run.options import Options
from .._run.registry import Run
from .._run.status import State
from .._run.team import Team
from . import figures
from .channel import Channel
from .neighbours import Neighbours
from .obituaries import Obituaries
from .output import Route, Router
from .presenter import Presenter
from .signals import Signals
from .tracebacks import Tracebacks

_INSISTING_AFTER = 1.0  # seconds; a later interrupt is a decision, not a bounce of the first
_FORCE_TIME = 8.0  # a loader looks up from its queue every 5 s
_PANELS_KEPT = 5


class Notebook:
    def __init__(self, shell: Any, undo: contextlib.ExitStack) -> None:
        self._shell, self._kernel = shell, getattr(shell, "kernel", None)
        self._signals, self._channel = Signals(shell, undo), Channel(shell, undo)
        self._router, self.tracebacks = Router(shell, undo), Tracebacks(shell, undo)
        self._neighbours, self.obituaries = Neighbours(shell, undo), Obituaries(shell, undo)
        self._presenters: dict[Control, Presenter] = {}
        self._questions: queue.SimpleQueue[tuple[Callable[[], str], Future[str]]] = queue.SimpleQueue()
        self._is_waiting = self._is_asking = False
        shell.events.register("pre_execute", self._separate_figures)
        undo.callback(shell.events.unregister, "pre_execute", self._separate_figures)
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
        return name if os.path.isabs(name) or not name else os.path.abspath(os.path.basename(name))

    def start(self, cell: Cell, options: Options, *, continues: bool = False) -> Run:
        from .._frameworks.protocol import adapting

        self._neighbours.stop_watching()
        self._make_room()
        earlier = registry.find(options.name)
        route = Route(self._kernel)
        history = list(self._shell.history_manager.input_hist_parsed) if self._shell.history_manager else []
        host = Host(self.namespace, history, lambda: self._in_training_thread(route), adapting, self._ask)
        control = self._new_control(cell, options, host, earlier._control.leftovers if earlier else None, route)
        self.obituaries.deaths.guard()
        self.obituaries.remember_folder(options)
        for other in registry.all_runs():
            other._control.leftovers = None
            self.tracebacks.drop(other._control)

        def restart() -> None:
            again = dataclasses.replace(control.options, resume=True, source=control.restart_from())
            self.start(cell, again, continues=True)

        run = registry.add(control, restart, continues=continues)
        self._close_panels(_PANELS_KEPT - 1)
        self._presenters[control] = Presenter(self._shell, run, route, self._channel, self.tracebacks)
        self._presenters[control].show()
        control.start()
        return run

    def show(self, run: Run) -> None:
        self._presenter(run).show()

    def resume(self, run: Run) -> None:
        self._neighbours.end()
        if run.state._is_live:
            self._presenter(run).move_to_this_cell()
        run.resume()

    def request(self, run: Run, action: Callable[[], None]) -> None:
        """Pause or stop from a cell, and say there what came of it."""
        with self._presenter(run).claimed() as presenter:
            action()
            presenter.refresh()
            print(presenter.take_summary() or run._control.summary)

    def force(self, run: Run) -> None:
        control = run._control
        self._neighbours.stop_watching()
        control.force()
        if not control.wait_for(lambda: not control.state._is_live, _FORCE_TIME):
            raise TrainingError(
                f"`{control.options.name}` is not stopped: it is in a call that cannot be left from "
                f"outside.{control.where()}\n"
                "It will stop as soon as that call returns. If it never does, restart the kernel and resume from the "
                f"last checkpoint{f', {control.checkpoint}' if control.checkpoint else ' (there is none yet)'}."
            )

    def wait(self, run: Run, *, is_guest: bool = False) -> object:
        """Behave as the plain cell would until the run ends. A guest is `%train wait`."""
        control, interrupts = run._control, []
        self._neighbours.stop_watching()

        def on_interrupt() -> None:
            if self._is_asking:
                raise KeyboardInterrupt
            interrupts.append(time.monotonic())
            control.interrupt()

        with self._signals.caught(on_interrupt), self._presenter(run).claimed(is_waiting=True) as presenter:
            self._channel.cell_begins()
            self._is_waiting = True
            try:
                self._wait_for_an_outcome(presenter, control, interrupts, is_guest)
            finally:
                self._is_waiting = False
                self._separate_figures()
            presenter.refresh()
            if presenter.is_released:
                print(f"`{control.options.name}` goes on in the background. `%train wait` waits for it.")
                return None
            if control.state is State.running:
                raise Interrupted(registry.overdue(control))
            return self._outcome(control, presenter.take_summary() or control.summary, was_interrupted=bool(interrupts))

    def stop_live_run(self) -> None:
        if run := registry.live():
            self.request(run, run.stop)

    def goes_on_in_the_background(self) -> bool:
        return True

    def _new_control(self, cell: Cell, options: Options, host: Host, earlier: Any, route: Route) -> Control:
        if options.is_apart:
            from .._process.isolated import Isolated
            from .elsewhere import Elsewhere

            return Isolated(cell, options, host, earlier, Elsewhere(self._shell), route)
        from .._run.session import Session

        return Session(cell, options, host, earlier, self._team())

    def _team(self) -> Team:
        return Team()

    def _wait_for_an_outcome(
        self, presenter: Presenter, control: Control, interrupts: list[float], is_guest: bool
    ) -> None:
        nobody_can_resume = not presenter.has_buttons or (is_guest and control.state is State.paused)
        while not presenter.is_released:
            state = control.state
            if not state._is_live or (
                state is State.paused and not control.wanted and (interrupts or control.save_error or nobody_can_resume)
            ):
                return
            if interrupts and state is State.running:
                has_insisted = interrupts[-1] - interrupts[0] > _INSISTING_AFTER
                if has_insisted or time.monotonic() - interrupts[0] > OVERDUE_AFTER:
                    return
            if state is State.paused and not interrupts and (summary := presenter.take_summary(State.paused)):
                print(summary, flush=True)
            self._channel.pump()
            self._answer_questions()
            control.wait_for(lambda: control.state is not state, 0.02 if self._channel.needs_pumping else 0.1)  # noqa: B023

    def _outcome(self, control: Control, summary: str, *, was_interrupted: bool) -> object:
        if control.error is not None:
            if summary and control.state is State.failed:
                print(summary, flush=True)
            raise control.error.with_traceback(control.traceback)
        if control.state is not State.finished or was_interrupted:
            raise Interrupted(summary)
        if summary:
            print(summary)
        control.settings_after()
        return control.take_value()

    def _make_room(self) -> None:
        if getattr(registry.current, "session", None):
            raise BadInput("`%%train` cannot be used inside a run.")
        if (run := registry.live()) is None:
            return
        name = run._control.options.name
        if run.state is State.running:
            raise BadInput(
                f"`{name}` is still running, and a kernel has one live run. "
                "Wait for it with `%train wait`, or stop it with `%train stop`; then run this cell again."
            )
        with self._presenter(run).claimed() as presenter:
            run.stop()
            presenter.refresh()
            presenter.take_summary()
        saved = f"its checkpoint is {run._control.checkpoint}" if run.checkpoint else "it has no checkpoint"
        print(f"Stopped the paused run `{name}`; {saved}.", flush=True)

    def _presenter(self, run: Run) -> Presenter:
        if run._control not in self._presenters:
            self._presenters[run._control] = Presenter(
                self._shell, run, Route(self._kernel), self._channel, self.tracebacks
            )
            self._presenters[run._control].take_summary()
        return self._presenters[run._control]

    def _close_panels(self, kept: int) -> None:
        for control in list(self._presenters)[: -kept or None]:
            self._presenters.pop(control).close()

    @contextlib.contextmanager
    def _in_training_thread(self, route: Route) -> Iterator[None]:
        with self._router.routing(route):
            try:
                yield
            finally:
                with contextlib.suppress(Exception):  # a figure that cannot be drawn must not hide the outcome
                    figures.show_and_rejoin()
                route.flush()

    def _separate_figures(self) -> None:
        if (run := registry.live()) and (thread := getattr(run._control, "thread", None)):
            figures.separate(thread)

    def _ask(self, function: Callable[..., str], *arguments: Any, **keywords: Any) -> str:
        """`input()` in the training thread: only a waiting cell has a place for the answer."""
        answer: Future[str] = Future()
        self._questions.put((lambda: function(*arguments, **keywords), answer))
        asked = time.monotonic()
        while self._is_waiting or time.monotonic() - asked < 0.5:
            with contextlib.suppress(TimeoutError):
                return answer.result(0.05)
        if answer.cancel():
            raise TrainingError(
                "`input()` needs a cell that waits, and this run is in the background. Drop `--background`."
            )
        return answer.result()

    def _answer_questions(self) -> None:
        while not self._questions.empty() and threading.current_thread() is threading.main_thread():
            ask, answer = self._questions.get()
            if not answer.set_running_or_notify_cancel():
                continue
            for presenter in self._presenters.values():
                presenter.route.flush()
            try:
                self._is_asking = True
                answer.set_result(ask())
            except BaseException as error:
                answer.set_exception(error)
            finally:
                self._is_asking = False
