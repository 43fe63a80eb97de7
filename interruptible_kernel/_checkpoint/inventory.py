"""A checkpoint's contents as the user would list them."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch

from .._state.graph import state_dicts
from .._state.object_registry import ObjectRegistry
from .._state.objects import members
from .._state.objects.kinds import SCALARS, Kind
from .._state.settings import same, settings_among
from .._state.walk import Visit, variable_of
from .._tracing.baseline import Baseline
from .schema import NOT_DATA, Record


def main_objects(variables: Mapping[str, object], saved: Collection[str], loops_own: Collection[str]) -> list[str]:
    """One name for each of the `saved` objects, less the parts of a model that a loop has left lying about."""
    found = {path: value for path, value in state_dicts.stateful(variables) if path in saved}
    modules = {id(value): value for value in found.values() if isinstance(value, torch.nn.Module)}.values()
    parts = {id(part) for whole in modules for part in (*whole.modules(), *whole.parameters()) if part is not whole}
    named: dict[int, str] = {}
    for path in sorted(found, key=lambda path: (variable_of(path) in loops_own, not path.isidentifier())):
        # A model that a loss or a wrapper holds is still the user's model.
        is_own_model = isinstance(found[path], torch.nn.Module) and path.isidentifier() and path not in loops_own
        if id(found[path]) not in parts or is_own_model:
            named.setdefault(id(found[path]), path)
    return [path for path in found if named.get(id(found[path])) == path]


def other_variables(record: Record, objects: Collection[str]) -> list[str]:
    """Those that `ik.load` gives as `variables`."""
    names = [
        name
        for frame in record.frames
        for name, saved in frame.variables.items()
        if not isinstance(saved, list) or record.nodes[saved[0]].get("kind") not in NOT_DATA
    ]
    return [name for name in dict.fromkeys(names) if name not in objects]


def is_as_the_set_up_left_it(name: str, registry: ObjectRegistry, baseline: Baseline) -> bool:
    """Whether a variable is plain data that the run has provably not changed."""
    if name not in baseline.needed - baseline.bound - baseline.assigned_by_functions:
        return False
    return all(_is_unchanged(visit, registry) for visit in registry.reachable({name: registry.namespace.get(name)}))


def _is_unchanged(visit: Visit, registry: ObjectRegistry) -> bool:
    tracked = registry.of(visit.value)
    if tracked is None or tracked.origin != visit.path:
        return False
    if tracked.is_watched:
        return tracked.is_unchanged() and tracked.order() == []
    if visit.kind is Kind.SEQUENCE:
        return tracked.length == len(visit.value) and not any(type(item) in SCALARS for item in visit.value)
    if visit.kind is not Kind.MAPPING:
        return False
    parts = members.parts(visit.value, visit.kind)
    now, first = settings_among(parts), tracked.settings
    is_same = now.keys() == first.keys() and all(same(now[key], first[key]) for key in now)
    return is_same and frozenset(parts.keys() - now.keys()) == tracked.others
