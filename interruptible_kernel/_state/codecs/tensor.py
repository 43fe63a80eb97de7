"""Tensors, with their gradients, hooks and ties."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..._devices import backends
from .. import fingerprint
from ..graph import tensor_placer
from ..graph.encoder import Encoder
from ..graph.graph import plain_tensor
from ..graph.nodes import Node
from ..graph.restorer import MISSING, Restorer
from ..object_registry import TrackedObject
from ..objects import autograd, kinds, sharded
from ..objects.kinds import Kind
from .fields import restore_fields, save_fields


def save_tensor(encoder: Encoder, node: Node, tensor: torch.Tensor, tracked: TrackedObject | None) -> None:
    if kinds.is_lazy(tensor) or tensor.is_meta:
        node["kind"] = Kind.IGNORED.value
        return
    if not tensor.is_cpu:
        backends.refuse_if_deferred(tensor.device, encoder.where())
    plain = plain_tensor(tensor)
    if plain is None:
        encoder.unsaved(node, tensor)
        return
    is_parameter, learns = isinstance(tensor, torch.nn.Parameter), tensor.requires_grad and tensor.is_leaf
    node["tensor"] = encoder.store(plain, is_weights=learns)
    encoder.originals.append(tensor)
    if sharded.is_sharded(tensor):
        place, _, _ = encoder.shards.setdefault(sharded.identity(tensor), (node["tensor"], tensor, encoder.where()))
        node |= {"tensor": place, "layout": sharded.layout(tensor)}
    if not tensor.is_cpu:
        node["device"] = str(tensor.device)
        encoder.devices.add(tensor.device)
    if tracked and tracked.device not in (node.get("device", "cpu"), "meta", ""):
        node["first_device"] = tracked.device
    if tracked and tracked.shape == tuple(tensor.shape) and learns:
        node["same_shape"] = True
    if vars(tensor) or tensor._backward_hooks or tensor._post_accumulate_grad_hooks or (tracked and tracked.hooks):
        save_fields(encoder, node, tensor, tracked)
    if not tensor.is_leaf and autograd.usable_leaves(tensor):
        node["graph"] = True
    if is_parameter:
        node["parameter"] = True
        encoder.frozen_bytes += 0 if learns else fingerprint.byte_count(plain)
    if learns:
        node["requires_grad"] = True
        encoder.weights.append(plain)
    if tensor.is_leaf and tensor.grad is not None:
        encoder.in_weights += 1
        node["grad"] = encoder.child("grad", tensor.grad)
        encoder.in_weights -= 1


def restore_tensor(restorer: Restorer, index: int, node: Node, live: Any, path: str) -> object:
    if restorer.is_kept_fixture(index, node, live, path):
        return live
    if "graph" in node and restorer.original(node, live) and autograd.is_reusable(live):
        if live._base is None and live.shape == (saved := restorer.graph.tensor(node)).shape:
            restorer.writes.append(lambda: live.data.copy_(saved))
        return restorer.settle(index, live)
    if "graph" in node and (alarm := restorer.on_lost_graph):
        value = restorer.placer.make(node, restorer.graph.tensor(node), restorer.moves.device(node, live, path))
        return restorer.settle(index, restorer.paired.get(index, autograd.with_alarm(value, lambda: alarm(path))))
    if (spread := restorer.shards.place(node, restorer.graph.tensors[node["tensor"]], live)) is not None:
        return _restore_sharded(restorer, index, node, spread, path)
    live = MISSING if sharded.is_distributed(live) else live
    saved, is_original = restorer.graph.tensor(node), restorer.original(node, live) is not None
    if index not in restorer.paired and not (
        _is_well_placed(restorer, node, live, path)
        and restorer.placer.adopt(node, saved, live, is_same_object=is_original)
    ):
        is_weights = "parameter" in node or "requires_grad" in node
        if is_original and is_weights and isinstance(live, torch.Tensor) and not restorer.may_differ(live):
            restorer.report.misfit_tensor(path, saved, live)
        live = restorer.placer.make(node, saved, restorer.moves.device(node, live, path))
    elif restorer.is_resuming and restorer.moves.awaits_a_move(node, live):
        restorer.writes.append(functools.partial(tensor_placer.move, live, restorer.moves.device(node, live, path)))
    restorer.settle(index, live)
    grad = restorer.resolve(node["grad"], MISSING, f"{path}.grad") if "grad" in node else None
    restorer.writes += filter(None, [restorer.placer.tie(saved, live), tensor_placer.writer(node, saved, live, grad)])
    restore_fields(restorer, index, node, live, path)
    return live


def _is_well_placed(restorer: Restorer, node: Node, live: object, path: str) -> bool:
    """Not a tensor that merely has the same name, such as the batch of `x = x.to(device)` before that line."""
    if not isinstance(live, torch.Tensor) or live.requires_grad or "parameter" in node or restorer.original(node, live):
        return True
    return live.device == restorer.moves.device(node, live, path)


def _restore_sharded(restorer: Restorer, index: int, node: Node, live: object, path: str) -> Any:
    restorer.settle(index, live)
    if name := restorer.graph.shard_names.get(node["tensor"]):
        restorer.registry.shard_names[sharded.identity(live)] = name
    grad = restorer.resolve(node["grad"], MISSING, f"{path}.grad") if "grad" in node else None
    restorer.writes.append(tensor_placer.shard_writer(node, functools.partial(restorer.graph.tensor, node), live, grad))
    return live
