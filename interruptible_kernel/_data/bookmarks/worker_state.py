"""All that a worker's dataset and collate function can reach, and what loading has changed in it.

A batch that comes out right does not prove that the state behind it is right: a counter may matter only at its
thousandth item. So each object is either watched, or compared by a checksum, or makes the whole state `Unknown`.

The start is taken after the worker's first batch, when it has opened its files. Another worker that has loaded that
same batch has the same objects under the same paths, so only changes are kept, and settings stay the user's.
"""

from __future__ import annotations

import collections
import functools
import io
import itertools
import mmap
import operator
import queue
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ..._owner import is_user_class, is_user_file
from ..._state import fingerprint, iterator_insides
from ..._state.checksum import checksum
from ..._state.objects import kinds, members, randomness, user_code, views
from ..._state.objects.kinds import SCALARS, Kind
from ..._state.objects.looking import is_a
from ..._state.samples import SMALL, is_mapped, storage_address
from . import plain
from .libraries import Libraries
from .plain import Unknown
from .streams import has_state_dict

# Past these sizes an object is data: a change to it is noticed by its checksum, and cannot be put back.
_MOST_ITEMS, _MOST_SCALARS, _MOST_COPIED = 256, 2**16, 2**21
_MOST_OBJECTS, _MOST_CHANGED_BYTES = 20_000, 2**23
_SECONDS_PER_BYTE, _SECONDS_PER_ITEM = 3e-10, 5e-7  # of a checksum, until one has been timed
_ABSENT: Any = object()
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)


class _Watched(NamedTuple):
    """One object's own state."""

    first: Any
    read: Callable[[], Any]
    write: Callable[[Any], object]
    is_same: Callable[[Any, Any], bool] = operator.eq


