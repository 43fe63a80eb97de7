"""All that is kept for each thread, which a new one does not inherit: torch's modes, and any `threading.local`.

What a C extension other than torch keeps for each thread cannot be found.
"""

from __future__ import annotations

import asyncio
import contextvars
import ctypes
import functools
import gc
import sqlite3
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._devices import backends
from .._owner import is_our_file

_ABSENT = object()
_Accessors = tuple[Callable[[], object], Callable[[Any], object]]


class ThreadSettings:
    """Those of the thread that makes it."""

    def __init__(self) -> None:
        self._torch = {name: read() for name, (read, _) in torch_settings().items()}
        self._locals = {
            (id(owner), name): (owner, value)
            for owner in _LOCALS.all()
            for name, value in _own_dict(owner).items()
            if not _belongs_to_its_thread(value)
        }
        self._stashed = {key for key, (_, value) in self._locals.items() if _is_stashed(key[1], value)}
        for key in self._stashed:
            _leak(self._locals[key][1])
        self._variables: dict[contextvars.ContextVar[object], object] = dict(contextvars.copy_context())

    def __getstate__(self) -> dict[str, object]:
        """A spawned process has other objects."""
        return {"_torch": self._torch, "_locals": {}, "_stashed": set(), "_variables": {}}

    def keep_changes_since(self, earlier: ThreadSettings) -> None:
        """Other cells may have changed the rest meanwhile."""
        self._torch = {name: value for name, value in self._torch.items() if earlier._torch.get(name) != value}
        gone = {key: (owner, _ABSENT) for key, (owner, _) in earlier._locals.items()}
        self._locals = {
            key: pair
            for key, pair in (gone | self._locals).items()
            if pair[1] is not earlier._locals.get(key, (None, _ABSENT))[1]
        }
        self._variables = {
            variable: value
            for variable, value in self._variables.items()
            if earlier._variables.get(variable, _ABSENT) is not value
        }

    def apply(self) -> None:
        for name, (read, write) in torch_settings().items():
            # A new thread reports the right number of threads before it uses that many.
            if name in self._torch and (name == "threads" or read() != self._torch[name]):
                write(self._torch[name])
        for key, (owner, value) in self._locals.items():
            own, name = _own_dict(owner), key[1]
            own.pop(name, None) if value is _ABSENT else own.update({name: value})
            if key in self._stashed:
                _leak(value)
                torch._C._stash_obj_in_tls(name, value)
        for variable, value in self._variables.items():
            variable.set(value)


def torch_settings() -> dict[str, _Accessors]:
    found: dict[str, _Accessors] = {
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "device": (torch.get_default_device, lambda one: torch.set_default_device(None if one.type == "cpu" else one)),
        "autocast cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        "backward threads": (torch._C._is_multithreading_enabled, torch._C._set_multithreading_enabled),
    }
    for kind in backends.started():
        found[f"{kind} device"] = functools.partial(backends.current, kind), backends.make_current
    if torch.__version__ < "2.4":
        return found | {
            "cuda autocast": (torch.is_autocast_enabled, torch.set_autocast_enabled),
            "cuda autocast type": (torch.get_autocast_gpu_dtype, torch.set_autocast_gpu_dtype),
            "cpu autocast": (torch.is_autocast_cpu_enabled, torch.set_autocast_cpu_enabled),
            "cpu autocast type": (torch.get_autocast_cpu_dtype, torch.set_autocast_cpu_dtype),
        }
    on = functools.partial
    for kind in filter(torch.amp.is_autocast_available, ("cpu", *backends.modules())):
        found[f"{kind} autocast"] = on(torch.is_autocast_enabled, kind), on(torch.set_autocast_enabled, kind)
        found[f"{kind} autocast type"] = on(torch.get_autocast_dtype, kind), on(torch.set_autocast_dtype, kind)
    return found


def _is_stashed(name: object, value: object) -> bool:
    """With torch, which hands it on to the threads of the backward pass. `torch.compile` keeps its CUDA graphs so."""
    return type(name) is str and torch._C._is_key_in_tls(name) and torch._C._get_obj_in_tls(name) is value


def _leak(value: object) -> None:
    """torch 2.10 takes no reference to what is stashed, yet drops one as the thread ends. The kernel would crash."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _own_dict(owner: threading.local) -> dict[str, object]:
    return threading.local.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]


def _belongs_to_its_thread(value: object, depth: int = 2) -> bool:
    """A connection, a socket or an event loop, or what holds one. A library makes another for a new thread."""
    cls = type(value)
    if issubclass(cls, sqlite3.Connection | asyncio.AbstractEventLoop | torch.overrides.TorchFunctionMode):
        return True  # a mode is only the note of what torch itself keeps for the thread
    if str(cls.__module__).startswith(("zmq", "greenlet")):
        return True
    if depth == 0 or issubclass(cls, type | type(sys)):
        return False
    parts = [value()] if cls is weakref.ref else gc.get_referents(value)  # type: ignore[operator]
    return len(parts) < 100 and any(_belongs_to_its_thread(part, depth - (type(part) is not dict)) for part in parts)


class _Locals:
    """Finds every `threading.local`. That is a search of all objects, so it is made only when there may be new ones."""

    def __init__(self) -> None:
        self._found: weakref.WeakValueDictionary[int, threading.local] = weakref.WeakValueDictionary()
        self._sign: object = None

    def all(self) -> list[threading.local]:
        classes = [cls for cls in _with_subclasses(threading.local) if not _is_machinery(cls)]
        # Each instance holds a reference to its class.
        sign = sum(map(sys.getrefcount, classes)) - len(self._found), len(self._found)
        if sign != self._sign:
            self._found.update({id(one): one for one in gc.get_referrers(*classes) if type(one) in classes})
            self._sign = sign[0] + sign[1] - len(self._found), len(self._found)
        return [one for one in self._found.values() if id(one) not in _of_the_kernel()]


def _with_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def _is_machinery(cls: type) -> bool:
    filename = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return is_our_file(filename) or cls.__module__.startswith("asyncio")


def _of_the_kernel() -> set[int]:
    """These send each thread's output to its own cell."""
    shell = getattr(getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)(), "__dict__", {})
    owners = sys.stdout, sys.stderr, shell.get("display_pub"), shell.get("displayhook")
    return {id(part) for owner in owners for part in getattr(owner, "__dict__", {}).values()}


_LOCALS = _Locals()
