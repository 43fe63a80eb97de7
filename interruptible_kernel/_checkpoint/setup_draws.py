"""Keeps what the set-up drew by chance, for the whole notebook.

An unseeded split is drawn anew in each kernel. Restoring only the part that the run reads would leave a later cell
testing on rows that were trained on. So the data of every variable that comes from a draw is written once, as the
attempt begins. Data beyond `MOST_BYTES`, and data in a library's own format, is not kept.
"""

from __future__ import annotations

import functools
import types
import zlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from msgspec import Struct

from .._owner import is_user_module
from .._source import lineage
from .._source.functions import nested_code
from .._state import fingerprint, leaves
from .._state.checksum import checksum
from .._state.codecs.table import new_encoder
from .._state.graph.graph import as_tensor
from .._state.graph.nodes import Node, Saved
from .._state.leaves import Leaf
from .._state.object_registry import ObjectRegistry
from .._state.objects import kinds, members, user_code
from .._state.objects.kinds import Kind
from .._state.settings import is_length, is_seed
from .._store import copies, file
from .._store.attempts import set_up_name
from .._store.file import Contents
from . import schema
from .schema import SetUpRecord

MOST_BYTES = 2**28
_IN_THE_CHECKPOINT = 2**18  # bytes; more goes into a file of its own


class SavedPiece(Struct):
    """One piece of drawn data. One that is too large to keep has only a digest of a sample."""

    paths: list[str]
    shape: list[int]
    sum: int | None = None
    value: Saved = None
    sample: int | None = None


class DrawTable(Struct):
    """The record of the set-up's draws."""

    nodes: list[Node]
    pieces: list[SavedPiece]
    variables: dict[str, list[int]]  # see `SetUpDraws.making_of`


