"""Writes the zip archive that `torch.load` reads, straight from the tensors' memory.

`torch.save` spends most of its time on a slow CRC and on the page cache. This writes the same layout with a
fast CRC and direct I/O, and seals it with a checksum of every byte in the archive's comment.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import io
import math
import pickle
import struct
import sys
from pathlib import Path
from typing import Any

import torch
from zlib_ng import zlib_ng

from .._devices import backends
from . import copies
from .direct import DirectFile

SEAL = b"interruptible_kernel crc32 %08x"
SEAL_BYTES = len(SEAL % 0)
ZIP64_FROM = 0xFFFFFFFF
_ALIGNMENT = 64
_HEADERS = 256  # bytes for a member, about
_STORAGES = {
    getattr(torch, dtype): f"{name}Storage"
    for dtype, name in {
        **{"float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16", "bool": "Bool"},  # noqa: PIE800
        **{"int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte"},  # noqa: PIE800
    }.items()
}


def write(path: Path, contents: dict[str, Any], longest_index: float = math.inf) -> bool:
    """Return False, with nothing written, if the index would be longer than that."""
    backends.synchronize(tensor.device for tensor in copies.tensors_in(contents) if not tensor.is_cpu)
    index = _Index(contents)
    if len(index.pickled) > longest_index:
        return False
    size = sum(member.size + _HEADERS for member in index.members if isinstance(member, copies.Region))
    with contextlib.closing(DirectFile(path, size + len(index.pickled))) as file:
        archive = _Zip(file)
        for name, data in (("data.pkl", index.pickled), ("byteorder", sys.byteorder.encode())):
            archive.add_bytes(name, data)
        for key, member in enumerate(index.members):
            memory = member.on_the_cpu() if isinstance(member, copies.Region) else member
            archive.add(f"data/{key}", memory.data_ptr(), memory.nbytes if torch.is_tensor(memory) else memory.nbytes())
        archive.add_bytes("version", b"3\n")
        archive.finish()
    return True


class _Index(pickle.Pickler):
    """The pickle that describes the tensors, and the stretches of memory that it points to."""

    def __init__(self, contents: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        super().__init__(buffer, protocol=2)
        self.members: list[Any] = []
        self._places: dict[int, tuple[object, ...]] = {}
        self._keys: dict[int, int] = {}
        same_view: dict[int, torch.Tensor] = {}
        for region in copies.regions([tensor for tensor in copies.tensors_in(contents) if tensor.dtype in _STORAGES]):
            storage = _Stored(region, len(self.members))
            self.members.append(region)
            views: dict[tuple[object, ...], torch.Tensor] = {}
            for tensor in region.tensors:
                view = region.view(tensor)
                same_view[id(tensor)] = views.setdefault(view, tensor)
                self._places[id(tensor)] = storage, *view
        # One pickled tensor for each view, since reading the pickle is much of the time that loading takes.
        self.dump(
            copies.replace_tensors(contents, lambda t: same_view[id(t)] if id(t) in same_view else copies.alone(t))
        )
        self.pickled = buffer.getvalue()

    def reducer_override(self, value: object) -> Any:
        if type(value) is torch.Tensor and id(value) in self._places:
            return torch._utils._rebuild_tensor_v2, (*self._places[id(value)], False, collections.OrderedDict())
        return NotImplemented

    def persistent_id(self, value: object) -> object:
        if type(value) is _Stored:
            return value.identity
        if not isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            return None
        # Inside a sparse or quantized tensor, or one of a rarer type, which pickles itself.
        is_typed = isinstance(value, torch.TypedStorage)
        storage = value._untyped_storage if isinstance(value, torch.TypedStorage) else value
        key = self._keys.setdefault(storage._cdata, len(self.members))
        if key == len(self.members):
            self.members.append(storage)
        kind = getattr(torch, value._pickle_storage_type()) if is_typed else torch.UntypedStorage  # type: ignore[union-attr]
        return "storage", kind, str(key), "cpu", value._size() if is_typed else storage.nbytes()  # type: ignore[union-attr]


class _Stored:
    """Stands for a region of memory in the pickle, as a storage would."""

    def __init__(self, region: copies.Region, key: int) -> None:
        first = region.tensors[0]
        self.identity = (
            "storage",
            getattr(torch, _STORAGES[first.dtype]),
            str(key),
            "cpu",
            region.size // first.element_size(),
        )


class _Zip:
    """A zip archive with aligned members and no compression."""

    def __init__(self, file: DirectFile) -> None:
        self._file, self._checksum = file, 0
        self._directory: list[bytes] = []

    def add_bytes(self, name: str, data: bytes) -> None:
        self.add(name, ctypes.cast(data, ctypes.c_void_p).value or 0, len(data))  # type: ignore[arg-type]

    def add(self, name: str, address: int, size: int) -> None:
        path, start = f"archive/{name}".encode(), self._file.position
        checksum = zlib_ng.crc32((ctypes.c_char * size).from_address(address)) if size else 0
        is_large = max(size, start) >= ZIP64_FROM
        short_size, short_start = (0xFFFFFFFF, 0xFFFFFFFF) if is_large else (size, start)
        fields = struct.pack("<5H3IH", 45 if is_large else 20, 0, 0, 0, 33, checksum, short_size, short_size, len(path))
        extra = struct.pack("<2H2Q", 1, 16, size, size) if is_large else b""
        end = start + 30 + len(path) + len(extra) + 4
        padding = self._file.padding(end, address, size) if address % _ALIGNMENT == 0 else None
        padding = -end % _ALIGNMENT if padding is None else padding
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        self._write(b"PK\3\4" + fields + struct.pack("<H", len(extra)) + path + extra)
        self._file.write_memory(address, size)
        self._checksum = zlib_ng.crc32_combine(self._checksum, checksum, size)
        extra = struct.pack("<2H3Q", 1, 24, size, size, start) if is_large else b""
        rest = struct.pack("<4H2I", len(extra), 0, 0, 0, 0, short_start)
        self._directory.append(b"PK\1\2" + struct.pack("<H", 45) + fields + rest + path + extra)

    def finish(self) -> None:
        start, count, directory = self._file.position, len(self._directory), b"".join(self._directory)
        self._write(directory)
        if count >= 0xFFFF or start + len(directory) >= ZIP64_FROM:
            self._write(b"PK\6\6" + struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, count, count, len(directory), start))
            self._write(b"PK\6\7" + struct.pack("<IQI", 0, start + len(directory), 1))
        counts = min(count, 0xFFFF), min(count, 0xFFFF), len(directory), min(start, 0xFFFFFFFF)
        self._write(b"PK\5\6" + struct.pack("<4H2IH", 0, 0, *counts, SEAL_BYTES))
        self._file.write(SEAL % self._checksum)
        self._file.finish()

    def _write(self, data: bytes) -> None:
        self._checksum = zlib_ng.crc32(data, self._checksum)
        self._file.write(data)
