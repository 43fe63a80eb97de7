"""One run in a thread of this process: puts its parts together, runs the cell, and ends the run."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType
from typing import Protocol

from .. import _log, _text
from .._attempts.notebooks import digest_of
from .._checkpoint.saver import Saver
from .._checkpoint.setup_draws import SetUpDraws
from .._control import runs
from .._control.cell import Cell, Host
from .._control.changes import Change
from .._control.control import Control
from .._control.options import Options
from .._control.schedule import Schedule
from .._control.status import State
from .._data.worker_signals import protect_earlier_workers
from .._distributed.ddp import DdpState
from .._distributed.ranks import Ranks, SingleRank
from .._health import stacks
from .._metrics.collector import MetricCollector, as_metric
from .._metrics.history import MetricHistory
from .._metrics.taps.reading import TapReader
from .._replay.rebinding import Rebinding
from .._source.blocks import compiling_again
from .._source.sites import Scope
from .._state.object_registry import ObjectRegistry
from .._steering.steering import Steering
from .._store.attempts import OUTPUT
from .._threading.cell_thread import CellThread
from .._tracing.baseline import Baseline, PreviousRun
from .._tracing.fit_frame import FitFrame
from .._tracing.libraries import no_loop
from .._tracing.trace import Trace
from .._tracing.tracer import Tracer
from .._tracing.unbinding import Unbinding
from .._trackers.tracking import Tracking
from .checkpointer import Checkpointer
from .ending import Ending
from .monitor import Monitor
from .pause_guard import is_put_back
from .resume import Finished, Resume
from .safe_points import SafePoints, Stop
from .starting_point import choose_start
from .status_updates import StatusUpdater

_WORTH_COLLECTING = 2**24  # bytes of state


class Adapters(Protocol):
    """Lets frameworks report their loops for the length of a run."""

    def __call__(self, tracer: Tracer) -> AbstractContextManager[object]: ...


class Session:
    """The `Runner` for a thread. It owns the run's parts, and gives each only what that part needs."""

    def __init__(
        self,
        cell: Cell,
        options: Options,
        host: Host,
        adapters: Adapters,
        previous: PreviousRun | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self._cell, self._host, self._adapters = cell, host, adapters
        self._ranks = ranks = ranks or SingleRank()
        self.control = control = Control(options)
        self.registry = ObjectRegistry(host.namespace, options.exclude, skips_frozen=options.skips_frozen)
        self._trace = trace = Trace(Scope("<cell>", cell.tree.body, cell.tree), self.registry, control)
        control.counter, control.previous_run = trace.journal, previous
        trace.wants_loss = not options.track
        trace.loaders.outlive_termination = options.is_isolated or bool(options.command)

        self.history = MetricHistory()
        self.status = StatusUpdater(control, trace, self.history)
        self._collector = MetricCollector(
            self.history, self.registry, options.track, options.best.metric if options.best else ""
        )
        self._tracer = Tracer(trace, host, TapReader(trace, self._collector), has_peers=ranks.size > 1)
        schedule = Schedule(options, keeps_time=ranks.is_rank_zero)
        with compiling_again():
            self.saver = Saver(control, self.history, schedule, digest_of(cell.tree), ranks)
        self.saver.on_abandoned = self.status.show_abandoned
        self._cell_thread = CellThread(control, self._supervise)
        self.thread = self._cell_thread.thread
        self.monitor = Monitor(control, trace, self.status, schedule, self.thread, ranks.rank)
        self._ddp = DdpState(self.registry)
        self._ending = Ending(trace, self.saver, self.status, self.monitor)
        # The training thread makes these, once it knows where the run starts.
        self._baseline: Baseline | None = None
        self._checkpointer: Checkpointer | None = None
        self._safe_points: SafePoints | None = None

    # Requests and questions, from any thread

    @property
    def is_rank_zero(self) -> bool:
        return self._ranks.is_rank_zero

    def start(self) -> None:
        self._cell_thread.start()

    def pause(self) -> None:
        self.control.pause()

    def resume(self) -> None:
        self.control.resume()

    def stop(self) -> None:
        self.control.stop()

    def finish(self) -> None:
        self.control.finish()

    def save(self, folder: Path | None = None, changes: tuple[Change, ...] = ()) -> Callable[[], bool]:
        return self.control.save(folder, changes)

    def interrupt(self) -> None:
        control = self.control
        with control.lock:
            if not control.can_abort:
                control.pause()
            elif control.state is State.running and not self._ending.is_aborted:
                control.stop()
                self._ending.is_aborted = True
                self._cell_thread.raise_in_the_cell(KeyboardInterrupt)

    def force(self) -> None:
        control = self.control
        with control.lock:
            control.is_forced = True
            control.stop()
            if control.state is State.running and control.activity not in ("saving", "ending"):
                self._trace.unwinding = control.is_torn = True
                self._cell_thread.raise_in_the_cell(Stop)
                for worker in self._trace.loaders.workers():
                    worker.kill()

    def leave(self, seconds: float) -> None:
        control, recorder = self.control, self.monitor.recorder

        def excuse_once_saved() -> None:
            if recorder and (control.step == 0 or (control.state is State.paused and not control.save_error)):
                recorder.excuse()

        if recorder:
            recorder.note_leaving()
        control.on_change.append(excuse_once_saved)  # the step may yet end between this call and the kill
        excuse_once_saved()
        control.pause()
        control.wait_for(lambda: control.state is not State.running or control.step == 0, seconds)

    def metrics(self) -> dict[str, list[float]]:
        return self.history.table()

    def where(self) -> str:
        return stacks.describe(stacks.stack_of(self.thread))

    def output_file(self) -> Path | None:
        return self.saver.attempt.folder / OUTPUT if self.saver.attempt else None

    def has_work_to_keep(self) -> bool:
        return self._trace.has_stepped

    def variables_in_use(self) -> dict[str, bool]:
        if (baseline := self._baseline) is None:
            return {}
        own = baseline.own_names
        return {name: is_put_back(name, own) for name in baseline.names | baseline.globals}

    def explain_rebinding(self, names: Collection[str]) -> list[str]:
        if (baseline := self._baseline) is None:
            return []
        rebinding = Rebinding(self._trace, baseline)
        return [rebinding.explain(name, is_put_back=is_put_back(name, baseline.own_names)) for name in names]

    def owns_worker(self, message: str) -> bool:
        return any(f"(pid {pid})" in message for pid in list(self._trace.loaders.worker_ids))

    # The training thread

    def log(self, values: Mapping[str, object]) -> None:
        trace = self._trace
        if trace.replay is None and self.control.state._is_live:
            self._collector.log(self.control.step + bool(trace.step and trace.step.is_inside), values)
            if self._checkpointer:
                self._checkpointer.steering.logged()

    def _chart(self, values: Mapping[str, object]) -> None:
        """What the cell sends to a tracker. The figure of `--best` counts as logged, unless a variable has it."""
        trace, best = self._trace, self.control.options.best
        if trace.replay or trace.unwinding:
            return
        if best and as_metric(value := values.get(best.metric)) is not None:
            frames = trace.frame.stack()
            is_seen_anyway = any(isinstance(one, FitFrame) or best.metric in one.visible() for one in frames)
            if not (is_seen_anyway and best.metric.isidentifier()):
                self.log({best.metric: value})
        self._collector.add_sent(self.control.step + bool(trace.step and trace.step.is_inside), values)

    def _supervise(self) -> None:
        control, state, summary = self.control, State.failed, ""
        try:
            with self._cell_thread.like_the_main_one(), self._host.in_training_thread():
                outcome = self._outcome()
                errors = self._safe_points.errors if self._safe_points else None
                state, summary = self._ending.conclude(outcome, self._checkpointer, errors)
                del outcome, errors  # or their tracebacks would keep the cell's frames until this thread ends
            self._release(state)
        except Exception as error:  # a fault of ours must not leave the run "running" for ever, with its folder locked
            _log.ignored("ending a run")
            control.fail_with(control.error or error)
            state = State.failed
            self.saver.folder.release()
        is_aborted = state is State.stopped and not self._trace.has_stepped
        self._ranks.end(has_failed=control.error is not None or control.is_torn or is_aborted)
        control.enter(state, summary)

    def _outcome(self) -> BaseException | None:
        try:
            try:
                self.monitor.start()
                self._run()
            finally:
                with self.control.lock:
                    self.control.can_abort, self.control.activity = False, "ending"
        except BaseException as error:
            return error
        return None

    def _run(self) -> None:
        runs.current.session = self
        self._ranks.begin(self.control, self._trace, self.saver.schedule)
        ddp = self._ddp.watching() if self._ranks.size > 1 else contextlib.nullcontext()
        tracking = Tracking(self._trace, lambda: self.saver.attempt, self._chart)
        try:
            with self._adapters(self._tracer), ddp, tracking.watching():
                self._run_the_cell(tracking)
        finally:
            self._ranks.leave_the_cell()

    def _run_the_cell(self, tracking: Tracking) -> None:
        control, trace = self.control, self._trace
        draws = self.saver.draws = SetUpDraws(self.registry.namespace, self._host.history, control.options.exclude)
        resume, previous = self._find_the_start(draws, tracking)
        baseline = self._baseline = Baseline(trace.frame.scope, self.registry, previous)
        steering = Steering(trace, baseline, self.saver, self.history, self._collector, self._ranks, self._host.history)
        steering.tuner.note_set_up(draws.feeding(baseline.needed), self._host.history)
        self._checkpointer = Checkpointer(
            trace, baseline, self.saver, self.status, self._ranks, self._ddp, draws, steering, tracking
        )
        trace.listener = self._safe_points = SafePoints(
            trace, baseline, self._checkpointer, self.saver, self.status, self._collector, self.monitor, self._ranks
        )
        trace.unbinding = Unbinding(self.registry, baseline, control)
        protect_earlier_workers([*self.registry.namespace.values(), *(tracked.get() for tracked in baseline.objects)])
        code = self.registry.cell = self._tracer.compile(self._cell)
        if resume is None:
            steering.record_settings()
            self.saver.begin(None, 0)
        tracking.begin(baseline.objects)
        entering = (
            resume.entering(baseline, draws, steering.tuner, self._host.history) if resume else contextlib.nullcontext()
        )
        try:
            with trace.loaders.watching(), entering:
                no_loop.warn_at_the_start(trace)
                self._evaluate(code)
        except Finished:
            pass  # from Python 3.12, `contextlib.suppress` would replace the user's exception group with a copy
        steering.best.tell_if_unseen()
        self._ending.has_only_restored = resume is not None and resume.has_only_restored
        control.value = trace.frame.value if self._cell.shows_value else None
        if unseen := self._collector.unseen:
            control.tell(f"`--track` never saw a number in {_text.names(sorted(unseen))}.", is_warning=True)

    def _evaluate(self, code: CodeType) -> None:
        try:
            self._cell_thread.evaluate(code, self.registry.namespace)
        except Exception as error:
            if not self._trace.replay:
                self._trace.listener.error_leaves(self._trace.frame, None, error)
            raise

    def _find_the_start(self, draws: SetUpDraws, tracking: Tracking) -> tuple[Resume | None, PreviousRun | None]:
        """Also settles which draws of the set-up this run has: a checkpoint's, or this kernel's own."""
        resume, previous = None, None
        # Under torchrun each rank runs its own set-up, which may draw other data on purpose.
        has_one_set_up = self._ranks.size == 1 or bool(self.control.options.ranks)
        if start := choose_start(self.control, self.saver, self._ranks):
            previous = self.control.previous_run if isinstance(self.control.previous_run, PreviousRun) else None
            resume = Resume(
                start, self._cell, self._trace, self.saver, self.status, self.monitor, self._ranks, self._ddp, tracking
            )
            resume.restore_draws(draws, has_one_set_up=has_one_set_up, is_same_kernel=previous is not None)
            resume.prepare_trackers()
        if has_one_set_up and not draws.record and not (resume and resume.is_format_1):
            draws.capture()
        return resume, previous

    def _release(self, state: State) -> None:
        """Keep the metrics and the outcome; drop all that refers to the user's objects."""
        control, trace = self.control, self._trace
        left = self._baseline.previous_run(self.registry, trace.iterators.all()) if self._baseline else None
        control.previous_run = left
        if state is not State.finished:
            kept = [trace.iterators.find(iterator) for iterator, _ in left.iterators] if left else []
            trace.loaders.end_workers(
                [draws.inner() for draws in kept if draws and draws.inner], at_once=state is State.failed
            )
        trace.loaders.bookmarked.clear()
        self.monitor.close()
        self.saver.close(state, self.status.clock.elapsed)
        for part in (self._checkpointer, self._safe_points, self._collector, self.status.progress, self._tracer):
            if part:
                part.release()
        self._baseline = self._checkpointer = self._safe_points = self.registry.cell = self.saver.draws = None
        if state is State.stopped and control.checkpoint and control.checkpoint.size > _WORTH_COLLECTING:
            gc.collect()  # an optimizer and its scheduler refer to each other
