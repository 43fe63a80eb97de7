"""Makes a checkpoint wait while the run holds a graph that a backward pass may still use.

Losses that are summed or listed over several batches are the usual case. A graph that nothing is going to use looks
the same, so the wait has an end: when the graph's own weights are updated, or after a few seconds.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable

import torch

from .._state.objects import autograd
from .._state.objects.looking import is_a

_LONGEST_WAIT = 5.0  # seconds


class PendingGraphs:
    """One wait at a time, over as many safe points as it takes."""

    def __init__(self) -> None:
        self._tensors: list[weakref.ref[torch.Tensor]] = []
        self._leaves: list[torch.Tensor] = []
        self._weights: list[torch.Tensor] = []
        self._stamps: tuple[object, object] = (None, None)
        self._since: float | None = None

    def must_wait(
        self, reachable: Callable[[], Iterable[object]], *, is_in_a_step_loop: bool, may_evaluate: bool
    ) -> bool:
        held = [tensor for reference in self._tensors if (tensor := reference()) is not None and _is_pending(tensor)]
        if not held:
            is_waiting = self._look(list(reachable()), may_evaluate)
        elif _stamp(self._leaves) != self._stamps[0]:
            is_waiting = False
        else:
            is_due = is_in_a_step_loop and _stamp(self._weights) == self._stamps[1]  # nothing has learnt yet
            is_waiting = is_due or time.monotonic() - (self._since or 0) < _LONGEST_WAIT
        if not is_waiting:
            for tensor in held:
                autograd.note_left_over(tensor)
            self.release()
        return is_waiting

    def release(self) -> None:
        self._tensors, self._leaves, self._weights, self._since = [], [], [], None

    def _look(self, values: list[object], may_evaluate: bool) -> bool:
        """A run that is never without a graph gets its checkpoint after one update."""
        pending = [value for value in values if is_a(value, torch.Tensor) and _is_pending(value)]
        is_evaluating = may_evaluate and torch.is_grad_enabled() and any(map(_is_in_eval_mode, values))
        if not pending or is_evaluating or (self._since and _stamp(self._weights) != self._stamps[1]):
            return False
        if self._since and time.monotonic() - self._since > _LONGEST_WAIT:
            return False
        self._tensors, self._leaves = list(map(weakref.ref, pending)), autograd.usable_leaves(pending[0])
        self._weights = [value for value in values if is_a(value, torch.nn.Parameter)]
        self._stamps, self._since = (_stamp(self._leaves), _stamp(self._weights)), self._since or time.monotonic()
        return True


def holds_a_graph(values: Iterable[object]) -> bool:
    return any(isinstance(value, torch.Tensor) and _is_pending(value) for value in values)


def _is_pending(tensor: torch.Tensor) -> bool:
    if not tensor.requires_grad or tensor.is_leaf or isinstance(tensor._base, torch.nn.Parameter):
        return False
    return bool(autograd.usable_leaves(tensor)) and not autograd.is_left_over(tensor)


def _is_in_eval_mode(value: object) -> bool:
    return isinstance(value, torch.nn.Module) and not value.training


def _stamp(weights: list[torch.Tensor]) -> list[tuple[int, int]]:
    """A fused optimizer leaves a weight's version alone, but the backward pass before it shows in the gradient."""
    return [(one._version, -1 if one.grad is None else id(one.grad) + one.grad._version) for one in weights]
