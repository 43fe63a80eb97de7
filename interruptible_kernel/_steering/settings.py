"""The settings by which one attempt may differ from another."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

import torch

from .._attempts.notebooks import parsed
from .._source.sites import names_bound
from .._state.object_registry import TrackedObject
from .._state.objects import kinds
from .._state.objects.looking import is_a
from .._state.settings import Setting, is_typed, settings_among
from .._tracing.baseline import Baseline
from .._tracing.fit_frame import FitFrame
from .._tracing.journal import objects_of
from .._tracing.trace import Trace
from .optimizers.set_up import MOST_SETTINGS, is_a_config, is_secret


def of_the_run(trace: Trace, baseline: Baseline, history: Sequence[str]) -> dict[str, Setting]:
    """Of the set-up, and of as much of the cell as has run."""
    namespace, frames = trace.registry.namespace, trace.frame.stack()
    typed = settings_among({name: namespace[name] for name in _given_literals(history) if name in namespace})
    found = {name: value for name, value in typed.items() if not isinstance(value, str)} | baseline.initial
    found = {name: value for name, value in found.items() if name not in baseline.own_names}
    for frame in (frame for frame in frames if not isinstance(frame, FitFrame)):
        found |= frame.arguments
        for entry in (entry for entry in frame.entries if not entry.passes):
            found |= {name: value for name, value in entry.results.items() if name not in frame.scope.loop_binds}
    objects = [*baseline.objects, *(tracked for frame in frames for tracked in objects_of(frame))]
    for tracked in reversed(objects):
        found |= dict(_of_an_object(tracked))
    if sizes := {
        id(one): one.numel() for t in objects if is_a(one := t.get(), torch.nn.Parameter) and not kinds.is_lazy(one)
    }:
        found["parameters"] = sum(sizes.values())
    return {
        name: value
        for name, value in found.items()
        if is_typed(value) and not name.startswith("_") and not is_secret(name, value)
    }


def _of_an_object(tracked: TrackedObject) -> Iterator[tuple[str, Setting]]:
    value, name = tracked.get(), tracked.origin.rpartition("#")[2]
    if is_a(value, torch.nn.modules.dropout._DropoutNd) and "p" in tracked.settings:
        yield "dropout", tracked.settings["p"]
    elif kinds.is_loader(value) and name.isidentifier() and tracked.settings.get("batch_size"):
        yield f"{name}.batch_size", tracked.settings["batch_size"]
    elif name.isidentifier() and is_a_config(value, tracked.kind) and len(tracked.settings) <= MOST_SETTINGS:
        yield from ((f"{name}.{key}", one) for key, one in tracked.settings.items() if not key.startswith("_"))


def _given_literals(history: Sequence[str]) -> set[str]:
    """The names that were last assigned a literal, as in `HIDDEN = 64`, whether or not the run reads them."""
    found: set[str] = set()
    for node in (node for tree in map(parsed, history) if tree for node in tree.body):
        value = node.value if isinstance(node, ast.Assign | ast.AnnAssign) else None
        is_literal = value is not None and not any(isinstance(part, ast.Name) for part in ast.walk(value))
        (found.update if is_literal else found.difference_update)(names_bound([node]))
    return found
