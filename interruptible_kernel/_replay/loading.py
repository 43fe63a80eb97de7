"""Puts a checkpoint's variables into the notebook without going back into the loop."""

from __future__ import annotations

from collections.abc import Collection

from .._checkpoint.reading import Checkpoint, SavedState, well_formed
from .._state.codecs.table import new_restorer
from .._state.graph.nodes import Node, Saved
from .._state.graph.report import ResumeReport
from .._state.graph.restorer import MISSING
from .._state.object_registry import ObjectRegistry, maker
from .._state.objects.kinds import Kind
from .._state.settings import same

_NOT_STATE = (Kind.CODE, Kind.IGNORED, Kind.FILE, Kind.ITERATOR)
_HAS_STATE = {"held", "size"}


def load_variables(
    saved_state: SavedState,
    registry: ObjectRegistry,
    report: ResumeReport,
    *,
    skipped: Collection[str],
    strict: bool,
    is_resuming: bool = False,
) -> list[str]:
    """Return the names that were loaded. With `strict`, an object of the same name has to fit."""
    namespace, graph = registry.namespace, saved_state.graph
    cell, *functions = (frame.variables for frame in saved_state.record.frames)
    wanted: dict[str, Saved] = {}
    for variables in functions:
        # Of a function's locals, the models and optimizers: those under a name that the notebook has too, or lacks.
        wanted |= {name: saved for name, saved in variables.items() if _is_model_or_optimizer(graph.node(saved))}
    wanted |= cell
    restorer, values = new_restorer(saved_state.graph, registry, report), {}
    restorer.strict, restorer.is_resuming = strict, is_resuming
    restorer.begin()
    for name, saved in wanted.items():
        is_setting = name in saved_state.record.initial and same(saved, saved_state.record.initial[name])
        is_alias = name not in cell and name not in namespace and not maker(graph.node(saved).get("origin", "1#"))
        if name in skipped or name in registry.excluded or (is_setting and name in namespace) or is_alias:
            continue
        if graph.node(saved).get("kind") not in _NOT_STATE or graph.node(saved).keys() & _HAS_STATE:
            values[name] = restorer.resolve(saved, namespace.get(name, MISSING), name)
    restorer.commit()
    namespace.update((name, value) for name, value in values.items() if value is not MISSING)
    return [name for name, value in values.items() if value is not MISSING]


def load_into(found: Checkpoint, namespace: dict[str, object], *, strict: bool) -> tuple[list[str], list[str]]:
    """Outside any run. Return the names that were loaded, and what differs."""
    registry, report = ObjectRegistry(namespace), ResumeReport()
    names = {name for frame in found.saved_state.record.frames for name in frame.variables}
    tracked = registry.track({name: namespace[name] for name in names & namespace.keys()})
    with well_formed(found.path):
        loaded = load_variables(found.saved_state, registry, report, skipped=(), strict=strict)
    registry.forget(tracked.objects)
    return loaded, report.reasons


def _is_model_or_optimizer(node: Node) -> bool:
    return node.get("kind") == Kind.MODULE or "param_groups" in node.get("fields", ())
