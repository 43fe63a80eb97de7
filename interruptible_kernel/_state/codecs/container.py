"""Lists, tuples, sets, deques and dicts."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Collection
from typing import Any

import torch

from ..._devices.transfers import stack_on_the_cpu
from ..graph.encoder import Encoder
from ..graph.nodes import Node
from ..graph.restorer import MISSING, Restorer
from ..graph.unpacking import tuple_class
from ..object_registry import TrackedObject
from ..objects import autograd, kinds, members, set_order, values, views
from ..objects.kinds import SCALARS, Kind
from ..objects.looking import has, is_a
from ..rebuilding import can_be_rebuilt
from .fields import kept_settings, note_changes, restore_extras, save_extras

_PACK_FROM = 64  # items; shorter lists stay in the table
_SEQUENCES = {values.name_of(cls): cls for cls in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {
    values.name_of(c): c for c in (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
}


def save_sequence(encoder: Encoder, node: Node, items: Any, tracked: TrackedObject | None) -> None:
    node["cls"] = values.name_of(type(items))
    if is_a(items, collections.deque):
        node["maxlen"] = items.maxlen
    if tracked and tracked.length is not None:
        node["first_length"] = tracked.length
    if has(items, "_make"):
        node["names"] = items._fields
    if layout := set_order.layout_of(items):
        node["set_table"] = [*encoder.store_bytes(layout.slots), layout.hashes, layout.next_pop]
    save_extras(encoder, node, items)
    if packed := _packed(encoder, items) if len(items) >= _PACK_FROM else None:
        node["packed"], tensor = packed
        device = next(iter(items)).device if node["packed"] == "tensors" else "cpu"
        node.update({"tensor": encoder.store(tensor), "device": str(device)})
    elif encoder.packer.can_pack(items, lambda: _may_copy_objects(encoder, items, tracked)):
        node["column"] = encoder.packer.column(list(items))
    else:
        encoder.count_bytes(16 * len(items))
        node["items"] = [encoder.child(place, item) for place, item in enumerate(items)]


def save_mapping(encoder: Encoder, node: Node, mapping: Any, tracked: TrackedObject | None) -> None:
    node["cls"] = values.name_of(type(mapping))
    if is_a(mapping, collections.defaultdict):
        node["factory"] = encoder.child("default_factory", mapping.default_factory)
    save_extras(encoder, node, mapping)
    pairs = members.parts(mapping, Kind.MAPPING)
    if (
        not (tracked and tracked.settings)
        and encoder.packer.can_pack(pairs)
        and encoder.packer.can_pack(pairs.values(), lambda: _may_copy_objects(encoder, pairs.values(), tracked))
    ):
        node["columns"] = [encoder.packer.column(list(column)) for column in (pairs, pairs.values())]
        return
    encoder.count_bytes(16 * len(mapping))
    node["pairs"] = [
        (encoder.child(place, key), encoder.child(_Key(key), item)) for place, (key, item) in enumerate(pairs.items())
    ]
    if tracked:
        note_changes(encoder, node, pairs, tracked)


def _may_copy_objects(encoder: Encoder, items: Collection[object], tracked: TrackedObject | None) -> bool:
    return not is_a(items, set | frozenset) and not encoder.is_shared_with_an_input(items, tracked)


def restore_sequence(restorer: Restorer, index: int, node: Node, live: Any, path: str) -> object:
    if restorer.is_kept_fixture(index, node, live, path) or _has_other_items(restorer, index, node, live, path):
        return live
    fits = values.name_of(type(live)) == node["cls"]
    cls: Any = type(live) if fits else _SEQUENCES.get(node["cls"]) or _sequence_class(node)
    present = list(live) if fits and not is_a(live, set | frozenset) else []
    if issubclass(cls, list | set | collections.deque):
        if not fits or (live.maxlen if is_a(live, collections.deque) else None) != node.get("maxlen"):
            live = cls.__new__(cls)
            if "maxlen" in node:
                collections.deque.__init__(live, maxlen=node["maxlen"])
        restorer.settle(index, live)
        restore_extras(restorer, node, live, path)
    if "packed" in node:
        items = restorer.graph.unpacked(node, restorer.moves.device(node, path=path))
    elif "column" in node:
        items = restorer.unpack_column(node["column"], path)
    else:
        items = [
            restorer.resolve(item, present[place] if place < len(present) else MISSING, f"{path}[{place}]")
            for place, item in enumerate(node["items"])
        ]
    layout = _set_layout(restorer, node)
    if not issubclass(cls, tuple | frozenset):
        restorer.writes.append(lambda: members.refill(live, [item for item in items if item is not MISSING], layout))
    elif not (fits and _holds_already(live, items)):
        if any(item is MISSING for item in items):
            return live
        if issubclass(cls, frozenset):
            live = set_order.frozen(cls, items, layout)
        else:
            live = tuple.__new__(cls, items) if hasattr(cls, "_make") else cls(items)
    if issubclass(cls, tuple | frozenset):
        restore_extras(restorer, node, live, path)
    if layout and not restorer.is_early:
        restorer.last_writes.append(lambda: _check_order(restorer, live, items, layout, path))
    return live


def _holds_already(live: tuple[object, ...] | frozenset[object], items: list[object]) -> bool:
    is_plain = is_a(live, frozenset) and kinds.are_scalars(items)
    return len(items) == len(live) and all(map(operator.eq if is_plain else operator.is_, items, live))


def _set_layout(restorer: Restorer, node: Node) -> set_order.Layout | None:
    if "set_table" not in node:
        return None
    start, length, hashes, next_pop = node["set_table"]
    return set_order.Layout(bytes(restorer.graph.blob[start : start + length]), hashes, next_pop)


def _check_order(restorer: Restorer, live: Any, items: list[object], layout: set_order.Layout, path: str) -> None:
    if set_order.applies(layout, items) and list(live) != items:
        restorer.report.reasons.append(f"the set `{path}` gives its items in another order. Keep a list in its place")


def _has_other_items(restorer: Restorer, index: int, node: Node, live: object, path: str) -> bool:
    """A list of objects that the user has added to or taken from, such as a pipeline of transforms."""
    tracked = restorer.original(node, live) if "first_length" in node and "items" in node else None
    if not (tracked and tracked.editable and tracked.length and restorer.report.is_edited(tracked)):
        return False
    if tracked.length == node["first_length"] or len(node["items"]) != node["first_length"] or restorer.in_optimizer:
        return False
    restorer.report.other_object(path, f"{node['first_length']} items long", f"{tracked.length} items long")
    restorer.kept.add((index, None))
    return True


def restore_mapping(restorer: Restorer, index: int, node: Node, live: Any, path: str) -> object:
    if not is_a(live, dict) or values.name_of(type(live)) != node["cls"]:
        cls = _MAPPINGS.get(node["cls"]) or _subclass(node["cls"], dict, dict)
        live = cls.__new__(cls)
    restorer.settle(index, live)
    if "factory" in node:
        factory = restorer.resolve(node["factory"], live.default_factory or MISSING, f"{path}.default_factory")
        restorer.writes.append(lambda: setattr(live, "default_factory", None if factory is MISSING else factory))
    kept = kept_settings(restorer, index, live, {k: v for k, v in node.get("pairs", ()) if type(k) is str}, path)
    restore_extras(restorer, node, live, path, kept)
    columns = [restorer.unpack_column(column, path) for column in node.get("columns", ())]
    pairs = []
    for saved_key, saved in node.get("pairs", ()):
        key = restorer.resolve(saved_key, MISSING, path)
        is_plain_key = kinds.kind_of(key) in (Kind.SCALAR, Kind.VALUE, Kind.TENSOR)
        present = dict.get(live, key, MISSING) if is_plain_key else MISSING
        where = f"{path}[{key!r}]" if type(key) in kinds.SCALARS else path
        pairs.append(
            (key, kept.pop(key) if type(key) is str and key in kept else restorer.resolve(saved, present, where))
        )

    if restorer.in_optimizer and path.endswith(".milestones") and (tracked := restorer.original(node, live)):
        # Its keys are numbers, so it has no settings.
        saved_steps = columns[0] if columns else [key for key, _ in pairs]
        if tracked.editable and {*saved_steps} != {*live}:
            restorer.report.override_value(path, list(live), saved_steps)

    def write() -> None:
        base: Any = collections.OrderedDict if is_a(live, collections.OrderedDict) else dict
        base.clear(live)
        assign = views.assign if views.view_of(type(live)) else base.__setitem__
        for key, item in itertools.chain(zip(*columns, strict=True), pairs, kept.items()):
            if key is not MISSING and item is not MISSING:
                assign(live, key, item)

    restorer.writes.append(write)
    return live


def restore_member(restorer: Restorer, index: int, node: Node, live: object, path: str) -> object:
    restorer.member_path = path
    return restorer.unpacker.member(node["number"])


class _Key:
    """A mapping's key in a path, formatted only if a message needs it."""

    def __init__(self, key: object) -> None:
        self._key = key

    def __str__(self) -> str:
        return repr(self._key) if type(self._key) in SCALARS else "…"


