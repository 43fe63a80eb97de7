"""Puts calls to hooks into a cell or function, keeping its line numbers and its meaning.

A step can end anywhere in the user's code, and `sys.settrace` would cost 100 µs a step. So the code is rewritten:

    statement                 if T.at(site): statement
    f(x)                      T.call(f)(x)
    a figure                  T.see(tap, figure)
    if test:                  if T.branch(site) if T.decided(site) else test:
    for target in source:     T.open(site, None if T.decided(site) else source)
                              while T.more(site):
                                  if T.has_item(): target = T.take()
    while test:               while T.more(site) and (T.is_inside() or T.tested(test)):
    else: block               else: if T.has_run_out(site): block

A loop that may turn out only to compute gets a second copy, as it was written (see `plain.py`):

    for target in source:     if T.suits_loop(site): for target in T.items(site): ...
    [comprehension]           [comprehension] if T.suits_comprehension(site) else ...

The hooks (T) and the sites are constants of the compiled code, so no name appears among the user's variables.
The user's callee is called from the user's frame, so `super()` and `locals()` are unchanged. A hook that can raise the
user's error has the position that Python would give that error.

Each loop, simple statement and function also gets a `try`. Where Python's limit on nested blocks leaves no room for
all of them, the innermost go first, and a loop without one is closed by the statement that stops the exception.

Functions and classes defined in the code are left alone: `instrumented_functions` rewrites one when it is called.
The user's generators and async loops are never rewritten, so a run cannot stop inside one.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import dis
from collections.abc import Mapping
from types import CodeType
from typing import Any, Protocol, TypeVar

from . import blocks
from .plain import calls_in_loop
from .sites import Comprehension, Definition, Scope, Site, drawn_from, last_name

_Located = TypeVar("_Located", bound=ast.stmt | ast.expr)
# For a failed draw, newer versions of Python blame what is looped over, and older ones the whole loop.
_BLAMES_THE_ITERABLE = any(
    step.opname == "FOR_ITER" and step.positions and step.positions.lineno == 2
    for step in dis.get_instructions(compile("for a in (\nb): pass", "<probe>", "exec"))
)
_MOST_METHOD_ARGUMENTS = 29  # with more, Python does not compile a call as that of a method


class Taps(Protocol):
    """Looks at the values that may be figures to chart."""

    def places(self, scope: Scope) -> Mapping[ast.AST, object]:
        """The expressions whose values `see` is given, each with its first argument. It returns them."""

    def stays_in_a_plain_loop(self, tap: Any) -> bool:
        """Most are left out of a loop that runs as it was written."""

    def is_worth_entering(self, callee: object) -> bool:
        """For a function that a step calls."""


class Hooks(Protocol):
    """The objects whose methods the rewritten code calls."""

    @property
    def statements(self) -> object: ...

    @property
    def calls(self) -> object: ...

    @property
    def loops(self) -> object: ...

    @property
    def comprehensions(self) -> object: ...

    @property
    def plain(self) -> object: ...

    @property
    def taps(self) -> Taps: ...


class Rewriter:
    """Rewrites one cell or function."""

    def __init__(self, scope: Scope, hooks: Hooks, most_blocks: int | None = None) -> None:
        self._scope = scope
        self._hooks = hooks
        self._most_blocks = most_blocks
        self._taps = hooks.taps.places(scope)
        self._constants: dict[str, object] = {}

    def cell(self) -> ast.Module:
        return ast.fix_missing_locations(ast.Module(self._block(self._scope.body, 0), []))

    def function_body(self) -> list[ast.stmt]:
        first, last = self._scope.body[0], self._scope.body[-1]
        skip = ast.If(
            self._hook("calls.enter", self._constant(self._scope)), [ast.Return(self._hook("calls.recorded"))], []
        )
        leave = _placed(ast.Expr(self._hook("calls.leave")), last)
        whole = ast.Try(self._block(self._scope.body, 1), [], [], [leave])
        return [ast.fix_missing_locations(_placed(node, first)) for node in (skip, whole)]

    def link(self, code: CodeType) -> CodeType:
        """Replace the placeholders in compiled code with the objects that they stand for."""

        def linked(value: object) -> object:
            if isinstance(value, CodeType):
                return self.link(value)
            return self._constants.get(value, value) if isinstance(value, str) else value

        return code.replace(co_consts=tuple(map(linked, code.co_consts)))

    def _constant(self, value: object) -> ast.expr:
        placeholder = f"\0traced {id(value)}"
        self._constants[placeholder] = value
        return ast.Constant(placeholder)

    def _hook(self, name: str, *arguments: ast.expr | Site) -> ast.Call:
        values = [self._constant(value) if isinstance(value, Site) else value for value in arguments]
        group, _, method = name.partition(".")
        return ast.Call(ast.Attribute(self._constant(getattr(self._hooks, group)), method, ast.Load()), values, [])

    def _block(self, block: list[ast.stmt], depth: int) -> list[ast.stmt]:
        """`depth` is the number of blocks that are open round it."""
        return [self._guarded(node, depth) for node in block]

    def _part(self, node: ast.stmt, name: str, depth: int) -> list[ast.stmt]:
        return self._block(getattr(node, name), depth + blocks.opened_by(node, name))

    def _has_room(self, node: ast.stmt, depth: int) -> bool:
        return self._most_blocks is None or depth + blocks.depth_of(node) <= self._most_blocks

    def _closing(self, site: Site) -> list[ast.stmt]:
        """For the loops under a statement that stops an exception, which may have had no room to close themselves."""
        return [] if self._most_blocks is None else [ast.Expr(self._hook("loops.close", site))]

    def _guarded(self, node: ast.stmt, depth: int) -> ast.stmt:
        if isinstance(node, ast.Global | ast.Nonlocal) or getattr(node, "module", "") == "__future__":
            return node
        site = self._scope.site_of[node]
        body = self._statement(copy.copy(node), site, depth)
        return _placed(ast.If(self._hook("statements.at", site), body, []), node)

    def _statement(self, node: ast.stmt, site: Site, depth: int) -> list[ast.stmt]:
        match node:
            case ast.For() | ast.While():
                return self._loop(node, site, depth)
            case ast.If():
                node.test = ast.IfExp(
                    self._hook("statements.decided", site),
                    self._hook("statements.branch", site),
                    self._expression(node.test),
                )
                ast.copy_location(node.test, node)
                node.body, node.orelse = self._block(node.body, depth), self._block(node.orelse, depth)
            case ast.With():
                node.items = [self._expression(item) for item in node.items]
                node.body = self._part(node, "body", depth)
                return [node, *self._closing(site)]
            case ast.Try():
                attempted = _placed(ast.Expr(self._hook("statements.attempted", site)), node)
                in_handlers = depth + blocks.opened_by(node, "handlers")
                node.body = [*self._part(node, "body", depth), attempted]
                node.handlers = [self._handler(handler, site, in_handlers) for handler in node.handlers]
                node.orelse = self._part(node, "orelse", depth)
                if node.finalbody:
                    node.finalbody = [*self._closing(site), *self._part(node, "finalbody", depth)]
            case ast.Match():
                node.subject = self._expression(node.subject)
                node.cases = [ast.match_case(c.pattern, c.guard, self._block(c.body, depth)) for c in node.cases]
            case ast.Return(value=ast.expr() as value):
                node.value = ast.copy_location(self._hook("statements.result", self._expression(value)), value)
            case ast.Expr() if self._scope.body is self._scope.module.body and site.node is self._scope.body[-1]:
                node.value = ast.copy_location(self._hook("statements.result", self._expression(node.value)), node)
            case _:
                node = self._expression(node)
        if site.is_compound or site.is_jump or not self._has_room(node, depth + 2):
            return [node]
        return [ast.Try([node], [ast.ExceptHandler(self._hook("statements.forgiven"), None, [ast.Pass()])], [], [])]

    def _loop(self, node: ast.For | ast.While, site: Site, depth: int) -> list[ast.stmt]:
        closes_itself = self._has_room(node, depth + 1)
        depth += closes_itself
        body, orelse = self._part(node, "body", depth), self._part(node, "orelse", depth)
        if orelse:
            orelse = [_placed(ast.If(self._hook("loops.has_run_out", site), orelse, []), node.orelse[0])]
        more = self._hook("loops.more", site)
        if isinstance(node, ast.For):
            blamed = node.iter if _BLAMES_THE_ITERABLE else node
            source = ast.IfExp(self._hook("statements.decided", site), ast.Constant(None), self._source(node.iter))
            opening, test = _blamed_on(self._hook("loops.open", site, source), blamed), _blamed_on(more, blamed)
            taking = ast.If(self._hook("loops.has_item"), [ast.Assign([node.target], self._hook("loops.take"))], [])
            body.insert(0, taking)
        else:
            opening = self._hook("loops.open", site, ast.Constant(None))
            tested = _blamed_on(self._hook("loops.tested", _truth(self._expression(node.test))), node)
            test = ast.BoolOp(ast.And(), [more, ast.BoolOp(ast.Or(), [self._hook("loops.is_inside"), tested])])
        loop: list[ast.stmt] = [ast.Expr(opening), ast.While(test, body, orelse)]
        if calls := calls_in_loop(site, self._scope):
            suits = self._hook("plain.suits_loop", site, self._constant(calls))
            loop[1] = ast.If(suits, [self._plain_loop(node, site)], [loop[1]])
        close = ast.Expr(self._hook("loops.close", site))
        return [ast.Try(loop, [], [], [close])] if closes_itself else [*loop, close]

    def _plain_loop(self, node: ast.For | ast.While, site: Site) -> ast.For:
        """A `while` becomes a `for` too, so that both pass their safe points in the same way."""
        items, body = self._hook("plain.items", site), self._plain(node.body)
        if isinstance(node, ast.For):
            return ast.copy_location(ast.For(node.target, _blamed_on(items, node.iter), body, []), node)
        ends = ast.copy_location(ast.If(self._plain(node.test), [ast.Pass()], [ast.Break()]), node)
        tick = ast.Attribute(self._constant(self._hooks.plain), "tick", ast.Store())
        return _placed(ast.For(tick, items, [ends, *body], []), node)

    def _plain(self, node: object) -> Any:
        """A copy with only the hooks that cost nothing for each pass, or that a named iterator cannot do without."""
        if isinstance(node, list):
            return [self._plain(item) for item in node]
        if not isinstance(node, ast.AST) or isinstance(node, ast.Lambda):
            return node
        changed: Any = copy.copy(node)
        for name, value in ast.iter_fields(node):
            setattr(changed, name, self._plain(value))
        match changed:
            case ast.For() | ast.comprehension():
                changed.iter = self._counting(changed.iter)
            case ast.Call():
                changed.args[: len(drawn_from(changed))] = map(self._counting, drawn_from(changed))
            case ast.Return(value=ast.expr() as value):
                changed.value = ast.copy_location(self._hook("statements.result", value), value)
            case ast.ExceptHandler():
                changed.type = self._caught(node)
        is_needed = node in self._taps and self._hooks.taps.stays_in_a_plain_loop(self._taps[node])
        return self._tapped(node, changed) if is_needed else changed

    def _caught(self, node: Any) -> ast.expr:
        caught = self._hook("statements.catches", self._scope.site_of[node], node.type or self._constant(BaseException))
        return _placed(caught, node)

    def _handler(self, node: ast.ExceptHandler, owner: Site, depth: int) -> ast.ExceptHandler:
        body = [*self._closing(owner), *self._block(node.body, depth)]
        return ast.copy_location(ast.ExceptHandler(self._caught(node), node.name, body), node)

    def _expression(self, node: object) -> Any:
        """A rewritten copy: the scope's own tree stays as it was, for analysis."""
        if isinstance(node, list):
            return [self._expression(item) for item in node]
        if not isinstance(node, ast.AST) or isinstance(node, Definition | ast.Lambda | ast.AsyncFor | ast.AsyncWith):
            return node
        if isinstance(node, Comprehension):
            hooked = self._comprehension(node) if node.generators[0] in self._scope.site_of else node
            return self._tapped(node, hooked) if isinstance(node, ast.DictComp) else hooked
        changed: Any = copy.copy(node)
        for name, value in ast.iter_fields(node):
            if name != "annotation":
                setattr(changed, name, self._expression(value))
        return self._tapped(node, self._call(node, changed) if isinstance(node, ast.Call) else changed)

    def _tapped(self, node: ast.AST, changed: Any) -> Any:
        if node in self._taps and not isinstance(node, ast.Starred):
            return ast.copy_location(self._hook("taps.see", self._constant(self._taps[node]), changed), node)
        return changed

    def _call(self, original: ast.Call, node: ast.Call) -> ast.expr:
        name = last_name(original.func)
        sources = drawn_from(original)
        node.args[: len(sources)] = map(self._counted, sources)
        node.func = ast.copy_location(
            self._hook("calls.backward" if name == "backward" else "calls.call", node.func), node.func
        )
        _place_as_a_method_call(node, original)
        return node

    def _source(self, source: ast.expr) -> ast.expr:
        """Python loops over a set of literals as a frozenset, whose order may be another."""
        if isinstance(source, ast.Set):
            with contextlib.suppress(TypeError, ValueError):
                items: Any = frozenset(map(ast.literal_eval, source.elts))
                return ast.copy_location(ast.Constant(items), source)
        return self._counted(source)

    def _counted(self, source: ast.expr) -> ast.expr:
        return self._counting(self._expression(source))

    def _counting(self, source: ast.expr) -> ast.expr:
        """An iterator that has a name outlives this statement, so its position is part of the state."""
        is_named = isinstance(source, ast.Name | ast.Attribute | ast.Subscript)
        return ast.copy_location(self._hook("calls.counted", source), source) if is_named else source

    def _comprehension(self, original: Comprehension) -> ast.expr:
        node, first = copy.copy(original), self._scope.site_of[original.generators[0]]
        node.generators = []
        for generator in original.generators:
            source = self._hook("comprehensions.iterate", self._scope.site_of[generator], self._source(generator.iter))
            _blamed_on(source, generator.iter if _BLAMES_THE_ITERABLE else original)
            tests: list[ast.expr] = [
                ast.BoolOp(ast.Or(), [self._hook("loops.is_inside"), self._expression(test)]) for test in generator.ifs
            ]
            node.generators.append(ast.comprehension(generator.target, source, tests, 0))
        if isinstance(node, ast.DictComp):
            node.key = self._hook("comprehensions.keep", first, self._expression(node.key))
            node.value = self._hook("comprehensions.keep", first, self._expression(node.value))
        else:
            node.elt = self._hook("comprehensions.keep", first, self._expression(node.elt))
        hooked = _blamed_on(self._hook("comprehensions.collected", first, node), original)
        if (calls := calls_in_loop(first, self._scope)) is None:
            return hooked
        plain = self._plain(original)
        plain.generators[0].iter = self._source(original.generators[0].iter)
        suits = self._hook("plain.suits_comprehension", first, self._constant(calls))
        return ast.copy_location(ast.IfExp(_blamed_on(suits, original), plain, hooked), original)


