"""Keeps what the set-up drew by chance, for the whole notebook, and puts it back before a resume.

An unseeded split is drawn anew in each kernel. Restoring only the part that the run reads would leave a later cell
testing on rows that were trained on. So the data of every variable that comes from a draw is written once, as the
attempt begins. It is put back only where the code and data behind it are unchanged; otherwise it is named.
"""

from __future__ import annotations

import functools
import json
import types
import zlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from .. import _text
from .._errors import CheckpointError
from .._owner import is_user_module
from .._source import lineage
from .._source.functions import nested_code
from .._state import fingerprint, kinds, leaves
from .._state.checksum import checksum
from .._state.encode import Encoder
from .._state.graph import Graph, as_bytes, as_tensor
from .._state.kinds import Kind
from .._state.leaves import Leaf
from .._state.marks import Marks, is_index
from .._state.report import Report, is_length, is_seed
from .._state.restore import MISSING, Restorer
from .._store import copies, file
from .._store.attempts import set_up_name
from .undo import Undo

MOST_BYTES = 2**28
_IN_THE_CHECKPOINT = 2**18  # bytes; more goes into a file of its own
_SEED_IT = "Give the set-up a seed"


class SetUpDraws:
    def __init__(self, namespace: dict[str, Any], history: Sequence[str], excluded: Collection[str]) -> None:
        self.record: dict[str, Any] | None = None  # for each checkpoint's record
        self.embedded: dict[str, Any] | None = None  # the data, if it is small enough for each checkpoint
        self._namespace, self._cells = namespace, len(history)
        traced = lineage.trace(history, _UsersCode(namespace).names_in)
        self._lineages = {name: one for name, one in traced.items() if name in namespace}
        self._drawn = {n: one for n, one in self._lineages.items() if one.draws and n not in excluded}
        self._file: dict[str, Any] | None = None

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._drawn)

    def code(self) -> dict[str, int]:
        return {name: _digest(one.code) for name, one in self._lineages.items()}

    def unedited(self, saved: dict[str, int]) -> dict[str, bool]:
        return {name: name in self._drawn for name, code in self.code().items() if saved.get(name) == code}

    def capture(self) -> None:
        encoder, budget, pieces = Encoder(Marks({}), lambda encoder, iterator: None), MOST_BYTES, []
        for leaf in sorted(self._leaves(), key=lambda leaf: leaf.size):
            piece: dict[str, Any] = {"paths": leaf.paths, "shape": leaf.shape}
            if leaf.size <= budget and (total := checksum(leaf.value)) is not None:
                budget -= leaf.size * (not leaf.is_a_view)
                piece |= {"sum": total, "value": encoder.variable(leaf.paths[0], leaf.value)}
            else:
                piece["sample"] = fingerprint.digest(leaf.value)
            pieces.append(piece)
        if not pieces:
            return
        variables = {name: self._making_of(name) for name in self._drawn}
        table = json.dumps({"nodes": encoder.nodes, "pieces": pieces, "variables": variables}).encode()
        contents = {
            "objects": {},
            "run": as_tensor(table),
            "bytes": as_tensor(encoder.blob),
            "tensors": encoder.tensors,
        }
        is_small = sum(map(fingerprint.byte_count, copies.tensors_in(contents))) <= _IN_THE_CHECKPOINT
        self.record = {"cells": self._cells, "file": None if is_small else set_up_name(zlib.crc32(table))}
        if is_small:
            self.embedded = copies.replace_tensors(contents, lambda tensor: tensor.to("cpu", copy=True))
        else:
            self._file = contents

    def write_to(self, folder: Path) -> None:
        """Before the run can change the data, which is not copied."""
        contents, self._file = self._file, None
        if self.record and contents and not (folder / self.record["file"]).exists():
            file.write(folder / self.record["file"], contents)

    def restore(self, saved: dict[str, Any], contents: Any, folder: Path, resume: Restoring) -> None:
        """Afterwards the same draws serve this run's checkpoints, unless they could not be put back."""
        if saved["file"]:
            try:
                contents = self._file = file.read(folder / Path(saved["file"]).name)
            except CheckpointError as error:
                resume.report.notes.append(f"What the set-up drew cannot be put back. {error}")
                return
        table = json.loads(as_bytes(contents["run"]))
        is_new = any(cell >= saved["cells"] for one in self._drawn.values() for _, cell in one.draws)
        if (resume.is_same_kernel and not is_new) or self._put_back(table, contents, resume):
            self.record, self.embedded = saved | {"cells": self._cells}, None if saved["file"] else contents

    def beside(self, names: Iterable[str], reached: Collection[str]) -> list[str]:
        """The variables that the run does not read, and that come from the same draws as these."""
        draws = {draw for name in names if name in self._drawn for draw in self._drawn[name].draws}
        others = {name for name, one in self._drawn.items() if one.draws & draws and name not in reached}
        return sorted(
            {name for leaf in self._leaves() if not leaf.variables & {*reached} for name in leaf.variables} & others
        )

    def _put_back(self, table: dict[str, Any], contents: dict[str, Any], resume: Restoring) -> bool:
        pieces = {path: piece for piece in table["pieces"] for path in piece["paths"]}
        due: list[tuple[Leaf, dict[str, Any]]] = []
        stale: list[Leaf] = []  # made from this kernel's draw, and not to be had from the checkpoint
        for leaf in self._leaves():
            piece = next((pieces[path] for path in leaf.paths if path in pieces), None)
            if piece and _holds(leaf, piece):
                continue
            if piece and "value" in piece and self._is_made_as_before(leaf, piece, table["variables"]):
                due.append((leaf, piece))
            elif not leaf.is_a_number and (not piece or piece["shape"] == leaf.shape):
                stale.append(leaf)
        draws = {draw for leaf, _ in due for name in leaf.variables for draw in self._drawn[name].draws}
        related = [leaf for leaf in stale if any(self._drawn[name].draws & draws for name in leaf.variables)]
        if in_use := [leaf for leaf in related if leaf.variables & resume.reached and not leaf.is_a_view]:
            resume.report.reasons.append(
                f"the set-up drew {_names(leaf for leaf, _ in due)} anew, and they cannot be put back without "
                f"{_names(in_use)}, which is edited or too large to have been kept. After an edit, stop, undo it, "
                "and use `--from` with the checkpoint named here. For later runs, give the set-up a seed"
            )
            return False
        graph = Graph(table["nodes"], list(contents["tensors"]), as_bytes(contents["bytes"]))
        self._replace(sorted(due, key=lambda pair: pair[0].is_a_view), graph, resume)
        if written := [leaf for leaf, _ in due if any(self._drawn[name].is_in_a_file for name in leaf.variables)]:
            resume.report.notes.append(
                f"The set-up also wrote {_names(written)} to a file, which still holds this kernel's draw. Run the "
                "line that writes it again before you use that file."
            )
        if left := [leaf for leaf in related if not leaf.is_a_view]:
            resume.report.notes.append(
                f"{_names(left)} came from this kernel's draw. Run the lines that make it again."
            )
        return True

    def _replace(self, due: list[tuple[Leaf, dict[str, Any]]], graph: Graph, resume: Restoring) -> None:
        restorer = Restorer(graph, Marks({}), Report())
        restorer.is_resuming = True
        for leaf, piece in due:
            if _holds(leaf, piece):
                continue  # it shares its memory with one that is back already
            restorer.begin()
            value = restorer.resolve(piece["value"], MISSING, leaf.paths[0])
            restorer.commit()
            for kept in (leaf.value, *(owner for owner, _ in leaf.holders if owner is not self._namespace)):
                resume.undo.keep(kept)
            resume.undo.names |= leaf.variables
            if value is not MISSING and leaf.replace(value) and not restorer.report.reasons:
                resume.report.restored.append(min(leaf.paths, key=len).partition(".")[0])
            else:
                resume.report.reasons.append(f"the set-up drew `{leaf.paths[0]}` anew. {_SEED_IT}")

    def _is_made_as_before(self, leaf: Leaf, piece: dict[str, Any], before: dict[str, list[int]]) -> bool:
        """Row numbers depend on the draw alone. A number, or data of another shape, may depend on any edit."""
        is_reshaped = leaf.is_a_number or piece["shape"] != leaf.shape
        count = 3 if is_reshaped else 1 if is_index(leaf.value) else 2
        return any(before.get(name, [])[:count] == self._making_of(name)[:count] for name in leaf.variables)

    def _making_of(self, name: str) -> list[int]:
        """Digests of the code from the draw on, of what that code read, and of all the code."""
        one = self._drawn[name]
        sources = [self._source(source) for source in sorted(one.sources)]
        return [_digest(one.drawn), _digest(sources), _digest(one.code)]

    def _source(self, name: str) -> int:
        value = self._namespace.get(name)
        kind = kinds.kind_of(value)
        if is_seed(name) or name in self._drawn or kind in (Kind.CODE, Kind.MODULE):
            return 0
        if kind in (Kind.INSTANCE, Kind.MAPPING) and len(parts := kinds.parts(value, kind)) < 1000:
            keys = [key for key in parts if not is_length(str(key)) and not is_seed(str(key))]
            value = [parts[key] for key in keys if not isinstance(parts[key], str)]
        return fingerprint.digest(value)

    def _leaves(self) -> list[Leaf]:
        sources = {name for one in self._drawn.values() for name in one.sources} - self._drawn.keys()
        closed = leaves.ids_under(self._namespace[name] for name in sources if name in self._namespace)
        return leaves.under(self._drawn, self._namespace, closed)


