"""Tells whether a function's code has been edited, and makes an inner function again from code that is loaded."""

from __future__ import annotations

import functools
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from . import values

Location = tuple[str | None, str, int]  # the module, the qualified name and a digest of the code
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # digests hold within one version


def digest(functions: Iterable[types.FunctionType]) -> int:
    """Of what they do. Comments, layout and line numbers do not count."""
    defaults = [
        (_code_digest(f.__code__), [*map(_constant, [*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()])])
        for f in functions
    ]
    return zlib.crc32(ascii(defaults).encode())


def locate(function: types.FunctionType) -> Location:
    return function.__globals__.get("__name__"), function.__code__.co_qualname, _code_digest(function.__code__)


def find(location: Location, cell: types.CodeType | None) -> tuple[types.CodeType, dict[str, Any]] | None:
    """The code and its globals. Only an inner function, or one of the cell, can be asked for."""
    module, name, wanted = location
    outer, is_inner, _ = name.partition(".<locals>.")
    roots = [cell] if cell and module == "__main__" else []
    member = values.look_up(f"{module}:{outer}") if is_inner else None
    member = member.fget if isinstance(member, property) else member
    for _ in range(10):
        roots += [member.__code__] if isinstance(member, types.FunctionType) else []
        member = getattr(member, "__wrapped__", None)
    named = [code for root in roots for code in _nested(root) if code.co_qualname == name]
    found = [code for code in named if _code_digest(code) == wanted] or (named if len(named) == 1 else [])
    return (found[0], vars(sys.modules[module])) if found and module else None


@functools.lru_cache(maxsize=4096)
def _code_digest(code: types.CodeType) -> int:
    shape = code.co_code, code.co_names, code.co_freevars, [*map(_constant, code.co_consts)]
    return zlib.crc32(ascii(shape).encode())


def _constant(value: object) -> object:
    if isinstance(value, types.CodeType):
        return _code_digest(value)
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if type(value) is tuple:
        return [*map(_constant, value)]
    return value if type(value) in (type(None), bool, int, float, complex, str, bytes) else type(value).__name__


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _nested(constant)
