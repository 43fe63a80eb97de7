"""Tells whether the call hooks would leave all of a loop's calls alone, so that the loop can do without them.

A method of an object that the loop makes or draws is known only by its name. It counts if plain data or one of the
user's classes has a method of that name, and no model does.
"""

from __future__ import annotations

import builtins
import collections
import datetime
import functools
import io
import pathlib
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..._owner import is_user_class, is_user_file
from ..._source.functions import closure_of, find_source
from ..._source.instrumented_functions import function_behind
from ..._source.plain import Calls, calls_in_function, has_a_loop
from ..._source.reader import Reader
from ..._state.objects.looking import own_attributes
from ..frames import UNBOUND, Frame

_DATA = (
    *(str, bytes, int, float, list, dict, set, collections.deque, collections.Counter, collections.OrderedDict),
    *(re.Pattern, re.Match, datetime.datetime, pathlib.Path, io.TextIOWrapper, torch.Tensor),
)
_OTHER_DATA = {"numpy": "ndarray", "pandas": "Series"}
# On the way back, a call that might write a file needs the guard. These write only through functions that it patches.
_ONLY_COMPUTE = {
    *("builtins", "math", "random", "re", "json", "csv", "collections", "itertools", "functools", "operator"),
    *("statistics", "string", "heapq", "bisect", "copy", "datetime", "unicodedata", "numpy", "torch"),
}


class PlainCalls:
    """`is_left_alone` says of one callee what the call hook would do with it."""

    def __init__(self, reader: Reader, is_left_alone: Callable[[object], bool]) -> None:
        self._reader, self._is_left_alone = reader, is_left_alone
        self._methods: dict[str, bool] = {}

    def forget(self) -> None:
        self._methods = {}

    def need_no_hook(self, calls: Calls, frame: Frame) -> bool:
        for name, callee in _callees(calls, _names_in(frame, calls)):
            if not (self._is_left_alone(callee) if callee is not UNBOUND else self._is_a_plain_method(name)):
                return False
        return True

    def only_compute(self, calls: Calls, frame: Frame) -> bool:
        """For the way back, which enters the user's functions to skip their output."""
        return self.need_no_hook(calls, frame) and self._only_compute(calls, _names_in(frame, calls), set())

    def is_a_plain_function(self, callee: object) -> bool:
        """One of the user's that only works out a value. With a loop, it may take long enough to need a safe point."""
        if type(callee) is not types.FunctionType or not (source := find_source(callee.__code__)):
            return False
        return not has_a_loop(source.node) and self._is_left_alone(callee) and self._function_computes(callee, set())

    def _function_computes(self, function: types.FunctionType, met: set[object]) -> bool:
        source, names = find_source(function.__code__), collections.ChainMap(dict(closure_of(function)))
        names.maps.append(function.__globals__)
        calls = calls_in_function(source.node) if source else None
        return function in met or self._only_compute(calls, names, met | {function})

    def _only_compute(self, calls: Calls | None, names: Mapping[str, object], met: set[object]) -> bool:
        if calls is None or calls.has_output:
            return False
        for name, callee in _callees(calls, names):
            function = function_behind(callee)
            if callee is UNBOUND:
                is_fine = _is_a_method_of_data(name) and self._is_a_plain_method(name)
            elif not self._is_left_alone(callee):
                is_fine = False
            elif function and is_user_file(function.__code__.co_filename):
                is_fine = self._function_computes(function, met)
            else:
                is_fine = _package(function or callee).lstrip("_") in _ONLY_COMPUTE
            if not is_fine:
                return False
        return True

    def _is_a_plain_method(self, name: str) -> bool:
        if name not in self._methods:
            users = [vars(cls)[name] for cls in self._reader.user_classes() if name in vars(cls)]
            self._methods[name] = (
                (bool(users) or _is_a_method_of_data(name))
                and all(type(one) is types.FunctionType and self._is_left_alone(one) for one in users)
                and not _is_a_method_of_a_model(name)
            )
        return self._methods[name]


def _names_in(frame: Frame, calls: Calls) -> Mapping[str, object]:
    assert frame.python is not None
    if frame.caller and any(frame.owns(path[0]) for path in calls.named):
        return frame.lookup({path[0] for path in calls.named})
    return frame.python.f_globals


def _callees(calls: Calls, names: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Each with its last name. One that cannot be known is UNBOUND, and has no name unless it is a method."""
    for first, *attributes in calls.named:
        value = names.get(first, UNBOUND)
        value = vars(builtins).get(first, UNBOUND) if value is UNBOUND else value
        for attribute in attributes:
            owner, value = value, _attribute(value, attribute)
        is_unknown = value is UNBOUND and not (attributes and _may_have_only_methods(owner))
        yield "" if is_unknown or not attributes else attributes[-1], value
    for name in calls.methods:
        yield name, UNBOUND


def _may_have_only_methods(owner: object) -> bool:
    """A module's layers are not among its attributes."""
    return not issubclass(type(owner), torch.nn.Module)


def _attribute(owner: Any, name: str) -> object:
    """Without running any code, and several times faster than `inspect.getattr_static`."""
    is_class = issubclass(type(owner), type)
    if owner is UNBOUND or (not is_class and name in (own := own_attributes(owner))):
        return owner if owner is UNBOUND else own[name]
    for base in (owner if is_class else type(owner)).__mro__:
        if name in base.__dict__:
            found = base.__dict__[name]
            if type(found) is types.FunctionType:
                return found if is_class else types.MethodType(found, owner)
            if type(found) in (staticmethod, classmethod):
                return found.__func__
            return found if callable(found) else UNBOUND
    return UNBOUND


def _package(callee: object) -> str:
    owner = getattr(callee, "__objclass__", None) or getattr(callee, "__self__", None)
    home = callee if owner is None or type(owner) is types.ModuleType else owner
    if is_user_class(home if issubclass(type(home), type) else type(home)):  # type: ignore[arg-type]
        return "builtins"  # it has no code of the user's to run, as a dataclass or a namedtuple has not
    return str(getattr(home, "__module__", None) or type(home).__module__).partition(".")[0]


def _is_a_method_of_data(name: str) -> bool:
    others = (getattr(sys.modules.get(package), kind, None) for package, kind in _OTHER_DATA.items())
    return any(callable(getattr(kind, name, None)) for kind in (*_DATA, *filter(None, others)))


def _is_a_method_of_a_model(name: str) -> bool:
    """As `encode` is of a sentence's model, and not only of a string. torch's containers and `to` run no model."""
    return not hasattr(torch.nn.Module, name) and any(
        name in vars(cls) and not str(cls.__module__).startswith("torch.") for cls in _subclasses(torch.nn.Module)
    )


def _subclasses(cls: type) -> list[type]:
    return functools.reduce(list.__iadd__, map(_subclasses, type.__subclasses__(cls)), [cls])
