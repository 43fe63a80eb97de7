"""Stores many small records, such as a replay buffer's transitions, as a few columns: see `docs/format.md`.

Packed objects of one type and shape form a group, which is a node that holds their stacked data or a column for each
field. An object has one number however often it occurs, so aliases survive. All else gets a node of its own.
"""

from __future__ import annotations

import array
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from ..._devices.transfers import stack_on_the_cpu
from ..._owner import is_user_class
from .. import batches
from ..batches import MANY, Batch
from ..number_blocks import NumberBlocks
from ..objects import kinds, values
from ..objects.kinds import SCALARS
from .nodes import Column, Node, Saved
from .numbering import ABSENT, Addresses, Numbering

_LARGEST = 2**15  # bytes; a larger array is worth a node of its own
_FEWEST = 8  # objects that are worth a group
_WORTH_A_TENSOR = 64  # scalars
_DEEPEST = 4


class Table(Protocol):
    """What packing needs of the encoder."""

    nodes: list[Node]

    def encode(self, value: object) -> Saved: ...
    def child(self, step: object, value: object) -> Saved: ...
    def store(self, tensor: torch.Tensor) -> int: ...
    def with_nodes(self, ids: Iterable[int]) -> set[int]: ...


class Packer:
    """Makes the columns and groups of one checkpoint."""

    def __init__(self, table: Table) -> None:
        self.numbering = Numbering()
        self.blocks = NumberBlocks()
        self._table = table
        self._alive: list[object] = []  # so that no id is reused

    def can_pack(self, items: Collection[object], takes_objects: Callable[[], bool] = bool) -> bool:
        """Objects are packed only if they are plain records. Others are better restored in place, one by one."""
        if len(items) < MANY:
            return False
        classes = set(map(type, items))
        records = set(filter(batches.is_a_record_class, classes))
        if records:
            sample = [item for item in itertools.islice(items, 0, None, len(items) // MANY) if type(item) in records]
            known = self._table.with_nodes(map(id, sample))
            sample = [item for item in sample if id(item) not in known]
            if len(sample) <= len(known) or not takes_objects():
                return False
            if not all(batch.of for part in batches.by(sample, type) for batch in self._batches(part)):
                return False
        return all(map(_is_plain, classes - records))

    def column(self, items: Sequence[Any], depth: int = 0) -> Column:
        if len(items) < _WORTH_A_TENSOR and kinds.are_scalars(items):
            return {"values": list(items)}
        if (numbers := self.blocks.tensor(items)) is not None:
            return {"numbers": self._table.store(numbers)}
        choice, parts = batches.split(items, type)
        if choice:
            return {"choice": self._integers(choice), "parts": [self.column(part, depth) for part in parts]}
        if type(items[0]) in SCALARS:
            return self._values(items)
        if batches.are_numpy_numbers(items[0]):
            return {"numbers": self._stacked(items), "dtype": items[0].dtype.str}
        return self._members(items, depth)

    def _values(self, items: Sequence[Any]) -> Column:
        """Texts stay in the record, from which credentials are withheld."""
        distinct = dict.fromkeys(items)
        if 2 * len(distinct) > len(items):
            return {"values": list(items)}
        places = dict(zip(distinct, itertools.count()))
        return {"values": list(distinct), "choice": self._integers(list(map(places.__getitem__, items)))}

    def _members(self, items: Sequence[object], depth: int) -> Column:
        addresses, first = Addresses(items), self.numbering.count
        are_new = self.numbering.are_new(addresses, self._table.with_nodes(addresses.ids))
        new = list(itertools.compress(items, are_new)) if 0 in are_new else items
        found = self._batches(new) if len(new) >= _FEWEST and depth < _DEEPEST else ()
        groups = [batch for batch in found if batch.of and len(batch.members) >= _FEWEST]
        is_one_run = len(groups) == 1 and len(groups[0].members) == len(items)
        if groups:  # all get their numbers first, since one may refer to another
            self._alive.append(packed := list(itertools.chain.from_iterable(batch.members for batch in groups)))
            self.numbering.add(addresses if is_one_run else Addresses(packed))
        column: Column = {"run": (first, len(items))}
        for batch in groups:
            group: Node = {"kind": "group", "first": first, "count": len(batch.members), "of": batch.of}
            self._table.nodes.append(group | self._contents(batch, depth + 1))
            first += len(batch.members)
        return column if is_one_run else {"members": self._table.store(self._numbers_of(items, addresses))}

    def _numbers_of(self, items: Sequence[object], addresses: Addresses) -> torch.Tensor:
        numbers = self.numbering.of_all(addresses)
        if loose := (numbers == ABSENT).nonzero().flatten().tolist():
            saved: Any = map(self._table.encode, map(items.__getitem__, loose))
            numbers[numbers == ABSENT] = numbers.new_tensor([-1 - index for (index,) in saved])
        return numbers

    def _batches(self, items: Sequence[object]) -> Iterator[Batch]:
        cls = type(items[0])
        if batches.is_a_record_class(cls) and values.look_up(values.name_of(cls)) is not cls:
            yield Batch("", items)
            return
        for batch in batches.alike(items, _LARGEST):
            if batch.of == "arrays":
                parts = batches.by(self._untied(batch.members, "base"), *batches.attributes("flags.fnc"))
                yield from (Batch("arrays", part) for part in parts if not part[0].flags.fnc)
            elif batch.of == "tensors":
                lone = list(filter(_is_a_lone_tensor, self._untied(batch.members, "_base")))
                yield from (Batch("tensors", part) for part in batches.by(lone, *batches.attributes("device")))
            else:
                yield batch

    def _untied(self, items: Sequence[Any], name: str) -> Sequence[Any]:
        """Without the views of something that has a node, since those have to be views of it again."""
        bases = list(map(operator.attrgetter(name), items))
        if set(map(type, bases)) == {type(None)}:
            return items
        tied = self._table.with_nodes(map(id, bases)) - {id(None)}
        return [item for item, base in zip(items, bases, strict=True) if id(base) not in tied] if tied else items

    def _contents(self, batch: Batch, depth: int) -> Node:
        members, cls = batch.members, type(batch.members[0])
        if batch.of == "tensors":
            return {"tensor": self._table.store(stack_on_the_cpu(members)), "device": str(members[0].device)}
        if batch.of == "arrays":
            shape = [len(members), *members[0].shape]
            return {"tensor": self._stacked(members), "dtype": members[0].dtype.str, "shape": shape}
        group: Node = {"columns": [self.column(field, depth) for field in batch.fields()], "cls": values.name_of(cls)}
        batch.flat = []
        if batch.lengths is not None:
            group["lengths"] = self._integers(batch.lengths)
        if batch.of in ("dicts", "objects"):
            group["keys"] = batch.keys
        if batch.of == "tuples":
            group["names"] = getattr(cls, "_fields", None)
        if batch.of == "objects" and is_user_class(cls):
            group["class"] = self._table.child("__class__", cls)
        return group

    def _stacked(self, arrays: Sequence[object]) -> int:
        return self._table.store(torch.from_numpy(batches.stacked_bytes(arrays)))

    def _integers(self, numbers: list[int]) -> int:
        try:
            return self._table.store(torch.frombuffer(bytearray(numbers), dtype=torch.uint8))
        except ValueError:
            return self._table.store(torch.frombuffer(array.array("q", numbers), dtype=torch.int64))


def _is_plain(cls: type) -> bool:
    is_numpys = cls.__module__ == "numpy" and cls.__name__ != "matrix" and batches.are_data([cls])
    return is_numpys or cls in (*SCALARS, list, dict, torch.Tensor) or issubclass(cls, tuple)


def _is_a_lone_tensor(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad or not tensor.is_contiguous():
        return False
    # The two users of its storage are itself and that wrapper.
    return tensor._base is not None or torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2
