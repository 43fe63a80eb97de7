"""An error, with its causes and their lines, on its way from a training process to the notebook."""

from __future__ import annotations

import dis
import inspect
import marshal
import sys
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

import cloudpickle

from .. import _log

_LONGEST_TEXT = 1000


@dataclass
class Failure:
    """An error in a form that can always be pickled."""

    pickled: bytes
    name: str
    text: str
    entries: list[_Entry]
    earlier: Failure | None
    is_caused: bool  # by the earlier one, as opposed to raised while handling it
    members: list[Failure]  # of a group

    @classmethod
    def of(cls, error: BaseException, depth: int = 8) -> Failure:
        pickled, text = b"", "<exception str() failed>"
        with _log.ignoring(Exception, "pickling an error"):
            pickled = cloudpickle.dumps(error)
        with _log.ignoring(Exception, "reading an error's text"):
            text = str(error)
        entries, traceback = [], error.__traceback__
        while traceback:
            entries.append(_Entry.of(traceback))
            traceback = traceback.tb_next
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        before = cls.of(earlier, depth - 1) if earlier and depth else None
        members = error.exceptions if isinstance(error, BaseExceptionGroup) and depth else ()
        inner = [cls.of(member, depth - 1) for member in members]
        return cls(pickled, type(error).__name__, text, entries, before, error.__cause__ is not None, inner)

    def as_error(self) -> BaseException:
        """One that does not survive pickling becomes a stand-in with the same name and text."""
        error: BaseException = type(self.name, (Exception,), {})(self.text)
        with _log.ignoring(Exception, "unpickling an error"):
            if str(copy := cloudpickle.loads(self.pickled)) == self.text:
                error = copy
        return self._with_history(error)

    def _with_history(self, error: BaseException) -> BaseException:
        if self.earlier:
            setattr(error, "__cause__" if self.is_caused else "__context__", self.earlier.as_error())
        for failure, member in zip(self.members, getattr(error, "exceptions", ()), strict=False):
            failure._with_history(member)
        traceback = None
        for entry in reversed(self.entries):
            traceback = TracebackType(traceback, entry.frame(), entry.instruction, entry.line)
        return error.with_traceback(traceback)


@dataclass
class _Entry:
    """One frame of a traceback. From its code, IPython finds the arguments and the expression that failed."""

    code: bytes
    instruction: int
    line: int
    globals: dict[str, object]
    locals: dict[str, object]

    @classmethod
    def of(cls, traceback: TracebackType) -> _Entry:
        frame, code = traceback.tb_frame, traceback.tb_frame.f_code
        variables = dict(frame.f_locals) if frame.f_locals is not frame.f_globals else {}
        if not any(step.opname == "RESUME" for step in dis.get_instructions(code)):  # an extension's
            code = compile("", code.co_filename, "exec").replace(co_name=code.co_name, co_qualname=code.co_qualname)
        used = frame.f_globals.keys() & {"__name__", *code.co_names}
        return cls(
            marshal.dumps(_without_constants(code)),
            traceback.tb_lasti,
            traceback.tb_lineno or code.co_firstlineno,
            {name: _shown(frame.f_globals[name]) for name in used},
            {name: _shown(value) for name, value in variables.items()},
        )

    def frame(self) -> FrameType:
        """Python makes a frame only to run it, so this calls the code and ends it before its first instruction."""
        code = marshal.loads(self.code)

        def end(frame: FrameType, event: str, argument: object) -> None:
            if frame.f_code is code:
                frame.f_locals.update(self.locals)
                raise _Entered(frame)

        cells = tuple(CellType() for _ in code.co_freevars)
        function = FunctionType(code, {**self.globals, "__builtins__": {}}, closure=cells)
        keywords = dict.fromkeys(inspect.getargs(code).args[code.co_argcount :])
        tracing = sys.gettrace()
        sys.settrace(end)
        try:
            generator: Any = function(*[None] * code.co_argcount, **keywords)
            (generator.asend(None) if code.co_flags & inspect.CO_ASYNC_GENERATOR else generator).send(None)
        except _Entered as entered:
            return entered.frame
        finally:
            sys.settrace(tracing)
        raise AssertionError("the call was not traced")


class _Entered(Exception):
    """Ends a call as soon as it has a frame."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame


@dataclass(repr=False)
class _Absent:
    """Stands for a value that stayed in the training process."""

    kind: str

    def __repr__(self) -> str:
        return f"<{self.kind}>"


@dataclass
class _Named:
    """Arrives as an empty function, class or module of that name, which IPython leaves out of its list of variables."""

    kind: str
    name: str

    def __reduce__(self) -> tuple[object, ...]:
        return _empty, (self.kind, self.name)


def _empty(kind: str, name: str) -> object:
    if kind == "function":
        return FunctionType((lambda: None).__code__.replace(co_name=name, co_qualname=name), {})
    return ModuleType(name) if kind == "module" else type(name, (), {})


def _shown(value: Any) -> object:
    if type(value) in (FunctionType, ModuleType, type):
        return _Named(type(value).__name__, str(getattr(value, "__name__", "")))
    is_small = type(value) in (type(None), bool, int, float) or (type(value) is str and len(value) <= _LONGEST_TEXT)
    return value if is_small else _Absent(type(value).__name__)


def _without_constants(code: CodeType) -> CodeType:
    """Those of rewritten code include its hooks."""
    return code.replace(co_consts=tuple(one if type(one) is str else None for one in code.co_consts))
