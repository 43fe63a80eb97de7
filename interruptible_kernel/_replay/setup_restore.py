"""Puts back what the set-up drew by chance: see `_checkpoint/setup_draws.py`.

A draw is put back only where the code and the data behind it are unchanged. Otherwise the report names it.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from .. import _text
from .._checkpoint import schema
from .._checkpoint.reading import Checkpoint
from .._checkpoint.schema import SetUpRecord
from .._checkpoint.setup_draws import DrawTable, SavedPiece, SetUpDraws
from .._errors import CheckpointError
from .._state import fingerprint
from .._state.checksum import has_checksum
from .._state.codecs.table import new_restorer
from .._state.graph.graph import Graph, as_bytes
from .._state.graph.report import ResumeReport
from .._state.graph.restorer import MISSING
from .._state.leaves import Leaf
from .._state.object_registry import ObjectRegistry
from .._state.samples import is_index
from .._store import file
from .._store.file import Contents
from .undo import Undo

_SEED_IT = "Give the set-up a seed"


class DrawRestorer:
    """For one resume. `reached` has the variables that the run reads."""

    def __init__(self, draws: SetUpDraws, report: ResumeReport, undo: Undo, reached: Iterable[str]) -> None:
        self._draws, self._report, self._undo, self._reached = draws, report, undo, set(reached)

    def restore(self, saved: SetUpRecord, found: Checkpoint, *, is_same_kernel: bool) -> None:
        """Afterwards the same draws serve this run's checkpoints, unless they could not be put back."""
        try:
            contents = (
                file.read(found.path.with_name(Path(saved.file).name)) if saved.file else found.contents["set_up"]
            )
        except CheckpointError as error:
            self._report.notes.append(f"What the set-up drew cannot be put back. {error}")
            return
        table = schema.loads(as_bytes(contents["run"]), DrawTable)
        is_new = any(cell >= saved.cells for one in self._draws.drawn.values() for _, cell in one.draws)
        if (is_same_kernel and not is_new) or self._put_back(table, contents):
            self._draws.adopt(saved.file, contents)

    def _put_back(self, table: DrawTable, contents: Contents) -> bool:
        pieces = {path: piece for piece in table.pieces for path in piece.paths}
        due: list[tuple[Leaf, SavedPiece]] = []
        stale: list[Leaf] = []  # made from this kernel's draw, and not to be had from the checkpoint
        for leaf in self._draws.leaves():
            piece = next((pieces[path] for path in leaf.paths if path in pieces), None)
            if piece and _holds(leaf, piece):
                continue
            if piece and piece.sum is not None and self._is_made_as_before(leaf, piece, table.variables):
                due.append((leaf, piece))
            elif not leaf.is_a_number and (not piece or piece.shape == leaf.shape):
                stale.append(leaf)
        draws = {draw for leaf, _ in due for name in leaf.variables for draw in self._draws.drawn[name].draws}
        related = [leaf for leaf in stale if any(self._draws.drawn[name].draws & draws for name in leaf.variables)]
        if in_use := [leaf for leaf in related if leaf.variables & self._reached and not leaf.is_a_view]:
            self._report.reasons.append(
                f"the set-up drew {_names(leaf for leaf, _ in due)} anew, and they cannot be put back without "
                f"{_names(in_use)}, which is edited or too large to have been kept. After an edit, stop, undo it, "
                "and use `--from` with the checkpoint named here. For later runs, give the set-up a seed"
            )
            return False
        graph = Graph(table.nodes, list(contents["tensors"]), as_bytes(contents["bytes"]))
        self._replace(sorted(due, key=lambda pair: pair[0].is_a_view), graph)
        if written := [leaf for leaf, _ in due if any(self._draws.drawn[name].is_in_a_file for name in leaf.variables)]:
            self._report.notes.append(
                f"The set-up also wrote {_names(written)} to a file, which still holds this kernel's draw. Run the "
                "line that writes it again before you use that file."
            )
        if left := [leaf for leaf in related if not leaf.is_a_view]:
            self._report.notes.append(f"{_names(left)} came from this kernel's draw. Run the lines that make it again.")
        return True

    def _replace(self, due: list[tuple[Leaf, SavedPiece]], graph: Graph) -> None:
        restorer = new_restorer(graph, ObjectRegistry({}), ResumeReport())
        restorer.is_resuming = True
        for leaf, piece in due:
            if _holds(leaf, piece):
                continue  # it shares its memory with one that is back already
            restorer.begin()
            restorer.moves.follow(leaf.value, graph.node(piece.value))
            value = restorer.resolve(piece.value, MISSING, leaf.paths[0])
            restorer.commit()
            for kept in (leaf.value, *(owner for owner, _ in leaf.holders if owner is not self._draws.namespace)):
                self._undo.keep(kept)
            self._undo.names |= leaf.variables
            if value is not MISSING and leaf.replace(value) and not restorer.report.reasons:
                self._report.restored.append(min(leaf.paths, key=len).partition(".")[0])
            else:
                self._report.reasons.append(f"the set-up drew `{leaf.paths[0]}` anew. {_SEED_IT}")

    def _is_made_as_before(self, leaf: Leaf, piece: SavedPiece, before: dict[str, list[int]]) -> bool:
        """Row numbers depend on the draw alone. A number, or data of another shape, may depend on any edit."""
        is_reshaped = leaf.is_a_number or piece.shape != leaf.shape
        count = 3 if is_reshaped else 1 if is_index(leaf.value) else 2
        return any(before.get(name, [])[:count] == self._draws.making_of(name)[:count] for name in leaf.variables)


def _holds(leaf: Leaf, piece: SavedPiece) -> bool:
    return fingerprint.digest(leaf.value) == piece.sample if piece.sum is None else has_checksum(leaf.value, piece.sum)


def _names(some: Iterable[Leaf]) -> str:
    return _text.names(sorted({min(leaf.paths, key=len).partition(".")[0] for leaf in some}), 4)
