"""The record of a checkpoint: where the run was, and which node each variable is. `docs/format.md` describes the file.

It is checked as it is read, so that a malformed one is refused by name and never half restored. A field with a default
may be absent, as some are in format 1. A field's name in the file must never change.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
import torch
from msgspec import Struct

from .. import _credentials
from .._distributed.ddp import DdpRecord
from .._metrics.history import MetricsRecord
from .._state.graph.nodes import REQUIRED, Node, Saved, SavedPosition, SavedStates
from .._state.settings import Setting
from .._state.tuning_record import TuningRecord
from .._tracing.frames import Role
from .._trackers.records import TrackerRecord
from .device_record import DeviceRecord

RANKS = "number of ranks"
NOT_DATA = ("code", "ignored", "input", "opaque", "iterator", "file")  # kinds of node that `ik.load` leaves out
_Parsed = TypeVar("_Parsed")


class SeenRecord(Struct):
    """A variable as a statement first read it."""

    fresh: bool  # nothing had trained since it was made
    origin: str | None
    drawn: int | None  # an iterator's position
    past: Saved  # a snapshot of its small values
    value: Saved = None  # the object itself, if running statements again would not bring it back


class EntryRecord(Struct):
    """One execution of a statement: see `_tracing.frames.Entry`."""

    serial: int
    site: int
    passes: list[int]
    work: int
    steps: int
    early: bool
    rerun: bool
    whole: bool = False
    built: bool = False
    rebuilds: bool = False
    results: dict[str, Setting] = msgspec.field(default_factory=dict)
    random: SavedStates = msgspec.field(default_factory=dict)
    seen: dict[str, SeenRecord] = msgspec.field(default_factory=dict)
    calls: list[tuple[str, bool, Saved]] = msgspec.field(default_factory=list)  # name, whether it worked, result


class LoopRecord(Struct, kw_only=True):
    """An open loop: see `_tracing.frames.Loop`."""

    site: int
    role: Role
    passes: int
    pass_id: int = msgspec.field(name="pass")
    inside: bool
    work: int
    pass_work: int
    first_call: int
    draws: SavedPosition | None
    kept: Saved
    iterator: Saved = None  # only if drawing again cannot bring it back
    has_trained: bool = False  # the open pass has called backward()
    total: int | None = None  # as it was asked for, which may be under `passes` if a pause has shortened it
    cut: bool = False  # by Finish


class FrameRecord(Struct):
    """The cell, or an open function. A finished run's last record has no entries or loops."""

    name: str
    signature: str
    outline: list[list[str]]
    serial: int
    arguments: dict[str, Setting]
    work: int
    variables: dict[str, Saved]
    entries: list[EntryRecord] = msgspec.field(default_factory=list)
    loops: list[LoopRecord] = msgspec.field(default_factory=list)
    note: dict[str, Any] = msgspec.field(default_factory=dict)  # a framework adapter's own
    opened: SavedStates = msgspec.field(default_factory=dict)
    validation_opened: SavedStates = msgspec.field(default_factory=dict)
    loaders: Saved = None  # their own values, as the epoch and the validation opened


class WorkersRecord(Struct):
    """The passes that a loader's persistent workers have made: the random state, and the number of batches."""

    was_running: bool
    passes: list[tuple[SavedStates, int]]
    bookmarks: Saved = None  # the way to the ends of the latest passes


class SetUpRecord(Struct):
    """Where the set-up's random draws are kept: in this file beside the checkpoint, or else inside it."""

    cells: int
    file: str | None


class RunRecord(Struct, kw_only=True):
    """The part of the record that is about the run, and not about its objects."""

    metrics: MetricsRecord
    elapsed: float
    machine: dict[str, str | int]
    began: float = 0.0
    reasons: Sequence[str] | None = None
    set_up: SetUpRecord | None = None
    code: dict[str, int] = msgspec.field(default_factory=dict)  # a digest of the code behind each set-up variable
    process: dict[str, bool | str | None] = msgspec.field(default_factory=dict)  # settings that the run has changed
    tuning: TuningRecord | None = None
    trackers: list[TrackerRecord] = msgspec.field(default_factory=list)


