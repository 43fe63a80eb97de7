"""What an object holds, how that has changed since it was stamped, and how to change another process's copy alike."""

from __future__ import annotations

import collections
import functools
import gc
import math
import operator
import sys
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ... import _log, _text
from ..._owner import is_user_class, is_user_file, is_user_module
from ..._state.checksum import checksum
from ..._state.object_registry import native_checksum
from ..._state.objects import kinds, members, randomness, set_order, sharded, user_code
from ..._state.objects.kinds import SCALARS, Kind
from ..._state.samples import is_bulk
from ..._state.walk import Walk

_KEYED = (Kind.MAPPING, Kind.MODULE, Kind.INSTANCE, Kind.PROTOCOL, Kind.CODE, Kind.ITERATOR)
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_FIXED = (types.CodeType, property, staticmethod, classmethod)
_ABSENT: Any = object()


class _TransferWalk(Walk):
    """Also reaches what a checkpoint makes again by itself: wrappers, a module's own tables, and tables of hooks."""

    max_depth = math.inf

    def resolved(self, value: object) -> object:
        return value

    def extras(self, value: object, kind: Kind) -> Mapping[str, object]:
        return {**super().extras(value, kind), **hook_tables(value)} if isinstance(value, torch.Tensor) else {}

    def parts(self, value: object, kind: Kind) -> Mapping[object, object]:
        if kind is Kind.WRAPPER:
            return {"<inner>": kinds.unwrapped(value)}
        found = (_parts(value, kind) if kind in _KEYED else {}) | members.parts(value, kind)
        if is_user_class(cls := sharded.own_class(value)):
            found["__class__"] = cls
        return found


def walk(names: Iterable[str], namespace: dict[str, object]) -> dict[str, object]:
    """Each object under those variables that can change, by its path."""

    def is_fixed(value: object) -> bool:
        return kinds.kind_of(value) in (Kind.SCALAR, Kind.VALUE) or isinstance(value, _FIXED) or value is namespace

    roots = {name: namespace[name] for name in names if name in namespace}
    return {visit.path: visit.value for visit in _TransferWalk(namespace, skip=is_fixed).under(roots)}


def is_sealed(value: object) -> bool:
    """Whether it can change, and yet cannot be changed from outside."""
    kind = kinds.kind_of(value)
    return kind in (Kind.OPAQUE, Kind.IGNORED) or (kind is Kind.ITERATOR and not is_user_class(type(value)))


def flush_files(values: Iterable[Any], depth: int = 3) -> None:
    """Also those behind a csv writer or a bound `write`; and a SummaryWriter's."""
    for value in values:
        kind = kinds.kind_of(value)
        if kind in (Kind.FILE, Kind.IGNORED) and hasattr(type(value), "flush"):
            try:
                value.flush()
            except OSError as error:
                print(f"A file that the cell has open could not be written: {_text.cause(error)}.", file=sys.stderr)
            except Exception:
                _log.ignored("flushing a closed file")
        elif depth and isinstance(value, types.BuiltinMethodType):
            flush_files([value.__self__], depth - 1)
        elif depth and type(value).__module__ in ("csv", "_csv"):
            flush_files([*gc.get_referents(value), getattr(value, "writer", None)], depth - 1)


def stamp(value: Any) -> Any:
    kind = kinds.kind_of(value)
    if kind is Kind.TENSOR:
        if kinds.is_lazy(value):
            return None
        version = 0 if value.is_inference() else value._version
        return version, value.device, value.requires_grad, _checksum(value)
    if kind in (Kind.ARRAY, Kind.TABLE):
        return _checksum(value)
    if kind is Kind.RANDOM:
        return randomness.state_of(value)
    if kind is Kind.OPAQUE:
        return native_checksum(value)
    if kind is Kind.SEQUENCE or kind in _KEYED:
        held = list(value) if kind is Kind.SEQUENCE else _parts(value, kind)
        return held, _checksum(value) if is_bulk(value, kind) else 0
    return None


def _checksum(value: object) -> object:
    """What cannot be read counts as changed."""
    total = checksum(value)
    return object() if total is None else total


def change(value: Any, before: Any, resent: Collection[int] = ()) -> object:
    """None for no change. With no stamp, all that it holds. A part whose id is in `resent` counts as new."""
    kind = kinds.kind_of(value)
    if is_sealed(value) or isinstance(value, tuple | frozenset) or (now := stamp(value)) is None:
        return None
    if kind is Kind.TENSOR:
        grad = value.grad if value.is_leaf else None
        return (
            None
            if now == before
            else (value.detach(), value.requires_grad, grad, hook_tables(value), members.extras(value, kind))
        )
    if kind in (Kind.ARRAY, Kind.TABLE, Kind.RANDOM):
        return None if now == before else now if kind is Kind.RANDOM else value.copy()

    def is_same(old: object, new: object) -> bool:
        return id(new) not in resent and (
            old is new or (type(old) is type(new) and type(new) in SCALARS and old == new)
        )

    new, old = now[0], before[0] if before and before[1] == now[1] else None
    if kind is Kind.SEQUENCE:
        if old is None or len(new) < len(old) or not all(map(is_same, old, new)):
            return new, False, set_order.layout_of(value)
        # Only what was added, so that a rank's own items stay its own.
        return (new[len(old) :], True, set_order.layout_of(value)) if len(new) > len(old) else None
    if old is None or (kind is Kind.MAPPING and (len(new) < len(old) or not all(map(is_same, old, new)))):
        return new, None
    news = {key: part for key, part in new.items() if not is_same(old.get(key, _ABSENT), part)}
    return (news, gone) if (gone := [key for key in old if key not in new]) or news else None


