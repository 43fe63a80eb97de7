"""Puts a saved graph back into live objects.

New objects would leave optimizers, closures and the user's other variables pointing at the old ones. So each node is
paired with the live object of the same origin, or else with the one in the same place, and restored in place. What has
no partner is made anew, without running any of its code. Nothing is written until all pairing and checking has passed.

An object that has no partner and needs its constructor cannot come back. The report names it.
"""

from __future__ import annotations

import inspect
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ... import _credentials
from .. import batches
from ..object_registry import ObjectRegistry, TrackedObject, maker
from ..objects import hooks, kinds, values, views
from ..objects.kinds import Kind
from . import tensor_placer
from .compare import Comparison
from .encoder import Encoder, Save
from .graph import Graph
from .moves import Moves
from .nodes import Column, Node, Saved
from .report import ResumeReport, is_inner_part
from .unpacking import Unpacker, tuple_class

MISSING: Any = object()
_MUTABLE = (Kind.TENSOR, Kind.ARRAY, Kind.SEQUENCE, Kind.MAPPING, Kind.INSTANCE)

# A codec's second half: (restorer, index, node, live, path). `live` is the node's partner, or MISSING if it has none.
# It resolves the parts, appends every change to `restorer.writes`, and returns `restorer.settle(index, the object)`.
Restore = Callable[["Restorer", int, Node, Any, str], Any]


