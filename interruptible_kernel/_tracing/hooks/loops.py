"""The hooks for `for` and `while` loops. During a resume they ask the replay instead."""

from __future__ import annotations

import math
import sys
import time
from typing import Any

import torch

from ..._data.iterables import as_it_stands
from ..._source.sites import Site
from ..endings import finishing, ranges
from ..frames import Frame, Loop, Role
from ..libraries import lengths, library_loops
from ..trace import Trace

# Looking a member up on an enum is slow, and `more` runs on every step.
_INNER, _STEP, _OUTER, _SIDE = Role.INNER, Role.STEP, Role.OUTER, Role.SIDE
_NO_LOADER = frozenset({range, list, tuple, type(None)})
_now = time.perf_counter


class LoopHooks:
    """Gives each loop its role, draws its items, and reports steps and safe points."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def open(self, site: Site, source: Any) -> Loop:
        trace = self._trace
        frame, loop = trace.frame, Loop(site, _INNER)
        if not frame.quick:
            trace.journal.methods.stop()
        if trace.replay:
            trace.replay.open(frame, loop, source)
        elif trace.unwinding or not self._give_role(frame, loop, source):
            loop.iterator = None if site.kind == "While" else as_it_stands(iter(source))
            if (entry := frame.entry) and entry.site is site and entry.is_early and not site.comprehension:
                # As in a loop that freezes weights: the lines below it may build on what its body does.
                entry.whole = True
                trace.journal.look(frame, entry, site.all_reads)
        else:
            trace.open_entries(frame)
            trace.start_loop(frame, loop, source)
        if loop.draws:
            loop.is_over_phases = loop.role is not _STEP and finishing.is_over_phases(site, source)
            ranges.note_source(loop, source)
        if trace.watcher and not trace.replay and (loop.role is _STEP or not (frame.quick or loop.role is _OUTER)):
            trace.watcher.loop_opens(frame, loop)
        frame.loops.append(loop)
        if loop.role is not _OUTER and not trace.replay:
            frame.quick = True
        return loop

    def more(self, site: Site) -> bool:
        """On every step, so it makes few calls of its own."""
        trace = self._trace
        frame = trace.frame
        loop = frame.loops[-1]
        while loop.site is not site:
            self.close_innermost(frame)
            loop = frame.loops[-1]
        if loop.role is _INNER:
            if loop.iterator is not None:
                for trace.item in loop.iterator:
                    return True
                return False
            return True
        if trace.replay and (answer := trace.replay.more(frame, loop)) is not None:
            return answer
        if loop.is_inside:
            self._end_pass(frame, loop)
        if trace.control.attention and self._is_left(frame, loop):
            return False
        if loop.draws is None:
            frame.site = site
        else:
            started = trace.fetching_since = _now()
            try:
                trace.item = loop.draws.draw()
            except BaseException as error:
                trace.waited, trace.fetching_since = trace.waited + _now() - started, 0.0
                if not isinstance(error, StopIteration):
                    trace.listener.fetch_failed(frame, loop, loop.draws, error)
                    raise
                self._exhausted(frame, loop)
                return False
            trace.waited, trace.fetching_since = trace.waited + _now() - started, 0.0
        journal = trace.journal
        loop.passes += 1
        loop.is_inside = True
        loop.pass_id, loop.pass_work, loop.pass_backwards = next(journal.serials), journal.work, trace.backwards
        if not trace.has_stepped and _STEP in (loop.role, loop.role_unless_it_trains):
            trace.begin_stepping()
        return True

    def run_out(self, frame: Frame, loop: Loop) -> None:
        """In place of `more`, when a draw that it did not make has found the end."""
        self._end_pass(frame, loop)
        self._exhausted(frame, loop)

    def has_run_out(self, site: Site) -> bool:
        """Whether the loop's `else` block runs."""
        loops = self._trace.frame.loops
        return not (loops and loops[-1].site is site and loops[-1].is_cut)

    def has_item(self) -> bool:
        trace = self._trace
        return trace.replay is None or trace.replay.has_item(trace.frame)

    def take(self) -> Any:
        trace = self._trace
        item, trace.item = trace.item, None
        return item

    def is_inside(self) -> bool:
        """Whether a pass is being re-entered, so that its condition has been met already."""
        trace = self._trace
        return trace.replay is not None and trace.replay.is_inside(trace.frame)

    def tested(self, value: object) -> bool:
        trace = self._trace
        passed, loop = bool(value), trace.frame.loops[-1]
        if not passed and loop.role is not _INNER:
            loop.passes, loop.is_inside = loop.passes - 1, False
            self._exhausted(trace.frame, loop)
        return passed

    def close(self, site: Site) -> None:
        frame = self._trace.frame
        while frame.loops and site.holds(frame.loops[-1].site):
            self.close_innermost(frame)

    def _is_left(self, frame: Frame, loop: Loop) -> bool:
        trace = self._trace
        trace.listener.safe_point(frame, loop)
        loop.has_ended = finishing.leaves(trace, frame, loop)
        if loop.has_ended and self._is_outermost_training_loop(loop):
            trace.listener.fit_ends(frame, loop)
        return loop.has_ended

    def _give_role(self, frame: Frame, loop: Loop, source: object) -> bool:
        trace = self._trace
        step = trace.step
        if step is None:
            if frame.quick and not (
                frame.loops and frame.loops[-1].role is _SIDE and trace.roles.holds_more(loop.site, frame)
            ):
                return False
        elif self._is_part_of_the_step(frame, loop.site, source, step):
            return False
        trace.roles.classify(loop, frame, source, step)
        if step and not trace.roles.outranks(loop, step):
            evaluates = loop.role is _SIDE and (loop.over_loader or not torch.is_grad_enabled())
            loop.role = _SIDE if evaluates and trace.is_between_steps() else _INNER
        if loop.role in (_STEP, _OUTER):
            trace.promote_open_loops()
        return loop.role is not _INNER

    def _is_part_of_the_step(self, frame: Frame, site: Site, source: object, step: Loop) -> bool:
        """What can be told quickly, since it is asked on every step."""
        roles = self._trace.roles
        if (frame.loops and frame.loops[-1].role is _INNER) or not roles.needs_a_look(site, frame, step):
            return True
        return type(source) in _NO_LOADER and torch.is_grad_enabled() and not roles.may_train(site, frame)

    def _end_pass(self, frame: Frame, loop: Loop) -> None:
        trace = self._trace
        loop.is_inside = False
        if loop.site.comprehension:
            if frame.entry:
                del frame.entry.calls[loop.first_call :]
        elif frame.entry or loop.role is not _STEP or len(frame.entries) != loop.first_entry + loop.kept_entries:
            trace.journal.end_pass(frame, loop)
            loop.kept_entries = len(frame.entries) - loop.first_entry
        if loop.role is _OUTER and loop.role_unless_it_trains:
            role, loop.role_unless_it_trains = loop.role_unless_it_trains, None
            if loop.training_loops_before == trace.training_loops and loop.pass_backwards == trace.backwards:
                trace.change_role(frame, loop, role)
        if trace.has_unknown_lengths or (loop.role is _OUTER and frame.scope.is_library):
            trace.has_unknown_lengths = lengths.estimate(frame)
        if loop.role is _OUTER:
            trace.listener.pass_done(frame, loop)
            if frame.scope.is_library and library_loops.has_short_passes(trace, loop):
                library_loops.make_it_the_step(trace, frame, loop)
        elif frame.scope.is_library and not library_loops.has_made_a_step(trace, frame, loop):
            trace.journal.work += library_loops.runs_a_model(loop)
            loop.passes -= loop.role is _STEP and loop.draws is None  # so that its bar counts batches
        elif loop.role is _STEP and not (
            loop.may_evaluate and loop.over_loader and trace.backwards == loop.pass_backwards
        ):
            trace.count_step()
            trace.listener.step_done(frame, loop)

    def _exhausted(self, frame: Frame, loop: Loop) -> None:
        trace = self._trace
        if self._is_outermost_training_loop(loop) and not trace.replay:
            trace.listener.training_ends(frame, loop, None)
        loop.has_ended = True
        if not loop.site.comprehension:
            self.close_innermost(frame)  # the `else` block is outside the loop

    def breaking(self, frame: Frame, site: Site) -> None:
        trace = self._trace
        loop = frame.loops[-1]
        if loop.role is not _INNER and loop.is_inside and trace.journal.work != loop.pass_work:
            self._end_pass(frame, loop)
        if self._is_outermost_training_loop(loop) and not loop.is_cut:
            trace.listener.training_ends(frame, loop, site)

    def _is_outermost_training_loop(self, loop: Loop) -> bool:
        trace = self._trace
        outermost = next(open_loop for frame in trace.frame.stack() for open_loop in frame.loops)
        return loop is outermost and loop.role in (_STEP, _OUTER) and not trace.unwinding

    def close_innermost(self, frame: Frame) -> None:
        trace = self._trace
        loop = frame.loops[-1]
        if loop.role is not _INNER:
            if loop.untracked:
                loop.passes, loop.untracked = loop.passes + loop.untracked.count(), None
            error = sys.exception()
            if error is not loop.handled and isinstance(error, Exception) and not (trace.replay or loop.has_ended):
                trace.listener.error_leaves(frame, loop, error)
            is_returning = error is loop.handled and trace.journal.work != loop.pass_work
            if loop.is_inside and is_returning and not trace.replay:
                self._end_pass(frame, loop)
            if loop is trace.step:
                trace.step = trace.step_frame = None
                if trace.watcher:
                    trace.watcher.release()
            if not loop.site.comprehension and not trace.unwinding:
                trace.journal.end_loop(frame, loop)
            loop.draws = None
            trace.inner_passes += loop.passes if frame.scope.is_library else math.inf
        frame.loops.pop()
        trace.set_pace(frame)
