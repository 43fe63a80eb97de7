"""Keeps the logs that a run appends to, since the set-up of the next kernel often empties them.

They are the files of `logging`'s handlers, and those that the run's code can be seen to open with the mode "a". A
checkpoint never chooses a path to write: a log is put back only if the code names it again.
"""

from __future__ import annotations

import ast
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .. import _platform
from .._source.functions import find_source
from .._source.sites import cached_weakly
from .._state.codecs.stream import LARGEST_LOG
from .._state.objects import user_code
from .._state.objects.kinds import Kind
from .._tracing.baseline import Baseline
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import Frame
from .._tracing.written_files import evaluated, may_be_a_path

SavedLogs = dict[str, tuple[int, bytes | None]]  # by path: the size, and the contents if they are small
_APPENDS = {"a", "a+", "ab", "at", "ab+", "a+b"}


def _named_by(code: Iterable[tuple[ast.AST, Mapping[str, Any]]]) -> set[str]:
    """Each piece of code comes with the variables that it sees."""
    texts = {text for node, variables in code for text in evaluated(_appended_to(node), variables)}
    return texts | {_platform.relative_path(handler.baseFilename) for handler in _handlers()}


def capture(paths: Iterable[str]) -> SavedLogs:
    sizes = {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}
    return {path: (size, Path(path).read_bytes() if size <= LARGEST_LOG else None) for path, size in sizes.items()}


def restore(saved: SavedLogs, paths: Iterable[str]) -> list[str]:
    """Return why some could not be put back."""
    reasons = []
    for path in saved.keys() & {*paths}:
        size, contents = saved[path]
        if not Path(path).parent.is_dir() or (os.path.isfile(path) and os.path.getsize(path) >= size):
            continue
        if contents is None:
            reasons.append(f"{path} has lost what the run wrote to it. Do not let the set-up empty it")
            continue
        Path(path).write_bytes(contents)
        for handler in _handlers():
            if handler.baseFilename == os.path.abspath(path):
                handler.stream.seek(0, os.SEEK_END)
    return reasons


def _handlers() -> list[Any]:
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    # One that rotates its files makes them shorter by itself.
    return [one for one in handlers if type(one) is logging.FileHandler and one.stream and not one.stream.closed]


@cached_weakly
def _appended_to(node: ast.AST) -> list[Any]:
    found = []
    for call in (part for part in ast.walk(node) if isinstance(part, ast.Call)):
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if any(isinstance(one, ast.Constant) and one.value in _APPENDS for one in arguments):
            is_on_a_path = isinstance(call.func, ast.Attribute) and call.func.attr == "open" and len(call.args) < 2
            found += [call.func.value] if is_on_a_path and isinstance(call.func, ast.Attribute) else []
            found += call.args[:1] if _writes_text(call.func) else []
    return [compile(ast.Expression(one), "<argument>", "eval") for one in found if may_be_a_path(one)]


def _writes_text(callee: ast.expr) -> bool:
    return (getattr(callee, "id", None) or getattr(callee, "attr", None)) in ("open", "to_csv")


def of_the_run(frames: list[Frame], baseline: Baseline) -> set[str]:
    own = [frame for frame in frames if frame.python and not isinstance(frame, FitFrame)]
    code: list[tuple[ast.AST, Mapping[str, object]]] = [
        (node, names) for one in own if (names := one.visible()) for node in one.scope.body
    ]
    functions = [
        f for tracked in baseline.objects if tracked.kind is Kind.CODE for f in user_code.functions_of(tracked.get())
    ]
    appending = [f for f in functions if {"open", "to_csv"} & {*f.__code__.co_names}]
    return _named_by(code + [(source.node, f.__globals__) for f in appending if (source := find_source(f.__code__))])
