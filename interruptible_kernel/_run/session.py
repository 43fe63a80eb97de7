"""One run in a thread of this process: runs the instrumented cell, and acts on requests at its safe points."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import contextvars
import dataclasses
import dis
import gc
import inspect
import threading
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .. import _text
from .._errors import TrainingError
from .._health import stacks
from .._replay.setup_draws import SetUpDraws
from .._source.rewrite import Rewriter
from .._source.sites import Scope, Site
from .._state import fingerprint, kinds
from .._state.marks import Marks
from .._store.attempts import OUTPUT
from .._tracing.pending_graphs import PendingGraphs, holds_a_graph
from . import loaders, registry, thread
from .baseline import Baseline, Leftovers
from .cell import Cell, Host
from .control import Control
from .draws import Draws
from .ending import Ending
from .frames import Frame, Loop, Role
from .loop_hooks import Unwind
from .metrics import Metrics
from .options import Options
from .pausing import Pausing
from .progress import Clock, Progress
from .replicas import Replicas
from .resume import Finished, Resume
from .saver import Saver
from .snapshot import Capture, Snapshot, machine
from .status import State
from .supervisor import Supervisor
from .team import Team
from .tracer import Tracer
from .tracking import Tracking, as_figure

_SLOW_SIDE_LOOP = 0.5  # seconds that a request waits before any loop between steps will do as a safe point
_WORTH_COLLECTING = 2**24  # bytes of state


class Stop(Unwind):
    pass


class Session(Control):
    shares_variables = True

    def __init__(
        self, cell: Cell, options: Options, host: Host, earlier: Leftovers | None = None, team: Team | None = None
    ) -> None:
        super().__init__(options)
        self.cell, self.host, self.leftovers = cell, host, earlier
        self.team = team or Team()
        self.is_spokesman = self.team.is_leader
        self.scope = Scope("<cell>", cell.tree.body, cell.tree)
        self.figures, self.clock, self.progress = Metrics(), Clock(), Progress()
        self.marks = Marks(host.namespace, options.exclude, skips_frozen=options.skips_frozen)
        self.tracer = Tracer(self.scope, self.marks, self)
        self.saver = Saver(self, self.figures, ast.dump(cell.tree), self.team)
        self.thread = threading.Thread(name=f"train-{options.name}", daemon=True, target=self._main)
        self.tracking = Tracking(self.figures, self.marks, options.track)
        self.ending, self.supervisor = Ending(self), Supervisor(self)
        self._pausing, self.replicas = Pausing(self), Replicas(self.marks)
        self._settings, self._context = thread.torch_settings(), contextvars.copy_context()
        self._can_abort, self.is_torn = True, False
        self._is_fresh = False  # whether the newest checkpoint is of this very moment
        self._fresh_error: BaseException | None = None  # the failed fetch at which that checkpoint was taken
        self._unreadable: set[str] = set()
        self._graphs = PendingGraphs()
        self._holds_graphs = self.team.size > 1  # most runs never do, and their periodic checkpoints need not look
        self.began = time.time()  # of the first of the runs that this one continues
        self.baseline: Baseline
        self.draws: SetUpDraws

    def start(self) -> None:
        self.tracer.wants_loss = not self.options.track
        self.tracer.has_peers = self.team.size > 1
        self.tracer.chance.loaders.outlive_termination = self.options.is_apart or bool(self.options.command)
        self.thread.start()

    @property
    def step(self) -> int:
        return self.tracer.journal.steps

    def metrics(self) -> dict[str, list[float]]:
        return self.figures.table()

    def where(self) -> str:
        return stacks.describe(thread.stack_of(self.thread))

    def output_file(self) -> Path | None:
        return self.saver.attempt.folder / OUTPUT if self.saver.attempt else None

    def has_work_to_keep(self) -> bool:
        return self.tracer.has_stepped

    def is_training_thread(self) -> bool:
        return threading.current_thread() is self.thread

    def interrupt(self) -> None:
        with self.lock:
            if not self._can_abort:
                self.pause()
            elif self.state is State.running and not self.wanted:
                self._want("stop")
                thread.raise_in(self.thread, KeyboardInterrupt)

    def force(self) -> None:
        with self.lock:
            self.is_forced = True
            self.stop()
            if self.state is State.running and self.activity not in ("saving", "ending"):
                self.tracer.unwinding = self.is_torn = True
                thread.raise_in(self.thread, Stop)
                for worker in self.tracer.chance.loaders.workers():
                    worker.kill()

    def leave(self, seconds: float) -> None:
        if self.supervisor.recorder:
            self.supervisor.recorder.excuse()
        super().leave(seconds)

    def owns_worker(self, message: str) -> bool:
        return any(f"(pid {pid})" in message for pid in list(self.tracer.chance.loaders.worker_ids))

    def log(self, figures: dict[str, Any]) -> None:
        if self.tracer.replay is None and self.state._is_live:
            step = self.step + bool(self.tracer.step and self.tracer.step.is_inside)
            for name, value in figures.items():
                if (figure := as_figure(value)) is None:
                    raise TrainingError(f"ik.log() takes single numbers, and {name!r} is a {type(value).__name__}.")
                self.figures.queue.append((step, name, figure))
                self.tracking.logged.add(name)
                self.tracking.unseen.discard(name)

    def variables_in_use(self) -> dict[str, bool]:
        return self._pausing.variables_in_use() if hasattr(self, "baseline") else {}

    # What the tracer reports

    def first_step(self) -> None:
        with self.lock:
            self._can_abort = False
        self.set_activity("")

    def step_done(self, frame: Frame, loop: Loop) -> None:
        tracer = self.tracer
        loss, tracer.loss = tracer.loss, None
        tracer.wants_loss = self.tracking.after_step(frame, loop, tracer.journal.steps, loss)
        self.note_step(frame, loop)

    def note_step(self, frame: Frame, loop: Loop) -> None:
        step = self.tracer.journal.steps
        if self.progress.step_loop is None:
            self._prepare_to_save(frame)
        self.progress.step_loop = loop
        self.supervisor.step[0] = step
        if step >= self.saver.due_step:
            self.attention = True

    def pass_done(self, frame: Frame, loop: Loop) -> None:
        self.tracking.after_pass(frame, loop, self.step)

    def safe_point(self, frame: Frame, loop: Loop) -> None:
        if self.tracer.unwinding:
            raise Stop
        if not self._is_safe(frame, loop):
            if self.wanted == "stop" and not self.tracer.has_stepped:
                self._unwind()
            return
        self.attention = self._is_fresh = False
        if (trial := self.options.trial) and self.saver.is_due(self.step):
            self.stop() if self.step >= trial[-1] else self.save()
            self.attention = False
        team, wanted = self.team, set()
        if not team.meet(loop):
            return
        if team.any(self.wanted or self.saves_asked()):
            self.save_now()
            wanted = set(team.gather(self.wanted))
        elif team.any(self.saver.is_due(self.step)) and not team.any(self.save_error) and self.saver.is_free():
            self._save_in_passing()
        stops = "stop" in wanted
        if team.any(self.save_error and not self.is_forced) or ("pause" in wanted and not stops):
            if "pause" not in wanted:
                self.saver.wait()  # for the error that another rank has met
            stops = not self._pausing.hold(frame)
        if stops:
            self._unwind()

    def training_ends(self, frame: Frame, loop: Loop, breaking_at: Site | None) -> None:
        if breaking_at is None:
            self.progress.complete(frame, loop)
        self.ending.note_loop_end(frame, loop, breaking_at)

    def fetch_failed(self, frame: Frame, loop: Loop, undrawn: Draws, error: BaseException) -> None:
        """The weights are between two steps, so the work so far can be kept, unless other ranks have gone on."""
        if (
            self.step == 0
            or self.team.size > 1
            or not self._is_safe(frame, loop)
            or isinstance(error, KeyboardInterrupt)
        ):
            return

        def capture(capture: Capture) -> Snapshot:
            capture.undrawn = undrawn
            snapshot = capture.of_position(repeat_pass=loop.is_inside)
            if undrawn.may_have_used_chance():
                snapshot.record["problems"].append("the failed batch may have used up random numbers")
            return snapshot

        self.progress.update(frame, self.step, self.tracer.waited, self.clock.elapsed)
        self.save_now(capture)
        self._fresh_error = error

    def missing_source(self, code: types.CodeType) -> None:
        has_loop = any(name in ("FOR_ITER", "JUMP_BACKWARD") for name in _operations(code))
        if has_loop and "backward" in code.co_names and code.co_qualname not in self._unreadable:
            self._unreadable.add(code.co_qualname)
            self.tell(
                f"The loops in `{code.co_qualname}` cannot be seen: its source is missing, or has changed since it was "
                "imported. The run cannot stop inside it. Reloading its module cures that.",
                is_warning=True,
            )

    def ask(self, function: Any, *arguments: Any, **keywords: Any) -> str:
        return self.host.ask(function, *arguments, **keywords)

    # Checkpoints and pauses

    def snapshot(
        self, capture: Callable[[Capture], Snapshot] = Capture.of_position, *, defers: bool = False
    ) -> Snapshot:
        with torch.inference_mode(False), torch.no_grad():
            snapshot = capture(Capture(self.tracer, self.marks, self.baseline, defers=defers))
        snapshot.record |= {"metrics": self.figures.record(), "elapsed": self.clock.elapsed, "began": self.began}
        snapshot.record |= {"reasons": self.reasons, "set_up": self.draws.record, "code": self.draws.code()}
        snapshot.record["machine"] = machine(self.team.size)
        if self.team.size > 1 and capture is not Capture.of_end:
            snapshot.record["replicas"] = self.replicas.record(snapshot.record["problems"])
        return snapshot

    def look(self, *, with_curves: bool = True) -> None:
        """Bring the status up to date. Any thread may."""
        tracer, progress = self.tracer, self.progress
        self.figures.drain()
        if tracer.replay is None and not tracer.unwinding:
            waited = tracer.waited + sum(draws.waited for draws in tracer.iterators.all())
            progress.update(tracer.frame, self.step, waited, self.clock.elapsed)
        self.latest = dataclasses.replace(
            self.latest,
            bars=progress.bars,
            rate=progress.rate,
            remaining=progress.remaining,
            waiting_share=progress.waiting_share,
            elapsed=self.clock.elapsed,
            curves=self.figures.curves() if with_curves else self.latest.curves,
            saved_at=tuple(self.figures.saved_at),
            resumed_at=tuple(self.figures.resumed_at),
        )

    def _prepare_to_save(self, frame: Frame) -> None:
        """After the first step the optimizer has its state, so the memory for a copy can be made ready."""
        if self.options.every.steps or self.options.every.seconds:
            tensors = [
                value
                for value, kind, _ in self.marks.reachable(self._pausing.roots(frame))
                if kind is kinds.Kind.TENSOR
            ]
            state = [
                t
                for t in tensors
                if not kinds.is_lazy(t) and t.is_leaf and not getattr(self.marks.of(t), "is_input", False)
            ]
            size = sum(fingerprint.byte_count(tensor) * (1 + (tensor.grad is not None)) for tensor in state)
            if self.saver.has_room_for(size):
                self.saver.staging.reserve(size)
                self.saver.staging.expect(state)

    def _is_safe(self, frame: Frame, loop: Loop) -> bool:
        tracer = self.tracer
        if self.team.size > 1 and loop.role is not Role.STEP:
            return False  # the other ranks need not be in this loop at all
        if loop.role is Role.SIDE:
            if loop.has_lost_items or any(outer.role is Role.INNER for f in frame.stack() for outer in f.loops):
                return False
            is_slow = tracer.has_stepped and self.wanted and time.monotonic() - self.wanted_since > _SLOW_SIDE_LOOP
            if tracer.journal.work == loop.work and not (is_slow and loop.effects and not loop.effects.minor):
                return False
        return self.is_forced or not self._awaits_a_backward_pass(loop)

    def _awaits_a_backward_pass(self, loop: Loop) -> bool:
        tracer = self.tracer
        is_due = self._holds_graphs and self.saver.is_due(self.step)
        if tracer.roles.is_guessing or not (self.wanted or self.saves_asked() or is_due or self.team.size > 1):
            return False

        def reachable() -> Iterator[Any]:
            roots = Capture(tracer, self.marks, self.baseline).carried()
            return (
                value
                for value, _, _ in self.marks.reachable(
                    roots, lambda value: kinds.is_tunable(value) or kinds.is_loader(value)
                )
            )

        if self.team.size > 1:  # every rank has to give the same answer, whenever it was first asked
            has_skipped = loop.may_evaluate and loop.passes > 0 and tracer.backwards == loop.pass_backwards
            return has_skipped and holds_a_graph(reachable())
        is_step = loop.role is Role.STEP
        may_evaluate = loop.role is Role.SIDE or (not is_step and tracer.backwards > 0)
        return self._graphs.must_wait(reachable, is_in_a_step_loop=is_step, may_evaluate=may_evaluate)

    def save_now(self, capture: Callable[[Capture], Snapshot] = Capture.of_position) -> None:
        token, activity = self.saves_asked(), self.activity
        self.set_activity("saving")
        folder, self.move_to = self.move_to, None

        def save() -> None:
            if folder and self.team.is_leader:
                self.saver.move(folder, self.step)
            self.saver.save(self.snapshot(capture), in_background=False)

        self.try_to_save(save)
        self._is_fresh = self.save_error is None
        self.saver.schedule(self.step, 0.0)
        self.set_activity(activity)
        self.saved(token)

    def _save_in_passing(self) -> None:
        started, staging, is_copied = time.monotonic(), self.saver.staging, not self.ending.holds_the_staging()
        if is_copied:
            staging.start_copying()
        is_put_off = False

        def save() -> None:
            nonlocal is_put_off
            snapshot = self.snapshot(defers=self.team.size == 1)
            is_put_off = not self._holds_graphs and any("graph" in node for node in snapshot.record["nodes"])
            if not is_put_off:
                self.saver.save(snapshot, in_background=is_copied)

        self.try_to_save(save)
        staging.forget_head_start()
        if is_put_off:
            self._holds_graphs = self.attention = True
        else:
            self.saver.schedule(self.step, time.monotonic() - started)

    def try_to_save(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self.saver.fail(error)

    def _unwind(self) -> None:
        self.look()
        self.tracer.unwinding = self.attention = True
        raise Stop

    # The thread

    def _main(self) -> None:
        self._context.run(self._supervise)

    def _supervise(self) -> None:
        state, summary = State.failed, ""
        try:
            with self.host.in_thread():
                state, summary = self._conclude(self._outcome())
            self._let_go(state)
        except Exception as error:  # a fault of ours must not leave the run "running" for ever, with its folder locked
            self.fail_with(self.error or error)
            state = State.failed
            self.saver.folder.release()
        self.team.end(
            has_failed=self.error is not None
            or self.is_torn
            or (state is State.stopped and not self.tracer.has_stepped)
        )
        self.enter(state, summary)

    def _outcome(self) -> BaseException | None:
        try:
            try:
                self.supervisor.start()
                self._run()
            finally:
                with self.lock:
                    self._can_abort, self.activity = False, "ending"
        except BaseException as error:
            return error
        return None

    def _conclude(self, outcome: BaseException | None) -> tuple[State, str]:
        self.supervisor.stop()
        self.figures.drain()
        if self.figures.repeats:
            self.figures.repeats.close()
        is_between_steps = outcome is self._fresh_error or (self.tracer.unwinding and not self.is_torn)
        self._fresh_error = None
        return self.ending.conclude(outcome, is_fresh=self._is_fresh and is_between_steps)

    def _run(self) -> None:
        self._settings()
        thread.ignore_interrupts_here()
        registry.current.session = self
        self.team.begin(self)
        replicas = self.replicas.watching() if self.team.size > 1 else contextlib.nullcontext()
        with self.host.adapting(self) as self.tracer.between_statements, thread.allowing_signal_handlers(), replicas:
            self._run_the_cell()

    def _run_the_cell(self) -> None:
        resume = Resume(self)
        self.draws = self.saver.draws = SetUpDraws(self.marks.namespace, self.host.history, self.options.exclude)
        self.baseline = Baseline(self.scope, self.marks, self.leftovers if resume.find() else None)
        self._protect_earlier_workers()
        rewriter = Rewriter(self.scope, self.tracer)
        code = rewriter.link(compile(rewriter.cell(), self.cell.filename, "exec", self.cell.flags, dont_inherit=True))
        self.marks.cell = code
        with self.tracer.chance.loaders.watching(), contextlib.suppress(Finished), resume.entering():
            if not self.tracer.roles.cell_effects.loops:
                self.tell(
                    "No loop can be seen in this cell or in your functions that it calls, so there may be nowhere safe "
                    "to pause. If a library trains from a DataLoader, the run can still stop between its "
                    "batches. Otherwise "
                    "an interrupt ends the cell as usual, and a checkpoint is written when it finishes.",
                    is_warning=True,
                )
            result = eval(code, self.marks.namespace)
            if code.co_flags & inspect.CO_COROUTINE:
                asyncio.run(result)
        self.ending.was_restored = resume.has_only_restored
        self.value = self.tracer.frame.value if self.cell.shows_value else None
        self.settings_after = thread.torch_settings()
        if self.tracking.unseen:
            self.tell(f"`--track` never saw a number in {_text.names(sorted(self.tracking.unseen))}.", is_warning=True)

    def _protect_earlier_workers(self) -> None:
        values = [*self.marks.namespace.values(), *(mark.get() for mark in self.baseline.marks)]
        in_use = [value for value in values if loaders.is_loader_iterator(value)]
        persistent = [loaders.persistent_iterator(value) for value in values if kinds.is_loader(value)]
        for iterator in in_use + persistent:
            with contextlib.suppress(Exception):  # broken already, which the loop itself will report
                loaders.make_deaf(iterator, is_idle=iterator not in in_use)

    def _let_go(self, state: State) -> None:
        """Keep the figures and the outcome; drop all that refers to the user's objects."""
        tracer = self.tracer
        self.leftovers = None
        if hasattr(self, "baseline"):
            self.leftovers = self.baseline.leftovers(self.marks, tracer.iterators.all())
            del self.baseline
        if state is not State.finished:
            kept = [iterator for iterator, _ in self.leftovers.iterators] if self.leftovers else []
            spared = [draws.inner() for iterator in kept if (draws := tracer.iterators.find(iterator))]
            tracer.chance.loaders.end_workers(spared, at_once=state is State.failed)
        self.supervisor.close()
        self.saver.close()
        self.tracking.release()
        self._graphs.release()
        self.marks.cell = self.saver.draws = None
        vars(self).pop("draws", None)
        self.progress.release()
        tracer.release()
        if state is State.stopped and (self.checkpoint.size if self.checkpoint else 0) > _WORTH_COLLECTING:
            gc.collect()  # an optimizer and its scheduler refer to each other


def _operations(code: types.CodeType) -> set[str]:
    return {step.opname for step in dis.get_instructions(code)}
