"""The small values inside an object at some moment, so that a statement run again sees what it first saw.

A value snapshot is None (nothing known) or a pair: ("is", scalar), ("data", copy), ("items", scalars), ("length", n),
("random", state) or ("parts", {key: value snapshot}). A list is first ("unchecked", items): whether those are all
scalars is only worked out by `checked`, which most snapshots never reach.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch

from .._owner import is_user_class
from . import fingerprint
from .objects import kinds, members, randomness
from .objects.kinds import SCALARS, Kind
from .objects.looking import is_a
from .samples import SMALL
from .settings import same

ValueSnapshot = tuple[str, Any] | None
_LARGEST_COPY = 16 * SMALL
_LONGEST_COPY = 100_000  # items
_SMALL_SCALARS = frozenset({int, float, bool, type(None)})


def remember(value: Any, depth: int = 3) -> ValueSnapshot:
    if type(value) in _SMALL_SCALARS:  # most of an object's parts, and this runs in every epoch
        return "is", value
    kind = kinds.kind_of(value)
    if kind in (Kind.SCALAR, Kind.VALUE):
        return ("is", value) if fingerprint.byte_count(value) < SMALL else None
    if kind in (Kind.TENSOR, Kind.ARRAY):
        if fingerprint.byte_count(value) > _LARGEST_COPY or not _is_copyable(value):
            return None
        return "data", value.clone() if kind is Kind.TENSOR else value.copy()
    if kind is Kind.RANDOM and depth < 3:
        return "random", randomness.state_of(value)
    if is_a(value, list | collections.deque):
        if len(value) > _LONGEST_COPY or type(next(iter(value), None)) not in SCALARS:
            return "length", len(value)
        return "unchecked", list(value)
    if depth and _has_small_parts(value, kind) and len(parts := members.parts(value, kind)) <= 200:
        return "parts", {key: remember(part, depth - 1) for key, part in parts.items() if type(key) in SCALARS}
    return None


def checked(snapshot: ValueSnapshot) -> ValueSnapshot:
    """In the form that is saved."""
    if snapshot and snapshot[0] == "parts":
        return "parts", {key: checked(part) for key, part in snapshot[1].items()}
    if snapshot is None or snapshot[0] != "unchecked":
        return snapshot
    items = snapshot[1]
    return ("items", items) if kinds.are_scalars(items) else ("length", len(items))


def of_attributes(value: object, chains: list[list[str]]) -> ValueSnapshot:
    """Only the scalars at the ends of these chains, as in `range(self.epoch, self.epochs)` in a library's trainer."""
    kind = kinds.kind_of(value)
    if kind is Kind.SCALAR:
        return "is", value
    parts = members.parts(value, kind) if chains and kind in (Kind.INSTANCE, Kind.PROTOCOL, Kind.MODULE) else {}
    inner = {name: [chain[1:] for chain in chains if chain[0] == name and chain[1:]] for name, *_ in chains}
    found = {name: of_attributes(parts[name], rest) for name, rest in inner.items() if name in parts}
    return ("parts", found) if any(found.values()) else None


def changes(snapshot: ValueSnapshot, value: Any) -> ValueSnapshot:
    """The part of the snapshot that differs from the value as it is now."""
    if (snapshot := checked(snapshot)) is None:
        return None
    how, old = snapshot
    if how == "is":
        return None if same(old, value) else snapshot
    if how == "random":
        return snapshot if kinds.kind_of(value) is Kind.RANDOM and randomness.state_of(value) != old else None
    if how == "data":
        return None if type(old) is type(value) and fingerprint.digest(old) == fingerprint.digest(value) else snapshot
    if how == "parts":
        parts = members.parts(value, kinds.kind_of(value))
        changed = {key: changes(part, parts.get(key)) for key, part in old.items()}
        return ("parts", kept) if (kept := {key: part for key, part in changed.items() if part}) else None
    if not is_a(value, list | collections.deque):
        return None
    if how == "items" and list(value)[: len(old)] != old:
        return snapshot
    length = len(old) if how == "items" else old
    return ("length", length) if length < len(value) else None


def roll_back(
    snapshot: ValueSnapshot, value: object, renamed: Callable[[object, object, str], object], path: str
) -> Any:
    """The value as it was: the same object, where that can be changed in place. `renamed` adapts texts."""
    if snapshot is None:
        return value
    how, old = snapshot
    if how == "is":
        return renamed(old, value, path)
    if how == "data":
        # Not in place: the memory may be shared with data that must not change.
        return old.clone() if is_a(old, torch.Tensor) else old.copy()
    if how == "random":
        randomness.set_state(value, old)
    elif how == "parts":
        parts = members.parts(value, kinds.kind_of(value))
        for key, part in old.items():
            if key in parts and (earlier := roll_back(part, parts[key], renamed, f"{path}.{key}")) is not parts[key]:
                members.set_part(value, key, earlier)
    elif is_a(value, list | collections.deque):
        items = old if how == "items" else list(value)[:old]
        value.clear()
        value.extend(items)
    return value


def top_of(value: Any, depth: int = 3) -> object:
    """An object's counters, lengths and random states, near its top. If two of these differ, it has changed."""
    kind = kinds.kind_of(value)
    if kind is Kind.SCALAR:
        return value
    if kind is Kind.RANDOM:
        return randomness.state_of(value)
    if kind in (Kind.SEQUENCE, Kind.MAPPING):
        return len(value)
    if kind is Kind.INSTANCE and depth:
        return [top_of(part, depth - 1) for part in members.parts(value, kind).values()]
    return None


def _is_copyable(data: Any) -> bool:
    if is_a(data, torch.Tensor):
        return type(data) is torch.Tensor and not data.requires_grad and not data.is_nested
    return not data.dtype.hasobject


def _has_small_parts(value: object, kind: Kind) -> bool:
    if kind is not Kind.INSTANCE:
        return kind in (Kind.MAPPING, Kind.ITERATOR)
    is_data = kinds.is_dataset(value) or kinds.is_loader(value) or is_a(value, torch.utils.data.Sampler)
    return (
        is_data
        or type(value).__name__.endswith("space")
        or (is_user_class(type(value)) and not kinds.is_optimizer_or_scheduler(value))
    )
