"""Turns the ranks' snapshots into one checkpoint, which appears whole or not at all.

Several files cannot be renamed at once. So sharded tensors go into a folder beside the checkpoint, and each other rank
leaves a part there too: its record, and the tensors that differ from rank zero's. Rank zero takes the parts into its
own file, whose renaming commits all. This needs a file system that all ranks share.
"""

from __future__ import annotations

import collections
import ctypes
import hashlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._distributed.ranks import Ranks
from .._state.graph import state_dicts
from .._store import copies, file, shards
from .._store.attempts import Attempt, part_path
from .._store.file import Contents
from .snapshot import Snapshot

LOOP_END = "loop_end"


@dataclass
class _Offer:
    """What the ranks tell each other before they write."""

    is_finite: bool
    has_loop_end: bool
    pieces: list[shards.Piece]
    unmoved: set[str]  # sharded tensors that are as they were at the loop's end
    digests: dict[bytes, list[list[int]]]  # rank zero's: for each content, the places of the tensors with it


class Commit:
    """Writes one checkpoint. Every rank runs it at the same time."""

    def __init__(self, ranks: Ranks, attempt: Attempt | None, more: Contents) -> None:
        self._ranks, self._attempt, self._contents = ranks, attempt, more
        self._sharded: dict[str, torch.Tensor] = {}
        self._sharded_objects: dict[str, Any] = {}
        self._is_finished, self._scores = False, dict[str, float]()

    def run(self, copied: Callable[[], Snapshot]) -> Path:
        ranks = self._ranks
        offers = ranks.together(lambda: self._offer(copied()))
        if not all(offer.has_loop_end for offer in offers):
            self._contents.pop(LOOP_END, None)
        if ranks.size == 1 and not self._sharded:
            return self._add(offers)
        folder = ranks.together(
            lambda: self._attempt and self._attempt.new_side_folder(self._contents["step"], self._scores)
        )[0]
        assert folder
        unmoved = set.intersection(*(offer.unmoved for offer in offers))
        pieces = [[piece for piece in offer.pieces if piece.name not in unmoved] for offer in offers]
        writer = shards.Writer(folder, pieces) if any(pieces) else None

        def write_own() -> Any:
            if not ranks.is_rank_zero:
                file.write(part_path(folder, ranks.rank), self._part(offers[0].digests))
            return writer and writer.write(ranks.rank, self._sharded)

        def merge() -> Path:
            if writer:
                index = self._contents["sharded"] = writer.finish(written) | {"objects": self._sharded_objects}
                index["tensors"] |= {name: index["tensors"][name.removeprefix(f"{LOOP_END}.")] for name in unmoved}
            if ranks.size > 1:
                self._contents["ranks"] = [self._read_part(part_path(folder, rank)) for rank in range(1, ranks.size)]
            return self._add(offers, folder if writer else None)

        written = ranks.together(write_own)
        return ranks.together(merge if ranks.is_rank_zero else Path)[0]

    def _add(self, offers: list[_Offer], side_folder: Path | None = None) -> Path:
        assert self._attempt
        return self._attempt.add(
            self._contents["step"],
            lambda path: file.write(path, self._contents),
            finite=all(offer.is_finite for offer in offers),
            finished=self._is_finished,
            scores=self._scores,
            side_folder=side_folder,
        )

    def _offer(self, snapshot: Snapshot) -> _Offer:
        contents = self._contents = snapshot.contents() | self._contents
        self._is_finished, self._scores = snapshot.record.finished, snapshot.scores
        pieces = self._take_shards(contents, "")
        if LOOP_END in contents:
            pieces += self._take_shards(contents[LOOP_END], f"{LOOP_END}.")
        unmoved = {
            f"{LOOP_END}.{name}" for name, t in self._sharded.items() if self._sharded.get(f"{LOOP_END}.{name}") is t
        }
        if pieces and self._ranks.is_rank_zero:
            pieces += self._take_sharded_objects()
        digests = collections.defaultdict(list)
        for digest, places in _digests(self._tensors()) if self._ranks.is_rank_zero and self._ranks.size > 1 else ():
            digests[digest].append(places)
        return _Offer(all(map(_is_finite, snapshot.weights)), LOOP_END in contents, pieces, unmoved, digests)

    def _take_shards(self, saved_state: Contents, prefix: str) -> list[shards.Piece]:
        if "shards" not in saved_state:
            return []
        tensors = saved_state["tensors"] = list(saved_state["tensors"])
        pieces = []
        for name, (place, shape, offset) in saved_state["shards"].items():
            tensor = self._sharded[prefix + name] = tensors[place]
            pieces.append(shards.Piece(prefix + name, shape, tensor.dtype, offset, tuple(tensor.shape)))
            tensors[place] = torch.empty(0)
        saved_state["shards"] = {name: place for name, (place, _, _) in saved_state["shards"].items()}
        return pieces

    def _take_sharded_objects(self) -> list[shards.Piece]:
        """A state_dict with holes must not pass for a whole one. Its plain tensors go into the folder as well."""
        objects, pieces = dict(self._contents["objects"]), []
        for name in [name for name, state in objects.items() if state_dicts.has_shards(state)]:
            state = self._sharded_objects[name] = objects.pop(name)
            for path, part in state_dicts.leaves(state, name):
                if torch.is_tensor(part) and copies.is_dense(part) and self._sharded.setdefault(path, part) is part:
                    pieces.append(
                        shards.Piece(path, tuple(part.shape), part.dtype, (0,) * part.dim(), tuple(part.shape))
                    )
        self._contents["objects"] = objects
        return pieces

    def _tensors(self) -> list[torch.Tensor]:
        """Those of the loop's end come last, so dropping it moves no other."""
        return [*self._contents["tensors"], *self._contents.get(LOOP_END, {}).get("tensors", ())]

    def _part(self, rank_zeros: dict[bytes, list[list[int]]]) -> Contents:
        """One to one, or tensors that are merely equal would come back as one."""
        tensors, common = self._tensors(), dict[int, int]()
        for digest, places in _digests(tensors):
            if rank_zeros.get(digest):
                theirs = rank_zeros[digest].pop(0)
                common |= {id(tensors[own]): other for own, other in zip(places, theirs, strict=True)}
        part = copies.replace_tensors(self._contents | {"objects": {}}, lambda tensor: common.get(id(tensor), tensor))
        return dict(part)

    def _read_part(self, path: Path) -> Contents:
        part, own = file.read(path), self._tensors()
        for saved_state in filter(None, (part, part.get(LOOP_END))):
            saved_state["tensors"] = [own[item] if type(item) is int else item for item in saved_state["tensors"]]
        return {key: item for key, item in part.items() if key not in ("format", "step", "objects")}


def _digests(tensors: list[torch.Tensor]) -> Iterator[tuple[bytes, list[int]]]:
    """For each stretch of memory, a digest of it and of its views, and the places of those."""
    places = {id(tensor): place for place, tensor in reversed(list(enumerate(tensors)))}
    for region in copies.regions([tensors[place] for place in sorted(places.values())]):
        memory = region.on_the_cpu()
        digest = hashlib.sha256(repr([region.dtype, *map(region.view, region.tensors)]).encode())
        digest.update((ctypes.c_char * memory.nbytes).from_address(memory.data_ptr()))
        yield digest.digest(), [places[id(tensor)] for tensor in region.tensors]


def _is_finite(weights: torch.Tensor) -> bool:
    if weights.layout is not torch.strided or weights.element_size() < 2 or not weights.numel():
        return True
    if weights.dtype is torch.float32 and weights.is_cpu and "numpy" in sys.modules:
        # One pass, on this thread alone: torch would start a pool beside the one that trains.
        with sys.modules["numpy"].errstate(all="ignore"):
            if math.isfinite(weights.numpy().sum()):
                return True
    low, high = torch.aminmax(weights.abs() if weights.is_complex() else weights)
    return math.isfinite(low) and math.isfinite(high)
