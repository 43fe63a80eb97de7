"""The hooks that instrumented code calls: see `_source.rewrite`. They run in the training thread only.

They keep the stack of open frames and loops, feed the journal, and tell the listener of steps and safe points.
During a resume they ask the replay instead. The hooks inside a step run for every statement and call, so their
first lines are a fast path.
"""

from __future__ import annotations

import builtins
import functools
import getpass
import itertools
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import torch

from .._source.sites import Scope, Site
from .._source.twins import Twins
from .._state.kinds import functions_of
from .._state.marks import Marks
from .chance import Chance
from .draws import Draws, NamedIterators, length_of
from .frames import Call, Frame, Loop, Role
from .journal import Journal
from .roles import Roles
from .temporary import TemporaryFolders

if TYPE_CHECKING:
    from .replay import Replay

_FUNCTION, _METHOD, _BUILTIN = types.FunctionType, types.MethodType, types.BuiltinFunctionType
_MODULE_API = frozenset(dir(torch.nn.Module)) - {"forward", "__call__"} | {"append", "extend", "insert", "items"}
_INNER, _STEP, _OUTER, _SIDE = Role.INNER, Role.STEP, Role.OUTER, Role.SIDE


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


class Tracer:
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
        self.loss: Any = None  # what backward() was last called on, for a loop that gives it no name
        self.wants_loss = False
        self.fetching_since = 0.0
        self.waited = 0.0
        self.unrepeatable: list[str] = []
        self.leaf_sites: set[Site] = set()  # loops over batches, whose variables may be scratch
        self.between_statements: Callable[[], None] = lambda: None
        self._listener = listener
        self._twins = Twins(self, listener.missing_source)
        self._item: Any = None
        self._left_alone: set[object] = set()  # libraries' functions that steps call
        self._finished: dict[Site, Loop] = {}

    def release(self) -> None:
        self.frame = Frame(self.frame.stack()[0].scope, None, None)
        self.iterators = NamedIterators(self.chance)
        self.journal.iterators = self.iterators
        self.step = self.step_frame = self.replay = self.loss = self._item = None
        self._left_alone = set()
        self._finished, self.between_statements = {}, lambda: None

    # Statements

    def at(self, site: Site) -> bool:
        frame = self.frame
        frame.site = site
        if frame.quick and frame.entry is None and not site.notable:
            return True
        if frame.python is None:
            frame.python = sys._getframe(1)
        while frame.loops and frame.loops[-1].site.comprehension:  # left by an exception, or by any()
            self._close(frame)
        self.between_statements()
        if self.replay:
            return self.replay.at(frame, site)
        self.journal.end(frame)
        if site.kind == "Break":
            self._breaking(frame, site)
        elif not self.unwinding and (not frame.quick or (site.notable and self._records_builders(frame))):
            self.journal.begin(frame, site)
        return True

    def decided(self, site: Site) -> bool:
        return self.replay is not None and self.replay.decided(self.frame, site)

    def branch(self, site: Site) -> bool:
        assert self.frame.script
        return self.frame.script.arm_ahead(site) == "body"

    def attempted(self, site: Site) -> None:
        if self.replay:
            self.replay.attempted(self.frame, site)

    def catches(self, site: Site, caught: Any) -> Any:
        if isinstance(error := sys.exception(), Unwind):
            return type(error) if getattr(error, "handler", None) is site else ()
        return caught

    def forgiven(self) -> Any:
        return Exception if self.replay and self.replay.forgives(self.frame) else ()

    def result(self, value: Any) -> Any:
        self.frame.value = value
        return value

    # Calls

    def call(self, callee: Any) -> Any:
        cls = type(callee)
        if (callee.__func__ if cls is _METHOD else callee if cls is _FUNCTION else cls) in self._left_alone:
            return callee
        if cls is _BUILTIN:
            return (
                callee
                if callee is not iter and callee is not time.sleep and callee is not builtins.input
                else self._stand_in(callee)
            )
        if isinstance(callee, torch.nn.Module):
            self.journal.work += self.frame.quick or next(callee.parameters(), None) is not None
            return callee
        if cls is _METHOD:
            if isinstance(callee.__self__, torch.nn.Module) and callee.__name__ not in _MODULE_API:
                self.journal.work += (
                    self.frame.quick or callee.__name__ == "forward" or self._twins.of(callee) is callee
                )
            elif callee == builtins.input or callee == getpass.getpass:
                return self._stand_in(callee)
        if issubclass(cls, type):
            if callee is tempfile.TemporaryDirectory and self.frame.entry:
                return functools.partial(self.temporary.make, self.frame.entry.serial)
            trains = not self.frame.quick and self.roles.of_callable(callee).trains
            return self._twins.constructor(callee) if trains else callee
        if self.frame.quick and not self._is_worth_entering(callee):
            function = callee.__func__ if cls is _METHOD else callee
            if (
                type(function) is _FUNCTION
                and not any(functions_of(function))
                and not isinstance(getattr(callee, "__self__", None), torch.nn.Module)
            ):
                self._left_alone = {function} if len(self._left_alone) > 1000 else self._left_alone | {function}
            return callee
        return self._twins.of(callee)

    def backward(self, callee: Any) -> Any:
        self.backwards += 1
        self.journal.work += 1
        if self.wants_loss and isinstance(loss := getattr(callee, "__self__", None), torch.Tensor):
            self.loss = loss.detach()
        elif self.wants_loss and type(callee) is _METHOD:
            return functools.partial(self._backward_through, self.call(callee))
        return callee

    def _backward_through(self, backward: Any, *arguments: Any, **keywords: Any) -> Any:
        """As in `accelerator.backward(loss)`."""
        self.loss = arguments[0].detach() if arguments and isinstance(arguments[0], torch.Tensor) else None
        return backward(*arguments, **keywords)

    def counted(self, value: Any) -> Any:
        return self.iterators.counted(value) if hasattr(type(value), "__next__") else value

    def enter(self, scope: Scope) -> bool:
        caller = self.frame
        if self.replay and self.replay.has_result(caller, scope):
            return True
        self.push(Frame(scope, sys._getframe(1), caller))
        return False

    def push(self, frame: Frame) -> None:
        caller, self.frame = self.frame, frame
        frame.work = self.journal.work
        if self.replay:
            self.replay.enter(frame)
        elif self.unwinding or (caller.quick and not self._may_stop_in(frame)):
            frame.quick = True
        else:
            self._open_entries(caller)
            self.journal.enter(frame, next(self.journal.serials))

    def recorded(self) -> Any:
        assert self.frame.entry
        return self.frame.entry.calls[-1].value

    def leave(self) -> None:
        frame = self.frame
        while frame.python is not sys._getframe(1) and frame.caller:  # only after a forced stop
            frame = frame.caller
        self.pop(frame)

    def pop(self, frame: Frame) -> None:
        while frame.loops:
            self._close(frame)
        assert frame.caller
        self.frame = caller = frame.caller
        if frame.serial:
            self.journal.leave(frame)
        if caller.entry:
            worked = self.journal.work != frame.work
            caller.entry.calls.append(Call(frame.scope.name, worked, frame.value if worked else None))
        frame.python = None
        if frame.script and self.replay and sys.exception() is None:
            self.replay.lose_the_way(frame)

    def _stand_in(self, callee: Any) -> Any:
        if callee is iter:
            return self.iterators.start
        return _sleep if callee is time.sleep else functools.partial(self._listener.ask, callee)

    def _is_worth_entering(self, callee: Any) -> bool:
        effects = self.roles.of_callable(callee)
        if effects.watched or (effects.backward and self.wants_loss):
            return True
        if not effects.loops:
            return False
        if self.step is None or self.step.is_guess:
            return effects.has_training_loop or effects.evaluates
        return not effects.trains and (effects.evaluates or not torch.is_grad_enabled())

    def _may_stop_in(self, frame: Frame) -> bool:
        """For a function called from a loop whose statements are not recorded."""
        if not any(site.is_loop for site in frame.scope.sites):
            return False
        return self.step is None or self.step.is_guess or self._is_between_steps()

    def _is_between_steps(self) -> bool:
        step, frame = self.step, self.step_frame
        assert step
        assert frame
        if any(loop.role is _INNER for open_frame in self.frame.stack() for loop in open_frame.loops):
            return False
        return self.roles.is_between_steps(step, frame, self.journal.work != step.pass_work)

    def _records_builders(self, frame: Frame) -> bool:
        return frame is self.step_frame and frame.loops[-1] is self.step

    def _open_entries(self, frame: Frame) -> None:
        """Record the open statement of each frame after all, now that the run may stop under it."""
        for open_frame in frame.stack():
            if open_frame.entry is None and open_frame.site:
                self.journal.begin(open_frame, open_frame.site)

    # Loops

    def open(self, site: Site, source: Any) -> Loop:
        frame, loop = self.frame, Loop(site, _INNER)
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
            self.step, self.step_frame = loop, frame
        if loop.role is not _OUTER:
            self.leaf_sites.add(site)

    def more(self, site: Site) -> bool:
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
        elif not self._draw(frame, loop):
            return False
        self.begin_pass(frame, loop)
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

    def begin_pass(self, frame: Frame, loop: Loop) -> None:
        loop.passes += 1
        loop.is_inside = True
        loop.pass_id, loop.pass_work, loop.pass_backwards = (
            next(self.journal.serials),
            self.journal.work,
            self.backwards,
        )
        if not self.has_stepped and loop.role is _STEP:
            self.has_stepped = True
            self._listener.first_step()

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

    def _draw(self, frame: Frame, loop: Loop) -> bool:
        assert loop.draws
        started = self.fetching_since = time.perf_counter()
        try:
            self._item = loop.draws.draw()
        except StopIteration:
            self._exhausted(frame, loop)
            return False
        except BaseException as error:
            self._listener.fetch_failed(frame, loop, loop.draws, error)
            raise
        finally:
            self.waited += time.perf_counter() - started
            self.fetching_since = 0.0
        return True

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

    # Comprehensions

    def iterate(self, site: Site, source: Iterable[Any]) -> Iterator[Any]:
        frame = self.frame
        if self.step is not None and not self.replay and not self.roles.needs_a_look(site, frame, self.step):
            return iter(source)
        loop = self.open(site, source)
        if not (site.parent and site.parent.comprehension is site.comprehension):
            self._finished[site] = loop
        return self._items(site)

    def _items(self, site: Site) -> Iterator[Any]:
        while self.more(site):
            yield self.take()
        self.close(site)

    def keep(self, site: Site, value: Any) -> Any:
        loop = self._finished.get(site)
        if loop and loop.role is not _INNER and (loop.role is not _SIDE or self.journal.work != loop.work):
            loop.kept.append(value)
        elif loop:
            loop.has_lost_items = True
        return value

    def collected(self, site: Site, made: Any) -> Any:
        """The comprehension's value, with the items from before a resume in front."""
        loop = self._finished.get(site)
        if type(made) is types.GeneratorType:
            return self._chained(site, made) if loop else made
        self._finished.pop(site, None)
        if not loop or not loop.restored:
            return made
        if isinstance(made, dict):
            return dict(zip(loop.restored[::2], loop.restored[1::2], strict=True)) | made
        return type(made)([*loop.restored, *made])

    def _chained(self, site: Site, rest: Iterator[Any]) -> Iterator[Any]:
        loop = self._finished[site]
        first = list(itertools.islice(rest, 1))  # a resume ends, and restores the earlier items, in this draw
        yield from itertools.chain(loop.restored, first, rest)
        self._finished.pop(site, None)


def _sleep(seconds: float) -> None:
    """In slices, because an exception sent to a thread waits for its sleep to end."""
    deadline = time.monotonic() + seconds
    while seconds > 0.2:
        time.sleep(0.1)
        seconds = max(0.0, deadline - time.monotonic())
    time.sleep(seconds)
