"""Watches a run from a thread of its own: its status, its resources, and whether it still moves. It never kills."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import threading
import time
from typing import TYPE_CHECKING, Any

from .. import _text
from .._health import diagnosis, resources, stacks, workers
from .._health.crashes import Recorder
from .._health.shortage import Lookout
from . import loaders, thread
from .advice import resume_line
from .frames import Role
from .status import State

if TYPE_CHECKING:
    from .session import Session

TICK = 0.25  # seconds between looks at the run
_LEAST_STALL = 30.0  # seconds, by default
_SLOWER_BY = 10  # than the slowest step so far
_WORKERS_START_WITHIN = 10.0
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)")


class Supervisor:
    def __init__(self, session: Session) -> None:
        self.recorder: Recorder | None = None
        self.step: Any = [0]  # the record's, while there is one
        self.blames_a_dead_worker = False  # for the error that was explained
        self._session = session
        self._lookout, self._kills = Lookout(), resources.out_of_memory_kills()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="train-monitor", daemon=True)
        self._sign: object = None
        self._moved_at = time.monotonic()
        self._slowest = 0.0
        self._has_told_not_finite = False
        session.figures.on_not_finite = self._not_finite

    def start(self) -> None:
        session = self._session
        about = {"name": session.options.name, "resume": resume_line(session.options)}
        with contextlib.suppress(OSError):  # the first checkpoint will tell of a full disk
            self.recorder = Recorder(
                session.options.run_folder, about | {"sources": stacks.cell_sources()}, session.team.rank
            )
            self.recorder.note(resources.Meter().read(()), "", session.state.value, "")
            session.tracer.chance.loaders.witness_folder, self.step = self.recorder.folder, self.recorder.step
        self._thread.start()

    def stop(self) -> None:
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join()

    def close(self) -> None:
        self.step = [0]
        if self.recorder:
            self.recorder.close()

    def explain(self, error: BaseException) -> str:
        in_loader = diagnosis.is_in_a_loader(error)
        if in_loader and diagnosis.is_a_broken_link(error):
            workers.wait_for_a_death(self._session.tracer.chance.loaders.workers())
        kills = (resources.out_of_memory_kills() or 0) - (self._kills or 0)
        evidence = diagnosis.Evidence(self._question(), kills, self._lookout.least_memory_left)
        self.blames_a_dead_worker = in_loader and bool(evidence.dead or _WORKER_DIED.search(str(error)))
        never_started = (
            any(w.exit_code == 1 and not w.batch for w in evidence.workers)
            and self._session.tracer.chance.loaders.spawns
        )
        if never_started and "exited unexpectedly" in str(error):
            return str(diagnosis.cannot_cross("a worker exited as it started, before it loaded anything."))
        return str(diagnosis.explain(error, evidence) or "")

    def _question(self, *, live_stacks: bool = False) -> list[workers.Testimony]:
        known = self._session.tracer.chance.loaders
        return (
            workers.question(known.workers(), known.witness_folder, live_stacks=live_stacks)
            if known.witness_folder
            else []
        )

    def _watch(self) -> None:
        session, meter = self._session, resources.Meter()
        for tick in itertools.count():
            if self._is_over.wait(TICK):
                return
            with contextlib.suppress(Exception):  # it reads what the training thread is changing
                session.look(with_curves=tick % 4 == 0 or tick < 8)
                self._check_for_a_stall()
            with contextlib.suppress(Exception):
                if tick % 4 == 0:
                    self._check_resources(meter)
            if session.state is State.running and session.saver.is_due(session.step):
                session.attention = True
            session.changed()

    def _check_resources(self, meter: resources.Meter) -> None:
        session = self._session
        pids = [worker.pid for worker in session.tracer.chance.loaders.workers()]
        used = meter.read(pids)
        session.latest = dataclasses.replace(session.latest, resources=used)
        if self.recorder:
            saved = session.checkpoint and f"step {session.checkpoint.step:,}, in {session.checkpoint}"
            self.recorder.note(used, session.where(), session.state.value, saved or "")
            if pids and not session.tracer.fetching_since:
                workers.forget(self.recorder.folder, set(pids))
        size = session.checkpoint.size if session.checkpoint else 0
        for shortage in self._lookout.look(used, session.step, session.options.run_folder, size):
            saves = shortage.calls_for_a_checkpoint and session.state is State.running and session.tracer.has_stepped
            if saves:
                session.save()
            session.tell(shortage.text + " A checkpoint is written as this step ends." * saves, is_warning=True)

    def _check_for_a_stall(self) -> None:
        session, now = self._session, time.monotonic()
        tracer = session.tracer
        loops = [loop for frame in tracer.frame.stack() for loop in frame.loops if loop.role is not Role.INNER]
        sign = session.step, session.transitions, session.checkpoint, [(id(loop), loop.passes) for loop in loops]
        has_pace = session.progress.step_loop is not None  # a step has ended in this process
        if sign != self._sign or session.state is not State.running or session.activity in ("saving", "catching up"):
            if session.activity == "stalled":
                session.tell(f"The run is moving again, after {_text.duration(now - self._moved_at)}.")
                session.warnings = [text for text in session.warnings if not text.startswith("No step")]
                session.activity = ""
            self._slowest = max(self._slowest, now - self._moved_at) if has_pace and self._sign else 0.0
            self._sign, self._moved_at = sign, now
            return
        limit = session.options.stall or max(_LEAST_STALL, _SLOWER_BY * self._slowest)
        if session.activity == "stalled" or now - self._moved_at < limit:
            return
        stack = thread.stack_of(session.thread)
        awaits_loader = any(frame.name == "_next_data" for frame in stack) or bool(tracer.fetching_since)
        is_excused = any(
            os.sep + part in frame.filename for frame in stack for part in ("_dynamo/convert", "_inductor")
        )
        is_excused |= any(frame.name == "_ask" for frame in stack)
        if awaits_loader:
            is_starting = any(loaders.position(iterator) == 0 for iterator in list(tracer.chance.loaders.iterators))
            is_excused |= (is_starting or not has_pace) and (
                now - self._moved_at < _WORKERS_START_WITHIN or not tracer.chance.loaders.workers()
            )
        else:
            is_excused |= not has_pace or not loops or loops[-1].role is not Role.STEP
        if not is_excused:
            self._report_stall(now - self._moved_at, stack, awaits_loader)

    def _report_stall(self, seconds: float, stack: list[Any], awaits_loader: bool) -> None:
        session = self._session
        doing = "waiting for the loader" if awaits_loader else "not waiting for the loader"
        text = f"No step has ended for {_text.duration(seconds)}. The run is {doing}, at:{stacks.describe(stack)}"
        found = diagnosis.explain_hang(self._question(live_stacks=True)) if awaits_loader else None
        cause = found or "Likely cause: the call on that line is slow, or waits for something that will not come."
        saved = f"step {session.checkpoint.step:,}, in {session.checkpoint}" if session.checkpoint else "nothing yet"
        session.activity = "stalled"
        session.tell(
            f"{text}\n{cause}\nSaved: {saved}. Nothing was killed; `%train stop --force` gets out.", is_warning=True
        )

    def _not_finite(self, name: str, step: int, value: float) -> None:
        if "loss" in name.lower() and not self._has_told_not_finite:
            self._has_told_not_finite = True
            self._session.tell(
                f"`{name}` stopped being finite at step {step:,} ({value}). Likely cause: too high a "
                "learning rate, or a "
                "NaN in the data, which `%train doctor LOADER` finds. The last checkpoint with finite weights is kept.",
                is_warning=True,
            )
