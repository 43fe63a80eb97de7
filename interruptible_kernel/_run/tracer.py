"""The hooks that instrumented code calls: see `_source.rewrite`. They run in the training thread only.

Here are those for statements and calls, which feed the journal. Inside a step they run for every statement and
call, so their first lines are a fast path.
"""

from __future__ import annotations

import builtins
import functools
import getpass
import re
import sys
import tempfile
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from .._source.sites import Scope, Site
from .._source.twins import Twins
from .._state.kinds import functions_of
from .._state.marks import Marks
from .comprehension_hooks import ComprehensionHooks
from .frames import Call, Frame
from .loop_hooks import Listener, Unwind

_FUNCTION, _METHOD, _BUILTIN = types.FunctionType, types.MethodType, types.BuiltinFunctionType
_COLLECTIVE = re.compile(r"(monitored_)?barrier|all_|broadcast|gather|scatter|reduce|i?send|i?recv|wait_for_everyone")
_MODULE_API = frozenset(dir(torch.nn.Module)) - {"forward", "__call__"} | {"append", "extend", "insert", "items"}


class Tracer(ComprehensionHooks):
    def __init__(self, cell: Scope, marks: Marks, listener: Listener) -> None:
        super().__init__(cell, marks, listener)
        self.loss: Any = None  # what backward() was last called on, for a loop that gives it no name
        self.wants_loss = self.has_peers = False
        self.between_statements: Callable[[], None] = lambda: None
        self._twins = Twins(self, listener.missing_source)
        self._left_alone: set[object] = set()  # libraries' functions that steps call

    def release(self) -> None:
        super().release()
        del self._twins
        self.loss, self.between_statements, self._left_alone = None, lambda: None, set()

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
            if isinstance(callee.__self__, torch.nn.Module) and getattr(callee, "__name__", "") not in _MODULE_API:
                if self.frame.quick or getattr(callee, "__name__", "") == "forward":
                    self.journal.work += 1
                elif self._twins.of(callee) is callee:
                    self.journal.methods.watch(callee.__self__)
            elif callee == builtins.input or callee == getpass.getpass:
                return self._stand_in(callee)
        if issubclass(cls, type):
            if callee is tempfile.TemporaryDirectory and self.frame.entry:
                return functools.partial(self.temporary.make, self.frame.entry.serial)
            effects = None if self.frame.quick else self.roles.of_callable(callee)
            draws = effects and effects.watched and not issubclass(callee, torch.nn.Module)
            return self._twins.constructor(callee) if effects and (effects.trains or draws) else callee
        if self.frame.quick and not self._is_worth_entering(callee):
            function = callee.__func__ if cls is _METHOD else callee
            if (
                type(function) is _FUNCTION
                and not any(functions_of(function))
                and not isinstance(getattr(callee, "__self__", None), torch.nn.Module)
            ):
                self._left_alone = {function} if len(self._left_alone) > 1000 else self._left_alone | {function}
            return callee
        if self.has_peers and self.journal.work and _is_a_collective(callee):
            self.journal.work += 1  # so that no rank runs the statement again, since another may not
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

    def _records_builders(self, frame: Frame) -> bool:
        return frame is self.step_frame and frame.loops[-1] is self.step


def _is_a_collective(callee: Any) -> bool:
    is_theirs = str(getattr(callee, "__module__", "")).startswith(("torch.distributed", "accelerate"))
    return is_theirs and bool(_COLLECTIVE.match(getattr(callee, "__name__", "")))


def _sleep(seconds: float) -> None:
    """In slices, because an exception sent to a thread waits for its sleep to end."""
    deadline = time.monotonic() + seconds
    while seconds > 0.2:
        time.sleep(0.1)
        seconds = max(0.0, deadline - time.monotonic())
    time.sleep(seconds)
