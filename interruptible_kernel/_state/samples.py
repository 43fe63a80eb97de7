"""Tells data from other state: lists of samples, row numbers, long texts and memory maps."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from . import fingerprint
from .checksum import mapping_of
from .objects import kinds, members
from .objects.kinds import Kind
from .objects.looking import is_a, needs_grad

SMALL = 64 * 1024  # bytes; unchanged data up to this size is stored anyway, in case the set-up drew it by chance
_SAMPLED = 1000  # numbers; a wrong guess only stores a list that a checksum could have stood for


def storage_address(tensor: torch.Tensor) -> int:
    """0 for a tensor with no memory of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError, ValueError):
        return 0


def is_mapped(value: object) -> bool:
    return kinds.kind_of(value) is Kind.ARRAY and mapping_of(value) is not None


def is_bulk(value: Any, kind: Kind) -> bool:
    """A container of samples, which is treated as one piece of data."""
    if kind not in (Kind.SEQUENCE, Kind.MAPPING) or len(value) < (1000 if kind is Kind.MAPPING else 32):
        return False
    sample = list(itertools.islice(dict.values(value) if kind is Kind.MAPPING else value, 4))
    sizes = [_sample_size(item, 0) for item in sample]
    return None not in sizes and sum(filter(None, sizes)) * len(value) > SMALL * len(sample)


def _sample_size(item: object, depth: int) -> int | None:
    kind = kinds.kind_of(item)
    if kind in (Kind.SCALAR, Kind.VALUE, Kind.ARRAY, Kind.TENSOR):
        is_weights = is_a(item, torch.nn.Parameter) or needs_grad(item)
        return None if is_weights else fingerprint.byte_count(item)
    if kind is Kind.OPAQUE:
        return 1024
    if (
        kind not in (Kind.SEQUENCE, Kind.MAPPING, Kind.INSTANCE, Kind.IGNORED)
        or depth > 3
        or kinds.is_optimizer_or_scheduler(item)
    ):
        return None
    children, count = members.first_parts(item, kind, 8)
    sizes = [_sample_size(child, depth + 1) for child in children]
    return None if None in sizes else 32 + sum(filter(None, sizes)) * count // max(1, len(sizes))


def is_flat_record(value: Any) -> bool:
    """As a row of a history is. A search for models or optimizers need not look inside."""
    cls = type(value)
    return cls in (dict, tuple, list) and kinds.are_scalars(value.values() if cls is dict else value)


def is_long_text(value: object) -> bool:
    return is_a(value, str | bytes) and len(value) > SMALL


def is_index(value: Any) -> bool:
    """Row numbers or a mask: a split, which is stored whatever its size, since chance may have drawn it."""
    if is_a(value, list | tuple):
        sample = [*value[:_SAMPLED], *value[_SAMPLED :: len(value) // _SAMPLED + 1]]
        return all(issubclass(kind, int) for kind in set(map(type, sample))) and len(set(sample)) == len(sample)
    if kinds.kind_of(value) not in (Kind.TENSOR, Kind.ARRAY):
        return False
    name = str(value.dtype)
    if value.ndim != 1 or not ("int" in name or "bool" in name):
        return False
    if "bool" in name or len(value) == 0:
        return True
    start = value[:_SAMPLED].tolist()
    return len(set(start)) == len(start) and start != list(range(len(start)))
