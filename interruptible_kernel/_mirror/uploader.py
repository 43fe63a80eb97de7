"""Keeps one run's mirror up to date, seen from the kernel. Training knows nothing of it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from .. import _text
from .._control.control import Control
from .._control.status import Mirrored, Notice, State, Written
from .._errors import MirrorError
from .messages import Push, Report, Wake
from .transfers import BLOCK_WITHIN, TransferProcess

_RESTARTS_AFTER, _STUCK_AFTER = 2.0, 30.0  # seconds


class Uploader:
    """The `Mirroring` of a run. Its thread watches the control, and wakes the transfer process."""

    def __init__(self, control: Control) -> None:
        self._control, self._url = control, control.options.mirror
        self._steps: dict[str, int] = {}
        self._asked: dict[int, object] = {}  # the moment of each `Wake` that has had no answer
        self._arrived: object = None  # the moment at which the run was as the mirror has it
        self._number = 0
        self._problem = ""
        self._is_silent, self._failed_at = False, 0.0
        self._has_said_not_yet = False
        self._lock = threading.RLock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="train-mirror", daemon=True)
        self._thread.start()

    @property
    def has_a_checkpoint(self) -> bool:
        return self._saved() is not None

    def close(self) -> None:
        """For when another run takes over the folder."""
        self._is_closed.set()
        self._thread.join()

    def status(self) -> Mirrored:
        saved = self._saved()
        step = self._steps.get(saved.path.parent.name) if saved else None
        has_it = saved is None or (step is not None and step >= saved.step)
        return Mirrored(self._url, step, has_it and self._arrived == self._moment(), self._problem)

    def wait(self, gives_up: Callable[[], object]) -> None:
        while not (self.status().is_current or gives_up()) and self._thread.is_alive():
            time.sleep(0.02)

    def is_active(self) -> bool:
        return self._thread.is_alive()

    def is_stuck(self) -> bool:
        return bool(self._problem) or self._is_silent

    def wait_through_outages(self, longest: float) -> None:
        """Gives up at the first failure after that many seconds, so never on an upload that is getting there."""
        deadline = time.monotonic() + longest
        self.wait(lambda: self._failed_at > deadline)

    def sentence(self) -> str:
        with self._lock:
            status, saved = self.status(), self._saved()
            if saved is None:
                return ""
            if status.is_current:
                return f"The mirror has it too: {self._url}."
            self._has_said_not_yet = True
        has = "no checkpoint of this attempt" if status.step is None else f"step {status.step:,}"
        why = f" It is failing: {status.problem}." if status.problem else ""
        return (
            f"It is not in the mirror yet, which has {has}.{why} Keep this machine until the upload has ended"
            f"{'; a line here will say so' * (not self._control.options.command)}."
        )

    def _saved(self) -> Written | None:
        """Not one from elsewhere, which the run has only been started from."""
        saved = self._control.checkpoint
        return saved if saved and saved.path.parent.parent == self._control.options.run_folder else None

    def _moment(self) -> object:
        control = self._control
        return control.checkpoint, control.state if control.state is State.running else control.transitions

    def _follow(self) -> None:
        while not self._is_closed.is_set():
            try:
                if self._serve():
                    return
            except Exception as error:
                self._note(Report(error=_text.cause(error)))
                self._is_closed.wait(_RESTARTS_AFTER)

    def _serve(self) -> bool:
        """Return whether all is done; otherwise a new process is needed."""
        control, folder = self._control, self._control.options.run_folder
        process, told, is_last = TransferProcess(Push(self._url, str(folder), os.getpid())), None, False
        self._asked.clear()
        try:
            while not self._is_closed.is_set() and folder == control.options.run_folder:
                if self._problem and process.environment != os.environ.copy():  # which may have new credentials
                    return False
                with control.lock:
                    moment, state, saved = self._moment(), control.state, self._saved()
                if moment != told:
                    if not self._asked:
                        process.expect_an_answer()
                    self._number, told, is_last = self._number + 1, moment, not state._is_live
                    self._asked[self._number] = moment
                    attempt = saved.path.parent.name if saved else ""
                    process.send(Wake(self._number, state is not State.running, is_last, attempt))
                try:
                    report = process.receive(BLOCK_WITHIN if self._asked else float("inf"))
                except MirrorError:
                    if is_last and not self._asked:
                        return True
                    raise
                self._is_silent = bool(self._asked) and process.silence() > _STUCK_AFTER
                if report:
                    self._note(report)
            return False
        finally:
            process.close()

    def _note(self, report: Report) -> None:
        control = self._control
        for note in report.notes:
            control.tell(note, is_warning=True)
        if report.error:
            self._steps = self._steps | report.steps
            is_new, self._problem, self._failed_at = not self._problem, report.error, time.monotonic()
            if is_new:
                control.pass_on(Notice(_outage(self._url, report.error), is_warning=True))
        elif report.done is not None:
            with self._lock:
                self._steps, had_failed, self._problem = report.steps, bool(self._problem), ""
                self._arrived = self._asked.get(report.done, self._arrived)
                self._asked = {number: moment for number, moment in self._asked.items() if number > report.done}
                status = self.status()
                is_awaited = self._has_said_not_yet and (status.is_current or control.state is State.running)
                self._has_said_not_yet &= not is_awaited
            if (had_failed or is_awaited) and status.step is not None:
                control.tell(f"The mirror {'works again, and ' * had_failed}now has step {status.step:,}.")
        if report.error or report.done is not None:
            control.changed()


def _outage(url: str, why: str) -> str:
    return (
        f"The mirror {url} is failing: {why}. Checkpoints are still saved on this machine, and the newest is sent as "
        "soon as the mirror is back."
    )
