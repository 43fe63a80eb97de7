"""Turns long runs of Python's numbers into tensors, and remembers them from one checkpoint to the next.

A number cannot change. So a block that holds the very same objects as last time has the same contents, and their
addresses show that without reading them. Of a history that grows, only the last block is converted again; after an
edit, also the block that it is in. A remembered block keeps its numbers alive, so that no address is reused.
"""

from __future__ import annotations

import array
import ctypes
import itertools
import struct
from collections.abc import Collection
from typing import NamedTuple

import torch
from zlib_ng import zlib_ng

BLOCK = 4096  # items
_FORMS: dict[type, list[tuple[str, torch.dtype]]] = {
    float: [("d", torch.float64)],
    int: [("B", torch.uint8), ("i", torch.int32), ("q", torch.int64)],
    bool: [("?", torch.bool)],
}


class _Block(NamedTuple):
    """Numbers of one class, and their tensor."""

    items: tuple[object, ...]
    tensor: torch.Tensor


class NumberBlocks:
    """Belongs to the training thread."""

    def __init__(self) -> None:
        self._earlier: dict[int, _Block] = {}  # by a checksum of the addresses
        self._latest: dict[int, _Block] = {}

    def begin(self) -> None:
        """Call as a checkpoint begins. What the one before did not use is forgotten."""
        self._earlier, self._latest = self._latest, {}

    def end(self) -> None:
        self._earlier = {}

    def clear(self) -> None:
        self._earlier, self._latest = {}, {}

    def tensor(self, items: Collection[object]) -> torch.Tensor | None:
        """None unless all are floats, or all integers of up to 64 bits, or all booleans. Do not write to it."""
        cls, rest, pieces = type(next(iter(items), None)), iter(items), []
        while cls in _FORMS and (block := tuple(itertools.islice(rest, BLOCK))):
            if type(block[0]) is not cls or (piece := self._piece(block)) is None:
                return None
            pieces.append(piece)
        return torch.cat(pieces) if len(pieces) > 1 else next(iter(pieces), None)

    def _piece(self, items: tuple[object, ...]) -> torch.Tensor | None:
        if len(items) < BLOCK:
            return as_numbers(items)
        addresses = addresses_of(items)
        key = zlib_ng.crc32(addresses)
        known = self._latest.get(key) or self._earlier.get(key)
        if known is None or addresses_of(known.items) != addresses:
            if (tensor := as_numbers(items)) is None:
                return None
            known = _Block(items, tensor)
        self._latest[key] = known
        return known.tensor


def as_numbers(items: Collection[object]) -> torch.Tensor | None:
    classes = set(map(type, items))
    for code, dtype in _FORMS.get(classes.pop(), ()) if len(classes) == 1 else ():
        try:
            return torch.frombuffer(bytearray(struct.Struct(f"{len(items)}{code}").pack(*items)), dtype=dtype)
        except struct.error:  # one is too large for this form
            continue
    return None


def addresses_of(items: tuple[object, ...]) -> bytes:
    """Their ids, in eight bytes each. In CPython they lie in the tuple in just that form."""
    return _inside(items) if _IS_READABLE else array.array("q", map(id, items)).tobytes()


def _inside(items: tuple[object, ...]) -> bytes:
    return ctypes.string_at(id(items) + tuple.__basicsize__, tuple.__itemsize__ * len(items))


_IS_READABLE = _inside((int, float)) == struct.pack("2q", id(int), id(float))
