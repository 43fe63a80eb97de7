"""What sort of thing an object is, and what it is made of."""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import io
import itertools
import random
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._owner import is_user_class, is_user_file, is_user_module
from . import hooks, native, sharded, stateless, values, views

SCALARS = frozenset({type(None), bool, int, float, str})


class Kind(enum.StrEnum):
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
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_MODULE_MACHINERY = frozenset({*vars(nn.Module()), "_compiled_call_impl", "_c", "_flat_weight_refs"} - {"training"})
_OPTIMIZER_MACHINERY = ("_optimizer_", "_zero_grad_", "_warned_")
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_CALLABLES = (types.FunctionType, types.MethodType, types.MethodDescriptorType, functools.partial, *_BOUND)
_WITHOUT_ATTRIBUTES = frozenset({list, tuple, set, frozenset, dict, collections.deque, collections.defaultdict})


def kind_of(value: object) -> Kind:
    return _kind_of_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=2048)
def _kind_of_class(cls: type) -> Kind:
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
    ]
    if cls in SCALARS:
        return Kind.SCALAR
    if values.has_codec(cls):
        return Kind.VALUE
    if views.view_of(cls) or (_is_loader_class(cls) and not hasattr(cls, "__next__")):
        return Kind.INSTANCE
    for base, kind in by_base:
        if issubclass(cls, base):
            return Kind.PROTOCOL if kind is Kind.INSTANCE and _has_own_protocol(cls) else kind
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
    has_attributes = cls.__dictoffset__ or _slots(cls) or issubclass(cls, threading.local)
    return Kind.INSTANCE if has_attributes else Kind.OPAQUE


def has_native_state(value: object) -> bool:
    cls: Any = type(value)
    kind = kind_of(value)
    if kind is not Kind.INSTANCE:
        return kind is Kind.OPAQUE and (native.has_state(cls) or stateless.is_remote(cls) or stateless.is_image(cls))
    return native.has_state(cls) and not issubclass(cls, threading.local) and not views.view_of(cls)


def _is_loader_class(cls: type) -> bool:
    """One with a state_dict() too: its position is brought back by drawing, as any other's."""
    return any(base.__name__ in ("DataLoader", "DataLoaderAdapter") for base in cls.__mro__)


def forget_classes() -> None:
    _kind_of_class.cache_clear()


def _has_an_empty_protocol(cls: Any) -> bool:
    return getattr(cls.state_dict, "__qualname__", "") in ("Callback.state_dict", "LightningDataModule.state_dict")


def _has_own_protocol(cls: type) -> bool:
    """An optimizer or scheduler that wraps another, and keeps its state there."""
    return str(cls.__module__).startswith(("accelerate", "torch.distributed"))


def is_optimizer(value: object) -> bool:
    cls = type(value)
    return issubclass(cls, torch.optim.Optimizer | torch.amp.GradScaler) or "Optim" in cls.__name__


def is_tunable(value: object) -> bool:
    """Its settings are part of the state, so the checkpoint overrides an edit to them."""
    return issubclass(type(value), torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)


def is_lazy(value: object) -> bool:
    return isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer)


def is_dataset(value: object) -> bool:
    return torch.utils.data.Dataset in type(value).__mro__


def is_loader(value: object) -> bool:
    return _is_loader_class(type(value))


def unwrapped(value: Any) -> Any:
    while kind_of(value) is Kind.WRAPPER:
        value = getattr(value, _WRAPPERS[type(value).__name__])
    return value


def parts(value: Any, kind: Kind) -> dict[Any, Any]:
    """What the object holds, by index, key or attribute."""
    match kind:
        case Kind.SEQUENCE:
            return dict(enumerate(value))
        case Kind.MAPPING:
            is_ordered = isinstance(value, collections.OrderedDict)
            return dict(collections.OrderedDict.items(value) if is_ordered else dict.items(value))
        case Kind.MODULE:
            own = vars(value)
            # Weights first: a plain attribute may share their memory, as under spectral_norm.
            found = {name: part for group in _MODULE_PARTS for name, part in own.get(group, {}).items()}
            found |= {
                name: part
                for name, part in own.items()
                if name not in _MODULE_MACHINERY and not sharded.is_bookkeeping(name)
            }
            return found | _hooks(value)
        case Kind.TENSOR:
            return extras(value, kind) | _hooks(value)
        case Kind.INSTANCE:
            if view := views.view_of(type(value)):
                return view(value)
            found = attributes(value)
            return _without_machinery(found) if views.is_from_a_framework(type(value)) else found | _hooks(value)
        case Kind.PROTOCOL if _has_own_protocol(type(value)) or views.is_from_a_framework(type(value)):
            # What its own state_dict() cannot bring back: modes, gradients, and the order of the data.
            return {name: part for name, part in attributes(value).items() if _belongs_to_torch(part)}
        case Kind.PROTOCOL:
            return attributes(value)  # a state_dict() often leaves out a counter
        case Kind.ITERATOR:
            return {} if isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter) else attributes(value)
        case Kind.IGNORED:
            return _state_of_an_output(value)
        case Kind.CODE:
            return _code_parts(value)
    return {}


