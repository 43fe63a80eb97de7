"""Makes the objects of packed columns again: see `packing`.

A resume resolves a column several times, and must get the same objects each time. So a group is made once. In a later
pass its columns are only read again, which restores the nodes that they refer to.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ... import _log
from .. import batches
from ..batches import for_each
from ..objects import kinds, values
from .nodes import Column, Node

_ROWS_AT_ONCE = 1024
_Members = Callable[[Sequence[int]], list[Any]]


class Source(Protocol):
    """What unpacking needs of a restorer or a decoder."""

    def loose_member(self, index: int) -> object: ...
    def device_of(self, group: Node) -> torch.device: ...

    def class_of(self, group: Node) -> Any:
        """Of tuples or objects. Objects of the class `dict` become dicts, and those of no class become None."""

    def visit_class(self, group: Node, cls: type) -> None:
        """For the state that the objects' class keeps."""


class Groups:
    """Finds the group that has a number."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes

    def of(self, number: int) -> Node:
        return self._sorted[bisect.bisect_right(self._firsts, number) - 1]

    def firsts(self, numbers: Iterable[int]) -> list[int]:
        """The first number of each one's group, or -1 for one that stands for a node."""
        places = map(bisect.bisect_right, itertools.repeat(self._firsts), numbers)
        return list(map([-1, *self._firsts].__getitem__, places))

    @functools.cached_property
    def _sorted(self) -> list[Node]:
        return sorted((node for node in self._nodes if node["kind"] == "group"), key=lambda group: group["first"])

    @functools.cached_property
    def _firsts(self) -> list[int]:
        return [group["first"] for group in self._sorted]


