"""The text of `--set` and `%train set`. Imports no torch."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from .. import _text
from .._errors import BadInput


@dataclass(frozen=True)
class Change:
    """One optimizer setting, and its new value."""

    optimizer: str  # empty for all of them
    key: str
    value: object

    def __str__(self) -> str:
        return f"{self.optimizer}{'.' * bool(self.optimizer)}{self.key}={self.value!r}".replace(" ", "")


def parse_changes(text: str) -> tuple[Change, ...]:
    changes = []
    for part in text.split(","):
        target, _, value = part.partition("=")
        optimizer, _, key = target.strip().rpartition(".")
        try:
            changes.append(Change(optimizer, key, ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError):
            raise BadInput(f"{_text.clip(part)!r} is not a setting. Write it as in `lr=1e-4,weight_decay=0`.") from None
    return tuple(changes)
