"""Makes a resume in the same kernel use the fixes that were made since the run ended."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import inspect
import linecache
import os
import sys
import time
from types import FunctionType, ModuleType

from IPython.core.interactiveshell import InteractiveShell
from IPython.extensions.autoreload import superreload

from ... import _text
from ..._control.cell import Cell
from ..._owner import is_user_module


class Fixes:
    """Made as a run starts, to tell later what has been edited."""

    def __init__(self, shell: InteractiveShell, cell: Cell) -> None:
        self._shell, self._cell, self._began = shell, cell, time.time()
        self._specs = {name: module.__spec__ for name, module in _users_modules().items()}
        defined = [node.name for node in cell.tree.body if isinstance(node, ast.FunctionDef)]
        self._earlier = {name: _file_of(shell.user_ns.get(name)) for name in defined if name not in cell.redefined}

    def cell(self) -> Cell:
        """For `%train resume`, which runs the old text: its `def` must not undo one in a later cell."""
        files = {name: _file_of(self._shell.user_ns.get(name)) for name in self._earlier}
        redefined = {name for name, file in files.items() if file not in ("", self._cell.filename, self._earlier[name])}
        return dataclasses.replace(self._cell, redefined=self._cell.redefined | redefined)

    def reload_modules(self) -> None:
        """As `%autoreload` would. Otherwise the error would come again, from code that is no longer in the file."""
        magics = self._shell.magics_manager.registry.get("AutoreloadMagics")
        if getattr(getattr(magics, "_reloader", None), "check_all", False) and magics._reloader.enabled:
            return
        edited = {
            name: module
            for name, module in _users_modules().items()
            if self._specs.get(name, module.__spec__) is module.__spec__ and _changed_at(module) > self._began
        }
        for name, module in edited.items():
            with contextlib.suppress(FileNotFoundError):  # it would pass for current within the same second
                os.remove(vars(module).get("__cached__") or "")
            linecache.checkcache(module.__file__)
            self._specs[name] = module.__spec__
            superreload(module)  # type: ignore[no-untyped-call, unused-ignore]
        if edited:
            print(f"Reloaded {_text.names(edited)}, since it was edited after the run began.", flush=True)


def _users_modules() -> dict[str, ModuleType]:
    modules = ((name, one) for name, one in list(sys.modules.items()) if type(one) is ModuleType and one.__spec__)
    return {name: module for name, module in modules if name != "__main__" and is_user_module(name)}


def _changed_at(module: ModuleType) -> float:
    path = module.__file__ or ""
    return os.path.getmtime(path) if path.endswith(".py") and os.path.exists(path) else 0.0


def _file_of(function: object) -> str:
    inner = inspect.unwrap(function) if type(function) is FunctionType else None
    return inner.__code__.co_filename if type(inner) is FunctionType else ""
