"""A checkpoint as read from disk, and the search for the one to resume from."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _text
from .._checkpoint import schema
from .._errors import CheckpointError, DamagedCheckpoint
from .._state.graph import Graph, as_bytes
from .._state.portable import Decoder, with_shards
from .._store import file, shards
from .._store.attempts import Attempt, RunFolder
from .._store.file import MAX_RECORD_BYTES
from .commit import LOOP_END
from .options import UNNAMED_NOTEBOOK, Options
from .snapshot import RANKS


@dataclass
class Moment:
    record: dict[str, Any]
    graph: Graph

    @property
    def ranks(self) -> int:
        return int(self.record["machine"].get(RANKS, 1))

    def states(self, saved: dict[str, Any]) -> dict[str, bytes]:
        return {name: self.graph.bytes_at(reference) for name, reference in saved.items()}


@dataclass
class Checkpoint:
    path: Path
    contents: dict[str, Any]
    moment: Moment
    loop_end: Moment | None  # of a finished run: where a longer loop would go on

    @classmethod
    def read(cls, path: Path, rank: int = 0) -> Checkpoint:
        """A rank that the run did not have gets the last one's state. The first checks the shards for all."""
        contents = file.read(path)
        with well_formed(path):
            reader = shards.Reader(path, contents["sharded"]) if "sharded" in contents else None
            if reader and rank == 0:
                reader.verify()
            own = [contents, *contents.get("ranks", ())][: rank + 1][-1]
            loop_end = own.get(LOOP_END) and _moment(own[LOOP_END], reader, f"{LOOP_END}.")
            return cls(path, contents, _moment(own, reader), loop_end)

    @property
    def ranks(self) -> int:
        return self.moment.ranks

    def has_a_stream_for_each_rank(self) -> bool:
        """Whether the ranks drew other random numbers than the first did."""
        first, own = _moment(self.contents, None), self.moment
        return first.states(first.record["random"])["torch"] != own.states(own.record["random"])["torch"]

    @property
    def step(self) -> int:
        return int(self.moment.record["step"])

    @property
    def is_finished(self) -> bool:
        return bool(self.moment.record.get("finished"))

    def sharded(self, name: str) -> Any:
        assert self.moment.graph.read_shards
        return self.moment.graph.read_shards(name, None)

    def decoded(self) -> dict[str, Any]:
        with well_formed(self.path):
            decoder, variables = Decoder(self.moment.graph), {}
            sharded_objects = self.contents.get("sharded", {}).get("objects", {})
            for frame in self.moment.record["frames"]:
                for name, saved in frame["variables"].items():
                    kind = self.moment.graph.nodes[saved[0]]["kind"] if type(saved) is list else ""
                    if name not in sharded_objects and kind not in (
                        "code",
                        "ignored",
                        "input",
                        "opaque",
                        "iterator",
                        "file",
                    ):
                        variables[name] = decoder.decode(saved)
            objects = self.contents["objects"] | with_shards(sharded_objects, self.sharded)
        return {
            "format": self.contents["format"],
            "step": self.step,
            "finished": self.is_finished,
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


def _moment(contents: dict[str, Any], reader: shards.Reader | None, prefix: str = "") -> Moment:
    if contents["run"].nbytes > MAX_RECORD_BYTES or not contents["run"].is_contiguous():
        raise ValueError(f"its record is over the limit of {_text.size(MAX_RECORD_BYTES)}")
    record = json.loads(as_bytes(contents["run"]))
    schema.check(record, len(contents["tensors"]))
    graph = Graph(list(record["nodes"]), list(contents["tensors"]), as_bytes(contents["bytes"]))
    if reader:
        graph.read_shards = reader.read
        for name, place in contents.get("shards", {}).items():
            graph.shard_names[place], graph.tensors[place] = prefix + name, reader.outline(prefix + name)
    return Moment(record, graph)


def newest_sound(attempts: list[Attempt], warn: Callable[[str], None]) -> tuple[Checkpoint, Attempt] | None:
    damaged = 0
    for attempt in reversed(attempts):
        for entry in reversed(attempt.checkpoints):
            try:
                return Checkpoint.read(attempt.folder / entry.file), attempt
            except DamagedCheckpoint as error:
                warn(f"{error} Trying the checkpoint before it.")
                attempt.mark_damaged(entry)
                damaged += 1
    if damaged:
        raise CheckpointError(
            "Every checkpoint of this run is damaged. To start afresh, run the cell without `--resume`."
        )
    return None


def at_path(path: Path, warn: Callable[[str], None]) -> Checkpoint:
    """A checkpoint file, or the newest one in an attempt's or a run's folder."""
    if not path.is_dir():
        return Checkpoint.read(path)
    found = newest_sound(RunFolder(path).attempts() or [Attempt.read(path)], warn)
    if found is None:
        raise CheckpointError(f"There is no checkpoint in {_text.path(path)}. `%train list` shows the ones on disk.")
    return found[0]


def of_other_notebooks(options: Options, cell: str) -> tuple[list[Attempt], Attempt | None]:
    """The same run under a notebook's former name; and failing that, a namesake that may be worth a mention."""
    folders = [path / options.name for path in options.folder.iterdir() if path.name != options.notebook]
    runs = [attempts for path in folders if (attempts := [a for a in RunFolder(path).attempts() if a.last])]
    runs.sort(key=lambda attempts: attempts[-1].checkpoints[-1].time, reverse=True)
    for attempts in runs:
        latest = attempts[-1]
        # A copy of a notebook is a new experiment. Only one that is gone has been renamed.
        still_exists = latest.notebook and (options.folder / latest.notebook).exists()
        if latest.cell == cell and (not still_exists or options.notebook == UNNAMED_NOTEBOOK):
            return attempts, None
    return [], runs[0][-1] if runs else None
