"""Puts a saved graph back into live objects.

Each node is paired with the live object of the same origin, or else with the one in the same place, and
restored in place, so that everything that refers to it stays right. What has no partner is made anew,
without running any of its code. All pairing and checking comes first; nothing is written until it has passed.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _text
from . import (
    autograd,
    closures,
    fingerprint,
    hooks,
    iterators,
    kinds,
    native,
    packing,
    randomness,
    sharded,
    tensors,
    values,
    views,
)
from .compare import Comparison
from .encode import Encoder, Node
from .graph import Graph, as_table
from .kinds import Kind
from .marks import Mark, Marks, can_be_rebuilt, is_mapped, maker, same
from .report import Report

MISSING: Any = object()
_SEQUENCES = {values.name_of(cls): cls for cls in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {
    values.name_of(c): c for c in (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
}
_MUTABLE = (Kind.TENSOR, Kind.ARRAY, Kind.SEQUENCE, Kind.MAPPING, Kind.INSTANCE)
_GROUPS = ("_parameters", "_buffers", "_modules")


class Restorer:
    def __init__(self, graph: Graph, marks: Marks, report: Report) -> None:
        self.graph, self.report = graph, report
        self.iterators: dict[int, str] = {}  # the nodes met that have draws to catch up on, with their paths
        self.placer = tensors.TensorPlacer()
        self.keeps_fixtures = False  # small unchanged data stays as it is when the data round it is other data
        self.pending: set[str] = set()  # the statements yet to run again, whose objects need not be made here
        self.reshaping: set[str] = (
            set()
        )  # unedited statements from after training began, which may have pruned or grown
        self.strict = False  # an object in the same place has to fit, even if it has another origin
        self.is_resuming = False  # as opposed to loading, which calls no constructor
        self.has_caught_up = False  # the iterators have been drawn from, and can be checked
        self.on_lost_graph: Callable[[str], None] | None = None
        self.kept: set[tuple[int, Any]] = set()  # nodes, or their parts by name, that stay as the user has them
        self.inputs: dict[Mark, str] = {}
        self._marks, self._shards = marks, sharded.ShardPlacer()
        self._origins = {node["origin"] for node in graph.nodes if "origin" in node}
        self._paired: dict[int, Any] = {}
        self._claimed: set[int] = set()
        self._visited: dict[int, Any] = {}
        self._writes: list[Callable[[], object]] = []
        self._last_writes: list[Callable[[], object]] = []
        self._early = False
        self._tuning = self._vouched = 0
        self._blanks: set[int] = set()
        self._cells: dict[int, types.CellType] = {}
        self._handles: list[tuple[Any, int]] = []
        self._hook_places: dict[int, tuple[Any, int]] = {}
        self._samples: set[int] | None = None
        self._path = ""
        self._unpacker = packing.Unpacker(
            graph.nodes, graph.tensors, self._loose_member, self.placer.device, _tuple_class
        )

    def begin(self, *, early: bool = False) -> None:
        """Start a pass. An early one serves a statement that is run again, and leaves weights alone."""
        self._visited, self._writes, self._last_writes, self._early = {}, [], [], early

    def commit(self) -> None:
        self.report.refuse_misfits()
        writes, self._writes, self._last_writes = self._writes + self._last_writes, [], []
        for write in writes:
            write()
        for handle, key in self._handles:
            if key in self._hook_places:
                hooks.point(handle, *self._hook_places[key])

    def pair(self, index: int, live: object) -> None:
        self._paired[index] = live
        self._claimed.add(id(live))

    def partner(self, index: int) -> Any:
        return self._paired.get(index, MISSING)

    def resolve(self, saved: Any, live: Any, path: str) -> Any:
        """The object that `saved` stands for, or MISSING. Its contents arrive at `commit`."""
        if type(saved) is str and saved.isidentifier():
            return sys.intern(saved)  # as the compiler does, and code that compares names with `is` relies on
        if type(saved) is not list:
            return saved
        index = saved[0]
        inner = kinds.unwrapped(live)
        if index not in self._visited:
            node = self.graph.nodes[index]
            partner = self._paired[index] if index in self._paired else self._find_partner(node, inner)
            if index not in self._paired and self._is_a_sample(node, partner):
                if self._holds(saved, partner):
                    return self._settle(index, partner)
                partner = MISSING
            if self._early and self._can_wait(node, partner):
                return live if partner is inner else partner
            self._visited[index] = MISSING  # a cycle through a tuple cannot be made again
            self._visited[index] = getattr(self, "_" + node["kind"])(index, node, partner, path)
        found = self._visited[index]
        return live if found is inner else found

    def _insides(self, node: Node, live: Any, path: str) -> None:
        """Bring an iterator to its place, where drawing from it again has not."""
        if iterators.is_generator(live) and "frame" in node and iterators.seek(live, node["at"]):
            present = iterators.variables(live)
            found = {name: self.resolve(one, present.get(name, MISSING), path) for name, one in node["frame"].items()}
            if found := {name: one for name, one in found.items() if one is not MISSING}:
                self._writes.append(lambda: iterators.assign(live, found))
        inner = iterators.inner(live) if "inner" in node else []
        is_alike = len(inner) == len(node.get("inner", ()))
        for saved, one in zip(node.get("inner", ()), inner if is_alike else (), strict=False):
            self.resolve(saved, one, path)

        def seek() -> None:
            is_there = is_alike and (node["at"] is None or iterators.seek(live, node["at"]))
            if not is_there or ("over" in node and node["over"] != iterators.items_digest(live)):
                self.report.reasons.append(
                    f"`{path}` is advanced out of sight, and could not be put back. Draw from it with next() in the "
                    "loop, or keep its position in a number"
                )

        self._last_writes.append(seek)  # the list that it goes through has to be back first

    def _is_a_sample(self, node: Node, partner: Any) -> bool:
        """An item of a long list of data, which must not be overwritten with another."""
        if partner is MISSING or node["kind"] not in _MUTABLE:
            return False
        if "origin" in node and self._is_original(node, partner):
            return False
        if self._samples is None:
            level = [mark.get() for mark in self._marks.inputs() if mark.kind in (Kind.SEQUENCE, Kind.MAPPING)]
            self._samples = set()
            for _ in range(3):
                level = [p for one in level for p in kinds.parts(one, kinds.kind_of(one)).values()]
                level = [part for part in level if kinds.kind_of(part) in _MUTABLE]
                self._samples.update(map(id, level))
        return id(partner) in self._samples

    def _holds(self, saved: Any, live: object) -> bool:
        encoder = Encoder(self._marks, lambda encoder, iterator: None)
        now = encoder.variable("", live)
        comparison = Comparison(self.graph, Graph(encoder.nodes, encoder.tensors, bytes(encoder.blob)))
        return not any(True for _ in comparison.differences(saved, now, ""))

    def _member(self, index: int, node: Node, live: Any, path: str) -> Any:
        self._path = path
        return self._unpacker.member(node["number"])

    def _column(self, column: packing.Column, path: str) -> list[Any]:
        self._path = path
        return self._unpacker.column(column)

    def _loose_member(self, index: int) -> Any:
        found = self.resolve([index], MISSING, f"{self._path}[…]")
        return None if found is MISSING else found

    def _at_once(self, saved: Any, path: str) -> Any:
        """A value that is needed whole before the commit."""
        queued, self._writes = self._writes, []
        value = self.resolve(saved, MISSING, path)
        for write in self._writes:  # these fill only objects made just now
            write()
        self._writes = queued
        return value

    def _can_wait(self, node: Node, partner: Any) -> bool:
        if partner is MISSING or node["kind"] == "input":
            return maker(node.get("origin", "")) in self.pending
        return (
            node["kind"] == Kind.MODULE
            or "requires_grad" in node
            or kinds.is_optimizer(partner)
            or bool(views.view_of(type(partner)))
        )

    def _find_partner(self, node: Node, live: Any) -> Any:
        mark = self._marks.at(node["origin"]) if "origin" in node else None
        if mark and (original := mark.get()) is not None and id(original) not in self._claimed:
            return original
        mark = self._marks.of(live)
        is_anothers = id(live) in self._claimed or (mark and mark.origin in self._origins)
        return MISSING if is_anothers or live is None else live

    def _settle(self, index: int, value: Any) -> Any:
        self.pair(index, value)
        self._visited[index] = value
        return value

    def _is_original(self, node: Node, live: object) -> Mark | None:
        mark = self._marks.of(live)
        if mark is None or self.strict:
            return mark
        # An edit may change the path to an object, but not the statement that made it.
        return mark if "origin" in node and maker(mark.origin) == maker(node["origin"]) else None

    def _missing(self, node: Node, live: Any, path: str) -> Any:
        if not self._early and not self._vouched:
            what = str(node.get("cls", node.get("name", node["kind"]))).rpartition(":")[2]
            self.report.reasons.append(f"`{path}` ({what}) could not be made again. Make it before the loop")
        return live

    def _value(self, index: int, node: Node, live: Any, path: str) -> Any:
        return self.graph.value(node)

    def _input(self, index: int, node: Node, live: Any, path: str) -> Any:
        mark = self._marks.of(live)
        is_checked = index in self._paired
        if (live is MISSING and self._early) or not (
            is_checked or self.report.check_input(node, mark, live if live is not MISSING else None, path)
        ):
            return live
        if mark:
            self.inputs[mark] = path
        if isinstance(live, torch.Tensor):
            self.placer.protect(live)
        if mark and mark.items is not None:
            first, order = mark.items, self.resolve(node["order"], MISSING, path)
            self._writes.append(lambda: live.__setitem__(slice(None), [first[i] for i in order] if order else first))
        return self._settle(index, live)

    def _is_kept_fixture(self, index: int, node: Node, live: Any) -> bool:
        mark = self._is_original(node, live) if node.get("unchanged") else None
        if mark is not None and mark.editable and (self.keeps_fixtures or bool(maker(mark.origin))):
            self.kept.add((index, None))
        return (index, None) in self.kept

    def _tensor(self, index: int, node: Node, live: Any, path: str) -> Any:
        if self._is_kept_fixture(index, node, live):
            return live
        if "graph" in node and self._is_original(node, live) and autograd.is_reusable(live):
            if live._base is None and live.shape == (saved := self.graph.tensor(node)).shape:
                self._writes.append(lambda: live.data.copy_(saved))
            return self._settle(index, live)
        if "graph" in node and (alarm := self.on_lost_graph):
            value = self.placer.make(node, self.graph.tensor(node))
            return self._settle(index, self._paired.get(index, autograd.with_alarm(value, lambda: alarm(path))))
        if (spread := self._shards.place(node, self.graph.tensors[node["tensor"]], live)) is not None:
            return self._sharded(index, node, spread, path)
        live = MISSING if sharded.is_distributed(live) else live
        saved, is_original = self.graph.tensor(node), self._is_original(node, live) is not None
        if index not in self._paired and not self.placer.adopt(node, saved, live, is_same_object=is_original):
            is_weights = "parameter" in node or "requires_grad" in node
            if is_original and is_weights and isinstance(live, torch.Tensor) and not self._may_differ(live):
                self.report.misfit_tensor(path, saved, live)
            live = self.placer.make(node, saved)
        self._settle(index, live)
        grad = self.resolve(node["grad"], MISSING, f"{path}.grad") if "grad" in node else None
        self._writes += filter(None, [self.placer.tie(saved, live), tensors.writer(node, saved, live, grad)])
        self._fields(index, node, live, path)
        return live

    def _sharded(self, index: int, node: Node, live: Any, path: str) -> Any:
        self._settle(index, live)
        if name := self.graph.shard_names.get(node["tensor"]):
            self._marks.shard_names[sharded.identity(live)] = name
        grad = self.resolve(node["grad"], MISSING, f"{path}.grad") if "grad" in node else None
        self._writes.append(sharded.writer(node, functools.partial(self.graph.tensor, node), live, grad))
        return live

    def _array(self, index: int, node: Node, live: Any, path: str) -> Any:
        if self._is_kept_fixture(index, node, live):
            return live
        if "items" in node:
            import numpy

            saved = numpy.empty(len(node["items"]), object)
            for place, item in enumerate(node["items"]):
                saved[place] = self.resolve(item, MISSING, path)
            saved = saved.reshape(node["shape"])
        else:
            saved = self.graph.array(node)
        is_alike = kinds.kind_of(live) is Kind.ARRAY and hasattr(live, "mask") == ("mask" in node)
        fits = is_alike and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        if (
            "view" in node
            and not (fits and self._is_original(node, live))
            and (view := self._view(node, saved, path)) is not None
        ):
            return self._settle(index, view)
        if fits and live.flags.writeable and (live.base is None or self._is_original(node, live)):
            self._writes.append(lambda: live.__setitem__(..., saved))
            self._extras(node, live, path)
            return self._settle(index, live)
        if "mapped" in node and self.is_resuming:
            self._missing({"kind": "memory map"}, live, path)
        return self._settle(index, saved)

    def _view(self, node: Node, saved: Any, path: str) -> Any:
        """An array that lay in another does so again."""
        reference, offset, strides = node["view"]
        base = self.resolve(reference, MISSING, f"{path}.base")
        if type(base) is not type(saved) or saved.dtype.hasobject or base.dtype.hasobject:
            return None
        try:
            return type(saved)(saved.shape, saved.dtype, base, offset, strides)
        except (TypeError, ValueError):  # the other has changed its shape, and is named for that
            return None

    def _table(self, index: int, node: Node, live: Any, path: str) -> Any:
        table = as_table(node["cls"], self._at_once(node["parts"], path))
        if node["cls"] in ("DataFrame", "Series") and type(live) is type(table) and self._is_original(node, live):
            self._writes.append(lambda: live.__init__(table))
            return self._settle(index, live)
        return self._settle(index, self._paired.get(index, table))

    def _sequence(self, index: int, node: Node, live: Any, path: str) -> Any:
        if self._is_kept_fixture(index, node, live) or self._has_other_items(index, node, live, path):
            return live
        fits = values.name_of(type(live)) == node["cls"]
        cls: Any = type(live) if fits else _SEQUENCES.get(node["cls"]) or _sequence_class(node)
        present = list(live) if fits and not isinstance(live, set | frozenset) else []
        if issubclass(cls, list | set | collections.deque):
            if not fits or getattr(live, "maxlen", None) != node.get("maxlen"):
                live = cls.__new__(cls)
                if "maxlen" in node:
                    collections.deque.__init__(live, maxlen=node["maxlen"])
            self._settle(index, live)
            self._extras(node, live, path)
        if "packed" in node:
            items = self.graph.unpacked(node, self.placer.device(node))
        elif "column" in node:
            items = self._column(node["column"], path)
        else:
            items = [
                self.resolve(item, present[place] if place < len(present) else MISSING, f"{path}[{place}]")
                for place, item in enumerate(node["items"])
            ]
        if not issubclass(cls, tuple | frozenset):
            self._writes.append(lambda: kinds.refill(live, [item for item in items if item is not MISSING]))
            return live
        is_same = fits and len(items) == len(present) and all(a is b for a, b in zip(items, present, strict=True))
        if not is_same and any(item is MISSING for item in items):
            return live
        live = live if is_same else tuple.__new__(cls, items) if hasattr(cls, "_make") else cls(items)
        self._extras(node, live, path)
        return live

    def _has_other_items(self, index: int, node: Node, live: Any, path: str) -> bool:
        """A list of objects that the user has added to or taken from, such as a pipeline of transforms."""
        mark = self._is_original(node, live) if "first_length" in node and "items" in node else None
        if not (mark and mark.editable and mark.length and self.report.is_edited(mark)):
            return False
        if mark.length == node["first_length"] or len(node["items"]) != node["first_length"] or self._tuning:
            return False
        self.report.other_object(path, f"{node['first_length']} items long", f"{mark.length} items long")
        self.kept.add((index, None))
        return True

    def _extras(self, node: Node, live: Any, path: str, kept: dict[str, Any] | None = None) -> None:
        present = kinds.extras(live, Kind(node["kind"])) if "extras" in node else {}
        if not (hasattr(live, "__dict__") or hasattr(live, "__slots__")):
            return  # its class is gone, which the check on arrival reports
        for name, saved in node.get("extras", {}).items():
            value = self.resolve(saved, present.get(name, MISSING), f"{path}.{name}")
            if value is not MISSING and name not in (kept or ()):
                self._writes.append(functools.partial(kinds.set_attribute, live, name, value))

    def _mapping(self, index: int, node: Node, live: Any, path: str) -> Any:
        if not isinstance(live, dict) or values.name_of(type(live)) != node["cls"]:
            cls = _MAPPINGS.get(node["cls"]) or _subclass(node["cls"], dict, dict)
            live = cls.__new__(cls)
        self._settle(index, live)
        if "factory" in node:
            factory = self.resolve(node["factory"], live.default_factory or MISSING, f"{path}.default_factory")
            self._writes.append(lambda: setattr(live, "default_factory", None if factory is MISSING else factory))
        kept = self._kept_settings(index, live, {k: v for k, v in node.get("pairs", ()) if type(k) is str}, path)
        self._extras(node, live, path, kept)
        pairs = list(zip(*(self._column(column, path) for column in node.get("columns", ())), strict=True))
        for saved_key, saved in node.get("pairs", ()):
            key = self.resolve(saved_key, MISSING, path)
            present = dict.get(live, key, MISSING) if type(key) in kinds.SCALARS or torch.is_tensor(key) else MISSING
            where = f"{path}[{key!r}]" if type(key) in kinds.SCALARS else path
            pairs.append(
                (key, kept.pop(key) if type(key) is str and key in kept else self.resolve(saved, present, where))
            )

        def write() -> None:
            (collections.OrderedDict if isinstance(live, collections.OrderedDict) else dict).clear(live)
            for key, item in [*pairs, *kept.items()]:
                if key is not MISSING and item is not MISSING:
                    kinds.set_part(live, key, item)

        self._writes.append(write)
        return live

    def _kept_settings(self, index: int, live: Any, saved: dict[str, Any], path: str) -> dict[str, Any]:
        node = self.graph.nodes[index]
        mark = self._is_original(node, live)
        if mark is None or not mark.editable or "columns" in node:
            return {}
        kept = self.report.merge_settings(self.graph, node, saved, mark, path, overrides=self._tuning > 0)
        self.kept |= {(index, name) for name in kept}
        return kept

    def _random(self, index: int, node: Node, live: Any, path: str) -> Any:
        state = self.graph.bytes_at(node["state"])
        if values.name_of(type(live)) != node["cls"]:
            if self.placer.device(node).type != torch.device(node["device"]).type:
                return self._missing(node, live, path)
            live = randomness.new_generator(node["cls"], state, node["device"])
        if (mark := self._marks.of(live)) and mark.origin != node.get("origin"):
            self._marks.forget([mark])  # it now stands for a later generator, so the states under its name are not its
        self._writes.append(lambda: randomness.set_state(live, state))
        return self._settle(index, live)

    def _instance(self, index: int, node: Node, live: Any, path: str) -> Any:
        if _short_name(node["cls"]) != type(live).__name__:
            if self._is_original(node, live):
                return self.report.other_class(path, _short_name(node["cls"]), live)
            live, present = self._made_natively(node, path) if "native" in node else self._blank(node), live
            if live is MISSING:
                return self._missing(node, present, path)
        elif "native" in node:
            live = self._refilled(index, node, live, path)
        self._settle(index, live)
        # A one-cycle schedule raises an error past its end, so a longer run needs the user's longer schedule.
        overrides = kinds.is_tunable(live) and node["fields"].get("total_steps") == vars(live).get("total_steps")
        self._tuning += overrides
        self._fields(index, node, live, path)
        self._tuning -= overrides
        return live

    def _made_natively(self, node: Node, path: str) -> Any:
        cls = values.look_up(node["cls"])
        if not (self.is_resuming and native.can_be_made(cls)):
            return MISSING
        try:
            return native.make(cls, self._at_once(node["native"], path))
        except Exception:  # the caller names the object
            return MISSING

    def _refilled(self, index: int, node: Node, live: Any, path: str) -> Any:
        if index in self._paired and not self._is_original(node, live):
            return live
        recipe = self._at_once(node["native"], path)
        is_in_place = self._is_original(node, live) and recipe["state"] is not None
        if not is_in_place and (made := self._made_natively(node, path)) is not MISSING:
            return made

        def refill() -> None:
            try:
                native.refill(live, recipe)
            except Exception as error:
                self.report.reasons.append(f"`{path}` refused its state: {_text.clip(_text.cause(error), 200)}")

        self._writes.append(refill)
        return live

    def _blank(self, node: Node) -> Any:
        cls = values.look_up(node["cls"])
        if not can_be_rebuilt(cls):
            return MISSING
        try:
            blank = types.SimpleNamespace() if cls is types.SimpleNamespace else object.__new__(cls)
        except TypeError:
            return MISSING
        if isinstance(blank, torch.nn.Module):
            torch.nn.Module.__init__(blank)
            blank._non_persistent_buffers_set.update(node.get("volatile", ()))
        elif isinstance(blank, torch.optim.Optimizer):
            torch.optim.Optimizer.__setstate__(blank, {"defaults": {}})
        elif isinstance(blank, torch.utils.data.DataLoader):
            vars(blank)["_iterator"] = None
        self._blanks.add(id(blank))
        return blank

    def _fields(self, index: int, node: Node, live: Any, path: str) -> None:
        if "class" in node:
            self.resolve(node["class"], cls := sharded.own_class(live), cls.__name__)
        fields = node.get("fields", {})
        present = kinds.parts(live, Kind(node["kind"]))
        kept = self._kept_settings(index, live, fields, path)
        groups = {name: vars(live)[group] for group in _GROUPS for name in node.get(group, ())}
        self._hooks(node, live, path)
        for name, saved in fields.items():
            if name.startswith("<hook") or (name.startswith("<code") and name not in present):
                continue
            before = present.get(name, MISSING)
            was = list(before) if type(before) is list and name.startswith("<") else []
            where = path if name.startswith("<") else f"{path}.{name}"
            value = kept[name] if name in kept else self.resolve(saved, before, where)
            if name.startswith("<"):
                if views.view_of(type(live)) and type(value) is list:
                    self._check_in_place(self.graph.nodes[saved[0]], was, f"{path}.{name.strip('<>')}")
            elif value is MISSING:
                if id(live) in self._blanks and self.graph.nodes[saved[0]]["kind"] in (Kind.IGNORED, Kind.FILE):
                    self._missing(node, live, path)
            elif value is not before or type(live) is views.Attributes or (self._vouched and type(saved) is not list):
                self._name_an_override(node, name, live, before, value, where)
                self._writes.append(_setter(groups.get(name, live), name, value, in_group=name in groups))
        for name in self._dropped(node, live, present) - kept.keys():
            self._writes.append(functools.partial(kinds.delete_attribute, live, name))

    def _dropped(self, node: Node, live: Any, present: dict[Any, Any]) -> set[str]:
        """The attributes that the run had deleted by the checkpoint, or that it added only afterwards."""
        mark = self._is_original(node, live)
        if not mark or mark.others is None or views.view_of(type(live)) or mark.kind is Kind.CODE:
            return set()
        if _is_lazy(live):
            return set()  # its first call does that itself
        later = present.keys() - node.get("fields", {}).keys() - mark.others - mark.settings.keys()
        later = later if mark.left is not None and self.is_resuming else set()  # it outlived the run, in this kernel
        return {name for name in {*node.get("gone", ()), *later} & present.keys() if not str(name).startswith("<")}

    def _name_an_override(self, node: Node, name: str, live: Any, before: Any, value: Any, where: str) -> None:
        """For a setting that JSON has no form for, such as a dtype or a path."""
        if kinds.kind_of(before) is Kind.VALUE and not name.startswith("_") and not same(before, value):
            mark = self._is_original(node, live)
            if mark and mark.editable and self.report.is_edited(mark) and not isinstance(before, bytes):
                self.report.override_value(where, before, value)

    def _hooks(self, node: Node, live: Any, path: str) -> None:
        """Hooks that the run installed or removed out of sight, as in a first forward pass, are made to match."""
        present, count, mark = hooks.of(live), node.get("hooks", 0), self._is_original(node, live)
        if self._early or not (present or count) or _is_lazy(live):
            return
        is_edited = mark is not None and mark.hooks != node.get("first_hooks", 0)
        if len(present) != count and (is_edited or (count and "hook_slots" not in node) or not self.is_resuming):
            self.report.reasons.append(f"`{path}` has other hooks than it had. Register the same ones")
            return
        wanted = []
        for place in range(count):
            saved = node["fields"].get(f"<hook {place}>")
            child = self.graph.nodes[saved[0]] if saved else {}
            label = child.get("name", child.get("cls"))
            alike = [hook for hook in present if len(present) == count - place or label in _names(hook.function)]
            hook = alike[0] if alike else None
            present = [other for other in present if other is not hook]
            function = self.resolve(saved, hook.function if hook else MISSING, f"a hook of {path}")
            if "hook_slots" in node and function is not MISSING:
                wanted.append((node["hook_slots"][place], hook, function))
        if "hook_slots" in node or not count:
            self._writes.append(lambda: self._hook_places.update(hooks.arrange(live, wanted)))

    def _check_in_place(self, node: Node, tensors_now: list[Any], path: str) -> None:
        """A framework's own list of tensors: there is nowhere to put a new one."""
        partners = [self._paired.get(item[0]) for item in node.get("items", ())]
        if not tensors_now:
            self.report.reasons.append(f"`{path}` is not built yet")
        elif list(map(id, partners)) != list(map(id, tensors_now)):
            self.report.misfits.append(f"`{path}` have other shapes than they had")

    def _module(self, index: int, node: Node, live: Any, path: str) -> Any:
        has_to_fit = self._is_original(node, live) and not self._may_differ(live)
        if isinstance(live, torch.nn.Module) and (has_to_fit or self._is_alike(node, live)):
            self.report.check_module(self.graph, node, live, path, strict=self.strict)
        else:
            live, present = self._blank(node), live
            if live is MISSING:
                return self._missing(node, present, path)
        self._settle(index, live)
        self._fields(index, node, live, path)
        if "extra" in node:
            extra = self.resolve(node["extra"], MISSING, path)
            self._writes.append(lambda: live.set_extra_state(extra))
        return live

    def _may_differ(self, live: object) -> bool:
        """Its statement ran again without the ones before it, so another shape is no sign of an edit."""
        mark = self._marks.of(live)
        return mark is not None and not mark.editable and maker(mark.origin) in self.reshaping

    def _is_alike(self, node: Node, live: torch.nn.Module) -> bool:
        """For a module that is merely in the same place: the run may have replaced it with another."""
        trial = Report()
        trial.check_module(self.graph, node, live, "", strict=True)
        return not trial.misfits and not trial.reasons

    def _protocol(self, index: int, node: Node, live: Any, path: str) -> Any:
        if not hasattr(live, "load_state_dict"):
            if _short_name(node["cls"]) == "GradScaler":
                live = torch.amp.GradScaler("cuda" if "cuda" in str(self.placer.devices) else "cpu")
            elif (blank := self._blank(node) if node["fields"] else MISSING) is not MISSING:
                live = blank
            else:
                return self._missing(node, live, path)
        self._settle(index, live)
        start, is_vouched = len(self._writes), id(live) not in self._blanks
        self._vouched += is_vouched
        self._fields(index, node, live, path)
        self._vouched -= is_vouched
        if not self._early:
            of_fields = self._writes[start:]
            state = self.resolve(node["state"], MISSING, f"{path}.state_dict()")
            # The attributes again, since load_state_dict() may reset those that it knows nothing of.
            self._writes += [lambda: self.report.load_state(live, state, path), *of_fields]
        return live

    def _code(self, index: int, node: Node, live: Any, path: str) -> Any:
        name, mark = node["name"], self._is_original(node, live)
        is_same = live is not MISSING and name in _names(live) and not self._is_other_closure(index, node, live)
        if mark and not is_same and mark.editable:
            self.report.other_object(path, f"`{_short_name(name)}`", f"`{_short_name(values.name_of(live))}`")
            self.kept.add((index, None))
            return live
        if not is_same and not mark:
            found = self._made_callable(node, path)
            if found is None:
                found = values.look_up_function(name) if ":" in name else sys.modules.get(name)
            if found is None:
                return self._missing(node, live, path)
            live = found
        self._settle(index, live)
        if kinds.kind_of(live) is Kind.CODE:
            self._note_code(index, node, live, path)
            self._fields(index, node, live, path)
        return live

    def _is_other_closure(self, index: int, node: Node, live: Any) -> bool:
        """Two lambdas of one function have one name."""
        is_new = "closure" in node and index not in self._paired and isinstance(live, types.FunctionType)
        return is_new and self.is_resuming and closures.locate(live)[1:] != node["closure"][1:]

    def _note_code(self, index: int, node: Node, live: Any, path: str) -> None:
        if "code" in node and self.report.is_same_python and node["code"] != closures.digest(kinds.functions_of(live)):
            name = _short_name(node["name"])
            self.report.edits.append(f"the code of `{name if name.isidentifier() else path}` has changed")
            self.kept |= {(index, name) for name in node["fields"].keys() - kinds.parts(live, Kind.CODE).keys()}
        names = live.__code__.co_freevars if isinstance(live, types.FunctionType) else ()
        for name in node.get("cells", {}).keys() & names:
            self._cells.setdefault(node["cells"][name], live.__closure__[names.index(name)])

    def _made_callable(self, node: Node, path: str) -> Any:
        """A closure, method or partial that the run made. It is called only if training calls it."""
        fields = node["fields"]
        if self.is_resuming and "closure" in node and (found := closures.find(node["closure"], self._marks.cell)):
            numbers = [node["cells"].get(name) for name in found[0].co_freevars]
            if None in numbers:
                return None
            cells = tuple(self._cells.setdefault(number, types.CellType()) for number in numbers)
            function = types.FunctionType(*found, closure=cells)
            function.__qualname__ = node["name"].partition(":")[2]
            defaults = self.resolve(node["defaults"], MISSING, path)
            function.__defaults__, function.__kwdefaults__ = (None, None) if defaults is MISSING else defaults
            return function
        if not self.is_resuming or not fields.keys() & {"__self__", "<self>", "func"}:
            return None
        parts = {name: self.resolve(saved, MISSING, path) for name, saved in fields.items() if name != "__func__"}
        if any(part is MISSING for part in parts.values()):
            return None
        if "func" in parts:
            made = functools.partial(parts["func"], *parts["args"])
            self._writes.append(lambda: made.keywords.update(parts["keywords"]))
            return made
        return getattr(parts.get("__self__", parts.get("<self>")), _short_name(node["name"]), None)

    def _iterator(self, index: int, node: Node, live: Any, path: str) -> Any:
        if "draws" in node:
            self.iterators.setdefault(index, path)
        if kinds.kind_of(live) is not Kind.ITERATOR:
            live = self._blank(node) if node["fields"] and "draws" not in node and "at" not in node else MISSING
        if live is MISSING:
            is_lost = self.has_caught_up and "draws" not in node and node.get("at") not in (0, iterators.FINISHED)
            return self._missing(node, MISSING, path) if is_lost else MISSING
        self._settle(index, live)
        if not self._early:
            self._fields(index, node, live, path)
        if self.has_caught_up and "at" in node:
            self._insides(node, live, path)
        return live

    def _file(self, index: int, node: Node, live: Any, path: str) -> Any:
        if self._early or (live is MISSING and "held" not in node):
            return live
        if "held" in node:
            cls = io.StringIO if node["cls"] == "StringIO" else io.BytesIO
            live = self._settle(index, live if isinstance(live, cls) and not live.closed else cls())
            held = self.resolve(node["held"], MISSING, path)
            self._writes.append(lambda: (live.seek(0), live.truncate(), live.write(held)))
        if "sample" in node and not (is_mapped(live) and fingerprint.digest(live) == node["sample"]):
            self.report.reasons.append(
                f"the file of `{path}` is not as it was at the checkpoint, and is too large to have been saved. If the "
                "set-up opens it, use mode='r+'"
            )
        if "size" in node and self.is_resuming and os.path.isfile(node["path"]):
            self._refill_file(node, live, path)
        if "position" in node:
            self._writes.append(lambda: _seek(live, node["position"]))
        return live

    def _refill_file(self, node: Node, live: Any, path: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            live.flush()
        if os.path.getsize(node["path"]) >= node["size"]:
            return
        if "written" not in node or getattr(live, "name", None) != node["path"]:
            self.report.reasons.append(
                f"the set-up has emptied {node['path']}, which the run wrote through `{path}`. Open it in mode 'a'"
            )
            return

        def write() -> None:
            with open(node["path"], "r+b") as file:
                file.write(self.graph.bytes_at(node["written"]))
            live.seek(0, os.SEEK_END)

        self._writes.append(write)

    def _ignored(self, index: int, node: Node, live: Any, path: str) -> Any:
        if "handle" in node and not self._early:
            is_handle = isinstance(live, torch.utils.hooks.RemovableHandle)
            live = self._settle(index, live if is_handle else hooks.spent_handle())
            self._handles.append((live, node["handle"]))
        elif "target" in node and (target := self.resolve(node["target"], MISSING, path)) is not MISSING:
            live = live if type(live) is weakref.ref and live() is target else weakref.ref(target)
        elif "fields" in node and kinds.kind_of(live) is Kind.IGNORED:
            self._fields(index, node, self._settle(index, live), path)
        return live

    def _opaque(self, index: int, node: Node, live: Any, path: str) -> Any:
        is_alike = live is not MISSING and values.name_of(type(live)) == node.get("cls")
        if "native" in node:
            made = self._refilled(index, node, live, path) if is_alike else self._made_natively(node, path)
            return self._missing(node, live, path) if made is MISSING else self._settle(index, made)
        return self._missing(node, live, path) if live is MISSING and node.get("unchanged") else live


def _is_lazy(live: object) -> bool:
    return kinds.is_lazy(live) or (isinstance(live, torch.nn.Module) and "_initialize_hook" in vars(live))


def _names(code: Any) -> tuple[str, ...]:
    return values.name_of(code), values.name_of(type(code)), str(getattr(code, "__name__", ""))


def _seek(file: Any, position: int) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # closed by now
        file.seek(position)


def _sequence_class(node: Node) -> Any:
    cls = values.look_up(node["cls"])
    if can_be_rebuilt(cls) and issubclass(cls, tuple(_SEQUENCES.values())):
        return cls
    return _tuple_class(node) if node.get("names") else collections.deque if "maxlen" in node else tuple


def _tuple_class(node: Node) -> Any:
    """A named tuple's class is often made in a function, or kept under another name."""
    cls = values.look_up(node["cls"])
    if isinstance(cls, type) and issubclass(cls, tuple):
        return cls
    return _named_tuple(_short_name(node["cls"]), tuple(node["names"])) if node.get("names") else tuple


@functools.lru_cache(maxsize=64)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    known = [cls for cls in tuple.__subclasses__() if (cls.__name__, getattr(cls, "_fields", ())) == (name, fields)]
    return known[-1] if known else collections.namedtuple(name, fields)


def _short_name(name: str) -> str:
    return name.rpartition(":")[2].rpartition(".")[2]


def _subclass(name: str, base: type, otherwise: type) -> Any:
    cls = values.look_up(name)
    return cls if can_be_rebuilt(cls) and issubclass(cls, base | otherwise) else base


def _setter(owner: Any, name: str, value: object, *, in_group: bool) -> Callable[[], None]:
    def write() -> None:
        if in_group:
            owner[name] = value
        elif isinstance(owner, torch.Tensor):
            vars(owner)[name] = value
        elif not isinstance(owner, types.MethodType | functools.partial):
            kinds.set_part(owner, name, value)

    return write
