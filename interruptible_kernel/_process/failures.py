"""An error, with its causes and their lines, on its way from a training process to the notebook."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import cloudpickle
import tblib


@dataclass
class Failure:
    pickled: bytes
    name: str
    text: str
    traceback: dict[str, Any] | None
    earlier: Failure | None
    is_caused: bool  # by the earlier one, as opposed to raised while handling it

    @classmethod
    def of(cls, error: BaseException, depth: int = 8) -> Failure:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        traceback = error.__traceback__ and tblib.Traceback(error.__traceback__).to_dict()
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        before = cls.of(earlier, depth - 1) if earlier and depth else None
        return cls(pickled, type(error).__name__, str(error), traceback, before, error.__cause__ is not None)

    def as_error(self) -> BaseException:
        """One that does not survive pickling becomes a stand-in with the same name and text."""
        error: BaseException = type(self.name, (Exception,), {})(self.text)
        with contextlib.suppress(Exception):
            if str(copy := cloudpickle.loads(self.pickled)) == self.text:
                error = copy
        if self.earlier:
            setattr(error, "__cause__" if self.is_caused else "__context__", self.earlier.as_error())
        return error.with_traceback(
            tblib.Traceback.from_dict(self.traceback).as_traceback() if self.traceback else None
        )
