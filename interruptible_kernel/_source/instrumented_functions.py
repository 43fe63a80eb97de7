"""Instrumented copies of the user's functions, which only instrumented code ever calls.

The originals are never changed. So other cells, loader workers, `forward` and compiled code, all of which
reach a function by some other way, run it exactly as it was written.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from .._owner import is_traced_module, is_user_file
from . import blocks
from .functions import find_source, is_generator
from .rewrite import Hooks, Rewriter
from .sites import Scope

_LEFT_ALONE = {"forward", "__getitem__", "__getitems__"}
_NO_SOURCE = "its source is missing, or has changed since it was imported. Reloading its module cures that"
_TOO_DEEP = "its blocks are nested as deeply as Python allows. Moving some of them into another function cures that"


class InstrumentedFunctions:
    """Makes each copy when its function is first called."""

    def __init__(self, hooks: Hooks, on_unseen: Callable[[CodeType, str], None]) -> None:
        self._hooks = hooks
        self._on_unseen = on_unseen
        self._codes: dict[tuple[str, CodeType], CodeType | None] = {}

    def of(self, callee: Any) -> Any:
        """The callee's instrumented copy, or the callee itself if it is not the user's."""
        kind = type(callee)
        if kind is FunctionType:
            return self._function(callee)
        if kind is MethodType:
            instrumented = self.of(callee.__func__)
            return callee if instrumented is callee.__func__ else MethodType(instrumented, callee.__self__)
        if kind is functools.partial:
            instrumented = self.of(callee.func)
            return (
                callee
                if instrumented is callee.func
                else functools.partial(instrumented, *callee.args, **callee.keywords)
            )
        if (
            kind is not type
            and is_traced_module(kind.__module__)
            and type(method := _static_call(kind)) is FunctionType
        ):
            instrumented = self._function(method) if is_user_file(method.__code__.co_filename) else method
            return callee if instrumented is method else MethodType(instrumented, callee)
        return callee

    def constructor(self, kind: type) -> Callable[..., object]:
        """For a class that trains, or draws from an iterator, in its `__init__`."""

        def construct(*arguments: object, **keywords: object) -> object:
            made: object = object.__new__(kind)
            self.of(made.__init__)(*arguments, **keywords)  # type: ignore[misc]
            return made

        return construct if type(kind) is type and kind.__new__ is object.__new__ else kind  # type: ignore[comparison-overlap]

    def _function(self, function: FunctionType) -> FunctionType:
        code = function.__code__
        if is_generator(code) or code.co_name in _LEFT_ALONE or is_compiled(function):
            return function
        if not is_user_file(code.co_filename):
            return self._through_decorator(function)
        key = code.co_filename, code
        if key not in self._codes:
            self._codes[key] = self._instrument(code)
        instrumented = self._codes[key]
        return _copy(function, instrumented, function.__closure__) if instrumented else function

    def _instrument(self, code: CodeType) -> CodeType | None:
        source = find_source(code)
        if source is None:
            self._on_unseen(code, _NO_SOURCE)
            return None
        scope = Scope(source.code.co_qualname, source.node.body, source.module, ast.unparse(source.node.args))

        def compile_within(most_blocks: int | None) -> CodeType | None:
            rewriter = Rewriter(scope, self._hooks, most_blocks)
            compiled = source.compile_with(rewriter.function_body())
            return rewriter.link(compiled) if compiled and compiled.co_freevars == code.co_freevars else None

        try:
            return blocks.compile_to_fit(compile_within)
        except blocks.TooDeep:
            self._on_unseen(code, _TOO_DEEP)
            return None

    def _through_decorator(self, wrapper: FunctionType) -> FunctionType:
        """A library's decorator, such as `torch.no_grad()`, round the instrumented copy of what it wraps."""
        inner = wrapper.__dict__.get("__wrapped__")
        instrumented = inner and self.of(inner)
        if instrumented is inner or not wrapper.__closure__:
            return wrapper
        cells = tuple(CellType(instrumented) if _holds(cell, inner) else cell for cell in wrapper.__closure__)
        return _copy(wrapper, wrapper.__code__, cells)


def is_compiled(function: object) -> bool:
    return "_torchdynamo_orig_callable" in getattr(function, "__dict__", ())


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:
        return False


def _static_call(kind: type) -> object:
    return next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)


def _copy(function: FunctionType, code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    instrumented = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    instrumented.__kwdefaults__ = function.__kwdefaults__
    instrumented.__qualname__ = function.__qualname__
    return instrumented
