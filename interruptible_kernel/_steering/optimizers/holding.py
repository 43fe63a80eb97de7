"""Puts held settings into an optimizer for the length of each of its steps.

Code that writes a setting may work it out afresh, or from the present value, and nothing tells which. Both come out
right if that code only ever sees its own values. So they are swapped for the held ones as a step begins, and back as it
ends. Nothing here is installed until something has been set.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..._patches import replace_attribute
from ..._state.tuning_record import SetRecord
from .access import Optimizer, base_named, like

_METHODS = {"fastai": ("Optimizer", "step"), "keras": ("BaseOptimizer", "apply")}
_Call = tuple[tuple[object, ...], dict[str, Any]]


def in_use(optimizer: Optimizer, key: str, held: SetRecord | None) -> list[Any]:
    """The value of each group as a step would use it."""
    if held is None or not held.is_held:
        return optimizer.read(key)
    if held.factor is not None:
        return [rate * held.factor for rate in optimizer.rates(key)]
    count = len(optimizer.slots(key))
    shares = [*held.shares, *[1.0] * count][:count]  # a group may have been added since
    return [held.value if share == 1 or isinstance(held.value, tuple) else held.value * share for share in shares]


class Holding:
    """Watches the steps of all optimizers."""

    def __init__(self, on_stranger: Callable[[object], None]) -> None:
        self._on_stranger = on_stranger
        self._sets: list[tuple[Optimizer, Mapping[str, SetRecord]]] = []
        self._undo, self._watched = contextlib.ExitStack(), set[object]()
        self._thread = threading.get_ident()
        self.holds = False  # whether any set is held
        self._open: list[int] = []  # the ids of the optimizers whose steps are open; one may call another's
        self._swapped: list[tuple[dict[str, Any], str, object, object]] = []  # table, key, its own value, and ours

    def watch(self, sets: list[tuple[Optimizer, Mapping[str, SetRecord]]]) -> None:
        """Every optimizer that is known, with what has been set on it."""
        self._sets, self.holds = sets, any(made.is_held for _, own in sets for made in own.values())
        for optimizer, _ in sets:
            if (library := optimizer.library) in self._watched:
                continue
            if library == "torch":
                self._undo.callback(register_optimizer_step_pre_hook(self._hook(self._before)).remove)
                self._undo.callback(register_optimizer_step_post_hook(self._hook(self._after)).remove)
            elif library and (base := base_named(optimizer.get(), library, _METHODS[library][0])):
                name = _METHODS[library][1]
                self._undo.enter_context(replace_attribute(base, name, self._wrapped(vars(base)[name])))
            self._watched.add(library)

    def lift(self) -> None:
        """Also after a step that raised an error, since torch then calls no hook."""
        for table, name, own, ours in self._swapped:
            if table.get(name) is ours:
                table[name] = own

    def reset(self) -> None:
        """No step is open."""
        self.lift()
        self._swapped, self._open = [], []

    def close(self) -> None:
        self.reset()
        self._undo.close()
        self._sets, self._watched, self.holds = [], set(), False

    def _hook(self, action: Callable[..., _Call | None]) -> Callable[..., Any]:
        """A compiled step is only broken up for it where something is held."""
        outside = torch.compiler.disable(action)

        def hook(live: object, arguments: object, keywords: object) -> object:
            return outside(live, arguments, keywords) if self.holds or not torch.compiler.is_compiling() else None

        return hook

    def _before(self, live: object, arguments: tuple[object, ...], keywords: dict[str, Any]) -> _Call | None:
        self._begin(live)
        if self._open != [id(live)] or not self._swapped:
            return None
        # Lightning runs the whole training step, and any code in it that writes a setting, inside the closure.
        if callable(closure := keywords.get("closure")):
            return arguments, keywords | {"closure": self._outside(closure, live)}
        if len(arguments) == 2 and callable(closure := arguments[1]):
            return (arguments[0], self._outside(closure, live)), keywords
        return None

    def _after(self, live: object, *_: object) -> None:
        if self._open[-1:] == [id(live)]:
            self._open.pop()
            if not self._open:
                self.reset()

    def _wrapped(self, method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def step(live: object, *arguments: object, **keywords: object) -> object:
            self._begin(live)
            try:
                return method(live, *arguments, **keywords)
            finally:
                self._after(live)

        return step

    def _outside(self, closure: Callable[..., object], live: object) -> Callable[..., object]:
        def call(*arguments: object, **keywords: object) -> object:
            steps = self._open
            self.reset()
            result = closure(*arguments, **keywords)
            self._swap(live)
            self._open = steps
            return result

        return call

    def _begin(self, live: object) -> None:
        if self._sets_of(live):
            self._open.append(id(live))
            self._swap(live)
        elif not self._open and threading.get_ident() == self._thread:  # another cell may train something else
            self._on_stranger(live)

    def _sets_of(self, live: object) -> list[tuple[Optimizer, Mapping[str, SetRecord]]]:
        own = [pair for pair in self._sets if pair[0].get() is live]
        return own or [pair for pair in self._sets if pair[0].owns(live)]

    def _swap(self, live: object) -> None:
        for optimizer, sets in self._sets_of(live):
            for key, held in sets.items():
                slots = optimizer.slots(key) if held.is_held else []
                if slots and not self._is_swapped(*slots[0]):
                    for (table, name), value in zip(slots, in_use(optimizer, key, held), strict=True):
                        self._swapped.append((table, name, table[name], ours := like(table[name], value)))
                        table[name] = ours

    def _is_swapped(self, table: dict[str, Any], name: str) -> bool:
        """By the step that has called this one, as that of a subclass does."""
        return any(one is table and key == name and table[name] is ours for one, key, _, ours in self._swapped)
