"""Modules and other objects: those with attributes, with a state_dict(), or with native state."""

from __future__ import annotations

import functools
import gc
import queue
import threading
import types
from typing import Any

import torch

from ... import _log, _text
from ..._owner import is_user_class
from ..graph.encoder import WRAP_IT, Encoder
from ..graph.moves import settle_optimizer
from ..graph.nodes import MODULE_TABLES, Node
from ..graph.report import ResumeReport
from ..graph.restorer import MISSING, Restorer
from ..object_registry import TrackedObject
from ..objects import kinds, members, native, sharded, values
from ..objects.kinds import Kind
from ..objects.looking import is_a
from ..rebuilding import can_be_rebuilt
from .fields import dropped, restore_fields, save_fields


def save_instance(encoder: Encoder, node: Node, value: Any, tracked: TrackedObject | None) -> None:
    node["cls"] = values.name_of(cls := sharded.own_class(value))
    if is_user_class(cls):
        node["class"] = encoder.child("__class__", cls)
    if hasattr(type(value), "cache_info") and value.cache_info().currsize and (what := _cache_contents(encoder, value)):
        encoder.problems.append(
            f"`{encoder.where()}` has a cache of {what}, which cannot be saved. Keep them in a dict"
        )
    if is_a(value, queue.Queue):
        encoder.queues.append(encoder.where())
    save_fields(encoder, node, value, tracked)
    if node["kind"] == Kind.INSTANCE and kinds.has_native_state(value):
        _save_native(encoder, node, value)


def _cache_contents(encoder: Encoder, function: Any) -> str:
    """What a cache holds that calling the function again would not give."""
    code = getattr(function.__wrapped__, "__code__", None)
    names = getattr(code, "co_names", ())
    if any(word in name for name in names for word in ("rand", "normal", "uniform")):
        return "random values"
    arguments: list[object] = []
    is_method = getattr(code, "co_varnames", ())[:1] == ("self",)
    for held in gc.get_referents(function)[:99]:
        if type(held) is tuple and held and is_method:  # of `self`, only what the method names
            own = members.parts(held[0], kinds.kind_of(held[0]))
            arguments += [held[1:], *(own[name] for name in names if name in own)]
        elif type(held) is tuple:
            arguments.append(held)
    reached = encoder.registry.reachable({"": [function.__wrapped__, *arguments]})
    return "a model's results" * any(
        getattr(one, "requires_grad", False) is True for one, kind, _, _ in reached if kind is Kind.TENSOR
    )


def save_module(encoder: Encoder, node: Node, module: torch.nn.Module, tracked: TrackedObject | None) -> None:
    save_instance(encoder, node, module, tracked)
    if is_a(module, torch.nn.RNNBase):
        encoder.recurrent.append((encoder.where(), module))
    for group in MODULE_TABLES:
        if names := [name for name, _ in vars(module)[group].items()]:
            node[group] = names
    if module._non_persistent_buffers_set:
        node["volatile"] = sorted(module._non_persistent_buffers_set)
    if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
        try:
            node["extra"] = encoder.child("extra_state", module.get_extra_state())
        except RuntimeError as error:
            if not is_a(module, torch.jit.ScriptModule):  # which has the method, and refuses it
                encoder.problem(module, f"cannot be saved whole: its get_extra_state() raised {_text.cause(error)}")


def save_protocol(encoder: Encoder, node: Node, value: Any, tracked: TrackedObject | None) -> None:
    encoder.in_protocol += 1  # its state_dict() answers for what cannot be saved otherwise
    try:
        save_instance(encoder, node, value, tracked)
    finally:
        encoder.in_protocol -= 1
    try:
        state = value.state_dict()
    except Exception as error:
        encoder.unsaved(node, value, f"cannot be saved: its state_dict() raised {type(error).__name__}: {error}")
    else:
        node["state"] = encoder.child("state_dict()", state)


def save_opaque(encoder: Encoder, node: Node, value: object, tracked: TrackedObject | None) -> None:
    node["cls"] = values.name_of(type(value))
    if kinds.has_native_state(value):
        _save_native(encoder, node, value)


def _save_native(encoder: Encoder, node: Node, value: object) -> None:
    if node.get("unchanged"):
        return
    if (recipe := native.recipe(value)) is not None:
        node["native"] = encoder.child("state", recipe)
    elif not callable(value):  # a function of a C extension
        encoder.problem(value, f"cannot be saved. {WRAP_IT}")
        node["unsaved"] = True


def restore_instance(restorer: Restorer, index: int, node: Node, live: object, path: str) -> object:
    if values.short_name(node["cls"]) != type(live).__name__:
        if restorer.original(node, live):
            return restorer.report.other_class(path, values.short_name(node["cls"]), live)
        live, present = _made_natively(restorer, node, path) if "native" in node else blank_object(restorer, node), live
        if live is MISSING:
            return restorer.missing(node, present, path)
    elif "native" in node:
        live = _refilled(restorer, index, node, live, path)
    restorer.settle(index, live)
    # A one-cycle schedule raises an error past its end, so a longer run needs the user's longer schedule.
    overrides = kinds.is_optimizer_or_scheduler(live) and node["fields"].get("total_steps") == vars(live).get(
        "total_steps"
    )
    restorer.in_optimizer += overrides
    restore_fields(restorer, index, node, live, path)
    restorer.in_optimizer -= overrides
    if restorer.moves.moved and is_a(live, torch.optim.Optimizer):
        restorer.last_writes.append(functools.partial(settle_optimizer, live))
    return live


