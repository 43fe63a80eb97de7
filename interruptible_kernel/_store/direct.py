"""Writes a file past the page cache where the system allows it, which is what makes the fsync that follows cheap.

Direct I/O wants aligned memory, so data passes through two small buffers: one is filled while the other is written.
Network and FUSE drives, macOS and Windows refuse it, and get ordinary writes from the same buffers.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from .. import _log, _platform

BUFFER_BYTES = 2**22
_BLOCK = 4096


def address_of(buffer: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def huge_pages(size: int) -> mmap.mmap:
    """Where the system has them. From small pages, a direct write reaches the disk in many short requests."""
    buffer = mmap.mmap(-1, size, **({"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}))
    _platform.advise(buffer, "MADV_HUGEPAGE")
    return buffer


class DirectFile:
    """A file that is written once, from its start to its end."""

    def __init__(self, path: Path) -> None:
        self.position = 0
        self._path, self._is_direct = path, hasattr(os, "O_DIRECT")
        self._descriptor = self._open(os.O_CREAT | os.O_TRUNC)
        self._buffers = [huge_pages(BUFFER_BYTES) for _ in range(2)]
        self._filled = self._written = 0
        self._pool = ThreadPoolExecutor(1, "train-disk")
        self._in_flight: Future[None] | None = None

    def write(self, data: bytes) -> None:
        self.write_memory(ctypes.cast(data, ctypes.c_void_p).value or 0, len(data))  # type: ignore[arg-type]

    def write_memory(self, address: int, size: int) -> None:
        self.position += size
        while size:
            count = min(size, BUFFER_BYTES - self._filled)
            ctypes.memmove(address_of(self._buffers[0]) + self._filled, address, count)
            address, size, self._filled = address + count, size - count, self._filled + count
            if self._filled == BUFFER_BYTES:
                self._wait()
                self._in_flight = self._pool.submit(self._write, self._buffers[0], BUFFER_BYTES)
                self._buffers.reverse()
                self._filled = 0

    def finish(self) -> None:
        self._wait()
        self._write(self._buffers[0], -(-self._filled // _BLOCK) * _BLOCK if self._is_direct else self._filled)
        os.ftruncate(self._descriptor, self.position)

    def close(self) -> None:
        with _log.ignoring(OSError, "closing a file whose writing has failed"):
            self._wait()
        self._pool.shutdown()
        os.close(self._descriptor)

    def _wait(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight.result()

    def _open(self, flags: int) -> int:
        flags |= os.O_WRONLY | getattr(os, "O_BINARY", 0)
        if sys.platform == "linux" and self._is_direct:
            with _log.ignoring(OSError, "opening a file for direct I/O"):
                return os.open(self._path, flags | os.O_DIRECT, 0o666)
        self._is_direct = False
        return os.open(self._path, flags, 0o666)

    def _write(self, buffer: mmap.mmap, size: int) -> None:
        done = 0
        while done < size:
            try:
                done += os.write(self._descriptor, memoryview(buffer)[done:size])
            except OSError as error:
                if not (self._is_direct and error.errno in (errno.EINVAL, errno.EOPNOTSUPP)):
                    raise
                self._is_direct, refused = False, self._descriptor
                self._descriptor = self._open(0)
                os.close(refused)
                os.lseek(self._descriptor, self._written + done, os.SEEK_SET)
        self._written += size
