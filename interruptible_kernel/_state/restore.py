"""Puts a saved graph back into live objects.

Each node is paired with the live object of the same origin, or else with the one in the same place, and
restored in place, so that everything that refers to it stays right. What has no partner is made anew,
without running any of its code. All pairing and checking comes first; nothing is written until it has passed.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from . import kinds, randomness, sharded, tensors, values, views
from .encode import Node
from .graph import Graph, as_table
from .kinds import Kind
from .marks import Mark, Marks, can_be_rebuilt, maker
from .report import Report

MISSING: Any = object()
_SEQUENCES = {values.name_of(cls): cls for cls in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {
    values.name_of(c): c for c in (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
}
_GROUPS = ("_parameters", "_buffers", "_modules")


class Restorer:
    def __init__(self, graph: Graph, marks: Marks, report: Report) -> None:
        self.graph, self.report = graph, report
        self.iterators: dict[int, str] = {}  # the nodes met that have draws to catch up on, with their paths
        self.placer = tensors.TensorPlacer()
        self.keeps_fixtures = False  # small unchanged data stays as it is when the data round it is other data
        self.pending: set[str] = set()  # the statements yet to run again, whose objects need not be made here
        self.strict = False  # an object in the same place has to fit, even if it has another origin
        self._marks, self._shards = marks, sharded.ShardPlacer()
        self._origins = {node["origin"] for node in graph.nodes if "origin" in node}
        self._paired: dict[int, Any] = {}
        self._claimed: set[int] = set()
        self._visited: dict[int, Any] = {}
        self._writes: list[Callable[[], object]] = []
        self._early = False
        self._tuning = 0

    def begin(self, *, early: bool = False) -> None:
        """Start a pass. An early one serves a statement that is run again, and leaves weights alone."""
        self._visited, self._writes, self._early = {}, [], early

    def commit(self) -> None:
        self.report.refuse_misfits()
        writes, self._writes = self._writes, []
        for write in writes:
            write()

    def pair(self, index: int, live: object) -> None:
        self._paired[index] = live
        self._claimed.add(id(live))

    def partner(self, index: int) -> Any:
        return self._paired.get(index, MISSING)

    def resolve(self, saved: Any, live: Any, path: str) -> Any:
        """The object that `saved` stands for, or MISSING. Its contents arrive at `commit`."""
        if type(saved) is not list:
            return saved
        index = saved[0]
        inner = kinds.unwrapped(live)
        if index not in self._visited:
            node = self.graph.nodes[index]
            partner = self._paired[index] if index in self._paired else self._find_partner(node, inner)
            if self._early and self._can_wait(node, partner):
                return live if partner is inner else partner
            self._visited[index] = MISSING  # a cycle through a tuple cannot be made again
            self._visited[index] = getattr(self, "_" + node["kind"])(index, node, partner, path)
        found = self._visited[index]
        return live if found is inner else found

    def _can_wait(self, node: Node, partner: Any) -> bool:
        if partner is MISSING:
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
        if not self._early:
            what = str(node.get("cls", node.get("name", ""))).rpartition(":")[2]
            self.report.reasons.append(f"`{path}` ({what}) could not be made again")
        return live

    def _value(self, index: int, node: Node, live: Any, path: str) -> Any:
        return self.graph.value(node)

    def _input(self, index: int, node: Node, live: Any, path: str) -> Any:
        mark = self._marks.of(live)
        if not self.report.check_input(node, mark, live if live is not MISSING else None, path):
            return live
        if isinstance(live, torch.Tensor):
            self.placer.protect(live)
        if mark and mark.items is not None:
            first, order = mark.items, self.resolve(node["order"], MISSING, path)
            self._writes.append(lambda: live.__setitem__(slice(None), [first[i] for i in order] if order else first))
        return self._settle(index, live)

    def _is_kept_fixture(self, node: Node, live: Any) -> bool:
        mark = self._is_original(node, live) if node.get("unchanged") else None
        return mark is not None and mark.editable and (self.keeps_fixtures or bool(maker(mark.origin)))

    def _tensor(self, index: int, node: Node, live: Any, path: str) -> Any:
        if self._is_kept_fixture(node, live):
            return live
        if (spread := self._shards.place(node, self.graph.tensors[node["tensor"]], live)) is not None:
            return self._sharded(index, node, spread, path)
        live = MISSING if sharded.is_distributed(live) else live
        saved, is_original = self.graph.tensor(node), self._is_original(node, live) is not None
        if index not in self._paired and not self.placer.adopt(node, saved, live, is_same_object=is_original):
            is_weights = "parameter" in node or "requires_grad" in node
            if is_original and is_weights and isinstance(live, torch.Tensor):
                self.report.misfit_tensor(path, saved, live)
            live = self.placer.make(node, saved)
        self._settle(index, live)
        self._check_hooks(node, live, path)
        if "fields" in node:
            self._fields(node, live, path)
        grad = self.resolve(node["grad"], MISSING, f"{path}.grad") if "grad" in node else None
        self._writes.append(tensors.writer(node, saved, live, grad))
        return live

    def _sharded(self, index: int, node: Node, live: Any, path: str) -> Any:
        self._settle(index, live)
        if name := self.graph.shard_names.get(node["tensor"]):
            self._marks.shard_names[sharded.identity(live)] = name
        grad = self.resolve(node["grad"], MISSING, f"{path}.grad") if "grad" in node else None
        self._writes.append(sharded.writer(node, functools.partial(self.graph.tensor, node), live, grad))
        return live

    def _array(self, index: int, node: Node, live: Any, path: str) -> Any:
        if self._is_kept_fixture(node, live):
            return live
        if "items" in node:
            import numpy

            saved = numpy.empty(len(node["items"]), object)
            for place, item in enumerate(node["items"]):
                saved[place] = self.resolve(item, MISSING, path)
            saved = saved.reshape(node["shape"])
        else:
            saved = self.graph.array(node)
        fits = type(live) is type(saved) and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        if fits and live.flags.writeable and (live.base is None or self._is_original(node, live)):
            self._writes.append(lambda: live.__setitem__(..., saved))
            return self._settle(index, live)
        return self._settle(index, saved)

    def _table(self, index: int, node: Node, live: Any, path: str) -> Any:
        queued, self._writes = self._writes, []
        parts = self.resolve(node["parts"], MISSING, path)
        for write in self._writes:  # these fill only objects made just now
            write()
        self._writes = queued
        return self._settle(index, self._paired[index] if index in self._paired else as_table(node["cls"], parts))

    def _sequence(self, index: int, node: Node, live: Any, path: str) -> Any:
        if self._is_kept_fixture(node, live):
            return live
        fits = values.name_of(type(live)) == node["cls"]
        cls: Any = type(live) if fits else _SEQUENCES.get(node["cls"]) or _subclass(node["cls"], tuple, list)
        present = list(live) if fits and not isinstance(live, set | frozenset) else []
        if issubclass(cls, list | set | collections.deque):
            if not fits or getattr(live, "maxlen", None) != node.get("maxlen"):
                live = collections.deque(maxlen=node["maxlen"]) if "maxlen" in node else _empty(cls)
            self._settle(index, live)
        if "packed" in node:
            items = self.graph.unpacked(node, self.placer.device(node))
        else:
            items = [
                self.resolve(item, present[place] if place < len(present) else MISSING, f"{path}[{place}]")
                for place, item in enumerate(node["items"])
            ]
        if not issubclass(cls, tuple | frozenset):
            self._writes.append(lambda: kinds.refill(live, [item for item in items if item is not MISSING]))
            return live
        if fits and len(items) == len(present) and all(a is b for a, b in zip(items, present, strict=True)):
            return live
        if any(item is MISSING for item in items):
            return live
        is_named = hasattr(cls, "_make")
        return cls._make(items) if is_named else cls(items)

    def _mapping(self, index: int, node: Node, live: Any, path: str) -> Any:
        if not isinstance(live, dict) or values.name_of(type(live)) != node["cls"]:
            cls = _MAPPINGS.get(node["cls"]) or _subclass(node["cls"], dict, dict)
            live = cls.__new__(cls)
        self._settle(index, live)
        if "factory" in node:
            factory = self.resolve(node["factory"], live.default_factory or MISSING, f"{path}.default_factory")
            self._writes.append(lambda: setattr(live, "default_factory", None if factory is MISSING else factory))
        kept = self._kept_settings(node, live, {k: v for k, v in node["pairs"] if type(k) is str}, path)
        pairs = []
        for saved_key, saved in node["pairs"]:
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

    def _kept_settings(self, node: Node, live: Any, saved: dict[str, Any], path: str) -> dict[str, Any]:
        mark = self._is_original(node, live)
        if mark is None or not mark.editable or not mark.settings:
            return {}
        return self.report.merge_settings(self.graph, node, saved, mark, path, overrides=self._tuning > 0)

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
            live, present = self._blank(node), live
            if live is MISSING:
                return self._missing(node, present, path)
        self._settle(index, live)
        # A one-cycle schedule raises an error past its end, so a longer run needs the user's longer schedule.
        overrides = kinds.is_tunable(live) and node["fields"].get("total_steps") == vars(live).get("total_steps")
        self._tuning += overrides
        self._fields(node, live, path)
        self._tuning -= overrides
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
        return blank

    def _fields(self, node: Node, live: Any, path: str) -> None:
        if "class" in node:
            self.resolve(node["class"], cls := sharded.own_class(live), cls.__name__)
        present = kinds.parts(live, Kind(node["kind"]))
        kept = self._kept_settings(node, live, node["fields"], path)
        groups = {name: vars(live)[group] for group in _GROUPS for name in node.get(group, ())}
        for name, saved in node["fields"].items():
            before = present.get(name, MISSING)
            was = list(before) if type(before) is list and name.startswith("<") else []
            if before is MISSING and name.startswith("<hook"):
                continue
            value = kept[name] if name in kept else self.resolve(saved, before, f"{path}.{name}")
            if name.startswith("<") and views.view_of(type(live)) and type(value) is list:
                self._check_in_place(self.graph.nodes[saved[0]], was, f"{path}.{name.strip('<>')}")
            if (
                value is not MISSING
                and (value is not before or type(live) is views.Attributes)
                and not name.startswith("<")
            ):
                self._writes.append(_setter(groups.get(name, live), name, value, in_group=name in groups))

    def _check_in_place(self, node: Node, tensors_now: list[Any], path: str) -> None:
        """A framework's own list of tensors: there is nowhere to put a new one."""
        partners = [self._paired.get(item[0]) for item in node.get("items", ())]
        if not tensors_now:
            self.report.reasons.append(f"`{path}` is not built yet")
        elif list(map(id, partners)) != list(map(id, tensors_now)):
            self.report.misfits.append(f"`{path}` have other shapes than they had")

    def _module(self, index: int, node: Node, live: Any, path: str) -> Any:
        if isinstance(live, torch.nn.Module) and (self._is_original(node, live) or self._is_alike(node, live)):
            self.report.check_module(self.graph, node, live, path, strict=self.strict)
        else:
            live, present = self._blank(node), live
            if live is MISSING:
                return self._missing(node, present, path)
        self._settle(index, live)
        self._fields(node, live, path)
        self._check_hooks(node, live, path)
        if "extra" in node:
            extra = self.resolve(node["extra"], MISSING, path)
            self._writes.append(lambda: live.set_extra_state(extra))
        return live

    def _check_hooks(self, node: Node, live: Any, path: str) -> None:
        is_lazy = hasattr(live, "_initialize_hook") or kinds.is_lazy(live)
        if not self._early and not is_lazy and len(kinds.hooks_of(live)) != node.get("hooks", 0):
            self.report.reasons.append(f"`{path}` has other hooks than it had")

    def _is_alike(self, node: Node, live: torch.nn.Module) -> bool:
        """For a module that is merely in the same place: the run may have replaced it with another."""
        trial = Report()
        trial.check_module(self.graph, node, live, "", strict=True)
        return not trial.misfits and not trial.reasons

    def _protocol(self, index: int, node: Node, live: Any, path: str) -> Any:
        if not hasattr(live, "load_state_dict"):
            if _short_name(node["cls"]) != "GradScaler":
                return self._missing(node, live, path)
            live = torch.amp.GradScaler("cuda" if "cuda" in str(self.placer.devices) else "cpu")
        self._settle(index, live)
        self._fields(node, live, path)
        if not self._early:
            state = self.resolve(node["state"], MISSING, f"{path}.state_dict()")
            self._writes.append(lambda: self.report.load_state(live, state, path))
        return live

    def _code(self, index: int, node: Node, live: Any, path: str) -> Any:
        name = node["name"]
        is_same = live is not MISSING and name in (values.name_of(live), getattr(live, "__name__", ""))
        if not is_same and not self._is_original(node, live):
            found = values.look_up_function(name) if ":" in name else sys.modules.get(name)
            if found is None:
                return live if callable(live) else self._missing(node, live, path)
            live = found
        self._settle(index, live)
        if kinds.kind_of(live) is Kind.CODE:
            self._fields(node, live, path)
        return live

    def _iterator(self, index: int, node: Node, live: Any, path: str) -> Any:
        if "draws" in node:
            self.iterators.setdefault(index, path)
        if kinds.kind_of(live) is not Kind.ITERATOR:
            return MISSING
        self._settle(index, live)
        if not self._early:
            self._fields(node, live, path)
        return live

    def _file(self, index: int, node: Node, live: Any, path: str) -> Any:
        def seek() -> None:
            with contextlib.suppress(OSError, ValueError, AttributeError):
                live.seek(node["position"])

        if "position" in node and not self._early:
            self._writes.append(seek)
        return live

    def _ignored(self, index: int, node: Node, live: Any, path: str) -> Any:
        return live

    def _opaque(self, index: int, node: Node, live: Any, path: str) -> Any:
        return self._missing(node, live, path) if live is MISSING and node.get("unchanged") else live


def _short_name(name: str) -> str:
    return name.rpartition(":")[2].rpartition(".")[2]


def _subclass(name: str, base: type, otherwise: type) -> Any:
    cls = values.look_up(name)
    return cls if can_be_rebuilt(cls) and issubclass(cls, base | otherwise) else base


def _empty(cls: Any) -> Any:
    return cls.__new__(cls)


def _setter(owner: Any, name: str, value: object, *, in_group: bool) -> Callable[[], None]:
    def write() -> None:
        if in_group:
            owner[name] = value
        elif not isinstance(owner, types.MethodType | functools.partial):
            kinds.set_part(owner, name, value)

    return write
