"""Takes a run's checkpoints: those asked for, the periodic ones, and the last."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import torch

from .. import _log
from .._checkpoint import schema
from .._checkpoint.capture import Capture
from .._checkpoint.position import Earlier
from .._checkpoint.saver import Saver
from .._checkpoint.schema import RunRecord
from .._checkpoint.setup_draws import SetUpDraws
from .._checkpoint.snapshot import Snapshot
from .._data.iterator_tracking import TrackedIterator
from .._distributed.ddp import DdpState
from .._distributed.ranks import Ranks
from .._recovery.restore_point import RestorePoint
from .._source.sites import Site
from .._state import fingerprint
from .._state.objects import kinds
from .._state.objects.kinds import Kind
from .._steering.steering import Steering
from .._tracing.baseline import Baseline
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import Frame, Loop
from .._tracing.trace import Trace
from .._trackers.tracking import Tracking
from .loop_end import LoopEnd
from .status_updates import StatusUpdater


class Checkpointer:
    """Captures in the training thread, and hands each snapshot to the saver. A failure goes to `control.save_error`."""

    def __init__(
        self,
        trace: Trace,
        baseline: Baseline,
        saver: Saver,
        status: StatusUpdater,
        ranks: Ranks,
        ddp: DdpState,
        draws: SetUpDraws,
        steering: Steering,
        tracking: Tracking,
    ) -> None:
        self.steering, self._tracking = steering, tracking
        self.is_fresh = False  # whether the newest checkpoint is of this very moment
        self.holds_graphs = ranks.size > 1  # most runs never do, and their periodic checkpoints need not look
        self._control, self._trace, self._baseline, self._saver = trace.control, trace, baseline, saver
        self._status, self._ranks, self._ddp, self._draws = status, ranks, ddp, draws
        self._loop_end = LoopEnd(trace, saver)

    def reserve_memory(self, frame: Frame) -> None:
        """After the first step the optimizer has its state, so the memory for a copy can be made ready."""
        every, registry = self._control.options.every, self._trace.registry
        if not (every.steps or every.seconds or every.epochs):
            return
        tensors = [
            visit.value for visit in registry.reachable(self._baseline.roots(frame)) if visit.kind is Kind.TENSOR
        ]
        state = [
            t for t in tensors if not kinds.is_lazy(t) and t.is_leaf and not getattr(registry.of(t), "is_input", False)
        ]
        size = sum(fingerprint.byte_count(tensor) * (1 + (tensor.grad is not None)) for tensor in state)
        if self._saver.has_room_for(size):
            self._saver.staging.reserve(size)
            self._saver.staging.expect(state)

    def save_now(self, undrawn: TrackedIterator | None = None, *, repeat_pass: bool = False) -> None:
        """Returns when the file is on disk. The latest draw of `undrawn` has failed, and is to be made again."""
        folder, self._control.move_to = self._control.move_to, None
        with self._saving():
            self.steering.take_request()
            if folder and self._ranks.is_rank_zero:
                self._saver.move(folder, self._control.step)
            snapshot = self._of_position(Earlier(undrawn), repeat_pass=repeat_pass)
            if undrawn and undrawn.may_have_used_random_numbers():
                snapshot.record.problems.append("the failed batch may have used up random numbers")
            snapshot.scores = self.steering.best.scores()
            self._saver.save(snapshot, in_background=False)

    def save_at(self, point: RestorePoint, problem: str) -> None:
        """Call while the run is turned back to the point."""
        with self._saving():
            earlier = Earlier(None, point.draws, point.random.workers if point.random else None)
            snapshot = self._of_position(earlier)
            snapshot.record.statement = point.statement
            snapshot.record.problems += [problem] * bool(problem)
            snapshot.scores = self.steering.best.scores()
            self._saver.save(snapshot, in_background=False)

    def of_half_a_step(self) -> Snapshot:
        """Its tensors are the live ones. A resume from it repeats the step."""
        trace, step = self._trace, self._trace.journal.steps + 1
        if trace.step and trace.step is trace.frame.loops[-1] and not isinstance(trace.frame, FitFrame):
            snapshot = self._of_position(repeat_pass=trace.step.is_inside)
        else:
            with torch.inference_mode(False), torch.no_grad():
                snapshot = Capture(trace, self._baseline, self._run_record()).of_variables()
            snapshot.record.obstacles.append(f"it was saved in the middle of step {step:,}, inside a library")
        snapshot.record.half_step = True
        snapshot.record.problems.insert(0, f"it holds half of step {step:,}, which runs again from its start")
        return snapshot

    def save_periodic(self) -> None:
        """The first snapshot that holds a graph is dropped: from then on, safe points wait for a backward pass."""
        started, staging = time.monotonic(), self._saver.staging
        is_copied, is_put_off = not self._loop_end.is_current(), False
        if is_copied:
            staging.start_copying()
        with self._reporting_failure():
            snapshot = self._of_position(defers=self._ranks.size == 1)
            is_put_off = not self.holds_graphs and any("graph" in node for node in snapshot.record.nodes)
            if not is_put_off:
                snapshot.scores = self.steering.best.scores()
                self._saver.save(snapshot, in_background=is_copied)
        staging.forget_head_start()
        if is_put_off:
            self.holds_graphs = self._control.attention = True
        else:
            self._saver.schedule.restart(self._control.step, time.monotonic() - started)

    def save_the_best(self, before: Site | None = None) -> None:
        """At a safe point; or `before` a statement of a step that has done nothing but evaluate."""
        best, started = self.steering.best, time.monotonic()
        if self._save_the_best_of_a_fit():
            self._saver.schedule.is_owed = self._control.attention = True  # for one that can be resumed
        scores = best.scores()
        if not self._ranks.any(scores):
            return
        with self._reporting_failure():
            snapshot = self._of_position()
            snapshot.record.statement, snapshot.scores = before.index if before else None, scores
            if before and any("graph" in node for node in snapshot.record.nodes):
                best.give_up("it is measured between a forward pass and its backward pass")
            else:
                self._saver.save(snapshot, in_background=not self._loop_end.is_current())
        best.note_cost(time.monotonic() - started)

    def note_loop_end(self, frame: Frame, loop: Loop, breaking_at: Site | None) -> None:
        self._loop_end.discard()
        self.steering.best.epoch_done()
        # The last checkpoint meets the same error, and reports it.
        with _log.ignoring(Exception, "capturing the state as the loop ends"):
            self._loop_end.keep(self._of_position(repeat_pass=loop.is_inside), frame, loop, breaking_at)
        if self.steering.best.is_owed and self._ranks.size == 1:  # a `break` has left no safe point
            self.save_the_loop_end()

    def has_the_loop_end(self) -> bool:
        return self._loop_end.suits_an_error()

    def save_the_loop_end(self) -> bool:
        """An error in the code after the loop must not cost the training. Return whether it was saved."""
        snapshot = self._loop_end.resumable()
        if snapshot is None or self._ranks.size > 1:
            return False
        with self._reporting_failure():
            snapshot.scores = snapshot.scores or (self.steering.best.scores() if self.steering.best.is_owed else {})
            self._saver.save(snapshot, in_background=False)
        return self._control.save_error is None

    def save_the_end(self) -> None:
        self._control.set_activity("saving")
        self._control.save_error = None
        self._save_the_best_of_a_fit()
        with self._reporting_failure():
            self._trace.journal.end(self._trace.frame)
            self._loop_end.restore_registry()
            with torch.inference_mode(False), torch.no_grad():
                snapshot = Capture(self._trace, self._baseline, self._run_record()).of_end()
            snapshot.record.finished, snapshot.record.lacked_memory = True, self._loop_end.lacked_memory
            snapshot.scores = self.steering.best.scores()
            self._saver.save(snapshot, in_background=False, more=self._loop_end.take_contents(snapshot))

    def release(self) -> None:
        self.steering.release()
        self._trace.registry.number_blocks.clear()
        self._loop_end.discard()

    def _save_the_best_of_a_fit(self) -> bool:
        """Its closing callbacks may have loaded other weights over those of its last epoch."""
        snapshot = self._loop_end.only_to_load() if self._ranks.size == 1 and not self._loop_end.resumable() else None
        if snapshot and (scores := self.steering.best.take_if_overwritten()):
            snapshot.scores = scores
            self._saver.save(snapshot, in_background=False, is_quiet=True)
        return bool(snapshot and snapshot.scores)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        control = self._control
        token, activity = control.saves_asked(), control.activity
        control.set_activity("saving")
        with self._reporting_failure():
            yield
        self.is_fresh = control.save_error is None
        self._saver.schedule.restart(control.step)
        control.set_activity(activity)
        control.saved(token)

    def _of_position(
        self, earlier: Earlier | None = None, *, repeat_pass: bool = False, defers: bool = False
    ) -> Snapshot:
        with torch.inference_mode(False), torch.no_grad():
            capture = Capture(self._trace, self._baseline, self._run_record(), earlier=earlier, defers=defers)
            snapshot = capture.of_position(repeat_pass=repeat_pass)
        if self._ranks.size > 1:
            snapshot.record.replicas = self._ddp.record(snapshot.record.problems)
        return snapshot

    def _run_record(self) -> RunRecord:
        return RunRecord(
            metrics=self._status.metrics.record(),
            elapsed=self._status.clock.elapsed,
            began=self._status.clock.began,
            machine=schema.machine(self._ranks.size),
            reasons=self._control.reasons,
            set_up=self._draws.record,
            code=self._draws.code(),
            process=self._baseline.process.changes(),
            tuning=self.steering.tuner.record(),
            trackers=self._tracking.records(),
        )

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._saver.fail(error)
