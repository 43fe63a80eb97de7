"""Shows that two graphs hold the same packed items, without making those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..checksum import checksum
from .graph import Graph
from .nodes import Column, Node
from .unpacking import Groups

_TENSORS = ("tensor", "numbers", "choice", "lengths")
_PLAIN = ("packed", "cls", "maxlen", "first", "count", "of", "dtype", "shape", "keys", "values", "run", "number")


class PackedMatch:
    """A mismatch proves nothing: the same items may be packed in another order."""

    def __init__(self, first: Graph, second: Graph) -> None:
        self._graphs, self._groups = (first, second), (Groups(first.nodes), Groups(second.nodes))
        self._met: set[int] = set()
        self._loose: dict[int, int] = {}
        self._has_failed = False

    def loose_pairs(self, old: Node, new: Node) -> dict[int, int] | None:
        """The nodes that the two refer to, which are left to compare. None if they are not packed alike."""
        self._loose, met = {}, len(self._met)
        if not self._has_failed and self._are_alike(old, new):
            return self._loose
        self._has_failed |= len(self._met) > met  # some groups would pass for checked
        return None

    def _are_alike(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
        """Of nodes, groups or columns."""
        if any((key in old) != (key in new) for key in (*_TENSORS, *_PLAIN, "members")):
            return False
        sums = [self._sum(part, graph) for part, graph in zip((old, new), self._graphs, strict=True)]
        if sums[0] is None or sums[0] != sums[1]:
            return False
        inner = _columns_of(old), _columns_of(new)
        if len(inner[0]) != len(inner[1]) or not all(map(self._are_alike, *inner)):
            return False
        if "members" in old:
            first, second = self._graphs
            return self._have_the_same_members(
                first.tensors[old["members"]].tolist(), second.tensors[new["members"]].tolist()
            )
        return self._have_the_same_groups([old["number"]] if "number" in old else old.get("run", ())[:1])

    def _have_the_same_members(self, old: list[int], new: list[int]) -> bool:
        if len(old) != len(new):
            return False
        for one, other in zip(old, new, strict=True):
            if one < 0 and other < 0:
                if self._loose.setdefault(-1 - one, -1 - other) != -1 - other:
                    return False
            elif one != other:
                return False
        return self._have_the_same_groups(old)

    def _have_the_same_groups(self, numbers: Sequence[int]) -> bool:
        for first in sorted({*self._groups[0].firsts(numbers)} - {-1} - self._met):
            self._met.add(first)
            old, new = self._groups
            if new.firsts([first]) != [first] or not self._are_alike(old.of(first), new.of(first)):
                return False
        return True

    @staticmethod
    def _sum(part: Mapping[str, Any], graph: Graph) -> int | None:
        plain = [list(one) if type(one) is tuple else one for one in map(part.get, _PLAIN)]
        return checksum([plain, [graph.tensors[part[key]] for key in _TENSORS if key in part]])


def _columns_of(part: Mapping[str, Any]) -> list[Column]:
    return [part["column"]] if "column" in part else part.get("columns") or part.get("parts", [])
