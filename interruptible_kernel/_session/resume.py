"""One resume, from the chosen checkpoint to the first new step.

Some of the cell has to run before it is known whether the checkpoint fits. So all that the way back may change is
copied first, and a refusal puts it back. What is too large to copy is only watched, and named if it has changed.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from .. import _text
from .._checkpoint.reading import well_formed
from .._checkpoint.saver import Saver
from .._checkpoint.schema import Record
from .._checkpoint.setup_draws import SetUpDraws
from .._control.cell import Cell
from .._control.status import Bar, Written
from .._distributed.ddp import DdpState
from .._distributed.ranks import Ranks
from .._errors import BadInput, ResumeRefused, TrainingError
from .._health import resources
from .._metrics.repeated_steps import RepeatedSteps
from .._replay import finished_run
from .._replay.growth import Growth
from .._replay.replay import Refusal, Replay
from .._replay.setup_restore import DrawRestorer
from .._replay.undo import Undo
from .._source.lineage import changed_in_place
from .._source.sites import names_read
from .._state.graph.report import ResumeReport
from .._state.object_registry import ObjectRegistry, maker
from .._state.objects import closures, randomness
from .._state.walk import variable_of
from .._steering.resuming import SetRefused, SettingsResume
from .._steering.tuning import Tuner
from .._store.attempts import METRICS, Attempt, size_of
from .._tracing.baseline import Baseline
from .._tracing.frames import Frame, Loop
from .._tracing.protocols import Restored, Unwind
from .._tracing.trace import Trace
from .._trackers.tracking import Tracking
from . import verdict
from .monitor import Monitor
from .starting_point import StartingPoint
from .status_updates import StatusUpdater
from .verdict import LateEvidence


class Finished(Unwind):
    """The run had finished, and its end state is back."""


class Resume:
    """Leads the replay, and takes over the checkpoint's clock, metrics and attempt on arrival."""

    def __init__(
        self,
        start: StartingPoint,
        cell: Cell,
        trace: Trace,
        saver: Saver,
        status: StatusUpdater,
        monitor: Monitor,
        ranks: Ranks,
        ddp: DdpState,
        tracking: Tracking,
    ) -> None:
        (self._found, self._attempt), self._tracking = start, tracking
        self._cell, self._trace, self._control, self._saver = cell, trace, trace.control, saver
        self._status, self._monitor, self._ranks, self._ddp = status, monitor, ranks, ddp
        self._report, self._evidence = ResumeReport(), LateEvidence(trace.control)
        self._undo = Undo(trace.registry.namespace, resources.memory_bounds()[1] // (3 * ranks.size))
        self._replay: Replay | None = None
        self._baseline: Baseline
        self._has_arrived = self.has_only_restored = False
        self.is_format_1 = self._found.contents["format"] == 1

    def restore_draws(self, draws: SetUpDraws, *, has_one_set_up: bool, is_same_kernel: bool) -> None:
        """Give the notebook what its set-up had drawn when the run began. Call before its objects are tracked."""
        record, namespace = self._found.saved_state.record, self._trace.registry.namespace
        self._report.unedited = draws.unedited(record.code)
        self._report.is_same_python = record.python == closures.PYTHON
        if record.set_up and has_one_set_up:
            with well_formed(self._found.path), torch.inference_mode(False):
                names = names_read([self._cell.tree])
                roots = {name: namespace[name] for name in names & namespace.keys()}
                reached = names | ObjectRegistry(namespace).inspect(roots).globals
                restorer = DrawRestorer(draws, self._report, self._undo, reached)
                restorer.restore(record.set_up, self._found, is_same_kernel=is_same_kernel)

    def prepare_trackers(self) -> None:
        """Call before the set-up's objects are tracked. A notebook that was only renamed goes on in the same runs."""
        found, folder = self._found, self._found.path.parent
        is_a_branch = bool(self._control.options.source) or folder.parent == self._saver.folder.path
        forks = self._ranks.first(self._attempt is None and is_a_branch)
        if self._ranks.rank < found.ranks:
            record, own = (found.loop_end or found.saved_state).record, folder if self._ranks.is_rank_zero else None
            self._tracking.prepare(record.trackers, record.serial, own, forks=forks)

    @contextlib.contextmanager
    def entering(self, baseline: Baseline, draws: SetUpDraws, tuner: Tuner, history: Sequence[str]) -> Iterator[None]:
        """Wraps the execution of the cell. If that ends before the run has arrived, its changes are undone."""
        self._baseline, tuner.on_change = baseline, self._note_an_edit
        record = (self._found.loop_end or self._found.saved_state).record
        self._settings = SettingsResume(tuner, self._trace, baseline, record, self._report)
        if self._found.is_finished:
            # Only what has outlived the run. A list that the set-up has just made may be one that the run shortens.
            namespace = self._trace.registry.namespace
            names = [name for name in baseline.needed - baseline.bound if id(namespace.get(name)) in baseline.inherited]
            self._growth = Growth(self._found.saved_state, namespace, names)
        self._undo.names |= baseline.names | baseline.globals | baseline.assigned_by_functions
        self._undo.keep_all(baseline.objects, changed_in_place([self._cell.tree]))
        try:
            self._check_the_rest_of_the_draw(draws, self._prepare(history))
            yield
            if self._trace.replay:
                self._trace.replay.leave(self._trace.frame)
        except (Unwind, KeyboardInterrupt, Exception) as error:
            if self._has_arrived:
                raise
            if self._replay:
                self._replay.close(is_giving_up=True)
            changed = self._undo.restore() + self._advanced()
            if not isinstance(error, Refusal | Exception):
                raise
            self._refuse(error.error if isinstance(error, Refusal) else error, changed)
        finally:
            if self._replay:
                self._replay.close()
            self._release()

    # What the replay reports

    def check(self) -> None:
        if self._control.wanted == "stop":
            self._trace.unwinding = True
            raise Unwind

    def before_restoring(self, record: Record) -> None:
        try:
            self._settings.before_restoring()
        except SetRefused as error:
            self._trace.unwinding = True
            raise Refusal(error) from None
        self._ddp.restore(record.replicas, self._report.reasons)

    def arrived(self, frame: Frame, loop: Loop | None) -> None:
        found, replay, report, control = self._found, self._replay, self._report, self._control
        assert replay
        self._has_arrived = True
        self._status.show_bars()
        if found.is_finished and loop and not finished_run.is_longer(frame, loop, replay):
            self._restore_the_end()
        replay.close()
        self._tell_the_adapters(frame, report, goes_on=True)
        if self._ranks.is_rank_zero:
            replay.state.restore_logs(frame.stack(), self._baseline)
            if not (report.reasons or found.is_finished or control.options.changes):
                self._compare_repeated_steps()
        self._saver.begin(self._attempt, found.step, self._adopt())
        self._trace.begin_stepping()
        self._status.note_position(frame, 0.0)
        self._status.update()
        self._seed_a_new_rank()
        self._settings.arrive()
        verdict.settle(control, self._ranks, report, found.saved_state.record)
        if self._ranks.is_rank_zero:
            start = "The run had finished, and its loop is now longer. " if found.is_finished else ""
            place = f"{control.status().position} from {_text.path(found.path)}"
            control.tell(f"{start}Resumed at {place}: {report.verdict()}", is_warning=bool(report.reasons))
        self._tracking.arrive()
        self._settings.apply()
        self._release()

    def _prepare(self, history: Sequence[str]) -> list[str]:
        found, trace = self._found, self._trace
        if why := found.saved_state.record.lacks_the_model:
            raise ResumeRefused(f"The checkpoint lacks the model: {why}.")
        if found.is_finished and found.loop_end is None:
            self._restore_the_end()
        saved_state = found.loop_end or found.saved_state
        replay = trace.replay = self._replay = Replay(
            saved_state, trace, self._baseline, self._report, self, self._ranks.size
        )
        replay.redefined = self._cell.redefined
        replay.restore_the_end = self._restore_the_end if found.is_finished else None
        replay.state.restorer.on_lost_graph = self._evidence.lost_graph_reached
        replay.has_been_left = not found.is_finished and saved_state.record.breaking_at is not None
        trace.rng.on_progress = self._show_progress
        for iterator, position in self._baseline.drawn_earlier:
            trace.iterators.inherit(iterator, position)
        self._control.set_activity("catching up")
        return replay.prepare(history)

    def _tell_the_adapters(self, frame: Frame, report: ResumeReport, *, goes_on: bool) -> None:
        found = self._found
        for listener in self._trace.on_restored:
            listener(
                Restored(self._baseline.roots(frame), report, found.path.stat().st_mtime, found.is_finished, goes_on)
            )

    def _release(self) -> None:
        """The checkpoint and the copies are large, and training goes on inside `entering`."""
        self._replay = None
        for name in ("_found", "_undo", "_settings", "_growth"):
            vars(self).pop(name, None)

    def _advanced(self) -> list[str]:
        """The set-up's iterators that the way back has drawn from."""
        drawn = [draws.get() for draws in self._trace.iterators.all() if draws.count > draws.head_start.count]
        return [
            tracked.origin
            for tracked in map(self._trace.registry.of, drawn)
            if tracked and tracked in self._baseline.objects
        ]

    def _refuse(self, error: Exception, changed: list[str]) -> NoReturn:
        path = _text.argument(_text.path(self._found.path))
        advice = (
            f"`%train load {path}` loads the state into objects that fit it, without training; plain "
            "`%%train` starts afresh."
        )
        state = "Nothing was changed."
        if self._found.saved_state.record.lacks_the_model:
            advice = "Plain `%%train` starts afresh."
        if missing := self._missing_from_the_set_up():
            advice = f"The run used {_text.names(missing)}, which this kernel lacks. Run your set-up cells first."
        if changed:
            state = f"Only {_text.names(changed)} changed on the way: run the cell that makes it again."
        if isinstance(error, SetRefused):
            raise BadInput(f"Cannot resume with this `--set`. {error} {state}") from None
        if isinstance(error, ResumeRefused):
            raise ResumeRefused(f"Cannot resume. {error}\n{state} {advice}") from None
        if isinstance(error, TrainingError):
            raise error
        if self._replay and (why := self._replay.explain(error)):
            raise ResumeRefused(f"Cannot resume. {why}\n{state} {advice}") from error
        text = f"The error below came while the resume was returning to step {self._found.step:,}. {state} {advice}"
        self._control.tell(text, is_warning=True)
        raise error

    def _missing_from_the_set_up(self) -> list[str]:
        record = self._found.saved_state.record
        origins = [node["origin"] for node in record.nodes if "origin" in node and not maker(node["origin"])]
        used = {*record.initial, *map(variable_of, origins)} & (self._baseline.names | self._baseline.globals)
        return sorted(used - self._trace.registry.namespace.keys())

    def _check_the_rest_of_the_draw(self, draws: SetUpDraws, restored: list[str]) -> None:
        """The run's own part of a split may be back while the other parts are not."""
        if others := draws.beside(map(variable_of, restored), self._baseline.names | self._baseline.globals):
            text = (
                f"the set-up drew {_text.names(others)} anew, so it may hold rows that were trained on. Give the "
                "set-up a seed"
            )
            if self.is_format_1:
                self._report.notes.append(f"Note that {text}.")
            else:
                self._report.reasons.append(text)

    def _show_progress(self, done: int, total: int) -> None:
        self._status.show_bars(Bar("catching up", done, total))
        self.check()

    def _note_an_edit(self) -> None:
        self._evidence.is_edited = True

    def _compare_repeated_steps(self) -> None:
        self._evidence.is_edited = bool(self._report.edits)
        length = self._found.saved_state.record.metrics.length
        # From an older checkpoint, the first time may have had a pause with an edit, or a set.
        requests = Attempt.read(self._found.path.parent).about.requests_at if self._attempt is None else []
        until = min((step for step in requests if step >= self._found.step), default=math.inf)
        repeats = RepeatedSteps(self._found.path.with_name(METRICS), length, until, self._evidence.repeats_compared)
        self._status.metrics.repeats = repeats if repeats.is_waiting else None

    def _seed_a_new_rank(self) -> None:
        found, rank = self._found, self._ranks.rank
        if rank >= found.ranks and found.has_a_stream_for_each_rank():
            randomness.branch_off(rank)
            self._report.reasons.append("its random state is a new one")
        elif rank >= found.ranks:
            self._report.reasons.append(f"its random state is a copy of rank {found.ranks - 1}'s")

    def _adopt(self) -> Path:
        """Return the checkpoint's file of metrics."""
        found, record = self._found, self._found.saved_state.record
        self._status.metrics.adopt(record.metrics, found.step)
        self._status.go_on_from(record.elapsed, record.began)
        written_at = min(found.path.stat().st_mtime, time.time())
        self._control.checkpoint = Written(found.path, found.step, size_of(found.path), written_at)
        self._monitor.note_step(found.step)
        return found.path.with_name(METRICS)

    def _restore_the_end(self) -> NoReturn:
        found, metrics = self._found, self._status.metrics
        report = ResumeReport(unedited=self._report.unedited, is_same_python=self._report.is_same_python)
        self._has_arrived = self._trace.unwinding = True
        self._settings.before_the_end()
        finished_run.restore_the_end(found.saved_state, self._cell, self._trace, report)
        self._growth.put_back()
        if self._replay:
            self._replay.close()
        self._tell_the_adapters(self._trace.frame.stack()[0], report, goes_on=False)
        metrics.read_from(self._adopt())
        metrics.resumed_at.pop()
        verdict.settle(self._control, self._ranks, report, found.saved_state.record)
        if self._ranks.is_rank_zero:
            self._control.tell(finished_run.describe_the_end(found, report.reasons), is_warning=bool(report.reasons))
            if grown := [path for path in self._growth.paths if path not in self._growth.tables]:
                self._control.tell(f"Kept what has since been added to {_text.names(grown)}.")
            if unused := self._settings.describe_the_end(report):
                self._control.tell(unused, is_warning=True)
        self._tracking.restore_the_end(found.saved_state.record.trackers)
        self.has_only_restored = True
        raise Finished
