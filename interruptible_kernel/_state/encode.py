"""Turns a graph of live objects into a flat table of JSON nodes and a list of tensors.

A scalar stands for itself and `[n]` for node n, so aliases and cycles survive. The tensors are not copied here.
"""

from __future__ import annotations

import array
import collections
import contextlib
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._owner import is_user_class
from . import fingerprint, kinds, randomness, sharded, values
from .kinds import SCALARS, Kind
from .marks import MAX_DEPTH, NOT_A_SETTING, Mark, Marks, is_bulk, is_irreplaceable, same, setting

Node = dict[str, Any]
_PACK_FROM = 64  # items; shorter lists stay in the table


class Encoder:
    def __init__(self, marks: Marks, describe_iterator: Callable[[Encoder, Any], Node | None]) -> None:
        self.nodes: list[Node] = []
        self.tensors: list[torch.Tensor] = []
        self.blob = bytearray()
        self.globals: set[str] = set()  # the notebook's variables that the functions met so far use
        self.problems: list[str] = []  # why a resume would not be exact
        self.sizes: collections.Counter[str] = collections.Counter()  # bytes by variable, weights left out
        self.weight_bytes = 0
        self.weights: list[torch.Tensor] = []
        self.originals: list[torch.Tensor] = []
        self.skipped: list[object] = []  # inputs
        self.shards: dict[tuple[Any, ...], tuple[int, torch.Tensor, str]] = {}  # by identity: place, tensor, path
        self.frozen_bytes = 0
        self.untracked_iterators: set[str] = set()
        self.own_objects: set[int] = set()  # `self` of an open method, saved whole whatever its state_dict() says
        self.excluded: set[int] = set()
        self._marks = marks
        self._describe_iterator = describe_iterator
        self._indexes: dict[object, int] = {}
        self._alive: list[object] = []  # so that no id is reused
        self._path: list[object] = []
        self._in_weights = 0

    def variable(self, name: str, value: object) -> Any:
        self._path = [name]
        return self.encode(value)

    def has_met(self, value: object) -> bool:
        return id(kinds.unwrapped(value)) in self._indexes

    def encode(self, value: Any) -> Any:
        cls = type(value)
        if cls in SCALARS and (cls is not str or len(value) < 10_000):
            return value
        value = kinds.unwrapped(value)
        key = value if cls is bytes and len(value) < 10_000 else id(value)
        index = self._indexes.get(key)
        if index is None:
            index = self._indexes[key] = len(self.nodes)
            self._alive.append(value)
            node: Node = {}
            self.nodes.append(node)
            self._fill(node, value)
        return [index]

    def _child(self, step: object, value: object) -> Any:
        if type(value) in SCALARS and type(value) is not str:
            return value
        self._path.append(step)
        try:
            return self.encode(value)
        finally:
            self._path.pop()

    def _fill(self, node: Node, value: Any) -> None:
        kind, mark = kinds.kind_of(value), self._marks.of(value)
        if id(value) in self.excluded:
            kind, mark = Kind.IGNORED, None
        elif kind is Kind.PROTOCOL and id(value) in self.own_objects:
            kind = Kind.INSTANCE
        node["kind"] = kind.value
        if mark:
            node["origin"] = mark.origin
            if mark.quick is not None and self._as_unchanged(node, mark):
                return
        if len(self._path) > MAX_DEPTH:
            self._unsaved(node, value, "is nested too deeply to be saved")
            return
        if not mark and len(self._path) == 1 and kind in (Kind.INSTANCE, Kind.CODE) and is_irreplaceable(value, kind):
            self.problems.append(f"`{self._path[0]}` ({type(value).__name__}) was made by code that does not run again")
        is_weights = kind is Kind.MODULE or kinds.is_tunable(value)
        self._in_weights += is_weights
        try:
            _FILLERS[kind](self, node, value, mark)
        finally:
            self._in_weights -= is_weights

    def _as_unchanged(self, node: Node, mark: Mark) -> bool:
        """Describe an input in place of storing it."""
        if getattr(mark.get(), "requires_grad", False) or not mark.is_unchanged() or (order := mark.order()) is None:
            return False
        if mark.is_input and all(source.is_unchanged() for source in mark.sources):
            node.update(kind="input", digest=mark.digest, order=self._child("order", order) if order else None)
            self.skipped.append(mark.get())
            return True
        node["unchanged"] = True
        return False

    def _store(self, tensor: torch.Tensor, *, is_weights: bool = False) -> int:
        self._count(fingerprint.byte_count(tensor), is_weights)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _count(self, size: int, is_weights: bool = False) -> None:
        if is_weights or self._in_weights:
            self.weight_bytes += size
        elif self._path:
            self.sizes[str(self._path[0])] += size

    def _bytes(self, data: bytes) -> list[int]:
        self._count(len(data))
        self.blob += data
        return [len(self.blob) - len(data), len(data)]

    def _unsaved(self, node: Node, value: object, why: str = "cannot be saved") -> None:
        node.update(kind=Kind.OPAQUE.value, cls=values.name_of(type(value)))
        self.problems.append(f"`{self._where()}` ({type(value).__name__}) {why}")

    def _where(self) -> str:
        return "".join(f".{step}" if isinstance(step, str) else f"[{step}]" for step in self._path).lstrip(".")

    def _value(self, node: Node, value: Any, mark: Mark | None) -> None:
        if isinstance(value, str):
            node.update(kind=Kind.VALUE.value, tag="text", data=self._bytes(value.encode(errors="surrogatepass")))
        elif type(value) is bytes:
            node.update(tag="bytes", data=self._bytes(value))
        else:
            try:
                node["tag"], node["data"] = values.encode(value)
            except (TypeError, StopIteration):
                self._unsaved(node, value)

    def _tensor(self, node: Node, tensor: torch.Tensor, mark: Mark | None) -> None:
        if kinds.is_lazy(tensor) or tensor.is_meta:
            node["kind"] = Kind.IGNORED.value
            return
        plain = plain_tensor(tensor)
        if plain is None:
            self._unsaved(node, tensor)
            return
        is_parameter, learns = isinstance(tensor, torch.nn.Parameter), tensor.requires_grad and tensor.is_leaf
        node["tensor"] = self._store(plain, is_weights=learns)
        self.originals.append(tensor)
        if sharded.is_sharded(tensor):
            place, _, _ = self.shards.setdefault(sharded.identity(tensor), (node["tensor"], tensor, self._where()))
            node |= {"tensor": place, "layout": sharded.layout(tensor)}
        if not tensor.is_cpu:
            node["device"] = str(tensor.device)
        if mark and mark.shape == tuple(tensor.shape) and learns:
            node["same_shape"] = True
        if hooks := len(kinds.hooks_of(tensor)):
            node["hooks"] = hooks
            self._fields(node, tensor, None)
        if is_parameter:
            node["parameter"] = True
            self.frozen_bytes += 0 if learns else fingerprint.byte_count(plain)
        if learns:
            node["requires_grad"] = True
            self.weights.append(plain)
        if tensor.is_leaf and tensor.grad is not None:
            self._in_weights += 1
            node["grad"] = self._child("grad", tensor.grad)
            self._in_weights -= 1

    def _array(self, node: Node, data: Any, mark: Mark | None) -> None:
        node.update(shape=list(data.shape), dtype=data.dtype.str, fortran=bool(data.flags.fnc))
        if data.dtype.hasobject:
            node["items"] = [self._child(place, item) for place, item in enumerate(data.flat)]
        elif data.dtype.names or type(data).__name__ == "MaskedArray":
            self._unsaved(node, data)
        elif data.size:
            flat = data.reshape(-1) if data.flags.c_contiguous and data.flags.writeable else data.flatten()
            node["tensor"] = self._store(torch.from_numpy(flat.view("uint8")))

    def _table(self, node: Node, table: Any, mark: Mark | None) -> None:
        columns = [table.iloc[:, place] for place in range(table.shape[1])] if table.ndim == 2 else [table]
        labels = list(table.columns) if table.ndim == 2 else [table.name]
        index = getattr(table, "index", None)
        node["cls"] = type(table).__name__
        node["parts"] = self._child(
            "values",
            {
                "labels": labels,
                "columns": [column.to_numpy() for column in columns],
                "dtypes": [str(column.dtype) for column in columns],
                "index": None if index is None else (index.to_numpy(), list(index.names)),
            },
        )

    def _sequence(self, node: Node, items: Any, mark: Mark | None) -> None:
        node["cls"] = values.name_of(type(items))
        if isinstance(items, collections.deque):
            node["maxlen"] = items.maxlen
        packed = _packed(items) if len(items) >= _PACK_FROM else None
        if packed is None:
            self._count(16 * len(items))
            node["items"] = [self._child(place, item) for place, item in enumerate(items)]
        else:
            node["packed"], tensor = packed
            node["tensor"] = self._store(tensor)
            node["device"] = str(tensor.device)

    def _mapping(self, node: Node, mapping: Any, mark: Mark | None) -> None:
        node["cls"] = values.name_of(type(mapping))
        if isinstance(mapping, collections.defaultdict):
            node["factory"] = self._child("default_factory", mapping.default_factory)
        self._count(16 * len(mapping))
        node["pairs"] = [
            [self._child(place, key), self._child(repr(key) if type(key) is int else _Key(key), item)]
            for place, (key, item) in enumerate(list(dict.items(mapping)))
        ]
        if mark and not is_bulk(mapping, Kind.MAPPING):
            self._note_changes(node, mapping, mark)

    def _random(self, node: Node, generator: Any, mark: Mark | None) -> None:
        node.update(cls=values.name_of(type(generator)), state=self.encode(randomness.state_of(generator)))
        node["device"] = str(getattr(generator, "device", "cpu"))

    def _object(self, node: Node, value: Any, mark: Mark | None) -> None:
        node["cls"] = values.name_of(cls := sharded.own_class(value))
        if is_user_class(cls):
            node["class"] = self._child("__class__", cls)
        if hasattr(type(value), "cache_info") and value.cache_info().currsize:
            names = getattr(getattr(value.__wrapped__, "__code__", None), "co_names", ())
            if any(word in name for name in names for word in ("rand", "normal", "uniform")):
                self.problems.append(f"`{self._path[0]}` has a cache of random values, which cannot be saved")
        self._fields(node, value, mark)

    def _fields(self, node: Node, value: Any, mark: Mark | None) -> None:
        parts = kinds.parts(value, Kind(node["kind"]))
        node["fields"] = {name: self._child(name, part) for name, part in parts.items() if type(name) is str}
        if mark:
            self._note_changes(node, parts, mark)

    def _note_changes(self, node: Node, parts: dict[Any, Any], mark: Mark) -> None:
        """Name the settings that are still as the user made them, and what the others were."""
        was = {
            name: old for name, old in mark.settings.items() if not same(setting(parts.get(name, NOT_A_SETTING)), old)
        }
        if was:
            node["was"] = was

    def _module(self, node: Node, module: torch.nn.Module, mark: Mark | None) -> None:
        self._object(node, module, mark)
        for group in ("_parameters", "_buffers", "_modules"):
            if names := [name for name, _ in vars(module)[group].items()]:
                node[group] = names
        if module._non_persistent_buffers_set:
            node["volatile"] = sorted(module._non_persistent_buffers_set)
        if hooks := len(kinds.hooks_of(module)):
            node["hooks"] = hooks
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            with contextlib.suppress(RuntimeError):  # scripted modules have the method and refuse it
                node["extra"] = self._child("extra_state", module.get_extra_state())

    def _protocol(self, node: Node, value: Any, mark: Mark | None) -> None:
        self._object(node, value, None)
        try:
            state = value.state_dict()
        except Exception as error:
            self._unsaved(node, value, f"cannot be saved: its state_dict() raised {type(error).__name__}: {error}")
        else:
            node["state"] = self._child("state_dict()", state)

    def _code(self, node: Node, code: Any, mark: Mark | None) -> None:
        node["name"] = code.__name__ if isinstance(code, types.ModuleType) else values.name_of(code)
        self.globals |= self._marks.globals_of(code)
        self._fields(node, code, mark)

    def _iterator(self, node: Node, iterator: Any, mark: Mark | None) -> None:
        self._object(node, iterator, mark)
        described = self._describe_iterator(self, iterator)
        if described is not None:
            node["draws"] = described
        elif len(self._path) == 1 and not is_user_class(type(iterator)):
            self.untracked_iterators.add(str(self._path[0]))

    def _file(self, node: Node, file: Any, mark: Mark | None) -> None:
        with contextlib.suppress(OSError, ValueError):
            if file.writable():
                file.flush()  # so that the file holds all that the saved steps wrote
            else:
                node["position"] = file.tell()

    def _ignored(self, node: Node, value: Any, mark: Mark | None) -> None:
        """The next kernel's own object serves."""

    def _opaque(self, node: Node, value: Any, mark: Mark | None) -> None:
        is_stateless = type(value) is object or value is Ellipsis or callable(value)
        if not is_stateless and not (node.get("unchanged") and mark and mark.quick and mark.quick[0] is not None):
            self._unsaved(node, value)


