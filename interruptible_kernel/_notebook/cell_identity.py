"""Gathers what the notebook knows of a training cell, to find the attempts that are its own."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import os
import re
import secrets
import weakref
from pathlib import Path

import msgspec
from IPython.core.interactiveshell import InteractiveShell

from .. import _log, _text
from .._attempts import notebooks, overview, owners, selection
from .._attempts.owners import EarlierRun, Evidence, Match
from .._control.cell import Cell
from .._control.control import Control
from .._control.options import Options
from .._control.status import State
from .._errors import ResumeRefused, TrainingError
from .._source.blocks import compiling_again
from .._source.sites import names_bound
from .._store.attempts import Attempt, RunFolder
from .._store.manifest import CellFacts

_CELL_ID = re.compile(r"[\w-]{1,64}", re.A)  # as in the file. VS Code sends addresses, which do not last


@dataclasses.dataclass
class _Run:
    """A run of this kernel, and the number of cells that had run before it."""

    facts: CellFacts
    cells_before: int
    models: list[weakref.ref[object]]
    has_finished: bool = False
    result: str = ""


class CellIdentity:
    """Belongs to the main thread."""

    def __init__(self, shell: InteractiveShell, undo: contextlib.ExitStack) -> None:
        self._shell, self._id = shell, ""
        self._models: list[weakref.ref[object]] = []  # of the cell that has just been identified
        self._runs: dict[tuple[Path, str], _Run] = {}
        shell.events.register("pre_run_cell", self._cell_begins)
        undo.callback(shell.events.unregister, "pre_run_cell", self._cell_begins)

    @property
    def history(self) -> list[str]:
        return list(self._shell.history_manager.input_hist_raw) if self._shell.history_manager else []

    def identify(self, cell: Cell, options: Options) -> Options:
        """Fill in the cell's facts. Raises if it is to resume, and it is in doubt from what."""
        from .._steering.cell_outline import CellOutline  # which imports torch

        with compiling_again():
            outline, digest = CellOutline(cell.tree, self._shell.user_ns), notebooks.digest_of(cell.tree)
            makers = {name: made for name in outline.reached if (made := self._maker(name))}
        history = self.history
        file = Path(options.notebook_file) if os.path.isfile(options.notebook_file) else None
        facts = CellFacts(
            ids=(self._id,) * bool(self._id),
            outline=outline.rows,
            trains=outline.trains,
            set_up={name: made[1] for name, made in makers.items()},
            set_up_lines="" if file else " ".join(owners.line_digests({history[n] for n, _ in makers.values()})[:200]),
            resumes=options.resume,
            inode=file.stat().st_ino if file else 0,
        )
        runs = {owner: run for (folder, owner), run in self._runs.items() if folder == options.run_folder}
        earlier, latest = {}, max(runs.values(), key=lambda run: run.cells_before, default=None)
        for owner, run in runs.items():
            may_be_followed = run.has_finished and (run is latest or run.facts.outline != facts.outline)
            is_followed = may_be_followed and self._is_followed(run.cells_before, outline.models, outline.inputs)
            earlier[owner] = EarlierRun(run.facts, run.has_finished, is_followed)
        present = {
            *((file and notebooks.marks_in(file)) or ()),
            *(n for one in earlier.values() for n in one.facts.ids),
        }
        attempts = [_with_an_outline(one, digest, outline.in_reach) for one in RunFolder(options.run_folder).attempts()]
        lines = None if file else set(owners.line_digests(history))
        match, found = owners.candidates(
            Evidence(facts, digest, options.name != Options.name, present, earlier, lines), attempts
        )
        is_sure = len(found) == 1 and match is not Match.DOUBTFUL
        if options.which:
            mine = owners.own(msgspec.structs.replace(facts, owner=found[0]), digest, attempts) if is_sure else []
            current = next((one for one in reversed(mine) if selection.leading_to(attempts, one)), None)
            chosen = selection.named(options.which, attempts, current or selection.latest(attempts))
            options = dataclasses.replace(options, source=chosen.path, which="")
        if options.resume and not options.source and not is_sure:
            _ask_for_from([one for one in attempts if owners.owner_of(one) in found])
        source = [one for one in attempts if options.source and one.folder in (options.source, options.source.parent)]
        found = found if is_sure else [owner for owner in map(owners.owner_of, source) if owner in found]
        owner = found[0] if found else secrets.token_hex(8)
        self._models = [weakref.ref(self._shell.user_ns[name]) for name in outline.models]
        models = {id(model()) for model in self._models}
        before = [
            run
            for run in self._runs.values()
            if run.facts.owner != owner and any(id(one()) in models for one in run.models)
        ]
        follows = max(before, key=lambda run: run.cells_before).result if before else ""
        return dataclasses.replace(options, facts=msgspec.structs.replace(facts, owner=owner, follows=follows))

    def note(self, control: Control) -> None:
        facts = control.options.facts
        key = control.options.run_folder, facts.owner
        models, self._models = self._models or (self._runs[key].models if key in self._runs else []), []
        run = self._runs[key] = _Run(facts, len(self.history), models)

        def note_the_result() -> None:
            run.has_finished = control.state is State.finished
            if saved := control.checkpoint:
                run.result = f"step {saved.step:,} of `{control.options.name}` {saved.path.parent.name}"

        control.on_change.append(note_the_result)

    def _cell_begins(self, info: object) -> None:
        request = getattr(self._shell, "parent_header", None) or {}
        given = getattr(info, "cell_id", None) or request.get("metadata", {}).get("colab", {}).get("cell_id")
        self._id = given if isinstance(given, str) and _CELL_ID.fullmatch(given) else ""

    def _maker(self, name: str) -> tuple[int, str] | None:
        """The number and digest of the latest set-up cell that assigns the name."""
        for number, source in reversed(list(enumerate(self.history))):
            tree = None if source.lstrip().startswith("%%train") or name not in source else notebooks.parsed(source)
            if tree and name in set(names_bound(tree.body)):
                return number, notebooks.digest_of(tree)
        return None

    def _is_followed(self, since: int, models: list[str], inputs: list[str]) -> bool:
        """Whether a next phase has begun: the model is the trained one, and a new cell has replaced what trains it."""
        history = self.history
        made = {name: found[0] for name in models + inputs if (found := self._maker(name)) and found[0] >= since}
        with compiling_again():
            known = set(map(_shape, history[:since])) if made else set()
            is_new = any(_shape(history[made[name]]) not in known for name in inputs if name in made)
        return is_new and bool(set(models) - made.keys())


