"""Notices a checkpoint that lacks the model, because a library keeps that where no variable reaches it."""

from __future__ import annotations

import gc
from collections.abc import Mapping

import torch

from ..._state.graph.encoder import Encoder
from ..._state.objects.looking import is_a
from ..trace import Trace


def why_missing(trace: Trace, encoder: Encoder, saved: Mapping[str, object], *, is_end: bool) -> str:
    """Nothing, if the checkpoint has the model or there is none to have."""
    if is_end and trace.unseen_fit and encoder.problems and not encoder.weights:
        return f"what {trace.unseen_fit} made cannot be saved. Save it with its library's own function"
    update = trace.update
    is_current = update is not None and (is_end or update.training_loop == trace.training_loops)
    if not (update and is_current) or (trace.step is None and not is_end) or _is_reached(trace, saved):
        return ""
    gc.collect()  # the model of an earlier trial is no loss
    if (weight := update.weight()) is None:
        return ""
    if is_end and any(is_a(one, torch.nn.Parameter) and one.shape == weight.shape for one in encoder.originals):
        return ""  # it has kept copies, as an ensemble of snapshots does
    return "a library keeps the weights where no variable reaches them. Give their holder a name in the training cell"


def _is_reached(trace: Trace, saved: Mapping[str, object]) -> bool:
    """Other than through an optimizer, which the model does not read from."""
    weight = trace.update and trace.update.weight()
    visits = trace.registry.reachable(saved, lambda value: is_a(value, torch.optim.Optimizer))
    return weight is None or any(visit.value is weight for visit in visits)