class Restorer:
    """Pairs the nodes of one checkpoint with live objects, and collects the writes that the codecs ask for."""

    def __init__(
        self,
        graph: Graph,
        registry: ObjectRegistry,
        report: ResumeReport,
        save: Mapping[Kind, Save],
        restore: Mapping[str, Restore],
    ) -> None:
        self.graph, self.report = graph, report
        self._save, self._restore = save, restore
        self.iterators: dict[int, str] = {}  # the nodes met that have draws to catch up on, with their paths
        self.placer, self.moves = tensor_placer.TensorPlacer(), Moves(graph, registry)
        self.keeps_fixtures = False  # small unchanged data stays as it is when the data round it is other data
        self.pending: set[str] = set()  # the statements yet to run again, whose objects need not be made here
        # Unedited statements from after training began. They may have pruned or grown a model.
        self.reshaping: set[str] = set()
        self.strict = False  # an object in the same place has to fit, even if it has another origin
        self.is_resuming = False  # as opposed to loading, which calls no constructor
        self.has_caught_up = False  # the iterators have been drawn from, and can be checked
        self.on_lost_graph: Callable[[str], None] | None = None
        self.kept: set[tuple[int, object]] = set()  # nodes, or their parts by name, that stay as the user has them
        self.inputs: dict[TrackedObject, str] = {}
        self.registry, self.shards = registry, tensor_placer.ShardPlacer()
        self._origins = {node["origin"] for node in graph.nodes if "origin" in node}
        self.paired: dict[int, Any] = {}
        self._claimed: set[int] = set()
        self._visited: dict[int, object] = {}
        self.writes: list[Callable[[], object]] = []
        self.last_writes: list[Callable[[], object]] = []
        self.is_early = False
        self.in_optimizer = 0  # how many optimizers and schedulers the path goes through
        self.in_protocol = 0  # how many objects with a state_dict()
        self.blanks: set[int] = set()  # the ids of objects made without their constructors
        self.cells: dict[int, types.CellType] = {}
        self.handles: list[tuple[Any, int]] = []
        self.hook_places: dict[int, tuple[Any, int]] = {}
        self._samples: set[int] | None = None
        self.member_path = ""
        self.unpacker = Unpacker(graph.nodes, graph.tensors, weakref.proxy(self))  # no cycle, as in the encoder
        self._refills: list[Callable[[], object]] = []  # of packed objects
        self._lacks_a_member = self._lacks_a_class = False

    def begin(self, *, early: bool = False) -> None:
        """Start a pass. An early one serves a statement that is run again, and leaves weights alone."""
        self._visited, self.writes, self.last_writes, self.is_early = {}, [], [], early
        self._refills = []
        self.unpacker.begin(None if early else self._refills, afresh=self._lacks_a_member)
        self._lacks_a_member = False
        self.moves.update(is_resuming=self.is_resuming)
        self.report.has_moved = bool(self.moves.moved)

    def commit(self) -> None:
        self.report.refuse_misfits()
        writes, self.writes, self.last_writes = self._refills + self.writes + self.last_writes, [], []
        self._refills.clear()
        self.unpacker.note_commit()
        for write in writes:
            write()
        for handle, key in self.handles:
            if key in self.hook_places:
                hooks.point(handle, *self.hook_places[key])

    def pair(self, index: int, live: object) -> None:
        self.paired[index] = live
        self._claimed.add(id(live))

    def partner(self, index: int) -> object:
        return self.paired.get(index, MISSING)

    def resolve(self, saved: Saved, live: object, path: str) -> Any:
        """The object that `saved` stands for, or MISSING. Its contents arrive at `commit`."""
        if type(saved) is str and (local := self.as_it_is_here(saved, live, path)) is not saved:
            return local
        if type(saved) is str and saved.isidentifier():
            return sys.intern(saved)  # as the compiler does, and code that compares names with `is` relies on
        if type(saved) is not list:
            return saved
        index = saved[0]
        inner = kinds.unwrapped(live)
        if index not in self._visited:
            node = self.graph.nodes[index]
            partner = self.paired[index] if index in self.paired else self._find_partner(node, inner)
            if index not in self.paired and self._is_a_sample(node, partner):
                if self._holds(saved, partner):
                    return self.settle(index, partner)
                partner = MISSING
            if self.is_early and self._can_wait(node, partner):
                return live if partner is inner else partner
            self._visited[index] = MISSING  # a cycle through a tuple cannot be made again
            self._visited[index] = self._restore[node["kind"]](self, index, node, partner, path)
        found = self._visited[index]
        is_moved_data = self.graph.nodes[index]["kind"] == "input" and self.moves.is_a_copy(live, found)
        return live if found is inner or is_moved_data else found

    def as_it_is_here(self, saved: object, live: object, path: str) -> object:
        """For a text that depends on the machine: the name of a device, or one with a credential in it."""
        variable = _credentials.withheld_from(saved)
        if variable is None:
            return self.moves.renamed(saved, live, path)
        if not (self.is_early or _credentials.stands_for(saved, live)):
            self.report.reasons.append(
                f"`{path}` held the value of ${variable}, which no checkpoint stores. Assign it before the loop"
            )
        return live if type(live) is str else saved

    def _is_a_sample(self, node: Node, partner: object) -> bool:
        """An item of a long list of data, which must not be overwritten with another."""
        if partner is MISSING or node["kind"] not in _MUTABLE:
            return False
        if "origin" in node and self.original(node, partner):
            return False
        if self._samples is None:
            inputs = [one.get() for one in self.registry.inputs() if one.kind in (Kind.SEQUENCE, Kind.MAPPING)]
            self._samples = set()
            for part in batches.levels_under(inputs, 3):
                self._samples.update(map(id, part) if kinds.kind_of(part[0]) in _MUTABLE else ())
        return id(partner) in self._samples

    def _holds(self, saved: Saved, live: object) -> bool:
        encoder = Encoder(self.registry, self._save)
        now = encoder.variable("", live)
        comparison = Comparison(self.graph, encoder.graph())
        return not any(True for _ in comparison.differences(saved, now, ""))

    def unpack_column(self, column: Column, path: str) -> list[object]:
        """Objects whose class is gone are MISSING."""
        self.member_path, self._lacks_a_class = path, False
        items = self.unpacker.column(column)
        return [MISSING if item is None else item for item in items] if self._lacks_a_class else items

    def loose_member(self, index: int) -> object:
        path = self.member_path
        found, self.member_path = self.resolve([index], MISSING, f"{path}[…]"), path
        self._lacks_a_member |= found is MISSING  # a later pass may have it
        return None if found is MISSING else found

    def device_of(self, group: Node) -> torch.device:
        return self.moves.device(group, path=self.member_path)

    def class_of(self, group: Node) -> object:
        if group["of"] == "tuples":
            return tuple_class(group)
        cls = values.look_up(group["cls"])
        if not (isinstance(cls, type) and batches.is_a_record_class(cls) and not inspect.isabstract(cls)):
            self._lacks_a_member = self._lacks_a_class = True
            return self.missing(group, None, f"{self.member_path}[…]")
        return cls

    def visit_class(self, group: Node, cls: type) -> None:
        self.resolve(group["class"], cls, cls.__name__)

    def resolve_at_once(self, saved: Saved, path: str) -> Any:
        """A value that is needed whole before the commit."""
        queued, self.writes = self.writes, []
        value = self.resolve(saved, MISSING, path)
        for write in self.writes:  # these fill only objects made just now
            write()
        self.writes = queued
        return value

    def _can_wait(self, node: Node, partner: object) -> bool:
        if partner is MISSING or node["kind"] == "input":
            return maker(node.get("origin", "")) in self.pending
        return (
            node["kind"] == Kind.MODULE
            or "requires_grad" in node
            or kinds.is_optimizer(partner)
            or bool(views.view_of(type(partner)))
        )

    def _find_partner(self, node: Node, live: object) -> object:
        tracked = self.registry.at(node["origin"]) if "origin" in node else None
        if tracked and (original := tracked.get()) is not None and id(original) not in self._claimed:
            is_moved = node["kind"] == Kind.TENSOR and self.moves.is_a_copy(live, original)
            return live if is_moved and id(live) not in self._claimed else original
        tracked = self.registry.of(live)
        is_anothers = id(live) in self._claimed or (tracked and tracked.origin in self._origins)
        return MISSING if is_anothers or live is None else live

    def settle(self, index: int, value: object) -> Any:
        """Declare the object that the node stands for. Do so before resolving parts that may lead back to it."""
        self.pair(index, value)
        self._visited[index] = value
        return value

    def original(self, node: Node, live: object) -> TrackedObject | None:
        """The live object's record, if the same code made it and the saved one."""
        tracked = self.registry.of(live)
        if tracked is None or self.strict:
            return tracked
        # An edit may change the path to an object, but not the statement that made it.
        return tracked if "origin" in node and maker(tracked.origin) == maker(node["origin"]) else None

    def missing(self, node: Node, live: object, path: str) -> object:
        if not self.is_early and not self.in_protocol:
            what = str(node.get("cls", node.get("name", node["kind"]))).rpartition(":")[2]
            self.report.reasons.append(f"`{path}` ({what}) could not be made again. Make it before the loop")
        return live

    def is_kept_fixture(self, index: int, node: Node, live: object, path: str) -> bool:
        """Not an optimizer's or a scheduler's list, such as `betas` or `base_lrs`: the checkpoint overrides those."""
        is_overridden = self.in_optimizer and not is_inner_part(path)
        tracked = self.original(node, live) if node.get("unchanged") and not is_overridden else None
        if tracked is not None and tracked.editable and (self.keeps_fixtures or bool(maker(tracked.origin))):
            self.kept.add((index, None))
        return (index, None) in self.kept

    def may_differ(self, live: object) -> bool:
        """Its statement ran again without the ones before it, so another shape is no sign of an edit."""
        tracked = self.registry.of(live)
        return tracked is not None and not tracked.editable and maker(tracked.origin) in self.reshaping
