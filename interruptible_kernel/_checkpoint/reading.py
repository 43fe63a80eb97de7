"""A checkpoint as read from disk."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import _log, _text
from .._errors import CheckpointError, DamagedCheckpoint
from .._mirror import transfers
from .._state.graph.decoder import Decoder
from .._state.graph.graph import Graph, as_bytes
from .._state.graph.nodes import SavedStates
from .._state.graph.state_dicts import with_shards
from .._state.objects.randomness import States
from .._store import file, shards
from .._store.attempts import receipt_path
from .._store.file import MAX_RECORD_BYTES, Contents
from . import schema
from .commit import LOOP_END
from .schema import NOT_DATA, RANKS, Record


@dataclass
class SavedState:
    """The run at one moment: its record, and the graph of its objects."""

    record: Record
    graph: Graph

    @property
    def ranks(self) -> int:
        return int(self.record.machine.get(RANKS, 1))

    def states(self, saved: SavedStates) -> States:
        return {name: self.graph.bytes_at(reference) for name, reference in saved.items()}


@dataclass
class Checkpoint:
    """A verified file, as one rank sees it."""

    path: Path
    contents: Contents
    saved_state: SavedState
    loop_end: SavedState | None  # of a finished run: where a longer loop would go on

    @classmethod
    def read(cls, path: Path, rank: int = 0) -> Checkpoint:
        """One that is absent or damaged here is first fetched, if a mirror has it."""
        if rank == 0 and os.path.isfile(receipt_path(path)):
            with _log.ignoring(DamagedCheckpoint, "reading a checkpoint that the mirror has too"):
                if path.exists():
                    return cls._read(path, rank)
            transfers.fetch(path)
        return cls._read(path, rank)

    @classmethod
    def _read(cls, path: Path, rank: int) -> Checkpoint:
        """A rank that the run did not have gets the last one's state. The first checks the shards for all."""
        contents = file.read(path)
        with well_formed(path):
            reader = shards.Reader(path, contents["sharded"]) if "sharded" in contents else None
            if reader and rank == 0:
                reader.verify()
            own = [contents, *contents.get("ranks", ())][: rank + 1][-1]
            loop_end = own.get(LOOP_END) and _saved_state(own[LOOP_END], reader, f"{LOOP_END}.")
            return cls(path, contents, _saved_state(own, reader), loop_end)

    @property
    def ranks(self) -> int:
        return self.saved_state.ranks

    def has_a_stream_for_each_rank(self) -> bool:
        """Whether the ranks drew other random numbers than the first did."""
        first, own = _saved_state(self.contents, None), self.saved_state
        return first.states(first.record.random)["torch"] != own.states(own.record.random)["torch"]

    @property
    def step(self) -> int:
        return self.saved_state.record.step

    @property
    def is_finished(self) -> bool:
        return self.saved_state.record.finished

    def sharded(self, name: str) -> torch.Tensor:
        assert self.saved_state.graph.read_shards
        return self.saved_state.graph.read_shards(name, None)

    def decoded(self) -> dict[str, object]:
        with well_formed(self.path):
            decoder, variables = Decoder(self.saved_state.graph), {}
            sharded_objects = self.contents.get("sharded", {}).get("objects", {})
            for frame in self.saved_state.record.frames:
                for name, saved in frame.variables.items():
                    kind = self.saved_state.graph.node(saved).get("kind")
                    if name not in sharded_objects and kind not in NOT_DATA:
                        variables[name] = decoder.decode(saved)
            objects = self.contents["objects"] | with_shards(sharded_objects, self.sharded)
        return {
            "format": self.contents["format"],
            "step": self.step,
            "finished": self.is_finished,
            "half_step": self.saved_state.record.half_step,
            "objects": objects,
            "variables": {name: value for name, value in variables.items() if name not in objects},
        }


@contextlib.contextmanager
def well_formed(path: Path) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise CheckpointError(f"{_text.path(path)} is refused: its data is nested too deeply.") from None
    except schema.Malformed as error:
        raise DamagedCheckpoint(f"{_text.path(path)} is damaged: {error}.") from None
    except (ValueError, KeyError, IndexError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{_text.path(path)} is not a checkpoint written by %%train: {error!r}.") from None


def _saved_state(contents: Contents, reader: shards.Reader | None, prefix: str = "") -> SavedState:
    if contents["run"].nbytes > MAX_RECORD_BYTES or not contents["run"].is_contiguous():
        raise ValueError(f"its record is over the limit of {_text.size(MAX_RECORD_BYTES)}")
    record = schema.loads(as_bytes(contents["run"]), Record)
    schema.check_references(record, len(contents["tensors"]))
    graph = Graph(record.nodes, list(contents["tensors"]), as_bytes(contents["bytes"]))
    if reader:
        graph.read_shards = reader.read
        for name, place in contents.get("shards", {}).items():
            graph.shard_names[place], graph.tensors[place] = prefix + name, reader.outline(prefix + name)
    return SavedState(record, graph)
