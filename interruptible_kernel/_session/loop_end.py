"""Keeps a copy of the state as the training loop ends.

The code after the loop may change that state, by loading the best weights, say. But a longer loop has to go on from
where the loop ended, and so does a run whose later code has failed. Where memory is too short, no copy is kept.

For a loop that Finish has cut, the copy is of that moment, before the rest of the epoch. For a framework's `fit`, it is
from before the callbacks that end the training.
"""

from __future__ import annotations

import dataclasses

import msgspec
import torch

from .._checkpoint.commit import LOOP_END
from .._checkpoint.saver import Saver
from .._checkpoint.snapshot import Snapshot
from .._source.sites import Site
from .._state import fingerprint
from .._state.object_registry import TrackedObject
from .._store import copies
from .._store.file import Contents
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import Frame, Loop
from .._tracing.journal import objects_of
from .._tracing.trace import Trace


class LoopEnd:
    """The copy lies in the saver's staging memory, and is of use only until another step is taken."""

    def __init__(self, trace: Trace, saver: Saver) -> None:
        self.lacked_memory = False
        self._trace, self._saver = trace, saver
        self._snapshot: Snapshot | None = None
        self._can_go_on = self._is_cut = False
        self._addresses: list[tuple[object, ...]] = []
        self._objects: list[TrackedObject] = []

    def keep(self, snapshot: Snapshot, frame: Frame, loop: Loop, breaking_at: Site | None) -> None:
        self.lacked_memory = not self._saver.has_room_for(sum(map(fingerprint.byte_count, snapshot.tensors)))
        if self.lacked_memory:
            return
        self._saver.wait()
        snapshot.record.breaking_at = breaking_at.index if breaking_at else None
        self._addresses = list(map(_address, snapshot.tensors))
        copied = self._saver.staging.copy(snapshot.copied_parts())()
        self._snapshot = dataclasses.replace(snapshot, originals=[], **copied)
        skips_else = breaking_at is not None and bool(getattr(loop.site.node, "orelse", None))
        self._can_go_on, self._is_cut = not (skips_else or isinstance(frame, FitFrame)), loop.is_cut
        self._objects = [tracked for open_frame in frame.stack() for tracked in objects_of(open_frame)]

    def discard(self) -> None:
        self._snapshot, self._objects = None, []

    def is_current(self) -> bool:
        if self._snapshot and self._snapshot.step != self._trace.journal.steps:
            self.discard()
        return self._snapshot is not None

    def resumable(self) -> Snapshot | None:
        return self._snapshot if self.is_current() and self._can_go_on else None

    def only_to_load(self) -> Snapshot | None:
        if not (self.is_current() and self._snapshot):
            return None
        record = msgspec.structs.replace(self._snapshot.record, obstacles=["it is from the very end of a `fit`"])
        return dataclasses.replace(self._snapshot, record=record)

    def suits_an_error(self) -> bool:
        """From a cut, the rest of the epoch would run again, so a later restore point is better."""
        return self.resumable() is not None and not self._is_cut

    def restore_registry(self) -> None:
        """A resume makes the objects that were there at the loop's end, and no later ones."""
        if self.is_current():
            registry = self._trace.registry
            registry.forget(set(objects_of(self._trace.frame)) - set(self._objects))
            for tracked in self._objects:
                if tracked.get() is not None:
                    registry.register(tracked)

    def take_contents(self, last: Snapshot) -> Contents:
        """For the last checkpoint. A tensor that has not changed since is stored once."""
        snapshot = self._snapshot
        self.discard()
        if snapshot is None or snapshot.record.obstacles:
            return {}
        live = {_address(tensor): tensor for tensor in last.tensors}
        pairs = zip(self._addresses, snapshot.tensors, strict=True)
        snapshot.tensors = [live[at] if at in live and _is_equal(live[at], copy) else copy for at, copy in pairs]
        return {LOOP_END: {key: part for key, part in snapshot.contents().items() if key != "objects"}}


def _address(tensor: torch.Tensor) -> tuple[object, ...]:
    return (
        (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if copies.is_dense(tensor) else (id(tensor),)
    )


def _is_equal(live: torch.Tensor, copy: torch.Tensor) -> bool:
    return copies.is_dense(live) and live.shape == copy.shape and torch.equal(live.cpu(), copy)
