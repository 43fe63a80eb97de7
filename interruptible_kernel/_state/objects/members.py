"""What an object of each kind holds, and how to change that without running any of its code."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import itertools
import sys
import threading
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..._owner import is_user_class, is_user_module
from . import hooks, set_order, sharded, views
from .kinds import (
    BOUND_BUILTINS,
    Kind,
    are_scalars,
    is_loader,
    is_optimizer_or_scheduler,
    kind_of,
    slots_of,
    wraps_an_optimizer,
)
from .looking import is_a, own_attributes
from .user_code import caches_of, functions_of, may_keep_state

_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_MODULE_MACHINERY = frozenset({*vars(nn.Module()), "_compiled_call_impl", "_c", "_flat_weight_refs"} - {"training"})
_MODULE_MACHINERY |= {"_metric_attributes"}  # Lightning's, which holds ids
_OPTIMIZER_MACHINERY = ("_optimizer_", "_zero_grad_", "_warned_")
_FRAMEWORK_MACHINERY = frozenset({"__stored_args__", "gradient_state", "start_epoch"})
_WITHOUT_ATTRIBUTES = frozenset({list, tuple, set, frozenset, dict, collections.deque, collections.defaultdict})


def parts(value: Any, kind: Kind) -> dict[Any, object]:
    """What the object holds, by index, key or attribute."""
    match kind:
        case Kind.SEQUENCE:
            return dict(enumerate(value))
        case Kind.MAPPING:
            is_ordered = is_a(value, collections.OrderedDict)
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
            if views.is_from_a_framework(type(value)):
                return _without_machinery(found) | _of_a_subclass(value)
            return found | _hooks(value)
        case Kind.PROTOCOL if wraps_an_optimizer(type(value)) or views.is_from_a_framework(type(value)):
            # What its own state_dict() cannot bring back: modes, gradients, and the order of the data.
            found = {name: part for name, part in attributes(value).items() if _belongs_to_torch(part)}
            return found | _of_a_subclass(value)
        case Kind.PROTOCOL:
            return attributes(value)  # a state_dict() often leaves out a counter
        case Kind.ITERATOR:
            return {} if is_a(value, torch.utils.data.dataloader._BaseDataLoaderIter) else attributes(value)
        case Kind.IGNORED:
            return _state_of_an_output(value)
        case Kind.CODE:
            return _code_parts(value)
    return {}


def first_parts(value: Any, kind: Kind, count: int) -> tuple[list[object], int]:
    """A few of its parts, and the number of all. It takes no longer for a long list."""
    every = value if kind is Kind.SEQUENCE else dict.values(value if kind is Kind.MAPPING else parts(value, kind))
    return list(itertools.islice(every, count)), len(every)


def extras(value: object, kind: Kind) -> dict[str, object]:
    """The attributes of a tensor, array or container."""
    cls = type(value)
    if kind is Kind.TENSOR:
        own = {} if sharded.is_distributed(value) else vars(value)
        return {name: part for name, part in own.items() if not sharded.is_bookkeeping(name)} if own else {}
    is_numpys = kind is Kind.ARRAY and cls.__module__ == "numpy"
    if cls in _WITHOUT_ATTRIBUTES or is_numpys or own_attributes(value) is value:
        return {}
    has_some = kind in (Kind.SEQUENCE, Kind.MAPPING) or (kind is Kind.ARRAY and is_user_class(cls))
    return attributes(value) if has_some else {}


def table_parts(table: Any) -> dict[str, object]:
    columns = [table.iloc[:, place] for place in range(table.shape[1])] if table.ndim == 2 else [table]
    index = getattr(table, "index", None)
    return {
        "labels": list(table.columns) if table.ndim == 2 else [table.name],
        "columns": [column.to_numpy() for column in columns],
        "dtypes": [_dtype_of(column.dtype) for column in columns],
        "index": None if index is None else (index.to_numpy(), list(index.names)),
    }


def _dtype_of(dtype: Any) -> object:
    return [dtype.categories.to_numpy(), dtype.ordered] if str(dtype) == "category" else str(dtype)


def _hooks(value: object) -> dict[str, object]:
    """For the state that they keep. A name in angle brackets is never assigned."""
    return {f"<hook {place}>": hook.function for place, hook in enumerate(hooks.of(value))}


def _state_of_an_output(value: object) -> dict[str, object]:
    """What the user's subclass has added, and the count of a bar that is advanced by hand."""
    cls = type(value)
    names = {"n"} if cls.__name__.startswith("tqdm") and vars(value).get("iterable") is None else set()
    if is_user_class(cls):
        steps = (step for function in functions_of(cls) for step in dis.get_instructions(function))
        names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {name: part for name, part in attributes(value).items() if name in names} if names else {}


def attributes(value: object) -> dict[str, Any]:
    found = {}
    for slot in slots_of(type(value)):  # type: ignore[arg-type]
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
    return {name: part for name, part in found.items() if not (type(part) is dict and is_a_modules(part))}


