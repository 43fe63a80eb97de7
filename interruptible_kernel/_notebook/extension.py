"""Loads the extension into a shell, and puts back everything that it changed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from IPython.core.prefilter import PrefilterChecker

from .magics import TrainMagics
from .notebook import Notebook

_loaded: dict[Any, contextlib.ExitStack] = {}


def load(shell: Any, new_notebook: Callable[[contextlib.ExitStack], Notebook] | None = None) -> Notebook | None:
    if shell in _loaded:
        return None
    with contextlib.ExitStack() as undo:
        notebook = new_notebook(undo) if new_notebook else Notebook(shell, undo)
        magics = TrainMagics(shell, notebook)
        _register(shell, magics, undo)
        magics.tell_of_crashes()
        undo.callback(notebook.stop_live_run)
        _loaded[shell] = undo.pop_all()
    return notebook


def unload(shell: Any) -> None:
    if undo := _loaded.pop(shell, None):
        undo.close()


def _register(shell: Any, magics: TrainMagics, undo: contextlib.ExitStack) -> None:
    manager = shell.magics_manager
    for kind, table in magics.magics.items():
        for name in table:
            registered = manager.magics[kind]
            undo.callback(registered.update, {name: registered[name]} if name in registered else {})
            undo.callback(registered.pop, name, None)
    shell.register_magics(magics)
    shell.configurables.append(magics)
    undo.callback(manager.registry.pop, type(magics).__name__, None)
    undo.callback(_forget, shell.configurables, magics)
    checker = _NeverAutomagic(shell=shell, prefilter_manager=shell.prefilter_manager, parent=shell.prefilter_manager)
    undo.callback(shell.prefilter_manager.unregister_checker, checker)


def _forget(configurables: list[object], magics: TrainMagics) -> None:
    configurables[:] = [other for other in configurables if other is not magics]


class _NeverAutomagic(PrefilterChecker):
    """Without its `%`, `train` is the user's name: IPython would take `train: Dataset = ...` for the magic."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(priority=650, **arguments)  # type: ignore[no-untyped-call]

    def check(self, line_info: Any) -> Any:
        is_ours = line_info.ifun.partition(".")[0] == "train" and not line_info.esc
        manager: Any = self.prefilter_manager
        return manager.get_handler_by_name("normal") if is_ours else None
