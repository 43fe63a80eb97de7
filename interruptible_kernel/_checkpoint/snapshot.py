"""A captured run, on its way to a file."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from .._state.graph.graph import as_tensor
from .._state.object_registry import TrackedObject
from .._store.file import Contents
from . import schema
from .schema import Record

Shard = tuple[
    int, tuple[int, ...], tuple[int, ...]
]  # this rank's part's place in `tensors`, the whole shape, the offset


@dataclass
class Snapshot:
    """Its tensors are the live ones until they are copied."""

    step: int
    record: Record
    tensors: list[torch.Tensor]
    blob: bytearray
    objects: dict[str, object]
    weights: list[torch.Tensor]
    main_objects: list[str]  # the keys of `objects`, without aliases
    variables: list[str]
    large: dict[str, int]
    needless: set[str]  # of `large`, those that `--exclude` can leave out at no cost
    unmatched: set[str]  # names given to --exclude that no variable has
    originals: list[torch.Tensor]
    frozen: int  # bytes of frozen weights, if they dwarf the rest
    shards: dict[str, Shard]
    unproven: list[TrackedObject]  # large inputs, which have yet to be proved unchanged
    gaps: list[str]  # in `objects`
    scores: dict[str, float] = field(default_factory=dict)  # figures that were measured on these weights

    def copied_parts(self) -> Contents:
        return {"objects": self.objects, "tensors": self.tensors, "weights": self.weights}

    def contents(self) -> Contents:
        return {
            "step": self.step,
            "objects": self.objects,
            "run": as_tensor(schema.dumps(self.record)),
            "bytes": as_tensor(self.blob),
            "tensors": self.tensors,
        } | ({"shards": self.shards} if self.shards else {})