def is_a_modules(namespace: dict[object, object]) -> bool:
    """As `globals()` gives it. What is state in there is saved by its own name."""
    name = namespace.get("__name__")
    return type(name) is str and getattr(sys.modules.get(name), "__dict__", None) is namespace


def set_part(owner: object, name: Any, value: object) -> None:
    """Assign without running the owner's `__setattr__`."""
    if views.view_of(type(owner)):
        views.assign(owner, name, value)
    elif is_a(owner, dict):
        (collections.OrderedDict if is_a(owner, collections.OrderedDict) else dict).__setitem__(owner, name, value)
    elif is_a(owner, types.FunctionType) and name in owner.__code__.co_freevars and owner.__closure__:
        owner.__closure__[owner.__code__.co_freevars.index(name)].cell_contents = value
    else:
        set_attribute(owner, name, value)


def set_attribute(owner: object, name: str, value: object) -> None:
    if is_a(owner, type):
        setattr(owner, name, value)
    elif name in slots_of(type(owner)):  # type: ignore[arg-type]
        object.__setattr__(owner, name, value)
    else:
        vars(owner)[name] = value


def delete_attribute(owner: object, name: str) -> None:
    if is_a(owner, type):
        delattr(owner, name)
    elif name in slots_of(type(owner)):  # type: ignore[arg-type]
        object.__delattr__(owner, name)
    else:
        groups = _MODULE_PARTS if is_a(owner, nn.Module) else ()
        for holder in (vars(owner), *(vars(owner)[group] for group in groups)):
            if name in holder:
                del holder[name]


def refill(live: Any, items: list[Any], layout: set_order.Layout | None = None) -> None:
    base: Any = next(base for base in (list, set, collections.deque) if is_a(live, base))
    # Refilling would change the order of a set that is right as it is.
    if not (base is set and are_scalars(items) and set.__eq__(live, set(items))):
        base.clear(live)
        (set.update if base is set else base.extend)(live, items)
    set_order.arrange(live, items, layout)


def _code_parts(value: object) -> dict[str, object]:
    if is_a(value, types.MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if is_a(value, BOUND_BUILTINS) and kind_of(value.__self__) not in (Kind.CODE, Kind.SCALAR, Kind.OPAQUE):
        return {"<self>": value.__self__}  # as in `record = history.append`
    if is_a(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if is_a(value, types.ModuleType):
        is_users = value.__name__ != "__main__" and is_user_module(value.__name__)
        if not is_users:
            return {}
        # For what they keep in attributes, and so that an edit to one is noticed.
        own = {name: one for name, one in list(vars(value).items()) if is_a(one, type | types.FunctionType)}
        code = {f"<code {name}>": one for name, one in own.items() if one.__module__ == value.__name__}
        return _data_among(vars(value)) | code
    found = _data_among(vars(value)) if is_a(value, type) and is_user_class(value) else {}
    if is_a(value, types.FunctionType) and may_keep_state(value):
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
    return found | {f"<cache {place}>": cache for place, cache in enumerate(caches_of(value))}


def _data_among(namespace: Mapping[str, object]) -> dict[str, object]:
    named = list(namespace.items())
    return {name: part for name, part in named if not name.startswith(("__", "_abc_")) and _is_data(part)}


def _is_data(member: object) -> bool:
    """Of a class, function or Python module. A callable counts if it is bound to something."""
    if is_a(member, types.FunctionType):
        return bool({*member.__code__.co_freevars} - {"__class__"}) and may_keep_state(member)
    if is_a(member, types.MethodType | functools.partial):
        return True
    if type(member) is types.ModuleType:
        return is_user_module(member.__name__)
    if is_a(member, BOUND_BUILTINS):
        return bool(_code_parts(member))
    return kind_of(member) is not Kind.CODE and not hasattr(type(member), "__get__")


def _of_a_subclass(value: object) -> dict[str, object]:
    return views.added(value, _FRAMEWORK_MACHINERY) if views.is_a_subclass(type(value)) else {}


def _without_machinery(found: dict[str, object]) -> dict[str, object]:
    def is_state(part: object, depth: int) -> bool:
        kind = kind_of(part)
        if kind in (Kind.SEQUENCE, Kind.MAPPING):
            return depth > 2 or all(
                is_state(item, depth + 1) for item in itertools.islice(parts(part, kind).values(), 20)
            )
        if is_a(part, types.FunctionType):
            return any(functions_of(part))  # the user's, as in a LambdaCallback, may keep state
        return kind not in (Kind.CODE, Kind.OPAQUE, Kind.ITERATOR, Kind.IGNORED)

    return {name: part for name, part in found.items() if is_state(part, 0) and name not in _FRAMEWORK_MACHINERY}


def _belongs_to_torch(value: object) -> bool:
    return (
        kind_of(value) in (Kind.MODULE, Kind.WRAPPER, Kind.RANDOM)
        or is_optimizer_or_scheduler(value)
        or is_loader(value)
    )
