"""Finds the optimizers that a run can reach, with their names and whatever else writes their settings."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from ... import _log
from ..._control.changes import plain_name
from ..._state.objects import kinds, user_code
from ..._state.objects.kinds import Kind
from ..._state.objects.looking import own_attributes
from ..._state.samples import is_flat_record
from ..._state.walk import Walk
from ..._tracing.baseline import Baseline
from ..._tracing.trace import Trace
from . import schedules, writers
from .access import Optimizer, base_named, innermost, library_of

_DEPTH = re.compile(r"(\d+) ")  # before the name of an open function's variable


@dataclass
class Reached:
    """An optimizer and its surroundings. It holds the user's objects, so it is not kept between steps."""

    optimizer: Optimizer
    names: list[str]  # the one to show comes first
    schedulers: list[object] = field(default_factory=list)  # torch's own, which can be rescaled
    others: list[object] = field(default_factory=list)  # any other library's, and the user's subclasses
    writers: dict[str, str] = field(default_factory=dict)  # who else assigns each setting
    callback: object = None  # fastai's scheduler, if it has a curve for the rate

    @property
    def name(self) -> str:
        return self.names[0]

    def answers_to(self, name: str) -> bool:
        return any(own == name or own.endswith(f".{name}") for own in self.names)


class _Search(Walk):
    """Leaves out data and weights, and looks where a framework keeps its optimizer between two fits."""

    def resolved(self, value: object) -> object:
        return innermost(super().resolved(value))

    def parts(self, value: object, kind: Kind) -> Mapping[object, object]:
        if library_of(value) or kinds.is_dataset(value) or kinds.is_loader(value):
            return {}
        if base_named(value, "keras", "Layer"):
            return {name: part for name, part in own_attributes(value).items() if library_of(part)}
        parts = super().parts(value, kind).items()
        found = {key: part for key, part in parts if not (is_flat_record(part) or kinds.kind_of(part) is Kind.TENSOR)}
        return found | ({"opt": vars(value).get("opt")} if base_named(value, "fastai", "Learner") else {})


def find(trace: Trace, baseline: Baseline, *, with_writers: bool = False) -> list[Reached]:
    roots = {name: value for name, value in baseline.roots(trace.frame).items() if not baseline.is_stale(name, value)}
    passing = _loop_variables(trace)
    lasting = {name: value for name, value in roots.items() if name not in passing}
    visits = list(_Search(trace.registry.namespace).under(lasting))
    met = {id(visit.value) for visit in visits}
    rest = _Search(trace.registry.namespace, skip=lambda value: id(value) in met)
    visits += rest.under({name: roots[name] for name in passing & roots.keys()})
    found: list[Reached] = []
    owners: dict[int, Reached] = {}  # by the id of each group, which wrappers and their parts share
    for visit in visits:
        optimizer = _readable(visit.value) if library_of(visit.value) else None
        if optimizer and id(optimizer.groups()[0]) not in owners:
            names, taken = _names(trace, optimizer, lasting, visit.path), {name for one in found for name in one.names}
            free = [name for name in names if name not in taken] or [f"{names[0]}_{len(found) + 1}"]
            found.append(Reached(optimizer, free))
            owners |= dict.fromkeys(map(id, optimizer.groups()), found[-1])
    is_fastai = "fastai" in sys.modules
    for visit in visits:
        for one in found if is_fastai and base_named(visit.value, "fastai", "ParamScheduler") else ():
            one.callback = visit.value if "lr" in vars(visit.value)["scheds"] else one.callback
        for driven in schedules.driven_by(visit.value)[:1]:
            for one in [one for one in found if one.optimizer.owns(driven)]:
                (one.schedulers if schedules.is_known(visit.value) else one.others).append(visit.value)
    if with_writers:
        holders = [visit.value if visit.kind is Kind.CODE else type(visit.value) for visit in visits]
        functions = [f for holder in {id(one): one for one in holders}.values() for f in user_code.functions_of(holder)]
        for one in found:
            one.writers = writers.in_code(trace.frame.stack(), functions, one.optimizer)
            one.writers |= writers.among([visit.value for visit in visits], one.optimizer)
            one.writers |= {"lr": f"`{type(one.others[0]).__name__}`"} if one.others else {}
    return found


def _readable(live: object) -> Optimizer | None:
    """One that is half built, or of a shape that is not known, must not fail a checkpoint. A set says it is missing."""
    with _log.ignoring(Exception, "reading an optimizer"):
        optimizer = Optimizer(live)
        if hash(live) is not None and optimizer.groups() and all(map(optimizer.read, optimizer.settings())):
            return optimizer
    return None


def _loop_variables(trace: Trace) -> set[str]:
    """As in `for o in (opt_d, opt_g)`. They are not the same at each step, so any other name is better."""
    return {
        f"{depth - 1} " * bool(depth) + part.id
        for depth, frame in enumerate(trace.frame.stack())
        for site in frame.scope.sites
        if isinstance(site.node, ast.For)
        for part in ast.walk(site.node.target)
        if isinstance(part, ast.Name)
    }


def _names(trace: Trace, optimizer: Optimizer, roots: Mapping[str, object], path: str) -> list[str]:
    """The notebook's own variables come first."""
    own, ranked = {name for name, value in roots.items() if library_of(value) and optimizer.owns(value)}, []
    for one in own | {path}:
        name = one
        if local := _DEPTH.match(one):
            name, function = one[local.end() :], trace.frame.stack()[int(local[1]) + 1].scope.name
            name = f"{function}.{name}" if name not in own and library_of(roots.get(name)) else name
        ranked.append((bool(local), plain_name(name)))
    return list(dict.fromkeys(name for _, name in sorted(ranked)))
