"""The walk over all that some variables can reach. Checkpoints and child processes both use it.

An object needs a name that holds in another process. Its name is the path by which the walk first reaches it, so the
walk goes breadth first and in a fixed order. Checkpoints hold these paths: their form must not change.

It does not see what only native code holds, and it takes a long list of samples as one object.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from .._owner import is_user_class
from .objects import kinds, members, sharded
from .objects.kinds import SCALARS, Kind
from .objects.user_code import globals_of
from .samples import is_bulk, is_long_text, storage_address

MAX_DEPTH = 60
PLAIN_DATA = frozenset({Kind.TENSOR, Kind.ARRAY, Kind.SEQUENCE, Kind.MAPPING, Kind.RANDOM})
_HAS_A_CLASS = (Kind.MODULE, Kind.INSTANCE, Kind.PROTOCOL, Kind.ITERATOR)


class Visit(NamedTuple):
    """An object that the walk has reached."""

    value: Any
    kind: Kind
    path: str
    in_dataset: bool


class Walk:
    """Goes through the state that a checkpoint holds. A subclass may choose other parts of each object."""

    max_depth: float = MAX_DEPTH

    def __init__(
        self,
        namespace: Mapping[str, object],
        excluded: Collection[str] = (),
        skip: Callable[[object], object] | None = None,
    ) -> None:
        self.globals: set[str] = set()  # the notebook's variables that the functions met so far read
        self._namespace, self._excluded, self._skip = namespace, excluded, skip

    def under(self, roots: Mapping[str, object]) -> Iterator[Visit]:
        pending = collections.deque((roots[name], name, False, 0) for name in sorted(roots))
        visited: dict[int, object] = {}
        in_datasets = _DatasetMemory()
        data: list[tuple[object, Kind, str]] = []
        while pending:
            value, path, in_dataset, depth = pending.popleft()
            value = self.resolved(value)
            kind = kinds.kind_of(value)
            if in_dataset:
                in_datasets.add(value, kind)
            if (
                id(value) in visited
                or path in self._excluded
                or depth > self.max_depth
                or (self._skip and self._skip(value))
            ):
                continue
            visited[id(value)] = value
            if kind in (Kind.TENSOR, Kind.ARRAY):
                data.append((value, kind, path))  # a dataset further down may turn out to hold it
            else:
                yield Visit(value, kind, path, in_dataset)
            if kind in PLAIN_DATA:
                pending += [(part, f"{path}.{key}", False, depth + 1) for key, part in self.extras(value, kind).items()]
            if kind in (Kind.TENSOR, Kind.ARRAY) or is_bulk(value, kind):
                continue
            in_dataset = (in_dataset or kinds.is_dataset(value)) and kind not in (Kind.CODE, Kind.MODULE)
            for place, (key, part) in enumerate(self.parts(value, kind).items()):
                if type(part) not in SCALARS or is_long_text(part):
                    pending.append((part, path + _step(kind, key, place), in_dataset, depth + 1))
            for name in sorted(globals_of(value, self._namespace) - self.globals) if kind is Kind.CODE else ():
                self.globals.add(name)
                pending.append((self._namespace[name], name, False, depth + 1))
        for value, kind, path in data:
            yield Visit(value, kind, path, in_datasets.holds(value, kind))

    def resolved(self, value: object) -> object:
        return kinds.unwrapped(value)

    def extras(self, value: object, kind: Kind) -> Mapping[str, object]:
        """The attributes of a tensor, an array or a container."""
        return members.parts(value, kind) if kind is Kind.TENSOR else members.extras(value, kind)

    def parts(self, value: object, kind: Kind) -> Mapping[object, object]:
        found = members.parts(value, kind)
        if kind in _HAS_A_CLASS and is_user_class(cls := sharded.own_class(value)):
            found["__class__"] = cls
        return found


def variable_of(path: str) -> str:
    return re.split(r"\W", path, maxsplit=1)[0]


def _step(kind: Kind, key: object, place: int) -> str:
    if kind in (Kind.SEQUENCE, Kind.MAPPING):
        return f"[{key!r}]" if type(key) in SCALARS else f"[<{place}>]"
    return f".{key}"


class _DatasetMemory:
    """A dataset often holds a slice of the user's variable, which makes the variable data too."""

    def __init__(self) -> None:
        self._addresses: set[int] = set()

    def add(self, value: Any, kind: Kind) -> None:
        self._addresses.add(self._address(value, kind))

    def holds(self, value: object, kind: Kind) -> bool:
        return self._address(value, kind) in self._addresses

    @staticmethod
    def _address(value: Any, kind: Kind) -> int:
        if kind is Kind.TENSOR:
            return storage_address(value) or id(value)
        return id(value.base if kind is Kind.ARRAY and value.base is not None else value)
