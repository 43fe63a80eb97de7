"""Sees from its source whether code assigns an optimizer's settings as training goes on.

A writer that is missed here is noticed when it overwrites a set, and the user is told.
"""

from __future__ import annotations

import ast
import types
from collections.abc import Iterable, Iterator, Mapping

from ..._control.changes import usual_name
from ..._source.functions import find_source, nested_code
from ..._source.sites import Definition, last_name
from ..._tracing.fit_frame import FitFrame
from ..._tracing.frames import Frame
from .access import Optimizer, base_named, library_of

YOUR_CODE = "Your code"
_GROUPS = ("param_groups", "hypers")
_NAMES = frozenset({*_GROUPS, "set_hyper", "set_hypers", "optimizer"})  # one of which a writer has to use
_IN_PLACE = ("fill_", "copy_", "mul_", "div_", "assign")
_RATE_CALLBACKS = (("keras", "LearningRateScheduler"), ("keras", "ReduceLROnPlateau"), ("fastai", "ReduceLROnPlateau"))


def in_code(frames: list[Frame], functions: Iterable[types.FunctionType], optimizer: Optimizer) -> dict[str, str]:
    """The settings that the open frames have yet to assign, and those that these functions assign."""
    keys = set()
    for frame in frames:
        if not isinstance(frame, FitFrame) and frame.python:
            here = frame.loops[0].site if frame.loops else frame.site
            ahead = [node for node in frame.scope.body if not here or (node.end_lineno or 0) >= here.line]
            keys |= assigned([node for node in ahead if not isinstance(node, Definition)], optimizer, frame.visible())
    open_code = {(frame.python.f_code.co_filename, frame.scope.name) for frame in frames[1:] if frame.python}
    for function in functions:
        code = function.__code__
        may_write = any(_NAMES.intersection(inner.co_names) for inner in nested_code(code))
        if may_write and (code.co_filename, code.co_name) not in open_code and (source := find_source(code)):
            own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
            keys |= assigned([source.node], optimizer, {k: v for k, v in function.__globals__.items() if k not in own})
    return dict.fromkeys(keys, YOUR_CODE)


def among(objects: Iterable[object], optimizer: Optimizer) -> dict[str, str]:
    """The settings that a framework's callbacks assign."""
    found: dict[str, str] = {}
    for one in objects:
        name = f"`{type(one).__name__}`"
        if base_named(one, "fastai", "ParamScheduler"):
            keys = [usual_name(key) for key in vars(one)["scheds"]]
            found |= dict.fromkeys(keys + ["betas"] * ("momentum" in keys), name)
        elif any(base_named(one, *callback) for callback in _RATE_CALLBACKS):
            found["lr"] = name
    if schedule := optimizer.own_schedule():
        found["lr"] = f"`{schedule}`"
    return found


def assigned(nodes: Iterable[ast.AST], optimizer: Optimizer, variables: Mapping[str, object]) -> set[str]:
    """`variables` tell this optimizer's groups from another's."""
    parts = [part for node in nodes for part in ast.walk(node)]
    groups: set[str] = set()  # the names that stand for a group

    def is_a_group(node: ast.AST) -> bool:
        for part in ast.walk(node):
            if isinstance(part, ast.Attribute) and part.attr in _GROUPS:
                owner = variables.get(part.value.id) if isinstance(part.value, ast.Name) else None
                if not library_of(owner) or optimizer.owns(owner) or _is_bound(part.value, parts):
                    return True
            elif isinstance(part, ast.Name) and part.id in groups:
                return True
        return False

    for part in parts:
        if isinstance(part, ast.For | ast.comprehension) and is_a_group(part.iter):
            groups |= {name.id for name in ast.walk(part.target) if isinstance(name, ast.Name)}
        elif isinstance(part, ast.Assign) and _is_a_look_up(part.value) and is_a_group(part.value):
            groups |= {target.id for target in part.targets if isinstance(target, ast.Name)}
    keys = set()
    for part in parts:
        for owner, key in _writes(part):
            if owner is None or is_a_group(owner) or (optimizer.library == "keras" and "opt" in last_name(owner)):
                keys.add(usual_name(key))
    return keys


def _is_bound(name: ast.AST, parts: list[ast.AST]) -> bool:
    """As in `for o in (opt_d, opt_g)`, where the value that it has now says nothing."""
    loops = (part for part in parts if isinstance(part, ast.For | ast.comprehension))
    return any(last_name(one) == last_name(name) for loop in loops for one in ast.walk(loop.target))


def _is_a_look_up(node: ast.AST) -> bool:
    """Of a group or of all groups, and not of a setting."""
    if isinstance(node, ast.Subscript):
        return not isinstance(getattr(node.slice, "value", None), str)
    return isinstance(node, ast.Attribute)


def _writes(node: ast.AST) -> Iterator[tuple[ast.AST | None, str]]:
    """Each setting that the node assigns, with its owner unless that can only be an optimizer."""
    target: ast.AST | None = node if isinstance(getattr(node, "ctx", None), ast.Store) else None
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        method, named = node.func.attr, [keyword.arg for keyword in node.keywords if keyword.arg]
        first = node.args[0] if node.args else None
        literals = first.keys if isinstance(first, ast.Dict) else [first]
        named += [one.value for one in literals if isinstance(one, ast.Constant) and isinstance(one.value, str)]
        if method in ("set_hyper", "set_hypers", "update"):
            yield from ((node.func.value if method == "update" else None, key) for key in named)
        target = node.func.value if method in _IN_PLACE else None
    if isinstance(target, ast.Attribute):
        yield target.value, target.attr
    elif isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant):
        yield target.value, str(target.slice.value)
