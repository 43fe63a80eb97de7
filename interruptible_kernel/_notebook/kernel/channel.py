"""Answers the panel's buttons while a cell runs.

A click is a message on the shell channel, which the kernel would queue behind the cell. So the channel's receive
callback is wrapped: our own widgets' messages are handled at once, as is what a reloaded page asks before it shows
any widget. All else is passed on in order. ipykernel 7 receives on a thread of its own; on 6 the waiting cell pumps.
"""

from __future__ import annotations

import contextlib
import json
import threading
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ... import _log
from ..._control.threads import new_lock
from ..._patches import replace_attribute

_WIDGET_CONTROL = "jupyter.widget.control"


class Channel:
    """The wrapper round the shell channel. Its lock guards the request being executed."""

    def __init__(self, shell: InteractiveShell, undo: contextlib.ExitStack) -> None:
        self.comm_ids: set[str] = set()
        self._kernel: Any = getattr(shell, "kernel", None)
        self._stream: Any = getattr(self._kernel, "shell_stream", None)
        self._pass_on: Any = getattr(self._stream, "_recv_callback", None)
        self._cell: Any = None  # the request being executed
        self._lock = new_lock()
        self.works = self._pass_on is not None
        self.needs_pumping = self.works and getattr(self._kernel, "shell_channel_thread", None) is None
        if self.works:
            undo.enter_context(replace_attribute(self._stream, "_recv_callback", self._receive))
            for event, callback in (("pre_run_cell", self.cell_begins), ("post_run_cell", self._cell_ends)):
                shell.events.register(event, callback)
                undo.callback(shell.events.unregister, event, callback)

    @property
    def is_in_a_cell(self) -> bool:
        return self._cell is not None

    def pump(self) -> None:
        if self.needs_pumping and threading.current_thread() is threading.main_thread():
            self._stream.flush()

    def cell_begins(self, info: object = None) -> None:
        self._cell = self._kernel.get_parent("shell") if self.works else None

    def _cell_ends(self, result: object = None) -> None:
        with self._lock:
            self._cell = None

    def _receive(self, frames: list[Any]) -> object:
        with self._lock:
            try:
                if self._cell and self.comm_ids and self._answer(frames):
                    return None
            except Exception:
                _log.ignored("handling a message")
                self._kernel.log.exception("interruptible_kernel could not handle a message")
                return None
        return self._pass_on(frames)

    def _answer(self, frames: list[Any]) -> bool:
        kernel, session = self._kernel, self._kernel.session
        identities, parts = session.feed_identities(frames, copy=False)
        kind = json.loads(parts[1].bytes).get("msg_type")
        if not self._is_ours(kind, json.loads(parts[4].bytes) if kind.startswith("comm_") else {}):
            return False
        message = session.deserialize(parts, content=True, copy=False)  # checks the signature
        try:
            if kind == "kernel_info_request":
                session.send(
                    self._stream, "kernel_info_reply", {"status": "ok", **kernel.kernel_info}, message, identities
                )
            elif kind == "comm_info_request":
                session.send(self._stream, "comm_info_reply", self._comm_info(message["content"]), message, identities)
            elif kind == "comm_msg":
                # Not through the comm manager, which would fire the cell's post-execute hooks.
                kernel.comm_manager.comms[message["content"]["comm_id"]]._msg_callback(message)
            else:
                getattr(kernel.comm_manager, kind)(self._stream, identities, message)
        finally:
            # The front end waits for `idle` on each message, and takes it for the kernel's state: hence `busy` again.
            kernel._publish_status("idle", "shell", message)
            kernel._publish_status("busy", "shell", self._cell)
        return True

    def _is_ours(self, kind: str, content: dict[str, Any]) -> bool:
        if kind in ("kernel_info_request", "comm_info_request"):
            return True
        if kind == "comm_open":
            return content.get("target_name") == _WIDGET_CONTROL
        comm = self._kernel.comm_manager.comms.get(content.get("comm_id"))
        if comm is None or kind not in ("comm_msg", "comm_close"):
            return False
        only_reads = kind == "comm_msg" and content.get("data", {}).get("method") == "request_state"
        return comm.comm_id in self.comm_ids or comm.target_name == _WIDGET_CONTROL or only_reads

    def _comm_info(self, request: dict[str, Any]) -> dict[str, object]:
        wanted, comms = request.get("target_name"), self._kernel.comm_manager.comms.copy().items()
        return {
            "status": "ok",
            "comms": {i: {"target_name": c.target_name} for i, c in comms if wanted in (None, c.target_name)},
        }
