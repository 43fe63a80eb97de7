"""What a loader keeps between passes: its sampler's generator, a count of epochs, an order shuffled in place.

A framework may build the loader itself, so no variable leads to it. And a resume starts the pass again before the state
is restored, so it needs the values that the pass began with.
"""

from __future__ import annotations

import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._state import value_snapshot
from .._state.objects import kinds, members, randomness, values, views
from .._state.objects.kinds import SCALARS, Kind
from .._state.samples import is_index
from .._state.value_snapshot import ValueSnapshot

Values = dict[str, dict[str, ValueSnapshot]]  # by the owner's path and the attribute; None if it had no such attribute

_MOST_LOADERS = 64  # a longer list or dict is data, and is not searched
_MOST_DEPTH = 8
_UNKNOWN = "unknown", None


class LoaderState:
    """Saves generators, and the values that were seen to change. The rest are settings, which the user may edit."""

    def __init__(self, loaders: Callable[[], Mapping[str, object]] = dict) -> None:
        self._loaders = loaders
        self._first: Values = {}
        self._changed: set[tuple[str, str]] = set()
        self._moments: dict[str, Values] = {}

    def mark(self, moment: str, saved: Mapping[str, Values] | None = None) -> None:
        """Remember the values as they are now. On a resume, first put back those that were `saved` for this moment."""
        earlier = saved.get(moment, {}) if saved else {}
        for path, owner, parts in list(self._owners()) if earlier else ():
            for name, old in earlier.get(path, {}).items():
                self._changed.add((path, name))
                if old is None and name in parts:
                    members.delete_attribute(owner, name)
                elif old and (value := _rolled_back(old, parts.get(name))) is not parts.get(name, owner):
                    members.set_attribute(owner, name, value)
        now = self._moments[moment] = {}
        for path, owner, parts in self._owners():
            now[path] = {name: _remember(owner, value) or _UNKNOWN for name, value in parts.items()}
            self._note_changes(path, self._first.setdefault(path, now[path]), parts)

    def forget(self, moment: str) -> None:
        self._moments.pop(moment, None)

    def record(self) -> dict[str, Values]:
        for path, _, parts in self._owners() if self._moments else ():
            self._note_changes(path, self._first.get(path, {}), parts)
        saved: dict[str, Values] = {moment: {} for moment in self._moments}
        for (moment, then), (path, name) in itertools.product(self._moments.items(), sorted(self._changed)):
            if path in then and (old := then[path].get(name)) is not _UNKNOWN:
                saved[moment].setdefault(path, {})[name] = old
        return saved

    def _note_changes(self, path: str, first: Mapping[str, ValueSnapshot], parts: Mapping[str, object]) -> None:
        for name, value in parts.items():
            if (path, name) not in self._changed and _may_differ(first.get(name), value):
                self._changed.add((path, name))

    def _owners(self) -> Iterator[tuple[str, object, dict[str, Any]]]:
        level, met = list(self._loaders().items()), set[int]()
        for _ in range(_MOST_DEPTH):
            below: list[tuple[str, object]] = []
            for path, owner in level:
                kind = kinds.kind_of(owner)
                if id(owner) not in met and _is_searched(owner, kind):
                    met.add(id(owner))
                    parts = members.parts(owner, kind)
                    below += [(f"{path}.{name}", part) for name, part in parts.items() if type(name) in SCALARS]
                    if kind is Kind.INSTANCE:
                        yield path, owner, {name: part for name, part in parts.items() if not name.startswith("<")}
            level = below


def _may_differ(first: ValueSnapshot, value: object) -> bool:
    """From what a new loader would have: it is new, or has changed, or chance may have set it."""
    if first is _UNKNOWN:
        return False
    if first is None or first[0] == "generator" or (first[0] == "data" and is_index(value)):
        return True
    return value_snapshot.changes(first, value) is not None


def _is_searched(value: Any, kind: Kind) -> bool:
    if kind in (Kind.SEQUENCE, Kind.MAPPING):
        return len(value) <= _MOST_LOADERS
    return kind is Kind.INSTANCE and not views.view_of(type(value))


def _remember(owner: object, value: Any) -> ValueSnapshot:
    kind, is_data = kinds.kind_of(value), hasattr(type(owner), "__getitem__")
    if kind in (Kind.TENSOR, Kind.ARRAY):
        return value_snapshot.remember(value) if value.ndim == 1 and "int" in str(value.dtype) else None
    if kind is Kind.RANDOM:
        return "generator", (values.name_of(type(value)), randomness.state_of(value))
    if type(value) is list and not is_data:
        if (classes := set(map(type, value))) <= SCALARS:
            return "items", list(value)
        are_batches = classes == {list} and kinds.are_scalars(itertools.chain.from_iterable(value))
        return ("items", list(map(list, value))) if are_batches else None
    snapshot = value_snapshot.checked(value_snapshot.remember(value, depth=0))
    return snapshot if snapshot and snapshot[0] != "length" else None


def _rolled_back(old: tuple[str, Any], value: Any) -> object:
    how, saved = old
    if how == "generator":
        if values.name_of(type(value)) != saved[0]:  # a sampler may make it at its first pass
            value = _new_generator(values.look_up(saved[0]))
        randomness.set_state(value, saved[1])
        return value
    if how == "data" and len(saved) != len(value if value is not None else saved):
        return value  # the data is of another size now, which the catching up reports
    return value_snapshot.roll_back(old, [] if how == "items" and value is None else value, lambda old, *_: old, "")


def _new_generator(cls: type) -> object:
    numpy = sys.modules.get("numpy")
    if numpy and cls in (numpy.random.Generator, numpy.random.RandomState):
        return numpy.random.default_rng() if cls is numpy.random.Generator else numpy.random.RandomState()
    return torch.Generator() if cls is torch.Generator else random.Random()