class Unpacker:
    """Makes a group's objects when the first of them is asked for."""

    def __init__(self, nodes: list[Node], tensors: list[torch.Tensor], source: Source) -> None:
        self._groups, self._tensors, self._source = Groups(nodes), tensors, source
        self._made: dict[int, Any] = {}  # by the group's first number, as are the next two
        self._met: set[int] = set()  # in this pass
        self._given_out: set[int] = set()  # to statements that ran again, and may have changed them
        self._writes: list[Callable[[], object]] | None = None

    def begin(self, writes: list[Callable[[], object]] | None, *, afresh: bool) -> None:
        """Start a pass. If it has `writes`, those that give the objects their saved contents again are added."""
        self._met, self._writes = set(), writes
        if afresh:
            self._made, self._given_out = {}, set()

    def note_commit(self) -> None:
        self._given_out = set(self._made)

    def column(self, column: Column, members: _Members | None = None) -> list[Any]:
        if "run" in column:
            first, count = column["run"]
            return members(range(first, first + count)) if members else self._run(first, count)
        if "members" in column:
            return (members or self._members)(self._tensors[column["members"]].tolist())
        if "numbers" in column:
            numbers = self._tensors[column["numbers"]]
            return list(numbers.numpy().view(column["dtype"])) if "dtype" in column else numbers.tolist()
        if "choice" not in column:
            return list(column["values"])
        choice = self._tensors[column["choice"]].tolist()
        if "parts" in column:
            parts = [iter(self.column(part, members)) for part in column["parts"]]
            return list(map(next, map(parts.__getitem__, choice)))
        return list(map(list(map(_interned, column["values"])).__getitem__, choice))

    def member(self, number: int) -> object:
        if number < 0:
            return self._source.loose_member(-1 - number)
        group = self._groups.of(number)
        return self._objects(group)[number - group["first"]]

    def _run(self, first: int, count: int) -> list[object]:
        return list(map(self._objects(self._groups.of(first)).__getitem__, range(count)))

    def _members(self, numbers: Sequence[int]) -> list[object]:
        firsts = self._groups.firsts(numbers)
        made = {first: self._objects(self._groups.of(first)) for first in sorted({*firsts} - {-1})}
        made[-1] = {number + 1: self.member(number) for number in dict.fromkeys(filter((0).__gt__, numbers))}
        return list(map(operator.getitem, map(made.__getitem__, firsts), map(operator.sub, numbers, firsts)))

    def _objects(self, group: Node) -> Any:
        first = group["first"]
        if first not in self._met:
            self._met.add(first)
            self._revisit(group) if first in self._made else self._make(group)
            if "class" in group and (one := self._made[first][0]) is not None:
                self._source.visit_class(group, type(one))
        elif first not in self._made:  # tuples that lead back to their own group
            self._made[first] = _Tuples(self._rows(group, _references), self._source.class_of(group), self.member)
        return self._made[first]

    def _make(self, group: Node) -> None:
        first, of, count = group["first"], group["of"], group["count"]
        if of == "values":  # this and "scalars" are only in older files
            self._made[first] = group["values"]
        elif of == "scalars":
            self._made[first] = list(self._arrays(group))
        elif of == "arrays":
            self._made[first] = list(map(sys.modules["numpy"].ndarray.copy, self._arrays(group)))
        elif of == "tensors":
            device = self._source.device_of(group)
            self._made[first] = [row.to(device, copy=True) for row in self._tensor_rows(group)]
        elif of == "tuples":
            cls, rows = self._source.class_of(group), self._rows(group)
            self._made.setdefault(first, list(rows if cls is tuple else map(tuple.__new__, [cls] * count, rows)))
        else:  # these exist before their contents, which may lead back to them
            cls = list if of == "lists" else dict if of == "dicts" else self._source.class_of(group)
            made = self._made[first] = list(map(_maker(cls), [cls] * count))
            self._fill(group, made, self._fields(group))

    def _revisit(self, group: Node) -> None:
        is_stale = group["first"] in self._given_out and group["of"] not in ("tuples", "values", "scalars")
        if is_stale and self._writes is not None:
            self._writes.append(functools.partial(self._refill, group, self._fields(group)))
        else:
            for column in group.get("columns", ()):
                if "numbers" not in column and "values" not in column:
                    self.column(column)

    def _refill(self, group: Node, fields: list[list[object]]) -> None:
        made = self._made[group["first"]]
        # One that has been given another shape is named by the check on arrival.
        with _log.ignoring((ValueError, RuntimeError), "restoring packed data in place"), torch.no_grad():
            if group["of"] == "arrays":
                for_each(operator.setitem, made, itertools.repeat(...), self._arrays(group))
            elif group["of"] == "tensors":
                for_each(torch.Tensor.copy_, made, self._tensor_rows(group))
            else:
                for_each(operator.methodcaller("clear"), _holders(made))
                self._fill(group, made, fields)

    def _fill(self, group: Node, made: list[Any], fields: list[list[object]]) -> None:
        if group["of"] == "lists":
            for_each(list.extend, made, self._as_rows(group, fields))
        elif made and made[0] is not None:
            holders, slots = _holders(made), kinds.slots_of(type(made[0]))  # type: ignore[arg-type]
            for key, field in zip(map(_interned, group["keys"]), fields, strict=True):
                if key in slots:
                    for_each(object.__setattr__, made, itertools.repeat(key), field)
                else:
                    for_each(operator.setitem, holders, itertools.repeat(key), field)

    def _fields(self, group: Node, members: _Members | None = None) -> list[list[object]]:
        return [self.column(column, members) for column in group.get("columns", ())]

    def _rows(self, group: Node, members: _Members | None = None) -> Iterable[tuple[object, ...]]:
        return self._as_rows(group, self._fields(group, members))

    def _as_rows(self, group: Node, fields: list[list[object]]) -> Iterable[tuple[object, ...]]:
        if "lengths" in group:
            lengths = self._tensors[group["lengths"]].tolist()
            return map(tuple, map(itertools.islice, itertools.repeat(iter(fields[0])), lengths))
        return zip(*fields, strict=True) if fields else [()] * group["count"]

    def _arrays(self, group: Node) -> Iterable[Any]:
        data = self._tensors[group["tensor"]].numpy().view(group["dtype"]).reshape(group["shape"])
        has_no_axis = data.ndim == 1 and group["of"] == "arrays"
        return (data[row, ...] for row in range(len(data))) if has_no_axis else data

    def _tensor_rows(self, group: Node) -> Iterable[torch.Tensor]:
        return (row for block in self._tensors[group["tensor"]].split(_ROWS_AT_ONCE) for row in block.unbind())


@dataclass
class _Reference:
    """A member that has yet to be made."""

    number: int


def _references(numbers: Sequence[int]) -> list[_Reference]:
    return list(map(_Reference, numbers))


class _Tuples(dict[int, object]):
    """Tuples that are made one at a time, each when it is asked for, since some hold others."""

    def __init__(self, rows: Iterable[tuple[object, ...]], cls: type[Any], member: Callable[[int], object]) -> None:
        self._rows, self._cls, self._member = list(rows), cls, member

    def __missing__(self, place: int) -> object:
        row = [self._member(part.number) if type(part) is _Reference else part for part in self._rows[place]]
        return self.setdefault(place, tuple.__new__(self._cls, row))


def _maker(cls: Any) -> Callable[[Any], object]:
    """It runs none of the user's code."""
    if cls is None:
        return lambda _: None
    return next(base for base in cls.__mro__ if base.__module__ in ("builtins", "types")).__new__  # type: ignore[no-any-return]


def _holders(made: list[Any]) -> list[Any]:
    """The lists or dicts in which they keep their parts."""
    cls = type(made[0])
    return made if cls in (list, dict) else batches.dicts_of(made) if cls.__dictoffset__ else []


def _interned(value: Any) -> Any:
    return sys.intern(value) if type(value) is str and value.isidentifier() else value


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
