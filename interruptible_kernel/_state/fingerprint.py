"""Quick digests of a sample of some data, the same in every process.

A sample can prove that data differs, never that it is the same: for that, see `checksum`. Checkpoints hold these
digests, of batches and in format 1 of inputs, so the way of working them out must not change.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
from typing import Any

import torch
from zlib_ng import zlib_ng

from .objects import kinds, members, sharded, values
from .objects.kinds import Kind
from .objects.looking import is_a

QUICK = 2**24  # bytes read in full; more is sampled
THOROUGH = 2**30  # the same for an input of format 1
_SAMPLED_ITEMS = {THOROUGH: 20_000, QUICK: 256}


def digest(value: object, limit: int = QUICK) -> int:
    return _Digest(limit).add(value, 0)


def byte_count(value: Any) -> int:
    match kinds.kind_of(value):
        case Kind.TENSOR:
            return int(sharded.local(value).numel() * value.element_size())
        case Kind.ARRAY:
            return int(value.nbytes)
        case Kind.TABLE:
            return int(value.size * 8)
    return sys.getsizeof(value) if is_a(value, str | bytes) else 8


class _Digest:
    """A running CRC of samples."""

    def __init__(self, limit: int) -> None:
        self._limit, self._sum = limit, 0

    def add(self, value: Any, depth: int) -> int:
        kind = kinds.kind_of(value)
        if kind is Kind.TENSOR:
            self._tensor(value)
        elif kind is Kind.ARRAY:
            self._array(value, depth)
        elif kind is Kind.TABLE:
            self._table(value, depth)
        elif is_a(value, str | bytes):
            self._feed(value.encode(errors="surrogatepass") if is_a(value, str) else value)
        elif kind in (Kind.SCALAR, Kind.VALUE):
            with contextlib.suppress(TypeError):  # a slice may hold anything
                self._feed(repr(value if kind is Kind.SCALAR else values.encode(value)).encode())
        elif depth > 6:
            pass
        elif is_a(value, set | frozenset):
            self._feed(b"%d" % sum(_Digest(self._limit).add(item, depth + 1) for item in value))
        elif kind in (Kind.SEQUENCE, Kind.MAPPING):
            self._items(value.items() if kind is Kind.MAPPING else value, len(value), depth)
        elif kind is Kind.INSTANCE:
            self._items(members.attributes(value).items(), 0, depth)
        return self._sum

    def _feed(self, data: Any) -> None:
        self._sum = zlib_ng.crc32(data, self._sum)

    def _items(self, items: Any, count: int, depth: int) -> None:
        self._feed(b"%d" % count)
        stride = max(1, count // max(8, _SAMPLED_ITEMS[self._limit] >> 6 * depth))
        sample = items[::stride] if is_a(items, list | tuple) else itertools.islice(items, 0, None, stride)
        for item in sample:
            self.add(item, depth + 1)

    def _stride(self, size: int, rows: int) -> int:
        return max(1, min(rows, -(-size // QUICK))) if size > self._limit else 1

    def _tensor(self, tensor: torch.Tensor) -> None:
        if tensor.is_nested or tensor.is_meta:
            return
        self._feed(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        tensor = sharded.local(tensor).detach()
        if tensor.layout is not torch.strided:
            sparse = tensor.to_sparse().coalesce()
            self._tensor(sparse.indices())
            tensor = sparse.values()
        if tensor.dim():
            tensor = tensor[:: self._stride(byte_count(tensor), len(tensor))]
        tensor = tensor.cpu().contiguous()
        if tensor.numel() and tensor.data_ptr():
            self._feed((ctypes.c_char * byte_count(tensor)).from_address(tensor.data_ptr()))

    def _array(self, array: Any, depth: int) -> None:
        numpy = sys.modules["numpy"]
        self._feed(f"{array.dtype}{array.shape}".encode())
        if array.dtype.hasobject:
            self._items(array.flat, array.size, depth)
            return
        if array.ndim:
            # Reading a whole memory map could take minutes.
            stride = max(1, array.nbytes // 2**20) if is_a(array, numpy.memmap) else 1
            array = array[:: max(stride, self._stride(array.nbytes, len(array)))]
        self._feed(numpy.ascontiguousarray(array).reshape(-1).view("uint8"))

    def _table(self, table: Any, depth: int) -> None:
        self._feed(repr(table.shape).encode())
        rows = table[:: max(1, len(table) // (50 * _SAMPLED_ITEMS[self._limit]))]
        with contextlib.suppress(TypeError):  # cells that hold lists cannot be hashed
            self._array(sys.modules["pandas"].util.hash_pandas_object(rows).to_numpy(), depth)
