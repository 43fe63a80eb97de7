"""The hooks round each call. They count the model's work, and lead into the functions that hold loops."""

from __future__ import annotations

import builtins
import dis
import functools
import getpass
import re
import sys
import tempfile
import time
import types
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from ..._control.cell import Host
from ..._source.instrumented_functions import InstrumentedFunctions
from ..._source.rewrite import Hooks
from ..._source.sites import Scope
from ..._state.objects.user_code import functions_of
from ..frames import Call, Frame
from ..libraries.following import Follower
from ..libraries.library_frame import LibraryFrame
from ..trace import Trace
from .loops import LoopHooks

_FUNCTION, _METHOD, _BUILTIN = types.FunctionType, types.MethodType, types.BuiltinFunctionType
_BUILTIN_TYPES = frozenset(one for one in vars(builtins).values() if type(one) is type)
_CONTAINERS = frozenset({list, tuple, str, dict, range})  # a look for a missing attribute is slow
_COLLECTIVE = re.compile(r"(monitored_)?barrier|all_|broadcast|gather|scatter|reduce|i?send|i?recv|wait_for_everyone")
_MOST_PARTS = 256
_MODULE_API = frozenset(dir(torch.nn.Module)) - {"forward", "__call__"} | {"append", "extend", "insert", "items"}


