"""Which variables carry nothing from one pass of a loop to the next: batches, outputs, the step's loss."""

from __future__ import annotations

import ast
import functools
import weakref
from collections.abc import Callable

from .sites import Scope, Site, walk_scope

_Analysis = Callable[[Scope, Site], frozenset[str]]


def _once_for_each_loop(analyse: _Analysis) -> _Analysis:
    """Weakly, so that a cell's tree goes with its run."""
    known: weakref.WeakKeyDictionary[Site, frozenset[str]] = weakref.WeakKeyDictionary()

    @functools.wraps(analyse)
    def cached(scope: Scope, loop: Site) -> frozenset[str]:
        if loop not in known:
            known[loop] = analyse(scope, loop)
        return known[loop]

    return cached


@_once_for_each_loop
def scratch_names(scope: Scope, loop: Site) -> frozenset[str]:
    """Names that each pass of `loop` assigns before it reads them."""
    if loop.comprehension:
        return frozenset()
    assigned, carried = set(targets(loop)), set(loop.reads if isinstance(loop.node, ast.While) else ())
    _scan(scope, loop, assigned, carried)
    return frozenset((loop.all_binds | assigned) - carried - _only_sometimes(scope, loop, assigned))


@_once_for_each_loop
def read_outside(scope: Scope, loop: Site) -> frozenset[str]:
    """Names whose value from `loop` may be read by the code round it."""
    found: set[str] = set()
    for site in scope.sites:
        if not loop.holds(site):
            own = [outer for outer in site.ancestors() if outer.is_loop and not outer.holds(loop)]
            fresh = frozenset().union(*(scratch_names(scope, outer) | targets(outer) for outer in own))
            found |= site.reads - fresh
    return frozenset(found)


def targets(loop: Site) -> frozenset[str]:
    parts = walk_scope([loop.node.target]) if isinstance(loop.node, ast.For | ast.comprehension) else ()
    return frozenset(part.id for part in parts if isinstance(part, ast.Name))


def _scan(scope: Scope, block: Site, assigned: set[str], carried: set[str]) -> None:
    arms: dict[str, set[str]] = {}
    for site in scope.sites[block.index + 1 : block.last + 1]:
        if site.parent is not block or site.comprehension:
            continue
        certain = site.arm == "body" and not isinstance(block.node, ast.If)
        known = assigned if certain else arms.setdefault(site.arm, set(assigned))
        carried |= site.reads - known - _comprehension_targets(scope, site)
        known |= site.binds
        enters_always = isinstance(site.node, ast.With | ast.Try | ast.If)
        _scan(scope, site, known if enters_always else known | targets(site), carried)
    if isinstance(block.node, ast.If):
        assigned |= arms.get("body", set()) & arms.get("orelse", set())


def _comprehension_targets(scope: Scope, site: Site) -> frozenset[str]:
    inner = scope.sites[site.index + 1 : site.last + 1] if not site.is_compound else []
    return frozenset().union(*(targets(part) for part in inner))


def _only_sometimes(scope: Scope, loop: Site, assigned: set[str]) -> frozenset[str]:
    """A best-so-far copy is never read by the loop, yet it is a result."""
    inner = scope.sites[loop.index + 1 : loop.last + 1]
    return frozenset().union(*(site.binds for site in inner if site.is_conditional)) - assigned