def extras(value: Any, kind: Kind) -> dict[str, Any]:
    """The attributes of a tensor, array or container."""
    cls = type(value)
    if kind is Kind.TENSOR:
        own = {} if sharded.is_distributed(value) else vars(value)
        return {name: part for name, part in own.items() if not sharded.is_bookkeeping(name)} if own else {}
    if cls in _WITHOUT_ATTRIBUTES or getattr(value, "__dict__", None) is value:
        return {}
    has_some = kind in (Kind.SEQUENCE, Kind.MAPPING) or (kind is Kind.ARRAY and is_user_class(cls))
    return attributes(value) if has_some else {}


def table_parts(table: Any) -> dict[str, Any]:
    columns = [table.iloc[:, place] for place in range(table.shape[1])] if table.ndim == 2 else [table]
    index = getattr(table, "index", None)
    return {
        "labels": list(table.columns) if table.ndim == 2 else [table.name],
        "columns": [column.to_numpy() for column in columns],
        "dtypes": [_dtype_of(column.dtype) for column in columns],
        "index": None if index is None else (index.to_numpy(), list(index.names)),
    }


def _dtype_of(dtype: Any) -> Any:
    return [dtype.categories.to_numpy(), dtype.ordered] if str(dtype) == "category" else str(dtype)


def _hooks(value: Any) -> dict[str, Any]:
    """For the state that they keep. A name in angle brackets is never assigned."""
    return {f"<hook {place}>": hook.function for place, hook in enumerate(hooks.of(value))}


def _state_of_an_output(value: Any) -> dict[str, Any]:
    """What the user's subclass has added, and the count of a bar that is advanced by hand."""
    cls = type(value)
    names = {"n"} if cls.__name__.startswith("tqdm") and vars(value).get("iterable") is None else set()
    if is_user_class(cls):
        steps = (step for function in functions_of(cls) for step in dis.get_instructions(function))
        names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {name: part for name, part in attributes(value).items() if name in names} if names else {}


def attributes(value: Any) -> dict[str, Any]:
    found = {}
    for slot in _slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            found[slot] = object.__getattribute__(value, slot)
    with contextlib.suppress(AttributeError):
        is_per_thread = issubclass(type(value), threading.local)
        found.update(value.__dict__ if is_per_thread else object.__getattribute__(value, "__dict__"))
    if issubclass(type(value), torch.optim.Optimizer):
        return {
            name: part for name, part in found.items() if not name.startswith(_OPTIMIZER_MACHINERY) and name != "step"
        }
    if is_loader(value):
        found.pop("_iterator", None)
    return found


def set_part(owner: Any, name: Any, value: object) -> None:
    """Assign without running the owner's `__setattr__`."""
    if views.view_of(type(owner)):
        views.assign(owner, name, value)
    elif isinstance(owner, dict):
        (collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict).__setitem__(
            owner, name, value
        )
    elif isinstance(owner, types.FunctionType) and name in owner.__code__.co_freevars and owner.__closure__:
        owner.__closure__[owner.__code__.co_freevars.index(name)].cell_contents = value
    else:
        set_attribute(owner, name, value)


