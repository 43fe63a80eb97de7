"""The memory that a checkpoint is copied into, so that training can go on while it is written.

Fresh memory costs several times the copy itself, so one buffer is touched beforehand and used again.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _log, _platform
from .._devices import backends, transfers
from . import copies
from .direct import address_of, huge_pages

_HEADROOM = 1.02
_WORTH_A_HEAD_START = 2**16  # bytes
_LAST_PIECES = 8  # in which the second half of a head start is copied, by whichever thread is free
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_Piece = tuple[list[torch.Tensor], list[torch.Tensor]]  # targets and sources


class Staging:
    """Belongs to the training thread, which joins a helper thread before it touches the memory again."""

    def __init__(self) -> None:
        self._memory: torch.Tensor | None = None
        self._work: threading.Thread | None = None
        self._pinned_for: torch.device | None = None
        self._has_tried_pinning = self._has_failed = False
        self._expected: list[weakref.ref[torch.Tensor]] = []
        self._ahead: dict[tuple[int, int], int] = {}  # where each stretch of memory that had a head start went
        self._pieces: collections.deque[_Piece] = collections.deque()
        self._used = 0

    @property
    def size(self) -> int:
        return 0 if self._memory is None else len(self._memory)

    def reserve(self, size: int) -> None:
        """Returns at once; the pages are touched meanwhile."""
        if size <= self.size:
            return
        self.release()
        buffer = huge_pages(_aligned(int(size * _HEADROOM)) + 2**16)
        # Or each new loader worker would share it, and the next copy would fault on every page.
        _platform.advise(buffer, "MADV_DONTFORK")
        with torch.inference_mode(False):  # or it could be written to in that mode only
            self._memory = torch.frombuffer(buffer, dtype=torch.uint8)
        self._work = threading.Thread(
            target=ctypes.memset, args=(address_of(buffer), 0, len(buffer)), name="train-staging"
        )
        self._work.start()

    def release(self) -> None:
        self._finish_work()
        if self._pinned_for and self._memory is not None:
            transfers.unpin(self._memory, self._pinned_for)
        self._memory, self._pinned_for, self._has_tried_pinning = None, None, False

    def expect(self, tensors: list[torch.Tensor]) -> None:
        """The next checkpoint will probably hold these."""
        large = [
            t
            for t in tensors
            if type(t) in _PLAIN and t.is_cpu and copies.is_dense(t) and t.nbytes >= _WORTH_A_HEAD_START
        ]
        if not all(tensor.is_cpu for tensor in tensors):
            large = []  # a device may still be writing to them, as it does to offloaded state
        self._expected = [weakref.ref(tensor) for tensor in large]

    def start_copying(self) -> None:
        """Copy the expected tensors on another core, while this thread works out what the checkpoint holds."""
        self._finish_work()
        sources, self._ahead, self._used = [], {}, 0
        for reference in self._expected if self._memory is not None else ():
            tensor = reference()
            if (
                tensor is None
                or not tensor.is_cpu
                or not tensor.is_contiguous()
                or self._used + tensor.nbytes > self.size
            ):
                continue
            self._ahead[tensor.data_ptr(), tensor.nbytes] = self._used
            sources.append((tensor.detach(), self._used))
            self._used += _aligned(tensor.nbytes)
        if sources and (memory := self._memory) is not None:
            # Few calls, since every return to Python waits for this thread's turn to end.
            typed, stride = functools.cache(memory.view), -(-self._used // (2 * _LAST_PIECES))
            for _, piece in itertools.groupby(sources, lambda source: max(source[1] // stride, _LAST_PIECES - 1)):
                pairs = [(typed(t.dtype).as_strided(t.shape, t.stride(), at // t.itemsize), t) for t, at in piece]
                self._pieces.append(([view for view, _ in pairs], [tensor for _, tensor in pairs]))
            self._work = threading.Thread(target=self._copy_ahead, name="train-staging")
            self._work.start()

    def _copy_ahead(self) -> None:
        try:
            while piece := self._next_piece():
                torch._foreach_copy_(*piece)
        except Exception:  # `copy` then copies them itself, and reports the error if it meets it too
            _log.ignored("copying ahead")
            self._has_failed = True

    def _next_piece(self) -> _Piece | None:
        try:
            return self._pieces.popleft()
        except IndexError:
            return None

    def forget_head_start(self) -> None:
        self._pieces.clear()
        self._ahead, self._used = {}, 0

    def copy(self, contents: object) -> Callable[[], Any]:
        """Copy the tensors now. The result builds the contents round the copies, and can wait for another thread."""
        tensors = list({id(tensor): tensor for tensor in copies.tensors_in(contents)}.values())
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        backends.synchronize(devices)
        regions = copies.regions(tensors)
        starts, size = self._lay_out(regions)
        if size > self.size:
            self.forget_head_start()
            starts, size = self._lay_out(regions)
            self.reserve(size)
        views = {
            id(t): (region, start, region.view(t))
            for region, start in zip(regions, starts, strict=True)
            for t in region.tensors
        }
        others = {id(tensor): tensor.to("cpu", copy=True) for tensor in tensors if id(tensor) not in views}
        self._copy_ahead()
        self._finish_work()
        memory = self._memory
        assert memory is not None
        typed = functools.cache(memory.view)
        copied, self._has_failed = 0 if self._has_failed else self._used, False
        for region, start in zip(regions, starts, strict=True):
            if start < copied:
                continue
            if region.tensors[0].is_cpu and not region.is_lone_slice:
                ctypes.memmove(memory.data_ptr() + start, region.start, region.size)
            else:
                self._transfer(region.memory(), memory[start : start + region.size])
        backends.synchronize(devices)
        self.forget_head_start()

        def copy_of(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in others:
                region, start, (offset, shape, stride) = views[id(tensor)]
                others[id(tensor)] = typed(region.dtype).as_strided(shape, stride, start // tensor.itemsize + offset)
            return others[id(tensor)]

        if not devices:
            return lambda: copies.replace_tensors(contents, copy_of)
        built = copies.replace_tensors(contents, copy_of)  # now, so that no tensor is kept alive on a device
        return lambda: built

    def _lay_out(self, regions: list[copies.Region]) -> tuple[list[int], int]:
        starts, size = [], self._used
        for region in regions:
            ahead = self._ahead if region.tensors[0].is_cpu else {}
            starts.append(ahead.get((region.start, region.size), size))
            size += _aligned(region.size) * (starts[-1] == size)
        return starts, max(size, 1)

    def _finish_work(self) -> None:
        if self._work:
            self._work.join()

    def _transfer(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if not (source.is_cpu or self._has_tried_pinning) and self._memory is not None:
            self._has_tried_pinning = True
            self._pinned_for = source.device if transfers.pin(self._memory, source.device) else None
        target.view(source.dtype).copy_(source, non_blocking=bool(self._pinned_for))


def _aligned(size: int) -> int:
    return -(-size // 64) * 64
