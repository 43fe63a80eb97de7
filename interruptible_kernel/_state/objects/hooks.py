"""The hooks on a module, tensor or optimizer: listing them, and putting back those that the run itself installed."""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from . import sharded
from .looking import is_a

# Each table of hooks, and the method that adds to it.
_OF_A_MODULE = {
    "_forward_hooks": "register_forward_hook",
    "_forward_pre_hooks": "register_forward_pre_hook",
    "_backward_hooks": "register_full_backward_hook",
    "_backward_pre_hooks": "register_full_backward_pre_hook",
}
_OF_A_TENSOR = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
_OF_AN_OPTIMIZER = {
    "_optimizer_step_pre_hooks": "register_step_pre_hook",
    "_optimizer_step_post_hooks": "register_step_post_hook",
}
Slot = tuple[str, int, list[str]]
_OPTIONS = {"with_kwargs": "_with_kwargs", "always_call": "_always_called"}


@dataclass
class Hook:
    """One hook, and its place in its owner's tables."""

    table: str
    key: int
    function: Any


def of(owner: Any) -> list[Hook]:
    return [
        Hook(name, key, function)
        for name in _tables(owner)
        if (table := getattr(owner, name, None))
        for key, function in table.items()
        if not sharded.is_machinery(function)
    ]


def describe(owner: object, hook: Hook) -> Slot:
    """Its table, its key, and the options that it was registered with."""
    options = [option for option, suffix in _OPTIONS.items() if hook.key in vars(owner).get(hook.table + suffix, ())]
    is_partial = hook.table == "_backward_hooks" and vars(owner).get("_is_full_backward_hook") is False
    return hook.table, hook.key, options + ["partial"] * is_partial


def arrange(owner: object, wanted: list[tuple[Slot, Hook | None, object]]) -> dict[int, tuple[object, int]]:
    """Make these the owner's hooks. Each is a description, the live hook if there is one, and the function.

    Return the live table and key for each saved key, so that handles can follow.
    """
    kept, places = {hook.key for _, hook, _ in wanted if hook}, {}
    for hook in of(owner):
        if hook.key not in kept:
            del getattr(owner, hook.table)[hook.key]
    for (name, saved_key, options), live, function in wanted:
        register = getattr(owner, "register_backward_hook" if "partial" in options else _tables(owner)[name])
        key = live.key if live else register(function, **{option: True for option in _OPTIONS if option in options}).id
        table = getattr(owner, name)
        table[key] = function
        places[saved_key] = table, key
    if [hook.key for hook in of(owner)] != [key for _, key in places.values()]:
        for table, key in places.values():
            table[key] = table.pop(key)
    return places


def spent_handle() -> RemovableHandle:
    return RemovableHandle(collections.OrderedDict())


def point(handle: RemovableHandle, table: Any, key: int) -> None:
    handle.hooks_dict_ref, handle.id = weakref.ref(table), key


def _tables(owner: object) -> dict[str, str]:
    if is_a(owner, torch.Tensor):
        return _OF_A_TENSOR
    if is_a(owner, torch.nn.Module):
        return _OF_A_MODULE
    return _OF_AN_OPTIMIZER if issubclass(type(owner), torch.optim.Optimizer) else {}
