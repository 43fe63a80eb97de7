"""Keeps a run's prints and displays with its own cell, at a pace that a page can take.

ipykernel 6 sends all output to whichever cell is running. Streams and the display publisher are therefore given
a subclass that asks which thread is writing. Logging handlers and bars that already hold the stream follow suit.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ... import _log, _text
from ..._control.threads import new_lock
from ..._patches import override, replace_attribute
from .cell_outputs import CellOutputs, overwritten

FREE_LINES, FREE_CHARACTERS = 3000, 2_000_000  # shown in full, at any pace
LINES_A_SECOND, CHARACTERS_A_SECOND = 10, 20_000  # and then
_RECENT = 4000  # characters that are kept for a reloaded page


class Route:
    """The way to one cell."""

    def __init__(self, kernel: Any) -> None:
        self.parent: dict[str, Any] = {}
        self.log_file: Callable[[], Path | None] | None = None
        self.recent = ""  # the end of what the run has printed
        self.notices: collections.deque[str] = collections.deque(maxlen=8)
        self._kernel = kernel
        self._pending: list[tuple[str, str]] = []
        self._lock = new_lock()
        self._lines, self._characters, self._refilled = float(FREE_LINES), float(FREE_CHARACTERS), time.monotonic()
        self._has_overflowed = False
        self._capturing: set[str] = set()
        self._output_widgets: list[Any] = []
        self._outputs, self._cell_id = CellOutputs(self.publish), None
        self._forgets = False  # the recent output, at the next print
        self.follow_this_cell()

    def follow_this_cell(self) -> None:
        with self._lock:
            self.flush()
            request = self._kernel.get_parent("shell") if self._kernel else {}
            if request.get("header", {}) != self.parent:
                self.parent, self._outputs = request.get("header", {}), CellOutputs(self.publish)
                self._cell_id = request.get("metadata", {}).get("cellId")

    def is_being_run_again(self) -> bool:
        """Whether the cell that is running is this route's own, whose outputs the front end has then dropped."""
        request: dict[str, Any] = self._kernel.get_parent("shell") if self._cell_id else {}
        return bool(request) and request.get("metadata", {}).get("cellId") == self._cell_id

    def write(self, stream: str, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text)}")
        self._pending.append((stream, text))
        return len(text)

    def say(self, text: str, *, is_warning: bool = False) -> None:
        """One of our own notices, which are never held back."""
        with self._lock:
            self.flush()
            self._send("stderr" if is_warning else "stdout", text + "\n", is_ours=True)

    def flush(self) -> None:
        with self._lock:
            if not (count := len(self._pending)):
                return
            taken, self._pending[:count] = self._pending[:count], []
            for stream, parts in itertools.groupby(self._within_budget(taken), key=lambda part: part[0]):
                text = "".join(text for _, text in parts)
                before, self._forgets = "" if self._forgets else self.recent, False
                self.recent = overwritten(before + text[-10 * _RECENT :])[-_RECENT:]
                self._send(stream, text)

    def display(self, data: dict[str, Any]) -> None:
        self.forward("display_data", {"data": data, "metadata": {}, "transient": {}})

    def pin(self, display_id: str, data: dict[str, Any]) -> None:
        with self._lock:
            self._outputs.pin(display_id, data)

    def update(self, display_id: str, data: dict[str, Any]) -> None:
        with self._lock:
            self._outputs.update(display_id, data)

    def publish(self, kind: str, content: dict[str, Any], **more: object) -> None:
        socket = self._kernel.iopub_socket
        self._kernel.session.send(socket, kind, content, parent=self.parent, ident=kind.encode(), **more)

    def forward(self, kind: str, content: dict[str, Any], metadata: object = None, buffers: object = None) -> None:
        """A message of the run's own, after what it has printed."""
        with self._lock:
            self.flush()
            # With Colab's tags, only those outputs go.
            if kind == "clear_output" and not content.get("output_tags") and not self._is_captured():
                self._outputs.clear(waits=bool(content.get("wait")))
                self._lines, self._characters, self._forgets = FREE_LINES, FREE_CHARACTERS, True
            elif kind in ("display_data", "update_display_data") and not self._is_captured():
                self._outputs.display(kind, content)
            else:
                self.publish(kind, content, metadata=metadata, buffers=buffers)
            state = content["data"].get("state", {}) if kind == "comm_msg" else {}
            if "msg_id" in state:  # an Output widget of another process begins or ends capturing
                (self._capturing.add if state["msg_id"] else self._capturing.discard)(content["comm_id"])

    def note_capturing(self, widget: Any) -> None:
        """An Output widget of this process is about to begin or end capturing."""
        with self._lock:
            self.flush()
            self._output_widgets = [widget, *(one for one in self._output_widgets if one.msg_id and one is not widget)]

    def _is_captured(self) -> bool:
        """Inside an Output widget, as under rich's bars, the front end shows and clears all in that widget."""
        return bool(self._capturing) or any(widget.msg_id for widget in self._output_widgets)

    def _send(self, stream: str, text: str, *, is_ours: bool = False) -> None:
        if self._kernel is None:
            print(text, end="", file=getattr(sys, stream), flush=True)
        elif text and self._is_captured():
            self.publish("stream", {"name": stream, "text": text})
        elif text:
            self._outputs.write(stream, text, is_ours=is_ours)

    def _within_budget(self, parts: list[tuple[str, str]]) -> list[tuple[str, str]]:
        now = time.monotonic()
        passed, self._refilled = now - self._refilled, now
        self._lines = min(FREE_LINES, self._lines + passed * LINES_A_SECOND)
        self._characters = min(FREE_CHARACTERS, self._characters + passed * CHARACTERS_A_SECOND)
        text = "".join(part for _, part in parts)
        switches = sum(a[0] != b[0] for a, b in itertools.pairwise(parts))
        cost = text.count("\n") + 10 * max(0, switches - 2)
        if cost <= max(self._lines, 2) and len(text) <= max(self._characters, 1000):
            self._lines, self._characters = self._lines - cost, self._characters - len(text)
            return parts
        self._lines, self._characters = min(self._lines, 0), min(self._characters, 1000)
        newest = "".join(text[-2000:].splitlines(keepends=True)[-2:])
        return [*self._overflow(text), (parts[-1][0], newest)]

    def _overflow(self, text: str) -> list[tuple[str, str]]:
        path = self.log_file() if self.log_file else None
        with (
            _log.ignoring(OSError, "writing output.log"),
            open(path or os.devnull, "a", encoding="utf-8", errors="replace") as file,
        ):
            file.write(text)
        was_told, self._has_overflowed = self._has_overflowed, True
        where = f" The others go to {_text.path(path)}." if path else ""
        return (
            []
            if was_told
            else [("stderr", f"The loop prints more than a page can take: only the newest lines are shown.{where}\n")]
        )


