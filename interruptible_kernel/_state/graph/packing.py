"""Stores many small records, such as a replay buffer's transitions, as a few columns.

A column is {"numbers": tensor}, {"values": scalars} or {"members": tensor}. Each member is the number of a packed
object, or -1 - n for node n. Packed objects of one type and shape form a group, which is a node that holds their
stacked data or a column for each field. An object has one number however often it occurs, so aliases survive.
"""

from __future__ import annotations

import array
import bisect
import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch

from ..._devices.transfers import stack_on_the_cpu
from ..objects import values
from ..objects.kinds import SCALARS
from .nodes import Column, Node, Saved

FROM = 256  # items
_LARGEST = 2**15  # bytes; a larger array is worth a node of its own
_MOST_FIELDS = 32
_DEEPEST = 4
_VALUES = ("values",)


class Table(Protocol):
    """What packing needs of the encoder."""

    nodes: list[Node]

    def encode(self, value: object) -> Saved: ...
    def store(self, tensor: torch.Tensor) -> int: ...
    def has_a_node(self, value: object) -> bool: ...


def can_pack(items: Collection[object]) -> bool:
    numpy = sys.modules.get("numpy")
    data = (numpy.ndarray, numpy.number, numpy.bool_) if numpy else ()
    plain = (*SCALARS, list, dict, torch.Tensor)
    return len(items) >= FROM and all(c in plain or issubclass(c, (tuple, *data)) for c in set(map(type, items)))


def as_numbers(items: Collection[object], classes: set[type]) -> torch.Tensor | None:
    if classes == {float}:
        return torch.frombuffer(array.array("d", items), dtype=torch.float64)
    for code, dtype in (("i", torch.int32), ("q", torch.int64)) if classes == {int} else ():
        with contextlib.suppress(OverflowError):
            return torch.frombuffer(array.array(code, items), dtype=dtype)
    return None


class Packer:
    """Makes the columns and groups of one checkpoint."""

    def __init__(self, table: Table) -> None:
        self.numbers: dict[int, int] = {}  # by id
        self._table, self._count = table, 0
        self._alive: list[object] = []  # so that no id is reused

    def column(self, items: Sequence[Any], depth: int = 0) -> Column:
        classes = set(map(type, items))
        if (numbers := as_numbers(items, classes)) is not None:
            return {"numbers": self._table.store(numbers)}
        if classes <= SCALARS:
            return {"values": list(items)}
        groups: dict[Any, list[object]] = collections.defaultdict(list)
        for identity, item in dict(zip(map(id, items), items, strict=True)).items():
            if identity not in self.numbers:
                groups[self._group_of(item) if depth < _DEEPEST else None].append(item)
        loose, firsts = groups.pop(None, []), []
        for members in groups.values():  # all get their numbers first, since one may refer to another
            firsts.append(self._count)
            self._count += len(members)
            self.numbers.update(zip(map(id, members), range(firsts[-1], self._count), strict=True))
            self._alive.append(members)
        for first, (key, members) in zip(firsts, groups.items(), strict=True):
            group: Node = {"kind": "group", "first": first, "count": len(members), "of": key[0]}
            self._table.nodes.append(group | self._contents(key, members, depth + 1))
        known = {id(item): self._number_of_node(item) for item in loose}
        order = [known[identity] if identity in known else self.numbers[identity] for identity in map(id, items)]
        return {"members": self._table.store(torch.frombuffer(array.array("q", order), dtype=torch.int64))}

    def _number_of_node(self, item: object) -> int:
        saved = self._table.encode(item)
        if isinstance(saved, list):
            return -1 - saved[0]
        self._table.nodes.append({"kind": "group", "first": self._count, "count": 1, "of": "values", "values": [saved]})
        self._count += 1
        return self._count - 1

    def _group_of(self, item: Any) -> object:
        cls, numpy = type(item), sys.modules.get("numpy")
        if cls in SCALARS:
            return _VALUES
        if self._table.has_a_node(item):
            return None
        if cls is torch.Tensor:
            return ("tensors", item.dtype, item.shape, item.device) if self._is_a_lone_tensor(item) else None
        if numpy and cls is numpy.ndarray:
            is_plain = item.dtype.kind in "biufc" and 0 < item.nbytes <= _LARGEST and item.flags.c_contiguous
            is_tied = item.base is not None and self._table.has_a_node(item.base)
            return ("arrays", item.dtype, item.shape) if is_plain and not is_tied else None
        if numpy and isinstance(item, numpy.number | numpy.bool_):
            return "scalars", item.dtype, ()
        is_named = issubclass(cls, tuple) and hasattr(cls, "_make") and not getattr(item, "__dict__", None)
        if not (is_named or cls in (tuple, list, dict)) or len(item) > _MOST_FIELDS:
            return None
        if cls is dict:
            return ("dicts", *item) if all(type(key) is str for key in item) else None
        return "lists" if cls is list else "tuples", cls, len(item)

    def _is_a_lone_tensor(self, tensor: torch.Tensor) -> bool:
        if tensor.requires_grad or tensor.layout is not torch.strided or tensor.is_nested or vars(tensor):
            return False
        if tensor.is_quantized or tensor.is_meta or tensor.nbytes > _LARGEST or not tensor.is_contiguous():
            return False
        if tensor._base is not None:
            return not self._table.has_a_node(tensor._base)
        return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)  # itself, and that wrapper

    def _contents(self, key: Any, members: list[Any], depth: int) -> Node:
        match key[0]:
            case "values":
                return {"values": members}
            case "tensors":
                return {"tensor": self._table.store(stack_on_the_cpu(members)), "device": str(key[3])}
            case "arrays" | "scalars":
                flat = sys.modules["numpy"].array(members, key[1]).reshape(-1).view("uint8")
                shape = [len(members), *key[2]]
                return {"tensor": self._table.store(torch.from_numpy(flat)), "dtype": key[1].str, "shape": shape}
        rows = map(dict.values, members) if key[0] == "dicts" else members
        columns = [self.column(field, depth) for field in zip(*rows, strict=True)]
        if key[0] == "dicts":
            return {"columns": columns, "keys": key[1:]}
        return {"columns": columns, "cls": values.name_of(key[1]), "names": getattr(key[1], "_fields", None)}


