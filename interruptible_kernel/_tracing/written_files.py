"""Finds the files that a statement names, and those that a library holds open for writing."""

from __future__ import annotations

import ast
import io
import os
import re
import types
from collections.abc import Iterable, Iterator, Mapping

from .. import _log, _platform
from .._source.sites import Site, cached_weakly, dotted, last_name, walk_scope
from .._state.object_registry import TrackedObject
from .._state.objects import kinds
from .._state.objects.kinds import Kind
from .._state.objects.looking import is_a
from .._state.samples import is_mapped

# Calls that only put a path together, so that an argument with them can be worked out an extra time.
_MAKES_A_PATH = {"join", "joinpath", "format", "str", "fspath", "Path", "abspath", "expanduser", "with_suffix"}
# Calls that only read, or whose writing the side-effect guard holds back by itself.
_IS_HARMLESS = re.compile(
    r"open|print|len|range|(.*\.)?((open_)?memmap|(im)?read\w*|load\w*|from_\w+|exists|is\w+|getsize)"
)
ADVICE = "Open it inside the loop in an appending mode, write a file for each part, or use numpy.memmap"
_KEEPS_THE_FILE = {"a", "r+", "r"}


def texts_passed(site: Site, variables: Mapping[str, object]) -> Iterator[str]:
    """The strings and paths that the statement is about to pass, or has passed, to calls that may write."""
    return evaluated(_arguments(site), variables)


def evaluated(arguments: Iterable[types.CodeType], variables: Mapping[str, object]) -> Iterator[str]:
    for code in arguments:
        try:
            value = eval(code, {}, variables)
        except Exception:  # it uses a name that the statement itself binds
            _log.ignored("working out an argument")
            continue
        if is_a(value, str | os.PathLike) and len(text := os.fsdecode(value)) < 4096:
            yield text


def started_natively(site: Site, variables: Mapping[str, object], made: Iterable[TrackedObject]) -> list[str]:
    """The files that the statement has begun through a library's own code, and would empty if it ran again."""
    values = [(tracked, tracked.get()) for tracked in made]
    handles = [value for tracked, value in values if _is_a_native_handle(tracked, value)]
    if not handles:
        return []
    texts = {*texts_passed(site, variables)}
    if texts & _KEEPS_THE_FILE:
        return []
    texts |= {setting for tracked, _ in values for setting in tracked.settings.values() if isinstance(setting, str)}
    texts |= {one.filename for one in handles if kinds.kind_of(one) is Kind.FILE and getattr(one, "filename", None)}
    return sorted(_platform.open_for_writing({os.path.realpath(text) for text in texts if os.path.isfile(text)}))


def is_a_writable_store(value: object) -> bool:
    """An array or database that lies in a file. What a statement did to it is in the file already."""
    is_native = kinds.kind_of(value) is Kind.FILE and not isinstance(value, io.IOBase)
    return is_native or (is_mapped(value) and value.flags.writeable)  # type: ignore[attr-defined]


def _is_a_native_handle(tracked: TrackedObject, value: object) -> bool:
    if tracked.kind is Kind.FILE:
        return type(value).__name__ == "File" and bool(value)  # HDF5; a database is never emptied by opening it
    return tracked.is_watched and tracked.kind is not Kind.SEQUENCE and tracked.digest is None


@cached_weakly
def _arguments(site: Site) -> list[types.CodeType]:
    calls = [node for node in walk_scope(site.header) if isinstance(node, ast.Call)]
    calls = [call for call in calls if last_name(call.func) not in _MAKES_A_PATH]
    writing = [call for call in calls if not _IS_HARMLESS.fullmatch(dotted(call.func))]
    arguments = [one for call in writing for one in (*call.args, *(keyword.value for keyword in call.keywords))]
    return [compile(ast.Expression(one), "<argument>", "eval") for one in arguments if may_be_a_path(one)]


def may_be_a_path(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value=value):
            return isinstance(value, str)
        case ast.Name():
            return True
        case ast.Attribute(value=owner) | ast.Subscript(value=owner, slice=ast.Constant(value=str())):
            return may_be_a_path(owner)
        case ast.JoinedStr():
            return not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node))
        case ast.BinOp():
            has_text = any(isinstance(part, ast.Constant) and isinstance(part.value, str) for part in ast.walk(node))
            return has_text and not any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)) and _is_pure(node)
        case ast.Call():
            return _is_pure(node)
    return False


def _is_pure(node: ast.AST) -> bool:
    return all(last_name(part.func) in _MAKES_A_PATH for part in ast.walk(node) if isinstance(part, ast.Call))
