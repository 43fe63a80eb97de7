"""Puts a checkpoint's variables into the notebook without going back into the loop."""

from __future__ import annotations

import collections
from collections.abc import Collection

from .. import _text
from .._checkpoint.reading import Checkpoint, SavedState, well_formed
from .._errors import BadInput
from .._state.codecs.table import new_restorer
from .._state.graph.decoder import Decoder
from .._state.graph.nodes import Node, Saved
from .._state.graph.report import ResumeReport
from .._state.graph.restorer import MISSING
from .._state.object_registry import ObjectRegistry, maker
from .._state.objects import kinds, members
from .._state.objects.kinds import Kind
from .._state.settings import same

_NOT_STATE = (Kind.CODE, Kind.IGNORED, Kind.FILE, Kind.ITERATOR)
_GROWS = (Kind.SEQUENCE, Kind.MAPPING, Kind.INSTANCE, Kind.TABLE, Kind.ARRAY)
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


def to_leave_alone(
    found: Checkpoint, namespace: dict[str, object], only: Collection[str], excluded: Collection[str]
) -> tuple[set[str], set[str]]:
    """The variables that the user has not asked for; and those that have grown, which loading would cut back."""
    graph = found.saved_state.graph
    cell, *functions = (frame.variables for frame in found.saved_state.record.frames)
    saved = {
        name: one
        for variables in functions
        for name, one in variables.items()
        if _is_model_or_optimizer(graph.node(one))
    }
    saved |= cell
    if unknown := sorted({*only, *excluded} - saved.keys()):
        choices = [name for name in saved if graph.node(saved[name]).get("kind") not in (*_NOT_STATE, "input")]
        choices.sort(key=lambda name: name not in found.contents["objects"])
        raise BadInput(f"The checkpoint has no {_text.names(unknown)}. It has {_text.names(choices, 20)}.")
    skipped = {name for name in saved if name in excluded or (only and name not in only)}
    decoder, others = Decoder(graph), () if only else cell.keys() & namespace.keys() - skipped
    with well_formed(found.path):
        plain = [name for name in others if kinds.kind_of(namespace[name]) in _GROWS]
        return skipped, {name for name in plain if _has_grown(namespace[name], decoder.decode(cell[name]))}


def _has_grown(live: object, saved: object, depth: int = 4) -> bool:
    """`saved` is decoded, so an object is a dict of its attributes."""
    kind = kinds.kind_of(live)
    if kind not in _GROWS or not depth or saved is None or kinds.is_optimizer_or_scheduler(live):
        return False
    if kind is Kind.TABLE or kind is Kind.ARRAY:
        return bool(getattr(live, "size", 0) > getattr(saved, "size", 0))
    parts = members.parts(live, kind)
    if isinstance(saved, dict):
        is_wider = kind is Kind.MAPPING and (
            len(parts) > len(saved) or any(type(k) is str and k not in saved for k in parts)
        )
        return is_wider or any(_has_grown(part, saved.get(key), depth - 1) for key, part in parts.items())
    if kind is Kind.SEQUENCE and isinstance(saved, list | tuple | set | collections.deque):
        return len(parts) > len(saved) or any(map(_has_grown, parts.values(), saved, [depth - 1] * len(parts)))
    return False


def load_into(
    found: Checkpoint, namespace: dict[str, object], *, strict: bool, skipped: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Outside any run. Return the names that were loaded, and what differs."""
    registry, report = ObjectRegistry(namespace), ResumeReport()
    names = {name for frame in found.saved_state.record.frames for name in frame.variables}
    tracked = registry.track({name: namespace[name] for name in names & namespace.keys()})
    with well_formed(found.path):
        loaded = load_variables(found.saved_state, registry, report, skipped=skipped, strict=strict)
    registry.forget(tracked.objects)
    return loaded, report.reasons


def _is_model_or_optimizer(node: Node) -> bool:
    return node.get("kind") == Kind.MODULE or "param_groups" in node.get("fields", ())
