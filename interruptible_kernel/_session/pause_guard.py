"""Keeps a paused run apart from the cells that run meanwhile.

They share the random state, the modules' modes and the loop's own variables, so one `model.eval()` or
`for x, y in val_loader` would change the result. All that is put back. A new learning rate or new weights
can only be meant, and stay.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from .._data.rng import RandomState
from .._state import fingerprint
from .._state.object_registry import ObjectRegistry
from .._state.objects import kinds, sharded
from .._state.objects.kinds import Kind
from .._state.settings import settings_among

LOST = "Gradients or buffers were changed during the pause, and were too large to keep a copy of."
_LEARNING_RATE = re.compile(r"(.*_)?(lr|learning_rate)(_.*)?", re.I)
_MOST_COPIED = 2**28  # bytes of gradients and buffers
_ABSENT: Any = object()


def is_put_back(name: str, own: frozenset[str]) -> bool:
    return name in own and not _LEARNING_RATE.fullmatch(name)


class PauseGuard:
    """A copy of what other cells are likely to disturb, made as a pause begins."""

    def __init__(
        self, roots: Mapping[str, object], own: frozenset[str], registry: ObjectRegistry, rng: RandomState
    ) -> None:
        self._namespace, self._rng, self._own = registry.namespace, rng, own
        self._bindings = {name: value for name, value in roots.items() if self._namespace.get(name, _ABSENT) is value}
        reachable = list(registry.reachable(roots))
        self._modes = [(value, value.training) for value, kind, _, _ in reachable if kind is Kind.MODULE]
        self._optimizers = [value for value, _, _, _ in reachable if isinstance(value, torch.optim.Optimizer)]
        self._settings = self._optimizer_settings()
        self._random = rng.capture()
        self._weights = [
            (v, v._version) for v, kind, _, _ in reachable if kind is Kind.TENSOR and v.requires_grad and v.is_leaf
        ]
        buffers = [buffer for module, _ in self._modes for buffer in module.buffers(recurse=False)]
        grads = [weight.grad for weight, _ in self._weights if weight.grad is not None]
        can_copy = sum(map(fingerprint.byte_count, buffers + grads)) <= _MOST_COPIED

        def kept(tensor: torch.Tensor | None) -> tuple[Any, Any, int]:
            copied = sharded.local(tensor).detach().to("cpu", copy=True) if tensor is not None and can_copy else None
            return tensor, copied, 0 if tensor is None or tensor.is_inference() else tensor._version

        self._buffers = [
            kept(buffer) for buffer in buffers if not kinds.unwrapped(buffer).is_meta and not buffer.is_inference()
        ]
        self._grads = [kept(weight.grad) for weight, _ in self._weights]

    def rebound(self) -> list[str]:
        return [name for name, value in self._bindings.items() if self._namespace.get(name, _ABSENT) is not value]

    def is_tuned(self) -> bool:
        """Whether the user has changed a setting, and nothing that would spoil another checkpoint."""
        is_safe = all(
            name in self._own or kinds.kind_of(self._bindings[name]) is Kind.SCALAR for name in self.rebound()
        )
        return is_safe and self._optimizer_settings() != self._settings

    def release(self) -> list[str]:
        """Put the run's state back. Return what could not be, or was left changed on purpose."""
        for name in self.rebound():
            if is_put_back(name, self._own):
                self._namespace[name] = self._bindings[name]
        for module, was_training in self._modes:
            module.training = was_training
        self._rng.restore(self._random)
        if any(weight._version != version for weight, version in self._weights):
            return ["The weights were changed during the pause; the run goes on from the new ones."]
        lost = False
        with torch.no_grad():
            for (weight, _), (grad, _, _) in zip(self._weights, self._grads, strict=True):
                if weight.grad is not grad and (grad is None or grad.device == weight.device):
                    weight.grad = grad
            for tensor, copied, version in self._buffers + self._grads:
                if copied is None:
                    lost |= tensor is not None and tensor._version != version
                elif tensor.layout is not torch.strided or not torch.equal(sharded.local(tensor).cpu(), copied):
                    sharded.local(tensor).copy_(copied)
        return [LOST] * lost

    def _optimizer_settings(self) -> list[dict[str, Any]]:
        return [settings_among(group) for optimizer in self._optimizers for group in optimizer.param_groups]
