"""The live panel, from stock widgets: pieces of HTML round a row of buttons.

A disabled or hidden button loses the focus. So Pause and Resume are one button, and none is disabled in passing.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from ... import _log
from ..._control.runner import Runner
from ..._control.status import State, Status
from . import card
from .log import Log

_SECONDS_BETWEEN_BEATS = 2
_PAUSE = "Pause", "pause", "Finish the step, checkpoint and hold"
_RESUME = "Resume", "play", "Go on training"


class Panel:
    """The widgets of one run."""

    def __init__(
        self, runner: Runner, name: str, log: Log, go_to_background: Callable[[], None], switch: Callable[[], None]
    ) -> None:
        """It hides the copy with this `name`."""
        self._control, self._runner, self.log = runner.control, runner, log
        self._was_clicked = False
        self._buttons = {
            "Pause": self._button(*_PAUSE, self._pause_or_resume),
            "Finish": self._button(
                "Finish", "check", "End the training here, and run the rest of the cell", runner.finish
            ),
            "Stop": self._button("Stop", "stop", "Finish the step, checkpoint and end the cell", runner.stop),
            "Save": self._button("Save", "save", "Write a checkpoint now", runner.save),
            "Continue": self._button("Continue", "history", "Stop this run, and go on with the unfinished one", switch),
            "Background": self._button("Background", "share", "Free the notebook; training goes on", go_to_background),
            "Force": self._button("Force", "bolt", "Give up on the current step, without a checkpoint", runner.force),
        }
        self._buttons["Force"].button_style = "danger"
        self._head, self._body, self._veil = widgets.HTML(), widgets.HTML(), widgets.HTML()
        css = widgets.HTML(card.style_hiding(name))
        self._head._view_count = 0
        css.layout.display = "none"
        self._row = widgets.HBox(list(self._buttons.values()), layout={"flex_flow": "row wrap"})
        self._row.add_class("ik-buttons")
        self._box = widgets.VBox([css, self._head, self._row, self._body, log, self._veil])
        self._box.add_class("ik-panel").add_class("ik-live")
        self._widgets = [self._box, *self._box.children, *self._buttons.values()]
        self.comm_ids = {widget.model_id for widget in self._widgets}
        self.view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}

    @property
    def has_view(self) -> bool:
        """Of a part, since a front end also counts the error box that it shows for a widget it cannot draw."""
        return bool(self._head._view_count)

    def was_clicked(self) -> bool:
        was_clicked, self._was_clicked = self._was_clicked, False
        return was_clicked

    def update(self, status: Status, *, is_waiting: bool, charts: str | None, is_orphaned: bool = False) -> None:
        """Without `charts`, the lower part stays as it is. It `is_orphaned` as the kernel ends."""
        is_live = status.state._is_live and not is_orphaned
        is_open = is_live and status.wanted != "stop"
        applies = dict.fromkeys(self._buttons, is_open) | {
            "Background": is_open and is_waiting,
            "Continue": is_open and status.continuable is not None,
            "Force": is_live and status.is_overdue,
        }
        toggle, is_held = self._buttons["Pause"], status.state is State.paused or status.wanted == "pause"
        with toggle.hold_sync():
            toggle.description, toggle.icon, toggle.tooltip = _RESUME if is_held else _PAUSE
        for name, button in self._buttons.items():
            button.disabled, button.layout.display = not applies[name], None if applies[name] else "none"
        if status.continuable:
            self._buttons["Continue"].description = f"Continue from step {status.continuable.step:,} instead"
        self._row.layout.display = None if any(applies.values()) else "none"
        self._head.value = card.head(status, is_a_copy=is_orphaned)
        if charts is not None:
            self._body.value = card.body(status, charts)
        self._veil.value = card.veil(int(time.monotonic() / _SECONDS_BETWEEN_BEATS)) * is_live
        self.log.refresh()

    def close(self) -> None:
        for widget in self._widgets:
            for part in (widget.layout, getattr(widget, "style", None), widget):
                if part is not None:
                    part.close()

    def _pause_or_resume(self) -> None:
        (self._runner.pause if self._buttons["Pause"].description == _PAUSE[0] else self._runner.resume)()

    def _button(self, name: str, icon: str, tooltip: str, action: Callable[[], object]) -> Any:
        def clicked(_: object) -> None:
            self._was_clicked = True
            # An error here would land in some unrelated cell.
            with _log.ignoring(Exception, f"handling a click on {name}"):
                action()
            self._control.changed()

        button = widgets.Button(description=name, icon=icon, tooltip=tooltip, layout={"width": "auto"})
        button.on_click(clicked)
        return button
