"""How a run pauses or ends: its last checkpoint, and what the user is told."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from .. import _text
from .._errors import TrainingError
from .._source.sites import Site
from .._state import fingerprint
from .._state.marks import Mark
from .._store import copies
from . import thread
from .advice import after_a_fix, how_to_continue, last_checkpoint
from .frames import Frame, Loop
from .journal import marks_of
from .loop_hooks import Unwind
from .snapshot import Capture, Snapshot
from .status import State

if TYPE_CHECKING:
    from .session import Session


class Ending:
    def __init__(self, session: Session) -> None:
        self.was_restored = False
        self._session = session
        self._loop_end: Snapshot | None = None
        self._lacked_memory = False
        self._can_go_on = False  # whether a resume could carry on from the loop's end
        self._addresses: list[tuple[Any, ...]] = []
        self._marks: list[Mark] = []

    def note_loop_end(self, frame: Frame, loop: Loop, breaking_at: Site | None) -> None:
        """Keep the state as the loop ends: the code after it may change it, and a longer loop goes on from here."""
        self._loop_end = None
        with contextlib.suppress(Exception):  # the last checkpoint will report what cannot be captured
            snapshot = self._session.snapshot(lambda capture: capture.of_position(repeat_pass=loop.is_inside))
            saver = self._session.saver
            self._lacked_memory = not saver.has_room_for(sum(map(fingerprint.byte_count, snapshot.tensors)))
            if self._lacked_memory:
                return
            saver.wait()
            snapshot.record["break"] = breaking_at and breaking_at.index
            self._addresses = list(map(_address, snapshot.tensors))
            self._loop_end = dataclasses.replace(
                snapshot, originals=[], **saver.staging.copy(snapshot.copied_parts())()
            )
            self._can_go_on = breaking_at is None or not getattr(loop.site.node, "orelse", None)
            self._marks = [mark for open_frame in frame.stack() for mark in marks_of(open_frame)]

    def holds_the_staging(self) -> bool:
        """The copy from the loop's end is of use only until another step is taken."""
        if self._loop_end and self._loop_end.step != self._session.step:
            self._loop_end, self._marks = None, []
        return self._loop_end is not None

    def paused(self) -> str:
        session = self._session
        start = f"Paused at {session.status().position}."
        if session.save_error:
            rescue = (
                "\nThe run is still in memory. Make room and `%train save`, or save elsewhere with "
                "`%train save --dir PATH`; then `%train resume`."
            )
            return f"{start} {session.save_error} {last_checkpoint(session.checkpoint)}" + rescue * (
                not session.options.command
            )
        return f"{start} Saved {session.checkpoint}.\n{how_to_continue(session.options)}"

    def conclude(self, outcome: BaseException | None, *, is_fresh: bool) -> tuple[State, str]:
        session = self._session
        session.clock.stop()
        session.saver.wait()
        if (outcome is None and not session.tracer.unwinding) or self.was_restored:
            summary = self._finish()
            session.look()
            return State.finished, summary
        session.look()
        is_fresh = is_fresh or (isinstance(outcome, Exception) and self._save_the_loops_end())
        self._loop_end, self._marks = None, []
        at = session.status().position if is_fresh else f"step {session.step:,}"  # the bars may lag
        if isinstance(outcome, KeyboardInterrupt) and not session.tracer.has_stepped:
            session.fail_with(thread.without_our_frames(outcome))
            return State.stopped, "Interrupted before the first step."
        if outcome is None or isinstance(outcome, Unwind) or session.is_torn:
            if is_fresh:
                return (
                    State.stopped,
                    f"Stopped at {at}. Saved {session.checkpoint}.\n{how_to_continue(session.options)}",
                )
            torn = " Memory may hold half a step." if session.is_torn and session.tracer.has_stepped else ""
            return State.stopped, f"Stopped at {at}.{torn} {last_checkpoint(session.checkpoint)}"
        session.fail_with(thread.without_our_frames(outcome))
        if isinstance(outcome, TrainingError):
            return State.failed, ""
        return State.failed, self._failure(at, session.supervisor.explain(outcome), is_fresh)

    def _save_the_loops_end(self) -> bool:
        """An error in the code after the loop must not cost the training."""
        session, snapshot = self._session, self._loop_end
        if not (snapshot and self.holds_the_staging() and self._can_go_on and session.team.size == 1):
            return False
        session.try_to_save(lambda: session.saver.save(snapshot, in_background=False))
        return session.save_error is None

    def _failure(self, at: str, explanation: str, is_fresh: bool) -> str:
        session = self._session
        if not session.tracer.has_stepped:
            return explanation and f"Failed before the first step.\n{explanation}\nSaved: nothing; no step had run."
        options, is_at_hand = session.options, not (session.options.is_apart or session.options.command)
        if is_fresh:
            kept = f"The checkpoint is from between two steps, so nothing is lost: {session.checkpoint}."
        else:
            torn = "Memory may hold half a step, so it was not saved. " * is_at_hand
            kept = torn + last_checkpoint(session.checkpoint)
        lines = [f"Failed at {at}.", explanation, f"Saved: {kept}", after_a_fix(options) if session.checkpoint else ""]
        if is_at_hand:
            lines.append(
                "The error is `ik.get().error`. Its traceback keeps the step's tensors for `%debug`; `%train "
                "stop` drops it."
            )
        return "\n".join(filter(None, lines))

    def _finish(self) -> str:
        session = self._session
        if self.was_restored:
            return ""
        session.set_activity("saving")
        session.save_error = None
        session.try_to_save(self._save_the_end)
        done = f"Finished {session.step:,} steps in {_text.duration(session.clock.elapsed)}."
        if session.save_error:
            return f"{done} {session.save_error} The results are in memory only: save them with torch.save()."
        return f"{done} Saved {session.checkpoint}."

    def _save_the_end(self) -> None:
        session, loop_end = self._session, self._loop_end
        cell = session.tracer.frame
        session.tracer.journal.end(cell)
        if loop_end:
            # A resume makes the objects that were there at the loop's end, and no later ones.
            session.marks.forget(set(marks_of(cell)) - set(self._marks))
            for mark in self._marks:
                if mark.get() is not None:
                    session.marks.register(mark)
        snapshot = session.snapshot(Capture.of_end)
        snapshot.record |= {"finished": True, "lacked_memory": self._lacked_memory}
        more = {}
        if loop_end:
            live = {_address(tensor): tensor for tensor in snapshot.tensors}
            pairs = zip(self._addresses, loop_end.tensors, strict=True)
            loop_end.tensors = [live[at] if at in live and _is_equal(live[at], copy) else copy for at, copy in pairs]
            more["loop_end"] = {key: part for key, part in loop_end.contents().items() if key != "objects"}
        self._loop_end, self._marks = None, []
        session.saver.save(snapshot, in_background=False, more=more)


def _address(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (
        (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if copies.is_dense(tensor) else (id(tensor),)
    )


def _is_equal(live: torch.Tensor, copy: torch.Tensor) -> bool:
    return copies.is_dense(live) and live.shape == copy.shape and torch.equal(live.cpu(), copy)
