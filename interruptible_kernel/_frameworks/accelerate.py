"""Accelerate. The loop is the user's own, so all that is needed is to know which of the Accelerator is state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._state.views import Attributes

NEEDS = "Accelerator.accumulate"


def views(module: Any) -> dict[type, Callable[[Any], dict[str, Any]]]:
    return {module.Accelerator: lambda accelerator: Attributes(accelerator, "step scaler sync_gradients").parts()}


def patches(module: Any) -> dict[tuple[type, str], Callable[..., Any]]:
    return {}
