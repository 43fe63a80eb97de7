"""Writes a file past the page cache where the system allows it, which is what makes the fsync that follows cheap.

Direct I/O wants aligned memory, so data passes through small buffers: one is filled while the others are written. Data
that lies in huge pages already, as a staged copy does, is written from where it is.

Network and FUSE drives, macOS and Windows refuse it, and get ordinary writes from the same buffers.
"""

from __future__ import annotations

import collections
import ctypes
import errno
import mmap
import os
import sys
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from .. import _log, _platform

BUFFER_BYTES = 2**22
_BLOCK = 4096
_huge: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()  # by address


def address_of(buffer: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def huge_pages(size: int) -> mmap.mmap:
    """Where the system has them. From small pages, a direct write reaches the disk in many short requests."""
    buffer = _mapped(size)
    _huge[address_of(buffer)] = buffer
    return buffer


def _mapped(size: int) -> mmap.mmap:
    buffer = mmap.mmap(-1, size, **({"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}))
    _platform.advise(buffer, "MADV_HUGEPAGE")
    return buffer


class DirectFile:
    """A file that is written once, from its start to its end. `size` is a guess at its length."""

    def __init__(self, path: Path, size: int = 0) -> None:
        self.position = 0
        self._path, self._is_direct = path, hasattr(os, "O_DIRECT")
        self._descriptor = self._open(os.O_CREAT | os.O_TRUNC)
        self._by_offset = self._is_direct
        # Writes that make a file longer take turns, so two at once gain only where the space is there already.
        has_room = self._is_direct and size > 2 * BUFFER_BYTES and _platform.allocate(self._descriptor, size)
        self._buffers = collections.deque(_mapped(BUFFER_BYTES) for _ in range(3 if has_room else 2))
        self._filled = self._sent = 0
        self._pool = ThreadPoolExecutor(len(self._buffers) - 1, "train-disk")
        self._in_flight: collections.deque[Future[None]] = collections.deque()

    def padding(self, position: int, address: int, size: int) -> int | None:
        """The bytes to put before memory that would begin at `position`, so that it needs no copy. None if it does."""
        if not self._is_direct or size < max(BUFFER_BYTES // 16, 2 * _BLOCK):
            return None
        is_huge = any(0 <= address - start <= len(buffer) - size for start, buffer in list(_huge.items()))
        return (address - position) % _BLOCK if is_huge else None

    def write(self, data: bytes) -> None:
        self._copy(ctypes.cast(data, ctypes.c_void_p).value or 0, len(data))  # type: ignore[arg-type]

    def write_memory(self, address: int, size: int) -> None:
        if self.padding(self.position, address, size) != 0:
            self._copy(address, size)
            return
        head, tail = -address % _BLOCK, (address + size) % _BLOCK
        self._copy(address, head)
        middle = memoryview((ctypes.c_char * (size - head - tail)).from_address(address + head)).cast("B")
        self._write([memoryview(self._buffers[0])[: self._filled], middle], self._sent)
        self.position += len(middle)
        self._sent, self._filled = self.position, 0
        self._copy(address + size - tail, tail)

    def finish(self) -> None:
        self._wait()
        size = -(-self._filled // _BLOCK) * _BLOCK if self._is_direct else self._filled
        self._write([memoryview(self._buffers[0])[:size]], self._sent)
        os.ftruncate(self._descriptor, self.position)

    def close(self) -> None:
        self._pool.shutdown()
        os.close(self._descriptor)

    def _copy(self, address: int, size: int) -> None:
        self.position += size
        while size:
            count = min(size, BUFFER_BYTES - self._filled)
            ctypes.memmove(address_of(self._buffers[0]) + self._filled, address, count)
            address, size, self._filled = address + count, size - count, self._filled + count
            if self._filled == BUFFER_BYTES:
                self._wait(but_for=len(self._buffers) - 2)
                self._in_flight.append(self._pool.submit(self._write, [memoryview(self._buffers[0])], self._sent))
                self._buffers.rotate(-1)
                self._sent, self._filled = self._sent + BUFFER_BYTES, 0

    def _wait(self, but_for: int = 0) -> None:
        while len(self._in_flight) > but_for:
            self._in_flight.popleft().result()

    def _open(self, flags: int) -> int:
        flags |= os.O_WRONLY | getattr(os, "O_BINARY", 0)
        if sys.platform == "linux" and self._is_direct:
            with _log.ignoring(OSError, "opening a file for direct I/O"):
                return os.open(self._path, flags | os.O_DIRECT, 0o666)
        self._is_direct = False
        return os.open(self._path, flags, 0o666)

    def _write(self, parts: list[memoryview], offset: int) -> None:
        while parts := [part for part in parts if len(part)]:
            done = self._write_some(parts, offset)
            offset += done
            for place, part in enumerate(parts):
                parts[place], done = part[done:], max(0, done - len(part))

    def _write_some(self, parts: list[memoryview], offset: int) -> int:
        if sys.platform != "linux" or not self._by_offset:
            return os.write(self._descriptor, parts[0])
        was_direct = self._is_direct
        try:
            return os.pwritev(self._descriptor, parts, offset)
        except OSError as error:
            if not (was_direct and error.errno in (errno.EINVAL, errno.EOPNOTSUPP)):
                raise
        plain = os.open(self._path, os.O_WRONLY)
        os.dup2(plain, self._descriptor, inheritable=False)  # the other write in flight has the same number
        os.close(plain)
        self._is_direct = False
        return 0
