"""Shows one run: its panel or text progress, its notices, and what became of it.

All drawing happens on a thread of its own. The run and signal handlers only wake it, so a slow or broken view
can neither hold up a step nor deadlock a handler.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from IPython.core.interactiveshell import InteractiveShell

from ... import _log
from ..._control.runs import Run
from ..._control.status import Mirrored, Notice, State, Status
from ..._control.threads import new_lock
from ..kernel.channel import Channel
from ..kernel.output import Route
from ..kernel.tracebacks import Tracebacks
from . import card, summary
from .widget import Panel

_SECONDS_BETWEEN_UPDATES = 0.24
_SECONDS_BETWEEN_CHARTS = 1.0
_NO_VIEW_AFTER = 3.0  # seconds without a view of the widget, after which progress is also given as text
_WIDGET = "application/vnd.jupyter.widget-view+json"


class Presenter:
    """Its lock lets one thread draw at a time: its own, or a waiting cell's."""

    def __init__(
        self,
        shell: InteractiveShell,
        run: Run,
        route: Route,
        channel: Channel,
        tracebacks: Tracebacks,
        switch: Callable[[], None],
    ) -> None:
        """`switch` is for the button that continues an earlier attempt."""
        self.route = route
        self.is_superseded = False  # another run takes its place, so its stop is no news
        self.is_released = False  # by the Background button
        self._shell, self._control, self._channel, self._tracebacks = shell, run._control, channel, tracebacks
        self._is_rank_zero = run._runner.is_rank_zero
        self._kernel = getattr(shell, "kernel", None)
        self._panel: Panel | None = None
        self._display_id, self._text_id = uuid.uuid4().hex, uuid.uuid4().hex
        self._lock = new_lock()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._claims = self._announced = 0
        self._is_waiting = self._is_final = self._shows_text = False
        self._drawn: tuple[object, ...] = ()
        self._began = self._drawn_at = self._text_at = time.monotonic()
        self._charts_at = 0.0
        self._mirror: Mirrored | None = None  # as last drawn; it may change after the run has ended
        self._control.on_notice = self._say
        route.log_file = run._runner.output_file
        if self._control.state._is_live:
            # nbconvert and its like allow no input, and have nobody to click.
            if self._kernel and getattr(self._kernel, "_allow_stdin", True):
                self._panel = Panel(run._runner, self._release, switch)
                channel.comm_ids |= self._panel.comm_ids
            self._control.on_change.append(lambda: self._wake.put(None))
            threading.Thread(target=self._keep_up, name="train-panel", daemon=True).start()

    @property
    def has_buttons(self) -> bool:
        return self._panel is not None and self._channel.works

    def show(self, route: Route | None = None) -> None:
        """By default, in the cell that is running."""
        with self._lock:
            self._show(route or Route(self._kernel))

    def move_to_this_cell(self) -> None:
        before = self.route.parent
        self.route.follow_this_cell()
        if self.route.parent != before:
            self.show()

    @contextlib.contextmanager
    def claimed(self, *, is_waiting: bool = False) -> Iterator[Presenter]:
        """A cell takes over telling the user how the run paused or ended."""
        with self._lock:
            self._claims, self._is_waiting, self.is_released = self._claims + 1, is_waiting, False
        self._wake.put(None)
        try:
            yield self
        finally:
            self._claims, self._is_waiting = self._claims - 1, False
            self._wake.put(None)

    def take_summary(self, only: State | None = None) -> str:
        """What the latest transition has to say, once."""
        with self._control.lock:
            if only not in (None, self._control.state):
                return ""
            is_new, self._announced = self._announced != self._control.transitions, self._control.transitions
            text = self._control.summary if is_new and not self.is_superseded else ""
            mirror = self._control.mirror if is_new and not self.is_superseded else None
            is_due = mirror and self._control.state is not State.running
        return "\n".join(filter(None, [text, mirror.sentence() if mirror and is_due else ""]))

    def refresh(self) -> None:
        with self._lock, _log.ignoring(Exception, "drawing the panel"):
            self.route.flush()
            if not self._is_final or (self._control.mirror and self._control.mirror.status() != self._mirror):
                self._draw(self._control.status())

    def close(self) -> None:
        if self._panel:
            self._channel.comm_ids -= self._panel.comm_ids
            self._panel.close()

    def _release(self) -> None:
        self.is_released = self._is_waiting

    def _say(self, notice: Notice) -> None:
        text, control = notice.text, self._control
        # What is said on the way back is about a resume that is ending, or about its verdict.
        goes_on = self._is_waiting and not control.options.command and control.activity != "catching up"
        if notice.is_warning and "`%train " in text and goes_on:
            how = "press Background" if self.has_buttons else "interrupt it, twice if need be"
            text += f"\nOther cells queue behind this one while it waits, so {how} before you type that."
        self.route.say(text, is_warning=notice.is_warning)

    def _keep_up(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=0.25)
            while not self._wake.empty():
                self._wake.get()
            has_ended = not (
                self._control.state._is_live or (self._control.mirror and self._control.mirror.is_active())
            )
            self.refresh()
            with self._lock:
                if not self._claims:
                    self._announce()
                    if has_ended:
                        self._control.on_change.clear()
                        return

    def _announce(self) -> None:
        control, is_new = self._control, self._announced != self._control.transitions
        if text := self.take_summary():
            self.route.say(
                text, is_warning=bool(control.state is State.failed or control.save_error or control.divergence)
            )
        with _log.ignoring(Exception, "showing a background run's outcome"):
            if is_new and control.state is State.failed and control.error:
                self.route.say(self._tracebacks.as_text(control.error, control.traceback), is_warning=True)
            elif is_new and control.state is State.finished and control.value is not None:
                if self._kernel and self._shell.display_formatter:
                    self.route.display(self._shell.display_formatter.format(control.value)[0])
                else:
                    self.route.say(repr(control.value))

    def _show(self, route: Route) -> None:
        status = self._control.status()
        if self._kernel is None:
            if status.step:
                print(summary.paragraph(status))
        elif self._panel and status.state._is_live:
            self._panel.update(status, is_waiting=self._is_waiting, with_charts=True)
            route.display({_WIDGET: self._panel.view, "text/plain": summary.paragraph(status)}, self._display_id)
            route.display(self._text(status), self._text_id)
        else:
            route.display(_static(status), self._display_id)

    def _draw(self, status: Status) -> None:
        now = time.monotonic()
        key = status.state, status.activity, status.wanted, status.checkpoint, self._is_waiting, status.warnings
        has_turned = key[0] != (self._drawn or (State.running,))[0]
        is_urgent = has_turned or key[2:5:2] != self._drawn[2:5:2] or (self._panel and self._panel.was_clicked())
        if not (is_urgent or self._is_final) and now - self._drawn_at < _SECONDS_BETWEEN_UPDATES:
            return
        self._drawn, self._drawn_at = key, now
        if self.route.was_cleared:
            self.route.was_cleared = False
            self._show(self.route)
        if self._panel:
            with_charts = has_turned or now - self._charts_at > _SECONDS_BETWEEN_CHARTS
            self._charts_at = now if with_charts else self._charts_at
            self._panel.update(status, is_waiting=self._is_waiting, with_charts=with_charts)
        self._is_final = not status.state._is_live
        self._mirror = status.mirror
        self._draw_text(status, now, has_turned)

    def _draw_text(self, status: Status, now: float, has_turned: bool) -> None:
        if self._kernel is None:
            is_due = now - self._text_at > min(60.0, max(2.0, (now - self._began) / 4))
            if is_due and self._is_waiting and self._is_rank_zero and status.state is State.running:
                self._text_at = now
                self.route.say(summary.line(status))
        elif self._is_final:
            # What a saved notebook keeps. A widget would be dead once its kernel is.
            self.route.display(_static(status), self._display_id, update=True)
            self.route.display(_NOTHING, self._text_id, update=True) if self._panel else None
        elif self._panel is None:
            if has_turned or now - self._text_at > 2.0:
                self._text_at = now
                self.route.display(_static(status), self._display_id, update=True)
        else:
            needs_text = not self._panel.has_view and now - self._began > _NO_VIEW_AFTER
            if needs_text != self._shows_text or (needs_text and (has_turned or now - self._text_at > 1.0)):
                self._shows_text, self._text_at = needs_text, now
                self.route.display(self._text(status), self._text_id, update=True)

    def _text(self, status: Status) -> dict[str, str]:
        return {"text/plain": summary.line(status)} if self._shows_text else _NOTHING


_NOTHING = {"text/plain": ""}  # a front end drops an output with no data at all, and then its updates too


def _static(status: Status) -> dict[str, str]:
    return {"text/html": card.whole(status), "text/plain": summary.paragraph(status)}
