"""Puts calls to hooks into a cell or function, keeping its line numbers and its meaning.

A step can end anywhere in the user's code, and `sys.settrace` would cost 100 µs a step. So the code is rewritten:

    statement                 if T.at(site): statement
    f(x)                      T.call(f)(x)
    if test:                  if T.branch(site) if T.decided(site) else test:
    for target in source:     T.open(site, None if T.decided(site) else source)
                              while T.more(site):
                                  if T.has_item(): target = T.take()
    while test:               while T.more(site) and (T.is_inside() or T.tested(test)):

The hooks (T) and the sites are constants of the compiled code, so no name appears among the user's variables.
The user's callee is called from the user's frame, so `super()` and `locals()` are unchanged.

Functions and classes defined in the code are left alone: `instrumented_functions` rewrites one when it is called.
Lambdas, generators and async loops are never rewritten, so a run cannot stop inside one.
"""

from __future__ import annotations

import ast
import copy
from types import CodeType
from typing import Any, Protocol, TypeVar

from .sites import Comprehension, Definition, Scope, Site, drawn_from, last_name

_Located = TypeVar("_Located", bound=ast.stmt | ast.expr)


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


class Rewriter:
    """Rewrites one cell or function."""

    def __init__(self, scope: Scope, hooks: Hooks) -> None:
        self._scope = scope
        self._hooks = hooks
        self._constants: dict[str, object] = {}

    def cell(self) -> ast.Module:
        body = self._block(self._scope.body)
        return ast.fix_missing_locations(ast.Module(body, []))

    def function_body(self) -> list[ast.stmt]:
        first, last = self._scope.body[0], self._scope.body[-1]
        skip = ast.If(
            self._hook("calls.enter", self._constant(self._scope)), [ast.Return(self._hook("calls.recorded"))], []
        )
        leave = _placed(ast.Expr(self._hook("calls.leave")), last)
        return [_placed(skip, first), _placed(ast.Try(self._block(self._scope.body), [], [], [leave]), first)]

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

    def _hook(self, name: str, *arguments: ast.expr | Site) -> ast.expr:
        values = [self._constant(value) if isinstance(value, Site) else value for value in arguments]
        group, _, method = name.partition(".")
        return ast.Call(ast.Attribute(self._constant(getattr(self._hooks, group)), method, ast.Load()), values, [])

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        return [self._guarded(node) for node in block]

    def _guarded(self, node: ast.stmt) -> ast.stmt:
        if isinstance(node, ast.Global | ast.Nonlocal) or getattr(node, "module", "") == "__future__":
            return node
        site = self._scope.site_of[node]
        return _placed(ast.If(self._hook("statements.at", site), self._statement(copy.copy(node), site), []), node)

    def _statement(self, node: ast.stmt, site: Site) -> list[ast.stmt]:
        match node:
            case ast.For() | ast.While():
                return self._loop(node, site)
            case ast.If():
                node.test = ast.IfExp(
                    self._hook("statements.decided", site),
                    self._hook("statements.branch", site),
                    self._expression(node.test),
                )
                node.body, node.orelse = self._block(node.body), self._block(node.orelse)
            case ast.With():
                node.items = [self._expression(item) for item in node.items]
                node.body = self._block(node.body)
            case ast.Try():
                node.body = [*self._block(node.body), _placed(ast.Expr(self._hook("statements.attempted", site)), node)]
                node.handlers = [self._handler(handler) for handler in node.handlers]
                node.orelse, node.finalbody = self._block(node.orelse), self._block(node.finalbody)
            case ast.Match():
                node.subject = self._expression(node.subject)
                node.cases = [ast.match_case(case.pattern, case.guard, self._block(case.body)) for case in node.cases]
            case ast.Return(value=ast.expr() as value):
                node.value = ast.copy_location(self._hook("statements.result", self._expression(value)), value)
            case ast.Expr() if self._scope.body is self._scope.module.body and site.node is self._scope.body[-1]:
                node.value = ast.copy_location(self._hook("statements.result", self._expression(node.value)), node)
            case _:
                node = self._expression(node)
        if site.is_compound or site.is_jump:
            return [node]
        return [ast.Try([node], [ast.ExceptHandler(self._hook("statements.forgiven"), None, [ast.Pass()])], [], [])]

    def _loop(self, node: ast.For | ast.While, site: Site) -> list[ast.stmt]:
        body, test = self._block(node.body), self._hook("loops.more", site)
        source: ast.expr = ast.Constant(None)
        if isinstance(node, ast.For):
            source = ast.IfExp(self._hook("statements.decided", site), source, self._counted(node.iter))
            body.insert(
                0, ast.If(self._hook("loops.has_item"), [ast.Assign([node.target], self._hook("loops.take"))], [])
            )
        else:
            tested = self._hook("loops.tested", self._expression(node.test))
            test = ast.BoolOp(ast.And(), [test, ast.BoolOp(ast.Or(), [self._hook("loops.is_inside"), tested])])
        loop = ast.While(test, body, self._block(node.orelse))
        close = ast.Expr(self._hook("loops.close", site))
        return [ast.Try([ast.Expr(self._hook("loops.open", site, source)), loop], [], [], [close])]

    def _handler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        caught = self._hook("statements.catches", self._scope.site_of[node], node.type or self._constant(BaseException))
        return ast.copy_location(ast.ExceptHandler(_placed(caught, node), node.name, self._block(node.body)), node)

    def _expression(self, node: object) -> Any:
        """A rewritten copy: the scope's own tree stays as it was, for analysis."""
        if isinstance(node, list):
            return [self._expression(item) for item in node]
        if not isinstance(node, ast.AST) or isinstance(node, Definition | ast.Lambda | ast.AsyncFor | ast.AsyncWith):
            return node
        if isinstance(node, Comprehension):
            return self._comprehension(node) if node.generators[0] in self._scope.site_of else node
        changed: Any = copy.copy(node)
        for name, value in ast.iter_fields(node):
            if name != "annotation":
                setattr(changed, name, self._expression(value))
        return self._call(node, changed) if isinstance(node, ast.Call) else changed

    def _call(self, original: ast.Call, node: ast.Call) -> ast.expr:
        name = last_name(original.func)
        sources = drawn_from(original)
        node.args[: len(sources)] = map(self._counted, sources)
        node.func = ast.copy_location(
            self._hook("calls.backward" if name == "backward" else "calls.call", node.func), node.func
        )
        return node

    def _counted(self, source: ast.expr) -> ast.expr:
        """An iterator that has a name outlives this statement, so its position is part of the state."""
        changed: ast.expr = self._expression(source)
        is_named = isinstance(source, ast.Name | ast.Attribute | ast.Subscript)
        return ast.copy_location(self._hook("calls.counted", changed), source) if is_named else changed

    def _comprehension(self, original: Comprehension) -> ast.expr:
        node, first = copy.copy(original), self._scope.site_of[original.generators[0]]
        node.generators = []
        for generator in original.generators:
            source = self._hook("comprehensions.iterate", self._scope.site_of[generator], self._counted(generator.iter))
            tests: list[ast.expr] = [
                ast.BoolOp(ast.Or(), [self._hook("loops.is_inside"), self._expression(test)]) for test in generator.ifs
            ]
            node.generators.append(ast.comprehension(generator.target, source, tests, 0))
        if isinstance(node, ast.DictComp):
            node.key = self._hook("comprehensions.keep", first, self._expression(node.key))
            node.value = self._hook("comprehensions.keep", first, self._expression(node.value))
        else:
            node.elt = self._hook("comprehensions.keep", first, self._expression(node.elt))
        return ast.copy_location(self._hook("comprehensions.collected", first, node), original)


def _placed(node: _Located, where: ast.stmt | ast.ExceptHandler) -> _Located:
    """Give added code the first line of `where`, with no columns for a traceback to underline."""
    node.lineno = node.end_lineno = where.lineno
    node.col_offset = node.end_col_offset = where.col_offset
    return ast.fix_missing_locations(node)
