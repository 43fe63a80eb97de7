"""Gives objects a name that holds in the next kernel, and remembers how they were when the run met them.

An object's origin is the path by which it was first reached: `loader.dataset.indices` for one from the set-up
cells, `7#opt.defaults` for one that the run's statement number 7 made. The same code makes the same origins,
which is how a checkpoint finds the object to restore in place.

What has not changed since it was marked is not the run's doing. If it is a setting, the user may edit it
before resuming. If it is data, it is an input: its checksum is stored in its place.
"""

from __future__ import annotations

import collections
import inspect
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._owner import is_user_class
from . import fingerprint, hooks, kinds, native, sharded, views
from .checksum import checksum, is_on_disk, mapping_of
from .kinds import SCALARS, Kind

SMALL = 64 * 1024  # bytes; unchanged data up to this size is stored anyway, in case the set-up drew it by chance
NOT_A_SETTING: Any = object()
MAX_DEPTH = 60
_COST_OF_AN_ITEM = 4096


def maker(origin: str) -> str:
    """The number of the statement that made the object, or nothing for one from the set-up."""
    number, found, _ = origin.partition("#")
    return number if found and number.isdecimal() else ""


def setting(value: Any) -> Any:
    """The value as JSON has it, if it is a scalar or a short flat list."""
    if type(value) in SCALARS:
        return NOT_A_SETTING if isinstance(value, str) and len(value) > 1000 else value
    if type(value) in (list, tuple) and 0 < len(value) <= 16 and all(type(item) in SCALARS for item in value):
        return list(value)
    return NOT_A_SETTING


def settings_among(parts: Mapping[Any, Any]) -> dict[str, Any]:
    found = ((name, setting(part)) for name, part in parts.items() if type(name) is str)
    return {name: value for name, value in found if value is not NOT_A_SETTING}


def same(first: object, second: object) -> bool:
    """Equality of settings, under which NaN equals NaN."""
    return first is second or repr(first) == repr(second)


