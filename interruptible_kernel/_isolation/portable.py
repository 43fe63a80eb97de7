"""One of the notebook's objects, with the code and variables that it uses, for a process that cannot be forked."""

from __future__ import annotations

import pickle
from collections.abc import Mapping

from .transfer.pickling import Pickled, Pickling, unpack

_VALUE = "<value>"


class Portable:
    """Unpickles as the object itself. It needs pickle's protocol 5."""

    def __init__(self, value: object, namespace: dict[str, object], provided: Mapping[str, object]) -> None:
        """`provided` has the variables that every shell has of its own."""
        pickling = Pickling(namespace, follows_globals=lambda name: provided.get(name) is not namespace[name])
        self._pickled = pickling.pack({_VALUE: value})
        for name, classes in self._pickled.left.items():
            holder = "it holds" if name == _VALUE else f"it uses `{name}`, which holds"
            raise pickle.PicklingError(f"{holder} what cannot be pickled ({', '.join(classes)})")

    def __reduce__(self) -> tuple[object, ...]:
        return _unpacked, (self._pickled,)


def _unpacked(pickled: Pickled) -> object:
    namespace: dict[str, object] = {"__name__": "__main__"}
    for name, value in unpack(pickled, namespace, lambda token: None):
        namespace[name] = value
    return namespace.pop(_VALUE)
