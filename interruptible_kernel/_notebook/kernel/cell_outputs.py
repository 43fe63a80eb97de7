"""Sends a run's outputs to a cell that also holds its panel, and clears them without clearing the panel.

A front end can only clear a whole cell. That would remove the buttons from under the pointer, and drawing the panel
again would count as the next output, which `clear_output(wait=True)` waits for. So once the user's code has cleared,
its outputs go into displays with ids, called slots, and a clear only empties those. What was sent before the first
clear has no id, so then the cell is cleared for real, once, and the panel is put back.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable
from typing import Any

WIDGET = "application/vnd.jupyter.widget-view+json"
NOTHING = {"text/plain": ""}  # a front end drops an output with no data at all, and then its updates too
_MOST_IN_A_SLOT = 10_000  # characters; each addition sends them all again
_OVERWRITTEN = re.compile(r"[^\n\x08]\x08")


class CellOutputs:
    """Belongs to a `Route`, whose lock guards it."""

    def __init__(self, publish: Callable[[str, dict[str, Any]], None]) -> None:
        self._publish = publish
        self._pinned: dict[str, dict[str, Any]] = {}
        self._has_buttons = self._is_clear_due = self._has_plain_outputs = self._uses_slots = False
        self._slots: list[str] = []
        self._filled = 0
        self._users_ids: dict[str, list[str]] = {}  # the slots that show each of the user's own display ids
        self._open_stream, self._open_text = "", ""  # of the last filled slot

    def pin(self, display_id: str, data: dict[str, Any]) -> None:
        """Show a part of the panel, which no clear removes."""
        self._has_buttons |= WIDGET in data
        self._pinned[display_id] = content = _content(data, display_id)
        self._publish("display_data", content)

    def update(self, display_id: str, data: dict[str, Any]) -> None:
        content = _content(data, display_id)
        if display_id in self._pinned:
            self._pinned[display_id] = content
        self._publish("update_display_data", content)

    def clear(self, *, waits: bool) -> None:
        self._is_clear_due = waits
        if not waits:
            self._empty(keeps=0)

    def write(self, stream: str, text: str, *, is_ours: bool = False) -> None:
        """A notice of ours is not the output that a clear waits for."""
        if not is_ours:
            self._before_an_output()
        if not self._uses_slots:
            self._publish("stream", {"name": stream, "text": text})
            return
        is_full = len(self._open_text) > _MOST_IN_A_SLOT and self._open_text.endswith("\n")
        if stream == self._open_stream and not is_full:
            self._filled, text = self._filled - 1, self._open_text + text
        text = overwritten(text)
        shown = text.removesuffix("\r")
        kinds = ["text/plain", *["application/vnd.jupyter.stderr"] * (stream == "stderr")]
        self._fill({"data": dict.fromkeys(kinds, shown)})
        self._open_stream, self._open_text = stream, text

    def display(self, kind: str, content: dict[str, Any]) -> None:
        users_id = content.get("transient", {}).get("display_id")
        if kind == "update_display_data":
            self._publish(kind, content)
            for slot in self._users_ids.get(users_id, ()):
                self._publish(kind, {**content, "transient": {"display_id": slot}})
            return
        self._before_an_output()
        if not self._uses_slots:
            self._publish(kind, content)
            return
        self._open_stream, slot = "", self._fill(content)
        if users_id:
            self._users_ids.setdefault(users_id, []).append(slot)

    def _before_an_output(self) -> None:
        if self._is_clear_due:
            self._is_clear_due = False
            self._empty(keeps=1)  # the first slot is about to be filled, and must not blink
        self._has_plain_outputs = not self._uses_slots

    def _empty(self, keeps: int) -> None:
        if self._has_plain_outputs:
            self._publish("clear_output", {"wait": bool(self._pinned or keeps)})
            for content in self._pinned.values():
                self._publish("display_data", content)
        for slot in self._slots[keeps : self._filled]:
            self._publish("update_display_data", _content(NOTHING, slot))
        self._uses_slots, self._has_plain_outputs = self._has_buttons, False
        self._filled, self._users_ids, self._open_stream = 0, {}, ""

    def _fill(self, content: dict[str, Any]) -> str:
        is_new = self._filled == len(self._slots)
        if is_new:
            self._slots.append(uuid.uuid4().hex)
        slot = self._slots[self._filled]
        self._filled += 1
        if WIDGET in content["data"] and not is_new:  # JupyterLab would keep the view of a widget that was there
            self._publish("update_display_data", _content(NOTHING, slot))
        content = {"metadata": {}, **content, "transient": {"display_id": slot}}
        self._publish("display_data" if is_new else "update_display_data", content)
        return slot


def overwritten(text: str) -> str:
    """As a terminal shows it after its carriage returns and backspaces. More text can be added to the result."""
    while "\b" in text and (shorter := _OVERWRITTEN.sub("", text)) != text:
        text = shorter
    if "\r" not in text:
        return text
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown)
    return "\n".join(lines) + "\r" * text.endswith("\r")


def _content(data: dict[str, Any], display_id: str) -> dict[str, Any]:
    return {"data": data, "metadata": {}, "transient": {"display_id": display_id}}