class WorkerState:
    """With `trusts_streams`, a stream's `state_dict()` answers for the files and iterators in its attributes."""

    def __init__(self, roots: Mapping[str, object], *, trusts_streams: bool = True) -> None:
        self.streams: list[object] = []  # those with a state_dict()
        self.expected_cost = 0.0  # seconds, of the first bookmark
        self._trusts_streams = trusts_streams
        self._objects: dict[str, object] = {}
        self._paths: dict[int, str] = {}
        self._watched: dict[str, _Watched] = {}
        self._owners: dict[str, Callable[[], Mapping[str, object]]] = {}
        self._data: dict[str, object] = {}
        self._memory: set[int] = set()
        self._variables: set[tuple[int, str]] = set()
        self._libraries = Libraries()
        self._has_one_way_parts = False
        self._copied = self._changed_bytes = 0
        self._pending = collections.deque(roots.items())
        while self._pending:
            path, value = self._pending.popleft()
            if id(value) not in self._paths and (kind := kinds.kind_of(value)) not in (Kind.SCALAR, Kind.VALUE):
                if path in self._objects or len(self._objects) > _MOST_OBJECTS:
                    raise Unknown("too many objects")
                self._objects[path], self._paths[id(value)] = value, path
                self._meet(path, value, kind)
        self.expected_cost += self._libraries.expected_cost()

    def changes(self) -> bytes:
        self._libraries.check()
        readings = ((path, one, one.read()) for path, one in self._watched.items())
        return self.dumps({path: now for path, one, now in readings if not one.is_same(one.first, now)})

    def values(self) -> dict[str, object]:
        """Of attributes and variables, in a form that is the same for a list and its copy.

        A library's stream answers for its own parts, which after `load_state_dict` need not be what they were.
        """
        packages = {_package_of(one) for one in self.streams if not is_user_class(type(one))}
        found: dict[str, object] = {}
        for path, read in self._owners.items():
            owner = self._objects.get(path)
            if (is_stream := _is_a_stream(owner)) or _package_of(owner) not in packages:
                parts = {name: one for name, one in read().items() if not (is_stream and _is_a_handle(one))}
                found |= {f"{path} {name}": self._value_of(one) for name, one in parts.items()}
        return found

    def apply(self, changes: bytes) -> None:
        changed = self.loads(changes)
        if not changed.keys() <= self._watched.keys():
            raise Unknown("the objects are not the same")
        for path, one in self._watched.items():
            if path in changed or not one.is_same(one.first, one.read()):
                one.write(changed.get(path, one.first))

    def undoer(self) -> Callable[[], None]:
        """Puts back the very objects that are there now, which a generator may hold too."""
        if self._has_one_way_parts:
            raise Unknown("an object that cannot be turned back")
        readings = [(one, one.read()) for one in self._watched.values()]

        def undo() -> None:
            for one, reading in readings:
                if not (one.is_same(one.first, reading) and one.is_same(one.first, one.read())):
                    one.write(reading)

        return undo

    def sums(self) -> dict[str, int]:
        found = {path: _sum_of(value) for path, value in self._data.items()}
        if None in found.values():
            raise Unknown("an object that cannot be read")
        return found

    def generators(self) -> dict[str, Any]:
        return randomness.global_generators() | self._libraries.generators()

    def dumps(self, value: object) -> bytes:
        self._changed_bytes = 0
        return plain.dumps(value, self._name_of)

    def loads(self, data: bytes) -> Any:
        return plain.loads(data, self._objects.__getitem__)

    def _value_of(self, value: Any) -> object:
        path, kind = self._paths.get(id(value)), kinds.kind_of(value)
        if kind is Kind.SCALAR:
            return repr(value)
        if path in self._data:
            return path
        if kind in (Kind.SEQUENCE, Kind.MAPPING):
            items = _flattened(value) if kind is Kind.MAPPING else list(value)
            return checksum(items) if kinds.are_scalars(items) else list(map(self._value_of, items))
        if path and kind not in (Kind.RANDOM, Kind.TENSOR, Kind.ARRAY):
            return (path, self._watched[path].read()) if path in self._watched else path
        return checksum(value)

    def _name_of(self, value: Any) -> str | None:
        if path := self._paths.get(id(value)):
            return path
        kind = kinds.kind_of(value)
        self._changed_bytes += fingerprint.byte_count(value)
        if self._changed_bytes > _MOST_CHANGED_BYTES:
            raise Unknown("too much has changed")
        if is_a(value, set | frozenset) and len(value) > 1:
            raise Unknown("the order of a set")
        if kind in (Kind.TENSOR, Kind.ARRAY):
            is_dense = value.is_contiguous() if kind is Kind.TENSOR else value.flags.c_contiguous
            if not is_dense or _memory_of(value, kind) in self._memory:
                raise Unknown("a view, which would come back as a copy")
        return None

    def _meet(self, path: str, value: Any, kind: Kind) -> None:
        cls = type(value)
        if kind is Kind.IGNORED or views.view_of(cls):
            return
        if kind is Kind.CODE:
            self._meet_code(path, value)
            return
        if cls not in (list, tuple, dict):
            self._pending.append((f"{path}.__class__", cls))
        if kind is Kind.RANDOM:
            self._watch(path, lambda: randomness.state_of(value), functools.partial(randomness.set_state, value))
        elif kind in (Kind.TENSOR, Kind.ARRAY):
            self._meet_numbers(path, value, kind)
        elif kind in (Kind.SEQUENCE, Kind.MAPPING):
            self._meet_items(path, value, kind)
        elif kind is Kind.FILE:
            self._meet_file(path, value)
        elif kind is Kind.ITERATOR and iterator_insides.is_pure(value):
            self._meet_iterator(path, value)
        elif is_a(value, queue.Queue):
            raise Unknown("a queue, which a thread may fill")
        elif kind is Kind.TABLE or kinds.has_native_state(value) or (kind is Kind.ITERATOR and _is_native(value)):
            self._data[path] = value
        if kind in (Kind.MODULE, Kind.WRAPPER, Kind.ITERATOR):
            self._watch_attributes(path, value, lambda: members.attributes(value))
        elif kind in (Kind.INSTANCE, Kind.PROTOCOL):
            self._watch_attributes(path, value, lambda: members.parts(value, kind))
        elif members.extras(value, kind) or is_user_class(cls):
            self._watch_attributes(path, value, lambda: members.attributes(value))

    def _meet_code(self, path: str, code: Any) -> None:
        self._libraries.note(code)
        is_users_class = is_a(code, type) and is_user_class(code)
        if is_users_class or not is_a(code, type):
            self._watch_attributes(path, code, lambda: members.parts(code, Kind.CODE))
        if is_users_class:
            inner = [*code.__bases__, *user_code.functions_of(code)]
            self._pending += [(f"{path}.<{place}>", one) for place, one in enumerate(inner)]
        elif is_a(code, types.FunctionType) and is_user_file(code.__code__.co_filename):
            self._libraries.note_calls(code)
            self._pending += [(f"{path}.<{place}>", one) for place, one in enumerate(user_code.functions_of(code))]
            for name in sorted(user_code.global_names(code.__code__)):
                self._watch_variable(f"{path}:{name}", code.__globals__, name)

    def _watch_variable(self, path: str, namespace: dict[str, Any], name: str) -> None:
        def write(value: object) -> None:
            namespace.pop(name, None) if value is _ABSENT else namespace.update({name: value})

        if (id(namespace), name) not in self._variables:
            self._variables.add((id(namespace), name))
            self._watch(f"{path}=", lambda: namespace.get(name, _ABSENT), write, _is_same)
            self._owners[f"{path}="] = lambda: {name: namespace.get(name)}
            self._pending.append((path, namespace.get(name)))

    def _watch_attributes(self, path: str, owner: object, read: Callable[[], dict[str, Any]]) -> None:
        """Its state is what has been assigned since, and the names that are gone."""
        is_stream, first = _is_a_stream(owner), read()
        self.streams += [owner] * is_stream

        def is_kept(part: object) -> bool:
            return not (is_stream and self._trusts_streams and _is_a_handle(part))

        def changes() -> tuple[dict[str, object], list[str]]:
            now = read()
            new = {name: one for name, one in now.items() if not _is_same(first.get(name, _ABSENT), one)}
            return {name: one for name, one in new.items() if is_kept(one)}, [name for name in first if name not in now]

        def write(change: tuple[dict[str, object], list[str]]) -> None:
            now, wanted = read(), {name: one for name, one in (first | change[0]).items() if name not in change[1]}
            for name in now.keys() - wanted.keys():
                members.delete_attribute(owner, name)
            for name, one in wanted.items():
                if now.get(name, _ABSENT) is not one:
                    members.set_part(owner, name, one)

        self._owners[path] = read
        self._watched[f"{path}."] = _Watched(({}, []), changes, write, lambda _, now: not any(now))
        self._pending += [(f"{path}.{name}", one) for name, one in first.items() if is_kept(one)]

    def _meet_items(self, path: str, value: Any, kind: Kind) -> None:
        is_mapping = kind is Kind.MAPPING
        items: Iterable[object] = dict.values(value) if is_mapping else value
        is_flat = len(value) <= _MOST_SCALARS and kinds.are_scalars(items)
        if is_a(value, set | frozenset) or not (is_flat or len(value) <= _MOST_ITEMS):
            self._data[path] = value
            self.expected_cost += len(value) * _SECONDS_PER_ITEM
            self._meet_samples(path, value)
            return
        if is_mapping:
            self._watch(path, lambda: _flattened(value), functools.partial(_refill_mapping, value), _are_same)
        elif not is_a(value, tuple):
            self._watch(path, lambda: list(value), functools.partial(members.refill, value), _are_same)
        if not is_flat:
            self._pending += [(f"{path}[{place}]", one) for place, one in enumerate(items)]

    def _meet_samples(self, path: str, samples: Any) -> None:
        """For their code, which a checksum knows only by name."""
        level = [samples]
        for _ in range(3):
            inner = (dict.values(one) if is_a(one, dict) else one for one in level if is_a(one, _CONTAINERS))
            level = [item for items in inner for item in itertools.islice(items, 4)]
            found = (one if kinds.kind_of(one) is Kind.CODE else type(one) for one in level)
            self._pending += [(f"{path}.<{getattr(one, '__qualname__', '')}>", one) for one in found]

    def _meet_numbers(self, path: str, value: Any, kind: Kind) -> None:
        self._memory.add(_memory_of(value, kind))
        size = fingerprint.byte_count(value)
        if kind is Kind.TENSOR and not value.is_cpu:
            raise Unknown("a tensor on a device")
        # Writing to shared memory would change it for the other processes too.
        if kind is Kind.TENSOR:
            is_own = value.layout is torch.strided and not value.is_shared()
        else:
            is_own = not (is_mapped(value) or value.dtype.hasobject or value.dtype.names)
        if not is_own or size > 16 * SMALL or self._copied + size > _MOST_COPIED:
            self._data[path] = value
            self.expected_cost += 0 if is_mapped(value) else size * _SECONDS_PER_BYTE
            return

        def write(state: Any) -> None:
            (value.detach() if kind is Kind.TENSOR else value)[...] = plain.from_raw(*state)

        self._copied += size
        self._watch(path, lambda: plain.raw(value), write)

    def _meet_file(self, path: str, file: Any) -> None:
        if is_a(file, mmap.mmap) or (is_a(file, io.IOBase) and not file.closed and file.readable()):
            self._watch(path, file.tell, file.seek)
            if is_a(file, io.BytesIO | io.StringIO):
                self._watch(f"{path}()", file.getvalue, _refuse)
                self._has_one_way_parts = True

    def _meet_iterator(self, path: str, iterator: object) -> None:
        def seek(position: object) -> None:
            if not iterator_insides.seek(iterator, position):
                _refuse(position)

        if iterator_insides.position(iterator) is None:
            raise Unknown("an iterator whose place cannot be read")
        self._watch(path, lambda: iterator_insides.position(iterator), seek)
        self._has_one_way_parts = True

    def _watch(
        self,
        path: str,
        read: Callable[[], Any],
        write: Callable[[Any], object],
        is_same: Callable[[Any, Any], bool] = operator.eq,
    ) -> None:
        self._watched[path] = _Watched(read(), read, write, is_same)