class CallHooks:
    """Chooses what is really called, and keeps the stack of open frames. Inside a step, `call` returns early."""

    def __init__(self, trace: Trace, loops: LoopHooks, hooks: Hooks, host: Host, *, has_peers: bool) -> None:
        self._trace, self._loops, self._host, self._has_peers = trace, loops, host, has_peers
        self._functions = InstrumentedFunctions(hooks, self._tell_of_unseen_loops)
        self._taps = hooks.taps
        self._follower = Follower(trace, self._functions, self.pop)
        self._left_alone: set[object] = set()  # libraries' functions that steps call
        self.only_computes: Callable[[object], bool] = lambda callee: False
        self._unreadable: set[str] = set()

    def release(self) -> None:
        del self._functions, self._follower, self._host, self.only_computes
        self._left_alone = set()

    def call(self, callee: Any) -> Any:
        trace = self._trace
        cls = type(callee)
        function = callee.__func__ if cls is _METHOD else callee if cls is _FUNCTION else cls
        if function in self._left_alone and trace.frame.quick:
            return callee
        if cls is type and callee in _BUILTIN_TYPES:
            return callee
        if cls is _BUILTIN:
            return self._stand_in(callee) if _is_stood_in_for(callee) else callee
        if issubclass(cls, torch.nn.Module):
            trace.journal.work += trace.frame.quick or next(callee.parameters(), None) is not None
            return callee
        step = trace.step
        if (step is None or step.is_guess or trace.frame.scope.is_library) and (copy := self._follower.copy_of(callee)):
            self._left_alone = self._left_alone if trace.is_in_a_step else set()  # it may hold what the copy needs
            return copy
        if cls is _METHOD:
            if (
                issubclass(type(callee.__self__), torch.nn.Module)
                and getattr(callee, "__name__", "") not in _MODULE_API
            ):
                if getattr(callee, "__name__", "") == "forward" or (trace.frame.quick and not self._may_be_building()):
                    trace.journal.work += 1
                elif trace.frame.quick or self._functions.of(callee) is callee:
                    trace.journal.methods.watch(callee.__self__)
            elif callee == builtins.input or callee == getpass.getpass:
                return self._stand_in(callee)
        if issubclass(cls, type):
            if callee is tempfile.TemporaryDirectory and trace.frame.entry:
                return functools.partial(trace.temporary.make, trace.frame.entry.serial)
            effects = None if trace.frame.quick else trace.roles.of_callable(callee)
            draws = effects and effects.watched and not issubclass(callee, torch.nn.Module)
            return self._functions.constructor(callee) if effects and (effects.trains or draws) else callee
        if trace.frame.quick and type(function) is _FUNCTION and not any(functions_of(function)):
            if not (cls is _METHOD and issubclass(type(callee.__self__), torch.nn.Module)):
                self._left_alone = {function} if len(self._left_alone) > 1000 else self._left_alone | {function}
            return callee
        if trace.frame.quick and not self._is_worth_entering(callee):
            return callee
        if self._is_recursion(callee) or (not (trace.frame.quick or trace.replay) and self.only_computes(callee)):
            return callee
        if self._has_peers and trace.journal.work and _is_a_collective(callee):
            trace.journal.work += 1  # so that no rank runs the statement again, since another may not
        return self._functions.of(callee)

    def is_left_alone(self, callee: Any) -> bool:
        """Whether `call`, in a loop whose statements are not recorded, would do nothing but return it."""
        cls = type(callee)
        if cls is _BUILTIN or cls is types.MethodDescriptorType:
            return not _is_stood_in_for(callee)
        if issubclass(cls, torch.nn.Module) or callee is tempfile.TemporaryDirectory:
            return False
        if cls is _METHOD and issubclass(type(callee.__self__), torch.nn.Module):
            return getattr(callee, "__name__", "") in _MODULE_API
        if (cls is _METHOD or cls is _FUNCTION) and callee in (builtins.input, getpass.getpass):
            return False
        effects = self._trace.roles.of_callable(callee)
        if effects.trains or effects.may_train or effects.watched or (self._has_peers and _is_a_collective(callee)):
            return False
        return not (effects.loops and (effects.evaluates or effects.has_evaluation_loop or not torch.is_grad_enabled()))

    def backward(self, callee: object) -> object:
        trace = self._trace
        trace.backwards += 1
        trace.journal.work += 1
        if trace.wants_loss and isinstance(loss := getattr(callee, "__self__", None), torch.Tensor):
            trace.loss = loss.detach()
        elif trace.wants_loss and type(callee) is _METHOD:
            return functools.partial(self._backward_through, self.call(callee))
        return callee

    def _backward_through(self, backward: Any, *arguments: object, **keywords: object) -> object:
        """As in `accelerator.backward(loss)`."""
        self._trace.loss = arguments[0].detach() if arguments and isinstance(arguments[0], torch.Tensor) else None
        return backward(*arguments, **keywords)

    def counted(self, value: object) -> object:
        is_an_iterator = type(value) not in _CONTAINERS and hasattr(type(value), "__next__")
        return self._trace.iterators.counted(value) if is_an_iterator else value

    def enter(self, scope: Scope) -> bool:
        trace = self._trace
        caller = trace.frame
        if trace.replay and trace.replay.has_result(caller, scope):
            return True
        self.push((LibraryFrame if scope.is_library else Frame)(scope, sys._getframe(1), caller))
        return False

    def push(self, frame: Frame) -> None:
        trace = self._trace
        caller, trace.frame = trace.frame, frame
        frame.work, frame.handled = trace.journal.work, sys.exception()
        if trace.replay:
            trace.replay.enter(frame)
        elif trace.unwinding or (caller.quick and not self._may_stop_in(frame)):
            frame.quick = True
        else:
            trace.enter(frame)

    def recorded(self) -> object:
        trace = self._trace
        assert trace.frame.entry
        return trace.frame.entry.calls[-1].value

    def leave(self) -> None:
        frame = self._trace.frame
        while frame.python is not sys._getframe(1) and frame.caller:  # only after a forced stop
            frame = frame.caller
        self.pop(frame)

    def pop(self, frame: Frame) -> None:
        trace = self._trace
        while frame.loops:
            self._loops.close_innermost(frame)
        assert frame.caller
        if frame.is_replayed and trace.replay and sys.exception() is None:
            try:
                trace.replay.leave(frame)
            finally:
                if trace.replay:
                    trace.frame = frame.caller
        if frame.serial and trace.watcher and not (trace.replay or trace.unwinding):
            if (error := sys.exception()) is frame.handled:
                trace.watcher.function_returns(frame)
            elif isinstance(error, Exception):
                trace.listener.error_leaves(frame, None, error)
        trace.frame = caller = frame.caller
        if frame.serial:
            trace.journal.leave(frame)
            if trace.unbinding and caller.entry and caller.entry.steps != trace.journal.steps and not caller.loops:
                trace.unbinding.note_return(frame)
        if caller.entry:
            worked = trace.journal.work != frame.work
            caller.entry.calls.append(Call(frame.scope.name, worked, frame.value if worked else None))
        frame.python = None

    def _stand_in(self, callee: Any) -> object:
        if callee is locals or callee is vars:
            self._trace.frame.variables()  # which learns the dict that the user is about to get
            return callee
        if callee is iter:
            return functools.partial(self._trace.iterators.start, of_anything=self._trace.frame.scope.is_library)
        return _sleep if callee is time.sleep else functools.partial(self._ask, callee)

    def _may_be_building(self) -> bool:
        """As a short loop before the training may be, with `model.add_block()`. Watching a long one would slow it."""
        trace, loops = self._trace, self._trace.frame.loops
        return bool(not trace.journal.work and trace.step is None and loops and 0 < loops[-1].passes <= _MOST_PARTS)

    def _is_worth_entering(self, callee: object) -> bool:
        trace = self._trace
        effects = trace.roles.of_callable(callee)
        if effects.watched or (effects.backward and trace.wants_loss):
            return True
        if not effects.loops:
            return self._taps.is_worth_entering(callee)
        if trace.step is None or trace.step.is_guess:
            return effects.has_training_loop or effects.evaluates
        evaluates = effects.evaluates or not torch.is_grad_enabled()
        return not effects.trains and (evaluates or self._taps.is_worth_entering(callee))

    def _is_recursion(self, callee: object) -> bool:
        """Only one that trains is followed. The hooks would use up stack that the plain code has."""
        function = callee.__func__ if type(callee) is _METHOD else callee
        code = function.__code__ if type(function) is _FUNCTION else None
        frame = self._trace.frame
        while code and frame.caller:
            if frame.scope.name == code.co_qualname and frame.python and _is_a_copy(frame.python.f_code, code):
                return not self._trace.roles.of_callable(callee).trains
            frame = frame.caller
        return False

    def _may_stop_in(self, frame: Frame) -> bool:
        """For a function called from a loop whose statements are not recorded."""
        trace = self._trace
        if not any(site.is_loop for site in frame.scope.sites):
            return False
        return trace.step is None or trace.step.is_guess or trace.is_between_steps()

    def _ask(self, function: Callable[..., str], *arguments: object, **keywords: object) -> str:
        return self._host.ask(functools.partial(function, *arguments, **keywords))

    def _tell_of_unseen_loops(self, code: CodeType, why: str) -> None:
        has_loop = any(step.opname in ("FOR_ITER", "JUMP_BACKWARD") for step in dis.get_instructions(code))
        if has_loop and "backward" in code.co_names and code.co_qualname not in self._unreadable:
            self._unreadable.add(code.co_qualname)
            self._trace.control.tell(
                f"The loops in `{code.co_qualname}` cannot be seen, so the run cannot stop inside it: {why}.",
                is_warning=True,
            )


def _is_stood_in_for(builtin: object) -> bool:
    return builtin is iter or builtin is time.sleep or builtin is locals or builtin is vars or builtin is builtins.input


def _is_a_copy(instrumented: CodeType, code: CodeType) -> bool:
    return (instrumented.co_filename, instrumented.co_firstlineno) == (code.co_filename, code.co_firstlineno)


def _is_a_collective(callee: object) -> bool:
    is_theirs = str(getattr(callee, "__module__", "")).startswith(("torch.distributed", "accelerate"))
    return is_theirs and bool(_COLLECTIVE.match(getattr(callee, "__name__", "")))


def _sleep(seconds: float) -> None:
    """In slices, because an exception sent to a thread waits for its sleep to end."""
    deadline = time.monotonic() + seconds
    while seconds > 0.2:
        time.sleep(0.1)
        seconds = max(0.0, deadline - time.monotonic())
    time.sleep(seconds)
