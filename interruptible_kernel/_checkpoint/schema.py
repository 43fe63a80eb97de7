"""Checks the shape of a record as it is read, so that a malformed one is refused by name and not half restored."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_RECORD = {
    **dict.fromkeys(("frames", "nodes", "problems", "obstacles"), list),
    **dict.fromkeys(("random", "workers", "initial", "machine", "metrics"), dict),
    **dict.fromkeys(("step", "work", "serial"), int),
}
_FRAME = {"name": str, "outline": list, "variables": dict}
_ENTRY = {"serial": int, "site": int, "passes": list, "rerun": bool}
_LOOP = {"site": int, "role": str, "passes": int, "inside": bool}
_METRICS = {"series": dict, "bytes": int, "saved": list, "resumed": list}
_NODES: dict[str, dict[str, type]] = {
    "tensor": {"tensor": int},
    "value": {"tag": str},
    "array": {"shape": list, "dtype": str},
    "group": {"first": int, "count": int, "of": str},
    "member": {"number": int},
    "code": {"name": str, "fields": dict},
    **{kind: {"cls": str} for kind in ("table", "sequence", "mapping", "random")},
    **{kind: {"cls": str, "fields": dict} for kind in ("module", "protocol", "instance", "iterator")},
    **{kind: {} for kind in ("input", "file", "ignored", "opaque")},
}


class Malformed(Exception):
    pass


def check(record: Any, tensors: int) -> None:
    _has(record, _RECORD, "its record")
    _has(record["metrics"], _METRICS, "its record's `metrics`")
    if not record["frames"]:
        raise Malformed("its record has no frames")
    count = len(record["nodes"])
    for frame in record["frames"]:
        _has(frame, _FRAME, "a frame")
        _refers(frame["variables"].values(), count)
        for name, shape in (("entries", _ENTRY), ("loops", _LOOP)):
            for part in frame.get(name, ()):
                _has(part, shape, f"one of a frame's `{name}`")
                if not 0 <= part["site"] < len(frame["outline"]):
                    raise Malformed(f"one of a frame's `{name}` is for a statement that it does not have")
    for node in record["nodes"]:
        if type(node) is not dict or node.get("kind") not in _NODES:
            raise Malformed("a node has no known `kind`")
        _has(node, _NODES[node["kind"]], f"a node of the kind `{node['kind']}`")
        _refers([*node.get("items", ()), *node.get("fields", {}).values()], count)
        if "tensor" in node and not 0 <= node["tensor"] < tensors:
            raise Malformed("a node refers to a tensor that is not there")


def _has(part: Any, shape: Mapping[str, type], name: str) -> None:
    for key, cls in shape.items():
        if type(part) is not dict or type(part.get(key)) is not cls:
            raise Malformed(f"{name} lacks a proper `{key}`")


def _refers(references: Any, count: int) -> None:
    for one in references:
        if type(one) is list and not (len(one) == 1 and type(one[0]) is int and 0 <= one[0] < count):
            raise Malformed("its record refers to a node that is not there")
