"""Puts the notebook back as it was, when a resume is refused or given up after some of the cell has run.

A change that cannot be undone, such as a draw from a generator, is named instead.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from .._state import fingerprint
from .._state.checksum import checksum, is_by_columns, is_on_disk
from .._state.object_registry import TrackedObject, native_checksum
from .._state.objects import kinds, members, native, randomness, set_order, sharded
from .._state.objects.kinds import Kind
from .._state.objects.looking import is_a, own_attributes

_ALWAYS_COPIED = 2**24  # bytes; a larger input is copied only if the cell can be seen to change it
_HAS_ATTRIBUTES = (Kind.INSTANCE, Kind.PROTOCOL, Kind.MODULE, Kind.ITERATOR)


class Undo:
    """Copies of what the way back may change."""

    def __init__(self, namespace: dict[str, object], room: int) -> None:
        """`room` is the memory that copies may take."""
        self.names: set[str] = set()  # the variables to bind as they were; other cells may be using the rest
        self._namespace, self._before, self._room = namespace, dict(namespace), room
        self._random = randomness.capture(randomness.global_generators())
        self._steps: dict[int, Callable[[], object]] = {}
        self._watched: dict[str, Callable[[], bool]] = {}  # too large to copy: whether each has changed

    def keep_all(self, objects: Iterable[TrackedObject], changed_by_the_cell: Collection[str]) -> None:
        for tracked in objects:
            value = tracked.get()
            is_data = tracked.kind in (Kind.TENSOR, Kind.ARRAY, Kind.TABLE)
            size = fingerprint.byte_count(value) if is_data and not kinds.is_lazy(value) else 0
            is_left_alone = tracked.is_input and size > _ALWAYS_COPIED and tracked.origin not in changed_by_the_cell
            if not is_left_alone and size <= self._room:
                self._room -= size
                self.keep(value)
                if kinds.has_native_state(value):  # it may have no way of being put back
                    self._watched[tracked.origin] = functools.partial(_native_differs, value, native_checksum(value))
            elif not tracked.is_input:
                self._watched[tracked.origin] = functools.partial(_differs, value, checksum(value))
            if tracked.is_input and (is_left_alone or not is_data or id(value) not in self._steps):
                self._watched[tracked.origin] = functools.partial(_has_changed, tracked, tracked.digest)

    def keep(self, value: object) -> None:
        """Its own contents, and not those of the objects that it holds."""
        if id(value) not in self._steps and (step := restorer_of(value)):
            self._steps[id(value)] = step

    def restore(self) -> list[str]:
        """Return the names of what has changed and could not be put back."""
        with torch.inference_mode(False), torch.no_grad():
            for step in reversed(self._steps.values()):
                step()
        for name in self.names:
            if name in self._before:
                self._namespace[name] = self._before[name]
            else:
                self._namespace.pop(name, None)
        randomness.restore(self._random, randomness.global_generators())
        return [name for name, has_changed in self._watched.items() if has_changed()]


def _differs(value: object, before: int | None) -> bool:
    return checksum(value) != before


def _native_differs(value: object, before: int | None) -> bool:
    return native_checksum(value) != before


def _has_changed(tracked: TrackedObject, before: int | None) -> bool:
    tracked.by_columns = is_by_columns(before)
    tracked.stamp(tracked.get())
    return tracked.digest != before


def restorer_of(value: Any) -> Callable[[], object] | None:
    """A function that gives the object its present contents again."""
    kind = kinds.kind_of(value)
    if kind is Kind.TENSOR:
        return _of_tensor(value)
    if kind is Kind.ARRAY and value.flags.writeable and not is_on_disk(value):
        return functools.partial(_refill_array, value, value.copy())
    if kind is Kind.TABLE and hasattr(value, "index"):
        return functools.partial(value.__init__, value.copy())
    if kind is Kind.RANDOM:
        return functools.partial(randomness.set_state, value, randomness.state_of(value))
    if is_a(value, list | set | collections.deque):
        return functools.partial(members.refill, value, list(value), set_order.layout_of(value))
    if kind is Kind.MAPPING:
        return functools.partial(_refill_mapping, value, members.parts(value, kind))
    if kind is Kind.CODE:
        assignable = {name: part for name, part in members.parts(value, kind).items() if name.isidentifier()}
        return functools.partial(_reassign, value, assignable)
    if kind is Kind.OPAQUE and (recipe := native.recipe(value)):
        return functools.partial(_refill_native, value, recipe, native_checksum(value))
    return _of_attributes(value, kind) if kind in _HAS_ATTRIBUTES else None


def _of_tensor(tensor: torch.Tensor) -> Callable[[], object] | None:
    if kinds.is_lazy(tensor) or tensor.is_meta or tensor.is_inference() or not tensor.is_leaf or tensor.is_nested:
        return None
    is_plain = not sharded.is_distributed(tensor)
    memory, learns, grad = sharded.local(tensor).detach(), tensor.requires_grad, tensor.grad
    copied, of_grad = memory.to("cpu", copy=True), None if grad is None else _of_tensor(grad)
    hooks, attributes = dict(tensor._backward_hooks or {}), dict(vars(tensor))

    def restore() -> None:
        if checksum(memory) != checksum(copied):
            memory.copy_(copied)
        if is_plain and memory.layout is torch.strided and not tensor.is_set_to(memory):
            tensor.data = memory
        tensor.requires_grad_(learns).grad = grad
        _refill_mapping(vars(tensor), attributes)
        _refill_mapping(tensor._backward_hooks or {}, hooks)
        if of_grad:
            of_grad()

    return restore


def _of_attributes(value: object, kind: Kind) -> Callable[[], object]:
    own = own_attributes(value)
    # A module's weights and hooks, and an optimizer's hooks, are in tables that are not tracked themselves.
    has_tables = kind is Kind.MODULE or kinds.is_optimizer_or_scheduler(value)
    tables = [(table, dict(table)) for table in [own, *(own.values() if has_tables else ())] if isinstance(table, dict)]
    slots = {name: part for name, part in members.attributes(value).items() if name not in own}

    def restore() -> None:
        for table, contents in tables:
            _refill_mapping(table, contents)
        for name, part in slots.items():
            members.set_attribute(value, name, part)

    return restore


def _refill_array(array: Any, copied: object) -> None:
    if checksum(array) != checksum(copied):
        array[...] = copied


def _refill_native(value: object, recipe: dict[str, object], before: int | None) -> None:
    if _native_differs(value, before):
        native.refill(value, recipe)


def _refill_mapping(mapping: object, contents: dict[Any, Any]) -> None:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    if [*map(id, base.values(mapping))] != [*map(id, contents.values())]:
        base.clear(mapping)
        for key, part in contents.items():
            base.__setitem__(mapping, key, part)


def _reassign(code: object, parts: dict[str, object]) -> None:
    now = members.parts(code, Kind.CODE)
    for name, part in parts.items():
        if now.get(name) is not part and not isinstance(code, functools.partial) and not name.startswith("__"):
            members.set_part(code, name, part)
