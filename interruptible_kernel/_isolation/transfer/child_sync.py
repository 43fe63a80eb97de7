"""The training process's side of the objects that it shares with the notebook: sends results, and takes edits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..._state.object_registry import reference_to
from ..._state.objects import kinds, randomness
from ..._state.objects.kinds import Kind
from . import changes
from .pickling import NotTransferred, Pickled, Pickling, unpack

# The pickled parts that are not variables.
CHANGES, VALUE, TABLE = "<changes>", "<value>", "<table>"


@dataclass
class Results:
    """What the run has changed, for the notebook."""

    pickled: Pickled
    paths: dict[int, str]  # of the shared objects, by token; any other is forgotten
    names: frozenset[str]
    deleted: list[str]
    random: randomness.States
    hooks_made: int


@dataclass
class _Shared:
    """An object that both processes have, with a stamp of how it last was."""

    get: Callable[[], Any]
    stamp: object


class ChildSync:
    """Belongs to the relay's thread, which uses it only while the run is paused or over."""

    def __init__(self, namespace: dict[str, object], names: Iterable[str], shared: Mapping[int, Any]) -> None:
        self._namespace, self._names = namespace, set(names)
        self._shared = {token: _Shared(reference_to(value), changes.stamp(value)) for token, value in shared.items()}
        self._first_new = max(shared, default=0) + 1
        self._tokens = itertools.count(self._first_new)
        self._bound = {name: reference_to(value) for name, value in namespace.items()}

    def results(self, value: object, shard_names: Mapping[tuple[Any, ...], str] | None) -> Results:
        """What has changed since the start, or since the last call."""
        namespace, rebound = self._namespace, self._rebound()
        self._names |= rebound
        found = changes.walk(self._names, namespace)
        paths = {id(one): path for path, one in found.items()}
        live = self._still_shared(paths)
        tokens = {id(one): token for token, one in live.items()}
        resent = {id(one) for one in found.values() if id(one) not in tokens and changes.is_sealed(one)}
        rebound |= {name for name in self._names if id(namespace.get(name)) in resent}
        updates = [(one, changes.change(one, self._stamp(token, one), resent)) for token, one in live.items()]
        new = {next(self._tokens): one for one in found.values() if id(one) not in tokens and id(one) not in resent}
        pickling = Pickling(
            namespace, tokens, {id(one) for one in new.values()}, compacts=True, shard_names=shard_names
        )

        def table() -> dict[int, Any]:
            return {token: one for token, one in new.items() if id(one) in pickling.met}

        parts = {name: namespace[name] for name in sorted(rebound & self._names & namespace.keys())}
        parts |= {CHANGES: [pair for pair in updates if pair[1] is not None], VALUE: value}
        pickled = pickling.pack(parts, lambda: {TABLE: table()})
        live |= table()
        self._shared = {token: _Shared(reference_to(one), changes.stamp(one)) for token, one in live.items()}
        deleted, self._bound = (
            self._bound.keys() - namespace.keys(),
            {n: reference_to(one) for n, one in namespace.items()},
        )
        return Results(
            pickled,
            {token: paths.get(id(one), "") for token, one in live.items()},
            frozenset(self._names),
            list(deleted),
            randomness.capture(randomness.global_generators()),
            torch.utils.hooks.RemovableHandle.next_id,
        )

    def take_edits(self, pickled: Pickled, names: Iterable[str]) -> None:
        """They name objects by path, so that every rank can follow them."""
        found = changes.walk(names, self._namespace)
        parts = dict(unpack(pickled, self._namespace, lambda path: found.get(path, NotTransferred(path))))
        changed = apply_parts(parts, self._namespace)
        # The run puts some of them back, so the next results have to cover them all.
        self._bound = {name: get for name, get in self._bound.items() if name not in parts}
        for shared in self._shared.values():
            shared.stamp = None if id(shared.get()) in changed else shared.stamp

    def flush_files(self) -> None:
        """What is still in a buffer would end with this process."""
        changes.flush_files(changes.walk(self._names | self._rebound(), self._namespace).values())

    def _rebound(self) -> set[str]:
        now = dict(self._namespace)
        return {name for name in now if name not in self._bound or self._bound[name]() is not now[name]} - {
            "__builtins__"
        }

    def _still_shared(self, reachable: Mapping[int, str]) -> dict[int, object]:
        live = {token: one for token, shared in self._shared.items() if (one := shared.get()) is not None}
        return {
            token: one
            for token, one in live.items()
            if (token < self._first_new or id(one) in reachable)
            and not (kinds.kind_of(one) is Kind.OPAQUE and changes.stamp(one) != self._shared[token].stamp)
        }

    def _stamp(self, token: int, value: object) -> object:
        """None for weights: their gradients and hooks are not in the stamp."""
        return None if torch.is_tensor(value) and value.requires_grad else self._shared[token].stamp


def apply_parts(parts: Mapping[str, Any], namespace: dict[str, object]) -> set[int]:
    """Return the ids of the objects that were changed in place."""
    updates = [(value, changed) for value, changed in parts[CHANGES] if not is_missing(value)]
    for value, changed in updates:
        changes.apply(value, changed, is_missing)
    namespace.update((name, one) for name, one in parts.items() if not name.startswith("<") and not is_missing(one))
    return {id(value) for value, _ in updates}


def is_missing(value: object) -> bool:
    return type(value) is NotTransferred