def _truth(test: ast.expr) -> ast.expr:
    """As a condition, which asks each operand of `and` and `or` for its truth only once."""
    return ast.IfExp(test, ast.Constant(True), ast.Constant(False))


def _place_as_a_method_call(node: ast.Call, original: ast.Call) -> None:
    """In a chain of calls over several lines, Python blames the line of the method's name."""
    method = original.func
    is_unpacking = any(isinstance(one, ast.Starred) for one in node.args) or not all(one.arg for one in node.keywords)
    count = len(node.args) + len(node.keywords) + bool(node.keywords)
    if not isinstance(method, ast.Attribute) or is_unpacking or count > _MOST_METHOD_ARGUMENTS:
        return
    if method.end_lineno and method.end_col_offset and method.end_lineno != node.lineno:
        node.lineno, node.col_offset = method.end_lineno, max(0, method.end_col_offset - len(method.attr))


def _blamed_on(hook: ast.Call, where: ast.stmt | ast.expr) -> ast.expr:
    _placed(hook.func, where)  # or Python would take the last line for that of the method's name
    return ast.copy_location(hook, where)


def _placed(node: _Located, where: ast.stmt | ast.expr | ast.ExceptHandler) -> _Located:
    """Give added code the first line of `where`, with no columns for a traceback to underline."""
    node.lineno = node.end_lineno = where.lineno
    node.col_offset = node.end_col_offset = where.col_offset
    return node
