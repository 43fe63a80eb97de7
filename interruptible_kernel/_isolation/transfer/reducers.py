"""How to pickle the objects whose own way loses something that training needs."""

from __future__ import annotations

import copyreg
import functools
import marshal
import types
import weakref
from typing import Any

import torch
from torch.nn.utils import parametrize

from ..._state.objects import kinds, randomness, sharded, user_code
from ..._store import copies
from . import changes, rank_devices
from .memory import Memories, Memory, as_tensor

_FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__", "__annotations__")
_WRAPPED = {
    "DistributedDataParallel": "module",
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
}
_new: object = copyreg.__newobj__  # type: ignore[attr-defined]


class Reducers:
    """The special cases of one pickle."""

    def __init__(self, namespace: dict[str, object], memories: Memories, *, unwraps: bool) -> None:
        self.globals: set[str] = set()  # that the notebook's functions met so far use
        self._namespace, self._memories, self._unwraps = namespace, memories, unwraps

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
            self.globals |= user_code.global_names(value.__code__)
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
        if cls is Memory:
            return self._memories.reduce(value)
        if cls is weakref.ref:
            return _reference, (value(),)
        if cls is torch.device:
            return rank_devices.own, (str(value),)
        if cls is torch.Generator:
            return _generator, (str(value.device), randomness.state_of(value))
        if isinstance(value, torch.Tensor):
            return self._plain_tensor(value)
        if self._unwraps and cls.__name__ in _WRAPPED:
            return _same, (getattr(value, _WRAPPED[cls.__name__]),)
        if sharded.is_taken_over(value) or (isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value)):
            return _blank, (sharded.own_class(value),), changes.attributes_of_module(value, alone=True)
        if isinstance(value, torch.optim.Optimizer) and cls.__getstate__ is torch.optim.Optimizer.__getstate__:
            return _new, (cls,), dict(vars(value))  # its own way drops a subclass's attributes
        if isinstance(value, torch.utils.data.DataLoader) and vars(value).get("_iterator") is not None:
            return _new, (cls,), vars(value) | {"_iterator": None}
        if kinds.kind_of(value) is kinds.Kind.ARRAY:
            return self._memories.reduce_array(value)
        return NotImplemented

    def tensor(self, tensor: torch.Tensor, data: object) -> Any:
        learns, is_parameter = tensor.requires_grad and tensor.is_leaf, isinstance(tensor, torch.nn.Parameter)
        attributes = {} if sharded.is_distributed(tensor) else dict(vars(tensor))
        state = (tensor.grad, changes.hook_tables(tensor), attributes) if learns else (None, {}, attributes)
        return _tensor, (data, is_parameter, learns), state, None, None, _set_tensor_state

    def _plain_tensor(self, tensor: torch.Tensor) -> object:
        if sharded.is_distributed(tensor):
            return _same, (sharded.local(tensor).detach(),)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.is_meta:
            return NotImplemented
        if not copies.is_dense(tensor):
            return NotImplemented
        return self.tensor(tensor, self._memories.view(tensor))


def _tensor(data: Any, is_parameter: bool, learns: bool) -> torch.Tensor:
    if isinstance(data, tuple):
        data = as_tensor(*data)
    return torch.nn.Parameter(data, learns) if is_parameter else data.requires_grad_(learns)


def _set_tensor_state(tensor: torch.Tensor, state: tuple[Any, ...]) -> None:
    grad, hooks, attributes = state
    changes.set_gradient_and_hooks(tensor, grad, hooks)
    vars(tensor).update(attributes)


def _function(*arguments: Any) -> types.FunctionType:
    return types.FunctionType(*arguments)


def _cell() -> types.CellType:
    return types.CellType()


def _set_attributes(owner: object, attributes: dict[str, object]) -> None:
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
    randomness.set_state(generator := torch.Generator(rank_devices.own(device)), state)
    return generator


def _same(value: object) -> object:
    return value