def apply(value: Any, changed: Any, is_missing: Any) -> None:
    """A part that `is_missing` leaves the copy's own in its place."""
    kind = kinds.kind_of(value)
    if kind is Kind.TENSOR:
        _apply_to_tensor(value, *changed[:4]) if not is_missing(changed[0]) else None
        vars(value).update({name: part for name, part in changed[4].items() if not is_missing(part)})
    elif kind is Kind.ARRAY:
        if value.shape != changed.shape:
            value.resize(changed.shape)  # in place, to as many items
        value[...] = changed
    elif kind is Kind.TABLE:
        value.__init__(changed)
    elif kind is Kind.RANDOM:
        randomness.set_state(value, changed)
    elif kind is Kind.SEQUENCE:
        members.refill(value, [*value, *changed[0]] if changed[1] else changed[0], changed[2])
    else:
        _apply_by_key(value, kind, changed[0], changed[1], is_missing)


def hook_tables(tensor: torch.Tensor) -> dict[str, object]:
    """The tables themselves, since a hook's handle refers to its table."""
    return {name: table for name in _HOOK_TABLES if (table := getattr(tensor, name)) is not None}


def set_gradient_and_hooks(tensor: torch.Tensor, grad: object, hooks: dict[str, object]) -> None:
    tensor.grad = grad if isinstance(grad, torch.Tensor) else None
    for name, table in hooks.items():
        if getattr(tensor, name) is None and tensor.requires_grad:
            setattr(tensor, name, table)


def attributes_of_module(module: torch.nn.Module, *, alone: bool = False) -> dict[str, object]:
    """Without FSDP2's own. A module that is sent `alone` has no copy to change, and so takes its hooks along."""
    found = {name: part for name, part in vars(module).items() if not sharded.is_bookkeeping(name)}
    for name in [name for name, part in found.items() if alone and name.endswith("_hooks") and isinstance(part, dict)]:
        found[name] = collections.OrderedDict(_parts(found[name], Kind.MAPPING))
    return found


def _parts(value: Any, kind: Kind) -> dict[Any, object]:
    if kind is Kind.MODULE:
        return attributes_of_module(value)
    if kind is Kind.MAPPING:
        items = (
            collections.OrderedDict.items(value) if isinstance(value, collections.OrderedDict) else dict.items(value)
        )
        return {key: part for key, part in items if not (type(key) is int and sharded.is_machinery(part))}
    found: Mapping[str, object] = members.attributes(value) if kind is Kind.PROTOCOL else members.parts(value, kind)
    if isinstance(value, types.FunctionType) and is_user_file(value.__code__.co_filename):
        found = {**found, "__code__": value.__code__}  # %autoreload replaces it
    elif is_user_class(value) if isinstance(value, type) else kind is Kind.CODE and is_users_module(value):
        found = {**found, **{name: part for name, part in vars(value).items() if _is_users_code(part)}}
    is_assignable = not isinstance(value, types.MethodType | functools.partial)
    return {name: part for name, part in found.items() if is_assignable and not str(name).startswith("<")}


def is_users_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__ != "__main__" and is_user_module(value.__name__)


def _is_users_code(part: object) -> bool:
    return isinstance(part, _FIXED) or (
        isinstance(part, types.FunctionType | type) and any(user_code.functions_of(part))
    )


def _apply_by_key(value: Any, kind: Kind, news: dict[object, object], gone: list[Any] | None, is_missing: Any) -> None:
    if kind is Kind.MAPPING:
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        news = {key: dict.get(value, key, part) if is_missing(part) else part for key, part in news.items()}
        if gone is None:
            base.clear(value)
    for key, part in news.items():
        if kind is Kind.CODE and key == "__code__":
            value.__code__ = part
        elif kind is Kind.MAPPING or not is_missing(part):
            members.set_part(value, key, part)
    for key in gone or ():
        with _log.ignoring((KeyError, TypeError, AttributeError), "deleting an attribute that is not there"):
            delattr(value, key) if isinstance(value, type) else operator.delitem(vars(value), key)


def _apply_to_tensor(tensor: Any, data: torch.Tensor, learns: bool, grad: object, hooks: dict[str, Any]) -> None:
    if kinds.is_lazy(tensor):
        tensor.materialize(data.shape)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if sharded.is_sharded(tensor):
            sharded.local(tensor).copy_(sharded.cut(data, sharded.box(tensor)))
            return
        fits = (tensor.shape, tensor.dtype, tensor.device) == (data.shape, data.dtype, data.device)
        if fits and not (tensor.layout is torch.strided and 0 in tensor.stride()):
            tensor.copy_(data)
        else:
            tensor.data = data
    if tensor.is_leaf and not tensor.is_inference():
        tensor.requires_grad_(learns)
        set_gradient_and_hooks(tensor, grad, hooks)
