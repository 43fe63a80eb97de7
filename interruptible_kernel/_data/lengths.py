"""Works out `len(x)` without letting `x` do anything.

The plain cell may never call a `__len__`, and one may draw random numbers, count, or read a whole stream. So its code
runs on views of its object and of its globals. They allow reading and arithmetic, keep assignments to themselves, and
give up at anything else. A gap in what they allow costs a progress bar its total, never a result.
"""

from __future__ import annotations

import builtins
import collections
import dis
import functools
import inspect
import math
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from .. import _log
from .._state.objects.kinds import SCALARS
from .._state.objects.user_code import global_names

_MOST_LOOKS = 20_000
_ABSENT = object()
_COLLECTIONS = (list, tuple, dict, set, frozenset, range, collections.OrderedDict, collections.deque, torch.Size)
_READABLE: tuple[type, ...] = (*_COLLECTIONS, type({}.keys()), type({}.values()), type({}.items()))
_ARRAY_PACKAGES = ("numpy", "pandas", "polars", "pyarrow", "h5py", "scipy", "xarray", "zarr")
_PURE = (
    *(int, float, bool, abs, round, divmod, min, max, sum, all, any, list, tuple, sorted, zip, enumerate, map),
    *(len, getattr, hasattr, math.ceil, math.floor, math.prod, operator.index, os.listdir),
)
_PURE_IN_NUMPY = ("ceil", "floor", "round", "prod", "sum", "min", "max")
_READING = {"__len__", "__getitem__", "__contains__", "keys", "values", "items", "get", "size", "numel", "dim", "item"}
_DESCRIBING = {"shape", "ndim", "index", "num_rows"}
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_NATIVE_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def length(value: Any) -> int | None:
    """None if it has none, or if finding out would take more than a look."""
    if type(value) in _READABLE and type(value) is not range:
        return len(value)
    try:
        return len(_Look().at(value)) if _defined(type(value), "__len__")[0] else None
    except (Exception, _GivenUp):
        _log.ignored("working out a length")
        return None


class _GivenUp(BaseException):
    """Not an `Exception`, which the code that is being tried might catch."""


