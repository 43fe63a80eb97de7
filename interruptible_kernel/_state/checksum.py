"""A checksum of all that an object holds, which is the same in every process. It proves that data has not changed.

Memory is read at the speed of a CRC, without the GIL. Python's own containers go through the C pickler, with its memo
off, so that the result does not depend on which equal strings happen to be one object.
"""

from __future__ import annotations

import ctypes
import mmap
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from zlib_ng import zlib_ng

from .. import _log
from .._devices import sums
from . import fingerprint, iterator_insides
from .objects import kinds, members, native, randomness, sharded, values
from .objects.kinds import Kind
from .objects.looking import is_a

LARGEST_MAP = 2**28  # bytes; a larger memory map is treated as a file, and is neither read whole nor stored
_BLOCK = 2**26
_ITEMS_AT_ONCE = 4096


@dataclass
class DeviceUse:
    """How a checksum treats tensors on an accelerator, and whether it has met one."""

    is_allowed: bool = True
    sums_there: bool = False  # far quicker, and comparable only with another such checksum
    has_met_one: bool = False


def checksum(value: object, devices: DeviceUse | None = None) -> int | None:
    """None if some part of it cannot be read."""
    devices = devices or DeviceUse()
    try:
        try:
            return _Summer(devices).sum(value)
        except _HasSets:
            return _SetSummer(devices).sum(value)
    except Exception:  # an unknown is an answer: the caller then saves the object, or names it
        _log.ignored("taking a checksum")
        return None


def mapping_of(array: object) -> mmap.mmap | None:
    """The mapped file that a NumPy array lies in."""
    while hasattr(array, "base"):
        array = array.base
    return array if is_a(array, mmap.mmap) else None


def is_on_disk(array: Any) -> bool:
    return mapping_of(array) is not None and (array.nbytes > LARGEST_MAP or not array.flags.writeable)


class _HasSets(Exception):
    """Tells `checksum` to start again with the slower pickler."""


class _Sink:
    """A file that keeps only a CRC of what is written to it."""

    total = 0

    def write(self, data: bytes) -> None:
        self.total = zlib_ng.crc32(data, self.total)


class _Summer(pickle.Pickler):
    """Pickles a summary of each object into a sink."""

    def __init__(self, devices: DeviceUse) -> None:
        self._sink, self._devices = _Sink(), devices
        super().__init__(self._sink, protocol=3)  # the last in which a set is written by naming its class
        self.fast = True
        self._met: dict[int, tuple[int, object]] = {}

    def sum(self, value: object) -> int:
        if type(value) is list and len(value) > _ITEMS_AT_ONCE:  # the pickler holds a whole dump in memory
            for start in range(0, len(value), _ITEMS_AT_ONCE):
                self.dump(value[start : start + _ITEMS_AT_ONCE])
        else:
            self.dump(value)
        return self._sink.total

    def reducer_override(self, value: object) -> Any:
        if value is tuple:
            return NotImplemented
        if value is set or value is frozenset:
            self._meet_a_set()
        return tuple, (self._summary(value),)

    def _meet_a_set(self) -> None:
        raise _HasSets

    def _summary(self, value: Any) -> object:
        kind = kinds.kind_of(value)
        if kind is Kind.TENSOR:
            return _of_tensor(value, self._devices), members.extras(value, kind)
        if kind is Kind.ARRAY:
            return _of_array(value), members.extras(value, kind)
        if kind is Kind.VALUE:
            return bytes(value) if is_a(value, bytes) else values.encode(value)
        if id(value) in self._met:
            return self._met[id(value)][0]
        self._met[id(value)] = len(self._met), value
        match kind:
            case Kind.TABLE:
                return members.table_parts(value)
            case Kind.RANDOM:
                return randomness.state_of(value)
            case Kind.CODE | Kind.IGNORED | Kind.FILE:
                return values.name_of(value if kind is Kind.CODE else type(value))
            case Kind.WRAPPER:
                return [kinds.unwrapped(value)]
            case Kind.ITERATOR if not members.parts(value, kind):
                if not iterator_insides.is_pure(value) or (position := iterator_insides.position(value)) is None:
                    raise TypeError("its state cannot be read")
                return position
            case Kind.SEQUENCE:
                return set(value) if is_a(value, set | frozenset) else list(value), members.extras(value, kind)
        hidden = native.contents(value) if kinds.has_native_state(value) else None
        return type(value).__name__, members.parts(value, kind), members.extras(value, kind), hidden


class _SetSummer(_Summer):
    """Slower, since it looks at every object. The order of a set differs between processes."""

    def persistent_id(self, value: Any) -> int | None:
        return sum(_SetSummer(self._devices).sum(item) for item in value) if type(value) in (set, frozenset) else None

    def _meet_a_set(self) -> None:
        pass


def _of_tensor(tensor: torch.Tensor, devices: DeviceUse) -> object:
    if tensor.is_meta or kinds.is_lazy(tensor):
        return None
    if not tensor.is_cpu:
        devices.has_met_one = True
        if not devices.is_allowed:
            raise TypeError("it is on a device that this thread must not touch")
    if tensor.is_nested:
        return [_of_tensor(part, devices) for part in tensor.unbind()]
    header, tensor = f"{tensor.dtype}{tuple(tensor.shape)}", sharded.local(tensor)
    if tensor.layout is not torch.strided:
        sparse = tensor.detach().to_sparse().coalesce()
        return header, _of_tensor(sparse.indices(), devices), _of_tensor(sparse.values(), devices)
    if devices.sums_there and (summed := sums.of(tensor)) is not None:
        tensor = summed
    total, rows = 0, max(1, _BLOCK * len(tensor) // tensor.nbytes) if tensor.dim() and tensor.numel() else 0
    is_direct = tensor.is_cpu and tensor.is_contiguous()
    for block in [tensor] if is_direct or not rows else tensor.detach().split(rows):
        block = block if is_direct else block.detach().cpu().contiguous()
        if block.numel():
            if not block.data_ptr():
                raise TypeError("it has no memory of its own")
            total = _crc((ctypes.c_char * block.nbytes).from_address(block.data_ptr()), total)
    return header, total


def _of_array(array: Any) -> object:
    numpy, header = sys.modules["numpy"], f"{array.dtype}{array.shape}"
    if is_on_disk(array):
        return header, fingerprint.digest(array.view(numpy.memmap))
    if array.dtype.hasobject:
        return header, array.tolist()
    array, total = numpy.atleast_1d(numpy.asarray(array)), 0
    rows = max(1, len(array) if array.flags.c_contiguous else _BLOCK * len(array) // max(1, array.nbytes))
    for start in range(0, len(array) * bool(array.size), rows):
        total = _crc(numpy.ascontiguousarray(array[start : start + rows]).reshape(-1).view("uint8"), total)
    return header, total


def _crc(data: Any, start: int) -> int:
    if len(data) <= _BLOCK:
        return zlib_ng.crc32(data, start)
    memory, half = memoryview(data), len(data) // 2
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(zlib_ng.crc32, memory[half:])
        return zlib_ng.crc32_combine(zlib_ng.crc32(memory[:half], start), second.result(), len(data) - half)
