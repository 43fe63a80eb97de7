"""Tensors that are spread over ranks (DTensor), and the modules that FSDP2 has taken over."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

Box = tuple[tuple[int, ...], tuple[int, ...]]  # the offset and size of a part of a tensor
REFERENCE = "<sharded>"  # the only key of a dict that stands for such a tensor in a state_dict


def is_distributed(value: object) -> bool:
    return type(value).__name__ == "DTensor" and hasattr(value, "__create_chunk_list__")


def is_sharded(value: Any) -> bool:
    """One that is still to be summed over the ranks has no whole, and is saved by each as its own."""
    return is_distributed(value) and not any(placement.is_partial() for placement in value.placements)


def local(tensor: Any) -> Any:
    """This rank's part, with no communication."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def box(tensor: Any) -> Box:
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def cut(whole: torch.Tensor, part: Box) -> torch.Tensor:
    return whole[tuple(slice(start, start + size) for start, size in zip(*part, strict=True))]


def identity(tensor: Any) -> tuple[Any, ...]:
    """The same for a tensor and its detached twins. A rank's part may be empty, and have no address."""
    part = local(tensor)
    return part.untyped_storage()._cdata, part.storage_offset(), tuple(tensor.shape)


def layout(tensor: Any) -> str:
    return f"{tensor.device_mesh.mesh_dim_names} {' '.join(map(str, tensor.placements))}"


def is_taken_over(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def own_class(value: object) -> type:
    """The class that a module had before `fully_shard`."""
    return type(value).__bases__[-1] if is_taken_over(value) else type(value)


def is_bookkeeping(name: object) -> bool:
    """Of a module's attributes, those that `fully_shard` adds."""
    return isinstance(name, str) and name.startswith(("__composable_api", "_is_fsdp_", "_fsdp_"))


def is_machinery(hook: object) -> bool:
    """Whether FSDP2 has put that hook on a module."""
    hook = vars(hook).get("hook") if type(hook).__name__ == "_WrappedHook" else hook
    return inspect.isroutine(hook) and str(hook.__module__).startswith("torch.distributed.fsdp")


def has_hidden_gradients(module: Any) -> bool:
    """Summed over several batches without syncing, and kept apart from the parameters."""
    group = getattr(module._get_fsdp_state(), "_fsdp_param_group", None)
    return any(
        getattr(weight, "unsharded_accumulated_grad", None) is not None
        or getattr(getattr(weight, "_unsharded_param", None), "grad", None) is not None
        for weight in getattr(group, "fsdp_params", ())
    )


class ShardPlacer:
    """Finds or makes the live sharded tensor for a saved one, whether or not that was sharded."""

    def __init__(self) -> None:
        self._claims: dict[tuple[Any, ...], int] = {}
        self._homes: dict[int, Any] = {}
        self._models: dict[tuple[Any, ...], Any] = {}  # an optimizer's state is spread as its parameter is

    def place(self, node: dict[str, Any], saved: torch.Tensor, live: Any) -> Any:
        """None if it is to be a plain tensor."""
        if not self._models and not is_sharded(live):
            return None
        index, sort = node["tensor"], (saved.shape, node.get("layout"))
        fits = (
            isinstance(live, torch.Tensor)
            and not torch.nn.parameter.is_lazy(live)
            and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        )
        if fits and is_sharded(live) and self._claims.setdefault(identity(live), index) == index:
            self._homes[index] = self._models[sort] = live
            return live
        if index in self._homes:
            return self._homes[index].detach()
        if sort not in self._models or (fits and not is_distributed(live)):
            return None
        made = self._homes[index] = torch.empty_like(self._models[sort], dtype=saved.dtype)
        self._claims[identity(made)] = index
        return torch.nn.Parameter(made, node.get("requires_grad", False)) if node.get("parameter") else made


def writer(node: dict[str, Any], read: Callable[[Box], torch.Tensor], live: Any, grad: Any) -> Callable[[], None]:
    def write() -> None:
        with torch.no_grad():
            local(live).copy_(read(box(live)).reshape(local(live).shape))
        live.requires_grad_(node.get("requires_grad", False))
        if grad is not None or live.grad is not None:
            live.grad = grad

    return write
