"""In a training process: runs the session, passes the kernel's requests to it, and reports on it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _text
from .._frameworks.protocol import adapting, describe_objects
from .._run import registry
from .._run.cell import Host
from .._run.session import Session
from .._run.status import State, Status
from .._run.team import Team
from . import luggage
from .failures import Failure
from .group import Group, PeerFailed
from .link import Link
from .mirror import Mirror, Results
from .outlet import Outlet
from .parcel import Parcel

if TYPE_CHECKING:
    from .child import Job

_LOOK_EVERY = 0.04  # seconds


@dataclass
class Report:
    status: Status
    activity: str
    has_stepped: bool
    where: str
    save_error: Any
    folder: Path
    rows: tuple[Path | None, str]
    output_file: Path | None


@dataclass
class Outcome:
    """Of a pause, or of the whole run."""

    state: State
    summary: str = ""
    results: Results | str = ""  # or why there are none, if there should be
    failure: Failure | None = None
    is_secondary: bool = False  # it failed because another rank did
    resumes: int = 0  # how many the process had been asked for
    has_lost_a_worker: bool = False  # which is why it failed


class Relay:
    def __init__(self, job: Job, link: Link) -> None:
        self._job, self._link, self._outlet = job, link, Outlet(link)
        self._session: Session | None = None
        self._mirror: Mirror
        self._is_leaving = self._is_abandoned = self._is_cut_off = self._has_news = False
        self._saves: list[tuple[int, Callable[[], bool]]] = []
        self._resumes = self._transitions = 0
        self._curves: object = None

    def leave(self) -> None:
        """Checkpoint and end. Any thread or handler may ask."""
        self._is_leaving = True

    def is_saving(self) -> bool:
        return self._session is not None and self._session.activity == "saving"

    def serve(self) -> None:
        self._link.send("hello", os.getpid())
        try:
            session = self._session = self._start()
        except BaseException as error:
            self._link.send("ended", Outcome(State.failed, failure=Failure.of(error)))
            return
        while session.state._is_live and not self._is_abandoned:
            self._take_requests(session)
            self._report(session)
        if not self._is_abandoned:
            self._link.send("ended", self._outcome(session))

    def _start(self) -> Session:
        job, own = self._job, self._job.luggage
        namespace = job.surroundings.move_in(self._outlet, is_forked=own is not None)
        self._outlet.take_over_questions()
        if own is None:
            message = self._link.receive()
            assert message
            own = luggage.open_in(message[1], namespace)
        job.settings.apply(is_spawned=job.luggage is None)
        own.settle_in()
        describe_objects()
        team = Group() if job.options.ranks else Team()
        self._mirror = Mirror(namespace, own.names, own.shared if team.is_leader else {})
        session = Session(
            job.cell, job.options, Host(namespace, job.history, self._in_thread, adapting), own.earlier, team
        )
        job.luggage = None
        session.on_notice = self._pass_on
        session.on_change.append(lambda: setattr(self, "_has_news", True))
        registry.add(session, lambda: None, continues=True)
        self._send_status(session, session.activity)
        session.start()
        return session

    @contextlib.contextmanager
    def _in_thread(self) -> Iterator[None]:
        try:
            yield
        finally:
            with contextlib.suppress(Exception):
                self._job.surroundings.as_a_cell_ends()

    def _pass_on(self, notice: object) -> None:
        self._outlet.flush()
        self._link.send("notice", notice)

    def _take_requests(self, session: Session) -> None:
        if self._is_cut_off:
            session.wait_for(lambda: not session.state._is_live, _LOOK_EVERY)
        elif self._link.connection.poll(_LOOK_EVERY):
            name, *arguments = self._link.receive() or ("leave",)
            getattr(self, f"_{name}")(session, *arguments)
        if self._is_leaving:
            session.stop()
            if not session.tracer.has_stepped:
                session.supervisor.close()
                self._is_abandoned = True

    def _report(self, session: Session) -> None:
        self._outlet.flush()
        done = [token for token, is_done in self._saves if is_done()]
        if self._has_news or done:
            self._send_status(session, session.activity)
        if done:
            self._saves = [save for save in self._saves if save[0] not in done]
            self._link.send("saved", max(done))
        if session.state is State.paused and self._transitions != session.transitions:
            self._transitions = session.transitions
            if session.team.is_leader and session.wanted != "stop":
                self._link.send("paused", self._outcome(session))

    def _send_status(self, session: Session, activity: str) -> None:
        self._has_news, status = False, session.status()
        if status.curves is self._curves or not session.team.is_leader:
            status = dataclasses.replace(status, curves=())
        self._curves = status.curves or self._curves
        rest = session.save_error, session.options.folder, session.figures.rows(), session.output_file()
        self._link.send("report", Report(status, activity, session.tracer.has_stepped, session.where(), *rest))

    def _outcome(self, session: Session) -> Outcome:
        self._outlet.flush()
        self._send_status(session, "saving" if session.state._is_live else "ending")
        self._mirror.flush_files()
        error = session.error
        outcome = Outcome(
            session.state,
            session.summary,
            "",
            None if error is None else Failure.of(error),
            isinstance(error, PeerFailed),
            self._resumes,
            session.supervisor.blames_a_dead_worker,
        )
        is_sound = session.state is State.finished or (session.tracer.has_stepped and not session.is_torn)
        if session.team.is_leader and is_sound and error is None and not self._is_cut_off:
            try:
                names = {} if session.save_error else session.marks.shard_names
                outcome.results = self._mirror.results(session.value, names if session.options.ranks else None)
            except Exception as problem:
                outcome.results = _text.cause(problem)
        return outcome

    # Requests

    def _pause(self, session: Session) -> None:
        session.pause()

    def _stop(self, session: Session) -> None:
        session.stop()

    def _interrupt(self, session: Session) -> None:
        session.interrupt()

    def _resume(self, session: Session) -> None:
        self._resumes += 1
        session.resume()

    def _save(self, session: Session, token: int, folder: Path | None) -> None:
        self._saves.append((token, session.save(folder)))

    def _edit(self, session: Session, parcel: Parcel, names: frozenset[str]) -> None:
        session.wait_for(lambda: session.state is not State.running)  # the leader may have paused first
        problem = ""
        try:
            self._mirror.take_edits(parcel, names)
        except Exception as error:
            problem = _text.cause(error)
        self._link.send("edited", problem)

    def _answer(self, session: Session, answer: str | Failure) -> None:
        self._outlet.answers.put(answer)

    def _leave(self, session: Session) -> None:
        self._is_cut_off = self._is_leaving = True

    def _abandon(self, session: Session) -> None:
        self._is_abandoned = True
