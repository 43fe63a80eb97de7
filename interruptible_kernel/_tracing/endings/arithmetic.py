"""Works out the number that an expression stands for, without running any of the user's code."""

from __future__ import annotations

import ast
import builtins
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..._data import lengths
from ..._source.sites import dotted
from ..._state.objects.looking import is_a, own_attributes

UNKNOWN: object = object()
_OPERATORS: dict[type, Callable[..., object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
}
_FUNCTIONS: tuple[Callable[..., object], ...] = (int, round, min, max, math.ceil, math.floor)


def is_a_number(value: object) -> bool:
    return type(value) in (int, float)


def value_of(node: ast.AST, variables: Mapping[str, object]) -> Any:
    """UNKNOWN for anything but arithmetic on variables, their attributes and items, and their lengths."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return variables.get(name, vars(builtins).get(name, UNKNOWN))
        case ast.Attribute() | ast.Subscript():
            table, key = place_of(node, variables)
            return dict.get(table, key, UNKNOWN)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], [value_of(left, variables), value_of(right, variables)])
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], [value_of(operand, variables)])
        case ast.Call(func=callee, args=[_, *_] as arguments, keywords=[]):
            function, values = value_of(callee, variables), [value_of(one, variables) for one in arguments]
            if function is len:
                return UNKNOWN if (length := lengths.length(values[0])) is None else length
            if any(function is known for known in _FUNCTIONS):
                return _applied(function, values)
    return UNKNOWN


def place_of(node: ast.Attribute | ast.Subscript, variables: Mapping[str, object]) -> tuple[dict[Any, object], object]:
    """The dict that holds an attribute or item, and its key there. An empty one if it takes code to get at it."""
    owner = value_of(node.value, variables)
    if isinstance(node, ast.Subscript):
        key = value_of(node.slice, variables)
        return (owner, key) if is_a(owner, dict) and type(key) is str else ({}, None)
    if node.attr in (own := own_attributes(owner)) and type(own) is dict:
        return own, node.attr
    if is_a(owner, dict):
        return owner, node.attr  # a config whose items are its attributes
    cls = owner if is_a(owner, type) else type(owner)
    return next((dict(vars(base)) for base in cls.__mro__ if node.attr in vars(base)), {}), node.attr


def paths_in(node: ast.AST) -> Iterator[ast.expr]:
    """Such as `EPOCHS`, `cfg.epochs` and `cfg["epochs"]`, each as a whole."""
    if isinstance(node, ast.expr) and root_of(node):
        yield node
    elif not isinstance(node, ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from paths_in(child)


def root_of(path: ast.AST) -> str:
    return root_of(path.value) if isinstance(path, ast.Attribute | ast.Subscript) else dotted(path)


def _applied(function: Callable[..., object], values: list[object]) -> object:
    try:
        return function(*values) if all(map(is_a_number, values)) else UNKNOWN
    except (ArithmeticError, TypeError, ValueError):
        return UNKNOWN