def restore_module(restorer: Restorer, index: int, node: Node, live: object, path: str) -> Any:
    has_to_fit = restorer.original(node, live) and not restorer.may_differ(live)
    if is_a(live, torch.nn.Module) and (has_to_fit or _is_alike(restorer, node, live)):
        later = dropped(restorer, node, live, members.parts(live, Kind.MODULE))
        restorer.report.check_module(restorer.graph, node, live, path, strict=restorer.strict, but_not=later)
    else:
        live, present = blank_object(restorer, node), live
        if live is MISSING:
            return restorer.missing(node, present, path)
    restorer.settle(index, live)
    restore_fields(restorer, index, node, live, path)
    if "extra" in node:
        extra = restorer.resolve(node["extra"], MISSING, path)
        restorer.writes.append(lambda: live.set_extra_state(extra))
    return live


def _is_alike(restorer: Restorer, node: Node, live: torch.nn.Module) -> bool:
    """For a module that is merely in the same place: the run may have replaced it with another."""
    trial = ResumeReport()
    trial.check_module(restorer.graph, node, live, "", strict=True)
    return not trial.misfits and not trial.reasons


def restore_protocol(restorer: Restorer, index: int, node: Node, live: object, path: str) -> object:
    if not hasattr(live, "load_state_dict"):
        if values.short_name(node["cls"]) == "GradScaler":
            live = torch.amp.GradScaler(restorer.resolve(node["fields"].get("_device", "cpu"), MISSING, "device"))
        elif (blank := blank_object(restorer, node) if node["fields"] else MISSING) is not MISSING:
            live = blank
        else:
            return restorer.missing(node, live, path)
    restorer.settle(index, live)
    start, has_state_dict = len(restorer.writes), id(live) not in restorer.blanks
    restorer.in_protocol += has_state_dict
    restore_fields(restorer, index, node, live, path)
    restorer.in_protocol -= has_state_dict
    if not restorer.is_early:
        of_fields = restorer.writes[start:]
        state = restorer.resolve(node["state"], MISSING, f"{path}.state_dict()")
        # The attributes again, since load_state_dict() may reset those that it knows nothing of.
        restorer.writes += [lambda: restorer.report.load_state(live, state, path), *of_fields]
        if kinds.is_dataset(live):
            restorer.writes.append(functools.partial(_drop_other_attributes, live, node))
    return live


def _drop_other_attributes(dataset: object, node: Node) -> None:
    """Its load_state_dict() may have noted where to start, and the next pass would then start there too."""
    for name in members.parts(dataset, Kind.PROTOCOL).keys() - node["fields"].keys():
        members.delete_attribute(dataset, name)


def restore_opaque(restorer: Restorer, index: int, node: Node, live: object, path: str) -> object:
    is_alike = live is not MISSING and values.name_of(type(live)) == node.get("cls")
    if "native" in node:
        made = _refilled(restorer, index, node, live, path) if is_alike else _made_natively(restorer, node, path)
        return restorer.missing(node, live, path) if made is MISSING else restorer.settle(index, made)
    return restorer.missing(node, live, path) if live is MISSING and node.get("unchanged") else live


def blank_object(restorer: Restorer, node: Node) -> Any:
    cls = values.look_up(node["cls"])
    if not can_be_rebuilt(cls):
        return MISSING
    try:
        base: Any = threading.local if issubclass(cls, threading.local) else object
        blank = types.SimpleNamespace() if cls is types.SimpleNamespace else base.__new__(cls)
    except TypeError:
        return MISSING
    if is_a(blank, torch.nn.Module):
        torch.nn.Module.__init__(blank)
        blank._non_persistent_buffers_set.update(node.get("volatile", ()))
    elif is_a(blank, torch.optim.Optimizer):
        torch.optim.Optimizer.__setstate__(blank, {"defaults": {}})
    elif is_a(blank, torch.utils.data.DataLoader):
        vars(blank)["_iterator"] = None
    restorer.blanks.add(id(blank))
    return blank


def _made_natively(restorer: Restorer, node: Node, path: str) -> Any:
    cls = values.look_up(node["cls"])
    if not (restorer.is_resuming and native.can_be_made(cls)):
        return MISSING
    try:
        return native.make(cls, restorer.resolve_at_once(node["native"], path))
    except Exception:  # the caller names the object
        _log.ignored("making a native object")
        return MISSING


def _refilled(restorer: Restorer, index: int, node: Node, live: object, path: str) -> Any:
    if index in restorer.paired and not restorer.original(node, live):
        return live
    recipe = restorer.resolve_at_once(node["native"], path)
    is_in_place = restorer.original(node, live) and recipe["state"] is not None
    if not is_in_place and (made := _made_natively(restorer, node, path)) is not MISSING:
        return made

    def refill() -> None:
        try:
            native.refill(live, recipe)
        except Exception as error:
            restorer.report.reasons.append(f"`{path}` refused its state: {_text.clip(_text.cause(error), 200)}")

    restorer.writes.append(refill)
    return live