class _Look:
    """One attempt at a length."""

    def __init__(self) -> None:
        self.assigned: dict[tuple[int, str], tuple[object, object]] = {}
        self._left = _MOST_LOOKS

    def at(self, value: Any) -> Any:
        self._left -= 1
        if self._left < 0:
            self.give_up()
        cls = type(value)
        is_a_number = cls.__module__ == "numpy" and issubclass(cls, sys.modules["numpy"].number)
        return value if cls in SCALARS or is_a_number or cls is _View else _View(value, self)

    def give_up(self) -> NoReturn:
        self._left = 0  # in case a bare `except` goes on
        raise _GivenUp

    def attribute(self, value: Any, name: str) -> object:
        if (id(value), name) in self.assigned:
            return self.assigned[id(value), name][1]
        cls = type(value)
        if cls is super:
            return self._bound(value.__self__, name, *_defined(value.__self_class__, name, after=value.__thisclass__))
        if type(_defined(cls, "__getattribute__")[1]) is types.FunctionType:
            self.give_up()
        owner, member = _defined(cls, name)
        found = inspect.getattr_static(value, name, _ABSENT)
        if found is _ABSENT:
            if not _defined(cls, "__getattr__")[0]:
                raise AttributeError(name)
            return self.special(value, "__getattr__", name)
        return self._bound(value, name, owner, member) if found is member else self.at(found)

    def special(self, value: object, name: str, *arguments: object) -> Any:
        owner, member = _defined(type(value), name)
        if owner is None:
            raise TypeError(name)
        return self._bound(value, name, owner, member)(*arguments)

    def call(self, callee: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> object:
        if type(callee) is types.FunctionType and not _in_an_array_package(callee):
            return self._copy(callee)(*arguments, **keywords)
        if callee is isinstance:
            classes = _seen(arguments[1])
            return issubclass(type(_seen(arguments[0])), (*map(_seen, classes),) if type(classes) is tuple else classes)
        if callee is super:
            caller = sys._getframe(2)
            own = arguments or (caller.f_locals["__class__"], caller.f_locals[caller.f_code.co_varnames[0]])
            return self.at(super(*map(_seen, own)))
        if callee is __import__ and not arguments[4] and arguments[0] in sys.modules:
            return self.at(sys.modules[arguments[0] if arguments[3] else arguments[0].partition(".")[0]])
        if callee is range:
            return self.at(range(*arguments))
        numpy = vars(sys.modules.get("numpy", builtins))
        if not any(callee is one for one in (*_PURE, *(numpy.get(name) for name in _PURE_IN_NUMPY))):
            self.give_up()
        return callee(*arguments, **keywords)  # all that it can reach is a view

    def _bound(self, value: object, name: str, owner: type | None, member: Any) -> Any:
        kind = type(member)
        holds_arrays = owner in torch.Tensor.__mro__[:-1] or _in_an_array_package(owner)
        if kind in _NATIVE_FIELDS or (holds_arrays and name in _DESCRIBING):
            return self.at(member.__get__(value, type(value)))
        is_native = kind in _NATIVE_METHODS and (owner in _READABLE or name == "__len__")
        if name in _READING and (holds_arrays or is_native) and not _passes_calls_on(value, name):
            method = member.__get__(value, type(value))
            return functools.partial(self._read, method) if callable(method) else self.at(method)
        if kind is types.FunctionType:
            return functools.partial(self.at(member), self.at(value))
        if kind is property or kind is functools.cached_property:
            return self.at(member.fget if kind is property else member.func)(self.at(value))
        if kind is staticmethod:
            return self.at(member.__func__)
        if owner is None or _defined(kind, "__get__")[0]:
            self.give_up()
        return self.at(member)

    def _read(self, method: Callable[..., object], *arguments: object) -> object:
        if not all(type(one) in SCALARS for one in arguments):
            self.give_up()
        return self.at(method(*arguments))

    def _copy(self, function: types.FunctionType) -> Callable[..., object]:
        code = function.__code__
        if _may_not_end(code):
            self.give_up()
        known = collections.ChainMap(function.__globals__, vars(builtins))
        names = {name: self.at(known[name]) for name in global_names(code) if name in known}
        names["__builtins__"] = {"__import__": self.at(__import__)}
        cells = tuple(types.CellType(self.at(cell.cell_contents)) for cell in function.__closure__ or ())
        copy = types.FunctionType(code, names, None, tuple(map(self.at, function.__defaults__ or ())), cells)
        copy.__kwdefaults__ = {name: self.at(one) for name, one in (function.__kwdefaults__ or {}).items()}
        return copy


class _View:
    """Stands for an object in the code that is being tried."""

    def __init__(self, value: object, look: _Look) -> None:
        object.__setattr__(self, "parts", (value, look))

    def __getattribute__(self, name: str) -> object:
        value, look = _parts(self)
        return look.attribute(value, name)

    def __setattr__(self, name: str, new: object) -> None:
        value, look = _parts(self)
        look.assigned[id(value), name] = value, new

    def __call__(self, *arguments: object, **keywords: object) -> object:
        value, look = _parts(self)
        return look.call(value, arguments, keywords)

    def __len__(self) -> int:
        value, look = _parts(self)
        return operator.index(look.special(value, "__len__"))

    def __getitem__(self, key: object) -> object:
        value, look = _parts(self)
        return look.special(value, "__getitem__", key)

    def __contains__(self, key: object) -> bool:
        value, look = _parts(self)
        return bool(look.special(value, "__contains__", key))

    def __iter__(self) -> Iterator[object]:
        value, look = _parts(self)
        return map(look.at, value) if _defined(type(value), "__iter__")[0] in _READABLE else look.give_up()

    def __bool__(self) -> bool:
        value, look = _parts(self)
        if _defined(type(value), "__bool__")[0]:
            return bool(look.special(value, "__bool__"))
        return not _defined(type(value), "__len__")[0] or len(self) > 0

    def __int__(self) -> int:
        value, look = _parts(self)
        return int(value) if type(value) is torch.Tensor else look.give_up()

    def __eq__(self, other: object) -> bool:
        value, look = _parts(self)
        return value is _seen(other) if _defined(type(value), "__eq__")[0] is object else look.give_up()


def _parts(view: _View) -> tuple[Any, _Look]:
    return object.__getattribute__(view, "parts")  # type: ignore[no-any-return]


def _seen(value: Any) -> Any:
    return _parts(value)[0] if type(value) is _View else value


def _defined(cls: type, name: str, after: type | None = None) -> tuple[type | None, object]:
    """The class that defines a member, and the member."""
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    return next(((base, vars(base)[name]) for base in bases if name in vars(base)), (None, _ABSENT))


def _in_an_array_package(code: object) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in _ARRAY_PACKAGES


def _passes_calls_on(value: object, name: str) -> bool:
    """Native code that would run Python's, or add an item."""
    cls = type(value)
    is_a_proxy = cls in (*weakref.ProxyTypes, types.MappingProxyType) or bool(_defined(cls, "__wrapped__")[0])
    return is_a_proxy or (name == "__getitem__" and bool(_defined(cls, "__missing__")[0]))


@functools.lru_cache(maxsize=256)
def _may_not_end(code: types.CodeType) -> bool:
    """A `while` loop need not look at anything, so nothing would count its passes."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    backward = [step for step in steps if "BACKWARD" in step.opname and "NO_INTERRUPT" not in step.opname]
    targets = [next(step.opname for step in steps if step.offset >= jump.argval) for jump in backward]
    return any(name != "FOR_ITER" for name in targets)
