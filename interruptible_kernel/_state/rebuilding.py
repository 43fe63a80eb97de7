"""Which objects a checkpoint can make again by itself, and which need the statement that made them."""

from __future__ import annotations

import inspect

import torch

from .._owner import is_user_class
from .objects import kinds, user_code, views
from .objects.kinds import Kind
from .objects.looking import is_a
from .samples import is_mapped


def is_irreplaceable(value: object, kind: Kind) -> bool:
    if kind is Kind.CODE:
        return "<" in getattr(value, "__qualname__", "") or (
            inspect.isfunction(value) and any(user_code.functions_of(value))
        )
    if kind is Kind.INSTANCE:
        is_plain = can_be_rebuilt(type(value)) and not kinds.has_native_state(value)
        return not is_plain and type(value) is not views.Attributes
    return kind in (Kind.MODULE, Kind.PROTOCOL, Kind.ITERATOR, Kind.OPAQUE, Kind.FILE) or is_mapped(value)


def can_be_rebuilt(cls: type) -> bool:
    """The classes of which a checkpoint may ask for an instance. None of their code runs to make it."""
    if not is_a(cls, type):
        return False
    if views.view_of(cls) or views.is_from_a_framework(cls):
        is_own = is_user_class(cls) or issubclass(cls, torch.nn.Module | dict)
        return cls.__name__ in views.RECORDS or (is_own and not views.view_of(cls))
    # A library's finalizer may delete the file, or end the process, that the saved attributes name.
    return is_user_class(cls) or not hasattr(cls, "__del__")
