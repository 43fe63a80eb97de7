"""A saved table of nodes, and the values in it that need no live object."""

from __future__ import annotations

import ast
import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..objects import sharded, values
from ..objects.sharded import Box, cut
from .nodes import Node, Saved


@dataclass
class Graph:
    """The nodes of a checkpoint, with the tensors and bytes that they point into."""

    nodes: list[Node]
    tensors: list[torch.Tensor]
    blob: bytes
    shard_names: dict[int, str] = field(default_factory=dict)  # by place in `tensors`, which has only their shapes
    read_shards: Callable[[str, Box | None], torch.Tensor] | None = None

    def tensor(self, node: Node, box: Box | None = None) -> torch.Tensor:
        if self.read_shards and node["tensor"] in self.shard_names:
            return self.read_shards(self.shard_names[node["tensor"]], box)
        whole = self.tensors[node["tensor"]]
        return cut(whole, box) if box else whole

    def value(self, node: Node) -> Any:
        if node["tag"] not in ("bytes", "text"):
            return values.decode(node["tag"], node["data"])
        start, length = node["data"]
        data = self.blob[start : start + length]
        return data if node["tag"] == "bytes" else data.decode(errors="surrogatepass")

    def bytes_at(self, saved: Saved) -> bytes:
        return bytes(self.value(self.node(saved)))

    def node(self, saved: Saved) -> Node:
        """An empty one for a scalar."""
        return self.nodes[saved[0]] if isinstance(saved, list) else {}

    def array(self, node: Node) -> Any:
        import numpy

        dtype = numpy.lib.format.descr_to_dtype(ast.literal_eval(node["record"])) if "record" in node else node["dtype"]
        if "data" in node:
            flat = numpy.frombuffer(self.blob, "uint8", node["data"][1], node["data"][0]).view(dtype)
        else:
            flat = self.tensors[node["tensor"]].numpy().view(dtype) if "tensor" in node else numpy.empty(0, dtype)
        data = flat.reshape(node["shape"]).copy("F" if node["fortran"] else "C")
        return numpy.ma.MaskedArray(data, self.array(self.node(node["mask"]))) if "mask" in node else data

    def unpacked(self, node: Node, device: torch.device | str = "cpu") -> list[object]:
        tensor = self.tensors[node["tensor"]]
        return tensor.tolist() if node["packed"] == "numbers" else list(tensor.to(device, copy=True).unbind())


def as_tensor(data: bytes | bytearray) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> bytes:
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.numel() * dense.element_size())


def as_table(class_name: str, parts: dict[str, Any]) -> Any:
    import pandas

    labels, columns = parts["labels"], parts["columns"]
    dtypes = [dtype if isinstance(dtype, str) else pandas.CategoricalDtype(*dtype) for dtype in parts["dtypes"]]
    if parts["index"] is None:
        return pandas.Index(columns[0], name=labels[0])
    rows, names = parts["index"]
    index = pandas.MultiIndex.from_tuples(rows, names=names) if len(names) > 1 else pandas.Index(rows, name=names[0])
    series = [pandas.Series(c, index, dtype, label) for label, c, dtype in zip(labels, columns, dtypes, strict=True)]
    if class_name == "Series":
        return series[0]
    table = pandas.DataFrame(dict(enumerate(series)), index=index)
    table.columns = pandas.Index(labels)
    return table


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The same memory with no graph and no subclass, which `weights_only` would refuse."""
    plain: torch.Tensor = sharded.local(tensor).detach()
    if type(plain) is torch.Tensor:
        return None if plain.is_nested else plain
    if type(plain).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        return plain.detach()
