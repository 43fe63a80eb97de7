"""The live panel, from stock widgets: two pieces of HTML round a row of buttons."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from ... import _log
from ..._control.runner import Runner
from ..._control.status import State, Status
from . import card


class Panel:
    """The widgets of one run."""

    def __init__(self, runner: Runner, go_to_background: Callable[[], None], switch: Callable[[], None]) -> None:
        self._control = runner.control
        self._was_clicked = False
        self._buttons = {
            "Pause": self._button("Pause", "pause", "Finish the step, checkpoint and hold", runner.pause),
            "Resume": self._button("Resume", "play", "Go on training", runner.resume),
            "Finish": self._button(
                "Finish", "check", "End the training here, and run the rest of the cell", runner.finish
            ),
            "Stop": self._button("Stop", "stop", "Finish the step, checkpoint and end the cell", runner.stop),
            "Save": self._button("Save", "save", "Write a checkpoint now", runner.save),
            "Background": self._button("Background", "share", "Free the notebook; training goes on", go_to_background),
            "Continue": self._button("Continue", "history", "Stop this run, and go on with the unfinished one", switch),
            "Force": self._button("Force", "bolt", "Give up on the current step, without a checkpoint", runner.force),
        }
        self._buttons["Force"].button_style = "danger"
        self._head, self._body, css = widgets.HTML(), widgets.HTML(), widgets.HTML(card.STYLE)
        self._head._view_count = 0
        css.layout.display = "none"
        self._row = widgets.HBox(list(self._buttons.values()), layout={"flex_flow": "row wrap"})
        self._row.add_class("ik-buttons")
        self._box = widgets.VBox([css, self._head, self._row, self._body])
        self._box.add_class("ik-panel")
        self._widgets = [self._box, css, self._head, self._body, self._row, *self._buttons.values()]
        self.comm_ids = {widget.model_id for widget in self._widgets}
        self.view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}

    @property
    def has_view(self) -> bool:
        """Of a part, since a front end also counts the error box that it shows for a widget it cannot draw."""
        return bool(self._head._view_count)

    def was_clicked(self) -> bool:
        was_clicked, self._was_clicked = self._was_clicked, False
        return was_clicked

    def update(self, status: Status, *, is_waiting: bool, with_charts: bool) -> None:
        is_running, is_open = status.state is State.running, status.state._is_live and status.wanted != "stop"
        enabled = {
            "Pause": is_running and not status.wanted,
            "Resume": is_open and (not is_running or status.wanted == "pause"),
            "Finish": is_open and status.wanted != "finish",
            "Stop": is_open,
            "Save": is_open and status.activity != "saving",
            "Background": is_open and is_waiting,
            "Continue": is_open and status.continuable is not None,
            "Force": status.is_overdue,
        }
        for name, button in self._buttons.items():
            button.disabled = not enabled[name]
        for name in ("Continue", "Force"):
            self._buttons[name].layout.display = None if enabled[name] else "none"
        if status.continuable:
            self._buttons["Continue"].description = f"Continue from step {status.continuable.step:,} instead"
        self._row.layout.display = None if status.state._is_live else "none"
        self._head.value = card.head(status)
        if with_charts:
            self._body.value = card.body(status)

    def close(self) -> None:
        for widget in self._widgets:
            for part in (widget.layout, getattr(widget, "style", None), widget):
                if part is not None:
                    part.close()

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
