"""A training process's way to the cell: its prints, displays and questions, and the shell that sends them."""

from __future__ import annotations

import builtins
import getpass
import io
import os
import queue
from collections.abc import Iterable
from typing import Any, Protocol

from .._patches import replace_attribute
from .failures import Failure
from .link import ChildEnd
from .messages import Printed, Published, Question


class ChildEnvironment(Protocol):
    """Made in the kernel, and pickled or forked. It is what knows of IPython."""

    def provided(self) -> dict[str, object]:
        """In the kernel: the variables that every shell has of its own."""

    def set_up(self, output: ChildOutput, *, is_forked: bool) -> dict[str, object]:
        """In the training process. Return the namespace."""

    def as_a_cell_ends(self) -> None: ...


class ChildOutput:
    """Sends prints, displays and questions to the kernel."""

    def __init__(self, link: ChildEnd) -> None:
        self.streams = {"stdout": Stream(link, "stdout", 1), "stderr": Stream(link, "stderr", 2)}
        self.answers: queue.SimpleQueue[str | Failure] = queue.SimpleQueue()
        self._link, self._process = link, os.getpid()

    def publish(
        self, kind: str, content: dict[str, Any], metadata: object = None, buffers: Iterable[bytes] | None = None
    ) -> None:
        """A message of Jupyter's."""
        if os.getpid() == self._process:
            self.flush()
            self._link.send(Published(kind, content, metadata, [bytes(buffer) for buffer in buffers or ()]))

    def flush(self) -> None:
        for stream in self.streams.values():
            stream.flush()

    def take_over_questions(self) -> None:
        replace_attribute(builtins, "input", lambda prompt="": self.ask(str(prompt), is_secret=False))
        replace_attribute(getpass, "getpass", lambda prompt="Password: ", stream=None: self.ask(prompt, is_secret=True))

    def ask(self, prompt: str, *, is_secret: bool) -> str:
        self.flush()
        self._link.send(Question(prompt, is_secret))
        if isinstance(answer := self.answers.get(), str):
            return answer
        raise answer.as_error()


class Stream(io.TextIOBase):
    """Sends each line at once: the last one before a crash is the one that is wanted."""

    encoding = "utf-8"

    def __init__(self, link: ChildEnd, name: str, descriptor: int) -> None:
        self._link, self._name, self._descriptor, self._process = link, name, descriptor, os.getpid()
        self._pending: list[str] = []

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text)}")
        if os.getpid() != self._process:  # a loader's worker; the kernel captures the descriptor
            os.write(self._descriptor, text.encode(errors="replace"))
            return len(text)
        self._pending.append(text)
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        taken, self._pending = self._pending, []
        if taken and os.getpid() == self._process:
            self._link.send(Printed(self._name, "".join(taken)))

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor
