"""The number of each packed object, by its address. A dict would take more memory than the smaller objects do."""

from __future__ import annotations

import bisect
import ctypes
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ..number_blocks import addresses_of

ABSENT = -1
_UNMERGED = 4  # runs; a typical buffer makes no more


class Addresses:
    """Those of some objects, in ascending order, and the place of each among the objects."""

    def __init__(self, items: Sequence[object]) -> None:
        self.sorted, self.places = _tensor(addresses_of(tuple(items))).sort(stable=True)
        self.ids = _as_ints(self.sorted)

    def in_place_order(self, values: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(values).scatter_(0, self.places, values)


class _Run(NamedTuple):
    """Sorted addresses and their numbers, as tensors and for Python."""

    addresses: torch.Tensor
    numbers: torch.Tensor
    ids: Sequence[int]


class Numbering:
    """The caller keeps the objects alive."""

    def __init__(self) -> None:
        self.count = 0
        self._runs: list[_Run] = []

    def add(self, objects: Addresses) -> None:
        """They get the next numbers, in their order. None may have a number yet, or occur twice."""
        addresses, numbers, runs = objects.sorted, objects.places + self.count, self._runs
        self.count += len(addresses)
        while len(runs) >= _UNMERGED and len(runs[-1].ids) <= 2 * len(addresses):
            last = runs.pop()
            addresses, order = torch.cat([last.addresses, addresses]).sort()
            numbers = torch.cat([last.numbers, numbers])[order]
        runs.append(_Run(addresses, numbers, _as_ints(addresses)))

    def of(self, value: object) -> int:
        for run in self._runs:
            place = bisect.bisect_left(run.ids, id(value))
            if place < len(run.ids) and run.ids[place] == id(value):
                return int(run.numbers[place])
        return ABSENT

    def of_all(self, objects: Addresses) -> torch.Tensor:
        return objects.in_place_order(self._of_sorted(objects.sorted))

    def are_new(self, objects: Addresses, but_not: Collection[int]) -> bytes:
        """For each object, whether it has no number and occurs for the first time. `but_not` has ids."""
        ordered = objects.sorted
        is_new = self._of_sorted(ordered) == ABSENT
        is_new[1:] &= ordered[1:] != ordered[:-1]
        if but_not:
            is_new[torch.searchsorted(ordered, ordered.new_tensor(list(but_not)))] = False
        flags = objects.in_place_order(is_new)
        return ctypes.string_at(flags.data_ptr(), len(flags))

    def _of_sorted(self, addresses: torch.Tensor) -> torch.Tensor:
        found = torch.full_like(addresses, ABSENT)
        for run in self._runs:
            places = torch.searchsorted(run.addresses, addresses).clamp_(max=len(run.ids) - 1)
            found = torch.where(run.addresses[places] == addresses, run.numbers[places], found)
        return found


def _tensor(addresses: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(addresses), dtype=torch.int64)


def _as_ints(tensor: torch.Tensor) -> Sequence[int]:
    """A view, which is good for as long as the tensor lives."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B").cast("q")
