"""Finds the memory behind a checkpoint's tensors: each stretch once, so that ties survive and slices stay small."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch


def tensors_in(contents: object) -> Iterator[torch.Tensor]:
    if isinstance(contents, torch.Tensor):
        yield contents
    elif isinstance(contents, dict | list | tuple) and not _is_a_history(contents):
        for item in contents.values() if isinstance(contents, dict) else contents:
            yield from tensors_in(item)


def replace_tensors(contents: object, replacement: Callable[[torch.Tensor], object]) -> Any:
    if isinstance(contents, torch.Tensor):
        return replacement(contents)
    if isinstance(contents, dict):
        changed = copy.copy(contents)
        changed.update((key, replace_tensors(item, replacement)) for key, item in contents.items())
        return changed
    if isinstance(contents, list | tuple) and not _is_a_history(contents):
        return type(contents)(replace_tensors(item, replacement) for item in contents)
    return contents


def _is_a_history(contents: Collection[object]) -> bool:
    """A long list of numbers, which need not be gone through one by one."""
    return len(contents) > 64 and not isinstance(contents, dict) and {int, float}.issuperset(map(type, contents))


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def alone(tensor: torch.Tensor) -> torch.Tensor:
    """For one that has no region: on the CPU, and without the rest of a storage that it is a view of."""
    is_view = tensor.layout is torch.strided and tensor.nbytes < tensor.untyped_storage().nbytes()
    return tensor.to("cpu", copy=is_view).resolve_conj().resolve_neg()


class Region:
    """Tensors of one type that overlap in memory, and the stretch of memory that they cover."""

    __slots__ = ("dtype", "end", "is_lone_slice", "size", "start", "tensors")

    def __init__(self, tensor: torch.Tensor, start: int, end: int) -> None:
        self.tensors, self.start, self.end, self.dtype = [tensor], start, end, tensor.dtype
        self.size = end - start
        self.is_lone_slice = False  # a column of a large matrix, say, which should not bring the matrix along

    def compacted(self) -> list[Region]:
        """Itself, or a region for each view if they leave most of it unused."""
        self.size = self.end - self.start
        if self.tensors[0].nbytes >= self.size:
            return [self]
        views = collections.defaultdict(list)
        for tensor in self.tensors:
            views[_position(tensor), tensor.shape, tensor.stride()].append(tensor)
        if len(views) > 1 and 2 * sum(same[0].nbytes for same in views.values()) > self.size:
            return [self]
        parts = [Region(same[0], 0, same[0].nbytes) for same in views.values()]
        for part, same in zip(parts, views.values(), strict=True):
            part.tensors, part.is_lone_slice = same, True
        return parts

    def memory(self) -> torch.Tensor:
        first = self.tensors[0]
        return (
            first.contiguous().view(-1)
            if self.is_lone_slice
            else first.as_strided((self.size // first.itemsize,), (1,))
        )

    def on_the_cpu(self) -> torch.Tensor:
        return self.memory().cpu()

    def view(self, tensor: torch.Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """Its offset, shape and strides within `memory`."""
        if self.is_lone_slice:
            return 0, tuple(tensor.shape), torch.empty(tensor.shape, device="meta").stride()
        return (_position(tensor) - self.start) // tensor.itemsize, tuple(tensor.shape), tensor.stride()


def regions(tensors: list[torch.Tensor]) -> list[Region]:
    spans = collections.defaultdict(list)
    for tensor in tensors:
        if is_dense(tensor) and (size := tensor.nbytes):
            if not tensor.is_contiguous():
                reach = sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
                size = (reach + 1) * tensor.itemsize
            storage = 0 if tensor.is_cpu else tensor.untyped_storage()._cdata
            spans[storage, tensor.dtype].append((_position(tensor), size, tensor))
    found: list[Region] = []
    for views in spans.values():
        current = None
        for start, size, tensor in sorted(views, key=lambda view: (view[0], -view[1])):
            if current and start < current.end and _is_within(current.tensors[0], start + size):
                current.tensors.append(tensor)
                current.end = max(current.end, start + size)
            else:
                found.append(current := Region(tensor, start, start + size))
    return [part for region in found for part in region.compacted()]


def _position(tensor: torch.Tensor) -> int:
    """On a device, within the storage: `data_ptr()` need not be an address there, and on MPS it is not."""
    return tensor.data_ptr() if tensor.is_cpu else int(tensor.storage_offset()) * tensor.itemsize


def _is_within(first: torch.Tensor, end: int) -> bool:
    """Two tensors made from one NumPy array overlap, and yet have a storage each."""
    storage = first.untyped_storage()
    return not first.is_cpu or end <= storage.data_ptr() + storage.nbytes()
