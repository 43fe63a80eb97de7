"""A checksum of all that an object holds, which is the same in every process. It proves that data has not changed.

Memory is read at the speed of a CRC, without the GIL. Python's own containers go through the C pickler, with its memo
off, so that the result does not depend on which equal strings happen to be one object. Many alike items, such
as a replay buffer's, are read by columns. Checkpoints hold these sums, so the way of working them out must not change.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import mmap
import pickle
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from zlib_ng import zlib_ng

from .. import _log
from .._devices import sums
from .._devices.transfers import stack_on_the_cpu
from . import batches, fingerprint, iterator_insides
from .objects import kinds, members, native, randomness, sharded, values
from .objects.kinds import SCALARS, Kind
from .objects.looking import is_a

LARGEST_MAP = 2**28  # bytes; a larger memory map is treated as a file, and is neither read whole nor stored
_BLOCK = 2**26
_ITEMS_AT_ONCE = 4096
_LARGEST_IN_A_COLUMN = 2**12  # bytes
_MOST_PARTS = 2**20  # that are taken out of their containers at once
_BY_COLUMNS = 2**32  # is added to such a sum, to tell it from an older checkpoint's, which was taken item by item


@dataclass
class DeviceUse:
    """How a checksum treats tensors on an accelerator, and whether it has met one."""

    is_allowed: bool = True
    sums_there: bool = False  # far quicker, and comparable only with another such checksum
    has_met_one: bool = False

    def meet_one(self) -> None:
        self.has_met_one = True
        if not self.is_allowed:
            raise TypeError("it is on a device that this thread must not touch")


def checksum(value: object, devices: DeviceUse | None = None, *, by_columns: bool = True) -> int | None:
    """None if some part of it cannot be read."""
    devices = devices or DeviceUse()
    try:
        try:
            return _Summer(devices, by_columns).sum(value)
        except _HasSets:
            return _SetSummer(devices, by_columns).sum(value)
    except Exception:  # an unknown is an answer: the caller then saves the object, or names it
        _log.ignored("taking a checksum")
        return None


def is_by_columns(total: int | None) -> bool:
    return total is not None and total >= _BY_COLUMNS


def has_checksum(value: object, saved: int | None) -> bool:
    """For a sum from a checkpoint."""
    return checksum(value, by_columns=is_by_columns(saved)) == saved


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

    def __init__(self, devices: DeviceUse, by_columns: bool) -> None:
        self._sink, self._devices = _Sink(), devices
        self._by_columns, self._has_read_columns = by_columns, False
        super().__init__(self._sink, protocol=3)  # the last in which a set is written by naming its class
        self.fast = True
        self._met: dict[int, tuple[int, object]] = {}

    def sum(self, value: Any) -> int:
        if type(value) in (list, tuple, dict) and self._has_columns(value):
            self.dump((type(value).__name__, self._sum_of_columns(value)))
        elif type(value) is list and len(value) > _ITEMS_AT_ONCE:  # the pickler holds a whole dump in memory
            for start in range(0, len(value), _ITEMS_AT_ONCE):
                self.dump(value[start : start + _ITEMS_AT_ONCE])
        else:
            self.dump(value)
        return self._sink.total + _BY_COLUMNS * self._has_read_columns

    def _has_columns(self, items: Any) -> bool:
        """Not a set, which has no order. The pickler is quick enough for a list of scalars."""
        if not self._by_columns or len(items) < batches.MANY or is_a(items, set | frozenset):
            return False
        return not (type(items) is list and kinds.are_scalars(items))

    def _sum_of_columns(self, items: Any) -> int:
        summer = type(self)(self._devices, by_columns=True)
        summer._met, self._has_read_columns = self._met, True
        base: Any = collections.OrderedDict if is_a(items, collections.OrderedDict) else dict
        for rest in map(iter, [base.keys(items), base.values(items)] if is_a(items, dict) else [items]):
            while block := list(itertools.islice(rest, _ITEMS_AT_ONCE)):
                summer.dump(summer._column(block, 0))
        return summer._sink.total

    def _column(self, items: Sequence[Any], depth: int) -> object:
        """Something that is quicker to pickle, and that differs whenever the items do."""
        classes = set(map(type, items))
        if classes <= SCALARS or len(items) < 8 or depth > 3:
            return items
        if len(classes) > 1:
            choice, parts = batches.split(items, type)
            return choice, [self._column(part, depth) for part in parts]
        first = items[0]
        if batches.are_numpy_numbers(first):
            return first.dtype.str, zlib_ng.crc32(batches.stacked_bytes(items))
        if kinds.kind_of(first) is Kind.INSTANCE and (depth > 1 or len(set(map(id, items))) < len(items)):
            return items  # the pickler reads an object once, however often it occurs
        if is_a(first, list | tuple | dict) and sum(map(len, items)) > _MOST_PARTS:
            return items
        batch, *others = batches.alike(items, _LARGEST_IN_A_COLUMN)
        if others or not batch.of:
            return items
        if batch.of == "arrays":
            return first.dtype.str, first.shape, zlib_ng.crc32(batches.stacked_bytes(items))
        if batch.of == "tensors":
            return self._stacked(items)
        fields = [self._column(field, depth + 1) for field in batch.fields()]
        return type(first).__name__, len(items), batch.keys, batch.lengths, fields

    def _stacked(self, tensors: Sequence[torch.Tensor]) -> object:
        parts = batches.by(tensors, *batches.attributes("device"))
        if len(parts) > 1 or not tensors[0].is_cpu:
            self._devices.meet_one()
            if self._devices.sums_there:
                return tensors
        with torch.no_grad():
            stacked = stack_on_the_cpu([one.cpu() for one in tensors] if len(parts) > 1 else tensors)
        return _of_tensor(stacked, self._devices)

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
            case Kind.SEQUENCE | Kind.MAPPING if self._has_columns(value):
                return self._sum_of_columns(value), members.extras(value, kind)
            case Kind.SEQUENCE:
                return set(value) if is_a(value, set | frozenset) else list(value), members.extras(value, kind)
        hidden = native.contents(value) if kinds.has_native_state(value) else None
        return type(value).__name__, members.parts(value, kind), members.extras(value, kind), hidden


class _SetSummer(_Summer):
    """Slower, since it looks at every object. The order of a set differs between processes."""

    def persistent_id(self, value: Any) -> int | None:
        if type(value) not in (set, frozenset):
            return None
        return sum(_SetSummer(self._devices, by_columns=False).sum(item) for item in value)

    def _meet_a_set(self) -> None:
        pass


def _of_tensor(tensor: torch.Tensor, devices: DeviceUse) -> object:
    if tensor.is_meta or kinds.is_lazy(tensor):
        return None
    if not tensor.is_cpu:
        devices.meet_one()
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
    is_small = array.dtype.kind in "biufc" and array.nbytes <= _LARGEST_IN_A_COLUMN
    if is_small and type(array).__module__ == "numpy" and not is_on_disk(array):
        return f"{_name_of(array.dtype)}{array.shape}", zlib_ng.crc32(array.tobytes())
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


@functools.lru_cache(maxsize=256)
def _name_of(dtype: object) -> str:
    return str(dtype)


def _crc(data: Any, start: int) -> int:
    if len(data) <= _BLOCK:
        return zlib_ng.crc32(data, start)
    memory, half = memoryview(data), len(data) // 2
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(zlib_ng.crc32, memory[half:])
        return zlib_ng.crc32_combine(zlib_ng.crc32(memory[:half], start), second.result(), len(data) - half)
