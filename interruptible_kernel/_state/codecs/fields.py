"""The attributes and hooks of an object of any kind, and the user's edits to them."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..graph.encoder import Encoder
from ..graph.nodes import MODULE_TABLES, Node, Saved
from ..graph.restorer import MISSING, Restorer
from ..object_registry import TrackedObject, maker
from ..objects import hooks, kinds, members, sharded, values, views
from ..objects.kinds import SCALARS, Kind
from ..objects.looking import has, has_a_dict, is_a
from ..settings import NOT_A_SETTING, same, setting
from ..walk import variable_of


def save_extras(encoder: Encoder, node: Node, value: object) -> None:
    if extras := members.extras(value, Kind(node["kind"])):
        node["extras"] = {name: encoder.child(name, part) for name, part in extras.items()}


def save_fields(encoder: Encoder, node: Node, value: object, tracked: TrackedObject | None) -> None:
    parts = members.parts(value, Kind(node["kind"]))
    node["fields"] = {name: encoder.child(name, part) for name, part in parts.items() if type(name) is str}
    if own := hooks.of(value):
        node.update({"hooks": len(own), "hook_slots": [hooks.describe(value, hook) for hook in own]})
    if tracked:
        note_changes(encoder, node, parts, tracked)


def note_changes(encoder: Encoder, node: Node, parts: dict[Any, object], tracked: TrackedObject) -> None:
    """Say what the run has changed, so that a resume can tell the user's edits from it."""
    first, others = tracked.settings, tracked.others or frozenset()
    moved = [name for name, old in first.items() if parts.get(name, NOT_A_SETTING) is not old]
    if was := {name: first[name] for name in moved if not same(setting(parts.get(name, NOT_A_SETTING)), first[name])}:
        node["was"] = was
    if cleared := [name for name in others if type(parts.get(name, node)) in SCALARS]:
        node["cleared"] = cleared
    if gone := [name for name in (*was, *others) if name not in parts and not name.startswith("<")]:
        node["gone"] = gone
    if tracked.others is not None and len(parts) + len(gone) != len(first) + len(others):
        node["new"] = [name for name in parts if type(name) is str and name not in others and name not in first]
    if tracked.hooks:
        node["first_hooks"] = tracked.hooks


def restore_extras(
    restorer: Restorer, node: Node, live: object, path: str, kept: dict[str, object] | None = None
) -> None:
    present = members.extras(live, Kind(node["kind"])) if "extras" in node else {}
    if not (has_a_dict(live) or has(live, "__slots__")):
        return  # its class is gone, which the check on arrival reports
    for name, saved in node.get("extras", {}).items():
        value = restorer.resolve(saved, present.get(name, MISSING), f"{path}.{name}")
        if value is not MISSING and name not in (kept or ()):
            restorer.writes.append(functools.partial(members.set_attribute, live, name, value))


def kept_settings(
    restorer: Restorer, index: int, live: object, saved: Mapping[str, Saved], path: str
) -> dict[str, object]:
    node = restorer.graph.nodes[index]
    tracked = restorer.original(node, live)
    if tracked is None or not tracked.editable or "columns" in node or tracked.kind is Kind.IGNORED:
        return {}
    if not maker(tracked.origin) and variable_of(path) != variable_of(tracked.origin):
        path = tracked.origin  # the notebook's name for it, and not that of a function's argument
    kept = restorer.report.merge_settings(
        restorer.graph, node, saved, tracked, path, overrides=restorer.in_optimizer > 0
    )
    restorer.kept |= {(index, name) for name in kept}
    return kept


def restore_fields(restorer: Restorer, index: int, node: Node, live: object, path: str) -> None:
    if "class" in node:
        restorer.resolve(node["class"], cls := sharded.own_class(live), cls.__name__)
    fields = node.get("fields", {})
    present = members.parts(live, Kind(node["kind"]))
    kept = kept_settings(restorer, index, live, fields, path)
    groups = {name: vars(live)[group] for group in MODULE_TABLES for name in node.get(group, ())}
    _restore_hooks(restorer, node, live, path)
    for name, saved in fields.items():
        if name.startswith("<hook") or (name.startswith("<code") and name not in present):
            continue
        before = present.get(name, MISSING)
        was = list(before) if type(before) is list and name.startswith("<") else []
        where = path if name.startswith("<") else f"{path}.{name}"
        value = kept[name] if name in kept else restorer.resolve(saved, _offer(restorer, saved, live, before), where)
        if name.startswith("<"):
            if views.view_of(type(live)) and type(value) is list:
                _check_in_place(restorer, restorer.graph.node(saved), was, f"{path}.{name.strip('<>')}")
        elif value is MISSING:
            if id(live) in restorer.blanks and restorer.graph.node(saved)["kind"] in (Kind.IGNORED, Kind.FILE):
                restorer.missing(node, live, path)
        elif (
            value is not before or type(live) is views.Attributes or (restorer.in_protocol and type(saved) is not list)
        ):
            _name_an_override(restorer, node, name, live, before, value, where)
            restorer.writes.append(_setter(groups.get(name, live), name, value, in_group=name in groups))
    for name in dropped(restorer, node, live, present) - kept.keys():
        restorer.writes.append(functools.partial(members.delete_attribute, live, name))


