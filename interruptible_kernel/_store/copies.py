"""Compacts and copies the tensors of a checkpoint, keeping the ties between them."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch


def tensors_in(contents: Any) -> Iterator[torch.Tensor]:
    if isinstance(contents, torch.Tensor):
        yield contents
    elif isinstance(contents, dict | list | tuple):
        for item in contents.values() if isinstance(contents, dict) else contents:
            yield from tensors_in(item)


def replace_tensors(contents: Any, replacement: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(contents, torch.Tensor):
        return replacement(contents)
    if isinstance(contents, dict):
        changed = copy.copy(contents)
        changed.update((key, replace_tensors(item, replacement)) for key, item in contents.items())
        return changed
    if isinstance(contents, list | tuple):
        return type(contents)(replace_tensors(item, replacement) for item in contents)
    return contents


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to its last."""
    start = int(tensor.storage_offset())
    reach = tensor.numel() if tensor.is_contiguous() else 1
    if not tensor.is_contiguous():
        reach += sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.element_size(), (start + reach) * tensor.element_size()


class Region:
    """Tensors that overlap in memory and have one type, with the stretch of memory that they cover."""

    def __init__(self, tensor: torch.Tensor, start: int, end: int) -> None:
        self.tensors, self.start, self.end = [tensor], start, end

    def memory(self) -> torch.Tensor:
        first = self.tensors[0]
        size = first.element_size()
        return first.as_strided(((self.end - self.start) // size,), (1,), self.start // size)

    def offset(self, tensor: torch.Tensor) -> int:
        return int(tensor.storage_offset()) - self.start // tensor.element_size()

    def is_lone_slice(self) -> bool:
        """A column of a large matrix, say, which should not bring the whole matrix along."""
        first = self.tensors[0]
        views = {(tensor.storage_offset(), tensor.shape, tensor.stride()) for tensor in self.tensors}
        return len(views) == 1 and first.numel() * first.element_size() < self.end - self.start


def regions(tensors: list[torch.Tensor]) -> list[Region]:
    by_storage = collections.defaultdict(list)
    for tensor in tensors:
        if is_dense(tensor) and tensor.numel():
            by_storage[tensor.untyped_storage().data_ptr(), tensor.dtype].append((extent(tensor), tensor))
    found: list[Region] = []
    for views in by_storage.values():
        current = None
        for (start, end), tensor in sorted(views, key=lambda view: view[0]):
            if current and start < current.end:
                current.tensors.append(tensor)
                current.end = max(current.end, end)
            else:
                found.append(current := Region(tensor, start, end))
    return found


def detach(contents: Any, *, copy_all: bool) -> Any:
    """Contents that torch.save writes without waste. With `copy_all`, training may go on meanwhile."""
    tensors = list({id(tensor): tensor for tensor in tensors_in(contents)}.values())
    copies: dict[int, torch.Tensor] = {}
    for region in regions(tensors):
        first = region.tensors[0]
        if region.is_lone_slice():
            copies |= dict.fromkeys(map(id, region.tensors), first.to("cpu", copy=True).contiguous())
            continue
        is_whole = region.end - region.start == first.untyped_storage().nbytes()
        memory = region.memory().to("cpu", copy=copy_all or not is_whole)
        copies |= {id(t): memory.as_strided(t.shape, t.stride(), region.offset(t)) for t in region.tensors}
    return replace_tensors(contents, lambda t: copies[id(t)] if id(t) in copies else t.to("cpu", copy=True))