def _is_a_stream(value: object) -> bool:
    return is_a(value, torch.utils.data.IterableDataset) and has_state_dict(value)


def _is_a_handle(value: object) -> bool:
    return kinds.kind_of(value) in (Kind.FILE, Kind.ITERATOR)


def _package_of(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _is_native(iterator: object) -> bool:
    return not is_a(getattr(type(iterator), "__next__", None), types.FunctionType)


def _sum_of(value: Any) -> Any:
    return value.cache_info().misses if hasattr(type(value), "cache_info") else checksum(value)


def _memory_of(value: Any, kind: Kind) -> int:
    if kind is Kind.TENSOR:
        return storage_address(value) or id(value)
    return id(value if value.base is None else value.base)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in SCALARS and repr(one) == repr(other))


def _are_same(ones: list[object], others: list[object]) -> bool:
    return len(ones) == len(others) and (all(map(operator.is_, ones, others)) or all(map(_is_same, ones, others)))


def _flattened(mapping: object) -> list[object]:
    parts = members.parts(mapping, Kind.MAPPING)
    return [*parts, *parts.values()]


def _refill_mapping(mapping: Any, flat: list[object]) -> None:
    (collections.OrderedDict if is_a(mapping, collections.OrderedDict) else dict).clear(mapping)
    for key, value in zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True):
        members.set_part(mapping, key, value)


def _refuse(state: object) -> None:
    raise Unknown("an object that cannot be put back")
