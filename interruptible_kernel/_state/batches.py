"""Sorts many small objects into batches of one type and shape, and takes a batch of records apart by field.

A line of Python for each item costs more than pickling it. So each question is put to all the items at once, through
`map`, and an item is looked at singly only if it differs from the rest.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .._owner import is_user_class
from .objects import kinds, members, native, views
from .objects.kinds import SCALARS, Kind

MANY = 256  # items
_MOST_FIELDS = 32
_NO_BEHAVIOUR = (object, types.SimpleNamespace)
_DATA = (Kind.SCALAR, Kind.VALUE, Kind.TENSOR, Kind.ARRAY, Kind.SEQUENCE, Kind.MAPPING)
_Item = TypeVar("_Item")
_flatten = itertools.chain.from_iterable


@dataclasses.dataclass
class Batch:
    """Objects of one class and shape. `of` is empty if they have to be taken one by one."""

    of: str  # "arrays", "tensors", "tuples", "lists", "dicts" or "objects"
    members: Sequence[Any]
    keys: Sequence[str | int] = ()  # of dicts and objects
    lengths: list[int] | None = None  # of long or uneven sequences, whose items all lie in one field
    flat: list[object] = dataclasses.field(default_factory=list)  # the members' parts, one member after the other

    def fields(self) -> Iterator[list[object]]:
        if self.lengths is not None:
            return iter([self.flat])
        width = len(self.flat) // len(self.members)
        return (self.flat[place::width] for place in range(width))


def for_each(function: Callable[..., object], *arguments: Iterable[object]) -> None:
    collections.deque(map(function, *arguments), maxlen=0)


def split(items: Sequence[_Item], key: Callable[[_Item], object]) -> tuple[list[int], list[Sequence[_Item]]]:
    """The items by key, and the place of each one's part. There are no places if all have the same key."""
    if operator.countOf(map(key, items), key(items[0])) == len(items):
        return [], [items]
    places: dict[object, int] = collections.defaultdict(itertools.count().__next__)
    choice = list(map(places.__getitem__, map(key, items)))
    parts: list[Any] = [[] for _ in places]
    for_each(list.append, map(parts.__getitem__, choice), items)
    return choice, parts


def by(items: Sequence[_Item], *keys: Callable[[Any], object]) -> list[Sequence[_Item]]:
    parts = [items] if items else []
    for key in keys:
        parts = [part for whole in parts for part in split(whole, key)[1]]
    return parts


def alike(items: Sequence[Any], largest: int) -> list[Batch]:
    """For items of one class. It goes by contents alone, so equal data is sorted in the same way on any device."""
    cls, numpy = type(items[0]), sys.modules.get("numpy")
    if numpy and cls is numpy.ndarray:
        return [
            Batch("arrays" * (part[0].dtype.kind in "biufc" and 0 < part[0].nbytes <= largest), part)
            for part in by(items, *attributes("dtype", "shape"))
        ]
    if cls is torch.Tensor:
        return [batch for part in by(items, _is_dense) for batch in _tensors(part, largest)]
    if cls is dict:
        return _keyed("dicts", items, items)
    if cls in (list, tuple) or (is_named_tuple(cls) and not (cls.__dictoffset__ and any(map(vars, items)))):
        return _sequences("lists" if cls is list else "tuples", items)
    return _objects(items) if is_a_record_class(cls) else [Batch("", items)]


def attributes(*names: str) -> Iterator[Callable[[object], object]]:
    return map(operator.attrgetter, names)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_make")


def are_numpy_numbers(first: object) -> bool:
    """Of the items that have this one's class."""
    numpy = sys.modules.get("numpy")
    if not (numpy and issubclass(type(first), numpy.generic)):
        return False
    dtype = numpy.dtype(type(first))
    return dtype.type is type(first) and dtype.kind in "biufc"


def stacked_bytes(arrays: Sequence[Any]) -> Any:
    """Of NumPy's arrays or numbers."""
    return sys.modules["numpy"].array(arrays, arrays[0].dtype, order="C").reshape(-1).view("uint8")


def is_a_record_class(cls: type) -> bool:
    """A dataclass, or a class of the user's own, whose objects are nothing but their attributes."""
    if kinds.kind_of_class(cls) is not Kind.INSTANCE or native.has_state(cls) or views.view_of(cls):
        return False
    if views.is_from_a_framework(cls) or hasattr(cls, "__del__") or (kinds.slots_of(cls) and cls.__dictoffset__):
        return False
    bases = [base for base in cls.__mro__ if base not in _NO_BEHAVIOUR and base.__module__ not in ("abc", "typing")]
    return all(is_user_class(base) or "__dataclass_fields__" in vars(base) for base in bases)