def reference_to(value: object) -> Callable[[], Any]:
    """Weak where possible: a loader's workers, say, have to end when the user's last reference does."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


@dataclass(eq=False)
class Mark:
    origin: str
    kind: Kind
    get: Callable[[], Any]
    editable: bool  # from the set-up cells, or from a statement that the user has changed
    settings: dict[str, Any] = field(default_factory=dict)
    left: dict[str, Any] | None = None  # the settings as the last run left them
    is_input: bool = False
    shape: tuple[int, ...] | None = None  # of weights
    others: frozenset[str] | None = None  # the names of its parts that are not settings
    hooks: int = 0
    length: int | None = None  # of a list of objects
    is_watched: bool = False  # for change, by the next two
    digest: int | None = None  # None if it cannot be read
    version: int = 0
    cost: int = 0  # of reading it again, in bytes of memory that take as long
    has_changed: bool = False  # once it is known to have, it is not read again
    items: list[Any] | None = None  # a long list's items in their first order
    sources: list[Mark] = field(default_factory=list)

    def stamp(self, value: Any) -> None:
        self.is_watched, self.has_changed = True, False
        self.items = list(value) if self.is_input and isinstance(value, list) else None
        self.digest, self.version = self._checksum(value), _version(value)
        is_container = self.kind in (Kind.SEQUENCE, Kind.MAPPING)
        self.cost = _COST_OF_AN_ITEM * len(value) if is_container else fingerprint.byte_count(value)

    def renew_stamp(self) -> None:
        """For a copy in another process, whose version counts from the start again."""
        self.version = _version(self.get())

    def may_be_unchanged(self) -> bool:
        """What can be told without reading it."""
        return self.digest is not None and not self.has_changed and self.version == _version(self.get())

    def is_unchanged(self) -> bool:
        """Whether it holds what it held. A long list may have been shuffled: see `order`."""
        value = self.get()
        if value is None or not self.is_watched:
            return value is None
        self.has_changed = not (self.may_be_unchanged() and self.digest == self._checksum(value))
        return not self.has_changed

    def order(self) -> list[int] | None:
        """Where each item of a long list came from; [] if none has moved, None if the items are others."""
        value = self.get()
        if self.items is None or (len(value) == len(self.items) and all(map(operator.is_, value, self.items))):
            return []
        places = {id(item): place for place, item in enumerate(self.items)}
        order = [places.get(id(item), -1) for item in value]
        return None if -1 in order else order or None

    def _checksum(self, value: Any) -> int | None:
        if self.kind is Kind.INSTANCE:
            return native_checksum(value)
        if self.items is not None and kinds.extras(value, self.kind):
            return None  # the items' sum would not cover its attributes
        return checksum(value if self.items is None else self.items)


def native_checksum(value: object) -> int | None:
    try:
        return checksum(native.contents(value))
    except Exception:  # it cannot be pickled, which the encoder reports
        return None


def _version(value: object) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


@dataclass
class Found:
    """What a walk came across."""

    marks: list[Mark] = field(default_factory=list)  # new ones; they last as long as this list does
    globals: set[str] = field(default_factory=set)
    built: bool = False  # something that is more than plain data
    irreplaceable: bool = False  # something that a checkpoint alone could not make again
    learns: bool = False  # weights
    inputs: list[Mark] = field(default_factory=list)


class Marks:
    def __init__(
        self, namespace: dict[str, Any], excluded: frozenset[str] = frozenset(), *, skips_frozen: bool = False
    ) -> None:
        self.skips_frozen = skips_frozen
        self.namespace = namespace
        self.excluded = excluded
        self.parameter_shapes: set[tuple[int, ...]] = set()
        self.inherited: dict[int, Mark] = {}  # from an earlier run of this kernel that is being resumed
        self.cell: types.CodeType | None = None  # which holds the code of the cell's own functions
        self.shard_names: dict[tuple[Any, ...], str] = {}  # in the checkpoint last captured or restored
        self._by_id: weakref.WeakValueDictionary[int, Mark] = weakref.WeakValueDictionary()
        self._by_origin: weakref.WeakValueDictionary[str, Mark] = weakref.WeakValueDictionary()
        self._generators: weakref.WeakValueDictionary[str, Mark] = weakref.WeakValueDictionary()

    def of(self, value: object) -> Mark | None:
        mark = self._by_id.get(id(value))
        return mark if mark and mark.get() is value else None

    def at(self, origin: str) -> Mark | None:
        return self._by_origin.get(origin)

    def register(self, mark: Mark) -> None:
        self._by_id[id(mark.get())] = self._by_origin[mark.origin] = mark
        if mark.kind is Kind.RANDOM:
            self._generators[mark.origin] = mark

    def forget(self, marks: Iterable[Mark]) -> None:
        for mark in marks:
            if self._by_id.get(id(mark.get())) is mark:
                del self._by_id[id(mark.get())]
            self._by_origin.pop(mark.origin, None)
            self._generators.pop(mark.origin, None)

    def of_sharded_modules(self) -> list[Mark]:
        marks = list(self._by_id.values()) if "torch.distributed.fsdp" in sys.modules else []
        return [mark for mark in marks if mark.kind is Kind.MODULE and sharded.is_taken_over(mark.get())]

    def inputs(self) -> list[Mark]:
        return [mark for mark in list(self._by_origin.values()) if mark.is_input and mark.get() is not None]

    def generators(self) -> dict[str, Any]:
        return {f"={origin}": mark.get() for origin, mark in list(self._generators.items()) if mark.get() is not None}

    def survey(
        self, roots: Mapping[str, Any], prefix: str = "", *, editable: bool = True, older: Collection[int] = ()
    ) -> Found:
        """Mark what is new under the roots, and under the notebook's variables that their functions use."""
        found, taken = Found(), {mark.origin for mark in self.inherited.values()}
        for value, kind, path, in_dataset in self._walk(
            roots, found, lambda value: id(value) in older or self.of(value)
        ):
            if (kind in (Kind.SCALAR, Kind.VALUE) and not _is_long_text(value)) or (
                kind is Kind.SEQUENCE and type(value) is tuple and not value
            ):
                continue
            origin = "0#" * (path in taken) + prefix + path
            mark = self._inherit(value) or self._mark(value, kind, origin, in_dataset, editable)
            self.register(mark)
            found.marks.append(mark)
            found.built |= mark.is_input or kind not in _PLAIN or is_mapped(value)
            found.irreplaceable |= is_irreplaceable(value, kind)
        return found

    def unmarked(self, roots: Mapping[str, Any]) -> set[int]:
        """The ids of the objects under the roots that no statement is known to make."""

        def is_closed(value: object) -> bool:
            mark = self.of(value)
            return mark is not None and (
                mark.is_input or mark.kind in (Kind.MODULE, Kind.CODE) or kinds.is_tunable(value)
            )

        return {id(value) for value, _, _, _ in self._walk(roots, Found(), is_closed) if not self.of(value)}

    def inspect(self, roots: Mapping[str, Any]) -> Found:
        """Look for weights and inputs under the roots, marking nothing."""
        found = Found()
        for value, kind, _, _ in self._walk(roots, found, lambda value: False):
            mark = self.of(value)
            if mark and mark.is_input:
                found.inputs.append(mark)
            elif kind in (Kind.TENSOR, Kind.ARRAY):
                large = fingerprint.byte_count(value) > 16 * SMALL and not is_index(value)
                found.learns |= large or isinstance(value, torch.nn.Parameter) or getattr(value, "requires_grad", False)
        return found

    def reachable(
        self, roots: Mapping[str, Any], is_skipped: Callable[[Any], object] = lambda value: False
    ) -> Iterator[tuple[Any, Kind, str]]:
        return ((value, kind, path) for value, kind, path, _ in self._walk(roots, Found(), is_skipped))

    def _walk(
        self, roots: Mapping[str, Any], found: Found, is_known: Callable[[Any], object]
    ) -> Iterator[tuple[Any, Kind, str, bool]]:
        # Breadth first, so that an object's origin is its shortest path.
        pending = collections.deque((roots[name], name, False, 0) for name in sorted(roots))
        visited: dict[int, object] = {}
        in_datasets = _DatasetMemory()
        late: list[tuple[Any, Kind, str]] = []
        while pending:
            value, path, in_dataset, depth = pending.popleft()
            value = kinds.unwrapped(value)
            kind = kinds.kind_of(value)
            if in_dataset:
                in_datasets.add(value, kind)
            if id(value) in visited or path in self.excluded or depth > MAX_DEPTH or is_known(value):
                continue
            visited[id(value)] = value
            if kind in (Kind.TENSOR, Kind.ARRAY):
                late.append((value, kind, path))  # a dataset further down may turn out to hold it
            else:
                yield value, kind, path, in_dataset
            if kind in _PLAIN:
                extras = kinds.parts(value, kind) if kind is Kind.TENSOR else kinds.extras(value, kind)
                pending += [(part, f"{path}.{key}", False, depth + 1) for key, part in extras.items()]
            if kind in (Kind.TENSOR, Kind.ARRAY):
                continue
            if is_bulk(value, kind):
                continue
            in_dataset = (in_dataset or kinds.is_dataset(value)) and kind not in (Kind.CODE, Kind.MODULE)
            if kind is Kind.MODULE:
                self._note_weights(value)
            children = kinds.parts(value, kind)
            if kind in (Kind.MODULE, Kind.INSTANCE, Kind.PROTOCOL, Kind.ITERATOR) and is_user_class(
                cls := sharded.own_class(value)
            ):
                children["__class__"] = cls
            for place, (key, part) in enumerate(children.items()):
                if type(part) not in SCALARS or _is_long_text(part):
                    pending.append((part, path + _step(kind, key, place), in_dataset, depth + 1))
            for name in sorted(self.globals_of(value) - found.globals) if kind is Kind.CODE else ():
                found.globals.add(name)
                pending.append((self.namespace[name], name, False, depth + 1))
        for value, kind, path in late:
            yield value, kind, path, in_datasets.holds(value, kind)

    def globals_of(self, code: object) -> set[str]:
        functions = [function for function in kinds.functions_of(code) if function.__globals__ is self.namespace]
        return {name for f in functions for name in kinds.global_names(f.__code__) if name in self.namespace}

    def _note_weights(self, module: torch.nn.Module) -> None:
        groups = (vars(module).get(group, {}) for group in ("_parameters", "_buffers"))  # its __init__ may be running
        for _, tensor in itertools.chain.from_iterable(group.items() for group in groups):
            if tensor is not None and not kinds.is_lazy(tensor):
                self.parameter_shapes.add(tuple(tensor.shape))

    def _inherit(self, value: object) -> Mark | None:
        mark = self.inherited.get(id(value))
        if mark is None or mark.get() is not value:
            return None
        # Only what the user has changed since that run ended is an edit.
        now, left = settings_among(kinds.parts(value, mark.kind)) if mark.left else {}, mark.left or {}
        mark.settings |= {name: now[name] for name in now if name in left and not same(now[name], left[name])}
        return mark

    def _mark(self, value: Any, kind: Kind, origin: str, in_dataset: bool, editable: bool) -> Mark:
        mark = Mark(origin, kind, reference_to(value), editable)
        if kind in (Kind.TENSOR, Kind.ARRAY):
            if not self._is_weights(value):
                rows = value.shape[0] if value.ndim else 0
                large = fingerprint.byte_count(value) > SMALL or (in_dataset and rows >= 16)
                is_a_file = kind is Kind.ARRAY and is_on_disk(value)
                mark.is_input = not value.flags.writeable if is_a_file else large and not is_index(value)
                if mark.is_input or not is_a_file:
                    mark.stamp(value)
            elif not (kinds.is_lazy(value) or value.is_nested):
                mark.shape = tuple(value.shape)
                if self.skips_frozen and isinstance(value, torch.nn.Parameter) and not value.requires_grad:
                    mark.is_input = True
                    mark.stamp(value)
        elif kind is Kind.TABLE or _is_long_text(value) or is_bulk(value, kind):
            first = next(iter(value), None) if kind is Kind.SEQUENCE else None
            mark.is_input = not is_index(value) and not (torch.is_tensor(first) and self._is_weights(first))
            mark.stamp(value)
        elif kind is Kind.SEQUENCE and not all(type(item) in SCALARS for item in value):
            mark.length = len(value)
        elif kind is Kind.SEQUENCE or kinds.has_native_state(value):
            mark.stamp(value)
        if kind is not Kind.SEQUENCE and not (mark.is_watched and kind is Kind.MAPPING):
            parts = kinds.parts(value, kind)
            mark.settings, mark.hooks = settings_among(parts), len(hooks.of(value))
            mark.others = frozenset(name for name in parts if type(name) is str) - mark.settings.keys()
        return mark

    def _is_weights(self, value: Any) -> bool:
        if isinstance(value, torch.nn.Parameter) or getattr(value, "requires_grad", False):
            return True
        return (
            getattr(value, "is_nested", False)
            or kinds.is_lazy(value)
            or (torch.is_tensor(value) and tuple(value.shape) in self.parameter_shapes)
        )