def _offer(restorer: Restorer, saved: Saved, owner: object, present: object) -> object:
    """The partner for a part. A library's object may pick a function of its own when it first needs it.

    A checkpoint cannot name any other function of a library, or give one to an object that it has made itself.
    """
    if type(saved) is not list or not (present is None or present is MISSING):
        return present
    name = restorer.graph.node(saved).get("name", "") if restorer.is_resuming and restorer.registry.of(owner) else ""
    is_own = id(owner) not in restorer.blanks and _is_module_of(owner, name.partition(":")[0])
    found = values.look_up(name) if is_own else None
    return found if is_a(found, types.FunctionType) and values.name_of(found) == name else present


def _is_module_of(owner: object, module: str) -> bool:
    """That of one of its classes. For a model, any in those classes' packages: transformers keeps its losses apart."""
    modules = {cls.__module__ for cls in type(owner).__mro__[:-1]}
    packages = {name.partition(".")[0] for name in modules} - {"torch", *sys.stdlib_module_names}
    return module in modules or (is_a(owner, torch.nn.Module) and module.partition(".")[0] in packages)


def dropped(restorer: Restorer, node: Node, live: object, present: dict[Any, object]) -> set[str]:
    """The attributes that the run had deleted by the checkpoint, or that it added only afterwards."""
    tracked = restorer.original(node, live)
    if not tracked or tracked.others is None or views.view_of(type(live)) or tracked.kind is Kind.CODE:
        return set()
    if _is_lazy(live):
        return set()  # its first call does that itself
    later = present.keys() - node.get("fields", {}).keys() - tracked.others - tracked.settings.keys()
    later = later if tracked.left is not None and restorer.is_resuming else set()  # it outlived the run, in this kernel
    return {name for name in {*node.get("gone", ()), *later} & present.keys() if not str(name).startswith("<")}


def _name_an_override(
    restorer: Restorer, node: Node, name: str, live: object, before: object, value: object, where: str
) -> None:
    """For a setting that JSON has no form for, such as a dtype or a path."""
    if kinds.kind_of(before) is Kind.VALUE and not name.startswith("_") and not same(before, value):
        tracked = restorer.original(node, live)
        if tracked and tracked.editable and restorer.report.is_edited(tracked) and not is_a(before, bytes):
            restorer.report.override_value(where, before, value)


def _restore_hooks(restorer: Restorer, node: Node, live: object, path: str) -> None:
    """Hooks that the run installed or removed out of sight, as in a first forward pass, are made to match."""
    present, count, tracked = hooks.of(live), node.get("hooks", 0), restorer.original(node, live)
    if restorer.is_early or not (present or count) or _is_lazy(live):
        return
    is_edited = tracked is not None and tracked.hooks != node.get("first_hooks", 0)
    if len(present) != count and (is_edited or (count and "hook_slots" not in node) or not restorer.is_resuming):
        restorer.report.reasons.append(f"`{path}` has other hooks than it had. Register the same ones")
        return
    wanted = []
    for place in range(count):
        saved = node["fields"].get(f"<hook {place}>")
        child = restorer.graph.node(saved)
        label = child.get("name", child.get("cls"))
        alike = [hook for hook in present if len(present) == count - place or label in names_of(hook.function)]
        hook = alike[0] if alike else None
        present = [other for other in present if other is not hook]
        function = restorer.resolve(saved, hook.function if hook else MISSING, f"a hook of {path}")
        if "hook_slots" in node and function is not MISSING:
            wanted.append((node["hook_slots"][place], hook, function))
    if "hook_slots" in node or not count:
        restorer.writes.append(lambda: restorer.hook_places.update(hooks.arrange(live, wanted)))


def _check_in_place(restorer: Restorer, node: Node, tensors_now: list[object], path: str) -> None:
    """A framework's own list of tensors: there is nowhere to put a new one."""
    partners = [restorer.paired.get(item[0]) if is_a(item, list) else None for item in node.get("items", ())]
    if not tensors_now:
        restorer.report.reasons.append(f"`{path}` is not built yet")
    elif list(map(id, partners)) != list(map(id, tensors_now)):
        restorer.report.misfits.append(f"`{path}` have other shapes than they had")


def _is_lazy(live: object) -> bool:
    return kinds.is_lazy(live) or (is_a(live, torch.nn.Module) and "_initialize_hook" in vars(live))


def names_of(code: object) -> tuple[str, ...]:
    return values.name_of(code), values.name_of(type(code)), str(getattr(code, "__name__", ""))


def _setter(owner: Any, name: str, value: object, *, in_group: bool) -> Callable[[], None]:
    def write() -> None:
        if in_group:
            owner[name] = value
        elif is_a(owner, torch.Tensor):
            vars(owner)[name] = value
        elif not is_a(owner, types.MethodType | functools.partial):
            members.set_part(owner, name, value)

    return write
