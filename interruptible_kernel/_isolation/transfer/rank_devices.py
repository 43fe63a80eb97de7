"""Gives each rank its own GPU in place of the notebook's, so that their copies do not all fill the first."""

from __future__ import annotations

import torch

from ..._devices import backends

_rank = 0  # of this process among those that `--nproc` has started


def become(rank: int) -> None:
    global _rank
    _rank = rank


def own(device: torch.device | str) -> torch.device:
    """Rank n takes the nth device after the notebook's. One with no number stands for the current one, and stays."""
    device = torch.device(device)
    if not _rank or device.index is None or not backends.is_accelerator(device):
        return device
    return torch.device(device.type, (device.index + _rank) % max(1, backends.count(device.type)))
