"""Objects whose state is not in their attributes: those of C extensions.

The only way in is the pickle protocol. It always serves to watch such an object for change. It also serves to save
one, if the class makes itself from plain arguments and a state; a checkpoint never names a function to call.
"""

from __future__ import annotations

import array
import copyreg
import functools
import struct
import sys
import types
from typing import Any

from ... import _log
from . import stateless

_POINTER = struct.calcsize("P")
_BUFFERS = (bytearray, array.array)


@functools.lru_cache(maxsize=2048)
def has_state(cls: type) -> bool:
    """Whether an instance is larger than its attributes explain. `pickle` uses the same test."""
    declared = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    slots = sum(isinstance(member, types.MemberDescriptorType) for base in declared for member in vars(base).values())
    pointers = slots + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return cls.__basicsize__ > object.__basicsize__ + _POINTER * pointers or cls.__itemsize__ > 0


def contents(value: Any) -> Any:
    """Something that changes when the object does, its attributes aside. Raises if there is no such thing."""
    if stateless.is_remote(type(value)):
        raise TypeError("its state is in another process")
    if stateless.is_image(type(value)) and getattr(value, "filename", None):
        return value.filename, value.size  # pickling would load it
    if isinstance(value, memoryview):
        return value.tobytes()
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    is_attributes = isinstance(state, dict) and state.keys() == getattr(value, "__dict__", {}).keys()
    return arguments, None if is_attributes else state, list(items or ()), list(pairs or ())


def recipe(value: Any) -> dict[str, object] | None:
    """What `make` and `refill` need, or None if they cannot be used."""
    cls = type(value)
    if cls in _BUFFERS:
        return {"calls": True, "arguments": (value.typecode,) if cls is array.array else (), "state": bytes(value)}
    if not can_be_made(cls):
        return None
    try:
        reduced: tuple[Any, ...] = (*value.__reduce_ex__(4), None, None, None)
    except Exception:  # the caller names the object as one that cannot be saved
        _log.ignored("reducing a native object")
        return None
    maker, arguments, state, items, pairs = reduced[:5]
    if items or pairs:
        return None
    if maker is cls:
        return {"calls": True, "arguments": arguments, "state": state}
    name = getattr(maker, "__name__", "")
    if not arguments or arguments[0] is not cls:
        return None
    if name.startswith("__pyx_unpickle"):  # Cython's own, which takes a checksum of the fields and perhaps the state
        return {"calls": False, "arguments": (), "state": arguments[2] if state is None else state}
    is_blank = name == "__newobj__" or (len(arguments) == 1 and state is not None)
    return {"calls": False, "arguments": arguments[1:], "state": state} if is_blank else None


def can_be_made(cls: type) -> bool:
    if not isinstance(cls, type) or stateless.is_remote(cls):
        return False
    is_standard = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names
    can_be_pickled = hasattr(cls, "__setstate__") or (has_state(cls) and "__reduce__" in vars(cls))
    return cls in _BUFFERS or issubclass(cls, Exception) or (can_be_pickled and not is_standard)


def make(cls: type, saved: dict[str, Any]) -> object:
    made = cls(*saved["arguments"]) if saved["calls"] else cls.__new__(cls, *saved["arguments"])
    refill(made, saved)
    return made


def refill(live: Any, saved: dict[str, Any]) -> None:
    if type(live) in _BUFFERS:
        live[:] = type(live)(*saved["arguments"], saved["state"])
    elif saved["state"] is not None:
        live.__setstate__(saved["state"])
