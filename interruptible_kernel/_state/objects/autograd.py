"""Tensors with a graph, which no checkpoint can hold.

Most are harmless: their graph has been used by a backward pass, or spoilt by an update of the weights. One that could
still be used makes the run wait for a later safe point. If it has to be saved all the same, it comes back with a
graph that reports any gradient that reaches it.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

_SPENT, _LEFT_OVER = "interruptible_kernel.spent", "interruptible_kernel.left_over"


def usable_leaves(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The weights that a backward pass from the tensor would reach; none if that pass would fail."""
    try:
        root: Any = tensor.grad_fn
    except RuntimeError:  # a view, made without gradients, of a weight that has since been updated
        return []
    if root is None or _SPENT in root.metadata:
        return []
    leaves = []
    for node in _nodes(root):
        if not _has_its_inputs(node):
            root.metadata[_SPENT] = True
            return []
        leaves += [node.variable] if hasattr(node, "variable") else []
    return leaves


def is_reusable(tensor: object) -> bool:
    """Whether it has a graph that no backward pass or update can spoil, as a view or a cast of a weight has."""
    if not isinstance(tensor, torch.Tensor) or not usable_leaves(tensor):
        return False
    return not any(_saved_names(type(node)) for node in _nodes(tensor.grad_fn))  # type: ignore[arg-type]


def is_left_over(tensor: Any) -> bool:
    return _LEFT_OVER in tensor.grad_fn.metadata


def note_left_over(tensor: Any) -> None:
    """No backward pass came for it, so it is not worth waiting for again."""
    tensor.grad_fn.metadata[_LEFT_OVER] = True


def with_alarm(value: torch.Tensor, on_gradient: Callable[[], None]) -> torch.Tensor:
    leaf = value.detach().requires_grad_()
    leaf.register_hook(lambda gradient: on_gradient())
    with torch.enable_grad():
        made = leaf.clone()
    note_left_over(made)
    return made


def _nodes(root: Any) -> Iterator[object]:
    pending, met = collections.deque([root]), {root}
    while pending:
        yield (node := pending.popleft())
        new = {earlier for earlier, _ in node.next_functions if earlier is not None} - met
        met |= new
        pending += new


def _has_its_inputs(node: object) -> bool:
    try:
        for name in _saved_names(type(node)):  # type: ignore[arg-type]
            raw = getattr(node, f"_raw{name}")
            # Unpacking under activation checkpointing would run the forward pass again.
            if not any(getattr(one, "unpack_hook", None) for one in (raw if isinstance(raw, tuple) else [raw])):
                getattr(node, name)
    except RuntimeError:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _saved_names(cls: type) -> list[str]:
    names = [name.removeprefix("_raw") for name in dir(cls) if name.startswith("_raw_saved_")]
    return [name for name in names if hasattr(cls, name)]
