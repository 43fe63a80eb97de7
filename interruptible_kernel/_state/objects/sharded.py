"""Tensors that are spread over ranks (DTensor), and the modules that FSDP2 has taken over."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch

from .looking import is_a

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


def identity(tensor: Any) -> tuple[object, ...]:
    """The same for a tensor and its detached aliases. A rank's part may be empty, and have no address."""
    part = local(tensor)
    return part.untyped_storage()._cdata, part.storage_offset(), tuple(tensor.shape)


def layout(tensor: Any) -> str:
    return f"{tensor.device_mesh.mesh_dim_names} {' '.join(map(str, tensor.placements))}"


def is_taken_over(value: object) -> bool:
    return is_a(value, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def own_class(value: object) -> type:
    """The class that a module had before `fully_shard`."""
    return type(value).__bases__[-1] if is_taken_over(value) else type(value)


def is_bookkeeping(name: object) -> bool:
    """Of a module's attributes, those that `fully_shard` adds."""
    return is_a(name, str) and name.startswith(("__composable_api", "_is_fsdp_", "_fsdp_"))


def is_machinery(hook: object) -> bool:
    """Whether FSDP2 has put that hook on a module."""
    hook = vars(hook).get("hook") if type(hook).__name__ == "_WrappedHook" else hook
    return inspect.isroutine(hook) and str(hook.__module__).startswith("torch.distributed.fsdp")


def has_hidden_gradients(module: Any) -> bool:
    """Summed over several batches without syncing, and kept apart from the parameters."""
    state = vars(module._get_fsdp_state())
    groups = state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]  # one for each mesh
    return any(
        getattr(weight, "unsharded_accumulated_grad", None) is not None
        or getattr(getattr(weight, "_unsharded_param", None), "grad", None) is not None
        for group in groups
        for weight in getattr(group, "fsdp_params", ())
    )
