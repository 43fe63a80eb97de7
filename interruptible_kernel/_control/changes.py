"""The text of `--set` and `%train set`. Imports no torch."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from .. import _text
from .._errors import BadInput

Value = int | float | tuple[float, ...]

_LONGEST = 1000  # characters
_EXAMPLE = "Write it as in `lr=1e-4,weight_decay=0` or `opt_d.betas=(0.5,0.99)`."
_SEPARATOR = re.compile(r",(?![^(\[=]*[)\]])")  # a comma outside brackets
_TARGET = re.compile(r"(?:([^\W\d][\w.\[\]<>-]*)\.)?([^\W\d]\w*)")
_SYNONYMS = {"learning_rate": "lr", "wd": "weight_decay", "mom": "momentum"}


@dataclass(frozen=True)
class Change:
    """One optimizer setting, and its new value."""

    optimizer: str  # empty for all of them
    key: str
    value: Value
    is_only_checked: bool = False  # before a rewind, so that bad input does not stop the run

    @property
    def target(self) -> str:
        return f"{self.optimizer}.{self.key}" if self.optimizer else self.key

    def __str__(self) -> str:
        return f"{self.target}={self.value!r}".replace(" ", "")


def usual_name(key: str) -> str:
    """torch's name for a setting that Keras or fastai calls otherwise."""
    return _SYNONYMS.get(key, key)


def plain_name(optimizer: str) -> str:
    """A magic's line loses the quotation marks of `opts['d']`."""
    return re.sub("['\"]", "", optimizer)


def parse_changes(text: str) -> tuple[Change, ...]:
    if len(text) > _LONGEST:
        raise BadInput(f"{_text.clip(text)!r} is too long for a list of settings. {_EXAMPLE}")
    changes = tuple(_change(part.strip()) for part in _SEPARATOR.split(text) if part.strip())
    if not changes:
        raise BadInput(f"No setting is given. {_EXAMPLE}")
    targets = [change.target for change in changes]
    if repeated := next((target for target in targets if targets.count(target) > 1), None):
        raise BadInput(f"`{repeated}` is given twice. Give it once.")
    return changes


def _change(part: str) -> Change:
    target, _, value = (side.strip() for side in part.partition("="))
    if not (value and (match := _TARGET.fullmatch(plain_name(target)))):
        raise BadInput(f"{_text.clip(part)!r} is not a setting. {_EXAMPLE}")
    optimizer, key = match[1] or "", usual_name(match[2])
    if value[0] + value[-1] in ("()", "[]"):
        items = value[1:-1].strip().removesuffix(",").split(",")
        return Change(optimizer, key, tuple(float(_number(key, item)) for item in items))
    return Change(optimizer, key, _number(key, value))


def _number(key: str, text: str) -> int | float:
    name, text = _text.clip(key), text.strip()
    try:
        number = float(text)
    except ValueError:
        raise BadInput(f"`{name}` cannot be {_text.clip(text)!r}: only numbers can be set. {_EXAMPLE}") from None
    if not math.isfinite(number) or number < 0:
        raise BadInput(f"`{name}` cannot be {_text.clip(text)}: it has to be finite, and not negative.")
    return int(text) if text.isdecimal() else abs(number)
