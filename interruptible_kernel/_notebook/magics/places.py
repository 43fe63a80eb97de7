"""Finds the run that a verb's line names, in this kernel or on disk."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from typing import NamedTuple

from ... import _text
from ..._attempts import selection
from ..._attempts.notebooks import Filing
from ..._control import options as run_options
from ..._control import runs
from ..._control.options import Options
from ..._errors import BadInput, MirrorError
from ..._mirror import transfers
from ..._mirror.location import parse_mirror
from ..._store.attempts import Attempt, is_kept
from ..notebook import Notebook
from . import disk
from .arguments import Arguments
from .flags import Defaults


class OnDisk(NamedTuple):
    """A run's files. `current` is the attempt of this kernel's run, or else the latest that has a checkpoint."""

    place: Options
    folder: Path | None
    attempts: list[Attempt]
    current: Attempt | None


class Places:
    """For one notebook."""

    def __init__(self, notebook: Notebook, defaults: Defaults) -> None:
        self._notebook, self._defaults = notebook, defaults

    def named(self, given: Arguments) -> Options:
        file = self._notebook.file()
        name = run_options.check_name(given.words[0]) if given.words else Options.name
        folder = run_options.parse_path(given.flags.get("--dir", self._defaults.dir))
        return Options(name, folder, self._notebook.folder_name(), file)

    def with_its_mirror(self, given: Arguments) -> Options:
        place = self.named(given)
        text = given.flags.get("--mirror", self._notebook.mirror_given or self._defaults.mirror)
        return dataclasses.replace(place, mirror=parse_mirror(text, place.folder))

    def look_in_the_mirror(self, given: Arguments) -> None:
        """For a verb that reads the disk. Unless the line itself names the mirror, it goes on without one."""
        place = self.with_its_mirror(Arguments([], given.flags))
        if not place.mirror:
            return
        try:
            report = transfers.pull(place, None, writes=False)
            for note in report.notes:
                print(note)
            if report.namesakes and not self.folders(given):
                print(
                    f"The mirror has runs only under other notebooks' names: {_text.names(report.namesakes)}. If this "
                    f"notebook was one of those, give it its old name, or rename that folder to `{place.notebook}`."
                )
        except MirrorError as error:
            if "--mirror" in given.flags:
                raise
            print(f"{error} Going on with what this machine knows.", file=sys.stderr)

    def filing(self, place: Options) -> Filing:
        return Filing(place, self._notebook.identity.history)

    def folders(self, given: Arguments) -> dict[str, Path]:
        """Of all its runs, by name. Without `--dir`, that includes those which this kernel has kept elsewhere."""
        own = [run._control.options for run in runs.all_runs() if "--dir" not in given.flags]
        return self.filing(self.named(Arguments([], given.flags))).runs() | {one.name: one.run_folder for one in own}

    def on_disk(self, given: Arguments) -> OnDisk:
        """Of the named run, or the latest."""
        run = runs.find(given.words[0] if given.words else None) if "--dir" not in given.flags else None
        place = run._control.options if run else self.with_its_mirror(given)
        if not (run or given.words):
            place = dataclasses.replace(place, name=disk.latest_name(self.filing(place)) or place.name)
        folder = place.run_folder if run else self.filing(place).runs().get(place.name)
        attempts = disk.attempts_in(folder) if folder else []
        files = filter(None, [run._runner.output_file(), run.checkpoint] if run else [])
        own = [
            one
            for file in files
            for one in attempts
            if one.folder == file.parent and selection.leading_to(attempts, one)
        ]
        return OnDisk(place, folder, attempts, own[0] if own else selection.latest(attempts))

    def without_which(self, given: Arguments) -> tuple[Arguments, str]:
        """Takes WHICH out of `[NAME] [WHICH]`. A run of that name wins."""
        word = given.words[-1] if given.words else ""
        if (
            len(given.words) == 1
            and not _is_a_path(word)
            and (not selection.is_which(word) or word in self.folders(given))
        ):
            return given, ""
        if word and not (_is_a_path(word) or selection.is_which(word)):
            raise BadInput(f"{_text.clip(word)!r} names no checkpoint. Give `best`, a step, `attempt-2` or a path.")
        return Arguments(given.words[:-1], given.flags), word

    def existing_path(self, which: str) -> Path | None:
        """A path of that name wins too."""
        path = run_options.parse_path(which) if which else None
        exists = path is not None and (path.exists() or is_kept(path))
        if path and _is_a_path(which) and not exists:
            raise BadInput(
                f"There is no {_text.clip(_text.path(path), 300)}. `%train list` shows the checkpoints on disk; give "
                "it "
                "the run's `--dir`, if that had one."
            )
        return path if exists else None

    def no_such_run(self, name: str, given: Arguments) -> BadInput:
        place = self.named(Arguments([], given.flags))
        names = [other for other in self.folders(given) if other != name]
        orphans = [_text.path(path) for path in self.filing(place).without_a_notebook()]
        return BadInput(
            f"There is no checkpoint of `{_text.clip(name)}` in {_text.path(place.run_folder.parent)}. "
            + f"This notebook has {_text.names(names)}. " * bool(names)
            + "`%train list` shows the checkpoints on disk; give it the run's `--dir`, if that had one."
            + f"\nRuns of notebooks that were renamed or deleted, which load by their path:{_text.bullets(orphans)}"
            * bool(orphans)
        )


def _is_a_path(word: str) -> bool:
    return any(mark in word for mark in "/\\") or word.endswith(".pt")
