"""Works out which of today's devices stands for each device of a checkpoint.

The notebook decides: first by where its weights are, and then by its variables and attributes that name a device. A
device that this machine lacks gives way to another of its type, or to the CPU.

What was on an accelerator follows it. Of a run that was on the CPU, nothing tells which tensors would have been on the
GPU. Each goes where the live one in its place is; or else with the weights, unless the code that makes it names none.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Mapping

import torch

from ..._devices import backends
from ..._devices.backends import CPU
from ..object_registry import ObjectRegistry
from ..objects import members
from ..objects.kinds import Kind
from ..objects.looking import is_a
from .graph import Graph
from .nodes import Node, Saved

_NAMES_A_DEVICE = re.compile(r"(dev|devices?|map_location)(?![a-z])[^.\[]*$", re.I)
_TO_THE_CPU = re.compile(r"""\.cpu\(|["']cpu["']|numpy""")
_NEW_TENSOR = re.compile(r"= *torch\.(zeros|ones|empty|full|eye|rand|randn|randint|randperm|arange|linspace|tensor)\(")
_TO_A_DEVICE = re.compile(r"dev|\.to\(|\.cuda\(", re.I)


class Moves:
    """For one resume or load."""

    def __init__(self, graph: Graph, registry: ObjectRegistry) -> None:
        self.moved: dict[str, torch.device] = {}  # by the saved device's name; only those that are not where they were
        self._graph, self._registry = graph, registry
        self._saved = {node["device"] for node in graph.nodes if "device" in node} - {"cpu"}
        self._weights = [node for node in graph.nodes if "origin" in node and node.keys() & {"parameter", "same_shape"}]
        self._named: dict[str, torch.device] = {}
        self._statements: list[str] = []

    def note_code(self, statements: Iterable[str]) -> None:
        self._statements = list(statements)

    def note_names(self, saved: Mapping[str, Saved], live: Mapping[str, object]) -> None:
        """Variables that the run has not assigned. Call before any value is put back."""
        for before, now in [*self._pairs(saved, live), *self._attributes()]:
            was, new = _name_of(self._graph, before), backends.parse(now)
            if was and new and was != str(new) and backends.is_present(new):
                # A name with no number stands for the current device.
                for name in [one for one in sorted(self._saved) if one.startswith(f"{was}:")][:1] or [was]:
                    self._named.setdefault(name, backends.numbered(new))

    def update(self, *, is_resuming: bool) -> None:
        """Statements that run again make and move weights, so the answer improves along the way back."""
        if not (self._saved or self._named or backends.started()):
            return
        votes = collections.Counter[tuple[str, torch.device]]()
        for node in self._weights:
            tracked = self._registry.at(node["origin"])
            live = tracked.get() if tracked else None
            if is_a(live, torch.Tensor) and not (live.is_meta or (is_resuming and self.awaits_a_move(node, live))):
                votes[node.get("device", "cpu"), live.device] += 1
        found: dict[str, torch.device] = {}
        for (name, device), _ in votes.most_common():
            if device != CPU or name != "cpu":  # those may have yet to be moved, or be meant to stay
                found.setdefault(name, device)
        found = {name: _nearest(name) for name in self._saved - found.keys() - self._named.keys()} | self._named | found
        if self._saved:
            found.pop("cpu", None)  # that run kept on the CPU only what it meant to
        self.moved = {name: device for name, device in found.items() if name != str(device)}

    def follow(self, live: object, node: Node) -> None:
        """For a graph with no weights: the node's device is now that of the live tensor."""
        if is_a(live, torch.Tensor):
            self.moved[node.get("device", "cpu")] = live.device

    def awaits_a_move(self, node: Node, live: torch.Tensor) -> bool:
        """The run had moved these weights, and they are still where the set-up puts them."""
        tracked = self._registry.of(live)
        return tracked is not None and node.get("first_device") == tracked.device == str(live.device)

    def is_a_copy(self, live: object, original: object) -> bool:
        """Made by a `.to(device)` that gave back the original itself when the checkpoint was written."""
        if not (self.moved and is_a(live, torch.Tensor) and is_a(original, torch.Tensor)):
            return False
        return live.device == self.moved.get(str(original.device)) and live.shape == original.shape

    def place_of(self, name: str) -> torch.device:
        return self.moved[name] if name in self.moved else _nearest(name)

    def device(self, node: Node, live: object = None, path: str = "") -> torch.device:
        """For a tensor that is made anew. `live` is what is in its place."""
        name = node.get("device", "cpu")
        if name != "cpu" or name not in self.moved:
            return self.place_of(name)
        if is_a(live, torch.Tensor) and not live.is_meta and not (live.is_cpu and live.dim() == 0):
            return live.device if not live.is_cpu or self._is_made_on_the_cpu(path, is_now=True) else self.moved[name]
        return CPU if self._is_made_on_the_cpu(path, is_now=False) else self.moved[name]

    def renamed(self, saved: object, live: object, path: str) -> object:
        """A value that names a device which has moved, as it has to be now."""
        if not self.moved or type(saved) not in (str, torch.device):
            return saved
        name, present = str(saved), backends.parse(live)
        new = next((one for old, one in sorted(self.moved.items()) if name in (old, old.partition(":")[0])), None)
        if new is None or (present is not None and str(present) == name == "cpu"):
            return saved
        if present is not None:
            return live if str(present) != name or (type(saved) is str and ":" not in name) else _like(saved, new)
        is_meant = _NAMES_A_DEVICE.search(path) or (type(saved) is torch.device and name != "cpu")
        return _like(saved, new) if is_meant else saved

    def _is_made_on_the_cpu(self, path: str, *, is_now: bool) -> bool:
        """By the statements that assign its variable or add to it. With `is_now`, the one in its place is there."""
        names = re.findall(r"\w+", path.partition("[")[0])
        assigns = re.compile(rf"[^=(]*\b{names[-1] if names else ''}\b[^=(]*(=(?!=)|\.(append|extend)\()")
        own = [text for text in self._statements if names and assigns.match(text)]
        if any(_TO_A_DEVICE.search(text) and not _TO_THE_CPU.search(text) for text in own):
            return False
        return is_now or any(_TO_THE_CPU.search(text) or _NEW_TENSOR.search(text) for text in own)

    def _attributes(self) -> Iterator[tuple[Saved, object]]:
        for node in self._graph.nodes:
            is_plain = node["kind"] in (Kind.INSTANCE, Kind.MAPPING, Kind.CODE) and "origin" in node
            if is_plain and (tracked := self._registry.at(node["origin"])) and tracked.get() is not None:
                saved = node.get("fields") or {key: item for key, item in node.get("pairs", ()) if type(key) is str}
                named = {key: one for key, one in saved.items() if key[:1] != "_" and key not in node.get("was", ())}
                if any(map(_NAMES_A_DEVICE.search, named)):
                    yield from self._pairs(named, members.parts(tracked.get(), tracked.kind))

    def _pairs(self, saved: Mapping[str, Saved], live: Mapping[str, object]) -> list[tuple[Saved, object]]:
        return [
            (one, live[name])
            for name, one in saved.items()
            if name in live and (type(live[name]) is torch.device or _NAMES_A_DEVICE.search(name))
        ]


def settle_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Put its state where torch's own `load_state_dict()` would."""
    for group in optimizer.param_groups:
        counts_there = group.get("capturable") or group.get("fused")
        for weight in group["params"]:
            state = own if type(own := optimizer.state.get(weight)) is dict else {}
            for key, part in list(state.items()):
                device = CPU if key == "step" and not counts_there else weight.device
                if type(part) is torch.Tensor and part.device != device:
                    state[key] = moved = part.to(device)
                    moved.__dict__ |= part.__dict__


def _name_of(graph: Graph, saved: Saved) -> str:
    if type(saved) is str:
        return saved if backends.parse(saved) else ""
    return str(node["data"]) if (node := graph.node(saved)).get("tag") == "device" else ""


def _like(saved: object, device: torch.device) -> object:
    """A name with no number may be a device's type, as `autocast` takes it."""
    if type(saved) is not str:
        return device
    return device.type if ":" not in saved and backends.current(device.type) == device else str(device)


def _nearest(name: str) -> torch.device:
    device = backends.parse(name)
    if device is None or not backends.count(device.type):
        return CPU
    return device if backends.is_present(device) else backends.current(device.type)
