"""The memory that a checkpoint is copied into, so that training can go on while it is written.

Fresh memory costs several times the copy itself, so one buffer is touched beforehand and used again.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Callable
from typing import Any

import torch

from . import copies
from .direct import address_of

_HEADROOM = 1.02


class Staging:
    def __init__(self) -> None:
        self._memory: torch.Tensor | None = None
        self._toucher: threading.Thread | None = None
        self._is_pinned = False

    @property
    def size(self) -> int:
        return 0 if self._memory is None else len(self._memory)

    def reserve(self, size: int) -> None:
        """Returns at once; the pages are touched meanwhile."""
        if size <= self.size:
            return
        self.release()
        buffer = mmap.mmap(
            -1, int(size * _HEADROOM) + 2**16, **({"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {})
        )
        # Or each new loader worker would share it, and the next copy would fault on every page.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with contextlib.suppress(AttributeError, OSError):
                buffer.madvise(getattr(mmap, advice))
        self._memory = torch.frombuffer(buffer, dtype=torch.uint8)
        self._toucher = threading.Thread(
            target=ctypes.memset, args=(address_of(buffer), 0, len(buffer)), name="train-staging"
        )
        self._toucher.start()

    def release(self) -> None:
        if self._toucher:
            self._toucher.join()
        if self._is_pinned and self._memory is not None:
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())
        self._memory, self._is_pinned = None, False

    def copy(self, contents: Any) -> Callable[[], Any]:
        """Copy the tensors now. The result builds the contents round the copies, and can wait for another thread."""
        tensors = list({id(tensor): tensor for tensor in copies.tensors_in(contents)}.values())
        regions, starts, size = copies.regions(tensors), [], 0
        for region in regions:
            starts.append(size)
            size += -(-region.size // 64) * 64
        self.reserve(max(size, 1))
        assert self._memory is not None
        assert self._toucher
        self._toucher.join()
        memory, base = self._memory, self._memory.data_ptr()
        with contextlib.ExitStack() as transfers:
            for region, start in zip(regions, starts, strict=True):
                if region.tensors[0].is_cpu and not region.is_lone_slice:
                    ctypes.memmove(base + start, region.start, region.size)
                else:
                    self._transfer(region.memory(), memory[start : start + region.size], transfers)
        views = {
            id(tensor): (region, start, region.view(tensor))
            for region, start in zip(regions, starts, strict=True)
            for tensor in region.tensors
        }
        others = {id(tensor): tensor.to("cpu", copy=True) for tensor in tensors if id(tensor) not in views}

        def copy_of(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in others:
                region, start, (offset, shape, stride) = views[id(tensor)]
                flat = memory[start : start + region.size].view(region.dtype)
                others[id(tensor)] = flat.as_strided(shape, stride, int(flat.storage_offset()) + offset)
            return others[id(tensor)]

        return lambda: copies.replace_tensors(contents, copy_of)

    def _transfer(self, source: torch.Tensor, target: torch.Tensor, transfers: contextlib.ExitStack) -> None:
        if not source.is_cuda:
            target.view(source.dtype).copy_(source)
            return
        if not self._is_pinned and self._memory is not None:
            self._is_pinned = int(torch.cuda.cudart().cudaHostRegister(self._memory.data_ptr(), self.size, 0)) == 0
        stream = _side_stream(source.device)
        stream.wait_stream(torch.cuda.current_stream(source.device))
        with torch.cuda.stream(stream):
            target.view(source.dtype).copy_(source, non_blocking=True)
        transfers.callback(lambda kept=source: stream.synchronize())  # type: ignore[misc]


_streams: dict[torch.device, Any] = {}


def _side_stream(device: torch.device) -> Any:
    if device not in _streams:
        _streams[device] = torch.cuda.Stream(device)
    return _streams[device]
