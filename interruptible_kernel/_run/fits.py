"""A framework's `fit`, seen as one more open function with a loop over epochs and one over batches.

An adapter reports to a `Fit`, and gets safe points, checkpoints, progress and re-entry as any loop does:

    batches = fit.feed(lambda: iter(loader), len(loader))     at the start of each epoch
    fit.boundary()                                            before each step draws its data
    fit.step_done(loss=loss)                                  after it

When `fit.is_resuming`, the adapter starts the framework at `fit.epoch`. The feed then catches up, and restores
the state.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .._source.sites import Scope
from .._state import randomness
from .._state.randomness import States
from .draws import Counted, Draws
from .frames import Frame, Loop, Role

if TYPE_CHECKING:
    from .session import Session

_LOOPS = ast.parse("for epoch in epochs:\n    for batch in loader:\n        pass")
_OWN_GENERATOR = "the loader's own"


class FitFrame(Frame):
    __slots__ = ("doubts", "note", "opened", "state")

    def __init__(self, name: str, caller: Frame, state: Callable[[], dict[str, Any]]) -> None:
        super().__init__(Scope(name, _LOOPS.body, _LOOPS), sys._getframe(), caller)
        self.state = state
        self.note: dict[str, Any] = {}  # what the adapter needs before the state is back
        self.opened: States = {}
        self.doubts: set[str] = set()

    def variables(self) -> dict[str, Any]:
        return self.state()

    def visible(self) -> Mapping[str, Any]:
        return self.state()

    def assign(self, values: Mapping[str, Any]) -> None:
        """The state is restored in place."""

    def replaced(self, restored: Mapping[str, Any]) -> list[str]:
        """The lists whose saved objects had to be made anew, which the framework knows nothing of."""
        lists = {name: live for name, live in self.state().items() if type(live) is list and name != "arguments"}
        return [name for name, live in lists.items() if list(map(id, live)) != list(map(id, restored.get(name, live)))]

    def owns(self, name: str) -> bool:
        return True


class Fit:
    def __init__(self, session: Session, name: str, state: Callable[[], dict[str, Any]]) -> None:
        self._session, self._tracer = session, session.tracer
        self.frame = FitFrame(name, self._tracer.frame, state)
        epochs, batches, _ = self.frame.scope.sites
        self._epochs, self._batches = Loop(epochs, Role.OUTER), Loop(batches, Role.STEP, over_loader=True)
        self._saved: dict[str, Any] | None = None
        self._has_begun = True
        self._drawn = 0  # at the latest boundary

    @property
    def is_resuming(self) -> bool:
        return self._saved is not None

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next feed is for, from the start of this call."""
        return self._epochs.passes

    @property
    def note(self) -> dict[str, Any]:
        return self.frame.note

    def expect(self, epochs: int | None) -> None:
        self._epochs.total = epochs if epochs and epochs > 0 else None

    def expect_steps(self, steps: float) -> None:
        self._batches.total = steps if isinstance(steps, int) else None

    def doubt(self, reason: str) -> None:
        """Something that a resume would not bring back."""
        self.frame.doubts.add(reason)

    def run(self, body: Callable[[], Any]) -> Any:
        tracer, frame = self._tracer, self.frame
        assert frame.caller
        if tracer.replay and tracer.replay.has_result(frame.caller, frame.scope):
            return tracer.recorded()
        tracer.promote_open_loops()
        tracer.push(frame)
        try:
            if tracer.replay:
                if frame.script is None:
                    tracer.replay.refuse(f"{frame.scope.name} would train before the run is back where it stopped.")
                self._saved = frame.script.record
                frame.note, self._epochs.passes = self._saved["note"], self._saved["loops"][0]["passes"] - 1
            frame.value = body()
            if self._epochs.passes and not self.is_resuming:
                self._session.progress.complete(frame, self._epochs)
            return frame.value
        finally:
            frame.loops.clear()
            tracer.step = tracer.step_frame = None
            tracer.pop(frame)

    def feed(self, start: Callable[[], Iterator[Any]], steps: int | None, generator: Any = None) -> Counted:
        """Start an epoch. `generator` is one that only the loader uses."""
        chance, own, saved, replay = (
            self._tracer.chance,
            {_OWN_GENERATOR: generator} if generator else {},
            self._saved,
            self._tracer.replay,
        )
        if saved and replay:
            chance.loaders.forget_passes()  # the framework has started its loader for the wrong epoch
            chance.restore(opened := replay.revival.moment.states(saved["opened"]))
            randomness.restore(opened, own)
        self.frame.opened = chance.capture() | randomness.capture(own)
        loop = self._batches = Loop(self._batches.site, Role.STEP, over_loader=True, total=steps)
        loop.draws = Draws(iterator := start(), chance)
        loop.draws.on_error = self._fetch_failed
        self._epochs.passes += self._has_begun  # a loader may be started twice for one epoch
        self._epochs.is_inside, self._has_begun = True, False
        self.frame.loops[:] = self._epochs, loop
        self._tracer.open_training_loop(self.frame, loop)
        self._drawn = 0
        if saved and replay:
            replay.arrive(self.frame, loop, saved["loops"][1])
            self._saved = None
        return Counted(iterator, loop.draws)

    @property
    def steps_in_epoch(self) -> int:
        return self._batches.passes

    def boundary(self) -> None:
        loop, self._has_begun = self._batches, True
        assert loop.draws
        if self._session.attention:
            self._session.safe_point(self.frame, loop)
        self._drawn, self._tracer.waited, loop.draws.waited = (
            loop.draws.count,
            self._tracer.waited + loop.draws.waited,
            0.0,
        )
        if not self._tracer.has_stepped:
            self._tracer.has_stepped = True
            self._session.first_step()

    def step_done(self, **figures: Any) -> None:
        self._batches.passes += 1
        self._tracer.count_step()
        self._session.note_step(self.frame, self._batches)
        self.log(figures)

    def log(self, figures: Mapping[str, Any]) -> None:
        self._session.tracking.add(self._session.step, figures)

    def _fetch_failed(self, draws: Draws, error: BaseException) -> None:
        if draws.count == self._drawn and not self.is_resuming:
            self._session.fetch_failed(self.frame, self._batches, draws, error)
