"""Sorts objects into kinds by their class. A kind decides how an object is walked, saved and restored."""

from __future__ import annotations

import collections
import enum
import functools
import io
import random
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from . import native, stateless, values, views
from .looking import is_a

SCALARS = frozenset({type(None), bool, int, float, str})


class Kind(enum.StrEnum):
    """A checkpoint holds these names, so they must not change."""

    SCALAR = enum.auto()
    VALUE = enum.auto()  # immutable, with a codec in `values`
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    TABLE = enum.auto()
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    RANDOM = enum.auto()
    MODULE = enum.auto()
    WRAPPER = enum.auto()  # compiled or data-parallel: saved as the module inside
    PROTOCOL = enum.auto()  # has state_dict() and load_state_dict()
    INSTANCE = enum.auto()
    CODE = enum.auto()  # a function, class or Python module: found again by name, never stored
    ITERATOR = enum.auto()
    FILE = enum.auto()
    IGNORED = enum.auto()  # known to hold no state: see `stateless`
    OPAQUE = enum.auto()  # its state is not in attributes: see `native`


_WRAPPERS = {"OptimizedModule": "_orig_mod", "DataParallel": "module", "DistributedDataParallel": "module"}
BOUND_BUILTINS = (types.BuiltinMethodType, types.MethodWrapperType)
_CALLABLES = (types.FunctionType, types.MethodType, types.MethodDescriptorType, functools.partial, *BOUND_BUILTINS)


def are_scalars(items: Iterable[object]) -> bool:
    return SCALARS.issuperset(map(type, items))


def kind_of(value: object) -> Kind:
    return kind_of_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=2048)
def kind_of_class(cls: type) -> Kind:
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    package = str(cls.__module__).partition(".")[0]
    generators: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy:
        generators += (numpy.random.Generator, numpy.random.RandomState)
    by_base: list[tuple[Any, Kind]] = [
        (torch.Tensor, Kind.TENSOR),
        (numpy.ndarray if numpy else (), Kind.ARRAY),
        ((pandas.DataFrame, pandas.Series, pandas.Index) if pandas else (), Kind.TABLE),
        (random.SystemRandom, Kind.OPAQUE),
        (generators, Kind.RANDOM),
        (nn.Module, Kind.WRAPPER if package == "torch" and cls.__name__ in _WRAPPERS else Kind.MODULE),
        ((torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler), Kind.INSTANCE),
        ((type, types.ModuleType, *_CALLABLES), Kind.CODE),
        ((list, tuple, set, frozenset, collections.deque), Kind.SEQUENCE),
        (dict, Kind.MAPPING),
        (io.IOBase, Kind.FILE),
        (views.External, Kind.PROTOCOL),
    ]
    if cls in SCALARS:
        return Kind.SCALAR
    if values.has_codec(cls):
        return Kind.VALUE
    if views.view_of(cls) or (_is_loader_class(cls) and not hasattr(cls, "__next__")):
        return Kind.INSTANCE
    for base, kind in by_base:
        if issubclass(cls, base):
            return Kind.PROTOCOL if kind is Kind.INSTANCE and wraps_an_optimizer(cls) else kind
    if stateless.is_output(cls) or stateless.is_machinery(cls):
        return Kind.IGNORED
    if stateless.is_file(cls):
        return Kind.FILE
    if stateless.is_remote(cls) or stateless.is_image(cls):
        return Kind.OPAQUE
    if hasattr(cls, "__next__"):
        return Kind.ITERATOR
    if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict") and not _has_an_empty_protocol(cls):
        return Kind.PROTOCOL
    has_attributes = cls.__dictoffset__ or slots_of(cls) or issubclass(cls, threading.local)
    return Kind.INSTANCE if has_attributes else Kind.OPAQUE


def has_native_state(value: object) -> bool:
    cls: Any = type(value)
    kind = kind_of(value)
    if kind is not Kind.INSTANCE:
        return kind is Kind.OPAQUE and (native.has_state(cls) or stateless.is_remote(cls) or stateless.is_image(cls))
    return native.has_state(cls) and not issubclass(cls, threading.local) and not views.view_of(cls)


def _is_loader_class(cls: type) -> bool:
    """Whether it is a DataLoader. Its state_dict(), if any, is not used: a resume draws up to its position."""
    return any(base.__name__ in ("DataLoader", "DataLoaderAdapter") for base in cls.__mro__)


def forget_classes() -> None:
    kind_of_class.cache_clear()


def _has_an_empty_protocol(cls: Any) -> bool:
    return getattr(cls.state_dict, "__qualname__", "") in ("Callback.state_dict", "LightningDataModule.state_dict")


def wraps_an_optimizer(cls: type) -> bool:
    """An optimizer or scheduler that wraps another, and keeps its state there."""
    return str(cls.__module__).startswith(("accelerate", "torch.distributed"))


def is_optimizer(value: object) -> bool:
    cls = type(value)
    return issubclass(cls, torch.optim.Optimizer | torch.amp.GradScaler) or "Optim" in cls.__name__


def is_optimizer_or_scheduler(value: object) -> bool:
    """Its settings are part of the state, so the checkpoint overrides an edit to them."""
    return issubclass(type(value), torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)


def is_lazy(value: object) -> bool:
    return is_a(value, nn.UninitializedParameter | nn.UninitializedBuffer)


def is_dataset(value: object) -> bool:
    return torch.utils.data.Dataset in type(value).__mro__


def is_loader(value: object) -> bool:
    return _is_loader_class(type(value))


def unwrapped(value: object) -> Any:
    while kind_of(value) is Kind.WRAPPER:
        value = getattr(value, _WRAPPERS[type(value).__name__])
    return value


@functools.lru_cache(maxsize=2048)
def slots_of(cls: type) -> tuple[str, ...]:
    declared = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return tuple(n for base in declared for n, m in vars(base).items() if is_a(m, types.MemberDescriptorType))