def are_data(classes: Iterable[type]) -> bool:
    return all(kinds.kind_of_class(cls) in _DATA or is_a_record_class(cls) for cls in classes)


def dicts_of(objects: Iterable[object]) -> list[Any]:
    return list(map(object.__getattribute__, objects, itertools.repeat("__dict__")))


def levels_under(roots: Sequence[object], count: int) -> Iterator[Sequence[object]]:
    """What the roots hold, what that holds, and so on, in lists of one class each. Scalars are left out."""
    level: list[Sequence[object]] = [[root] for root in roots]
    for _ in range(count):
        inside = list(_flatten(map(_inside, level)))
        inside = list(itertools.compress(inside, map(operator.not_, map(SCALARS.__contains__, map(type, inside)))))
        level = by(list(dict(zip(map(id, inside), inside, strict=True)).values()), type)
        yield from level


def _inside(items: Sequence[Any]) -> Iterable[object]:
    cls, kind = type(items[0]), kinds.kind_of(items[0])
    if kind is Kind.SEQUENCE:
        return _flatten(items)
    if kind is Kind.MAPPING:
        return itertools.chain(_flatten(map(dict.keys, items)), _flatten(map(dict.values, items)))
    if is_a_record_class(cls) and cls.__dictoffset__:
        return _flatten(map(dict.values, dicts_of(items)))
    return _flatten(members.parts(item, kind).values() for item in items) if kind is Kind.INSTANCE else ()


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (
        tensor.is_nested or tensor.is_quantized or tensor.is_meta or vars(tensor)
    )


def _tensors(items: Sequence[torch.Tensor], largest: int) -> list[Batch]:
    if not _is_dense(items[0]):
        return [Batch("", items)]
    return [Batch("tensors" * (part[0].nbytes <= largest), part) for part in by(items, *attributes("dtype", "shape"))]


def _sequences(of: str, items: Sequence[Collection[object]]) -> list[Batch]:
    lengths = set(map(len, items))
    if max(lengths) > _MOST_FIELDS or (of == "lists" and len(lengths) > 1):
        return [Batch(of, items, lengths=list(map(len, items)), flat=list(_flatten(items)))]
    return [Batch(of, part, flat=list(_flatten(part))) for part in (by(items, len) if len(lengths) > 1 else [items])]


def _keyed(of: str, owners: Sequence[object], dicts: Sequence[dict[Any, object]]) -> list[Batch]:
    keys = list(_flatten(dicts))
    if not set(map(type, keys)) <= ({str, int} if of == "dicts" else {str}):
        return [Batch("", owners)]
    first = list(dicts[0])
    is_even = len(keys) == len(first) * len(dicts) and max(map(len, dicts)) == len(first) and keys == first * len(dicts)
    del keys
    if is_even:
        return [_of_one_layout(of, owners, dicts)]
    return [
        _of_one_layout(of, list(map(owners.__getitem__, places)), list(map(dicts.__getitem__, places)))
        for places in by(range(len(dicts)), list(map(tuple, dicts)).__getitem__)
    ]


def _of_one_layout(of: str, owners: Sequence[object], dicts: Sequence[dict[Any, object]]) -> Batch:
    if len(dicts[0]) > _MOST_FIELDS and len(dicts) < MANY:
        return Batch("", owners)
    return Batch(of, owners, list(dicts[0]), flat=list(_flatten(map(dict.values, dicts))))


def _objects(items: Sequence[object]) -> list[Batch]:
    cls = type(items[0])
    found = [Batch("", items)]
    with contextlib.suppress(AttributeError):  # a slot that is not set
        if slots := kinds.slots_of(cls):  # type: ignore[arg-type]
            fields = [list(map(object.__getattribute__, items, itertools.repeat(slot))) for slot in slots]
            found = [Batch("objects", items, slots, flat=list(_flatten(zip(*fields, strict=True))))]
        elif set(map(type, dicts := dicts_of(items))) == {dict}:
            found = _keyed("objects", items, dicts)
    return [batch if _holds_only_data(batch) else Batch("", batch.members) for batch in found]


def _holds_only_data(batch: Batch) -> bool:
    classes = set(map(type, batch.flat))
    if dict in classes and any(members.is_a_modules(part) for part in batch.flat if type(part) is dict):
        return False
    return are_data(classes)