class Unpacker:
    """Makes a group's objects when the first of them is asked for."""

    def __init__(
        self,
        nodes: list[Node],
        tensors: list[torch.Tensor],
        resolve: Callable[[int], Any],
        device_of: Callable[[Node], torch.device] | None = None,
        class_of: Callable[[Node], type[tuple[object, ...]]] | None = None,
    ) -> None:
        self._nodes, self._tensors = nodes, tensors
        self._resolve, self._device_of, self._class_of = resolve, device_of, class_of
        self._groups: list[Node] = []
        self._firsts: list[int] = []
        self._made: dict[int, list[Any]] = {}

    def column(self, column: Column) -> list[object]:
        if "values" in column:
            return list(column["values"])
        if "numbers" in column:
            return self._tensors[column["numbers"]].tolist()
        return [self.member(number) for number in self._tensors[column["members"]].tolist()]

    def member(self, number: int) -> object:
        if number < 0:
            return self._resolve(-1 - number)
        if not self._groups:
            self._groups = sorted((node for node in self._nodes if node["kind"] == "group"), key=lambda g: g["first"])
            self._firsts = [group["first"] for group in self._groups]
        group = self._groups[bisect.bisect_right(self._firsts, number) - 1]
        if group["first"] not in self._made:
            self._make(group)
        return self._made[group["first"]][number - group["first"]]

    def _make(self, group: Node) -> None:
        first, kind, count = group["first"], group["of"], group["count"]
        if kind == "values":
            self._made[first] = group["values"]
        elif kind == "tensors":
            device = self._device_of(group) if self._device_of else "cpu"
            self._made[first] = [row.to(device, copy=True) for row in self._tensors[group["tensor"]].unbind()]
        elif kind in ("arrays", "scalars"):
            data = self._tensors[group["tensor"]].numpy().view(group["dtype"]).reshape(group["shape"])
            self._made[first] = [data[row, ...].copy() for row in range(count)] if kind == "arrays" else list(data)
        else:
            self._make_records(group)

    def _make_records(self, group: Node) -> None:
        first, kind, count = group["first"], group["of"], group["count"]
        # Lists and dicts exist before their contents, which may lead back to them.
        records: list[Any] = [] if kind == "tuples" else [{} if kind == "dicts" else [] for _ in range(count)]
        if records:
            self._made[first] = records
        columns = [self.column(column) for column in group["columns"]]
        rows = zip(*columns, strict=True) if columns else [()] * count
        if kind == "tuples":
            cls = self._class_of(group) if self._class_of else tuple
            self._made.setdefault(first, [tuple.__new__(cls, row) for row in rows])
        for record, row in zip(records, rows if records else (), strict=True):
            record.update(zip(group["keys"], row, strict=True)) if kind == "dicts" else record.extend(row)


def tuple_class(node: Node) -> Any:
    """A named tuple's class is often made in a function, or kept under another name."""
    cls = values.look_up(node["cls"])
    if isinstance(cls, type) and issubclass(cls, tuple):
        return cls
    return _named_tuple(values.short_name(node["cls"]), tuple(names)) if (names := node.get("names")) else tuple


@functools.lru_cache(maxsize=64)
def _named_tuple(name: str, fields: tuple[str, ...]) -> object:
    known = [cls for cls in tuple.__subclasses__() if (cls.__name__, getattr(cls, "_fields", ())) == (name, fields)]
    return known[-1] if known else collections.namedtuple(name, fields)
