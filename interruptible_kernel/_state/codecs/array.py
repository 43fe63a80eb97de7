"""NumPy arrays and pandas tables."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .. import fingerprint
from ..checksum import is_on_disk, mapping_of
from ..graph.encoder import Encoder
from ..graph.graph import as_table
from ..graph.nodes import Node
from ..graph.restorer import MISSING, Restorer
from ..object_registry import TrackedObject
from ..objects import kinds, members
from ..objects.kinds import Kind
from .fields import restore_extras, save_extras

_IN_THE_BLOB = 1024  # bytes; a smaller array is not worth a tensor


def save_array(encoder: Encoder, node: Node, data: Any, tracked: TrackedObject | None) -> None:
    numpy = sys.modules["numpy"]
    if (mapping := mapping_of(data)) is not None and data.flags.writeable and tracked:
        node["mapped"] = True
        if is_on_disk(data):
            mapping.flush()
            node.update({"kind": Kind.FILE.value, "sample": fingerprint.digest(data)})
            return
    node.update({"shape": list(data.shape), "dtype": data.dtype.str, "fortran": bool(data.flags.fnc)})
    save_extras(encoder, node, data)
    if type(base := data.base) is numpy.ndarray and base.flags.c_contiguous and encoder.has_a_node(base):
        offset = data.__array_interface__["data"][0] - base.__array_interface__["data"][0]
        node["view"] = (encoder.child("base", base), offset, list(data.strides))
    if isinstance(data, numpy.ma.MaskedArray):
        node["mask"] = encoder.child("mask", numpy.ma.getmaskarray(data))
    if data.dtype.names:
        node["record"] = repr(numpy.lib.format.dtype_to_descr(data.dtype))
    data = numpy.asarray(data)
    if data.dtype.hasobject and (data.dtype.kind != "O" or "mask" in node):
        encoder.unsaved(node, data)
    elif data.dtype.hasobject:
        node["items"] = [encoder.child(place, item) for place, item in enumerate(data.flat)]
    elif 0 < data.nbytes <= _IN_THE_BLOB:
        node["data"] = encoder.store_bytes(data.tobytes())
    elif data.size:
        flat = data.reshape(-1) if data.flags.c_contiguous and data.flags.writeable else data.flatten()
        node["tensor"] = encoder.store(torch.from_numpy(flat.view("uint8")))


def save_table(encoder: Encoder, node: Node, table: object, tracked: TrackedObject | None) -> None:
    node.update({"cls": type(table).__name__, "parts": encoder.child("values", members.table_parts(table))})


def restore_array(restorer: Restorer, index: int, node: Node, live: Any, path: str) -> object:
    if restorer.is_kept_fixture(index, node, live, path):
        return live
    if "items" in node:
        import numpy

        saved = numpy.empty(len(node["items"]), object)
        for place, item in enumerate(node["items"]):
            saved[place] = restorer.resolve(item, MISSING, path)
        saved = saved.reshape(node["shape"])
    else:
        saved = restorer.graph.array(node)
    is_alike = kinds.kind_of(live) is Kind.ARRAY and hasattr(live, "mask") == ("mask" in node)
    fits = is_alike and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    if (
        "view" in node
        and not (fits and restorer.original(node, live))
        and (view := _as_view(restorer, node, saved, path)) is not None
    ):
        return restorer.settle(index, view)
    if fits and live.flags.writeable and (live.base is None or restorer.original(node, live)):
        restorer.writes.append(lambda: live.__setitem__(..., saved))
        restore_extras(restorer, node, live, path)
        return restorer.settle(index, live)
    if "mapped" in node and restorer.is_resuming:
        restorer.missing({"kind": "memory map"}, live, path)
    return restorer.settle(index, saved)


def _as_view(restorer: Restorer, node: Node, saved: Any, path: str) -> object:
    """An array that lay in another does so again."""
    reference, offset, strides = node["view"]
    base = restorer.resolve(reference, MISSING, f"{path}.base")
    if type(base) is not type(saved) or saved.dtype.hasobject or base.dtype.hasobject:
        return None
    try:
        return type(saved)(saved.shape, saved.dtype, base, offset, strides)
    except (TypeError, ValueError):  # the other has changed its shape, and is named for that
        return None


def restore_table(restorer: Restorer, index: int, node: Node, live: Any, path: str) -> Any:
    table = as_table(node["cls"], restorer.resolve_at_once(node["parts"], path))
    if node["cls"] in ("DataFrame", "Series") and type(live) is type(table) and restorer.original(node, live):
        restorer.writes.append(lambda: live.__init__(table))
        return restorer.settle(index, live)
    return restorer.settle(index, restorer.paired.get(index, table))
