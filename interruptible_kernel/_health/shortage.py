"""Warns once of each thing that is about to run out, and of memory that keeps growing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import _text
from . import limits
from .resources import Resources

_NEARLY_FULL = 0.9
_GROWTH_SAMPLES = 12
_GROWTH_BYTES = 100 * 2**20


@dataclass(frozen=True)
class Shortage:
    """A warning that something is running out."""

    text: str
    calls_for_a_checkpoint: bool = True


class ShortageMonitor:
    """Belongs to the monitor's thread."""

    def __init__(self) -> None:
        self.least_memory_left: int | None = None
        self._told: set[str] = set()
        self._memory: list[tuple[int, int]] = []
        self._looks, self._looks_a_sample = 0, 1

    def look(self, used: Resources, step: int, folder: Path, checkpoint_size: int) -> list[Shortage]:
        self.least_memory_left = min(used.memory_left, self.least_memory_left or used.memory_left)
        found = dict(self._shortages(used, folder, checkpoint_size)) | dict(self._growth(used, step))
        new = [shortage for name, shortage in found.items() if name not in self._told]
        self._told |= found.keys()
        return new

    def _shortages(self, used: Resources, folder: Path, checkpoint_size: int) -> Iterator[tuple[str, Shortage]]:
        if used.memory_left < min((1 - _NEARLY_FULL) * used.memory_limit, 2**31):
            whose = "the container's" if used.is_container else "the machine's"
            left = f"{_text.size(used.memory_left)} of {whose} {_text.size(used.memory_limit)}"
            yield "memory", Shortage(f"Memory is nearly full: {left} is left. Past that the kernel is killed.")
        if used.workers and (shared := limits.shared_memory()) and shared.used > _NEARLY_FULL * shared.limit:
            left = f"{_text.size(shared.left)} of {_text.size(shared.limit)}"
            yield "shared", Shortage(f"Shared memory is nearly full: {left} is left. Loader workers die without it.")
        if (files := limits.descriptors()) and files.used > 0.8 * files.limit:
            advice = "Files left open, and batches kept from workers, each hold one."
            yield (
                "files",
                Shortage(f"File descriptors are running out: {files.used:,} of {files.limit:,} are in use. {advice}"),
            )
        if (disk := limits.disk(folder)) and disk.left < 2 * checkpoint_size + 2**25:
            text = f"The disk is nearly full: {_text.size(disk.left)} is left for checkpoints."
            yield (
                "disk",
                Shortage(f"{text} Make room, or `%train save --dir PATH`.", disk.left > 1.2 * checkpoint_size > 0),
            )

    def _growth(self, used: Resources, step: int) -> Iterator[tuple[str, Shortage]]:
        samples, self._looks = self._memory, self._looks + 1
        if self._looks % self._looks_a_sample or step < 5 or (samples and step == samples[-1][0]):
            return
        samples.append((step, used.memory))
        recent = samples[-_GROWTH_SAMPLES:]
        grown = recent[-1][1] - recent[0][1]
        rises = sum(
            after - before > grown / (4 * _GROWTH_SAMPLES) for (_, before), (_, after) in itertools.pairwise(recent)
        )
        if grown > _GROWTH_BYTES and rises >= _GROWTH_SAMPLES - 2:
            each = grown / (recent[-1][0] - recent[0][0])
            text = (
                f"Memory grows steadily, by {_text.size(each)} a step; at this rate it runs out in about "
                f"{used.memory_left / each:,.0f} steps. Likely cause: tensors kept from each step, as in "
                "`losses.append(loss)`. Keep `loss.item()` instead."
            )
            yield "growth", Shortage(text, calls_for_a_checkpoint=False)
        if len(samples) == 2 * _GROWTH_SAMPLES:  # an ever longer view, for slow leaks
            self._memory, self._looks_a_sample = samples[1::2], 2 * self._looks_a_sample