_PLAIN = {Kind.TENSOR, Kind.ARRAY, Kind.SEQUENCE, Kind.MAPPING, Kind.RANDOM}


class _DatasetMemory:
    """A dataset often holds a slice of the user's variable, which makes the variable data too."""

    def __init__(self) -> None:
        self._addresses: set[int] = set()

    def add(self, value: Any, kind: Kind) -> None:
        self._addresses.add(self._address(value, kind))

    def holds(self, value: Any, kind: Kind) -> bool:
        return self._address(value, kind) in self._addresses

    @staticmethod
    def _address(value: Any, kind: Kind) -> int:
        if kind is Kind.TENSOR:
            return storage_address(value) or id(value)
        return id(value.base if kind is Kind.ARRAY and value.base is not None else value)


def storage_address(tensor: torch.Tensor) -> int:
    """0 for a tensor with no memory of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError, ValueError):
        return 0


def is_mapped(value: object) -> bool:
    return kinds.kind_of(value) is Kind.ARRAY and mapping_of(value) is not None


def is_bulk(value: Any, kind: Kind) -> bool:
    """A container of samples, which is treated as one piece of data."""
    if kind not in (Kind.SEQUENCE, Kind.MAPPING) or len(value) < (1000 if kind is Kind.MAPPING else 32):
        return False
    sample = list(itertools.islice(dict.values(value) if kind is Kind.MAPPING else value, 4))
    sizes = [_sample_size(item, 0) for item in sample]
    return None not in sizes and sum(filter(None, sizes)) * len(value) > SMALL * len(sample)


def _sample_size(item: Any, depth: int) -> int | None:
    kind = kinds.kind_of(item)
    if kind in (Kind.SCALAR, Kind.VALUE, Kind.ARRAY, Kind.TENSOR):
        is_weights = isinstance(item, torch.nn.Parameter) or getattr(item, "requires_grad", False)
        return None if is_weights else fingerprint.byte_count(item)
    if kind is Kind.OPAQUE:
        return 1024
    if kind not in (Kind.SEQUENCE, Kind.MAPPING, Kind.INSTANCE, Kind.IGNORED) or depth > 3 or kinds.is_tunable(item):
        return None
    children = list(kinds.parts(item, kind).values())
    sizes = [_sample_size(child, depth + 1) for child in children[:8]]
    return None if None in sizes else 32 + sum(filter(None, sizes)) * len(children) // max(1, len(sizes))


def _is_long_text(value: object) -> bool:
    return isinstance(value, str | bytes) and len(value) > SMALL


def is_index(value: Any) -> bool:
    """Row numbers or a mask: a split, which is stored whatever its size, since chance may have drawn it."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, int) for item in value) and len(set(value)) == len(value)
    name = str(getattr(value, "dtype", ""))
    if getattr(value, "ndim", 0) != 1 or kinds.kind_of(value) is Kind.TABLE or not ("int" in name or "bool" in name):
        return False
    if "bool" in name or len(value) == 0:
        return True
    start = value[:1000].tolist()
    return len(set(start)) == len(start) and start != list(range(len(start)))


