"""A run in other processes, seen from the kernel: the same state machine, following what they report."""

from __future__ import annotations

import dataclasses
import getpass
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from .. import _text
from .._run.advice import last_checkpoint
from .._run.baseline import Leftovers
from .._run.cell import Cell, Host
from .._run.control import Control
from .._run.metrics import read_table
from .._run.options import Options
from .._run.saver import acquire
from .._run.status import Notice, State
from .child import Job
from .crew import Crew, choose_start_method
from .failures import Failure
from .home import Home
from .luggage import Luggage
from .mirror import Results
from .outlet import Surroundings
from .relay import Outcome, Report
from .retries import Retries
from .settings import Settings

_LOOK_EVERY = 0.05  # seconds
_DEATH_SHOWS_WITHIN = 0.5  # a rank's death makes the others fail, and they may be heard first


class Output(Protocol):
    def write(self, stream: str, text: str) -> int: ...
    def forward(self, kind: str, content: dict[str, Any], metadata: Any, buffers: Any) -> None: ...


class Isolated(Control):
    def __init__(
        self,
        cell: Cell,
        options: Options,
        host: Host,
        earlier: Leftovers | None,
        surroundings: Surroundings,
        output: Output,
    ) -> None:
        super().__init__(options)
        acquire(options).release()
        self._cell, self._host, self._surroundings, self._output = cell, host, surroundings, output
        self._home = Home(
            cell, options, host.namespace, host.history, earlier if options.resume or options.source else None
        )
        self._method = choose_start_method(options.start_method)
        self._luggage: Any = self._home.depart(self._method, surroundings.provided())
        self._settings = Settings(options.ranks)
        self._retries = Retries(self)
        self._crew: Crew | None = None
        self._requests: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._acknowledgements: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._has_left = threading.Event()
        self._reports: dict[int, Report] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._own_warnings: list[str] = []
        self._heard: set[str] = set()
        self._resumes = 0
        self._is_aborted = False

    def start(self) -> None:
        """Returns once other cells can no longer change what the run starts from."""
        threading.Thread(target=self._supervise, name="train-isolated", daemon=True).start()
        try:
            self._has_left.wait()
        except KeyboardInterrupt:
            self._abort()

    def metrics(self) -> dict[str, list[float]]:
        return read_table(*self._reports[0].rows) if 0 in self._reports else {"step": []}

    def where(self) -> str:
        places = {report.where: rank for rank, report in sorted(self._reports.items(), reverse=True)}
        return "".join(f"\n  rank {rank}:" * (len(places) > 1) + where for where, rank in reversed(places.items()))

    def output_file(self) -> Path | None:
        return self._reports[0].output_file if 0 in self._reports else None

    def tell(self, text: str, *, is_warning: bool = False) -> None:
        self._own_warnings = [*self._own_warnings[-1:], text] if is_warning else self._own_warnings
        super().tell(text, is_warning=is_warning)

    # Requests

    def pause(self) -> None:
        with self.lock:
            if self.state is State.running and not self.wanted:
                super().pause()
                self._post("pause")

    def stop(self) -> None:
        with self.lock:
            super().stop()
            self._abort() if self._has_nothing_to_ask() else self._post("stop")

    def interrupt(self) -> None:
        with self.lock:
            if self.state is State.running:
                super().pause()
                self._abort() if self._has_nothing_to_ask() else self._post("interrupt")

    def resume(self) -> None:
        with self.lock:
            if self.wanted == "pause" or (self.state is State.paused and not self.wanted):
                self._resumes += 1
                self._post("resume")
                super().resume()

    def save(self, folder: Path | None = None) -> Callable[[], bool]:
        with self.lock:
            is_done = super().save(folder)
            self._post("save", self.saves_asked(), folder)
        return is_done

    def force(self) -> None:
        with self.lock:
            if self.state._is_live:
                self.is_forced = True
                super().stop()
                self._abort()

    def leave(self, seconds: float) -> None:
        with self.lock:
            super().stop()
            self._abort() if self._has_nothing_to_ask() else self._requests.put((False, "leave"))
        self.wait_for(lambda: not self.state._is_live, seconds)

    def _has_nothing_to_ask(self) -> bool:
        """Before the first step, a process that is starting does not listen, and ranks could not agree."""
        report = self._reports.get(0)
        return self.state is State.running and (report is None or (bool(self.options.ranks) and not report.has_stepped))

    def _abort(self) -> None:
        self._is_aborted = True
        if crew := self._crew:
            crew.kill()

    def _post(self, *request: Any) -> None:
        self._requests.put((self.state is State.paused, *request))

    def _send(self, crew: Crew, requests: queue.SimpleQueue[tuple[Any, ...] | None], parcel: object) -> None:
        """In a thread of its own, so that neither a handler nor the reading of reports waits for a process."""
        if parcel:
            crew.tell_all("luggage", parcel)
        del parcel
        self._has_left.set()
        while request := requests.get():
            if request[0]:
                self._send_edits(crew)
            crew.links[0].send(*request[1:])

    def _send_edits(self, crew: Crew) -> None:
        problems = []
        try:
            if edits := self._home.edits():
                crew.tell_all("edit", *edits)
                problems = [self._acknowledgements.get() for _ in range(crew.size)]
        except Exception as error:
            problems = [_text.cause(error)]
        if problem := next(filter(None, problems), ""):
            self.tell(f"What was changed during the pause has not reached the run: {problem}.", is_warning=True)

    # The thread that follows the processes

    def _supervise(self) -> None:
        options: Options | None = self.options
        try:
            while options:
                outcome = self._try(options)
                options = None if outcome else self._retries.next_options()
                if options:
                    self._reports = {}
                    self._luggage = self._home.depart(self._method, self._surroundings.provided())
            state, summary = self._conclude(outcome)
        except Exception as error:  # the run must not stay "running" for ever
            self.fail_with(error)
            state, summary = State.failed, ""
        self.leftovers = self._home.leftovers
        del self._home, self._luggage
        self._has_left.set()
        self.enter(state, summary)

    def _try(self, options: Options) -> Outcome | None:
        """None if a process has died."""
        luggage, self._luggage = self._luggage, None
        own = luggage if isinstance(luggage, Luggage) else None
        job = Job(self._cell, options, list(self._host.history), self._settings, self._surroundings, own, os.getpid())
        crew = self._crew = Crew(job, self._method)
        self._outcomes, self._resumes = {}, 0
        self._acknowledgements = queue.SimpleQueue()
        if token := self.saves_asked():  # of a process that has died
            self._post("save", token, None)
        sending = threading.Thread(
            target=self._send, args=(crew, self._requests, None if own else luggage), daemon=True
        )
        del luggage
        sending.start()
        outcome = None
        try:
            outcome = self._follow(crew)
        finally:
            crew.close(is_patient=bool(outcome and len(self._outcomes) == crew.size))
            requests, self._requests = self._requests, queue.SimpleQueue()
            requests.put(None)
            for _ in range(crew.size):
                self._acknowledgements.put("")
            sending.join()
            if self._is_aborted:
                self._retries.note_kill()
            self._retries.clear_up()
        return None if outcome and self._retries.blames_a_worker(outcome) else outcome

    def _follow(self, crew: Crew) -> Outcome | None:
        failed_at = None
        while not self._is_aborted:
            gone = crew.gone()
            for rank, (name, *arguments) in crew.last_messages() if gone else crew.messages(_LOOK_EVERY):
                getattr(self, f"_on_{name}")(rank, *arguments)
            dead = next((rank for rank in gone if rank not in self._outcomes), None)
            if self._is_aborted:
                break
            if dead is not None:
                self._retries.note_death(dead, crew.exit_code(dead))
                return None
            errors = sorted(
                (one for one in self._outcomes.items() if one[1].failure), key=lambda one: one[1].is_secondary
            )
            failed_at = failed_at or (time.monotonic() if errors and not errors[0][1].is_secondary else None)
            if len(self._outcomes) == crew.size or (failed_at and time.monotonic() - failed_at > _DEATH_SHOWS_WITHIN):
                rank, outcome = errors[0] if errors else (0, self._outcomes[0])
                if errors and crew.size > 1 and outcome.summary:
                    outcome.summary = f"Rank {rank}: {outcome.summary}"
                return outcome
            time.sleep(_LOOK_EVERY / 5 if gone else 0)
        return Outcome(State.stopped)

    def _conclude(self, outcome: Outcome | None) -> tuple[State, str]:
        if outcome is None:
            self.fail_with(self._retries.verdict(self._home.fall_back(self.checkpoint)))
            return State.failed, ""
        if outcome.failure:
            self.fail_with(outcome.failure.as_error())
        has_trained = self.step > 0 or self.checkpoint is not None
        if self._is_aborted and not outcome.summary:
            where = (
                f"at step {self.step:,}. {last_checkpoint(self.checkpoint)}"
                if has_trained
                else "before the first step."
            )
            outcome.summary = f"Stopped {where}"
        if isinstance(outcome.results, str) and not outcome.results and not has_trained:
            return outcome.state, outcome.summary
        return outcome.state, self._take_results(outcome)

    def _take_results(self, outcome: Outcome) -> str:
        """Return the summary."""
        problem = outcome.results
        if isinstance(problem, Results):
            try:
                is_pause = outcome.state is State.paused
                self.value, note = self._home.welcome(problem, self.step, self.checkpoint, is_pause=is_pause)
                return "\n".join(filter(None, [outcome.summary, note]))
            except Exception as error:
                problem = _text.cause(error)
        problem = problem and f"The results could not be brought back whole: {problem}. "
        unheard = " Changes made during this pause will not reach the run." * (outcome.state is State.paused)
        return f"{outcome.summary}\n{problem}{self._home.fall_back(self.checkpoint)}{unheard}".lstrip()

    def _on_report(self, rank: int, report: Report) -> None:
        self._reports[rank] = report
        if rank:
            return
        status = report.status
        used = [one.status.resources for one in self._reports.values() if one.status.resources]
        self.latest = dataclasses.replace(
            status,
            curves=status.curves or self.latest.curves,
            resources=used[0].with_others(used[1:]) if used else None,
        )
        self.options = dataclasses.replace(self.options, folder=report.folder)
        self.checkpoint, self.save_error = status.checkpoint or self.checkpoint, report.save_error
        if status.reasons is not None:
            self.resumed(status.reasons)
        self.warnings = [*self._own_warnings, *status.warnings]
        self.set_activity(report.activity)

    def _on_notice(self, rank: int, notice: Notice) -> None:
        if rank == 0:
            self.on_notice(notice)
        elif notice.is_warning and notice.text not in self._heard:
            self.tell(f"Rank {rank}: {notice.text}", is_warning=True)
        self._heard.add(notice.text)

    def _on_paused(self, rank: int, outcome: Outcome) -> None:
        summary = self._take_results(outcome)
        with self.lock:
            self.activity, self.wanted = "", "" if self.save_error else self.wanted
            if outcome.resumes == self._resumes and self.state is State.running:
                self.enter(State.paused, summary)

    def _on_ended(self, rank: int, outcome: Outcome) -> None:
        self._outcomes[rank] = outcome

    def _on_saved(self, rank: int, token: int) -> None:
        self.saved(token)

    def _on_edited(self, rank: int, problem: str) -> None:
        self._acknowledgements.put(problem)

    def _on_write(self, rank: int, stream: str, text: str) -> None:
        self._output.write(stream, text)

    def _on_publish(self, rank: int, *message: Any) -> None:
        self._output.forward(*message)

    def _on_ask(self, rank: int, prompt: str, is_secret: bool) -> None:
        def ask() -> None:
            answer: str | Failure
            try:
                answer = self._host.ask(lambda: (getpass.getpass if is_secret else input)(prompt))
            except BaseException as error:
                answer = Failure.of(error.with_traceback(None))
            link.send("answer", answer)

        assert self._crew
        link = self._crew.links[rank]
        threading.Thread(target=ask, daemon=True).start()
