"""Tells a value that the user typed from one that the set-up cells computed or drew by chance."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from .sites import last_name, walk_scope

_ARITHMETIC = {"len", "int", "float", "min", "max", "round", "abs", "ceil", "floor", "dict", "list", "tuple", "range"}


def is_computed(name: str, cells: Sequence[str]) -> bool:
    """Whether the latest assignment to `name` in the cells run so far calls or looks up something."""
    for cell in reversed(cells):
        if name not in cell:
            continue
        try:
            statements = ast.parse(cell).body
        except (SyntaxError, ValueError):
            continue
        for statement in reversed(statements):
            parts = list(walk_scope([statement]))
            if any(isinstance(p, ast.Name) and p.id == name and isinstance(p.ctx, ast.Store) for p in parts):
                return any(
                    (isinstance(part, ast.Call) and last_name(part.func) not in _ARITHMETIC)
                    or last_name(part) == "environ"
                    for part in parts
                )
    return False
