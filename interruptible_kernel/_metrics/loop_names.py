"""Which of a loop's variables are figures, from its source."""

from __future__ import annotations

import ast
import collections
from typing import NamedTuple

from .._control.goal import is_validation
from .._source.sites import Scope, Site, dotted, last_name, walk_scope
from .._tracing.frames import Loop, Role
from . import words
from .labels import bare, labelled_in


class LoopNames(NamedTuple):
    """Of a loop that trains, or that holds one."""

    always: list[str]  # each pass assigns them
    sometimes: list[str]
    losses: frozenset[str]  # those of them that are the training loss
    scraps: frozenset[str]  # those that end up with the last value of an inner loop, such as one batch's
    recorded: frozenset[str]  # the names under which it appends or logs figures


def names_in(scope: Scope, loop: Loop, chosen: tuple[str, ...], also: str) -> LoopNames:
    top, is_step = loop.site, loop.role is Role.STEP
    sites = scope.sites[top.index + 1 : top.last + 1]
    body = [site for site in sites if site.binds]
    if loop.role is Role.OUTER:
        in_inner_loops = {name for site in sites if site.is_loop for name in site.all_binds}
        body = [site for site in body if _loop_of(site) is top]
        body = [site for site in body if site.has_call or site.reads or not site.binds & in_inner_loops]
    sums = {name for site in body if site.kind == "AugAssign" for name in site.binds}
    if not is_step:  # an epoch may finish its own sum, with `/=`
        sums -= {name for site in sites if not _adds(site) for name in site.binds}
        # This pass is one move of an episode, whose sum is charted by the loop round it.
        moves = (name for site in body if _adds(site) and site.binds <= sums for name in site.reads)
        sums |= {name for name in moves if name == "reward"}
    returns = _returns_of(top, sites)
    always = {name for site in body if not site.is_conditional for name in site.binds}
    always |= _bound_either_way(getattr(top.node, "body", []), sites) & {name for site in body for name in site.binds}
    bound = {name for site in body for name in site.binds - sums}
    targets = [target for site in sites if (target := backward_target(site))]
    trained = {dotted(node) for target in targets for node in walk_scope([target]) if _stands_for(node, target)}
    # Of two curves with the same values, the first is shown.
    found = {*filter(words.looks_like_a_metric, bound - (set() if is_step else _shown_for_two_phases(top, sites)))}
    names = list(chosen) or sorted(found | returns, key=lambda n: (n not in trained, n))
    names += [also] * (also in bound and also not in names)
    if targets:
        losses = {name for name in names if name in trained or name == "loss"}
    else:
        losses = {name for name in names if words.is_a_loss(name) and not is_validation(name)}
    training = {_loop_of(site) for site in sites if backward_target(site)} | {top}
    whole = {name for site in body if _loop_of(site) in training for name in site.binds}
    whole -= _means_of(losses, top, body)
    return LoopNames(
        [name for name in names if name in always],
        [name for name in names if name not in always],
        frozenset(losses),
        frozenset({*names} - whole - losses if is_step and not chosen else ()),
        frozenset(
            name for site in sites for name in _recorded(site, is_appending=not is_step and _loop_of(site) is top)
        ),
    )


def backward_target(site: Site) -> ast.expr | None:
    """What the statement calls `backward` on."""
    match site.node:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr="backward"), args=arguments)):
            is_passed = arguments and not words.measure_of(ast.unparse(owner)) and not isinstance(owner, ast.Call)
            return arguments[0] if is_passed and words.measure_of(ast.unparse(arguments[0])) else owner
    return None


def _loop_of(site: Site) -> Site:
    return next(one for one in site.ancestors() if one.is_loop)


def _adds(site: Site) -> bool:
    return isinstance(site.node, ast.AugAssign) and isinstance(site.node.op, ast.Add)


def _bound_either_way(block: list[ast.stmt], sites: list[Site]) -> set[str]:
    """With those that both branches of an `if` assign."""
    found = {name for site in sites if site.node in block and site.kind == "Assign" for name in site.binds}
    for node in block:
        if isinstance(node, ast.If):
            found |= _bound_either_way(node.body, sites) & _bound_either_way(node.orelse, sites)
        elif isinstance(node, ast.With):
            found |= _bound_either_way(node.body, sites)
    return found


def _returns_of(top: Site, sites: list[Site]) -> set[str]:
    """Sums of rewards that each pass starts and completes. Unlike a sum of losses, that is the figure itself."""
    started = {
        name
        for site in sites
        if site.parent is top and site.kind == "Assign" and not (site.reads or site.has_call)
        for name in site.binds
    }
    added = {name for site in sites if _adds(site) and _loop_of(site) is not top for name in site.binds}
    return {name for name in started & added if words.measure_of(name) in ("reward", "return")}


def _shown_for_two_phases(top: Site, sites: list[Site]) -> set[str]:
    """Variables that hold the training's figure and then the validation's. Only the messages tell which is which."""
    phases = collections.defaultdict(set)
    for site in (site for site in sites if not site.is_compound and _loop_of(site) is top):
        for one in labelled_in(site.node):
            phases[dotted(bare(one.value))].add((words.phase_of(one.label) or one.heading) * one.is_a_measure)
    return {name for name, found in phases.items() if len(found - {""}) > 1}


def _means_of(losses: set[str], top: Site, body: list[Site]) -> set[str]:
    """Such as `total / n`, where each step adds its loss to `total`. The chart of the loss shows as much."""
    adding = [site for site in body if _adds(site) and _loop_of(site) is top and not site.is_conditional]
    totals = {name for site in adding if not site.reads.isdisjoint(losses) for name in site.binds}
    means, others = set[str](), set[str]()
    for site in body:
        match site.node:
            case ast.Assign(value=ast.BinOp(left=total, op=ast.Div())) if dotted(total) in totals:
                means |= site.binds
            case _ if site.reads or site.has_call:
                others |= site.binds
    return means - others


def _stands_for(node: ast.AST, target: ast.expr) -> bool:
    """`loss` does in `scaler.scale(loss / 4)`, but not in `loss + penalty`."""
    match target:
        case ast.Call(args=[inner]) | ast.BinOp(left=inner, op=ast.Div()):
            return _stands_for(node, inner)
    return node is target


def _recorded(site: Site, *, is_appending: bool) -> set[str]:
    call = site.node.value if isinstance(site.node, ast.Expr) else None
    method = last_name(call.func) if isinstance(call, ast.Call) else ""
    if not (isinstance(call, ast.Call) and (dotted(call.func) == "ik.log" or (method == "append" and is_appending))):
        return set()
    nodes = list(walk_scope([call]))
    names = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    return set(filter(words.has_a_metrics_word, names | {dotted(getattr(call.func, "value", call))}))
