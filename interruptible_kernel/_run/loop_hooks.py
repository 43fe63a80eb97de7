"""The tracer's hooks for loops, and the state that all of its hooks share: which frames and loops are open.

They tell the listener of steps and safe points. During a resume they ask the replay instead.
"""

from __future__ import annotations

import sys
import time
import types
from typing import TYPE_CHECKING, Any, Protocol

import torch

from .._source.sites import Scope, Site
from .._state.marks import Marks
from .chance import Chance
from .draws import Draws, NamedIterators, length_of
from .frames import Frame, Loop, Role
from .journal import Journal
from .roles import Roles
from .temporary import TemporaryFolders

if TYPE_CHECKING:
    from .replay import Replay

_INNER, _STEP, _OUTER, _SIDE = Role.INNER, Role.STEP, Role.OUTER, Role.SIDE
_now = time.perf_counter


class Unwind(BaseException):
    """Leaves the user's code. No `except` of theirs catches it; `finally` and `with` do their work."""


class Listener(Protocol):
    attention: bool

    def first_step(self) -> None: ...
    def step_done(self, frame: Frame, loop: Loop) -> None: ...
    def pass_done(self, frame: Frame, loop: Loop) -> None: ...
    def safe_point(self, frame: Frame, loop: Loop) -> None: ...
    def training_ends(self, frame: Frame, loop: Loop, breaking_at: Site | None) -> None: ...
    def fetch_failed(self, frame: Frame, loop: Loop, undrawn: Draws, error: BaseException) -> None: ...
    def missing_source(self, code: types.CodeType) -> None: ...
    def ask(self, function: Any, *arguments: Any, **keywords: Any) -> str: ...


