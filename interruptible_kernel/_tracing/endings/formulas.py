"""Finds what the length of an open loop was worked out from: through its header, assignments and arguments.

The source only suggests a formula. It is believed if it still gives the very number that the loop began with.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..._source.sites import Site, last_name, walk_scope
from ..fit_frame import FitFrame
from ..frames import Entry, Frame, Loop
from .arithmetic import is_a_number, paths_in, root_of, value_of

_MOST_LINKS = 12


@dataclass(eq=False)
class Term:
    """An expression in a frame, as it was when the pause began."""

    node: ast.expr
    frame: Frame
    entry: Entry | None  # the execution that read it
    before: object = None
    inputs: list[Input] = field(default_factory=list)
    fixed: frozenset[str] = frozenset()  # of a range's end: what its start and step read too


@dataclass(eq=False)
class Input:
    """A variable, attribute or item that a term reads."""

    node: ast.expr
    frame: Frame  # the one that owns the variable
    before: object
    root: object  # the variable's own value
    source: Term | None  # what it was assigned from

    @property
    def name(self) -> str:
        return root_of(self.node)


def stop_of(frame: Frame, loop: Loop) -> Term | None:
    """The end of the loop's range, if it can be worked out again."""
    node, where, entry = loop.site.header[0], frame, loop.header or frame.entry
    for _ in range(_MOST_LINKS):
        if isinstance(node, ast.Name) and (found := _definition(node.id, where)):
            node, where, entry = found
        elif isinstance(node, ast.Call) and last_name(node.func) in ("range", "trange"):
            if loop.span is None or not node.args:
                return None
            end = node.args[len(node.args) > 1]
            if term := _term(end, where, entry, loop.span.stop, _MOST_LINKS):
                term.fixed = frozenset(
                    ast.unparse(path) for one in node.args if one is not end for path in paths_in(one)
                )
            return term
        elif isinstance(node, ast.Call) and node.args and "tqdm" in ast.unparse(node.func):
            node = node.args[0]
        else:
            return None
    return None


def counts_read(frame: Frame, site: Site) -> Iterator[Term]:
    variables = frame.visible()
    for node in (path for part in site.header for path in paths_in(part)):
        if type(value := value_of(node, variables)) is int:
            yield Term(node, frame, None, value)


def _term(node: ast.expr, frame: Frame, entry: Entry | None, expected: object, links: int) -> Term | None:
    variables = frame.visible()
    if not (links and is_a_number(value := value_of(node, variables)) and value == expected):
        return None
    term = Term(node, frame, entry, value)
    for path in paths_in(node):
        name, value = root_of(path), value_of(path, variables)
        found = _definition(name, frame) if isinstance(path, ast.Name) and is_a_number(value) else None
        source = found and _term(*found, value, links - 1)
        term.inputs.append(Input(path, _owner(name, frame), value, variables.get(name), source))
    return term


def _owner(name: str, frame: Frame) -> Frame:
    return frame if frame.owns(name) else frame.stack()[0]


def _definition(name: str, frame: Frame) -> tuple[ast.expr, Frame, Entry | None] | None:
    owner = _owner(name, frame)
    assert owner.python
    assert frame.python
    if owner.python.f_globals is not frame.python.f_globals:
        return None  # a variable of another module
    if entry := owner.binders.get(name):
        return (value, owner, entry) if (value := _assigned(name, entry.site)) else None
    caller = owner.caller
    if caller is None or caller.site is None or isinstance(caller, FitFrame):
        return None
    return (argument, caller, caller.entry) if (argument := _argument(name, owner, caller.site)) else None


def _assigned(name: str, site: Site) -> ast.expr | None:
    pairs: list[tuple[ast.expr | None, ast.expr | None]] = []
    match site.node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            pairs += zip(targets, values, strict=False)
        case ast.Assign(targets=targets, value=value):
            pairs += [(target, value) for target in targets]
        case ast.AnnAssign(target=target, value=value):
            pairs.append((target, value))
        case ast.With(items=items):
            pairs += [(item.optional_vars, item.context_expr) for item in items]
    return next((value for target, value in pairs if isinstance(target, ast.Name) and target.id == name), None)


def _argument(name: str, frame: Frame, statement: Site) -> ast.expr | None:
    assert frame.python
    code = frame.python.f_code
    calls = [node for node in walk_scope(statement.header) if isinstance(node, ast.Call)]
    calls = [call for call in calls if last_name(call.func) == code.co_name]
    if len(calls) != 1 or name not in inspect.getargs(code).args:
        return None
    (call,), positional = calls, code.co_varnames[: code.co_argcount]
    is_bound = isinstance(call.func, ast.Attribute) and positional[:1] in (("self",), ("cls",))
    given = {} if any(isinstance(one, ast.Starred) for one in call.args) else dict(enumerate(call.args, is_bound))
    by_name = {keyword.arg: keyword.value for keyword in call.keywords}
    return by_name.get(name) or (given.get(positional.index(name)) if name in positional else None)
