"""Sums that a device works out itself, to show that a large tensor is unchanged without reading it back.

The tensor's bits are taken as a table of 32-bit integers, and each row and column is summed, wrapping round. A change
goes unnoticed only if it cancels out in every row and in every column.
"""

from __future__ import annotations

import functools

import torch

from .. import _log

_WIDTH = 1021  # odd, or flipping every sign would cancel out in each row
_ROWS_AT_ONCE = 2**14
_WORTH_SUMMING = 16 * 4 * _WIDTH  # bytes


def of(tensor: torch.Tensor) -> torch.Tensor | None:
    """On the CPU. None for a tensor that is better read whole."""
    if tensor.is_cpu or tensor.nbytes < _WORTH_SUMMING or tensor.is_conj() or not _are_exact_on(tensor.device):
        return None
    as_stored = tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if not as_stored.is_contiguous() or tensor.storage_offset() * tensor.itemsize % 4:
        return None
    return _of_bytes(as_stored.view(-1).view(torch.uint8))


def _of_bytes(data: torch.Tensor) -> torch.Tensor:
    whole_rows = len(data) - len(data) % (4 * _WIDTH)
    blocks = data[:whole_rows].view(torch.int32).view(-1, _WIDTH).split(_ROWS_AT_ONCE)
    sums = [block.sum(dim, dtype=torch.int32).view(torch.uint8) for block in blocks for dim in (0, 1)]
    return torch.cat([*sums, data[whole_rows:]]).cpu()


@functools.cache
def _are_exact_on(device: torch.device) -> bool:
    """A backend may add integers as floats, or stop at the largest."""
    trial = (torch.arange(16 * _WIDTH, dtype=torch.int32, device="cpu") * 1_234_567_891).view(torch.uint8)
    with _log.ignoring((RuntimeError, TypeError), "adding integers on a device"):
        return torch.equal(_of_bytes(trial.to(device)), _of_bytes(trial))
    return False