def _shape(source: str) -> str:
    """The same for a cell whose numbers have been edited."""
    tree = notebooks.parsed(source)
    return re.sub(r"Constant\(value=[^)]*\)", "", ast.dump(tree)) if tree else source


def _with_an_outline(attempt: Attempt, digest: str, in_reach: frozenset[str]) -> Attempt:
    """In format 1, only the checkpoint knows the cell's statements."""
    from .._checkpoint.reading import Checkpoint

    if not attempt.about.facts.outline and attempt.about.cell != digest and attempt.last:
        with _log.ignoring(TrainingError, "reading a checkpoint, whose damage a resume would report"):
            frame = Checkpoint.read(attempt.folder / attempt.last.file).saved_state.record.frames[0]
            rows = tuple(text for _, text in frame.outline)
            trains = tuple(sorted(in_reach & {*re.findall(r"\w+", " ".join(rows))}))
            attempt.about.facts = msgspec.structs.replace(attempt.about.facts, outline=rows, trains=trains)
    return attempt


def _ask_for_from(attempts: list[Attempt]) -> None:
    latest = {owners.owner_of(one): one for one in attempts if selection.leading_to(attempts, one)}
    lines = [
        f"`--from {one}`: {overview.state_of(one)} at step {overview.step_of(one):,}, of a cell that trains with "
        f"{_text.names(one.about.facts.trains) or 'other code'}"
        for one in latest.values()
    ]
    if lines:
        raise ResumeRefused(
            "Cannot resume, since it is not clear which attempt is this cell's. To continue one, put its flag in place "
            f"of `--resume`:{_text.bullets(lines)}\nNothing was changed. If this cell has not run before, run it once "
            "without `--resume`, or give it a name: `%%train NAME --resume`."
        )
