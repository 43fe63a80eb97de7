"""Keeps statements that run again from printing again, and from touching the files that the run has written.

A file that exists is opened for real, without being emptied, and its descriptor is pointed at the null device
until the resume is over. So a log opened before the loop is the user's own file object, and goes on at its end.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import io
import os
import shutil
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _log
from .._patches import replace_attribute, replace_item

_DESTRUCTIVE = [(os, "remove"), (os, "unlink"), (os, "rmdir"), (os, "truncate"), (shutil, "rmtree")]
_MOVING = [(os, "rename"), (os, "replace"), (shutil, "move")]
_BINARY = getattr(os, "O_BINARY", 0)  # or Windows turns \n into \r\n, below Python's own handling of line ends


class SideEffectGuard:
    """Acts only in the thread that made it, and only while it is installed."""

    def __init__(self) -> None:
        self._thread, self._process = threading.current_thread(), os.getpid()
        self._undo = contextlib.ExitStack()
        self._created: set[str] = set()
        self._opened: list[str] = []  # the files among those
        self._diverted: list[tuple[weakref.ref[Any], str, bool]] = []  # file, path, whether it appends
        self._is_installed = False

    def install(self, namespace: dict[str, object]) -> None:
        self._is_installed = True
        for owner in (builtins, io):
            self._patch(vars(owner), "open", self._open)
        if "open" in namespace and getattr(namespace["open"], "__module__", "") in ("io", "_io"):
            self._patch(namespace, "open", self._open)  # IPython's own wrapper
        for owner, name in _DESTRUCTIVE:
            self._patch(vars(owner), name, self._destroy)
        for owner, name in _MOVING:
            self._patch(vars(owner), name, self._move)
        self._patch(vars(os), "mkdir", self._make_folder)
        self._patch(vars(os), "system", lambda original, command: 0)
        if hasattr(windows := sys.modules.get("_winapi"), "CopyFile2"):  # with which `shutil.copy2` goes round `open`
            self._patch(vars(windows), "CopyFile2", self._save)
        self._patch(vars(torch), "save", self._save)
        self._patch(vars(warnings), "warn", lambda original, *arguments, **keywords: None)
        if numpy := sys.modules.get("numpy"):
            mapping = self._guarded(numpy.memmap.__new__, self._map)
            self._undo.enter_context(replace_attribute(numpy.memmap, "__new__", staticmethod(mapping)))
        for name in ("stdout", "stderr"):
            self._undo.enter_context(replace_attribute(sys, name, _Muted(getattr(sys, name), self.applies)))

    def remove(self, *, is_giving_up: bool = False) -> None:
        if not self._is_installed:
            return
        self._is_installed = False
        self._undo.close()
        for path in self._opened if is_giving_up else ():
            with _log.ignoring(OSError, "deleting a file that is gone or, on Windows, still open"):
                os.remove(path)
        for reference, path, appends in () if is_giving_up else self._diverted:
            if (file := reference()) is not None and not file.closed:
                file.flush()
                real = os.open(path, (os.O_RDWR if file.readable() else os.O_WRONLY) | os.O_APPEND * appends | _BINARY)
                os.dup2(real, file.fileno(), inheritable=False)
                os.close(real)
                file.seek(0, os.SEEK_END)

    def applies(self) -> bool:
        return self._is_installed and threading.current_thread() is self._thread and os.getpid() == self._process

    def _patch(self, owner: dict[str, Any], name: str, guard: Callable[..., object]) -> None:
        self._undo.enter_context(replace_item(owner, name, self._guarded(owner[name], guard)))

    def _guarded(self, original: Callable[..., object], guard: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(original)
        def guarded(*arguments: object, **keywords: object) -> object:
            return guard(original, *arguments, **keywords) if self.applies() else original(*arguments, **keywords)

        return guarded

    def _is_protected(self, path: object) -> bool:
        """Whether it was there before the resume. Anything else is noted as made by it."""
        if not isinstance(path, str | bytes | os.PathLike):
            return False
        full = os.path.normcase(os.path.abspath(os.fsdecode(path)))
        if not os.path.lexists(full):
            self._created.add(full)
        return not any(full == made or full.startswith(made + os.sep) for made in self._created)

    def _open(
        self, original: Callable[..., object], file: Any, mode: str = "r", *arguments: object, **keywords: object
    ) -> object:
        writes = any(letter in mode for letter in "wax")
        if writes and isinstance(file, str | os.PathLike) and not os.path.lexists(file):
            self._opened.append(os.path.abspath(file))
        if not writes or keywords.get("opener") or not self._is_protected(file) or not os.path.isfile(file):
            return original(file, mode, *arguments, **keywords)
        keywords["opener"] = lambda path, flags: _scratch_file() if "+" in mode else os.open(os.devnull, os.O_RDWR)
        opened = original(file, mode, *arguments, **keywords)
        self._diverted.append((weakref.ref(opened), os.path.abspath(os.fsdecode(file)), "a" in mode))
        return opened

    def _map(self, original: Callable[..., object], *arguments: object, **keywords: object) -> object:
        """A memory map that would be made afresh is opened as it is."""
        call = inspect.signature(original).bind(*arguments, **keywords)
        if call.arguments.get("mode") in ("w+", "write") and self._is_protected(call.arguments["filename"]):
            call.arguments["mode"] = "r+"
        return original(*call.args, **call.kwargs)

    def _destroy(self, original: Callable[..., object], path: Any, *arguments: object, **keywords: object) -> None:
        if keywords.get("dir_fd") is not None or (os.path.lexists(path) and not self._is_protected(path)):
            original(path, *arguments, **keywords)

    def _move(
        self, original: Callable[..., object], source: Any, target: object, *arguments: object, **keywords: object
    ) -> object:
        if not os.path.lexists(source) or self._is_protected(source):
            return target
        if not self._is_protected(target):
            return original(source, target, *arguments, **keywords)
        if os.path.isfile(source):
            os.remove(source)
        return target

    def _make_folder(
        self, original: Callable[..., object], path: object, *arguments: object, **keywords: object
    ) -> None:
        if not self._is_protected(path):
            original(path, *arguments, **keywords)

    def _save(
        self, original: Callable[..., object], obj: object, f: object, *arguments: object, **keywords: object
    ) -> None:
        if not self._is_protected(f):
            original(obj, f, *arguments, **keywords)


def _scratch_file() -> int:
    """For code that reads back, or measures, what it has just written."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Muted:
    """A bar made during the resume keeps this as its file, and prints again afterwards."""

    def __init__(self, stream: Any, is_muted: Callable[[], bool]) -> None:
        self._stream, self._is_muted = stream, is_muted

    def write(self, text: str) -> Any:
        return len(text) if self._is_muted() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