class Restoring:
    """What putting the draws back needs to know of the resume."""

    def __init__(self, report: Report, undo: Undo, reached: Iterable[str], *, is_same_kernel: bool) -> None:
        self.report, self.undo, self.reached, self.is_same_kernel = report, undo, set(reached), is_same_kernel


class _UsersCode:
    """The user's functions by the name under which they are called; a class stands for its `__init__`."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._codes: dict[str, list[types.CodeType]] = {}
        self.names_in = functools.cache(self._names_in)
        members = list(namespace.items())
        modules = {
            one.__name__: one for _, one in members if type(one) is types.ModuleType and one.__name__ != "__main__"
        }
        members += [pair for name, module in modules.items() if is_user_module(name) for pair in vars(module).items()]
        for name, member in members:
            for function in kinds.functions_of(member) if kinds.kind_of(member) is Kind.CODE else ():
                is_method = isinstance(member, type) and function.__name__ != "__init__"
                self._codes.setdefault(function.__name__ if is_method else name, []).append(function.__code__)

    def _names_in(self, name: str) -> frozenset[str]:
        found, pending = set[str](), [name]
        while pending:
            codes = [inner for code in self._codes.get(pending.pop(), ()) for inner in nested_code(code)]
            pending += (new := {used for code in codes for used in code.co_names} - found)
            found |= new
        return frozenset(found)


def _holds(leaf: Leaf, piece: dict[str, Any]) -> bool:
    return bool(
        checksum(leaf.value) == piece["sum"] if "sum" in piece else fingerprint.digest(leaf.value) == piece["sample"]
    )


def _names(some: Iterable[Leaf]) -> str:
    return _text.names(sorted({min(leaf.paths, key=len).partition(".")[0] for leaf in some}), 4)


def _digest(numbers: Iterable[int]) -> int:
    return zlib.crc32(repr(sorted(numbers)).encode())
