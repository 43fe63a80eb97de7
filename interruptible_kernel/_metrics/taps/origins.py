"""Follows a value back through the statements above it, to tell whether it comes from the training or an evaluation."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ..._source.sites import Scope, Site, dotted, names_bound, walk_scope
from .. import words


@dataclass
class Origin:
    """Of one expression."""

    names: set[str]  # all the variables that went into it
    sites: list[Site]  # and the statements
    has_training_since: bool = False  # between some part of it and now
    is_left_over: bool = False  # it may be shown again in a pass that has not measured it
    is_a_sum: bool = False  # over the passes of the loop that it is in
    phase: str = ""  # of the data that it was measured on


def origin_of(
    node: ast.expr, site: Site, scope: Scope, loop: Site | None, training: Collection[Site], fixed: Collection[str]
) -> Origin:
    """Looks no further back than the top of `loop`. `fixed` are the variables that hold models and optimizers."""
    block = scope.sites[loop.index + 1 : loop.last + 1] if loop else scope.sites
    own, around = _read_by([node]), {*site.ancestors()}
    needed, origin, phases = own - {*fixed}, Origin(set(own), [site]), list(phases_in([node]))
    training_loops = {one for inner in training for one in inner.ancestors() if one.is_loop} - around
    has_passed_training = False
    uncertain: set[str] = set()  # assigned only in some passes, or later in the pass
    for earlier in reversed([one for one in block if one.index < site.index]):
        has_passed_training |= earlier in training or not training_loops.isdisjoint(earlier.ancestors())
        if not (changed := needed & _changed_by(earlier)):
            continue
        reads = _read_by(earlier.header)
        is_a_start = not reads and not earlier.has_call
        origin.has_training_since |= has_passed_training and not is_a_start
        phases += phases_in(earlier.header)
        if earlier.kind in ("Assign", "AnnAssign", "For") and _is_certain(earlier, around):
            needed -= changed if earlier.kind == "For" else earlier.binds
        elif earlier.kind == "Assign" and earlier.has_call:
            uncertain |= earlier.binds - reads
        if earlier.kind == "Assign" and words.only(phases_in(earlier.header)) not in ("", "train"):
            reads -= earlier.binds  # `meters = evaluate(val_loader, meters)` fills them anew
        origin.sites.append(earlier)
        needed |= reads - {*fixed}
        origin.names |= reads
    later = [one for one in block if one.index > site.index and (one.reads or one.has_call)] if loop else []
    origin.has_training_since |= any(needed & _changed_by(one) for one in later)
    origin.has_training_since |= bool(training) and any(_adds_to(one, needed) for one in block if loop)
    uncertain.update(*(one.binds - one.reads for one in later if one.kind == "Assign"))
    origin.is_left_over = loop is not None and bool(needed & own & uncertain)
    nearest = next((one for one in site.ancestors() if one.is_loop), None)
    inside = scope.sites[nearest.index + 1 : nearest.last + 1] if nearest else []
    origin.is_a_sum = any(_adds_to(one, own) for one in inside)
    origin.phase = words.only(phases)
    return origin


def phases_in(nodes: Iterable[ast.AST]) -> list[str]:
    """Those of the data that the code names: `val_loader`, `loaders["test"]`, or `evaluate("dev")`."""
    found = []
    for node in walk_scope(nodes):
        if isinstance(node, ast.Name | ast.Attribute):
            found.append(words.phase_of_data(dotted(node).rpartition(".")[2]))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and not words.stem_of(node.value):
            found.append(words.phase_of(node.value))
    return found


def _read_by(nodes: Iterable[ast.AST]) -> set[str]:
    """With dotted names."""
    read = {dotted(one.target) for one in nodes if isinstance(one, ast.AugAssign)}
    for node in walk_scope(nodes):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            read.add(dotted(node))
    return read - {""}


def _changed_by(site: Site) -> set[str]:
    targets = names_bound([site.node.target]) if isinstance(site.node, ast.For) else ()
    return {*site.binds, *site.acts_on, *targets}


def _adds_to(site: Site, names: Collection[str]) -> bool:
    is_adding = site.kind == "AugAssign" or (
        site.kind == "Expr" and (".append(" in site.text or ".update(" in site.text)
    )
    return is_adding and not _changed_by(site).isdisjoint(names)


def _is_certain(site: Site, around: Collection[Site]) -> bool:
    """Whether it, or its like in another branch, has run by the time that a statement inside `around` does."""
    return all(one in around or not isinstance(one.node, ast.If) or one.node.orelse for one in site.ancestors())
