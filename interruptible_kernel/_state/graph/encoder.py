"""Turns a graph of live objects into a flat table of nodes and a list of tensors. The tensors are not copied."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch

from .. import batches, fingerprint
from ..object_registry import ObjectRegistry, TrackedObject
from ..objects import kinds, values
from ..objects.kinds import SCALARS, Kind
from ..objects.looking import is_a, needs_grad
from ..rebuilding import is_irreplaceable
from ..walk import MAX_DEPTH
from . import packing
from .graph import Graph
from .nodes import Node, Saved, SavedPosition
from .numbering import ABSENT

_READ_AT_ONCE = 2**24  # bytes of inputs that a capture may read while training waits
WRAP_IT = "Wrap it in a class with state_dict() and load_state_dict()"


class IteratorPositions(Protocol):
    """Knows how far the run has drawn from its iterators."""

    def saved_position(self, iterator: object) -> SavedPosition | None: ...


# A codec's first half: (encoder, node, value, tracked). It fills in the node, with `encoder.child` for each part.
Save = Callable[["Encoder", Node, Any, TrackedObject | None], None]


class Encoder:
    """Builds the table of nodes for one checkpoint. The codecs fill in each node."""

    def __init__(
        self, registry: ObjectRegistry, codecs: Mapping[Kind, Save], positions: IteratorPositions | None = None
    ) -> None:
        self.nodes: list[Node] = []
        self.tensors: list[torch.Tensor] = []
        self.blob = bytearray()
        self.globals: set[str] = set()  # the notebook's variables that the functions met so far use
        self.problems: list[str] = []  # why a resume would not be exact
        self.sizes: collections.Counter[str] = collections.Counter()  # bytes by variable, weights left out
        self.weight_bytes = 0
        self.weights: list[torch.Tensor] = []
        self.originals: list[torch.Tensor] = []
        self.skipped: list[object] = []  # inputs
        self.shards: dict[tuple[object, ...], tuple[int, torch.Tensor, str]] = {}  # by identity: place, tensor, path
        self.frozen_bytes = 0
        self.devices: set[torch.device] = set()  # the accelerators that saved tensors are on
        self.recurrent: list[tuple[str, torch.nn.RNNBase]] = []  # with their paths
        self.untracked_iterators: set[str] = set()
        self.own_objects: set[int] = set()  # `self` of an open method, saved whole whatever its state_dict() says
        self.excluded: set[int] = set()
        self.queues: list[str] = []
        # With `defers`, large inputs are taken to be unchanged, and the caller has to prove those in `unproven`.
        self.defers = False
        self.skips_insides = False  # of iterators
        self.unproven: list[TrackedObject] = []
        self.registry = registry
        self.positions, self._codecs = positions, codecs
        self.indexes: dict[object, int] = {}
        self._alive: list[object] = []  # so that no id is reused
        self._noted = 0  # how many of those are in `_with_nodes`
        self.path: list[object] = []
        # How many modules or optimizers, objects with a state_dict(), and iterators the path goes through.
        self.in_weights = self.in_protocol = self.in_iterator = 0
        self._bytes_read = 0
        # Weakly: in a cycle, all that has been encoded would stay alive until the next garbage collection.
        self.packer = packing.Packer(weakref.proxy(self))
        self._verdicts: dict[TrackedObject, bool] = {}
        self._objects_in: dict[TrackedObject, set[int]] = {}
        self.cells: dict[int, int] = {}

    def variable(self, name: str, value: object) -> Saved:
        outer, self.path = self.path, [name]
        try:
            return self.encode(value)
        finally:
            self.path = outer

    def graph(self) -> Graph:
        return Graph(self.nodes, self.tensors, bytes(self.blob))

    def has_met(self, value: object) -> bool:
        return id(kinds.unwrapped(value)) in self.indexes or self.packer.numbering.of(value) != ABSENT

    def has_a_node(self, value: object) -> bool:
        return id(value) in self.indexes or self.registry.of(value) is not None

    def with_nodes(self, ids: Iterable[int]) -> set[int]:
        """Those that have a node, or need one."""
        self._with_nodes.update(map(id, self._alive[self._noted :]))
        self._noted = len(self._alive)
        return self._with_nodes.intersection(ids)

    @functools.cached_property
    def _with_nodes(self) -> set[int]:
        return {id(value) for tracked in self.registry.all() if (value := tracked.get()) is not None} | self.excluded

    def is_shared_with_an_input(self, items: Any, tracked: TrackedObject | None) -> bool:
        """Whether some of the objects are also in other data. Copies would not be found there by their identity."""
        for other in self.registry.inputs() if tracked is None or tracked.is_watched else ():
            if other is not tracked and other.kind in (Kind.SEQUENCE, Kind.MAPPING):
                if other not in self._objects_in:
                    parts = batches.levels_under([other.get()], 3)
                    records = (part for part in parts if batches.is_a_record_class(type(part[0])))
                    self._objects_in[other] = {id(one) for part in records for one in part}
                if self._objects_in[other] and not self._objects_in[other].isdisjoint(map(id, items)):
                    return True
        return False

    def encode(self, value: Any) -> Saved:
        cls = type(value)
        if cls in SCALARS and (cls is not str or len(value) < 10_000):
            return value  # type: ignore[no-any-return]
        value = kinds.unwrapped(value)
        key = value if cls is bytes and len(value) < 10_000 else id(value)
        index = self.indexes.get(key)
        if index is None:
            index = self.indexes[key] = len(self.nodes)
            self._alive.append(value)
            node: Node = {}
            self.nodes.append(node)
            if (number := self.packer.numbering.of(value)) != ABSENT:
                node.update({"kind": "member", "number": number})
            else:
                self._fill(node, value)
        return [index]

    def child(self, step: object, value: object) -> Saved:
        if type(value) in SCALARS and type(value) is not str:
            return value  # type: ignore[return-value]
        self.path.append(step)
        try:
            return self.encode(value)
        finally:
            self.path.pop()

    def _fill(self, node: Node, value: object) -> None:
        kind, tracked = kinds.kind_of(value), self.registry.of(value)
        if id(value) in self.excluded:
            kind, tracked = Kind.IGNORED, None
        elif kind is Kind.PROTOCOL and id(value) in self.own_objects:
            kind = Kind.INSTANCE
        node["kind"] = kind.value
        if tracked:
            node["origin"] = tracked.origin
            if tracked.is_watched and self._as_unchanged(node, tracked):
                return
        if len(self.path) > MAX_DEPTH:
            self.unsaved(node, value, "is nested too deeply to be saved. Keep it in a flatter form")
            return
        if not tracked and len(self.path) == 1 and kind is Kind.INSTANCE and _cannot_be_made(value):
            self.problem(value, "was made by code that does not run again. Make it before the loop")
        is_weights = kind is Kind.MODULE or kinds.is_optimizer_or_scheduler(value)
        self.in_weights += is_weights
        try:
            self._codecs[kind](self, node, value, tracked)
        finally:
            self.in_weights -= is_weights

    def _as_unchanged(self, node: Node, tracked: TrackedObject) -> bool:
        """Describe an input in place of storing it."""
        if needs_grad(tracked.get()) or (order := tracked.order()) is None:
            return False
        if not self._is_unchanged(tracked):
            return False
        if tracked.is_input and all(map(self._is_unchanged, tracked.sources)):
            node.update(
                {"kind": "input", "sum": tracked.digest, "order": self.child("order", order) if order else None}
            )
            self.skipped.append(tracked.get())
            return True
        node["unchanged"] = True
        return False

    def _is_unchanged(self, tracked: TrackedObject) -> bool:
        if tracked not in self._verdicts:
            value = tracked.get()
            # Only the training thread may touch a device.
            can_wait = (
                self.defers
                and tracked.is_input
                and value is not None
                and not tracked.is_on_a_device
                and (not is_a(value, torch.Tensor) or value.is_cpu)
            )
            if can_wait and self._bytes_read + tracked.cost > _READ_AT_ONCE and tracked.may_be_unchanged():
                self.unproven.append(tracked)
                self._verdicts[tracked] = True
            else:
                self._bytes_read += tracked.cost
                self._verdicts[tracked] = tracked.is_unchanged()
        return self._verdicts[tracked]

    def store(self, tensor: torch.Tensor, *, is_weights: bool = False) -> int:
        self.count_bytes(fingerprint.byte_count(tensor), is_weights)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def count_bytes(self, size: int, is_weights: bool = False) -> None:
        if is_weights or self.in_weights:
            self.weight_bytes += size
        elif self.path:
            self.sizes[str(self.path[0])] += size

    def store_bytes(self, data: bytes) -> list[int]:
        self.count_bytes(len(data))
        self.blob += data
        return [len(self.blob) - len(data), len(data)]

    def unsaved(self, node: Node, value: object, why: str = f"cannot be saved. {WRAP_IT}") -> None:
        node.update({"kind": Kind.OPAQUE.value, "cls": values.name_of(type(value))})
        self.problem(value, why)

    def problem(self, value: object, why: str) -> None:
        if not self.in_protocol:
            self.problems.append(f"`{self.where()}` ({type(value).__name__}) {why}")

    def where(self) -> str:
        return "".join(f".{step}" if is_a(step, str) else f"[{step}]" for step in self.path).lstrip(".")


def _cannot_be_made(value: object) -> bool:
    return is_irreplaceable(value, Kind.INSTANCE) and not kinds.has_native_state(value)
