"""Settings of the process that a run has changed. No variable leads to them, and their line may not run again."""

from __future__ import annotations

import ast
import os
from collections.abc import Mapping

import torch

from .._credentials import may_name_one
from .._devices import flags
from .settings import torch_settings

Value = bool | str | None
_DTYPE, _ENVIRONMENT = "default dtype", "$"


class RunSettings:
    """Made in the training thread, before the cell runs."""

    def __init__(self, cell: ast.AST) -> None:
        # Only the environment variables that the cell names, since libraries keep their ports and keys there.
        constants = (node.value for node in ast.walk(cell) if isinstance(node, ast.Constant))
        self._texts = {value for value in constants if isinstance(value, str) and not may_name_one(value)}
        self._first, self._restored = self._read(), set[str]()

    def changes(self) -> dict[str, Value]:
        now = self._read()
        names = sorted(now.keys() | self._first.keys() | self._restored)
        return {
            name: now.get(name) for name in names if name in self._restored or now.get(name) != self._first.get(name)
        }

    def restore(self, saved: Mapping[str, Value], *, is_at_a_loop: bool) -> None:
        """Elsewhere, as after an error, a `with` block may have been open when they were saved that is not open now."""
        now, accessors = self._read(), torch_settings()
        for name, value in saved.items():
            if name.startswith(_ENVIRONMENT):
                self._set_variable(name.removeprefix(_ENVIRONMENT), value)
            elif name == _DTYPE:
                torch.set_default_dtype(_dtype(value))
            elif not is_at_a_loop or name not in now or value is None:
                continue
            elif name in accessors:
                accessors[name][1](_dtype(value) if isinstance(value, str) else value)
            else:
                flags.write({name: value})
            self._restored.add(name)

    def _read(self) -> dict[str, Value]:
        modes = {name: read() for name, (read, _) in torch_settings().items() if "autocast" in name}
        found: dict[str, Value] = {name: one if isinstance(one, bool) else str(one) for name, one in modes.items()}
        found |= {_ENVIRONMENT + name: os.environ[name] for name in self._texts & os.environ.keys()}
        return found | flags.read() | {_DTYPE: str(torch.get_default_dtype())}

    def _set_variable(self, name: str, value: Value) -> None:
        if name not in self._texts:
            return
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = str(value)


def _dtype(name: Value) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, str(name).removeprefix("torch."))
    return dtype
