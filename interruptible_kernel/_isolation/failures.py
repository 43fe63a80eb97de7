"""An error, with its causes and their lines, on its way from a training process to the notebook."""

from __future__ import annotations

from dataclasses import dataclass
from traceback import walk_tb
from types import TracebackType

import cloudpickle

from .. import _log


@dataclass
class Failure:
    """An error in a form that can always be pickled."""

    pickled: bytes
    name: str
    text: str
    frames: list[tuple[str, str, str, int, int]]  # the module, file and function; its first line, and the line
    earlier: Failure | None
    is_caused: bool  # by the earlier one, as opposed to raised while handling it

    @classmethod
    def of(cls, error: BaseException, depth: int = 8) -> Failure:
        pickled = b""
        with _log.ignoring(Exception, "pickling an error"):
            pickled = cloudpickle.dumps(error)
        frames = [
            (str(frame.f_globals.get("__name__")), code.co_filename, code.co_name, code.co_firstlineno, line or 1)
            for frame, line in walk_tb(error.__traceback__)
            for code in [frame.f_code]
        ]
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        before = cls.of(earlier, depth - 1) if earlier and depth else None
        return cls(pickled, type(error).__name__, str(error), frames, before, error.__cause__ is not None)

    def as_error(self) -> BaseException:
        """One that does not survive pickling becomes a stand-in with the same name and text."""
        error: BaseException = type(self.name, (Exception,), {})(self.text)
        with _log.ignoring(Exception, "unpickling an error"):
            if str(copy := cloudpickle.loads(self.pickled)) == self.text:
                error = copy
        if self.earlier:
            setattr(error, "__cause__" if self.is_caused else "__context__", self.earlier.as_error())
        traceback = None
        for frame in reversed(self.frames):
            traceback = _entry(traceback, *frame)
        return error.with_traceback(traceback)


def _entry(inner: TracebackType | None, module: str, file: str, function: str, first: int, line: int) -> TracebackType:
    """With the function's true first line, from which IPython counts. tblib's frames lack it."""
    code = compile("\n" * max(0, line - first) + "raise LookupError", file, "exec")
    try:
        exec(code.replace(co_name=function, co_firstlineno=first), {"__name__": module})
    except LookupError as error:
        own = error.__traceback__ and error.__traceback__.tb_next
    assert own
    return TracebackType(inner, own.tb_frame, own.tb_lasti, line)
