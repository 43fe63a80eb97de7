"""The state that a worker's libraries keep in their modules, where no variable of the dataset leads."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from ..._owner import is_user_module
from ..._state.objects import kinds, stateless, user_code
from ..._state.objects.kinds import Kind
from ..._state.objects.looking import is_a
from .plain import Unknown

_KNOWN = frozenset({"torch", "numpy", *sys.stdlib_module_names})  # they draw from the global generators
_DRAWS = re.compile("rand|seed|shuffle", re.IGNORECASE)
_SECONDS_PER_PACKAGE = 0.01  # to search its modules


class Libraries:
    """Those whose classes, functions or modules the dataset reaches."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, object]] = {}  # by module
        self._generators: dict[str, Any] | None = None

    def note(self, code: object) -> None:
        name = code.__name__ if is_a(code, types.ModuleType) else getattr(code, "__module__", None)
        if isinstance(name, str) and name not in self._numbers and _is_a_librarys(name):
            self._numbers[name] = _numbers_in(name)

    def note_calls(self, function: types.FunctionType) -> None:
        """A call such as `cv2.setRNGSeed` or `cv2.randn` shows a generator in native code, which cannot be read."""
        named = [function.__globals__.get(name) for name in user_code.global_names(function.__code__)]
        modules = [one for one in named if is_a(one, types.ModuleType) and _is_a_librarys(one.__name__)]
        called = [vars(module).get(name) for module in modules for name in _names_in(function.__code__)]
        called += [one for one in named if is_a(one, types.BuiltinFunctionType) and _is_a_librarys(str(one.__module__))]
        if any(is_a(one, types.BuiltinFunctionType) and _DRAWS.search(one.__name__) for one in called):
            raise Unknown("a generator in native code")

    def check(self) -> None:
        for name, first in self._numbers.items():
            now = _numbers_in(name)
            if any(now.get(key) is not number and now.get(key) != number for key, number in first.items()):
                raise Unknown(f"a counter in {name}")

    def generators(self) -> dict[str, Any]:
        if self._generators is None:
            packages = self._packages()
            modules = sorted(name for name in list(sys.modules) if name.partition(".")[0] in packages)
            found = (pair for name in modules for pair in _generators_in(name, sys.modules[name], name, 0))
            self._generators = dict(found)
        return self._generators

    def expected_cost(self) -> float:
        return len(self._packages()) * _SECONDS_PER_PACKAGE

    def _packages(self) -> set[str]:
        return {name.partition(".")[0] for name in self._numbers}


def _is_a_librarys(module: str) -> bool:
    is_known = module.partition(".")[0] in _KNOWN or stateless.is_plumbing(module)
    return module in sys.modules and not is_known and not is_user_module(module)


def _names_in(code: types.CodeType) -> list[str]:
    return [*code.co_names, *(name for one in code.co_consts if is_a(one, types.CodeType) for name in _names_in(one))]


def _numbers_in(module: str) -> dict[str, object]:
    return {name: one for name, one in list(_namespace(sys.modules[module]).items()) if type(one) in (int, float)}


def _namespace(owner: object) -> Any:
    try:
        return object.__getattribute__(owner, "__dict__") if not is_a(owner, type) else vars(owner)
    except AttributeError:
        return {}


def _generators_in(path: str, owner: object, module: str, depth: int) -> Iterator[tuple[str, object]]:
    for name, value in list(_namespace(owner).items()):
        kind = kinds.kind_of(value)
        if kind is Kind.RANDOM:
            yield f"{path}.{name}", value
        elif depth < 2 and (kind is Kind.INSTANCE or (is_a(value, type) and vars(value).get("__module__") == module)):
            yield from _generators_in(f"{path}.{name}", value, module, depth + 1)
