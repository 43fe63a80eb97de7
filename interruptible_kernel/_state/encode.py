"""Turns a graph of live objects into a flat table of JSON nodes and a list of tensors.

A scalar stands for itself and `[n]` for node n, so aliases and cycles survive. The tensors are not copied here.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import io
import os
import queue
import sys
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch

from .._owner import is_user_class
from . import autograd, closures, fingerprint, hooks, iterators, kinds, native, packing, randomness, sharded, values
from .checksum import is_on_disk, mapping_of
from .kinds import SCALARS, Kind
from .marks import MAX_DEPTH, NOT_A_SETTING, Mark, Marks, is_irreplaceable, same, setting

Node = dict[str, Any]
_PACK_FROM = 64  # items; shorter lists stay in the table
_IN_THE_BLOB = 1024  # bytes; a smaller array is not worth a tensor
_READ_AT_ONCE = 2**24  # bytes of inputs that a capture may read while training waits
LARGEST_LOG = 2**20  # bytes; of a file from the set-up, which is kept in case the set-up empties it
_WRAP_IT = "Wrap it in a class with state_dict() and load_state_dict()"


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
        self.queues: list[str] = []
        # With `defers`, large inputs are taken to be unchanged, and the caller has to prove those in `unproven`.
        self.defers = False
        self.skips_insides = False  # of iterators
        self.unproven: list[Mark] = []
        self._marks = marks
        self._describe_iterator = describe_iterator
        self._indexes: dict[object, int] = {}
        self._alive: list[object] = []  # so that no id is reused
        self._path: list[object] = []
        self._in_weights = self._vouched = self._in_iterator = self._bytes_read = 0
        self._packer = packing.Packer(self)
        self._verdicts: dict[Mark, bool] = {}
        self._cells: dict[int, int] = {}

    def variable(self, name: str, value: object) -> Any:
        outer, self._path = self._path, [name]
        try:
            return self.encode(value)
        finally:
            self._path = outer

    def has_met(self, value: object) -> bool:
        return id(kinds.unwrapped(value)) in self._indexes or id(value) in self._packer.numbers

    def has_a_node(self, value: object) -> bool:
        return id(value) in self._indexes or self._marks.of(value) is not None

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
            if id(value) in self._packer.numbers:
                node.update(kind="member", number=self._packer.numbers[id(value)])
            else:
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
            if mark.is_watched and self._as_unchanged(node, mark):
                return
        if len(self._path) > MAX_DEPTH:
            self._unsaved(node, value, "is nested too deeply to be saved. Keep it in a flatter form")
            return
        if not mark and len(self._path) == 1 and kind is Kind.INSTANCE and _cannot_be_made(value):
            self._problem(value, "was made by code that does not run again. Make it before the loop")
        is_weights = kind is Kind.MODULE or kinds.is_tunable(value)
        self._in_weights += is_weights
        try:
            _FILLERS[kind](self, node, value, mark)
        finally:
            self._in_weights -= is_weights

    def _as_unchanged(self, node: Node, mark: Mark) -> bool:
        """Describe an input in place of storing it."""
        if getattr(mark.get(), "requires_grad", False) or (order := mark.order()) is None:
            return False
        if not self._is_unchanged(mark):
            return False
        if mark.is_input and all(map(self._is_unchanged, mark.sources)):
            node.update(kind="input", sum=mark.digest, order=self._child("order", order) if order else None)
            self.skipped.append(mark.get())
            return True
        node["unchanged"] = True
        return False

    def _is_unchanged(self, mark: Mark) -> bool:
        if mark not in self._verdicts:
            value = mark.get()
            # Only the training thread may touch a device.
            can_wait = self.defers and mark.is_input and value is not None and getattr(value, "is_cpu", True) is True
            if can_wait and self._bytes_read + mark.cost > _READ_AT_ONCE and mark.may_be_unchanged():
                self.unproven.append(mark)
                self._verdicts[mark] = True
            else:
                self._bytes_read += mark.cost
                self._verdicts[mark] = mark.is_unchanged()
        return self._verdicts[mark]

    def store(self, tensor: torch.Tensor, *, is_weights: bool = False) -> int:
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

    def _unsaved(self, node: Node, value: object, why: str = f"cannot be saved. {_WRAP_IT}") -> None:
        node.update(kind=Kind.OPAQUE.value, cls=values.name_of(type(value)))
        self._problem(value, why)

    def _problem(self, value: object, why: str) -> None:
        if not self._vouched:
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
        node["tensor"] = self.store(plain, is_weights=learns)
        self.originals.append(tensor)
        if sharded.is_sharded(tensor):
            place, _, _ = self.shards.setdefault(sharded.identity(tensor), (node["tensor"], tensor, self._where()))
            node |= {"tensor": place, "layout": sharded.layout(tensor)}
        if not tensor.is_cpu:
            node["device"] = str(tensor.device)
        if mark and mark.shape == tuple(tensor.shape) and learns:
            node["same_shape"] = True
        if vars(tensor) or tensor._backward_hooks or tensor._post_accumulate_grad_hooks or (mark and mark.hooks):
            self._fields(node, tensor, mark)
        if not tensor.is_leaf and autograd.usable_leaves(tensor):
            node["graph"] = True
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
        numpy = sys.modules["numpy"]
        if (mapping := mapping_of(data)) is not None and data.flags.writeable and mark:
            node["mapped"] = True
            if is_on_disk(data):
                mapping.flush()
                node.update(kind=Kind.FILE.value, sample=fingerprint.digest(data))
                return
        node.update(shape=list(data.shape), dtype=data.dtype.str, fortran=bool(data.flags.fnc))
        self._extras(node, data)
        if type(base := data.base) is numpy.ndarray and base.flags.c_contiguous and self.has_a_node(base):
            offset = data.__array_interface__["data"][0] - base.__array_interface__["data"][0]
            node["view"] = [self._child("base", base), offset, list(data.strides)]
        if isinstance(data, numpy.ma.MaskedArray):
            node["mask"] = self._child("mask", numpy.ma.getmaskarray(data))
        if data.dtype.names:
            node["record"] = repr(numpy.lib.format.dtype_to_descr(data.dtype))
        data = numpy.asarray(data)
        if data.dtype.hasobject and (data.dtype.kind != "O" or "mask" in node):
            self._unsaved(node, data)
        elif data.dtype.hasobject:
            node["items"] = [self._child(place, item) for place, item in enumerate(data.flat)]
        elif 0 < data.nbytes <= _IN_THE_BLOB:
            node["data"] = self._bytes(data.tobytes())
        elif data.size:
            flat = data.reshape(-1) if data.flags.c_contiguous and data.flags.writeable else data.flatten()
            node["tensor"] = self.store(torch.from_numpy(flat.view("uint8")))

    def _table(self, node: Node, table: Any, mark: Mark | None) -> None:
        node.update(cls=type(table).__name__, parts=self._child("values", kinds.table_parts(table)))

    def _sequence(self, node: Node, items: Any, mark: Mark | None) -> None:
        node["cls"] = values.name_of(type(items))
        if isinstance(items, collections.deque):
            node["maxlen"] = items.maxlen
        if mark and mark.length is not None:
            node["first_length"] = mark.length
        if hasattr(items, "_make"):
            node["names"] = items._fields
        self._extras(node, items)
        if packed := _packed(items) if len(items) >= _PACK_FROM else None:
            node["packed"], tensor = packed
            node.update(tensor=self.store(tensor), device=str(tensor.device))
        elif packing.can_pack(items):
            node["column"] = self._packer.column(list(items))
        else:
            self._count(16 * len(items))
            node["items"] = [self._child(place, item) for place, item in enumerate(items)]

    def _mapping(self, node: Node, mapping: Any, mark: Mark | None) -> None:
        node["cls"] = values.name_of(type(mapping))
        if isinstance(mapping, collections.defaultdict):
            node["factory"] = self._child("default_factory", mapping.default_factory)
        self._extras(node, mapping)
        pairs = kinds.parts(mapping, Kind.MAPPING)
        if not (mark and mark.settings) and packing.can_pack(pairs) and packing.can_pack(pairs.values()):
            node["columns"] = [self._packer.column(list(column)) for column in (pairs, pairs.values())]
            return
        self._count(16 * len(mapping))
        node["pairs"] = [
            [self._child(place, key), self._child(_Key(key), item)] for place, (key, item) in enumerate(pairs.items())
        ]
        if mark:
            self._note_changes(node, pairs, mark)

    def _extras(self, node: Node, value: Any) -> None:
        if extras := kinds.extras(value, Kind(node["kind"])):
            node["extras"] = {name: self._child(name, part) for name, part in extras.items()}

    def _random(self, node: Node, generator: Any, mark: Mark | None) -> None:
        node.update(cls=values.name_of(type(generator)), state=self.encode(randomness.state_of(generator)))
        node["device"] = str(getattr(generator, "device", "cpu"))

    def _object(self, node: Node, value: Any, mark: Mark | None) -> None:
        node["cls"] = values.name_of(cls := sharded.own_class(value))
        if is_user_class(cls):
            node["class"] = self._child("__class__", cls)
        if hasattr(type(value), "cache_info") and value.cache_info().currsize and (what := self._cached(value)):
            self.problems.append(f"`{self._where()}` has a cache of {what}, which cannot be saved. Keep them in a dict")
        if isinstance(value, queue.Queue):
            self.queues.append(self._where())
        self._fields(node, value, mark)
        if node["kind"] == Kind.INSTANCE and kinds.has_native_state(value):
            self._native(node, value)

    def _cached(self, function: Any) -> str:
        """What a cache holds that calling the function again would not give."""
        names = getattr(getattr(function.__wrapped__, "__code__", None), "co_names", ())
        if any(word in name for name in names for word in ("rand", "normal", "uniform")):
            return "random values"
        arguments = [held for held in gc.get_referents(function)[:99] if type(held) is tuple]
        reached = self._marks.reachable({"": [function.__wrapped__, *arguments]})
        return "a model's results" * any(
            getattr(one, "requires_grad", False) is True for one, kind, _ in reached if kind is Kind.TENSOR
        )

    def _fields(self, node: Node, value: Any, mark: Mark | None) -> None:
        parts = kinds.parts(value, Kind(node["kind"]))
        node["fields"] = {name: self._child(name, part) for name, part in parts.items() if type(name) is str}
        if own := hooks.of(value):
            node.update(hooks=len(own), hook_slots=[hooks.describe(value, hook) for hook in own])
        if mark:
            self._note_changes(node, parts, mark)

    def _note_changes(self, node: Node, parts: dict[Any, Any], mark: Mark) -> None:
        """Say what the run has changed, so that a resume can tell the user's edits from it."""
        first, others = mark.settings, mark.others or frozenset()
        moved = [name for name, old in first.items() if parts.get(name, NOT_A_SETTING) is not old]
        if was := {
            name: first[name] for name in moved if not same(setting(parts.get(name, NOT_A_SETTING)), first[name])
        }:
            node["was"] = was
        if cleared := [name for name in others if type(parts.get(name, node)) in SCALARS]:
            node["cleared"] = cleared
        if gone := [name for name in (*was, *others) if name not in parts and not name.startswith("<")]:
            node["gone"] = gone
        if mark.others is not None and len(parts) + len(gone) != len(first) + len(others):
            node["new"] = [name for name in parts if type(name) is str and name not in others and name not in first]
        if mark.hooks:
            node["first_hooks"] = mark.hooks

    def _module(self, node: Node, module: torch.nn.Module, mark: Mark | None) -> None:
        self._object(node, module, mark)
        for group in ("_parameters", "_buffers", "_modules"):
            if names := [name for name, _ in vars(module)[group].items()]:
                node[group] = names
        if module._non_persistent_buffers_set:
            node["volatile"] = sorted(module._non_persistent_buffers_set)
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            with contextlib.suppress(RuntimeError):  # scripted modules have the method and refuse it
                node["extra"] = self._child("extra_state", module.get_extra_state())

    def _protocol(self, node: Node, value: Any, mark: Mark | None) -> None:
        self._vouched += 1  # its state_dict() answers for what cannot be saved otherwise
        try:
            self._object(node, value, mark)
        finally:
            self._vouched -= 1
        try:
            state = value.state_dict()
        except Exception as error:
            self._unsaved(node, value, f"cannot be saved: its state_dict() raised {type(error).__name__}: {error}")
        else:
            node["state"] = self._child("state_dict()", state)

    def _code(self, node: Node, code: Any, mark: Mark | None) -> None:
        node["name"] = code.__name__ if isinstance(code, types.ModuleType) else values.name_of(code)
        self.globals |= self._marks.globals_of(code)
        if functions := list(kinds.functions_of(code)):
            node["code"] = closures.digest(functions)
        self._fields(node, code, mark)
        if isinstance(code, types.FunctionType) and kinds.may_keep_state(code):
            cells = zip(code.__code__.co_freevars, code.__closure__ or (), strict=True)
            node["cells"] = {name: self._cells.setdefault(id(cell), len(self._cells)) for name, cell in cells}
            if not mark:
                node["closure"] = closures.locate(code)
                node["defaults"] = self._child("defaults", (code.__defaults__, code.__kwdefaults__))

    def _iterator(self, node: Node, iterator: Any, mark: Mark | None) -> None:
        self._object(node, iterator, mark)
        described = self._describe_iterator(self, iterator)
        if described is not None:
            node["draws"] = described
        has_attributes = bool(node["fields"]) and not native.has_state(type(iterator))  # type: ignore[arg-type]
        if not (has_attributes or self.skips_insides) and (
            described is None or described["lossy"] or iterators.is_simple(iterator)
        ):
            self._insides(node, iterator)
        if node.get("at", 0) is None and not self._in_iterator and not described:
            if len(self._path) == 1:
                self.untracked_iterators.add(str(self._path[0]))
            else:
                self._problem(iterator, "may be advanced out of sight. Draw from it with next() in the loop")

    def _insides(self, node: Node, iterator: Any) -> None:
        node["at"] = iterators.position(iterator)
        if iterators.is_pure(iterator):
            node["over"] = iterators.items_digest(iterator)
            return
        self._in_iterator += 1
        try:
            if iterators.is_generator(iterator):
                node["frame"] = {name: self._child(name, one) for name, one in iterators.variables(iterator).items()}
            node["inner"] = [self._child("iterator", one) for one in iterators.inner(iterator)]
        finally:
            self._in_iterator -= 1

    def _file(self, node: Node, file: Any, mark: Mark | None) -> None:
        if isinstance(file, io.StringIO | io.BytesIO) and not file.closed:
            node.update(cls=type(file).__name__, held=self._child("value", file.getvalue()), position=file.tell())
            return
        if type(file).__module__.startswith("h5py") and not file:
            return  # closed
        with contextlib.suppress(OSError, ValueError):  # closed, or a stream that has no position
            if isinstance(file, io.IOBase) and not file.writable():
                node["position"] = file.tell()
            elif hasattr(file, "flush"):
                file.flush()  # so that the file holds all that the saved steps wrote
                self._written_file(node, file, mark)

    def _written_file(self, node: Node, file: Any, mark: Mark | None) -> None:
        """The set-up that opened it may empty it in the next kernel."""
        is_pythons = isinstance(file, io.IOBase)
        path = getattr(file, "name", None) if is_pythons else getattr(getattr(file, "file", None), "filename", None)
        is_writable = is_pythons or getattr(getattr(file, "file", None), "mode", "r") != "r"
        if mark and "#" not in mark.origin and is_writable and isinstance(path, str) and os.path.isfile(path):
            node.update(path=path, size=os.path.getsize(path))
            if is_pythons and node["size"] <= LARGEST_LOG:
                with open(path, "rb") as written:
                    node["written"] = self._child("contents", written.read())

    def _ignored(self, node: Node, value: Any, mark: Mark | None) -> None:
        """The next kernel's own object serves."""
        if id(value) in self.excluded:
            return
        if isinstance(value, torch.utils.hooks.RemovableHandle):
            node["handle"] = value.id
        elif type(value) is weakref.ref and id(value()) in self._indexes:  # as from a part back to its owner
            node["target"] = self.encode(value())
        elif kinds.kind_of(value) is Kind.IGNORED and kinds.parts(value, Kind.IGNORED):
            self._fields(node, value, None)

    def _opaque(self, node: Node, value: Any, mark: Mark | None) -> None:
        node["cls"] = values.name_of(type(value))
        if kinds.has_native_state(value):
            self._native(node, value)

    def _native(self, node: Node, value: Any) -> None:
        if node.get("unchanged"):
            return
        if (recipe := native.recipe(value)) is not None:
            node["native"] = self._child("state", recipe)
        elif not callable(value):  # a function of a C extension
            self._problem(value, f"cannot be saved. {_WRAP_IT}")
            node["unsaved"] = True


def _cannot_be_made(value: object) -> bool:
    return is_irreplaceable(value, Kind.INSTANCE) and not kinds.has_native_state(value)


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


def _packed(items: Collection[Any]) -> tuple[str, torch.Tensor] | None:
    """A long history as one tensor."""
    classes = set(map(type, items))
    if (numbers := packing.as_numbers(items, classes)) is not None:
        return "numbers", numbers
    if classes == {torch.Tensor}:
        alike = {(t.dim(), t.dtype, t.device, t.requires_grad and t.is_leaf, bool(vars(t))) for t in items}
        is_plain = len(alike) == 1 and (only := alike.pop())[0] == 0 and not any(only[3:])
        if is_plain and not any(autograd.usable_leaves(tensor) for tensor in items if tensor.requires_grad):
            with torch.no_grad():
                return "tensors", torch.stack(list(items))
    return None
