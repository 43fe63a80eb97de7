"""Follows a run's folder when its notebook is renamed.

Runs are filed under the notebook's name. After a rename that name is gone, or is a new notebook's. So each attempt is
traced to the file that now holds its cell.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from .. import _log, _platform, _text
from .._control.options import Options, notebook_folder
from .._errors import BadInput, CheckpointError
from .._store.attempts import Attempt, RunFolder


def digest_of(tree: ast.AST) -> str:
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=4096)
def parsed(source: str) -> ast.Module | None:
    """A cell as it was typed, without its magics."""
    try:
        return ast.parse(re.sub(r"(?m)^[%!].*", "", source))
    except (SyntaxError, ValueError, RecursionError):
        return None


def digests_of(sources: Iterable[str]) -> set[str]:
    return {digest_of(tree) for tree in map(parsed, sources) if tree and tree.body}


def marks_in(file: Path) -> frozenset[str] | None:
    """The ids and digests of a saved notebook's cells. None if it cannot be read."""
    with _log.ignoring(
        (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError), "reading a notebook"
    ):
        return _marks_in(file, file.stat().st_mtime_ns)
    return None


class Filing:
    """The runs under one `--dir`, as one notebook sees them. `history` has the cells that its kernel has run."""

    def __init__(self, place: Options, history: Iterable[str] = ()) -> None:
        self._place, self._history = place, list(history)
        self._file = Path(place.notebook_file) if place.notebook_file else None

    def runs(self) -> dict[str, Path]:
        """This notebook's, by name."""
        own, found = self._place.folder / self._place.notebook, {}
        for path in sorted(self._all(), key=lambda path: path.parent == own):
            home = self._home(path) if self._file else None
            if home == self._file if home else path.parent == own:
                found[path.name] = path
        return dict(sorted(found.items()))

    def without_a_notebook(self) -> list[Path]:
        own = self.runs().values()
        return [path for path in self._all() if path not in own and self._recorded(path) and not self._home(path)]

    def settle(self) -> list[str]:
        """Before a run starts, move it to this notebook's folder, and another's out of it. Return what was done."""
        own, source, done = self._place.run_folder, self._place.source, []
        if self._file and (home := self._home(own)) and home != self._file:
            done.append(self._move(own, home))
        earlier = self.runs().get(own.name)
        if self._file and earlier and earlier != own and not (source and source.is_relative_to(earlier)):
            done.append(self._move(earlier, self._file))
        return list(filter(None, done))

    def _all(self) -> list[Path]:
        own = self._place.folder / self._place.notebook
        try:
            found = sorted(own.iterdir()) if own.is_dir() else []
        except OSError as error:
            raise BadInput(f"Cannot read {_text.path(own)}: {_text.cause(error)}.") from None
        return found + [path for path in sorted(self._place.folder.glob("*/*/")) if path.parent != own]

    def _recorded(self, run: Path) -> tuple[Attempt, Path] | None:
        with _log.ignoring(OSError, "reading a folder that may be someone else's"):
            if attempt := RunFolder(run).latest():
                name = attempt.about.notebook
                return (attempt, Path(os.path.abspath(self._place.folder / name))) if name else None
        return None

    def _home(self, run: Path) -> Path | None:
        """The notebook that the run now belongs to, if that can be told."""
        if (recorded := self._recorded(run)) is None:
            return None
        attempt, named = recorded
        if named.exists() and self._holds(named, attempt):
            return named if notebook_folder(named.name) != self._place.notebook else None
        others = [self._file, *sorted(named.parent.glob("*.ipynb"))]
        renamed = next((one for one in others if one and one != named and self._holds(one, attempt)), None)
        is_anothers = named.exists() and notebook_folder(named.name) != self._place.notebook
        return renamed or (named if is_anothers else None)

    def _holds(self, file: Path, attempt: Attempt) -> bool:
        facts, saved = attempt.about.facts, marks_in(file)
        marks = {*(saved or ()), *(digests_of(self._history) if file == self._file else ())}
        if marks & {attempt.about.cell, *facts.ids}:
            return True
        # The cell may not have been saved yet. A rename keeps the inode, but a blank notebook may have been given it.
        if saved != frozenset() and file.exists() and 0 < facts.inode == file.stat().st_ino:
            return True
        named = self._place.folder / attempt.about.notebook
        return bool(facts.set_up) and {*facts.set_up.values()} <= marks and not named.exists()

    def _move(self, run: Path, notebook: Path) -> str:
        target, folder = self._place.folder / notebook_folder(notebook.name) / run.name, RunFolder(run)
        if target.exists():
            return ""
        # If it is in use, or cannot be moved, each cell still finds only its own attempts.
        with _log.ignoring((OSError, CheckpointError), "moving a renamed notebook's run"):
            folder.acquire()
            folder.release()
            target.parent.mkdir(exist_ok=True)
            run.rename(target)
            for attempt in RunFolder(target).attempts():
                attempt.about.notebook = _platform.relative_path(notebook, self._place.folder)
                attempt.save_manifest()
            return f"Moved {_text.path(run)} to {_text.path(target)}, since its notebook is now called {notebook.name}."
        return ""


@functools.lru_cache(maxsize=64)
def _marks_in(file: Path, changed_at: int) -> frozenset[str]:
    cells = [cell for cell in json.loads(file.read_bytes())["cells"] if cell["cell_type"] == "code" and cell["source"]]
    return frozenset(digests_of("".join(cell["source"]) for cell in cells) | {c["id"] for c in cells if "id" in c})