def is_irreplaceable(value: Any, kind: Kind) -> bool:
    if kind is Kind.CODE:
        return "<" in getattr(value, "__qualname__", "") or (
            inspect.isfunction(value) and any(kinds.functions_of(value))
        )
    if kind is Kind.INSTANCE:
        is_plain = can_be_rebuilt(type(value)) and not kinds.has_native_state(value)
        return not is_plain and type(value) is not views.Attributes
    return kind in (Kind.MODULE, Kind.PROTOCOL, Kind.ITERATOR, Kind.OPAQUE, Kind.FILE) or is_mapped(value)


def can_be_rebuilt(cls: Any) -> bool:
    """The classes of which a checkpoint may ask for an instance. None of their code runs to make it."""
    if not isinstance(cls, type):
        return False
    if views.view_of(cls) or views.is_from_a_framework(cls):
        is_own = is_user_class(cls) or issubclass(cls, torch.nn.Module | dict)
        return cls.__name__ in views.RECORDS or (is_own and not views.view_of(cls))
    # A library's finalizer may delete the file, or end the process, that the saved attributes name.
    return is_user_class(cls) or not hasattr(cls, "__del__")


def _step(kind: Kind, key: object, place: int) -> str:
    if kind in (Kind.SEQUENCE, Kind.MAPPING):
        return f"[{key!r}]" if type(key) in SCALARS else f"[<{place}>]"
    return f".{key}"
