"""The one way in which this package changes other people's objects. `docs/architecture.md` lists every use.

Each function patches at once, and returns a context manager that undoes the patch. A process of our own, which ends
with the run, just drops it. A patch is undone only if it is still in place: whoever came later keeps theirs.
"""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Mapping, MutableMapping
from types import FrameType
from typing import TypeVar

_Item = TypeVar("_Item")
Handler = Callable[[int, FrameType | None], object] | int | None


def replace_attribute(owner: object, name: str, value: object) -> contextlib.ExitStack:
    was_own, previous = name in vars(owner), vars(owner).get(name)

    def undo() -> None:
        if vars(owner).get(name) is value:
            setattr(owner, name, previous) if was_own else delattr(owner, name)

    setattr(owner, name, value)
    return _undone_by(undo)


def replace_item(table: MutableMapping[str, _Item], name: str, value: _Item) -> contextlib.ExitStack:
    previous = {name: table[name]} if name in table else {}

    def undo() -> None:
        if table.get(name) is value:
            table.update(previous) if previous else table.pop(name)

    table[name] = value
    return _undone_by(undo)


def replace_handler(number: int, handler: Handler) -> contextlib.ExitStack:
    """Main thread only."""
    previous = signal.signal(number, handler)

    def undo() -> None:
        if signal.getsignal(number) is handler:
            signal.signal(number, previous)

    return _undone_by(undo)


def override(instance: object, members: Mapping[str, object]) -> contextlib.ExitStack:
    """Give one object a subclass with these members, so that everyone who already holds it is affected."""
    original = type(instance)
    metaclass: type[type] = type(original)
    subclass = metaclass(original.__name__, (original,), {"__module__": original.__module__, **members})

    def undo() -> None:
        if type(instance) is subclass:
            instance.__class__ = original

    instance.__class__ = subclass
    return _undone_by(undo)


def _undone_by(undo: Callable[[], None]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.callback(undo)
    return stack
