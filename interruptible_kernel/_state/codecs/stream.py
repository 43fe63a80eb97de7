"""Open files and in-memory streams: their position, and what the set-up would empty."""

from __future__ import annotations

import io
import os
from typing import Any

from ... import _log, _text
from .. import fingerprint
from ..graph.encoder import Encoder
from ..graph.nodes import Node
from ..graph.restorer import MISSING, Restorer
from ..object_registry import TrackedObject
from ..samples import is_mapped

LARGEST_LOG = 2**20  # bytes; of a file from the set-up, which is kept in case the set-up empties it


def save_file(encoder: Encoder, node: Node, file: object, tracked: TrackedObject | None) -> None:
    if isinstance(file, io.StringIO | io.BytesIO) and not file.closed:
        node.update(
            {"cls": type(file).__name__, "held": encoder.child("value", file.getvalue()), "position": file.tell()}
        )
        return
    if type(file).__module__.startswith("h5py") and not file:
        return  # closed
    with _log.ignoring((OSError, ValueError), "reading the position of a closed file, or of a stream that has none"):
        if isinstance(file, io.IOBase) and not file.writable():
            node["position"] = file.tell()
        elif hasattr(file, "flush"):
            _flush(encoder, node, file, tracked)


def _flush(encoder: Encoder, node: Node, file: Any, tracked: TrackedObject | None) -> None:
    """So that the file holds all that the saved steps wrote."""
    try:
        file.flush()
    except io.UnsupportedOperation:
        return
    except OSError as error:
        encoder.problem(file, f"has output that could not be written: {_text.cause(error)}. Make room on its disk")
    else:
        _save_written_file(encoder, node, file, tracked)


def _save_written_file(encoder: Encoder, node: Node, file: object, tracked: TrackedObject | None) -> None:
    """The set-up that opened it may empty it in the next kernel."""
    is_pythons = isinstance(file, io.IOBase)
    path = getattr(file, "name", None) if is_pythons else getattr(getattr(file, "file", None), "filename", None)
    is_writable = is_pythons or getattr(getattr(file, "file", None), "mode", "r") != "r"
    if tracked and "#" not in tracked.origin and is_writable and isinstance(path, str) and os.path.isfile(path):
        node.update({"path": path, "size": os.path.getsize(path)})
        if is_pythons and node["size"] <= LARGEST_LOG:
            with open(path, "rb") as written:
                node["written"] = encoder.child("contents", written.read())


def restore_file(restorer: Restorer, index: int, node: Node, live: object, path: str) -> Any:
    if restorer.is_early or (live is MISSING and "held" not in node):
        return live
    if "held" in node:
        cls = io.StringIO if node["cls"] == "StringIO" else io.BytesIO
        live = restorer.settle(index, live if isinstance(live, cls) and not live.closed else cls())
        held = restorer.resolve(node["held"], MISSING, path)
        restorer.writes.append(lambda: (live.seek(0), live.truncate(), live.write(held)))
    if "sample" in node and not (is_mapped(live) and fingerprint.digest(live) == node["sample"]):
        restorer.report.reasons.append(
            f"the file of `{path}` is not as it was at the checkpoint, and is too large to have been saved. If the "
            "set-up opens it, use mode='r+'"
        )
    if "size" in node and restorer.is_resuming and os.path.isfile(node["path"]):
        _refill_file(restorer, node, live, path)
    if "position" in node:
        restorer.writes.append(lambda: _seek(live, node["position"]))
    return live


def _refill_file(restorer: Restorer, node: Node, live: Any, path: str) -> None:
    with _log.ignoring((OSError, ValueError), "flushing a closed file"):
        live.flush()
    if os.path.getsize(node["path"]) >= node["size"]:
        return
    if "written" not in node or getattr(live, "name", None) != node["path"]:
        restorer.report.reasons.append(
            f"the set-up has emptied {node['path']}, which the run wrote through `{path}`. Open it in mode 'a'"
        )
        return

    def write() -> None:
        with open(node["path"], "r+b") as file:
            file.write(restorer.graph.bytes_at(node["written"]))
        live.seek(0, os.SEEK_END)

    restorer.writes.append(write)


def _seek(file: object, position: int) -> None:
    if isinstance(file, io.IOBase) and not file.closed and file.seekable():
        file.seek(position)
