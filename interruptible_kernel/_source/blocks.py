"""Python compiles only so many loops, `with` and `try` blocks inside each other, and rewriting adds some of its own."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

from .sites import Definition

_Compiled = TypeVar("_Compiled")


class TooDeep(Exception):
    """The code leaves no room for the blocks that it cannot do without."""


def compile_to_fit(compile_within: Callable[[int | None], _Compiled]) -> _Compiled:
    """Try with no limit on blocks, and then with ever lower ones: versions differ in what they count as one."""
    with compiling_again():
        for limit in (None, *range(_most_blocks(), -1, -1)):
            try:
                return compile_within(limit)
            except SyntaxError as error:
                if "too many statically nested blocks" not in error.msg:
                    raise
    raise TooDeep


@functools.cache
def _most_blocks() -> int:
    count, loops = 0, ""
    while True:
        loops += " " * count + "while a:\n"
        try:
            compile(loops + " " * (count + 1) + "pass", "<limit>", "exec")
        except SyntaxError:
            return count
        count += 1


@contextlib.contextmanager
def compiling_again() -> Iterator[None]:
    """For code that has compiled once. Its warnings have been shown, and copying it recurses deeper than that did."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(8 * limit)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SyntaxWarning)
            yield
    finally:
        sys.setrecursionlimit(limit)


def opened_by(node: ast.AST, part: str) -> int:
    """How many blocks a statement has open while that part of it runs."""
    match node:
        case ast.For() | ast.AsyncFor() | ast.While():
            return part == "body"
        case ast.With() | ast.AsyncWith():
            return len(node.items)
        case ast.Try() | ast.TryStar():
            return bool(node.finalbody) + bool(node.handlers) * {"body": 1, "handlers": 2}.get(part, 0)
    return 0


def depth_of(node: ast.AST) -> int:
    """The most blocks that are open anywhere in a statement."""
    parts = () if isinstance(node, Definition) else ("body", "handlers", "cases", "orelse", "finalbody")
    return max(
        (opened_by(node, part) + depth_of(inner) for part in parts for inner in getattr(node, part, ())), default=0
    )
