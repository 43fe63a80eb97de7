"""Makes a resume in the same kernel use the fixes that were made since the run failed.

In plain Python a new definition reaches neither the objects of the old class nor whoever imported the old function,
and an edited file is not read again. The error would then come back, from code that the user can no longer see.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import importlib
import inspect
import linecache
import os
import sys
import time
from collections.abc import Mapping
from types import FunctionType, ModuleType

from IPython.core.interactiveshell import InteractiveShell

from ... import _text
from ..._control.cell import Cell
from ..._owner import is_user_module
from ..._patches import replace_item
from ..._source.functions import closure_of

# IPython 7, which Colab has, takes `reload` from a module that Python 3.12 removed.
with replace_item(sys.modules, "imp", importlib):
    from IPython.extensions.autoreload import update_generic


class Fixes:
    """Made as a run starts, to tell later what has been edited."""

    def __init__(self, shell: InteractiveShell, cell: Cell) -> None:
        self._namespace, self._cell, self._began = shell.user_ns, cell, time.time()
        modules = _users_modules()
        self._specs = {name: module.__spec__ for name, module in modules.items()}
        self._definitions = {name: _definitions(vars(module), name) for name, module in modules.items()}
        self._definitions["__main__"] = _definitions(self._namespace, "__main__")
        defined = [node.name for node in cell.tree.body if isinstance(node, ast.FunctionDef)]
        self._earlier = {name: _file_of(self._namespace.get(name)) for name in defined if name not in cell.redefined}

    def cell(self) -> Cell:
        """For `%train resume`, which runs the old text: its `def` must not undo one in a later cell."""
        files = {name: _file_of(self._namespace.get(name)) for name in self._earlier}
        redefined = {name for name, file in files.items() if file not in ("", self._cell.filename, self._earlier[name])}
        return dataclasses.replace(self._cell, redefined=self._cell.redefined | redefined)

    def apply(self) -> None:
        modules = _users_modules()
        edited = [
            name
            for name, module in modules.items()
            if self._specs.get(name, module.__spec__) is module.__spec__ and _changed_at(module) > self._began
        ]
        for name in edited:
            self._definitions.setdefault(name, _definitions(vars(modules[name]), name))
            self._specs[name] = modules[name].__spec__  # so that it is tried again, if the file has a mistake
            _reload(modules[name])
        if edited:
            print(f"Reloaded {_text.names(edited)}, which you have edited.", flush=True)
        for module, definitions in self._definitions.items():
            now = self._namespace if module == "__main__" else vars(modules[module]) if module in modules else {}
            for name, old in definitions.items():
                # In the notebook, an old definition under a name of its own has been kept on purpose.
                is_kept = module == "__main__" and any(old is one for key, one in now.items() if key[0] != "_")
                if not is_kept and _replaces(now.get(name), old):
                    _update(old, now[name])


def _users_modules() -> dict[str, ModuleType]:
    modules = (
        (name, one) for name, one in sys.modules.copy().items() if type(one) is ModuleType and vars(one).get("__spec__")
    )
    return {name: module for name, module in modules if name != "__main__" and is_user_module(name)}


def _definitions(namespace: Mapping[str, object], module: str) -> dict[str, object]:
    found = ((name, one) for name, one in dict(namespace).items() if issubclass(type(one), type | FunctionType))
    return {name: one for name, one in found if one.__module__ == module and getattr(one, "__name__", "") == name}


def _changed_at(module: ModuleType) -> float:
    path = module.__file__ or ""
    return os.path.getmtime(path) if path.endswith(".py") and os.path.exists(path) else 0.0


def _reload(module: ModuleType) -> None:
    with contextlib.suppress(FileNotFoundError):  # it would pass for current within the same second
        os.remove(vars(module).get("__cached__") or "")
    linecache.checkcache(module.__file__)
    importlib.reload(module)


def _replaces(new: object, old: object) -> bool:
    """As opposed to building on it, as a subclass or a wrapper does."""
    if new is old or type(new) is not type(old) or _name(new) != _name(old):
        return False
    return old not in new.__mro__ if isinstance(new, type) else _inner(new) is not _inner(old)


def _update(old: object, new: object) -> None:
    """IPython's own way misses a function under a decorator, such as `torch.no_grad()`."""
    if not isinstance(old, type):
        update_generic(_inner(old), _inner(new))  # type: ignore[no-untyped-call, unused-ignore]
        return
    for name, member in vars(old).items():
        if _inner(member) is not member:
            update_generic(_inner(member), _inner(vars(new).get(name)))  # type: ignore[no-untyped-call, unused-ignore]
    update_generic(old, new)  # type: ignore[no-untyped-call, unused-ignore]


def _name(definition: object) -> object:
    return definition.__module__, getattr(definition, "__qualname__", "")


def _inner(function: object) -> object:
    """The function under its decorators.

    `%autoreload` may point `__wrapped__` at the new function while the wrapper still calls the old one.
    So the closure is asked first.
    """
    seen: list[object] = []
    while type(function) is FunctionType and "__wrapped__" in vars(function) and function not in seen:
        seen.append(function)
        held = (one for _, one in closure_of(function) if type(one) is FunctionType and one not in seen)
        function = next((one for one in held if _name(one) == _name(seen[-1])), vars(function)["__wrapped__"])
    return inspect.unwrap(function) if seen and callable(function) else function  # on through a cache, say


def _file_of(function: object) -> str:
    return inner.__code__.co_filename if type(inner := _inner(function)) is FunctionType else ""
