"""The settings that torch keeps for each thread, which a new thread does not inherit."""

from __future__ import annotations

import torch


class TorchSettings:
    """Those of the thread that makes it."""

    def __init__(self) -> None:
        self._threads, self._has_grad = torch.get_num_threads(), torch.is_grad_enabled()
        self._device = torch.get_default_device()
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._casts_on_gpu = torch.is_autocast_enabled()
        self._casts_on_cpu = (
            torch.is_autocast_cpu_enabled() if torch.__version__ < "2.4" else torch.is_autocast_enabled("cpu")
        )

    def apply(self) -> None:
        torch.set_num_threads(self._threads)
        torch.set_grad_enabled(self._has_grad)
        if self._device != torch.get_default_device():
            torch.set_default_device(None if self._device.type == "cpu" else self._device)
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        torch.set_autocast_enabled(self._casts_on_gpu)
        if self._casts_on_cpu:
            torch.set_autocast_cpu_enabled(True)
