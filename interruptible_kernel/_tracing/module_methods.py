"""Tells what a library's method on a module does: run the model, as `generate` does, or change its make-up.

The name says neither, and the method is not instrumented. So a profile function watches the thread until the first
forward pass, or until the statement ends.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable

import torch

from .._state.objects import hooks, kinds

_RUNS_A_MODEL = frozenset({"forward", "_wrapped_call_impl", "_call_impl", "backward"})


class ModuleMethods:
    """Watches the methods that one statement calls."""

    def __init__(self, on_work: Callable[[], None]) -> None:
        self._on_work = on_work
        self._modules: list[tuple[torch.nn.Module, list[object]]] = []

    def watch(self, module: torch.nn.Module) -> None:
        if "_modules" not in vars(module):
            return  # this is its `__init__`, which torch.compile replaces with a function of another name
        if sys.getprofile() not in (None, self._on_call) or kinds.kind_of(module) is kinds.Kind.WRAPPER:
            self._on_work()  # it cannot be watched, and running it again would be the worse mistake
            return
        self._modules.append((module, _make_up(module)))
        sys.setprofile(self._on_call)

    def stop(self) -> bool:
        """Return whether a watched method has changed its module's layers, weights or hooks."""
        if not self._modules:
            return False
        if sys.getprofile() == self._on_call:
            sys.setprofile(None)
        modules, self._modules = self._modules, []
        return any(_make_up(module) != before for module, before in modules)

    def _on_call(self, frame: types.FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_code.co_name in _RUNS_A_MODEL:
            sys.setprofile(None)
            self._modules = []
            self._on_work()


def _make_up(module: torch.nn.Module) -> list[object]:
    layers = [(id(layer), len(hooks.of(layer))) for layer in module.modules()]
    return [*layers, *((id(one), kinds.is_lazy(one) or one.shape) for one in module.parameters())]
