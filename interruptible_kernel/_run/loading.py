"""Puts a checkpoint's variables into the notebook without going back into the loop."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from .._state.kinds import Kind
from .._state.marks import Marks, maker, same
from .._state.report import Report
from .._state.restore import MISSING, Restorer
from .checkpoint import Checkpoint, Moment, well_formed

_NOT_STATE = (Kind.CODE, Kind.IGNORED, Kind.FILE, Kind.ITERATOR)
_HAS_STATE = {"held", "size"}


def load_variables(
    moment: Moment, marks: Marks, report: Report, *, skipped: Collection[str], strict: bool, is_resuming: bool = False
) -> list[str]:
    """Return the names that were loaded. With `strict`, an object of the same name has to fit."""
    namespace, nodes = marks.namespace, moment.graph.nodes
    cell, *functions = (frame["variables"] for frame in moment.record["frames"])
    wanted: dict[str, Any] = {}
    for variables in functions:
        # Of a function's locals, the models and optimizers: those under a name that the notebook has too, or lacks.
        wanted |= {name: saved for name, saved in variables.items() if _is_model_or_optimizer(saved, nodes)}
    wanted |= cell
    restorer, values = Restorer(moment.graph, marks, report), {}
    restorer.strict, restorer.is_resuming = strict, is_resuming
    restorer.begin()
    for name, saved in wanted.items():
        is_setting = name in moment.record["initial"] and same(saved, moment.record["initial"][name])
        is_alias = name not in cell and name not in namespace and not maker(nodes[saved[0]].get("origin", "1#"))
        if name in skipped or name in marks.excluded or (is_setting and name in namespace) or is_alias:
            continue
        if type(saved) is not list or nodes[saved[0]]["kind"] not in _NOT_STATE or nodes[saved[0]].keys() & _HAS_STATE:
            values[name] = restorer.resolve(saved, namespace.get(name, MISSING), name)
    restorer.commit()
    namespace.update((name, value) for name, value in values.items() if value is not MISSING)
    return [name for name, value in values.items() if value is not MISSING]


def load_into(found: Checkpoint, namespace: dict[str, Any], *, strict: bool) -> tuple[list[str], list[str]]:
    """Outside any run. Return the names that were loaded, and what differs."""
    marks, report = Marks(namespace), Report()
    names = {name for frame in found.moment.record["frames"] for name in frame["variables"]}
    survey = marks.survey({name: namespace[name] for name in names & namespace.keys()})
    with well_formed(found.path):
        loaded = load_variables(found.moment, marks, report, skipped=(), strict=strict)
    marks.forget(survey.marks)
    return loaded, report.reasons


def _is_model_or_optimizer(saved: Any, nodes: list[dict[str, Any]]) -> bool:
    node = nodes[saved[0]] if type(saved) is list else {}
    return node.get("kind") == Kind.MODULE or "param_groups" in node.get("fields", ())
