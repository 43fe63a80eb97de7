"""Brings what the training processes report into the kernel's control, cell and objects."""

from __future__ import annotations

import dataclasses
import getpass
import threading
from typing import Protocol

from .. import _text
from .._control.cell import Host
from .._control.control import Control
from .._control.status import Notice, State
from .failures import Failure
from .link import KernelEnd
from .messages import (
    Answer,
    EditsTaken,
    FinishBegun,
    Outcome,
    Paused,
    Printed,
    Published,
    Question,
    SaveDone,
    StatusUpdate,
    ToKernel,
)
from .request_sender import RequestSender
from .transfer.child_sync import Results
from .transfer.parent_sync import ParentSync


class CellOutput(Protocol):
    """Where a training process's prints and displays go."""

    def write(self, stream: str, text: str) -> int: ...

    def forward(self, kind: str, content: dict[str, object], metadata: object, buffers: list[bytes]) -> None: ...


class ReportReader:
    """Belongs to the thread that follows the processes."""

    def __init__(
        self, control: Control, sync: ParentSync, host: Host, output: CellOutput, updates: dict[int, StatusUpdate]
    ) -> None:
        """The latest update of each rank goes into `updates`."""
        self.outcomes: dict[int, Outcome] = {}
        self._control, self._sync, self._host, self._output, self._updates = control, sync, host, output, updates
        self._heard: set[str] = set()

    def read(self, rank: int, message: ToKernel, link: KernelEnd, sender: RequestSender) -> None:
        match message:
            case StatusUpdate():
                self._updates[rank] = message
                if rank == 0:
                    self._follow(message)
            case Notice():
                self._tell(rank, message)
            case FinishBegun():
                self._control.note_finishing()
            case Paused(outcome):
                self._pause(outcome, sender)
            case Outcome():
                self.outcomes[rank] = message
            case SaveDone(token, changes_outcome):
                self._control.changes, self._control.changes_outcome = (), changes_outcome
                self._control.saved(token)
            case EditsTaken(problem):
                sender.acknowledgements.put(problem)
            case Printed(stream, text):
                self._output.write(stream, text)
            case Published(kind, content, metadata, buffers):
                self._output.forward(kind, content, metadata, buffers)
            case Question():
                threading.Thread(target=self._answer, args=(message, link), daemon=True).start()

    def take_results(self, outcome: Outcome) -> str:
        """Return the summary."""
        control, problem, is_pause = self._control, outcome.results, outcome.state is State.paused
        if isinstance(problem, Results):
            try:
                control.value, note = self._sync.import_results(
                    problem, control.step, control.checkpoint, is_pause=is_pause
                )
                return "\n".join(filter(None, [outcome.summary, note]))
            except Exception as error:
                problem = _text.cause(error)
        problem = problem and f"The results could not be brought back whole: {problem}. "
        unheard = " Changes made during this pause will not reach the run." if is_pause else ""
        return f"{outcome.summary}\n{problem}{self._sync.fall_back(control.checkpoint)}{unheard}".lstrip()

    def _follow(self, update: StatusUpdate) -> None:
        control, status = self._control, update.status
        used = [one.status.resources for one in self._updates.values() if one.status.resources]
        control.latest = dataclasses.replace(
            status,
            curves=status.curves or control.latest.curves,
            abandoned=status.abandoned or control.latest.abandoned,
            resources=used[0].with_others(used[1:]) if used else None,
        )
        control.options = dataclasses.replace(control.options, folder=update.folder)
        control.checkpoint, control.save_error = status.checkpoint or control.checkpoint, update.save_error
        control.best, control.best_note = status.best, status.best_note
        control.divergence, control.continuable = status.divergence, status.continuable
        if status.reasons is not None:
            control.resumed(status.reasons)
        control.set_activity(update.activity)

    def _tell(self, rank: int, notice: Notice) -> None:
        if rank == 0:
            self._control.pass_on(notice)
        elif notice.is_warning and notice.text not in self._heard:
            self._control.tell(f"Rank {rank}: {notice.text}", is_warning=True)
        self._heard.add(notice.text)

    def _pause(self, outcome: Outcome, sender: RequestSender) -> None:
        control, summary = self._control, self.take_results(outcome)
        with control.lock:
            control.activity, control.wanted = "", "" if control.save_error else control.wanted
            if outcome.resumes == sender.resumes and control.state is State.running:
                control.enter(State.paused, summary)

    def _answer(self, question: Question, link: KernelEnd) -> None:
        answer: str | Failure
        try:
            answer = self._host.ask(lambda: (getpass.getpass if question.is_secret else input)(question.prompt))
        except BaseException as error:
            answer = Failure.of(error.with_traceback(None))
        link.send(Answer(answer))
