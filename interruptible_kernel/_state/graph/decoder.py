"""Plain data from a saved graph, with no live objects: what `ik.load` returns."""

from __future__ import annotations

import collections
import weakref
from typing import Any

import torch

from ..objects import values
from ..objects.kinds import Kind
from ..walk import MAX_DEPTH
from .graph import Graph, as_table
from .nodes import Node, Saved
from .unpacking import Unpacker


class Decoder:
    """Plain data for each node. An object becomes a dict of its attributes; an input or a function, None."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._done: dict[int, object] = {}
        self._unpacker = Unpacker(graph.nodes, graph.tensors, weakref.proxy(self))  # no cycle, as in the encoder

    def decode(self, saved: Saved, depth: int = 0) -> Any:
        if type(saved) is not list:
            return saved
        if depth > 2 * MAX_DEPTH:
            raise RecursionError
        if saved[0] not in self._done:
            self._done[saved[0]] = None
            self._done[saved[0]] = self._node(self._graph.nodes[saved[0]], depth + 1)
        return self._done[saved[0]]

    def loose_member(self, index: int) -> object:
        return self.decode([index])

    def device_of(self, group: Node) -> torch.device:
        return torch.device("cpu")

    def class_of(self, group: Node) -> type:
        return tuple if group["of"] == "tuples" else dict

    def visit_class(self, group: Node, cls: type) -> None:
        """A class is no plain data."""

    def _node(self, node: Node, depth: int) -> Any:
        graph = self._graph
        match node["kind"]:
            case Kind.VALUE:
                return graph.value(node)
            case Kind.TENSOR:
                return graph.tensor(node)
            case Kind.ARRAY if "items" not in node:
                return graph.array(node)
            case Kind.TABLE:
                return as_table(node["cls"], self.decode(node["parts"], depth))
            case Kind.SEQUENCE | Kind.ARRAY:
                items = [self.decode(item, depth) for item in node.get("items", ())]
                if "items" not in node:
                    items = graph.unpacked(node) if "packed" in node else self._unpacker.column(node["column"])
                if "maxlen" in node:
                    return collections.deque(items, node["maxlen"])
                cls = tuple if "names" in node else values.look_up(node.get("cls", ""))
                return cls(items) if cls in (set, frozenset, tuple) else items
            case "member":
                return self._unpacker.member(node["number"])
            case Kind.MAPPING if "columns" in node:
                return dict(zip(*map(self._unpacker.column, node["columns"]), strict=True))
            case Kind.MAPPING:
                keys = [self.decode(key, depth) for key, _ in node["pairs"]]
                items = [self.decode(item, depth) for _, item in node["pairs"]]
                return {
                    place if isinstance(key, dict | list) else key: item
                    for place, (key, item) in enumerate(zip(keys, items, strict=True))
                }
            case Kind.PROTOCOL | Kind.RANDOM:
                return self.decode(node["state"], depth)
            case Kind.INSTANCE | Kind.MODULE:
                return {name: self.decode(part, depth) for name, part in node["fields"].items()}
        return None
