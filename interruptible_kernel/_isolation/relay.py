"""In a training process: runs the session, passes the kernel's requests to it, and reports on it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .. import _log, _text
from .._control import runs
from .._control.control import Control
from .._control.status import Notice, State
from .._distributed.ranks import SingleRank
from .._distributed.store import PeerFailed
from .._distributed.store_ranks import StoreRanks
from .._frameworks.adapters import adapting, describe_objects
from .._session.session import Session
from .child_output import ChildEnvironment, ChildOutput
from .failures import Failure
from .job import Job
from .link import ChildEnd
from .messages import (
    Answer,
    Edits,
    EditsTaken,
    FinishBegun,
    Outcome,
    Paused,
    Request,
    SaveDone,
    SaveRequest,
    Started,
    StatusUpdate,
    ToChild,
)
from .transfer import child_inputs
from .transfer.child_sync import ChildSync
from .transfer.pickling import Pickled

_LOOK_EVERY = 0.04  # seconds


@dataclass
class _ChildHost:
    """The `Host` of a training process."""

    namespace: dict[str, object]
    history: Sequence[str]
    environment: ChildEnvironment

    @contextlib.contextmanager
    def in_training_thread(self) -> Iterator[None]:
        try:
            yield
        finally:
            with _log.ignoring(Exception, "showing the cell's figures"):
                self.environment.as_a_cell_ends()

    def ask(self, question: Callable[[], str]) -> str:
        return question()


class Relay:
    """Belongs to the thread that calls `serve`. Only `leave` and `is_saving` are for others."""

    def __init__(self, job: Job, link: ChildEnd) -> None:
        self._job, self._link, self._output = job, link, ChildOutput(link)
        self._session: Session
        self._sync: ChildSync
        self._control: Control | None = None
        self._is_leaving = self._is_abandoned = self._is_cut_off = self._has_changed = self._is_finishing = False
        self._saves: dict[int, Callable[[], bool]] = {}
        self._resumes = self._transitions = 0
        self._curves: object = None

    def leave(self) -> None:
        """Checkpoint and end."""
        self._is_leaving = True

    def is_saving(self) -> bool:
        return self._control is not None and self._control.activity == "saving"

    def serve(self) -> None:
        self._link.send(Started(os.getpid()))
        try:
            control = self._control = self._start()
        except BaseException as error:
            self._link.send(Outcome(State.failed, failure=Failure.of(error)))
            return
        while control.state._is_live and not self._is_abandoned:
            self._take_a_request(control)
            self._report(control)
        if not self._is_abandoned:
            self._link.send(self._outcome(control))

    def _start(self) -> Control:
        job, inputs = self._job, self._job.inputs
        namespace = job.environment.set_up(self._output, is_forked=inputs is not None)
        self._output.take_over_questions()
        if inputs is None:
            pickled = self._link.receive()
            assert isinstance(pickled, Pickled)
            inputs = child_inputs.unpickle_into(pickled, namespace)
        job.settings.apply(is_spawned=job.inputs is None)
        inputs.start_own_workers()
        describe_objects()
        ranks = StoreRanks() if job.options.ranks else SingleRank()
        self._sync = ChildSync(namespace, inputs.names, inputs.shared if ranks.is_rank_zero else {})
        host = _ChildHost(namespace, job.history, job.environment)
        self._session = Session(job.cell, job.options, host, adapting, inputs.earlier, ranks)
        job.inputs, control = None, self._session.control
        control.on_notice = self._pass_on
        control.on_change.append(self._note_change)
        runs.add(self._session, None, continues=True)
        self._send_status(control, control.activity)
        self._session.start()
        return control

    def _note_change(self) -> None:
        self._has_changed = True

    def _pass_on(self, notice: Notice) -> None:
        self._output.flush()
        self._link.send(notice)

    def _take_a_request(self, control: Control) -> None:
        if self._is_cut_off:
            control.wait_for(lambda: not control.state._is_live, _LOOK_EVERY)
        elif self._link.connection.poll(_LOOK_EVERY):
            self._handle(control, self._link.receive() or Request.LEAVE)
        if self._is_leaving:
            control.stop()
            if not self._session.has_work_to_keep():
                self._session.monitor.close()
                self._is_abandoned = True

    def _handle(self, control: Control, message: ToChild) -> None:
        match message:
            case Request.PAUSE:
                control.pause()
            case Request.STOP:
                control.stop()
            case Request.FINISH:
                self._resumes += 1
                self._is_finishing = True
                control.finish()
            case Request.INTERRUPT:
                self._session.interrupt()
            case Request.RESUME:
                self._resumes += 1
                control.resume()
            case Request.LEAVE:
                self._is_cut_off = self._is_leaving = True
            case Request.ABANDON:
                self._is_abandoned = True
            case SaveRequest(token, folder, changes):
                self._saves[token] = control.save(folder, changes)
            case Answer(value):
                self._output.answers.put(value)
            case Edits():
                control.wait_for(lambda: control.state is not State.running)  # rank zero may have paused first
                self._link.send(EditsTaken(self._take_edits(message)))

    def _take_edits(self, edits: Edits) -> str:
        try:
            self._sync.take_edits(edits.pickled, edits.names)
        except Exception as error:
            return _text.cause(error)
        return ""

    def _report(self, control: Control) -> None:
        self._output.flush()
        done = [token for token, is_done in self._saves.items() if is_done()]
        if self._has_changed or done:
            self._send_status(control, control.activity)
        if done:
            self._saves = {token: is_done for token, is_done in self._saves.items() if token not in done}
            self._link.send(SaveDone(max(done), control.changes_outcome))
        if self._is_finishing and control.wanted != "finish":
            self._is_finishing = False
            self._link.send(FinishBegun())
        if control.state is State.paused and self._transitions != control.transitions:
            self._transitions = control.transitions
            if self._session.is_rank_zero and control.wanted != "stop":
                self._link.send(Paused(self._outcome(control)))

    def _send_status(self, control: Control, activity: str) -> None:
        session = self._session
        self._has_changed, status = False, control.status()
        if status.curves is self._curves or not session.is_rank_zero:
            status = dataclasses.replace(status, curves=(), abandoned=())
        self._curves = status.curves or self._curves
        files = control.options.folder, session.history.rows(), session.output_file()
        self._link.send(
            StatusUpdate(status, activity, session.has_work_to_keep(), session.where(), control.save_error, *files)
        )

    def _outcome(self, control: Control) -> Outcome:
        session, error = self._session, control.error
        self._output.flush()
        self._send_status(control, "saving" if control.state._is_live else "ending")
        self._sync.flush_files()
        outcome = Outcome(
            control.state,
            control.summary,
            failure=None if error is None else Failure.of(error),
            is_secondary=isinstance(error, PeerFailed),
            resumes=self._resumes,
            has_lost_a_worker=session.monitor.blames_a_dead_worker,
        )
        is_sound = control.state is State.finished or (session.has_work_to_keep() and not control.is_torn)
        if session.is_rank_zero and is_sound and error is None and not self._is_cut_off:
            try:
                names = {} if control.save_error else session.registry.shard_names
                outcome.results = self._sync.results(control.value, names if control.options.ranks else None)
            except Exception as problem:
                outcome.results = _text.cause(problem)
        return outcome
