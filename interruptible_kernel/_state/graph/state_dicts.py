"""The `["objects"]` of a checkpoint: state_dicts that open without this package."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from ... import _text
from ..objects import kinds, members, sharded, views
from ..objects.kinds import SCALARS, Kind
from ..objects.looking import is_a
from ..samples import is_flat_record, storage_address
from .graph import plain_tensor

_MOST_RECORDS = 4096


def state_dicts(
    variables: Mapping[str, object], weights: list[torch.Tensor], skipped: list[object], gaps: list[str]
) -> dict[str, object]:
    """By variable, or by path for one inside a container or object, in forms that `weights_only` accepts."""
    found, paths = {}, dict(stateful(variables))
    saved = {_place(weight) for weight in weights if weight.layout is torch.strided}
    frozen = {_place(value) for value in skipped if is_a(value, torch.nn.Parameter)}
    for path, value in paths.items():
        if is_a(value, torch.Tensor):
            if sharded.is_sharded(value) or (value.layout is torch.strided and _place(sharded.local(value)) in saved):
                found[path] = _plain(value, 0)
            continue
        try:
            state = _state_dict(value)
            if kinds.kind_of(value) is Kind.PROTOCOL and _holds_many_records(state, 0):
                continue
            for key in (
                [key for key, part in state.items() if torch.is_tensor(part) and _place(part) in frozen]
                if frozen
                else ()
            ):
                del state[key]
            found[path] = _plain(state, 0)
        except Exception as error:
            gaps.append(
                f'`{path}` is not in the checkpoint\'s `["objects"]`: its state_dict() raised {_text.cause(error)}.'
            )
    return found


def _holds_many_records(state: Any, depth: int) -> bool:
    """As a replay buffer's does. A tensor for each small array would take minutes to write and to read."""
    if not is_a(state, list | tuple | collections.deque | dict) or depth > 3:
        return False
    parts = dict.values(state) if is_a(state, dict) else state
    if len(parts) < _MOST_RECORDS:
        return any(_holds_many_records(part, depth + 1) for part in parts)
    # Many weights are no records, and neither are an optimizer's dicts for them.
    usual = (*SCALARS, torch.Tensor, *[dict] * is_a(state, dict))
    return not all(issubclass(cls, usual) for cls in set(map(type, parts)))


def _place(tensor: torch.Tensor) -> object:
    """On a device, `data_ptr()` need not tell tensors apart."""
    return tensor.data_ptr() if tensor.is_cpu else (storage_address(tensor), tensor.storage_offset())


def leaves(state: object, path: str) -> Iterator[tuple[str, Any]]:
    """What a state_dict holds, by dotted key. A reference to a sharded tensor counts as one thing."""
    if is_a(state, dict | list | tuple) and not _is_reference(state):
        for key, part in state.items() if is_a(state, dict) else enumerate(state):
            yield from leaves(part, f"{path}.{key}")
    else:
        yield path, state


def has_shards(state: object) -> bool:
    return any(_is_reference(part) for _, part in leaves(state, ""))


def name_shards(objects: dict[str, Any], saved: Collection[tuple[object, ...]]) -> dict[tuple[object, ...], str]:
    """Put a name in place of each sharded tensor. An object with one that is not saved is left out."""
    names: dict[tuple[object, ...], str] = {}
    for name, state in list(objects.items()) if "torch.distributed.tensor" in sys.modules else ():
        found = [
            (path, part, sharded.identity(part[sharded.REFERENCE]))
            for path, part in leaves(state, name)
            if _is_reference(part)
        ]
        if not all(identity in saved for _, _, identity in found):
            del objects[name]
            continue
        for path, part, identity in found:
            part[sharded.REFERENCE] = names.setdefault(identity, path)
    return names


def with_shards(state: Any, read: Callable[[str], torch.Tensor]) -> object:
    if _is_reference(state):
        return read(state[sharded.REFERENCE])
    if is_a(state, dict):
        state.update({key: with_shards(part, read) for key, part in state.items()})
    return type(state)(with_shards(part, read) for part in state) if is_a(state, list | tuple) else state


def _is_reference(part: object) -> bool:
    return type(part) is dict and sharded.REFERENCE in part


def stateful(variables: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """Each model, optimizer, weight and the like, by every variable that names it or by its first path."""
    pending = collections.deque((name, value, 0) for name, value in variables.items())
    met: set[int] = set()
    while pending:
        path, value, depth = pending.popleft()
        value = kinds.unwrapped(value)
        kind = kinds.kind_of(value)
        if (depth and id(value) in met) or is_a(value, views.External):
            continue
        met.add(id(value))
        if (
            is_a(value, torch.nn.Module)
            or kinds.is_optimizer_or_scheduler(value)
            or (kind is Kind.PROTOCOL and "Progress" not in type(value).__name__)
        ) or (kind is Kind.TENSOR and value.requires_grad and value.is_leaf):
            yield path, value
        elif kind in (Kind.SEQUENCE, Kind.MAPPING) and depth < 3 and len(value) <= 1000:
            pending += [
                (f"{path}[{key!r}]", part, depth + 1)
                for key, part in members.parts(value, kind).items()
                if type(key) in SCALARS and not (type(part) in SCALARS or is_flat_record(part))
            ]
        if (
            kind in (Kind.INSTANCE, Kind.PROTOCOL)
            and depth < 3
            and not is_a(value, torch.nn.Module)
            and not kinds.is_optimizer_or_scheduler(value)
        ):
            pending += [(f"{path}.{name}", part, depth + 1) for name, part in members.parts(value, kind).items()]


def _state_dict(value: Any) -> Any:
    state = value.state_dict()
    if not is_a(value, torch.nn.Module):
        return state
    # Deepest first, so that each prefix still matches when its turn comes.
    for name, module in reversed(list(value.named_modules())):
        if kinds.kind_of(module) is Kind.WRAPPER:
            prefix = f"{name}.{next(iter(module._modules))}."
            state = {f"{name}.{k[len(prefix) :]}" if k.startswith(prefix) else k: v for k, v in state.items()}
    return state


def _plain(value: Any, depth: int) -> Any:
    if type(value) in SCALARS:
        return value
    kind = kinds.kind_of(value) if depth < 20 else Kind.OPAQUE
    if kind is Kind.TENSOR and sharded.is_sharded(value):
        return {sharded.REFERENCE: value}
    if kind is Kind.TENSOR:
        return None if kinds.is_lazy(value) or value.is_meta else plain_tensor(value)
    if kind is Kind.MAPPING:
        plain = {key if type(key) in SCALARS else str(key): _plain(item, depth + 1) for key, item in value.items()}
        if hasattr(value, "_metadata"):  # the versions that load_state_dict() goes by
            plain = collections.OrderedDict(plain)
            plain._metadata = _plain(value._metadata, depth + 1)  # type: ignore[attr-defined]
        return plain
    if kind is Kind.SEQUENCE:
        items = value if kinds.are_scalars(value) else (_plain(item, depth + 1) for item in value)
        return (tuple if is_a(value, tuple) else list)(items)
    if kind is Kind.ARRAY and value.dtype.kind in "biufc":
        return torch.tensor(value.copy())
    return _plain(value.item(), depth + 1) if kind is Kind.VALUE and hasattr(value, "item") else None