def _packed(encoder: Encoder, items: Collection[Any]) -> tuple[str, torch.Tensor] | None:
    """A long history as one tensor."""
    if (numbers := encoder.packer.blocks.tensor(items)) is not None:
        return "numbers", numbers
    first = next(iter(items))
    if type(first) is torch.Tensor and not first.dim() and set(map(type, items)) == {torch.Tensor}:
        alike = {(t.dim(), t.dtype, t.device, t.requires_grad and t.is_leaf, bool(vars(t))) for t in items}
        is_plain = len(alike) == 1 and (only := alike.pop())[0] == 0 and not any(only[3:])
        if is_plain and not any(autograd.usable_leaves(tensor) for tensor in items if tensor.requires_grad):
            with torch.no_grad():
                return "tensors", stack_on_the_cpu(list(items))
    return None


def _sequence_class(node: Node) -> Any:
    cls = values.look_up(node["cls"])
    if can_be_rebuilt(cls) and issubclass(cls, tuple(_SEQUENCES.values())):
        return cls
    return tuple_class(node) if node.get("names") else collections.deque if "maxlen" in node else tuple


def _subclass(name: str, base: type, otherwise: type) -> Any:
    cls = values.look_up(name)
    return cls if can_be_rebuilt(cls) and issubclass(cls, base | otherwise) else base
