"""The pieces of data under some variables, and how to give one other contents without touching anything else."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from . import fingerprint
from .batches import MANY
from .objects import kinds, members, set_order
from .objects.kinds import SCALARS, Kind
from .objects.looking import is_a
from .samples import is_bulk, is_mapped
from .settings import NOT_A_SETTING, setting

_DATA = (Kind.TENSOR, Kind.ARRAY, Kind.TABLE, Kind.SCALAR, Kind.VALUE)
_CONTAINERS = (Kind.SEQUENCE, Kind.MAPPING)
_DEEPEST = 8


@dataclass(eq=False)
class Leaf:
    """One piece of data, with every path that leads to it."""

    value: Any
    paths: list[str] = field(default_factory=list)
    holders: list[tuple[object, Any]] = field(default_factory=list)  # each owner, and its key or attribute
    variables: set[str] = field(default_factory=set)

    @property
    def is_a_number(self) -> bool:
        return kinds.kind_of(self.value) in (Kind.SCALAR, Kind.VALUE)

    @property
    def shape(self) -> list[int]:
        if kinds.kind_of(self.value) in _CONTAINERS:
            return [len(self.value)]
        return [] if self.is_a_number else list(self.value.shape or [1])

    @property
    def size(self) -> int:
        """In bytes, judged by the first items."""
        return _size(self.value, 0)

    @property
    def is_a_view(self) -> bool:
        value = self.value
        if is_a(value, torch.Tensor):
            return value.layout is not torch.strided or value.nbytes != value.untyped_storage().nbytes()
        return kinds.kind_of(value) is Kind.ARRAY and (value.base is not None or not value.flags.writeable)

    def replace(self, saved: Any) -> bool:
        """In place where that can be. A view may lie in other data, so it is pointed elsewhere instead."""
        value, kind = self.value, kinds.kind_of(self.value)
        is_alike = type(value) is type(saved)
        fits = (
            is_alike and kind in (Kind.TENSOR, Kind.ARRAY) and (value.shape, value.dtype) == (saved.shape, saved.dtype)
        )
        if fits and not self.is_a_view and not (kind is Kind.TENSOR and value.is_inference()):
            value[...] = saved
        elif is_alike and kind is Kind.TENSOR and not value.is_inference():
            value.data = saved.to(value.device)
        elif is_alike and kind is Kind.TABLE and hasattr(value, "index"):
            value.__init__(saved)
        elif is_alike and is_a(value, list | set | collections.deque):
            members.refill(value, list(saved), set_order.layout_of(saved))
        elif is_alike and is_a(value, dict):
            value.clear()
            for key, item in saved.items():
                members.set_part(value, key, item)
        elif any(is_a(owner, tuple | set | frozenset) for owner, _ in self.holders):
            return False
        else:
            for owner, key in self.holders:
                owner.__setitem__(key, saved) if is_a(owner, list) else members.set_part(owner, key, saved)
            self.value = saved
        return True


def under(names: Iterable[str], namespace: dict[str, object], closed: Collection[int]) -> list[Leaf]:
    """Weights and settings are left out, and so is all that lies in an object whose id is in `closed`."""
    found: dict[object, Leaf] = {}
    for name in sorted(names):
        pending = collections.deque[tuple[object, str, object, object, int]](
            [(namespace[name], name, namespace, name, 0)]
        )
        met = set()
        while pending:
            value, path, owner, key, depth = pending.popleft()
            kind = kinds.kind_of(value)
            is_number = kind in (Kind.SCALAR, Kind.VALUE)
            if (id(value) in closed and not is_number) or (depth and _is_a_setting(value, key)):
                continue
            is_leaf = kind in _DATA or (kind in _CONTAINERS and _is_one_piece(value, kind, closed))
            if is_leaf and not _is_weights(value):
                leaf = found.setdefault(name if is_number else id(value), Leaf(value))
                leaf.paths.append(path)
                leaf.holders.append((owner, key))
                leaf.variables.add(name)
            if not is_number and depth < _DEEPEST and id(value) not in met:
                met.add(id(value))
                parts = members.extras(value, kind) | ({} if is_leaf else _parts(value, kind))
                named = [(step, one) for step, one in parts.items() if type(step) in SCALARS and str(step)[:1] != "<"]
                pending += [(one, f"{path}.{step}", value, step, depth + 1) for step, one in named]
    return list(found.values())


def ids_under(roots: Iterable[Any]) -> set[int]:
    found: set[int] = set()
    level = list(roots)
    for _ in range(_DEEPEST):
        level = [value for value in level if type(value) not in SCALARS and id(value) not in found]
        found.update(map(id, level))
        deeper: list[object] = []
        for value in level:
            if (kind := kinds.kind_of(value)) in _CONTAINERS and is_bulk(value, kind):
                found.update(map(id, value))
            elif kind in (*_CONTAINERS, Kind.INSTANCE, Kind.MODULE):
                deeper += members.parts(value, kind).values()
        level = deeper
    return found


def _parts(value: object, kind: Kind) -> dict[object, object]:
    if kinds.is_optimizer_or_scheduler(value) or kind not in (*_CONTAINERS, Kind.INSTANCE, Kind.MODULE, Kind.CODE):
        return {}
    parts = members.parts(value, kind)
    if kind is Kind.MODULE:  # every checkpoint holds the buffers
        return {name: part for name, part in parts.items() if name not in vars(value)["_buffers"]}
    if is_a(value, torch.utils.data.Subset) and not is_a(value.dataset, torch.utils.data.Subset):
        del parts["dataset"]  # the draw chose rows of it, and did not make it
    return parts


def _is_a_setting(value: object, key: object) -> bool:
    return kinds.kind_of(value) in (Kind.SCALAR, Kind.VALUE) or (
        key != "indices" and setting(value) is not NOT_A_SETTING
    )


def _is_weights(value: Any) -> bool:
    is_tensor = is_a(value, torch.Tensor)
    return (is_tensor and (value.requires_grad or is_a(value, torch.nn.Parameter))) or is_mapped(value)


def _is_one_piece(value: object, kind: Kind, closed: Collection[int]) -> bool:
    """Samples, as opposed to a few datasets or loaders, or a mix of data and settings."""
    if is_bulk(value, kind):
        return True
    items = list(members.parts(value, kind).values())
    if kind is Kind.MAPPING and len(items) < MANY and len({type(item) for item in items}) > 1:
        return False
    is_picked = any(id(item) in closed for item in items if kinds.kind_of(item) is Kind.INSTANCE)
    return all(_is_plain(item, 0, is_picked and len(items) > 8) for item in items[:MANY])


def _is_plain(value: object, depth: int, takes_objects: bool) -> bool:
    kind = kinds.kind_of(value)
    if kind in _CONTAINERS and depth < 4:
        return all(_is_plain(part, depth + 1, takes_objects) for part in members.first_parts(value, kind, 16)[0])
    return (kind in _DATA and not _is_weights(value)) or (takes_objects and kind is Kind.INSTANCE)


def _size(value: object, depth: int) -> int:
    kind = kinds.kind_of(value)
    if kind not in (*_CONTAINERS, Kind.INSTANCE) or depth > 4:
        return fingerprint.byte_count(value)
    parts, count = members.first_parts(value, kind, 8)
    return 64 + sum(_size(part, depth + 1) for part in parts) * count // max(1, len(parts))
