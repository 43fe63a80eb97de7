"""Decides, for each saved tensor, whether to copy it into a live one or to make a new one.

In place is right for weights, which optimizers and closures refer to. It is wrong for a variable that now
happens to be a view of something else, such as a batch sliced from the data. So each live storage is
claimed by one saved storage, and tensors that shared memory when saved share it again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..objects import kinds, sharded
from ..objects.sharded import Box
from ..samples import storage_address
from .nodes import Node


class TensorPlacer:
    """Keeps track of which live storage holds which saved one."""

    def __init__(self) -> None:
        self._claims: dict[int, int] = {}  # live storage to saved storage
        self._placed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # saved storage to a (saved, live) pair

        self._kept: set[int] = set()  # saved storages that go back into the very tensor that was saved

    def protect(self, live: torch.Tensor) -> None:
        self._claims[storage_address(live)] = -1

    def adopt(self, node: Node, saved: torch.Tensor, live: object, *, is_same_object: bool) -> bool:
        """Whether `live` can take the saved values in place; if so, claim it."""
        if kinds.is_lazy(live):
            return True
        if not isinstance(live, torch.Tensor) or not live.is_leaf or live.is_inference():
            return False
        if (live.shape, live.dtype, live.layout) != (saved.shape, saved.dtype, saved.layout):
            return False
        if isinstance(live, torch.nn.Parameter) != node.get("parameter", False):
            return False
        source, target = storage_address(saved), storage_address(live)
        if is_same_object and "parameter" in node and self._claims.get(target) != -1:
            self._claims[target] = source
        if source and target:
            whole = live.numel() * live.element_size() == live.untyped_storage().nbytes()
            is_weights = is_same_object or live.requires_grad or "parameter" in node
            if self._claims.get(target, source) != source and not (
                is_weights and self._claims[target] != -1 and not whole
            ):
                return False
            placed = self._placed.get(source)
            if not is_weights and (not whole or (placed and storage_address(placed[1]) != target)):
                return False
            self._claims[target] = source
            self._placed.setdefault(source, (saved, live))
            self._kept |= {source} if is_same_object and self._placed[source][1] is live else set()
        return True

    def tie(self, saved: torch.Tensor, live: torch.Tensor) -> Callable[[], None] | None:
        """For two tensors that the run has made share memory, as `p.data = first[name]` does."""
        alias = self._alias(saved) if storage_address(saved) in self._kept and not kinds.is_lazy(live) else None
        if alias is None or alias.device != live.device or storage_address(alias) == storage_address(live):
            return None
        return lambda: setattr(live, "data", alias)

    def make(self, node: Node, saved: torch.Tensor, device: torch.device) -> torch.Tensor:
        made = self._alias(saved)
        if made is None or made.device != device:
            made = saved.to(device, copy=True)
            if source := storage_address(saved):
                self._placed.setdefault(source, (saved, made))
                self._claims[storage_address(made)] = source
        return torch.nn.Parameter(made, node.get("requires_grad", False)) if node.get("parameter") else made

    def _alias(self, saved: torch.Tensor) -> torch.Tensor | None:
        first, live = self._placed.get(storage_address(saved), (None, None))
        if first is None or live is None or (first.dtype, first.stride()) != (saved.dtype, live.stride()):
            return None
        offset = live.storage_offset() + saved.storage_offset() - first.storage_offset()
        reach = sum((size - 1) * stride for size, stride in zip(saved.shape, saved.stride(), strict=True))
        if offset < 0 or (offset + reach + 1) * live.element_size() > live.untyped_storage().nbytes():
            return None
        return live.detach().as_strided(saved.shape, saved.stride(), offset)


def move(live: torch.Tensor, device: torch.device) -> None:
    """As `Module.to` does, so that all that refers to it still does. Its gradient is about to be written."""
    live.grad = None
    live.data = live.data.to(device)


def writer(node: Node, saved: torch.Tensor, live: torch.Tensor, grad: torch.Tensor | None) -> Callable[[], None]:
    def write() -> None:
        with torch.no_grad():
            if kinds.is_lazy(live):
                live.materialize(saved.shape)  # type: ignore[attr-defined]
            if live.layout is torch.strided and 0 in live.stride() and live.numel() > 1:
                live.data = saved.to(live.device, copy=True)  # an expanded tensor cannot be written to
            elif not live.is_quantized:
                live.copy_(saved)
        live.requires_grad_(node.get("requires_grad", False))
        if grad is not None or live.grad is not None:
            live.grad = grad if grad is None else grad.to(live.device)

    return write


class ShardPlacer:
    """Finds or makes the live sharded tensor for a saved one, whether or not that was sharded."""

    def __init__(self) -> None:
        self._claims: dict[tuple[object, ...], int] = {}
        self._placed: dict[int, Any] = {}
        self._models: dict[tuple[object, ...], Any] = {}  # an optimizer's state is spread as its parameter is

    def place(self, node: Node, saved: torch.Tensor, live: Any) -> Any:
        """None if it is to be a plain tensor."""
        if not self._models and not sharded.is_sharded(live):
            return None
        index, sort = node["tensor"], (saved.shape, node.get("layout"))
        fits = (
            isinstance(live, torch.Tensor)
            and not torch.nn.parameter.is_lazy(live)
            and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        )
        if fits and sharded.is_sharded(live) and self._claims.setdefault(sharded.identity(live), index) == index:
            self._placed[index] = self._models[sort] = live
            return live
        if index in self._placed:
            return self._placed[index].detach()
        if sort not in self._models or (fits and not sharded.is_distributed(live)):
            return None
        made = self._placed[index] = torch.empty_like(self._models[sort], dtype=saved.dtype)
        self._claims[sharded.identity(made)] = index
        return torch.nn.Parameter(made, node.get("requires_grad", False)) if node.get("parameter") else made


def shard_writer(node: Node, read: Callable[[Box], torch.Tensor], live: Any, grad: object) -> Callable[[], None]:
    def write() -> None:
        with torch.no_grad():
            sharded.local(live).copy_(read(sharded.box(live)).reshape(sharded.local(live).shape))
        live.requires_grad_(node.get("requires_grad", False))
        if grad is not None or live.grad is not None:
            live.grad = grad

    return write
