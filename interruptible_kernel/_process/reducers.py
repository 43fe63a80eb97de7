"""How to pickle the objects whose own way loses something that training needs."""

from __future__ import annotations

import copyreg
import ctypes
import functools
import marshal
import mmap
import pickle
import sys
import types
import weakref
from typing import Any

import torch
from torch.nn.utils import parametrize

from .._state import kinds, randomness, sharded
from .._store import copies
from . import contents

_FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__", "__annotations__")
_WRAPPED = {
    "DistributedDataParallel": "module",
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
}
_new: Any = copyreg.__newobj__  # type: ignore[attr-defined]


class Reducers:
    def __init__(self, namespace: dict[str, Any], compacts: bool, *, unwraps: bool) -> None:
        self.globals: set[str] = set()  # that the notebook's functions met so far use
        self._namespace, self._compacts, self._unwraps = namespace, compacts, unwraps
        self._storages: dict[int, _Memory] = {}

    def belongs_to_the_rank(self, value: object) -> bool:
        """It would mean nothing without the process group."""
        is_theirs = str(type(value).__module__).startswith(
            ("accelerate.", "torch.distributed.", "torch._C._distributed")
        )
        is_kept = type(value).__name__ in _WRAPPED or isinstance(value, torch.Tensor | torch.nn.Module)
        return self._unwraps and is_theirs and not is_kept

    def reduce(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is types.FunctionType and value.__globals__ is self._namespace:
            self.globals |= kinds.global_names(value.__code__)
            state = {name: getattr(value, name) for name in _FUNCTION_STATE} | vars(value)
            arguments = value.__code__, self._namespace, value.__name__, None, value.__closure__
            return _function, arguments, state, None, None, _set_attributes
        if cls is types.CodeType:
            return marshal.loads, (marshal.dumps(value),)  # with its file's name, by which its loops are found
        if cls is types.CellType:
            try:  # filled afterwards, since it may hold its own function
                return _cell, (), {"cell_contents": value.cell_contents}, None, None, _set_attributes
            except ValueError:
                return _cell, ()
        if cls is _Memory:
            return _storage, (pickle.PickleBuffer(value.on_the_cpu()), str(value.storage.device))
        if cls is weakref.ref:
            return _reference, (value(),)
        if cls is torch.Generator:
            return _generator, (str(value.device), randomness.state_of(value))
        if isinstance(value, torch.Tensor):
            return self._plain_tensor(value)
        if self._unwraps and cls.__name__ in _WRAPPED:
            return _same, (getattr(value, _WRAPPED[cls.__name__]),)
        if sharded.is_taken_over(value) or (isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value)):
            return _blank, (sharded.own_class(value),), contents.attributes_of_module(value, alone=True)
        if isinstance(value, torch.optim.Optimizer) and cls.__getstate__ is torch.optim.Optimizer.__getstate__:
            return _new, (cls,), dict(vars(value))  # its own way drops a subclass's attributes
        if isinstance(value, torch.utils.data.DataLoader) and vars(value).get("_iterator") is not None:
            return _new, (cls,), vars(value) | {"_iterator": None}
        if cls.__name__ == "memmap" and isinstance(value.base, mmap.mmap) and value.mode != "c":
            mode, order = "r" if value.mode == "r" else "r+", "F" if value.flags.fnc else "C"
            return sys.modules["numpy"].memmap, (value.filename, value.dtype, mode, value.offset, value.shape, order)
        return NotImplemented

    def tensor(self, tensor: torch.Tensor, data: object) -> Any:
        learns, is_parameter = tensor.requires_grad and tensor.is_leaf, isinstance(tensor, torch.nn.Parameter)
        attributes = {} if sharded.is_distributed(tensor) else dict(vars(tensor))
        state = (tensor.grad, contents.hook_tables(tensor), attributes) if learns else (None, {}, attributes)
        return _tensor, (data, is_parameter, learns), state, None, None, _set_tensor_state

    def _plain_tensor(self, tensor: torch.Tensor) -> Any:
        if sharded.is_distributed(tensor):
            return _same, (sharded.local(tensor).detach(),)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.is_meta:
            return NotImplemented
        if not copies.is_dense(tensor):
            return NotImplemented
        is_sliver = 2 * tensor.nbytes < tensor.untyped_storage().nbytes()
        source = tensor.detach().clone() if self._compacts and is_sliver else tensor
        storage = source.untyped_storage()
        memory = self._storages.setdefault(storage._cdata, _Memory(storage))
        return self.tensor(
            tensor, (memory, source.dtype, source.storage_offset(), tuple(source.shape), source.stride())
        )


class _Memory:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage

    def on_the_cpu(self) -> Any:
        storage = self.storage.cpu()
        if not storage.nbytes():
            return bytearray()
        memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        memory.owner = storage
        return memory


def _storage(data: Any, device: str) -> torch.UntypedStorage:
    # A copy, aligned as torch aligns: which kernel runs, and so the last bits, can depend on that.
    flat = torch.frombuffer(data, dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8, device="cpu")
    return flat.to(device, copy=True).untyped_storage()


def _tensor(data: Any, is_parameter: bool, learns: bool) -> torch.Tensor:
    if isinstance(data, tuple):
        storage, dtype, offset, shape, stride = data
        data = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    return torch.nn.Parameter(data, learns) if is_parameter else data.requires_grad_(learns)


def _set_tensor_state(tensor: torch.Tensor, state: tuple[Any, ...]) -> None:
    grad, hooks, attributes = state
    contents.set_gradient_and_hooks(tensor, grad, hooks)
    vars(tensor).update(attributes)


def _function(*arguments: Any) -> types.FunctionType:
    return types.FunctionType(*arguments)


def _cell() -> types.CellType:
    return types.CellType()


def _set_attributes(owner: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _blank(cls: type) -> object:
    return object.__new__(cls)


def _reference(target: object) -> object:
    try:
        return weakref.ref(target)
    except TypeError:
        return functools.partial(_same, None)


def _generator(device: str, state: bytes) -> torch.Generator:
    randomness.set_state(generator := torch.Generator(device), state)
    return generator


def _same(value: object) -> object:
    return value
