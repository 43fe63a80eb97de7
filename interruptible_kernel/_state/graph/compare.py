"""Finds where two saved graphs differ, bit for bit: after a resume, and between the trial runs of `--check`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Literal

from ..checksum import checksum
from ..objects.kinds import Kind
from ..settings import same
from .decoder import Decoder
from .graph import Graph
from .nodes import Node, Saved
from .packed_match import PackedMatch

_NAMED_PARTS: tuple[Literal["fields", "extras"], ...] = ("fields", "extras")
_OWN_STATES: tuple[Literal["state", "extra", "native"], ...] = ("state", "extra", "native")
_NOT_STATE = (Kind.IGNORED, Kind.FILE)
_DATA = (Kind.VALUE, Kind.ARRAY, Kind.TABLE, Kind.RANDOM, Kind.SEQUENCE, Kind.MAPPING, "member")


class Comparison:
    """Only what the first graph has is looked for in the second."""

    def __init__(self, first: Graph, second: Graph, kept: Collection[tuple[int, object]] = ()) -> None:
        """`kept` has the first's nodes that are meant to differ: with the name of a part, or with None for all."""
        self._graphs, self._decoders = (first, second), (Decoder(first), Decoder(second))
        self._kept, self._edited = kept, {index for index, _ in kept}
        self._met: set[int] = set()
        self._packed = PackedMatch(first, second)
        self._in_state_dict = 0

    def differences(self, first: Saved, second: Saved, path: str) -> Iterator[str]:
        if type(first) is str and self._in_state_dict:
            return  # a name or a folder, which load_state_dict() may leave alone on purpose
        if not isinstance(first, list):
            yield from [path] * (type(second) is list or not same(first, second))
            return
        index = first[0]
        old = self._graphs[0].nodes[index]
        if index in self._met or (index, None) in self._kept or old["kind"] in _NOT_STATE or old.get("unsaved"):
            return
        self._met.add(index)
        new = self._graphs[1].node(second) or Node(kind=Kind.SCALAR)
        if new["kind"] == Kind.IGNORED:
            return  # excluded
        if "input" in (old["kind"], new["kind"]):
            yield from [path] * _is_other_input(old, new)
        elif old["kind"] == new["kind"] and _is_listed(old) and _is_listed(new):
            yield from self._of_items(index, old, new, path)
        elif _is_packed(old) and (loose := self._packed.loose_pairs(old, new)) is not None:
            yield from [path] * any(any(self.differences([one], [other], "[…]")) for one, other in loose.items())
        elif old["kind"] in _DATA or new["kind"] == "member":
            yield from [path] * (
                checksum(self._decoders[0].decode(first)) != checksum(self._decoders[1].decode(second))
            )
        elif old["kind"] != new["kind"]:
            yield from [path] * (old["kind"] != Kind.OPAQUE or "native" in old)
        elif old["kind"] == Kind.TENSOR:
            yield from self._of_tensors(old, new, path)
        if old["kind"] == new["kind"]:
            yield from self._of_parts(index, old, new, path)

    def _of_tensors(self, old: Node, new: Node, path: str) -> Iterator[str]:
        if "layout" in old or "layout" in new:
            return  # a rank has only its own part
        if checksum(self._graphs[0].tensor(old)) != checksum(self._graphs[1].tensor(new)):
            yield path
        elif old.get("requires_grad") != new.get("requires_grad"):
            yield f"{path}.requires_grad"
        yield from self.differences(old.get("grad"), new.get("grad"), f"{path}.grad")

    def _of_items(self, index: int, old: Node, new: Node, path: str) -> Iterator[str]:
        pairs: list[tuple[Saved, int, Saved]]
        others: dict[object, Saved]
        if "items" in old:
            pairs = [(place, place, one) for place, one in enumerate(old["items"])]
            others = dict[object, Saved](enumerate(new["items"]))
        else:
            pairs = [(key, place, one) for place, (key, one) in enumerate(old["pairs"])]
            others = {key if type(key) is str else place: one for place, (key, one) in enumerate(new["pairs"])}
        if len(pairs) != len(others) and index not in self._edited:
            yield path
            return
        for key, place, one in pairs:
            name = key if type(key) is str else place
            if (index, name) not in self._kept:
                step = f"[{key!r}]" if type(key) is not list else ""
                yield from self.differences(one, others[name], path + step) if name in others else [path + step]

    def _of_parts(self, index: int, old: Node, new: Node, path: str) -> Iterator[str]:
        for group in _NAMED_PARTS:
            for name, one in old.get(group, {}).items():
                if (index, name) not in self._kept and (name in new.get(group, ()) or not name.startswith("<")):
                    where = path if name.startswith("<") else f"{path}.{name}"
                    yield from self.differences(one, new.get(group, {}).get(name), where)
        for key in _OWN_STATES:
            if key in old and key in new and index not in self._edited:
                self._in_state_dict += 1
                yield from list(self.differences(old[key], new[key], path))
                self._in_state_dict -= 1


def _is_packed(node: Node) -> bool:
    return any(key in node for key in ("packed", "column", "columns", "number"))


def _is_listed(node: Node) -> bool:
    is_a_set = str(node.get("cls")).endswith("set")
    return ("items" in node and not is_a_set) or "pairs" in node


def _is_other_input(old: Node, new: Node) -> bool:
    if old["kind"] == new["kind"]:
        return "sum" in old and old["sum"] != new["sum"]
    return old["kind"] == "input" and "origin" in new and not new.get("unchanged")
