"""Where the running cell is, and what it has done so far. The hooks write it; checkpoints and resumes read it."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._control import advice
from .._control.control import Control
from .._data.iterables import length_of
from .._data.iterator_tracking import TrackedIterator
from .._data.named_iterators import NamedIterators
from .._data.rng import RandomState
from .._source.sites import Scope, Site
from .._state.object_registry import ObjectRegistry
from .._state.objects import kinds
from .frames import Finish, Frame, Loop, Role
from .journal import Journal
from .protocols import Listener, OpenLengths, ReplayHooks, Restored, StatementWatcher
from .roles import Roles, reports_to_its_generator
from .temporary_folders import TemporaryFolders
from .unbinding import Unbinding

_LENGTH_HOLDS = 0.05  # seconds


class Update(NamedTuple):
    """The latest optimizer step that a library took."""

    weight: weakref.ref[torch.Tensor]  # one of those that it changed
    training_loop: int  # how many had been opened


class Trace:
    """Belongs to the training thread. The monitor reads it without a lock, and discards a reading that fails."""

    def __init__(self, cell: Scope, registry: ObjectRegistry, control: Control) -> None:
        self.registry, self.control = registry, control
        self.listener: Listener
        self.replay: ReplayHooks | None = None
        self.watcher: StatementWatcher | None = None
        self.unbinding: Unbinding | None = None
        self.on_training_loop: Callable[[Frame, Loop], None] | None = None  # as it opens, before its first step
        self.on_restored: list[Callable[[Restored], None]] = []

        self.on_library: Callable[[], None] = lambda: None  # at any sign that a library trains
        self.update: Update | None = None
        self.lengths: OpenLengths | None = None  # during a pause
        self.finish = Finish()
        self.rng = RandomState(registry)
        self.loaders = self.rng.loaders
        self.iterators = NamedIterators(self.rng)
        self.iterators.on_error = self._next_failed
        self.journal = Journal(registry, self.rng, self.iterators)
        self.temporary = TemporaryFolders()
        self.roles = Roles(cell, registry.namespace)
        self.frame = Frame(cell, None, None)
        self.step: Loop | None = None  # the open training loop, and its frame
        self.step_frame: Frame | None = None
        self.item: object = None  # drawn for the next pass, and not yet assigned
        self.loss: torch.Tensor | None = None  # what backward() was last called on, for a loop that gives it no name
        self.wants_loss = self.unwinding = self.has_stepped = self.has_said_no_loop = False
        self.has_unknown_lengths = False
        self.unseen_fit = ""  # a library's call that was to do the training, and in which no loop can be seen
        self.has_written_outside = False  # an adapter has seen a write that no restore point can undo
        self.backwards = 0
        self.sends = 0  # to trackers
        self.training_loops = 0  # opened so far
        self.inner_passes = 0.0  # since an outer loop last opened; infinite once one was in the user's code
        self.fetching_since = self.waited = 0.0
        self.unrepeatable: list[str] = []
        self._lengths: dict[Site, tuple[weakref.ref[object], int | None, float]] = {}  # and until when each holds
        self.leaf_sites: set[Site] = set()  # loops over batches, whose variables may be scratch

    @property
    def is_in_a_step(self) -> bool:
        """Whether a loop is open that is known to train."""
        return self.step is not None and not self.step.is_guess

    def release(self) -> None:
        """Compiled code holds the hooks as constants, and the garbage collector does not look inside code."""
        for name in ("listener", "control"):
            vars(self).pop(name, None)
        self.iterators.on_error = self.rng.on_progress = None
        self.frame = Frame(self.frame.stack()[0].scope, None, None)
        self.iterators = self.journal.iterators = NamedIterators(self.rng)
        self.step = self.step_frame = self.replay = self.watcher = self.unbinding = self.item = self.loss = None
        self.lengths = None
        self.on_restored, self.journal.kept_results = [], []

    def cannot_resume(self, why: str) -> None:
        """Said at once, and not at the first checkpoint: by then the user has waited for the work."""
        if why not in self.unrepeatable:
            self.unrepeatable.append(why)
            self.control.tell(advice.not_resumable(self.control.options, why), is_warning=True)

    def begin_stepping(self) -> None:
        if not self.has_stepped:
            self.has_stepped = True
            self.listener.stepping_begins()
            self.control.note_first_step()

    def is_between_steps(self) -> bool:
        step, frame = self.step, self.step_frame
        assert step
        assert frame
        if any(loop.role is Role.INNER for open_frame in self.frame.stack() for loop in open_frame.loops):
            return False
        return self.roles.is_between_steps(step, frame, self.journal.work != step.pass_work)

    def open_entries(self, frame: Frame) -> None:
        """Record the open statement of each frame after all, now that the run may stop under it."""
        for open_frame in frame.stack():
            if open_frame.entry is None and open_frame.site:
                self.journal.begin(open_frame, open_frame.site)

    def enter(self, frame: Frame) -> None:
        """Begin to record a function's statements."""
        assert frame.caller
        self.open_entries(frame.caller)
        if (entry := frame.caller.entry) and entry.random is None:
            entry.random = self.rng.capture()  # its name had promised a call that needs none
        self.journal.enter(frame, next(self.journal.serials))

    def start_loop(self, frame: Frame, loop: Loop, source: Any) -> None:
        """Set up a loop in which the run may stop."""
        site, entry = loop.site, frame.entry
        assert entry
        if site.comprehension:
            loop.first_call = len(entry.calls)
        else:
            if Role.SIDE in (loop.role, loop.role_unless_it_trains):
                self.journal.look(frame, entry, site.all_reads)
            loop.header, frame.entry = entry, None
        self.has_unknown_lengths |= site.is_library and site.kind == "While"
        if site.kind != "While":
            loop.total = self._length_of(site, source)
            if loop.role is not Role.SIDE and type(source) is not range and self.roles.generator_trains(source):
                self.unrepeatable.append(f"the loop on line {site.line} draws from a generator that itself trains")
            loop.draws = TrackedIterator(iterator := iter(source), self.rng)
            if site.is_library and loop.role is Role.STEP and reports_to_its_generator(site, iterator):
                self.cannot_resume(f"the loop of `{frame.scope.name}` hands each step's results back to a generator")
        loop.work, loop.first_entry, loop.handled = self.journal.work, len(frame.entries), sys.exception()
        if loop.role is Role.OUTER:
            self.inner_passes, loop.training_loops_before = 0.0, self.training_loops
        if loop.effects and loop.effects.is_a_librarys:
            self.on_library()
        if loop.role is Role.STEP:
            self.open_training_loop(frame, loop)
        if loop.role is not Role.OUTER:
            self.leaf_sites.add(site)

    def open_training_loop(self, frame: Frame, loop: Loop) -> None:
        loop.ordinal = self.training_loops + 1
        self.step, self.step_frame, self.training_loops = loop, frame, loop.ordinal
        if self.on_training_loop:
            self.on_training_loop(frame, loop)

    def change_role(self, frame: Frame, loop: Loop, role: Role) -> None:
        """Of an outer loop, between two passes."""
        loop.role, frame.quick = role, True
        self.leaf_sites.add(loop.site)
        if role is Role.STEP:
            self.open_training_loop(frame, loop)
            self.begin_stepping()
        if self.watcher:
            self.watcher.loop_opens(frame, loop)

    def count_step(self) -> None:
        self.journal.steps += 1
        self.journal.work += 1

    def promote_open_loops(self) -> None:
        """A training loop has turned up inside them."""
        self.step = self.step_frame = None
        for frame in self.frame.stack():
            frame.quick = False
            for loop in frame.loops:
                loop.role = Role.OUTER if loop.role is not Role.INNER else Role.INNER

    def set_pace(self, frame: Frame) -> None:
        in_quick_call = frame.caller is not None and not frame.serial
        frame.quick = not self.replay and (in_quick_call or any(loop.role is not Role.OUTER for loop in frame.loops))

    def _length_of(self, site: Site, source: object) -> int | None:
        """A loader's takes as long as a short epoch to work out, and only the bar needs it."""
        if not kinds.is_loader(source):
            return length_of(source)
        known, now = self._lengths.get(site), time.monotonic()
        if not (known and known[0]() is source and now < known[2]):
            known = self._lengths[site] = weakref.ref(source), length_of(source), now + _LENGTH_HOLDS
        return known[1]

    def _next_failed(self, draws: TrackedIterator, error: BaseException) -> None:
        """`x, y = next(batches)` at the top of a step is as good as the loop's own draw: the pass has done nothing."""
        loop, frame = self.step, self.frame
        if self.fetching_since and frame.loops and (outer := frame.loops[-1].draws):
            outer.before_failure = outer.before_failure or draws.before_failure  # the loop draws through a wrapper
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
                self.listener.fetch_failed(frame, loop, draws, error)