class LoopHooks:
    def __init__(self, cell: Scope, marks: Marks, listener: Listener) -> None:
        self.chance = Chance(marks)
        self.iterators = NamedIterators(self.chance)
        self.iterators.on_error = self._next_failed
        self.journal = Journal(marks, self.chance, self.iterators)
        self.temporary = TemporaryFolders()
        self.roles = Roles(cell, marks.namespace)
        self.frame = Frame(cell, None, None)
        self.step: Loop | None = None  # the open training loop, and its frame
        self.step_frame: Frame | None = None
        self.replay: Replay | None = None
        self.unwinding = False
        self.has_stepped = False
        self.backwards = 0
        self.training_loops = 0  # opened so far
        self.fetching_since = 0.0
        self.waited = 0.0
        self.unrepeatable: list[str] = []
        self.leaf_sites: set[Site] = set()  # loops over batches, whose variables may be scratch
        self._listener = listener
        self._item: Any = None
        self._finished: dict[Site, Loop] = {}

    def release(self) -> None:
        # Compiled code holds the tracer as a constant, and the garbage collector does not look inside code.
        del self._listener
        self.iterators.on_error = None
        self.chance.on_progress = lambda done, total: None
        self.frame = Frame(self.frame.stack()[0].scope, None, None)
        self.iterators = NamedIterators(self.chance)
        self.journal.iterators = self.iterators
        self.step = self.step_frame = self.replay = self._item = None
        self._finished = {}

    def _is_between_steps(self) -> bool:
        step, frame = self.step, self.step_frame
        assert step
        assert frame
        if any(loop.role is _INNER for open_frame in self.frame.stack() for loop in open_frame.loops):
            return False
        return self.roles.is_between_steps(step, frame, self.journal.work != step.pass_work)

    def _open_entries(self, frame: Frame) -> None:
        """Record the open statement of each frame after all, now that the run may stop under it."""
        for open_frame in frame.stack():
            if open_frame.entry is None and open_frame.site:
                self.journal.begin(open_frame, open_frame.site)

    def open(self, site: Site, source: Any) -> Loop:
        frame, loop = self.frame, Loop(site, _INNER)
        if not frame.quick:
            self.journal.methods.stop()
        if self.replay:
            self.replay.open(frame, loop, source)
        elif self.unwinding or not self._give_role(frame, loop, source):
            loop.iterator = None if site.kind == "While" else iter(source)
        else:
            self._open_entries(frame)
            self.start(frame, loop, source)
        frame.loops.append(loop)
        if loop.role is not _OUTER and not self.replay:
            frame.quick = True
        return loop

    def start(self, frame: Frame, loop: Loop, source: Any) -> None:
        """Set up a loop in which the run may stop."""
        site, entry = loop.site, frame.entry
        assert entry
        if site.comprehension:
            loop.first_call = len(entry.calls)
        else:
            if loop.role is _SIDE:
                self.journal.look(frame, entry, site.all_reads)
            loop.header, frame.entry = entry, None
        if site.kind != "While":
            loop.total = length_of(source)
            if loop.role is not _SIDE and self.roles.generator_trains(source):
                self.unrepeatable.append(f"the loop on line {site.line} draws from a generator that itself trains")
            loop.draws = Draws(iter(source), self.chance)
        loop.work, loop.first_entry, loop.handled = self.journal.work, len(frame.entries), sys.exception()
        if loop.role is _STEP:
            self.open_training_loop(frame, loop)
        if loop.role is not _OUTER:
            self.leaf_sites.add(site)

    def open_training_loop(self, frame: Frame, loop: Loop) -> None:
        loop.ordinal = self.training_loops + 1
        self.step, self.step_frame, self.training_loops = loop, frame, loop.ordinal

    def more(self, site: Site) -> bool:
        """On every step, so it makes few calls of its own."""
        frame = self.frame
        loop = frame.loops[-1]
        while loop.site is not site:
            self._close(frame)
            loop = frame.loops[-1]
        if loop.role is _INNER:
            if loop.iterator is not None:
                for self._item in loop.iterator:
                    return True
                return False
            return True
        if self.replay and (answer := self.replay.more(frame, loop)) is not None:
            return answer
        if loop.is_inside:
            self._end_pass(frame, loop)
        if self._listener.attention:
            self._listener.safe_point(frame, loop)
        if loop.draws is None:
            frame.site = site
        else:
            started = self.fetching_since = _now()
            try:
                self._item = loop.draws.draw()
            except BaseException as error:
                self.waited, self.fetching_since = self.waited + _now() - started, 0.0
                if not isinstance(error, StopIteration):
                    self._listener.fetch_failed(frame, loop, loop.draws, error)
                    raise
                self._exhausted(frame, loop)
                return False
            self.waited, self.fetching_since = self.waited + _now() - started, 0.0
        journal = self.journal
        loop.passes += 1
        loop.is_inside = True
        loop.pass_id, loop.pass_work, loop.pass_backwards = next(journal.serials), journal.work, self.backwards
        if not self.has_stepped and loop.role is _STEP:
            self.has_stepped = True
            self._listener.first_step()
        return True

    def has_item(self) -> bool:
        return self.replay is None or self.replay.has_item(self.frame)

    def put(self, item: Any) -> None:
        self._item = item

    def take(self) -> Any:
        item, self._item = self._item, None
        return item

    def is_inside(self) -> bool:
        """Whether a pass is being re-entered, so that its condition has been met already."""
        return self.replay is not None and self.replay.is_inside(self.frame)

    def tested(self, value: Any) -> bool:
        passed, loop = bool(value), self.frame.loops[-1]
        if not passed and loop.role is not _INNER:
            loop.passes, loop.is_inside = loop.passes - 1, False
            self._exhausted(self.frame, loop)
        return passed

    def close(self, site: Site) -> None:
        frame = self.frame
        while frame.loops and site.holds(frame.loops[-1].site):
            self._close(frame)

    def count_step(self) -> None:
        self.journal.steps += 1
        self.journal.work += 1

    def promote_open_loops(self) -> None:
        """A training loop has turned up inside them."""
        self.step = self.step_frame = None
        for frame in self.frame.stack():
            frame.quick = False
            for loop in frame.loops:
                loop.role = _OUTER if loop.role is not _INNER else _INNER

    def _give_role(self, frame: Frame, loop: Loop, source: Any) -> bool:
        step = self.step
        if step is None:
            if frame.quick and not (
                frame.loops and frame.loops[-1].role is _SIDE and self.roles.holds_more(loop.site, frame)
            ):
                return False
        elif (frame.loops and frame.loops[-1].role is _INNER) or not self.roles.needs_a_look(loop.site, frame, step):
            return False
        self.roles.classify(loop, frame, source, step)
        if step and not self.roles.outranks(loop, step):
            evaluates = loop.role is _SIDE and (loop.over_loader or not torch.is_grad_enabled())
            loop.role = _SIDE if evaluates and self._is_between_steps() else _INNER
        if loop.role in (_STEP, _OUTER):
            self.promote_open_loops()
        return loop.role is not _INNER

    def _next_failed(self, draws: Draws, error: BaseException) -> None:
        """`x, y = next(batches)` at the top of a step is as good as the loop's own draw: the pass has done nothing."""
        loop, frame = self.step, self.frame
        if (
            loop
            and frame is self.step_frame
            and frame.site
            and loop.is_inside
            and frame.loops[-1] is loop
            and not self.replay
        ):
            earlier = frame.scope.sites[loop.site.index + 1 : frame.site.index]
            if all(site.kind == "Try" or site.text.endswith((".zero_grad()", ".train()")) for site in earlier):
                self._listener.fetch_failed(frame, loop, draws, error)

    def _end_pass(self, frame: Frame, loop: Loop) -> None:
        loop.is_inside = False
        if loop.site.comprehension:
            if frame.entry:
                del frame.entry.calls[loop.first_call :]
        elif frame.entry or loop.role is not _STEP or len(frame.entries) != loop.first_entry + loop.kept_entries:
            self.journal.end_pass(frame, loop)
            loop.kept_entries = len(frame.entries) - loop.first_entry
        if loop.role is _OUTER:
            self._listener.pass_done(frame, loop)
        elif loop.role is _STEP and not (
            loop.may_evaluate and loop.over_loader and self.backwards == loop.pass_backwards
        ):
            self.count_step()
            self._listener.step_done(frame, loop)

    def _exhausted(self, frame: Frame, loop: Loop) -> None:
        if self._is_outermost_training_loop(loop) and not self.replay:
            self._listener.training_ends(frame, loop, None)
        loop.has_ended = True
        if not loop.site.comprehension:
            self._close(frame)  # the `else` block is outside the loop

    def _breaking(self, frame: Frame, site: Site) -> None:
        loop = frame.loops[-1]
        if loop.role is not _INNER and loop.is_inside and self.journal.work != loop.pass_work:
            self._end_pass(frame, loop)
        if self._is_outermost_training_loop(loop):
            self._listener.training_ends(frame, loop, site)

    def _is_outermost_training_loop(self, loop: Loop) -> bool:
        outermost = next(open_loop for frame in self.frame.stack() for open_loop in frame.loops)
        return loop is outermost and loop.role in (_STEP, _OUTER) and not self.unwinding

    def _close(self, frame: Frame) -> None:
        loop = frame.loops[-1]
        if loop.role is not _INNER:
            is_returning = sys.exception() is loop.handled and self.journal.work != loop.pass_work
            if loop.is_inside and is_returning and not self.replay:
                self._end_pass(frame, loop)
            if loop is self.step:
                self.step = self.step_frame = None
            if not loop.site.comprehension and not self.unwinding:
                self.journal.end_loop(frame, loop)
            loop.draws = None
        frame.loops.pop()
        self.set_pace(frame)

    def set_pace(self, frame: Frame) -> None:
        in_quick_call = frame.caller is not None and not frame.serial
        frame.quick = not self.replay and (in_quick_call or any(loop.role is not _OUTER for loop in frame.loops))