class _Key:
    """A mapping's key in a path, formatted only if a message needs it."""

    def __init__(self, key: object) -> None:
        self._key = key

    def __str__(self) -> str:
        return repr(self._key) if type(self._key) in SCALARS else "…"


_FILLERS: dict[Kind, Callable[[Encoder, Node, Any, Mark | None], None]] = {
    Kind.SCALAR: Encoder._value,
    Kind.VALUE: Encoder._value,
    Kind.TENSOR: Encoder._tensor,
    Kind.ARRAY: Encoder._array,
    Kind.TABLE: Encoder._table,
    Kind.SEQUENCE: Encoder._sequence,
    Kind.MAPPING: Encoder._mapping,
    Kind.RANDOM: Encoder._random,
    Kind.MODULE: Encoder._module,
    Kind.PROTOCOL: Encoder._protocol,
    Kind.INSTANCE: Encoder._object,
    Kind.CODE: Encoder._code,
    Kind.ITERATOR: Encoder._iterator,
    Kind.FILE: Encoder._file,
    Kind.IGNORED: Encoder._ignored,
    Kind.OPAQUE: Encoder._opaque,
}


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The same memory with no graph and no subclass, which `weights_only` would refuse."""
    plain: torch.Tensor = sharded.local(tensor).detach()
    if type(plain) is torch.Tensor:
        return None if plain.is_nested else plain
    if type(plain).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        return plain.detach()


def _packed(items: Iterable[Any]) -> tuple[str, torch.Tensor] | None:
    """A long history as one tensor."""
    classes = set(map(type, items))
    if classes == {float}:
        return "numbers", torch.frombuffer(array.array("d", items), dtype=torch.float64)
    if classes == {int}:
        for code, dtype in (("i", torch.int32), ("q", torch.int64)):
            with contextlib.suppress(OverflowError):
                return "numbers", torch.frombuffer(array.array(code, items), dtype=dtype)
    if classes == {torch.Tensor}:
        alike = {(t.dim(), t.dtype, t.device, t.requires_grad and t.is_leaf) for t in items}
        if len(alike) == 1 and (only := alike.pop())[0] == 0 and not only[3]:
            with torch.no_grad():
                return "tensors", torch.stack(list(items))
    return None
