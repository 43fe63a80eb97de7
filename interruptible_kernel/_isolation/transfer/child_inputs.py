"""What a training process needs from the notebook, and what cannot cross to it.

A fork has it all already, except other threads and processes. A spawned process gets it pickled.
"""

from __future__ import annotations

import ast
import dataclasses
import linecache
import pickle
import re
import threading
from collections.abc import Collection
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from ... import _log, _text
from ..._data import loaders
from ..._errors import BadInput
from ..._health import stacks
from ..._owner import is_user_class
from ..._state.object_registry import TrackedObject, reference_to
from ..._state.objects import kinds, members, randomness
from ..._state.objects.kinds import Kind
from ..._state.walk import variable_of
from ..._tracing.baseline import PreviousRun
from . import changes
from .child_sync import CHANGES, TABLE, apply_parts
from .pickling import Pickled, Pickling, unpack

_SAFE_TO_FORK = ("IPython", "ipykernel", "ipywidgets", "interruptible_kernel", "logging", "matplotlib", "tqdm", "zmq")
_kept_alive: list[object] = []


@dataclass
class ChildInputs:
    """The variables that the cell needs, and the objects under them."""

    names: frozenset[str]
    shared: dict[int, object]  # by token
    earlier: PreviousRun | None
    had_workers: list[Any] = dataclasses.field(default_factory=list)  # loaders with persistent ones

    def start_own_workers(self) -> None:
        """Start this process's own workers, since a loader's first pass draws more random numbers than later ones."""
        for loader in self.had_workers:
            _kept_alive.append(loaders.persistent_iterator(loader))  # its end would end the notebook's workers
            generators = randomness.global_generators() | ({"own": loader.generator} if loader.generator else {})
            states, loader._iterator = randomness.capture(generators), None
            iter(loader)
            randomness.restore(states, generators)


def named_in_text(tree: ast.Module) -> set[str]:
    """As in `!echo {path}`, `%time f(x)` and `eval("x")`."""
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return {word for text in texts for word in re.findall(r"[^\W\d]\w*", text)}


def checked_for_a_fork(inputs: ChildInputs, namespace: dict[str, object]) -> ChildInputs:
    inputs.had_workers = _with_workers(inputs)
    problems = []
    found = changes.walk(inputs.names, namespace)
    changes.flush_files(found.values())  # or both processes would write what is in their buffers
    for path, value in found.items():
        if what := _helper_of(value, 5) if changes.is_sealed(value) else "":
            problems.append(f"`{variable_of(path)}` relies on a {what} of the kernel ({type(value).__name__})")
    _refuse(problems)
    return inputs


def pack(
    inputs: ChildInputs, namespace: dict[str, object], needed: Collection[str], provided: dict[str, object]
) -> Pickled:
    inputs.had_workers = _with_workers(inputs)
    earlier = inputs.earlier
    pickling = Pickling(
        namespace,
        watched={id(one) for one in inputs.shared.values()},
        arrays=[one for one in inputs.shared.values() if kinds.kind_of(one) is Kind.ARRAY],
        follows_globals=lambda name: provided.get(name) is not namespace[name],
    )
    # The other process imports the user's modules afresh, so it needs what has been set on them since.
    imported = [one for one in inputs.shared.values() if _is_imported(one)]
    updates = [(one, (_set_since_import(one, namespace), ())) for one in imported]

    def last() -> dict[str, Any]:
        shared = {token: one for token, one in inputs.shared.items() if id(one) in pickling.met}
        travelling = (
            [_travelling(tracked) for tracked in earlier.objects if id(tracked.get()) in pickling.met]
            if earlier
            else []
        )
        rest = earlier and (earlier.initial, earlier.left, travelling)
        return {TABLE: (inputs.names, shared, rest, inputs.had_workers, stacks.cell_sources())}

    try:
        pickled = pickling.pack({name: namespace[name] for name in sorted(inputs.names)} | {CHANGES: updates}, last)
    except pickle.PicklingError as error:
        _refuse([str(error)])
    only_mentioned = inputs.names - {*needed}
    left = {name: classes for name, classes in pickled.left.items() if name not in (CHANGES, TABLE, *only_mentioned)}
    _refuse([f"`{name}` cannot be pickled ({', '.join(classes)})" for name, classes in left.items()])
    return pickled


def unpickle_into(pickled: Pickled, namespace: dict[str, object]) -> ChildInputs:
    parts: dict[str, Any] = {}
    try:
        for name, value in unpack(pickled, namespace, lambda token: None):
            parts[name] = value
            apply_parts({CHANGES: [], name: value}, namespace)  # at once: unpickling the next may run the user's code
    except pickle.UnpicklingError as error:
        _refuse([str(error)])
    names, shared, rest, had_workers, sources = parts[TABLE]
    linecache.cache.update({file: (sum(map(len, lines)), None, lines, file) for file, lines in sources.items()})
    earlier = rest and PreviousRun([_arrived(*tracked) for tracked in rest[2]], rest[0], rest[1], {})
    return ChildInputs(names, shared, earlier, had_workers)


def _is_imported(value: object) -> bool:
    return changes.is_users_module(value) or (
        isinstance(value, type) and value.__module__ != "__main__" and is_user_class(value)
    )


def _set_since_import(owner: object, namespace: dict[str, object]) -> dict[str, object]:
    patches = {name: part for name, part in vars(owner).items() if getattr(part, "__globals__", None) is namespace}
    return {name: part for name, part in members.parts(owner, Kind.CODE).items() if name.isidentifier()} | patches


def _travelling(tracked: TrackedObject) -> tuple[dict[str, object], object, bool]:
    fields = {name: part for name, part in vars(tracked).items() if name not in ("get", "sources")}
    return fields, tracked.get(), tracked.is_unchanged()


def _arrived(fields: dict[str, Any], value: object, is_unchanged: bool) -> TrackedObject:
    tracked = TrackedObject(get=reference_to(value), **fields)
    if is_unchanged:
        tracked.renew_stamp()
    return tracked


def _with_workers(inputs: ChildInputs) -> list[object]:
    found = (one for one in inputs.shared.values() if isinstance(one, torch.utils.data.DataLoader))
    return [loader for loader in found if loaders.persistent_iterator(loader) is not None]


def _helper_of(value: Any, depth: int) -> str:
    """A thread or process that works for the object, as one does for a SummaryWriter."""
    if isinstance(value, threading.Thread | BaseProcess):
        with _log.ignoring((AssertionError, ValueError), "asking after a process that has closed"):
            return ("thread" if isinstance(value, threading.Thread) else "worker process") * value.is_alive()
    kind = kinds.kind_of(value)
    if not depth or kind in (Kind.CODE, Kind.SCALAR) or str(type(value).__module__).startswith(_SAFE_TO_FORK):
        return ""
    if kind in (Kind.SEQUENCE, Kind.MAPPING):
        parts = list(members.parts(value, kind).values()) if len(value) < 100 else []
    else:
        parts = list(members.attributes(value).values())
        if kind is Kind.ITERATOR and not parts:
            parts = [part for part in loaders.referents(value) if not isinstance(part, dict)]
    return next(filter(None, (_helper_of(part, depth - 1) for part in parts)), "")


def _refuse(problems: list[str]) -> None:
    if problems:
        raise BadInput(
            f"The cell needs what cannot cross to another process:{_text.bullets(problems)}\n"
            "Move the lines that make it into this cell, above the loop. Nothing was run."
        )
