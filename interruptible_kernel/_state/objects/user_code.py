"""The user's functions and classes, as opposed to a library's, and the variables that they read."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator, Mapping

from ..._owner import is_user_class, is_user_file
from . import stateless
from .looking import is_a


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> frozenset[str]:
    found = {step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    return frozenset(found.union(*(global_names(c) for c in code.co_consts if is_a(c, types.CodeType))))


def functions_of(value: object) -> Iterator[types.FunctionType]:
    """The user's functions that a function or class stands for."""
    for layer in _layers(value):
        if is_a(layer, types.FunctionType) and is_user_file(layer.__code__.co_filename):
            yield layer


def caches_of(value: object) -> Iterator[object]:
    """The caches among a function's decorators, or among those of a class's methods."""
    return filter(_is_a_cache, _layers(value))


def _is_a_cache(value: object) -> bool:
    return type(value) is functools._lru_cache_wrapper


def _layers(value: object) -> Iterator[object]:
    """A function, or each method of a class, and all that its decorators wrap."""
    candidates = [value]
    if is_a(value, type):
        candidates = [member for base in value.__mro__ if is_user_class(base) for member in vars(base).values()]
    for member in candidates:
        function = member.fget if is_a(member, property) else member
        for _ in range(10):
            if not (is_a(function, types.FunctionType | staticmethod | classmethod) or _is_a_cache(function)):
                break
            yield function
            function = getattr(function, "__wrapped__", None)


def may_keep_state(function: types.FunctionType) -> bool:
    """The user's, or a closure that a library made to order. One that only wraps another is the same each time."""
    if is_user_file(function.__code__.co_filename):
        return True
    is_made = "<locals>" in function.__code__.co_qualname and "__wrapped__" not in vars(function)
    return is_made and not stateless.is_plumbing(str(function.__globals__.get("__name__")))


def globals_of(code: object, namespace: Mapping[str, object]) -> set[str]:
    """The notebook's variables that a function or class reads."""
    functions = [function for function in functions_of(code) if function.__globals__ is namespace]
    return {name for function in functions for name in global_names(function.__code__) if name in namespace}
