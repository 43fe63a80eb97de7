"""Finds the source of a live function, and proves that it is the source that was compiled."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from .._owner import is_user_file

# These depend on whether a module was compiled whole or, as IPython does, statement by statement.
_INCIDENTAL = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}


@dataclass(frozen=True)
class Source:
    """A function's definition, in the cell or file that holds it."""

    node: ast.FunctionDef
    statement: ast.stmt  # the top-level statement that holds it
    module: ast.Module
    code: CodeType

    def compile_with(self, body: list[ast.stmt]) -> CodeType | None:
        """Compile the function with another body, in its place, so that closures and private names still fit."""
        changed = copy.copy(self.node)
        changed.body = body
        statement = copy.deepcopy(self.statement, {id(self.node): changed})
        flags = self.code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SyntaxWarning)
            module = compile(ast.Module([statement], []), self.code.co_filename, "exec", flags, dont_inherit=True)
        wanted = self.code.co_name, self.code.co_firstlineno
        return next((code for code in nested_code(module) if (code.co_name, code.co_firstlineno) == wanted), None)


def find_source(code: CodeType) -> Source | None:
    """None for a library's function, and for one whose file has changed since it was imported."""
    if not is_user_file(code.co_filename):
        return None
    source = _source_in("".join(linecache.getlines(code.co_filename)), code.co_filename, code)
    if source is None and not code.co_name.startswith("<"):
        linecache.checkcache(code.co_filename)
        source = _source_in("".join(linecache.getlines(code.co_filename)), code.co_filename, code)
    return source


def is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=512)
def _source_in(text: str, filename: str, code: CodeType) -> Source | None:
    module = _parse(text)
    for statement in module.body:
        if (statement.end_lineno or 0) < code.co_firstlineno:
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                if first_line == code.co_firstlineno:
                    source = Source(node, statement, module, code)
                    compiled = source.compile_with(node.body)
                    return source if compiled and _behaviour(compiled) == _behaviour(code) else None
    return None


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _behaviour(code: CodeType) -> list[tuple[str, str]]:
    return [
        (
            step.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
            "" if step.opcode in dis.hasjrel or isinstance(step.argval, CodeType | frozenset) else repr(step.argval),
        )
        for part in nested_code(code)
        for step in dis.get_instructions(part)
        if step.opname not in _INCIDENTAL
    ]
