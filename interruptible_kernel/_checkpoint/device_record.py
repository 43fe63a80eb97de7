"""What a checkpoint notes of the accelerators that it was made on, and what a resume says when that has changed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import torch
from msgspec import Struct

from .._devices import backends, flags
from .._devices.flags import Flag

_TIMED_CHOICE = (
    "With `torch.backends.cudnn.benchmark`, cuDNN chooses its algorithms by timing them, so the last bits may differ "
    "between any two runs, resumed or not."
)


class DeviceRecord(Struct):
    """Only a run with tensors on an accelerator has one."""

    cards: dict[str, str]  # by device
    current: list[str]  # the training thread's device of each type, where tensors are on it
    flags: dict[str, Flag]


def capture(devices: Collection[torch.device]) -> DeviceRecord | None:
    if not devices:
        return None
    cards = {str(device): backends.card(device) for device in sorted(devices, key=str)}
    return DeviceRecord(cards, sorted(str(one) for one in devices if backends.current(one.type) == one), _flags())


def problems(devices: Collection[torch.device], recurrent: Iterable[tuple[str, torch.nn.RNNBase]]) -> list[str]:
    """The random state that no checkpoint can hold."""
    known = {name.partition(":")[0] for name in backends.generators()}
    found = [
        f"the random state of `{kind}` cannot be read, so what is drawn there will differ"
        for kind in sorted({device.type for device in devices} - known)
    ]
    return found + [
        f"`{path}` has dropout between its layers, for which cuDNN keeps a random state that cannot be saved. Put "
        "`nn.Dropout` between single layers"
        for path, module in recurrent
        if module.dropout
        and module.num_layers > 1
        and any(weight.requires_grad and _runs_on_cudnn(weight) for weight in module.parameters())
    ]


def differences(record: DeviceRecord, places: Mapping[str, torch.device]) -> list[str]:
    """`places` has the device that now stands for each recorded one."""
    used = {name: device for name, device in places.items() if backends.is_accelerator(device)}
    cards = {(record.cards[name], backends.card(device)) for name, device in used.items()}
    found = [f"the GPU was {before} and is now {now}" for before, now in sorted(cards) if before != now]
    changed = [
        f"`{name}` was {record.flags[name]!r} and is now {now!r}"
        for name, now in _flags().items()
        if used and record.flags.get(name, now) != now
    ]
    # One switch for TF32 moves several others, and the first is the one that the user knows.
    precisions = [text for text in changed if "tf32" in text or "32_precision" in text or "matmul_precision" in text]
    return found + [f"{text}. For an exact resume, change it back" for text in changed if text not in precisions[1:]]


def notes(places: Mapping[str, torch.device]) -> list[str]:
    is_timed = torch.backends.cudnn.benchmark and torch.backends.cudnn.enabled
    return [_TIMED_CHOICE] if is_timed and any(one.type not in ("cpu", "mps") for one in places.values()) else []


def _runs_on_cudnn(weight: torch.Tensor) -> bool:
    return weight.is_cuda and torch.backends.cudnn.is_acceptable(weight)


def _flags() -> dict[str, Flag]:
    own = {name: value for name, value in flags.read().items() if "mkldnn" not in name}
    return own | {"torch.are_deterministic_algorithms_enabled()": torch.are_deterministic_algorithms_enabled()}
