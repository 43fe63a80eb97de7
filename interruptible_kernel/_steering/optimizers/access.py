"""One way to read and write the settings of torch's, fastai's and Keras's optimizers."""

from __future__ import annotations

import inspect
import numbers
import weakref
from collections.abc import Iterator
from typing import Any, Literal

import torch

from ..._control.changes import Value, usual_name
from ..._state.objects.looking import is_a, own_attributes

Library = Literal["torch", "fastai", "keras"]
Slot = tuple[dict[str, Any], str]  # a table, and the key under which it holds a setting

_INNER = ("optimizer", "_optimizer", "base_optimizer", "opt", "inner_optimizer")
_OF_SCHEDULERS = frozenset({"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"})
_KERAS_STRUCTURE = frozenset({"gradient_accumulation_steps", "loss_scale_factor", "ema_overwrite_frequency"})
_FLAGS = ("nesterov", "amsgrad", "centered", "maximize")
_KERAS_RATE = "_learning_rate"


def base_named(value: object, package: str, name: str) -> type | None:
    """Asked by name, since the package need not be installed."""
    bases = type(value).__mro__
    return next((one for one in bases if one.__name__ == name and str(one.__module__).startswith(package)), None)


def library_of(value: object) -> Library | None:
    if is_a(value, torch.optim.Optimizer):
        return "torch"
    if base_named(value, "fastai", "_BaseOptimizer"):
        return "fastai"
    return "keras" if base_named(value, "keras", "BaseOptimizer") else None


def innermost(value: object) -> object:
    """The optimizer that a wrapper without settings of its own stands for."""
    while library_of(value) and not (own := own_attributes(value)).keys() & {"param_groups", "hypers"}:
        inner = next((own[name] for name in _INNER if library_of(own.get(name))), None)
        if inner is None:
            break
        value = inner
    return value


def as_value(held: Any) -> Value | None:
    """None for what is not a number, or a tuple of them."""
    if is_a(held, torch.Tensor):
        return float(held.detach()) if held.numel() == 1 and held.is_floating_point() else None
    if is_a(held, tuple | list):
        items = [as_value(item) for item in held[:9]]
        found = tuple(float(item) for item in items if isinstance(item, int | float))
        return found if 0 < len(found) == len(held) else None
    if is_a(held, bool) or not is_a(held, numbers.Real):
        return None
    return int(held) if is_a(held, numbers.Integral) else float(held)


def like(held: Any, value: Value) -> object:
    """The value in the form that the optimizer holds."""
    if isinstance(value, tuple):
        items = [like(one, item) for one, item in zip(held, value, strict=True)]
        return items if is_a(held, list) else tuple(items)
    return torch.full_like(held, value) if is_a(held, torch.Tensor) else value


class Optimizer:
    """A live optimizer, under torch's names for its settings. It does not keep the optimizer alive."""

    def __init__(self, live: object) -> None:
        self.library, self.cls = library_of(live), type(live)
        self.get: weakref.ref[Any] = weakref.ref(live)

    def groups(self) -> list[dict[str, Any]]:
        """Looked up each time, since load_state_dict() replaces them."""
        if (live := self.get()) is None:
            return []
        if self.library == "keras":
            return [vars(live)]
        return list(live.hypers if self.library == "fastai" else getattr(live, "param_groups", ()))

    def owns(self, other: object) -> bool:
        """Whether that is this optimizer, a wrapper round it, or a part of it."""
        other = innermost(other)
        if other is self.get():
            return True
        theirs = own_attributes(other).get("param_groups") if library_of(other) == "torch" else None
        return bool(theirs) and any(group is theirs[0] for group in self.groups())  # type: ignore[index]

    def settings(self) -> list[str]:
        """The settings that can be set."""
        return list(dict.fromkeys(usual_name(name.lstrip("_")) for _, name in self._all_slots()))

    def slots(self, key: str) -> list[Slot]:
        return list(self._all_slots(key))

    def read(self, key: str) -> list[Value]:
        """For each group that has it."""
        if self.library == "keras" and key == "lr" and (live := self.get()) is not None:
            rate = live.learning_rate
            return [float(getattr(rate, "value", rate))]
        return [as_value(table[name]) or 0 for table, name in self.slots(key)]

    def rates(self, key: str = "lr") -> list[float]:
        return [float(value) for value in self.read(key) if not isinstance(value, tuple)]

    def write(self, key: str, values: list[Value]) -> None:
        for (table, name), value in zip(self.slots(key), values, strict=True):
            if name == _KERAS_RATE:
                table[name].assign(value)
            elif is_a(table[name], torch.Tensor) and not isinstance(value, tuple):
                # In place, for compiled code. Groups may share one tensor, but then they share its value too.
                table[name].detach().fill_(value)
            else:
                table[name] = like(table[name], value)

    def is_saved(self, key: str) -> bool:
        """Whether a checkpoint would hold a value that is written. Of a Keras optimizer it has only the variables."""
        if self.library != "keras":
            return True
        return key == "lr" and bool(self.groups()[0].get("built")) and not self.own_schedule()

    def has_trained(self) -> bool:
        live: Any = self.get()
        return bool(int(live._iterations.value) if self.library == "keras" else getattr(live, "state", None))

    def defaults(self) -> dict[str, Value]:
        """What its constructor was called with, where it remembers that."""
        found = {key: as_value(one) for key, one in own_attributes(self.get()).get("defaults", {}).items()}
        return {key: value for key, value in found.items() if value is not None}

    def flags(self) -> dict[str, bool]:
        """Those that change what it computes."""
        first = next(iter(self.groups()), {})
        return {key: first[key] for key in _FLAGS if type(first.get(key)) is bool}

    def own_schedule(self) -> str:
        """The class of the schedule that a Keras optimizer has in place of a rate."""
        rate = self.groups()[0].get(_KERAS_RATE) if self.library == "keras" else None
        return "" if rate is None or hasattr(rate, "assign") else type(rate).__name__

    def is_default(self, key: str, value: object) -> bool:
        """Whether its class would have chosen that value. A setting that is 0 or off counts too, if none is known."""
        for base in self.cls.__mro__[:-1]:
            parameter = inspect.signature(vars(base).get("__init__", lambda: None)).parameters.get(key)
            if parameter and parameter.default is not parameter.empty:
                return bool(value == (as_value(parameter.default) or parameter.default or 0))
        return not value

    def _all_slots(self, key: str | None = None) -> Iterator[Slot]:
        for group in self.groups():
            for name, held in list(group.items()):
                if type(name) is not str or (key and usual_name(name.lstrip("_")) != key):
                    continue
                if self.library == "keras" and (name == _KERAS_RATE or (name == "weight_decay" and held is None)):
                    yield group, name
                elif name.startswith("_") or name == "params" or name in _OF_SCHEDULERS | _KERAS_STRUCTURE:
                    continue
                elif as_value(held) is not None:
                    yield group, name
