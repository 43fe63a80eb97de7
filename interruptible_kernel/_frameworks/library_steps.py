"""Watches the steps that a library takes, which no hook sees: for their loss, and for the weights that they change."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._patches import replace_attribute
from .._tracing.trace import Trace, Update

_IN_THREADS = "a library trains in threads of its own, in which nothing can pause. Use one job, as with `n_jobs=1`"


@contextlib.contextmanager
def watching(trace: Trace) -> Iterator[None]:
    """From the first sign of a library that trains, so that the user's own steps pay nothing."""
    training, original = threading.current_thread(), torch.autograd.backward
    original_scale = torch.amp.GradScaler.scale
    unscaled: dict[int, torch.Tensor] = {}  # the latest loss, by the id of its scaled copy

    @functools.wraps(original)
    def backward(tensors: object, *arguments: Any, **keywords: Any) -> None:
        if threading.current_thread() is training:
            trace.backwards += 1
            trace.journal.work += 1
            if trace.wants_loss and isinstance(tensors, torch.Tensor) and tensors.numel() == 1:
                trace.loss = unscaled.pop(id(tensors), tensors).detach()
        original(tensors, *arguments, **keywords)  # type: ignore[arg-type]

    @functools.wraps(original_scale)
    def scale(scaler: torch.amp.GradScaler, outputs: Any) -> object:
        scaled = original_scale(scaler, outputs)
        if threading.current_thread() is training and trace.wants_loss and isinstance(outputs, torch.Tensor):
            unscaled.clear()
            unscaled[id(scaled)] = outputs.detach()
        return scaled

    def note_update(optimizer: torch.optim.Optimizer, arguments: object, keywords: object) -> None:
        thread, weights = threading.current_thread(), optimizer.param_groups[0]["params"]
        if thread is training and weights:
            trace.update = Update(weakref.ref(weights[0]), trace.training_loops)
        elif thread is not threading.main_thread() and trace.frame.scope.is_library and not trace.is_in_a_step:
            trace.cannot_resume(_IN_THREADS)

    def begin() -> None:
        trace.on_library = lambda: None
        undo.enter_context(replace_attribute(torch.autograd, "backward", backward))
        undo.enter_context(replace_attribute(torch.amp.GradScaler, "scale", scale))
        undo.callback(register_optimizer_step_post_hook(note_update).remove)

    with contextlib.ExitStack() as undo:
        trace.on_library = begin
        undo.callback(setattr, trace, "on_library", lambda: None)
        if trace.roles.cell_effects.may_train or not trace.roles.cell_effects.loops:
            begin()
        yield