class Record(RunRecord, kw_only=True):
    """All of a checkpoint but its tensors and bytes."""

    frames: list[FrameRecord]
    nodes: list[Node]
    random: SavedStates
    workers: dict[str, WorkersRecord]
    initial: dict[str, Setting]
    step: int
    work: int
    serial: int
    temporary: Saved
    problems: list[str]  # why a resume would be approximate
    obstacles: list[str]  # why it would be refused
    lacks_the_model: str = ""  # and why
    logs: Saved = None
    kept_results: list[tuple[str, int, int, Saved]] = msgspec.field(default_factory=list)  # see `KeptResult`
    devices: DeviceRecord | None = None
    python: str = ""
    replicas: dict[str, DdpRecord] = msgspec.field(default_factory=dict)
    breaking_at: int | None = msgspec.field(name="break", default=None)
    statement: int | None = None  # after an error: the innermost frame's first statement that has yet to run
    half_step: bool = False
    finished: bool = False
    lacked_memory: bool = False
    wants_to_finish: bool = False  # asked for, and no loop is cut yet
    finished_early_at: int | None = None  # the step at which Finish cut the loops
    left_out_a_fit: bool = False  # and with them a whole `fit` of the same call


class Malformed(Exception):
    """A record does not have the shape that this module declares."""


def machine(world_size: int) -> dict[str, str | int]:
    return {"torch version": str(torch.__version__), "number of threads": torch.get_num_threads(), RANKS: world_size}


def dumps(record: Struct) -> bytes:
    """Through `json`, which keeps NaN and lone surrogates, as msgspec's own encoder does not."""
    return _credentials.withhold(json.dumps(record, separators=(",", ":"), default=_as_dict)).encode()


def loads(data: bytes, cls: type[_Parsed]) -> _Parsed:
    try:
        return msgspec.convert(json.loads(data.decode()), cls)
    except msgspec.ValidationError as error:
        what, _, where = str(error).partition(" - at ")
        missing = re.findall(r"missing required field `(.*)`", what)
        path = ".".join(filter(None, [where.strip("`").removeprefix("$").lstrip("."), *missing]))
        raise Malformed(f"its record lacks a proper `{path or 'record'}` ({what})") from None


def check_references(record: Record, tensors: int) -> None:
    if not record.frames:
        raise Malformed("its record has no frames")
    for frame in record.frames:
        _check_nodes_exist(frame.variables.values(), len(record.nodes))
        sites = [entry.site for entry in frame.entries] + [loop.site for loop in frame.loops]
        if not all(0 <= site < len(frame.outline) for site in sites):
            raise Malformed("a frame refers to a statement that it does not have")
    if not 0 <= (record.statement or 0) <= len(record.frames[-1].outline):
        raise Malformed("it goes on from a statement that it does not have")
    _check_nodes_exist([saved for *_, saved in record.kept_results], len(record.nodes))
    for node in record.nodes:
        if node.get("kind") not in REQUIRED:
            raise Malformed("a node has no known `kind`")
        for key in REQUIRED[node["kind"]]:
            if key not in node:
                raise Malformed(f"a node of the kind `{node['kind']}` lacks a proper `{key}`")
        _check_nodes_exist([*node.get("items", ()), *node.get("fields", {}).values()], len(record.nodes))
        if "tensor" in node and not 0 <= node["tensor"] < tensors:
            raise Malformed("a node refers to a tensor that is not there")


def _check_nodes_exist(references: Iterable[Saved], count: int) -> None:
    if any(isinstance(one, list) and not (len(one) == 1 and 0 <= one[0] < count) for one in references):
        raise Malformed("its record refers to a node that is not there")


def _as_dict(record: Struct) -> dict[str, object]:
    return dict(zip(record.__struct_encode_fields__, msgspec.structs.astuple(record), strict=True))