class SetUpDraws:
    """The variables of this notebook that come from a random draw, and the saved copy of their data."""

    def __init__(self, namespace: dict[str, object], history: Sequence[str], excluded: Collection[str]) -> None:
        self.record: SetUpRecord | None = None  # for each checkpoint's record
        self.embedded: Contents | None = None  # the data, if it is small enough for each checkpoint
        self.namespace, self._cells = namespace, len(history)
        traced = lineage.trace(history, _UsersCode(namespace).names_in)
        self._lineages = {name: one for name, one in traced.items() if name in namespace}
        self.drawn = {n: one for n, one in self._lineages.items() if one.draws and n not in excluded}
        self._file: Contents | None = None

    def code(self) -> dict[str, int]:
        return {name: _digest(one.code) for name, one in self._lineages.items()}

    def unedited(self, saved: dict[str, int]) -> dict[str, bool]:
        return {name: name in self.drawn for name, code in self.code().items() if saved.get(name) == code}

    def feeding(self, names: Collection[str]) -> dict[str, list[str]]:
        """The variables that the set-up made these from, each with those of these that it went into."""
        made = {name: self._lineages[name].code for name in sorted(names) if name in self._lineages}
        fed = {
            name: [one for one in made if one != name and own.code <= made[one]] for name, own in self._lineages.items()
        }
        return {name: others for name, others in fed.items() if others}

    def capture(self) -> None:
        encoder, budget, pieces = new_encoder(ObjectRegistry({})), MOST_BYTES, []
        for leaf in sorted(self.leaves(), key=lambda leaf: leaf.size):
            piece = SavedPiece(leaf.paths, leaf.shape)
            if leaf.size <= budget and (total := checksum(leaf.value)) is not None:
                budget -= leaf.size * (not leaf.is_a_view)
                piece.sum, piece.value = total, encoder.variable(leaf.paths[0], leaf.value)
            else:
                piece.sample = fingerprint.digest(leaf.value)
            pieces.append(piece)
        if not pieces:
            return
        variables = {name: self.making_of(name) for name in self.drawn}
        table = schema.dumps(DrawTable(encoder.nodes, pieces, variables))
        contents = {
            "objects": {},
            "run": as_tensor(table),
            "bytes": as_tensor(encoder.blob),
            "tensors": encoder.tensors,
        }
        is_small = sum(map(fingerprint.byte_count, copies.tensors_in(contents))) <= _IN_THE_CHECKPOINT
        self.record = SetUpRecord(self._cells, None if is_small else set_up_name(zlib.crc32(table)))
        if is_small:
            self.embedded = copies.replace_tensors(contents, lambda tensor: tensor.to("cpu", copy=True))
        else:
            self._file = contents

    def adopt(self, name: str | None, contents: Contents) -> None:
        """Go on with the draws of the checkpoint that was resumed."""
        self.record = SetUpRecord(self._cells, name)
        self.embedded, self._file = (None, contents) if name else (contents, None)

    def write_to(self, folder: Path) -> None:
        """Before the run can change the data, which is not copied."""
        contents, self._file = self._file, None
        if self.record and self.record.file and contents and not (folder / self.record.file).exists():
            file.write(folder / self.record.file, contents)

    def beside(self, names: Iterable[str], reached: Collection[str]) -> list[str]:
        """The variables that the run does not read, and that come from the same draws as these."""
        draws = {draw for name in names if name in self.drawn for draw in self.drawn[name].draws}
        others = {name for name, one in self.drawn.items() if one.draws & draws and name not in reached}
        return sorted(
            {name for leaf in self.leaves() if not leaf.variables & {*reached} for name in leaf.variables} & others
        )

    def making_of(self, name: str) -> list[int]:
        """Digests of the code from the draw on, of what that code read, and of all the code."""
        one = self.drawn[name]
        sources = [self._source(source) for source in sorted(one.sources)]
        return [_digest(one.drawn), _digest(sources), _digest(one.code)]

    def _source(self, name: str) -> int:
        value = self.namespace.get(name)
        kind = kinds.kind_of(value)
        if is_seed(name) or name in self.drawn or kind in (Kind.CODE, Kind.MODULE):
            return 0
        if kind in (Kind.INSTANCE, Kind.MAPPING) and len(parts := members.parts(value, kind)) < 1000:
            keys = [key for key in parts if not is_length(str(key)) and not is_seed(str(key))]
            value = [parts[key] for key in keys if not isinstance(parts[key], str)]
        return fingerprint.digest(value)

    def leaves(self) -> list[Leaf]:
        sources = {name for one in self.drawn.values() for name in one.sources} - self.drawn.keys()
        closed = leaves.ids_under(self.namespace[name] for name in sources if name in self.namespace)
        return leaves.under(self.drawn, self.namespace, closed)


class _UsersCode:
    """The user's functions by the name under which they are called; a class stands for its `__init__`."""

    def __init__(self, namespace: dict[str, object]) -> None:
        self._codes: dict[str, list[types.CodeType]] = {}
        self.names_in = functools.cache(self._names_in)
        named = list(namespace.copy().items())
        modules = {
            one.__name__: one for _, one in named if type(one) is types.ModuleType and one.__name__ != "__main__"
        }
        named += [
            pair for name, module in modules.items() if is_user_module(name) for pair in vars(module).copy().items()
        ]
        for name, member in named:
            for function in user_code.functions_of(member) if kinds.kind_of(member) is Kind.CODE else ():
                is_method = isinstance(member, type) and function.__name__ != "__init__"
                self._codes.setdefault(function.__name__ if is_method else name, []).append(function.__code__)

    def _names_in(self, name: str) -> frozenset[str]:
        found, pending = set[str](), [name]
        while pending:
            codes = [inner for code in self._codes.get(pending.pop(), ()) for inner in nested_code(code)]
            pending += (new := {used for code in codes for used in code.co_names} - found)
            found |= new
        return frozenset(found)


def _digest(numbers: Iterable[int]) -> int:
    return zlib.crc32(repr(sorted(numbers)).encode())
