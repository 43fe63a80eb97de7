"""Watches a run from a thread of its own: its status, its resources, and whether it still moves. It never kills."""

from __future__ import annotations

import itertools
import re
import threading
import time

from .. import _log
from .._control.advice import resume_line
from .._control.control import Control
from .._control.schedule import Schedule
from .._control.status import State
from .._health import diagnosis, resources, stacks, workers
from .._health.crashes import Recorder, sources_to_record
from .._health.shortage import ShortageMonitor
from .._store import mounts
from .._tracing.trace import Trace
from .stalls import StallDetector
from .status_updates import StatusUpdater

TICK = 0.25  # seconds between looks at the run
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)")


class Monitor:
    """Four times a second, updates the status and the crash record, and looks for stalls and shortages."""

    def __init__(
        self,
        control: Control,
        trace: Trace,
        status: StatusUpdater,
        schedule: Schedule,
        training: threading.Thread,
        rank: int,
    ) -> None:
        self.recorder: Recorder | None = None
        self.blames_a_dead_worker = False  # for the error that was explained
        self._control, self._trace, self._status, self._schedule = control, trace, status, schedule
        self._training, self._rank = training, rank
        self._stalls = StallDetector(control, trace, status.progress, training)
        self._shortages, self._kills = ShortageMonitor(), resources.out_of_memory_kills()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="train-monitor", daemon=True)
        self._running_for, self._looked_at = 0.0, time.monotonic()

    def note_step(self, step: int) -> None:
        if self.recorder:
            self.recorder.step[0] = step

    def start(self) -> None:
        control, self._status.metrics.fetcher = self._control, self._training
        is_resumed = control.options.resume and not control.options.source
        about = {"name": control.options.name, "resume": resume_line(control.options), "is_resumed": is_resumed}
        # The first checkpoint will tell of a full disk.
        with _log.ignoring(OSError, "starting the crash record"):
            folder, about = control.options.run_folder, about | {"sources": sources_to_record()}
            pause = mounts.pause_between_writes(folder)
            self.recorder = Recorder(folder, about, self._rank, pause)
            self.recorder.note(resources.Meter().read(()), "")
            control.on_change.append(self._note_state)
            self._trace.loaders.probe_folder = self.recorder.probe_folder
        self._thread.start()

    def stop(self) -> None:
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join()

    def close(self) -> None:
        if self.recorder:
            self.recorder.close()

    def explain(self, error: BaseException) -> str:
        in_loader = diagnosis.is_in_a_loader(error)
        if in_loader and diagnosis.is_a_broken_link(error):
            workers.wait_for_a_death(self._trace.loaders.workers())
        kills = (resources.out_of_memory_kills() or 0) - (self._kills or 0)
        evidence = diagnosis.Evidence(self._trace.loaders.worker_reports(), kills, self._shortages.least_memory_left)
        self.blames_a_dead_worker = in_loader and bool(evidence.dead or _WORKER_DIED.search(str(error)))
        never_started = any(w.exit_code == 1 and not w.batch for w in evidence.workers) and self._trace.loaders.spawns
        if never_started and "exited unexpectedly" in str(error):
            return str(diagnosis.cannot_cross("a worker exited as it started, before it loaded anything."))
        return str(diagnosis.explain(error, evidence) or "")

    def _note_state(self) -> None:
        with self._control.lock:
            if self.recorder:
                saved = self._control.checkpoint
                where = f"step {saved.step:,}, in {saved}" if saved else ""
                self.recorder.note_state(self._control.state.value, where, resume_line(self._control.options))

    def _watch(self) -> None:
        control, meter = self._control, resources.Meter()
        for tick in itertools.count():
            if self._is_over.wait(TICK):
                return
            with _log.ignoring(Exception, "reading a trace that the training thread was changing"):
                self._status.update(with_curves=tick % 4 == 0 or tick < 8)
                self._stalls.check()
            with _log.ignoring(Exception, "measuring resources"):
                if tick % 4 == 0:
                    self._check_resources(meter)
            if control.state is State.running and self._schedule.is_due(control.step):
                control.attention = True
            self._check_the_time()
            control.changed()

    def _check_the_time(self) -> None:
        control, before, self._looked_at = self._control, self._looked_at, time.monotonic()
        if control.state is State.running and control.options.duration and self._rank == 0:
            self._running_for += self._looked_at - before
            if self._running_for >= control.options.duration and self._trace.has_stepped and not control.wanted:
                control.is_out_of_time = True
                control.stop()

    def _check_resources(self, meter: resources.Meter) -> None:
        control = self._control
        pids = [worker.pid or 0 for worker in self._trace.loaders.workers()]
        used = meter.read(pids)
        self._status.note_resources(used)
        if self.recorder:
            self.recorder.note(used, stacks.describe(stacks.stack_of(self._training)))
            if pids and not self._trace.fetching_since:
                workers.forget(self.recorder.probe_folder, set(pids))
        size = control.checkpoint.size if control.checkpoint else 0
        for shortage in self._shortages.look(used, control.step, control.options.run_folder, size):
            saves = shortage.calls_for_a_checkpoint and control.state is State.running and self._trace.has_stepped
            if saves:
                control.save()
            control.tell(shortage.text + " A checkpoint is written as this step ends." * saves, is_warning=True)
