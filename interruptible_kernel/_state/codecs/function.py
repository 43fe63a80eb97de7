"""Functions, classes and Python modules. They are found again by name; only what they hold is saved."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

from ..graph.encoder import Encoder
from ..graph.nodes import Node
from ..graph.restorer import MISSING, Restorer
from ..object_registry import TrackedObject
from ..objects import closures, kinds, members, user_code, values
from ..objects.kinds import Kind
from ..objects.looking import is_a
from .fields import names_of, restore_fields, save_fields


def save_code(encoder: Encoder, node: Node, code: object, tracked: TrackedObject | None) -> None:
    node["name"] = code.__name__ if is_a(code, types.ModuleType) else values.name_of(code)
    encoder.globals |= encoder.registry.globals_of(code)
    if functions := list(user_code.functions_of(code)):
        node["code"] = closures.digest(functions)
    save_fields(encoder, node, code, tracked)
    if is_a(code, types.FunctionType) and user_code.may_keep_state(code):
        cells = zip(code.__code__.co_freevars, code.__closure__ or (), strict=True)
        node["cells"] = {name: encoder.cells.setdefault(id(cell), len(encoder.cells)) for name, cell in cells}
        if not tracked:
            node["closure"] = closures.locate(code)
            node["defaults"] = encoder.child("defaults", (code.__defaults__, code.__kwdefaults__))


def restore_code(restorer: Restorer, index: int, node: Node, live: object, path: str) -> object:
    name, tracked = node["name"], restorer.original(node, live)
    is_same = live is not MISSING and name in names_of(live) and not _is_other_closure(restorer, index, node, live)
    if tracked and not is_same and tracked.editable:
        restorer.report.other_object(
            path, f"`{values.short_name(name)}`", f"`{values.short_name(values.name_of(live))}`"
        )
        restorer.kept.add((index, None))
        return live
    if not is_same and not tracked:
        found = _made_callable(restorer, node, path)
        if found is None:
            found = values.look_up_function(name) if ":" in name else sys.modules.get(name)
        if found is None:
            return restorer.missing(node, live, path)
        live = found
    restorer.settle(index, live)
    if kinds.kind_of(live) is Kind.CODE:
        _note_code(restorer, index, node, live, path)
        restore_fields(restorer, index, node, live, path)
    return live


def _is_other_closure(restorer: Restorer, index: int, node: Node, live: Any) -> bool:
    """Two lambdas of one function have one name."""
    is_new = "closure" in node and index not in restorer.paired and is_a(live, types.FunctionType)
    return is_new and restorer.is_resuming and closures.locate(live)[1:] != node["closure"][1:]


def _note_code(restorer: Restorer, index: int, node: Node, live: Any, path: str) -> None:
    if (
        "code" in node
        and restorer.report.is_same_python
        and node["code"] != closures.digest(user_code.functions_of(live))
    ):
        name = values.short_name(node["name"])
        restorer.report.edits.append(f"the code of `{name if name.isidentifier() else path}` has changed")
        restorer.kept |= {(index, name) for name in node["fields"].keys() - members.parts(live, Kind.CODE).keys()}
    names = live.__code__.co_freevars if is_a(live, types.FunctionType) else ()
    for name in node.get("cells", {}).keys() & names:
        restorer.cells.setdefault(node["cells"][name], live.__closure__[names.index(name)])


def _made_callable(restorer: Restorer, node: Node, path: str) -> Any:
    """A closure, method or partial that the run made. It is called only if training calls it."""
    fields = node["fields"]
    if restorer.is_resuming and "closure" in node and (found := closures.find(node["closure"], restorer.registry.cell)):
        names = found[0].co_freevars
        if not node["cells"].keys() >= {*names}:
            return None
        cells = tuple(restorer.cells.setdefault(node["cells"][name], types.CellType()) for name in names)
        function = types.FunctionType(*found, closure=cells)
        function.__qualname__ = node["name"].partition(":")[2]
        defaults = restorer.resolve(node["defaults"], MISSING, path)
        function.__defaults__, function.__kwdefaults__ = (None, None) if defaults is MISSING else defaults
        return function
    if not restorer.is_resuming or not fields.keys() & {"__self__", "<self>", "func"}:
        return None
    parts = {name: restorer.resolve(saved, MISSING, path) for name, saved in fields.items() if name != "__func__"}
    if any(part is MISSING for part in parts.values()):
        return None
    if "func" in parts:
        made = functools.partial(parts["func"], *parts["args"])
        restorer.writes.append(lambda: made.keywords.update(parts["keywords"]))
        return made
    return getattr(parts.get("__self__", parts.get("<self>")), values.short_name(node["name"]), None)
