"""Accelerate. The loop is the user's own, so all that is needed is to know which of the Accelerator is state."""

from __future__ import annotations

from types import ModuleType

from .._state.objects.views import Attributes
from .protocol import Replacement, View

NEEDS = "Accelerator.accumulate"


def views(module: ModuleType) -> dict[type, View]:
    return {module.Accelerator: lambda accelerator: Attributes(accelerator, "step scaler sync_gradients").parts()}


def patches(module: ModuleType) -> dict[tuple[type, str], Replacement]:
    return {}
