"""Copies from a device to main memory that neither wait for the device nor take much of its memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from .. import _log
from . import backends

_JOINED_AT_ONCE = 2**18  # bytes; small tensors travel together, which takes this much of the device for a moment
_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable


class Transfer:
    """Tensors of one device and type, as they are when it is made. Keep it until they have arrived."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._device = tensors[0].device
        self._pieces = [_joined(batch).to("cpu", non_blocking=True) for batch in _batches(tensors)]
        self._event = _event_after_all_work(self._device)

    def has_arrived(self) -> bool:
        return bool(self._event.query())

    def values(self) -> torch.Tensor:
        """All in one row. Waits for them."""
        if not self.has_arrived():
            backends.synchronize([self._device])
        return self._pieces[0] if len(self._pieces) == 1 else torch.cat(self._pieces)


def stack_on_the_cpu(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cpu:
        return torch.stack(list(tensors))
    backends.synchronize([tensors[0].device])
    return Transfer(tensors).values().view(len(tensors), *tensors[0].shape)


def has_its_own_memory(device: torch.device) -> bool:
    """Apple's GPUs share the main memory, so a copy there costs the same on either side."""
    return backends.is_accelerator(device) and device.type != "mps"


def is_recording(device: torch.device) -> bool:
    """A graph, which any transfer or question would spoil."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def pin(memory: torch.Tensor, device: torch.device) -> bool:
    """Let the device write straight into that memory. Only CUDA can do so for memory that it has not allocated."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        code = int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _FOR_EVERY_DEVICE))
        if code:
            _clear_the_last_error(device)
    return not code


def unpin(memory: torch.Tensor, device: torch.device) -> None:
    with _log.ignoring(RuntimeError, "unpinning memory, on a device that has failed"), torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())):
            _clear_the_last_error(device)


def _clear_the_last_error(device: torch.device) -> None:
    """CUDA keeps it for the next kernel, which would be the user's. torch has no other way to collect it."""
    with _log.ignoring(RuntimeError, "collecting CUDA's last error"):
        torch.ones(1, device=device)


def _batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        if batch and size + tensor.nbytes > _JOINED_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    yield batch


def _joined(batch: list[torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        joined: torch.Tensor = torch._utils._flatten_dense_tensors(batch)
    return joined.detach()


def _event_after_all_work(device: torch.device) -> torch.Event:
    """On the device's current stream."""
    module = backends.modules()[device.type]
    event: torch.Event = module.Event() if hasattr(module, "Event") else torch.Event(device)
    with module.device(device) if hasattr(module, "device") else contextlib.nullcontext():
        event.record()
    return event
