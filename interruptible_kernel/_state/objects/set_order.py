"""Saves and restores the order in which a set gives its items.

That order follows from the set's hash table, and so from its history: a set refilled with the same items may give them
in another order, and `random.sample(list(pool), k)` then draws others. Python has no way to set the table, so it is
read and written here through ctypes, after a check that its structure is the expected one.

A table is of use only if the items hash as they did. Strings and most objects hash differently in each process. No
other thread may change a set while it is arranged.
"""

from __future__ import annotations

import array
import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

_EMPTY, _ITEM, _REMOVED = range(3)
_SMALLEST = 8  # slots


class Layout(NamedTuple):
    """A hash table without its items, which fill it in their order of iteration."""

    slots: bytes
    hashes: int  # a digest of the items' hashes
    next_pop: int


class _PySetObject(ctypes.Structure):
    """CPython's structure. Each slot of `table` is two words: an object's address and its hash."""

    _fields_ = (
        ("header", ctypes.c_char * object.__basicsize__),
        ("fill", ctypes.c_ssize_t),
        ("used", ctypes.c_ssize_t),
        ("mask", ctypes.c_ssize_t),
        ("table", ctypes.POINTER(ctypes.c_ssize_t)),
        ("hash", ctypes.c_ssize_t),
        ("finger", ctypes.c_ssize_t),
        ("smalltable", ctypes.c_ssize_t * (2 * _SMALLEST)),
        ("weakreflist", ctypes.c_void_p),
    )


def layout_of(value: object) -> Layout | None:
    """None for anything but a set, and on a Python whose sets are built otherwise."""
    if not issubclass(type(value), set | frozenset) or not (removed := _address_of_removed()):
        return None
    slots = _slots(value)
    marks = bytes(_REMOVED if address == removed else _ITEM if address else _EMPTY for address, _ in slots)
    hashes = hash(tuple(hashed for address, hashed in slots if address not in (0, removed)))
    return Layout(marks, hashes, _structure(value).finger)


def applies(layout: Layout, items: Sequence[object]) -> bool:
    """Whether the layout is sound, and these items hash as its own did."""
    size = len(layout.slots)
    is_sound = size >= _SMALLEST and size.bit_count() == 1 and 5 * (size - layout.slots.count(_EMPTY)) < 3 * size
    return is_sound and layout.slots.count(_ITEM) == len(items) and hash(tuple(map(hash, items))) == layout.hashes


def arrange(value: Any, items: Sequence[object], layout: Layout | None) -> None:
    """Give that layout to a set that holds these items. A frozenset's table has to be of the right size already."""
    if not (layout and (removed := _address_of_removed()) and applies(layout, items)) or layout_of(value) == layout:
        return
    if isinstance(value, set):
        _empty_to_size(value, len(layout.slots))
        set.update(value, list(items))
    base: Any = set if isinstance(value, set) else frozenset
    own = {item: item for item in base.__iter__(value)}
    if len(own) != len(items) or own.keys() != set(items) or _structure(value).mask + 1 != len(layout.slots):
        return
    # The same objects in other slots, so no reference count changes.
    filled = ((id(own[item]), hash(item)) for item in items)
    slots = [next(filled) if mark == _ITEM else (removed, -1) if mark else (0, 0) for mark in layout.slots]
    before = _slots(value)
    _write(value, slots)
    _structure(value).finger = layout.next_pop
    if not all(base.__contains__(value, item) for item in items):  # the layout was damaged
        _write(value, before)


def frozen(cls: Any, items: Sequence[object], layout: Layout | None) -> Any:
    """A new frozenset. The size of its table depends on what it is made from."""
    made = cls(items)
    if layout and (now := layout_of(made)) and len(now.slots) != len(layout.slots):
        made = cls(dict.fromkeys(items))
    arrange(made, items, layout)
    return made


def _empty_to_size(value: set[object], size: int) -> None:
    set.clear(value)
    if size > _SMALLEST:
        fillers = dict.fromkeys(range(size // 4 + 1))  # a set makes room for twice a dict's length
        set.update(value, fillers)
        for filler in fillers:
            set.discard(value, filler)
        _write(value, [(0, 0)] * (_structure(value).mask + 1))


def _structure(value: object) -> _PySetObject:
    return _PySetObject.from_address(id(value))


def _slots(value: object) -> list[tuple[int, int]]:
    structure = _structure(value)
    words = structure.table[: 2 * (structure.mask + 1)]
    return list(zip(words[::2], words[1::2], strict=True))


def _write(value: object, slots: list[tuple[int, int]]) -> None:
    """In one operation that holds the GIL, so that the garbage collector never sees half a table."""
    words = array.array("q", [word for slot in slots for word in slot])
    structure = _structure(value)
    structure.fill = sum(1 for address, _ in slots if address)
    table = (ctypes.c_int64 * len(words)).from_address(ctypes.addressof(structure.table.contents))
    memoryview(table).cast("B")[:] = memoryview(words).cast("B")


@functools.cache
def _address_of_removed() -> int:
    """Of the object that marks a slot whose item was removed; 0 if a set is not as `_PySetObject` has it."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    is_usual = sys.implementation.name == "cpython" and has_gil and ctypes.sizeof(ctypes.c_ssize_t) == 8
    if not is_usual or set.__basicsize__ != ctypes.sizeof(_PySetObject):
        return 0
    trial = {1, 3}
    trial.pop()
    found = _structure(trial)
    if (found.fill, found.used, found.mask + 1, found.finger) != (2, 1, _SMALLEST, 2):
        return 0
    slots = _slots(trial)
    return slots[1][0] if (slots[1][1], slots[3]) == (-1, (id(3), 3)) else 0
