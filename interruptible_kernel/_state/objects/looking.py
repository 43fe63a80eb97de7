"""Questions about a value that run none of its code. A lazy proxy takes even a look at its `__class__` for a use."""

from __future__ import annotations

import inspect
import threading
from typing import TYPE_CHECKING, Any

import torch

__all__ = ["has", "has_a_dict", "is_a", "needs_grad", "own_attributes"]

if TYPE_CHECKING:
    from builtins import isinstance as is_a
else:

    def is_a(value, classes):
        """Like `isinstance`. Whether a tensor is a `Parameter` may depend on more than its class."""
        cls = type(value)
        return issubclass(cls, classes) or (issubclass(cls, torch.Tensor) and isinstance(value, classes))


def has(value: object, name: str) -> bool:
    return inspect.getattr_static(value, name, has) is not has


def needs_grad(value: object) -> bool:
    return is_a(value, torch.Tensor) and value.requires_grad


def has_a_dict(value: object) -> bool:
    return bool(type(value).__dictoffset__) or issubclass(type(value), threading.local)


def own_attributes(value: object) -> Any:
    """Its `__dict__`, or an empty one."""
    return vars(value) if has_a_dict(value) else {}
