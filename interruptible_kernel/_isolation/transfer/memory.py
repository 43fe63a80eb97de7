"""Pickles the memory behind tensors and NumPy arrays so that what shares it here shares it there."""

from __future__ import annotations

import ctypes
import mmap
import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from . import rank_devices


@dataclass
class Memory:
    """One storage, pickled once however many tensors lie in it."""

    storage: torch.UntypedStorage


class Memories:
    """The storages met in one pickle."""

    def __init__(self, arrays: Iterable[Any], *, compacts: bool) -> None:
        """A tensor does not know the array that it was made from, so the candidates have to be given."""
        self._compacts = compacts
        self._owners = [owner for owner in map(_owner, arrays) if not torch.is_tensor(owner) and _is_one_block(owner)]
        self._memories: dict[int, Memory] = {}

    def view(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """For `as_tensor`."""
        if self._is_a_small_view(tensor.nbytes, tensor.untyped_storage().nbytes()):
            tensor = tensor.detach().clone()
        return self._of(tensor), tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()

    def reduce(self, memory: Memory) -> object:
        start, size = memory.storage.data_ptr(), memory.storage.nbytes()
        for owner in self._owners if size and memory.storage.device.type == "cpu" else ():
            if owner.flags.writeable and 0 <= start - owner.ctypes.data <= owner.nbytes - size:
                return _storage_within, (owner, start - owner.ctypes.data, size)
        storage = memory.storage.cpu()
        data: Any = (ctypes.c_char * size).from_address(storage.data_ptr())
        data.owner = storage
        return _storage, (pickle.PickleBuffer(data) if size else b"", str(memory.storage.device))

    def reduce_array(self, array: Any) -> Any:
        numpy, owner = sys.modules["numpy"], _owner(array)
        if isinstance(array, numpy.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c":
            mode, order = "r" if array.mode == "r" else "r+", "F" if array.flags.fnc else "C"
            return numpy.memmap, (array.filename, array.dtype, mode, array.offset, array.shape, order)
        if (
            owner is array
            or type(array) not in (numpy.ndarray, numpy.memmap)
            or array.dtype.hasobject
            or not array.size
        ):
            return NotImplemented
        if torch.is_tensor(owner):
            start, size, owner = owner.untyped_storage().data_ptr(), owner.untyped_storage().nbytes(), self._of(owner)
        elif _is_one_block(owner):
            start, size = owner.ctypes.data, owner.nbytes
        else:
            return NotImplemented
        if self._is_a_small_view(array.nbytes, size):
            return NotImplemented
        return _array_within, (owner, array.shape, array.dtype, array.ctypes.data - start, array.strides)

    def _of(self, tensor: torch.Tensor) -> Memory:
        storage = tensor.untyped_storage()
        return self._memories.setdefault(storage._cdata, Memory(storage))

    def _is_a_small_view(self, size: int, whole: int) -> bool:
        return self._compacts and 2 * size < whole


def as_tensor(storage: torch.UntypedStorage, dtype: torch.dtype, *view: object) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)


def _owner(array: Any) -> Any:
    while isinstance(getattr(array, "base", None), sys.modules["numpy"].ndarray | torch.Tensor):
        array = array.base
    return array


def _is_one_block(array: Any) -> bool:
    return bool(array.flags.forc and not array.dtype.hasobject)


def _bytes_of(owner: Any) -> Any:
    if isinstance(owner, torch.UntypedStorage):
        return as_tensor(owner, torch.uint8).numpy()
    return owner.reshape(-1, order="A").view("uint8")


def _storage(data: Any, device: str) -> torch.UntypedStorage:
    # A copy, aligned as torch aligns: which kernel runs, and so the last bits, can depend on that.
    flat = torch.frombuffer(data, dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8, device="cpu")
    return flat.to(rank_devices.own(device), copy=True).untyped_storage()


def _storage_within(owner: object, start: int, size: int) -> torch.UntypedStorage:
    return torch.from_numpy(_bytes_of(owner)[start : start + size]).untyped_storage()


def _array_within(owner: object, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, _bytes_of(owner), offset, strides)
