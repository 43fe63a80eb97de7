"""Notices that no step ends, and says where the run is and why.

Steps take from microseconds to minutes, so the limit follows the run's own slowest step. Compiling, starting workers
and waiting for input are excused. A hang outside the training loop is reported only if it waits for a loader.
"""

from __future__ import annotations

import os
import threading
import time
from traceback import FrameSummary

from .. import _text
from .._control.control import Control
from .._control.status import State
from .._data import loaders
from .._health import diagnosis, stacks, workers
from .._metrics.progress import Progress
from .._owner import is_our_file
from .._tracing.frames import Role
from .._tracing.trace import Trace

_LEAST_STALL = 30.0  # seconds, by default
_SLOWER_BY = 10  # than the slowest step so far
_FIRST_BATCH_WITHIN = 10.0
_WORKERS_START_WITHIN = 300.0
_IN_A_LOADER = ("_get_iterator", "_next_data")


class StallDetector:
    """Belongs to the monitor's thread."""

    def __init__(self, control: Control, trace: Trace, progress: Progress, training: threading.Thread) -> None:
        self._control, self._trace, self._progress, self._thread = control, trace, progress, training
        self._sign: object = None
        self._moved_at = self._starting_at = time.monotonic()  # the latter: when workers were last seen to be starting
        self._slowest = 0.0

    def check(self) -> None:
        control, trace, now = self._control, self._trace, time.monotonic()
        loops = [loop for frame in trace.frame.stack() for loop in frame.loops if loop.role is not Role.INNER]
        sign = control.step, control.transitions, control.checkpoint, [(id(loop), loop.passes) for loop in loops]
        has_pace = self._progress.step_loop is not None  # a step has ended in this process
        if sign != self._sign or control.state is not State.running or control.activity in ("saving", "catching up"):
            if control.activity == "stalled":
                control.tell(f"The run is moving again, after {_text.duration(now - self._moved_at)}.")
                control.note_stall(is_stalled=False)
            self._slowest = max(self._slowest, now - self._moved_at) if has_pace and self._sign else 0.0
            self._sign, self._moved_at = sign, now
            return
        limit = control.options.stall or max(_LEAST_STALL, _SLOWER_BY * self._slowest)
        if control.activity == "stalled":
            return
        stack = stacks.stack_of(self._thread)
        if now - self._moved_at < _WORKERS_START_WITHIN and self._are_workers_starting(stack):
            self._starting_at = now
        waited = now - max(self._moved_at, self._starting_at)
        if waited < limit:
            return
        awaits_loader = any(frame.name in _IN_A_LOADER for frame in stack) or bool(trace.fetching_since)
        is_excused = any(
            os.sep + part in frame.filename for frame in stack for part in ("_dynamo/convert", "_inductor")
        )
        is_excused |= any(frame.name == "ask" and is_our_file(frame.filename) for frame in stack)
        if awaits_loader:
            is_first = any(loaders.position(iterator) == 0 for iterator in list(trace.loaders.iterators))
            is_excused |= (is_first or not has_pace) and (waited < _FIRST_BATCH_WITHIN or not trace.loaders.workers())
        else:
            is_excused |= not has_pace or not loops or loops[-1].role is not Role.STEP
        if not is_excused:
            self._report(now - self._moved_at, stack, awaits_loader)

    def _are_workers_starting(self, stack: list[FrameSummary]) -> bool:
        watch = self._trace.loaders
        if any(frame.name == "_get_iterator" for frame in stack):  # spawn waits there for each worker's imports
            return True
        folder = watch.probe_folder
        return folder is not None and any(workers.is_starting(one, folder) for one in watch.workers())

    def _report(self, seconds: float, stack: list[FrameSummary], awaits_loader: bool) -> None:
        control = self._control
        doing = "waiting for the loader" if awaits_loader else "not waiting for the loader"
        text = f"No step has ended for {_text.duration(seconds)}. The run is {doing}, at:{stacks.describe(stack)}"
        found = diagnosis.explain_hang(self._trace.loaders.worker_reports(live_stacks=True)) if awaits_loader else None
        cause = found or "Likely cause: the call on that line is slow, or waits for something that will not come."
        saved = f"step {control.checkpoint.step:,}, in {control.checkpoint}" if control.checkpoint else "nothing yet"
        control.note_stall(is_stalled=True)
        way_out = "; `%train stop --force` gets out" * (not control.options.command)
        control.tell(f"{text}\n{cause}\nSaved: {saved}. Nothing was killed{way_out}.", is_warning=True)
