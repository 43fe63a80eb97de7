"""The folder beside a checkpoint that holds its sharded tensors, as `torch.distributed.checkpoint` lays them out.

That package's writer is driven directly, since its `save` needs a process group, which belongs to the training
thread and may be gone by the last checkpoint. Its reader unpickles `.metadata` freely, so the checkpoint has an
index of its own, with each file's checksum, and the chunks are read from that.
"""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from zlib_ng import zlib_ng

from .. import _text
from .._errors import CheckpointError, DamagedCheckpoint

Box = tuple[Sequence[int], Sequence[int]]


@dataclass(frozen=True)
class Piece:
    """One rank's part of a tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: tuple[int, ...]
    size: tuple[int, ...]


class Writer:
    """Each rank writes its own file, and rank zero the index."""

    def __init__(self, folder: Path, pieces_of_ranks: list[list[Piece]]) -> None:
        from torch.distributed.checkpoint import FileSystemWriter, SavePlan
        from torch.distributed.checkpoint.default_planner import create_default_global_save_plan

        self._folder, self._pieces = folder, [piece for pieces in pieces_of_ranks for piece in pieces]
        owners = {piece: rank for rank, pieces in reversed(list(enumerate(pieces_of_ranks))) for piece in pieces}
        plans = [
            SavePlan([_item(piece) for piece in pieces if owners[piece] == rank and all(piece.size)])
            for rank, pieces in enumerate(pieces_of_ranks)
        ]
        plans, self._metadata = create_default_global_save_plan(plans)
        self._writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
        self._plans = self._writer.prepare_global_plan(plans)

    def write(self, rank: int, tensors: Mapping[str, torch.Tensor]) -> tuple[list[Any], dict[str, int]]:
        """Return what `finish` needs to know of this rank."""
        planner: Any = _Planner(tensors)
        results = self._writer.write_data(self._plans[rank], planner).wait()
        files = {result.storage_data.relative_path for result in results}
        return results, {name: _checksum(self._folder / name) for name in files}

    def finish(self, written: list[tuple[list[Any], dict[str, int]]]) -> dict[str, Any]:
        """Return the index."""
        self._writer.finish(self._metadata, [results for results, _ in written])
        sizes = {(piece.name, piece.offset): piece.size for piece in self._pieces}
        tensors: dict[str, Any] = {
            piece.name: {"shape": list(piece.shape), "dtype": str(piece.dtype), "chunks": []} for piece in self._pieces
        }
        for result in (result for results, _ in written for result in results):
            name, offset, place = result.index.fqn, tuple(result.index.offset), result.storage_data
            chunk = [list(offset), list(sizes[name, offset]), place.relative_path, place.offset, place.length]
            tensors[name]["chunks"].append(chunk)
        files = {name: checksum for _, checksums in written for name, checksum in checksums.items()}
        files[".metadata"] = _checksum(self._folder / ".metadata")
        return {"folder": self._folder.name, "files": files, "tensors": tensors}


class Reader:
    """Reads parts of sharded tensors, by the checkpoint's index."""

    def __init__(self, checkpoint: Path, index: dict[str, Any]) -> None:
        if any(Path(name).name != name or name == ".." for name in (index["folder"], *index["files"])):
            raise ValueError("it names a file outside its own folder")
        self._checkpoint, self._folder, self._index = checkpoint, checkpoint.parent / index["folder"], index

    def verify(self) -> None:
        for name, checksum in self._index["files"].items():
            try:
                fault = "" if _checksum(self._folder / name) == checksum else "does not match its checksum"
            except FileNotFoundError:
                fault = "is missing, and has to stay beside it"
            if fault:
                raise DamagedCheckpoint(
                    f"{_text.path(self._checkpoint)} is damaged: {self._folder.name}/{name} {fault}."
                )

    def outline(self, name: str) -> torch.Tensor:
        """Its shape and type, with no data."""
        entry = self._index["tensors"][name]
        return torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"].removeprefix("torch.")), device="meta")

    def read(self, name: str, box: Box | None = None) -> torch.Tensor:
        """Only the chunks that overlap the box are read."""
        outline = self.outline(name)
        start, size = box or ([0] * outline.dim(), outline.shape)
        part, filled = torch.empty(tuple(size), dtype=outline.dtype), 0
        for offset, extent, file, position, length in self._index["tensors"][name]["chunks"]:
            spans = [(max(a, b), min(a + m, b + n)) for a, m, b, n in zip(start, size, offset, extent, strict=True)]
            if all(low < high for low, high in spans) and file in self._index["files"]:
                within = functools.partial(_slices, spans)
                part[within(start)] = self._chunk(file, position, length)[within(offset)]
                filled += math.prod(high - low for low, high in spans)
        if filled < part.numel():
            raise CheckpointError(f"Only some of the ranks held `{name}`, so the checkpoint has only a part of it.")
        return part

    def _chunk(self, file: str, position: int, length: int) -> Any:
        with open(self._folder / file, "rb") as stream:
            stream.seek(position)
            return torch.load(io.BytesIO(stream.read(length)), map_location="cpu", weights_only=True)


@dataclass
class _Planner:
    """The one method of torch's `SavePlanner` that its writer calls."""

    tensors: Mapping[str, torch.Tensor]

    def resolve_data(self, item: Any) -> torch.Tensor:
        return self.tensors[item.index.fqn]


def _item(piece: Piece) -> Any:
    from torch.distributed.checkpoint import metadata, planner

    chunk = metadata.ChunkStorageMetadata(torch.Size(piece.offset), torch.Size(piece.size))
    data = planner.TensorWriteData(chunk, metadata.TensorProperties(piece.dtype), torch.Size(piece.shape))
    return planner.WriteItem(
        metadata.MetadataIndex(piece.name, piece.offset), planner.WriteItemType.SHARD, tensor_data=data
    )


def _slices(spans: list[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(low - start, high - start) for (low, high), start in zip(spans, origin, strict=True))


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            checksum = zlib_ng.crc32(block, checksum)
    return checksum