def display_message(data: object, metadata: object, keywords: dict[str, object]) -> tuple[str, dict[str, object]]:
    from ipykernel.jsonutil import encode_images, json_clean

    content = {"data": encode_images(data), "metadata": metadata or {}, "transient": keywords.get("transient") or {}}
    return "update_display_data" if keywords.get("update") else "display_data", json_clean(content)


class Router:
    """Sends what a thread writes to that thread's route, if it has one."""

    def __init__(self, shell: InteractiveShell, undo: contextlib.ExitStack) -> None:
        self._local = threading.local()
        self._process = os.getpid()
        if getattr(shell, "kernel", None) is None:
            return
        for name in ("stdout", "stderr"):
            if hasattr(stream := getattr(sys, name), "pub_thread"):
                undo.enter_context(override(stream, self._stream_members(stream, name)))
        if hasattr(shell.display_pub, "pub_socket"):
            undo.enter_context(override(shell.display_pub, self._publisher_members(type(shell.display_pub))))
        if "google.colab" in sys.modules:
            session = shell.kernel.session  # type: ignore[attr-defined]
            undo.enter_context(replace_attribute(session, "send", self._noticing_clears(session.send)))

    @contextlib.contextmanager
    def routing(self, route: Route) -> Iterator[None]:
        self._local.route = route
        try:
            yield
        finally:
            self._local.route = None

    def _route(self) -> Route | None:
        route: Route | None = getattr(self._local, "route", None)
        return route if route and os.getpid() == self._process else None

    def _noticing_clears(self, send: Callable[..., object]) -> Callable[..., object]:
        """Colab's `output.clear()` goes round the display publisher."""

        def noticing(*arguments: Any, **keywords: object) -> object:
            is_a_clear = len(arguments) > 2 and arguments[1] == "clear_output"
            is_the_routes_own = keywords.get("ident") == b"clear_output"
            if is_a_clear and not is_the_routes_own and (route := self._route()):
                route.forward("clear_output", arguments[2])
                return None
            return send(*arguments, **keywords)

        return noticing

    def _stream_members(self, stream: Any, name: str) -> dict[str, object]:
        base = type(stream)

        def get_write(stream: Any) -> Callable[[str], object]:
            # IPython 9 puts its own `write` on the stream for each cell; a property outranks it, and calls it.
            inner = vars(stream).get("write") or base.write.__get__(stream)

            def write(text: str) -> Any:
                route = self._route()
                return route.write(name, text) if route else inner(text)

            write.inner = inner  # type: ignore[attr-defined]
            return write

        def set_write(stream: object, write: object) -> None:
            vars(stream)["write"] = getattr(write, "inner", write)

        def flush(stream: Any) -> None:
            if not (route := self._route()):
                base.flush(stream)
            elif (caller := sys._getframe(1)).f_globals.get("__name__") == "ipywidgets.widgets.widget_output":
                route.note_capturing(caller.f_locals["self"])  # all other flushes wait for the panel's

        return {"write": property(get_write, set_write, lambda stream: vars(stream).pop("write", None)), "flush": flush}

    def _publisher_members(self, base: Any) -> dict[str, object]:
        def publish(publisher: Any, data: object, metadata: object = None, *more: object, **keywords: object) -> None:
            if route := self._route():
                route.forward(*display_message(data, metadata, keywords))
            else:
                base.publish(publisher, data, metadata, *more, **keywords)

        def clear_output(publisher: Any, wait: bool = False) -> None:
            if route := self._route():
                route.forward("clear_output", {"wait": wait})
            else:
                base.clear_output(publisher, wait)

        return {"publish": publish, "clear_output": clear_output}
