"""Sends the kernel's requests to the training processes."""

from __future__ import annotations

import queue
import threading

from .. import _text
from .._control.control import Control
from .._control.status import State
from .launcher import Launcher
from .messages import Edits, Request, ToChild
from .transfer.parent_sync import ParentSync
from .transfer.pickling import Pickled


class RequestSender:
    """For one try at a run. It has a thread of its own, so that no signal handler or reader waits for a process."""

    def __init__(self, control: Control, sync: ParentSync) -> None:
        self.acknowledgements: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.resumes = 0  # asked for so far; under the control's lock
        self._control, self._sync = control, sync
        self._requests: queue.SimpleQueue[tuple[ToChild, bool] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def post(self, request: ToChild) -> None:
        """During a pause, what other cells have changed goes first."""
        self._requests.put((request, self._control.state is State.paused and request is not Request.LEAVE))

    def start(self, launcher: Launcher, inputs: Pickled | None, sent: threading.Event) -> None:
        self._thread = threading.Thread(
            target=self._send, args=(launcher, [inputs], sent), name="train-sender", daemon=True
        )
        self._thread.start()

    def close(self, ranks: int) -> None:
        """After the processes have gone."""
        self._requests.put(None)
        for _ in range(ranks):
            self.acknowledgements.put("")
        if self._thread:
            self._thread.join()

    def _send(self, launcher: Launcher, first: list[Pickled | None], sent: threading.Event) -> None:
        # The inputs come in a list, since a thread holds its arguments for as long as it runs.
        if inputs := first.pop():
            launcher.tell_all(inputs)
        del inputs
        sent.set()
        while posted := self._requests.get():
            request, is_paused = posted
            if is_paused:
                self._send_edits(launcher)
            launcher.links[0].send(request)

    def _send_edits(self, launcher: Launcher) -> None:
        problems = []
        try:
            if edits := self._sync.edits():
                launcher.tell_all(Edits(*edits))
                problems = [self.acknowledgements.get() for _ in range(launcher.size)]
        except Exception as error:
            problems = [_text.cause(error)]
        if problem := next(filter(None, problems), ""):
            text = f"What was changed during the pause has not reached the run: {problem}."
            self._control.tell(text, is_warning=True)
