"""Which variables of the open frames carry something from one pass to the next."""

from __future__ import annotations

from collections.abc import Collection

from .._source import liveness
from .baseline import Baseline
from .frames import Frame
from .trace import Trace


def scratch_variables(
    trace: Trace, frame: Frame, read_by_functions: Collection[str], *, or_unused: bool = False
) -> set[str]:
    """Those that carry nothing. `or_unused` adds those that only the code after the loop reads."""
    inside = {loop.site for loop in frame.loops if loop.is_inside}
    found: set[str] = set()
    for site in trace.leaf_sites:
        if site not in inside and frame.scope.site_of.get(site.node) is site:
            read_later = frozenset() if or_unused else liveness.read_outside(frame.scope, site)
            found |= liveness.scratch_names(frame.scope, site) - read_later
    return found.difference(read_by_functions) if frame.caller is None else found


def carried_variables(trace: Trace, baseline: Baseline) -> dict[str, object]:
    """Those whose values a later pass may read."""
    cell, *functions = trace.frame.stack()
    namespace = trace.registry.namespace
    names = (baseline.names | baseline.globals) - trace.registry.excluded
    names -= scratch_variables(trace, cell, baseline.globals, or_unused=True)
    found = {name: namespace[name] for name in names if name in namespace}
    for depth, frame in enumerate(functions):
        scratch = scratch_variables(trace, frame, baseline.globals, or_unused=True)
        found |= {f"{depth} {name}": value for name, value in frame.variables().items() if name not in scratch}
    return found
