"""Changes to other people's objects that undo themselves, unless someone has changed the same thing since."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replace_attribute(owner: Any, name: str, value: object) -> Iterator[None]:
    was_own, previous = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            setattr(owner, name, previous) if was_own else delattr(owner, name)


@contextlib.contextmanager
def override(instance: Any, members: dict[str, object]) -> Iterator[None]:
    """Give one object a subclass with these members, so that everyone who already holds it is affected."""
    original: Any = type(instance)
    instance.__class__ = subclass = type(original)(
        original.__name__, (original,), {"__module__": original.__module__, **members}
    )
    try:
        yield
    finally:
        if type(instance) is subclass:
            instance.__class__ = original
