"""Questions about a value that run none of its code. A lazy proxy takes even a look at its `__class__` for a use."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch

__all__ = ["has", "is_a", "needs_grad", "own_attributes"]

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


def own_attributes(value: object) -> Any:
    """Its `__dict__`, or an empty one."""
    return vars(value) if type(value).__dictoffset__ else {}
