"""Pickles that hold only data. Reading one calls nothing but `_make`, whatever names it contains."""

from __future__ import annotations

import collections
import ctypes
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..._state.objects import kinds, members, randomness, values
from ..._state.objects.kinds import Kind

_FACTORIES = {one.__name__: one for one in (int, float, list, dict)}


class Unknown(Exception):
    """Some state cannot be read or kept, so the batches have to be loaded again."""


def dumps(value: object, name_of: Callable[[object], str | None] | None = None) -> bytes:
    """`name_of` names the objects that the reader has its own copy of."""
    file = io.BytesIO()
    (_NamingWriter(file, name_of) if name_of else _Writer(file, 4)).dump(value)
    return file.getvalue()


def loads(data: bytes, find: Callable[[str], object] = str) -> Any:
    return _Reader(data, find).load()


def raw(value: Any) -> tuple[str, Any, tuple[int, ...], bytes]:
    """A tensor or an array, as `from_raw` takes it."""
    if kinds.kind_of(value) is Kind.ARRAY:
        if value.dtype.hasobject or value.dtype.names:
            raise Unknown("an array of objects or records")
        return "array", value.dtype.str, value.shape, value.tobytes()
    if not value.is_cpu or value.layout is not torch.strided or value.is_quantized:
        raise Unknown("a tensor that is not plain memory")
    dense = value.detach().resolve_conj().resolve_neg().contiguous()
    return "tensor", str(dense.dtype), tuple(dense.shape), ctypes.string_at(dense.data_ptr(), dense.nbytes)


def from_raw(how: str, dtype: Any, shape: tuple[int, ...], data: bytes) -> Any:
    if how == "array":
        return sys.modules["numpy"].frombuffer(bytearray(data), dtype).reshape(shape)
    dtype = values.decode("dtype", dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape) if data else torch.empty(shape, dtype=dtype)


class _Writer(pickle.Pickler):
    """Raises `Unknown` at anything but data."""

    def reducer_override(self, value: Any) -> Any:
        if value is _make:
            return NotImplemented
        cls, kind = type(value), kinds.kind_of(value)
        if kind is Kind.VALUE:
            return _make, ("value", *values.encode(value))
        if cls is torch.Tensor or (kind is Kind.ARRAY and cls.__name__ == "ndarray"):
            if not (members.extras(value, kind) or getattr(value, "requires_grad", False)):
                return _make, raw(value)
        elif kind is Kind.RANDOM and cls.__module__.partition(".")[0] in ("torch", "numpy", "random"):
            return _make, ("generator", values.name_of(cls), randomness.state_of(value))
        elif cls is collections.deque:
            return _make, ("deque", value.maxlen), None, iter(value)
        elif cls in (collections.OrderedDict, collections.Counter):
            return _make, (cls.__name__,), None, None, iter(value.items())
        elif cls is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return _make, ("defaultdict", value.default_factory.__name__), None, None, iter(value.items())
        raise Unknown(f"a {cls.__name__}")


class _NamingWriter(_Writer):
    """Slower, since it asks about every object."""

    def __init__(self, file: io.BytesIO, name_of: Callable[[object], str | None]) -> None:
        super().__init__(file, 4)
        self._name_of = name_of

    def persistent_id(self, value: object) -> str | None:
        return self._name_of(value)


class _Reader(pickle.Unpickler):
    """Imports nothing."""

    def __init__(self, data: bytes, find: Callable[[str], object]) -> None:
        super().__init__(io.BytesIO(data))
        self._find = find

    def find_class(self, module: str, name: str) -> object:
        return _Maker()

    def persistent_load(self, name: str) -> object:
        return self._find(name)


class _Maker:
    """Stands for `_make`, and has no attributes that a pickle could set."""

    __slots__ = ()

    def __call__(self, how: str, *parts: Any) -> object:
        return _make(how, *parts)


def _make(how: str, *parts: Any) -> object:
    match how:
        case "value":
            return values.decode(*parts)
        case "tensor" | "array":
            return from_raw(how, *parts)
        case "generator":
            generator = randomness.new_generator(parts[0], parts[1], "cpu")
            randomness.set_state(generator, parts[1])
            return generator
        case "deque":
            return collections.deque(maxlen=parts[0])
        case "defaultdict":
            return collections.defaultdict(_FACTORIES[parts[0]])
    return {"OrderedDict": collections.OrderedDict, "Counter": collections.Counter}[how]()
