"""A framework's `fit`, seen as one more open function with a loop over epochs and one over batches.

An adapter reports to a `Fit`, and gets safe points, checkpoints, progress and re-entry as any loop does:

    batches = fit.feed(lambda: iter(loader), len(loader))     at the start of each epoch
    fit.boundary()                                            before each step draws its data
    fit.step_done(loss=loss)                                  after it

When `fit.is_resuming`, the adapter starts the framework at `fit.epoch`. The feed then catches up, and restores
the state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._data.iterator_tracking import TrackedIterator
from .._data.named_iterators import CountingIterator
from .._state.objects import randomness
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import Loop, Role
from .._tracing.protocols import SavedFit
from .._tracing.tracer import Tracer

_OWN_GENERATOR = "the loader's own"


class Fit:
    """One call of a framework's training method. This is all that an adapter sees of the run."""

    def __init__(self, tracer: Tracer, name: str, state: Callable[[], dict[str, Any]]) -> None:
        self._trace, self._calls = tracer.trace, tracer.calls
        self.frame = FitFrame(name, self._trace.frame, state)
        epochs, batches, _ = self.frame.scope.sites
        self._epochs, self._batches = Loop(epochs, Role.OUTER), Loop(batches, Role.STEP, over_loader=True)
        self._saved: SavedFit | None = None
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
        trace, frame = self._trace, self.frame
        assert frame.caller
        if trace.replay and trace.replay.has_result(frame.caller, frame.scope):
            return self._calls.recorded()
        trace.promote_open_loops()
        if trace.watcher:
            trace.watcher.release()
        self._calls.push(frame)
        try:
            if trace.replay:
                self._saved = trace.replay.saved_fit(frame)
                frame.note, self._epochs.passes = self._saved.note, self._saved.epochs_begun - 1
            frame.value = body()
            if self._epochs.passes and not self.is_resuming:
                trace.listener.fit_ends(frame, self._epochs)
            return frame.value
        except Exception as error:
            if trace.step and not trace.replay:
                trace.listener.error_leaves(frame, trace.step, error)
            raise
        finally:
            frame.loops.clear()
            trace.step = trace.step_frame = None
            self._calls.pop(frame)

    def feed(
        self, start: Callable[[], Iterator[object]], steps: int | None, generator: object = None
    ) -> CountingIterator:
        """Start an epoch. `generator` is one that only the loader uses."""
        rng, saved, replay = self._trace.rng, self._saved, self._trace.replay
        own = {_OWN_GENERATOR: generator} if generator else {}
        if saved and replay:
            rng.loaders.forget_passes()  # the framework has started its loader for the wrong epoch
            rng.restore(saved.opened)
            randomness.restore(saved.opened, own)
        self.frame.opened = rng.capture() | randomness.capture(own)
        loop = self._batches = Loop(self._batches.site, Role.STEP, over_loader=True, total=steps)
        loop.draws = TrackedIterator(iterator := start(), rng)
        loop.draws.on_error = self._fetch_failed
        if self._has_begun and self._epochs.passes and not saved:
            self._trace.listener.fit_epoch_done(self._epochs)
        self._epochs.passes += self._has_begun  # a loader may be started twice for one epoch
        self._epochs.is_inside, self._has_begun = True, False
        self.frame.loops[:] = self._epochs, loop
        self._trace.open_training_loop(self.frame, loop)
        self._drawn = 0
        if saved and replay:
            replay.arrive(self.frame, loop)
            self._saved = None
        return CountingIterator(iterator, loop.draws)

    @property
    def steps_in_epoch(self) -> int:
        return self._batches.passes

    def boundary(self) -> None:
        loop, self._has_begun = self._batches, True
        assert loop.draws
        if self._trace.control.attention:
            self._trace.listener.safe_point(self.frame, loop)
        self._trace.waited += loop.draws.waited
        self._drawn, loop.draws.waited = loop.draws.count, 0.0
        self._trace.begin_stepping()

    def step_done(self, **metrics: object) -> None:
        self._batches.passes += 1
        self._trace.count_step()
        self._trace.listener.fit_step_done(self.frame, self._batches)
        self.log(metrics)

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._trace.listener.fit_logged(metrics)

    def _fetch_failed(self, draws: TrackedIterator, error: BaseException) -> None:
        if draws.count == self._drawn and not self.is_resuming:
            self._trace.listener.fetch_failed(self.frame, self._batches, draws, error)
