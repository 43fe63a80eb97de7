"""Finds the training loss before it is scaled, or divided to accumulate gradients."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ..._source.sites import Scope, Site, dotted, last_name, walk_scope
from .. import words
from ..loop_names import backward_target
from .places import Tap, Use, last_binder

_ACCUMULATION = re.compile(r"accum|micro|grad_?acc|acc_?(steps|iter)|update_freq", re.I)


def loss_taps(scope: Scope) -> Iterator[Tap]:
    """Only where the loss could not be read from its variable as the step ends, or from what `backward` is given."""
    targets = {site: target for site in scope.sites if (target := backward_target(site))}
    for site, target in targets.items():
        loss, divisor = target, None
        while True:
            if isinstance(loss, ast.Call) and last_name(loss.func) == "scale" and len(loss.args) == 1:
                loss = loss.args[0]
            elif isinstance(loss, ast.BinOp) and isinstance(loss.op, ast.Div) and _counts_batches(loss.right, scope):
                loss = loss.left
            else:
                break
        name = dotted(loss)
        match (binder := last_binder(name, site, scope)) and binder.node:
            case ast.Assign(value=ast.BinOp(op=ast.Div(), right=by)) | ast.AugAssign(op=ast.Div(), value=by):
                divisor = by if _counts_batches(by, scope) else None
        if binder and divisor:
            yield Tap(Use.DIVIDES, binder, divisor, (name,))
        is_one_of_several = len({ast.unparse(one) for one in targets.values()}) > 1
        if site.in_loop:
            is_needed = (not words.looks_like_a_metric(name) and is_one_of_several) or _is_reused(name, site, scope)
            is_needed |= loss is not target and not words.looks_like_a_metric(name)
        else:
            is_needed = loss is not target or is_one_of_several
        if is_needed or divisor:
            yield Tap(Use.TRAINS, site, loss, (name if is_one_of_several or words.looks_like_a_metric(name) else "",))
    closures = {site.node.name for site in scope.sites if isinstance(site.node, ast.FunctionDef)} | {"closure"}
    for site in scope.sites:
        match site.node:
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="step"), args=[ast.Name(id=name)]) as call):
                yield from [Tap(Use.TRAINS, site, call, ("loss",))] * (name in closures)


def _counts_batches(divisor: ast.expr, scope: Scope) -> bool:
    """By its name, or because the code also has `i % n`."""
    text = ast.unparse(divisor)
    return bool(_ACCUMULATION.search(text)) or any(
        isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and ast.unparse(node.right) == text
        for site in scope.sites
        if site.kind == "If" and re.search(r"\.step\(", ast.unparse(site.node))
        for node in walk_scope(site.header)
    )


def _is_reused(name: str, site: Site, scope: Scope) -> bool:
    """Whether the rest of the step gives the variable to another figure."""
    loop = next(one for one in site.ancestors() if one.is_loop)
    later = (one for one in scope.sites[site.index + 1 : loop.last + 1] if name in one.binds)
    return any(name not in one.reads for one in later)