def set_attribute(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    elif name in _slots(type(owner)):  # type: ignore[arg-type]
        object.__setattr__(owner, name, value)
    else:
        vars(owner)[name] = value


def delete_attribute(owner: Any, name: str) -> None:
    if isinstance(owner, type):
        delattr(owner, name)
    elif name in _slots(type(owner)):  # type: ignore[arg-type]
        object.__delattr__(owner, name)
    else:
        groups = _MODULE_PARTS if isinstance(owner, nn.Module) else ()
        for holder in (vars(owner), *(vars(owner)[group] for group in groups)):
            if name in holder:
                del holder[name]


def refill(live: Any, items: list[Any]) -> None:
    base: Any = next(base for base in (list, set, collections.deque) if isinstance(live, base))
    base.clear(live)
    (set.update if base is set else base.extend)(live, items)


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> frozenset[str]:
    found = {step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    return frozenset(found.union(*(global_names(c) for c in code.co_consts if isinstance(c, types.CodeType))))


def functions_of(value: object) -> Iterator[types.FunctionType]:
    """The user's functions that a function or class stands for."""
    members = [value]
    if isinstance(value, type):
        members = [member for base in value.__mro__ if is_user_class(base) for member in vars(base).values()]
    for member in members:
        function = member.fget if isinstance(member, property) else member
        for _ in range(10):
            if isinstance(function, types.FunctionType) and is_user_file(function.__code__.co_filename):
                yield function
            if not isinstance(function, types.FunctionType | staticmethod | classmethod):
                break
            function = getattr(function, "__wrapped__", None)


def _code_parts(value: Any) -> dict[str, Any]:
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if isinstance(value, _BOUND) and kind_of(value.__self__) not in (Kind.CODE, Kind.SCALAR, Kind.OPAQUE):
        return {"<self>": value.__self__}  # as in `record = history.append`
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.ModuleType):
        is_users = value.__name__ != "__main__" and is_user_module(value.__name__)
        if not is_users:
            return {}
        # For what they keep in attributes, and so that an edit to one is noticed.
        own = {name: one for name, one in list(vars(value).items()) if isinstance(one, type | types.FunctionType)}
        code = {f"<code {name}>": one for name, one in own.items() if one.__module__ == value.__name__}
        return _data_among(vars(value)) | code
    found = _data_among(vars(value)) if isinstance(value, type) and is_user_class(value) else {}
    if isinstance(value, types.FunctionType) and may_keep_state(value):
        found = _data_among(vars(value))
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        found |= {
            f"<default {place}>": part
            for place, part in enumerate(defaults)
            if kind_of(part) not in (Kind.SCALAR, Kind.VALUE)
        }
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
    for function in functions_of(value):
        if function.__module__ != "__main__" and function.__module__ in sys.modules:
            found[f"<{function.__module__}>"] = sys.modules[function.__module__]
    return found


def may_keep_state(function: types.FunctionType) -> bool:
    """The user's, or a closure that a library made to order. One that only wraps another is the same each time."""
    if is_user_file(function.__code__.co_filename):
        return True
    is_made = "<locals>" in function.__code__.co_qualname and "__wrapped__" not in vars(function)
    return is_made and not stateless.is_plumbing(str(function.__globals__.get("__name__")))


def _data_among(members: Any) -> dict[str, Any]:
    named = list(members.items())
    return {name: part for name, part in named if not name.startswith(("__", "_abc_")) and _is_data(part)}


def _is_data(member: Any) -> bool:
    """Of a class, function or Python module. A callable counts if it is bound to something."""
    if isinstance(member, types.FunctionType):
        return bool({*member.__code__.co_freevars} - {"__class__"}) and may_keep_state(member)
    if isinstance(member, types.MethodType | functools.partial):
        return True
    if type(member) is types.ModuleType:
        return is_user_module(member.__name__)
    if isinstance(member, _BOUND):
        return bool(_code_parts(member))
    return kind_of(member) is not Kind.CODE and not hasattr(type(member), "__get__")


def _without_machinery(found: dict[str, Any]) -> dict[str, Any]:
    def is_state(part: Any, depth: int) -> bool:
        kind = kind_of(part)
        if kind in (Kind.SEQUENCE, Kind.MAPPING):
            return depth > 2 or all(
                is_state(item, depth + 1) for item in itertools.islice(parts(part, kind).values(), 20)
            )
        return kind not in (Kind.CODE, Kind.OPAQUE, Kind.ITERATOR, Kind.IGNORED)

    return {
        name: part
        for name, part in found.items()
        if is_state(part, 0) and name not in ("__stored_args__", "gradient_state", "start_epoch")
    }


def _belongs_to_torch(value: object) -> bool:
    return kind_of(value) in (Kind.MODULE, Kind.WRAPPER, Kind.RANDOM) or is_tunable(value) or is_loader(value)


@functools.lru_cache(maxsize=2048)
def _slots(cls: type) -> tuple[str, ...]:
    declared = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return tuple(n for base in declared for n, m in vars(base).items() if isinstance(m, types.MemberDescriptorType))
