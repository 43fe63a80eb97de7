"""Which loops could run as they were written, with no hook in them, and the calls on which that depends.

Whether a loop really does is decided each time that it opens, when the names that it calls have values.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import NamedTuple

from .effects import TRAINING
from .sites import (
    Comprehension,
    Definition,
    Scope,
    Site,
    cached_weakly,
    dotted,
    elements,
    last_name,
    names_bound,
    walk_scope,
)

# A second copy of these would not compile, or would be another object; and an import may bring a framework.
_NEVER_PLAIN = (
    *(ast.Global, ast.Nonlocal, Definition, ast.Import, ast.ImportFrom, ast.TryStar),
    *(ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith),
)
_RUNS_A_MODEL = {"backward", "forward"}


class Calls(NamedTuple):
    """All that a piece of code calls."""

    named: tuple[tuple[str, ...], ...]  # dotted names that it does not assign, in their parts
    methods: frozenset[str]  # of objects that cannot be known beforehand
    has_output: bool


def calls_in_loop(site: Site, scope: Scope) -> Calls | None:
    """None if the loop always needs its hooks. What it loops over is evaluated with them, and does not count."""
    node = site.comprehension or site.node
    if scope.is_library or getattr(node, "orelse", None):
        return None
    parts: list[ast.AST]
    if isinstance(node, Comprehension):
        first, *others = node.generators
        parts = [first.target, *first.ifs, *others, *elements(node)]
    else:
        assert isinstance(node, ast.For | ast.While)
        parts = [node.target if isinstance(node, ast.For) else node.test, *node.body]
    outer = [one.node.target for one in site.ancestors() if isinstance(one.node, ast.comprehension)]
    return _calls(parts, outer, scope.sites[site.index + 1 : site.last + 1])


@cached_weakly
def calls_in_function(node: ast.FunctionDef) -> Calls | None:
    return _calls(node.body, [node.args], Scope(node.name, node.body, ast.Module(node.body, [])).sites)


@cached_weakly
def has_a_loop(node: ast.FunctionDef) -> bool:
    return any(isinstance(part, ast.For | ast.While) for part in walk_scope(node.body))


def _calls(parts: Iterable[ast.AST], binding: Iterable[ast.AST], sites: Iterable[Site]) -> Calls | None:
    nodes = list(walk_scope(parts))
    if any(isinstance(node, _NEVER_PLAIN) for node in nodes):
        return None
    own = _assigned([*nodes, *walk_scope(binding)])
    named, methods = set(), set()
    for callee in (node.func for node in nodes if isinstance(node, ast.Call)):
        name, path = last_name(callee), dotted(callee).split(".")
        if name in _RUNS_A_MODEL or TRAINING.fullmatch(name):
            return None
        if path[0] and not any(".".join(path[: length + 1]) in own for length in range(len(path))):
            named.add(tuple(path))
        elif isinstance(callee, ast.Attribute):
            methods.add(name)
        else:
            return None
    return Calls(tuple(sorted(named)), frozenset(methods), any(site.is_output for site in sites))


def _assigned(nodes: list[ast.AST]) -> set[str]:
    captured = (node.name for node in nodes if isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar))
    stored = names_bound(node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    return {*stored, *filter(None, captured), *(node.arg for node in nodes if isinstance(node, ast.arg))}
