"""The training process's side of the objects that it shares with the notebook: sends results, and takes edits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._state import kinds, randomness
from .._state.kinds import Kind
from .._state.marks import reference_to
from . import contents
from .parcel import Packing, Parcel, StayedBehind, unpack

# Parts of a parcel that are not variables.
CHANGES, VALUE, TABLE = "<changes>", "<value>", "<table>"


@dataclass
class Results:
    parcel: Parcel
    paths: dict[int, str]  # of the shared objects, by token; any other is forgotten
    names: frozenset[str]
    deleted: list[str]
    random: randomness.States
    hooks_made: int


@dataclass
class _Shared:
    get: Callable[[], Any]
    stamp: Any


class Mirror:
    def __init__(self, namespace: dict[str, Any], names: Iterable[str], shared: Mapping[int, Any]) -> None:
        self._namespace, self._names = namespace, set(names)
        self._shared = {token: _Shared(reference_to(value), contents.stamp(value)) for token, value in shared.items()}
        self._first_new = max(shared, default=0) + 1
        self._tokens = itertools.count(self._first_new)
        self._bound = {name: reference_to(value) for name, value in namespace.items()}

    def results(self, value: object, shard_names: Mapping[tuple[Any, ...], str] | None) -> Results:
        """What has changed since the start, or since the last call."""
        namespace, rebound = self._namespace, self._rebound()
        self._names |= rebound
        found = contents.walk(self._names, namespace)
        paths = {id(one): path for path, one in found.items()}
        live = self._still_shared(paths)
        tokens = {id(one): token for token, one in live.items()}
        resent = {id(one) for one in found.values() if id(one) not in tokens and contents.is_sealed(one)}
        rebound |= {name for name in self._names if id(namespace.get(name)) in resent}
        changes = [(one, contents.change(one, self._stamp(token, one), resent)) for token, one in live.items()]
        new = {next(self._tokens): one for one in found.values() if id(one) not in tokens and id(one) not in resent}
        packing = Packing(namespace, tokens, {id(one) for one in new.values()}, compacts=True, shard_names=shard_names)

        def table() -> dict[int, Any]:
            return {token: one for token, one in new.items() if id(one) in packing.met}

        parts = {name: namespace[name] for name in sorted(rebound & self._names & namespace.keys())}
        parts |= {CHANGES: [pair for pair in changes if pair[1] is not None], VALUE: value}
        parcel = packing.pack(parts, lambda: {TABLE: table()})
        live |= table()
        self._shared = {token: _Shared(reference_to(one), contents.stamp(one)) for token, one in live.items()}
        deleted, self._bound = (
            self._bound.keys() - namespace.keys(),
            {n: reference_to(one) for n, one in namespace.items()},
        )
        return Results(
            parcel,
            {token: paths.get(id(one), "") for token, one in live.items()},
            frozenset(self._names),
            list(deleted),
            randomness.capture(randomness.global_generators()),
            torch.utils.hooks.RemovableHandle.next_id,
        )

    def take_edits(self, parcel: Parcel, names: Iterable[str]) -> None:
        """They name objects by path, so that every rank can follow them."""
        found = contents.walk(names, self._namespace)
        parts = dict(unpack(parcel, self._namespace, lambda path: found.get(path, StayedBehind(path))))
        changed = apply_parts(parts, self._namespace)
        # The run puts some of them back, so the next results have to cover them all.
        self._bound = {name: get for name, get in self._bound.items() if name not in parts}
        for shared in self._shared.values():
            shared.stamp = None if id(shared.get()) in changed else shared.stamp

    def flush_files(self) -> None:
        """What is still in a buffer would end with this process."""
        contents.flush_files(contents.walk(self._names | self._rebound(), self._namespace).values())

    def _rebound(self) -> set[str]:
        now = dict(self._namespace)
        return {name for name in now if name not in self._bound or self._bound[name]() is not now[name]} - {
            "__builtins__"
        }

    def _still_shared(self, reachable: Mapping[int, str]) -> dict[int, Any]:
        live = {token: one for token, shared in self._shared.items() if (one := shared.get()) is not None}
        return {
            token: one
            for token, one in live.items()
            if (token < self._first_new or id(one) in reachable)
            and not (kinds.kind_of(one) is Kind.OPAQUE and contents.stamp(one) != self._shared[token].stamp)
        }

    def _stamp(self, token: int, value: object) -> Any:
        """None for weights: their gradients and hooks are not in the stamp."""
        return None if torch.is_tensor(value) and value.requires_grad else self._shared[token].stamp


def apply_parts(parts: Mapping[str, Any], namespace: dict[str, Any]) -> set[int]:
    """Return the ids of the objects that were changed in place."""
    changes = [(value, changed) for value, changed in parts[CHANGES] if not is_missing(value)]
    for value, changed in changes:
        contents.apply(value, changed, is_missing)
    namespace.update((name, one) for name, one in parts.items() if not name.startswith("<") and not is_missing(one))
    return {id(value) for value, _ in changes}


def is_missing(value: object) -> bool:
    return type(value) is StayedBehind
