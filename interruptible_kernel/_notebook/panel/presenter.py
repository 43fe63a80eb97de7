"""Shows one run: its panel or text progress, its notices, and what became of it.

All drawing happens on a thread of its own. The run and signal handlers only wake it, so a slow or broken view
can neither hold up a step nor deadlock a handler.

A notebook's file does not hold widgets. So a plain copy of the panel goes before the widget, and is kept up to date.
The widget hides it; where there is no widget, the copy shows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator

from IPython.core.interactiveshell import InteractiveShell

from ... import _log
from ..._control.runs import Run
from ..._control.status import Mirrored, Notice, State, Status
from ..._control.threads import new_lock
from ..kernel.cell_outputs import NOTHING, WIDGET
from ..kernel.channel import Channel
from ..kernel.output import Route
from ..kernel.tracebacks import Tracebacks
from . import card, chart, summary
from .log import Log
from .widget import Panel

_SECONDS_BETWEEN_UPDATES = 0.24
_MOST_SECONDS_BETWEEN_CHARTS = 4.0  # and between copies; the longer a run, the less they change
_CHARTED = ("step", "curves", "abandoned", "best", "saved_at", "resumed_at", "epochs")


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
        self._copy_id = uuid.uuid4().hex
        self._widget_ids: list[str] = []  # one for each cell that shows it, or showing it would redraw the others
        self._lock = new_lock()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._claims = self._announced = 0
        self._is_waiting = self._is_final = self._is_orphaned = False
        self._drawn: tuple[object, ...] = ()
        self._copied: tuple[object, ...] = ()
        self._began = self._drawn_at = self._text_at = time.monotonic()
        self._charts, self._charted, self._charts_at = chart.Charts(), Status(""), 0.0
        self._outcome = ""  # the summary and traceback, for the log
        self._has_drawn_its_last = threading.Event()
        self._mirror: Mirrored | None = None  # as last drawn; it may change after the run has ended
        self._control.on_notice = self._say
        route.log_file = run._runner.output_file
        if self._control.state._is_live:
            # nbconvert and its like allow no input, and have nobody to click.
            if self._kernel and getattr(self._kernel, "_allow_stdin", True):
                self._panel = Panel(run._runner, self._copy_id, Log(self._read_the_log), self._release, switch)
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

    def show_after_a_refusal(self) -> None:
        """Running the run's own cell again has removed its panel."""
        if self.route.is_being_run_again():
            self.move_to_this_cell()
        elif self._panel and not self._panel.has_view:
            self.show()

    def leave(self) -> None:
        """The kernel is ending. This may be a signal handler, so the drawing is left to the thread."""
        if self._panel and not self._is_final:
            self._is_orphaned = True
            self._wake.put(None)
            self._has_drawn_its_last.wait(0.3)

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
        self.route.notices.append(notice.text)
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
            self._draw_charts(status)
            self._panel.update(status, is_waiting=self._is_waiting, charts=self._charts.live)
            route.pin(self._copy_id, self._copy(status))
            self._widget_ids.append(uuid.uuid4().hex)
            route.pin(self._widget_ids[-1], {WIDGET: self._panel.view, **NOTHING})
        else:
            self._draw_charts(status)
            route.pin(self._copy_id, self._copy(status))

    def _draw(self, status: Status) -> None:
        now, is_orphaned = time.monotonic(), self._is_orphaned and status.state._is_live
        key = status.state, status.wanted, self._is_waiting
        has_turned = is_orphaned or key[0] != (self._drawn or (State.running,))[0]
        is_urgent = has_turned or key != self._drawn or (self._panel and self._panel.was_clicked())
        if not (is_urgent or self._is_final) and now - self._drawn_at < _SECONDS_BETWEEN_UPDATES:
            return
        self._drawn, self._drawn_at, self._mirror = key, now, status.mirror
        self._is_final = is_orphaned or not status.state._is_live
        if self._kernel is None:
            self._draw_text(status, now)
            return
        if is_orphaned:
            status = dataclasses.replace(status, activity="kernel shut down")
        if has_turned:
            self._outcome = self._read_the_outcome(status)
        pause = min(_MOST_SECONDS_BETWEEN_CHARTS, max(1.0, (now - self._began) / 30))
        is_first = bool(status.curves) and not self._charts.live
        is_due = has_turned or self._is_final or is_first or now - self._charts_at > pause
        if is_due:
            self._charts_at = now
            self._draw_charts(status)
        if self._panel:
            charts = self._charts.live if is_due else None
            self._panel.update(status, is_waiting=self._is_waiting, charts=charts, is_orphaned=is_orphaned)
        is_hidden = self._panel is not None and self._panel.has_view
        if is_due and (has_turned or is_first or self._is_final or self._is_copy_stale(status, now, is_hidden)):
            self._copied, self._text_at = (status.step, status.checkpoint, status.warnings), now
            self.route.update(self._copy_id, self._copy(status))
        if self._is_final and self._panel:
            while self._widget_ids:
                self.route.update(self._widget_ids.pop(), NOTHING)  # a widget would be dead once its kernel is
            self._has_drawn_its_last.set()

    def _is_copy_stale(self, status: Status, now: float, is_hidden: bool) -> bool:
        """A paused run leaves it alone, or the notebook would never count as saved."""
        if status.state is State.paused and self._copied == (status.step, status.checkpoint, status.warnings):
            return False
        return not is_hidden or now - self._text_at > _MOST_SECONDS_BETWEEN_CHARTS - 1

    def _draw_charts(self, status: Status) -> None:
        if any(getattr(status, part) != getattr(self._charted, part) for part in _CHARTED):
            self._charts, self._charted = chart.charts(status), status

    def _draw_text(self, status: Status, now: float) -> None:
        is_due = now - self._text_at > min(60.0, max(2.0, (now - self._began) / 4))
        if is_due and self._is_waiting and self._is_rank_zero and status.state is State.running:
            self._text_at = now
            self.route.say(summary.line(status))

    def _copy(self, status: Status) -> dict[str, str]:
        has_a_widget = self._panel is not None and status.state._is_live and not self._is_final
        html = card.whole(status, self._charts, self._copy_id * has_a_widget)
        return {"text/html": html, "text/plain": summary.paragraph(status)}

    def _read_the_outcome(self, status: Status) -> str:
        control, lines = self._control, []
        if status.state is State.failed and (error := control.error):
            is_brief = hasattr(error, "_render_traceback_")
            lines = [str(error)] if is_brief else traceback.format_exception(type(error), error, control.traceback)
        return f"{control.summary}\n{''.join(lines)}"

    def _read_the_log(self) -> tuple[str, str, str]:
        return "\n".join(self.route.notices.copy()), self.route.recent, self._outcome
