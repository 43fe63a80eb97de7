"""Brings metrics over from an accelerator, many at once, without waiting for it."""

from __future__ import annotations

import collections

import torch

from .._devices import transfers

Row = tuple[int, str, float]


class Fetch:
    """Some rows on their way. Belongs to the training thread."""

    def __init__(self, rows: list[tuple[int, str, object]]) -> None:
        self._rows = rows
        tensors: dict[torch.device, dict[int, torch.Tensor]] = collections.defaultdict(dict)
        for place, (_, _, value) in enumerate(rows):
            if isinstance(value, torch.Tensor):
                tensors[value.device][place] = value
        self._transfers = [(list(some), transfers.Transfer([*some.values()])) for some in tensors.values()]

    def has_arrived(self) -> bool:
        return all(transfer.has_arrived() for _, transfer in self._transfers)

    def rows(self) -> list[Row]:
        """Waits for them."""
        numbers: dict[int, float] = {}
        for places, transfer in self._transfers:
            numbers.update(zip(places, transfer.values().tolist(), strict=True))
        return [
            (step, name, value if type(value) is float else numbers[place])
            for place, (step, name, value) in enumerate(self._rows)
        ]


def is_held_up(row: tuple[int, str, object]) -> bool:
    return isinstance(row[2], torch.Tensor) and transfers.is_recording(row[2].device)
