"""Makes the mirror follow a run's folder, one checkpoint at a time.

A checkpoint leaves the mirror only once attempt.json here has stopped listing it. A file that is merely gone proves
nothing: the disk may be being wiped.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec

from .._attempts import selection
from .._attempts.selection import Found
from .._control.goal import goal_of
from .._store.attempts import LINK, MANIFEST, METRICS, Attempt, files_of, receipt_path
from .._store.manifest import Branch, CheckpointEntry
from . import records
from .pulling import unlink
from .records import Index, Link, Local
from .remote_run import RemoteRun


class Superseded(Exception):
    """An upload gives way to a more urgent one."""


class Pusher:
    """Each method raises if the mirror fails, and may then be called again."""

    def __init__(self, remote: RemoteRun, folder: Path, tell: Callable[[str], None]) -> None:
        self._remote, self._folder, self._tell = remote, folder, tell
        self._indexes: dict[Path, Index] = {}  # as last seen, by the attempt's folder here

    def steps(self) -> dict[str, int]:
        """Of each attempt's newest checkpoint in the mirror."""
        indexes = self._indexes.items()
        return {path.name: entry.step for path, index in indexes for entry in index.checkpoints if not entry.damaged}

    def push_urgent(self, between_blocks: Callable[[], None], current: str = "") -> None:
        """The current attempt's newest checkpoint, its best, and every record that has changed."""
        self._delete_attempts()
        for local in self._attempts():
            if local.attempt.folder not in self._indexes:
                self._update(local.attempt.folder)
        for is_newest in (True, False):
            # Chosen anew, since pruning may have taken it during the upload before. Once open, it is safe.
            while (found := self._urgent(current, is_newest)) and not self._update(
                found.attempt.folder, found.entry, between_blocks
            ):
                between_blocks()
        for local in self._attempts():
            if (index := self._indexes.get(local.attempt.folder)) is None or index != self._next(local.attempt, index):
                self._update(local.attempt.folder)

    def push_another(self, between_blocks: Callable[[], None]) -> bool:
        """One that was skipped, or is of an earlier attempt. Return whether there was any."""
        missing = [Found(one.attempt, entry) for one in self._attempts() for entry in one.attempt.checkpoints]
        missing = list(filter(self._is_missing, missing))
        if found := max(missing, key=lambda one: (one.entry == one.attempt.last, one.entry.time), default=None):
            self._update(found.attempt.folder, found.entry, between_blocks)
        return found is not None

    def _attempts(self) -> list[Local]:
        return [one for one in records.local_attempts(self._folder, self._remote.url) if one.is_readable]

    def _urgent(self, current: str, is_newest: bool) -> Found | None:
        attempts = [one.attempt for one in self._attempts()]
        latest = next((one for one in attempts if one.folder.name == current), None) or selection.latest(attempts)
        if latest is None:
            return None
        line = selection.leading_to(attempts, latest)
        wanted = line[-1:] if is_newest else [selection.best_among(line, goal_of(latest.about.goal))]
        return next((found for found in wanted if found and self._is_missing(found)), None)

    def _is_missing(self, found: Found) -> bool:
        index = self._indexes.get(found.attempt.folder)
        return found.path.exists() and not (index and index.has(found.entry))

    def _update(
        self, folder: Path, entry: CheckpointEntry | None = None, between_blocks: Callable[[], None] = lambda: None
    ) -> bool:
        """Upload that checkpoint, and then the attempt's record. Return False if it has been deleted meanwhile."""
        with contextlib.ExitStack() as opened:
            try:
                paths = [*folder.glob("set-up-*.data"), *files_of(folder / entry.file)] if entry else []
                names = {path: path.relative_to(folder).as_posix() for path in paths}
                files = {
                    name: opened.enter_context(open(path, "rb"))
                    for path, name in names.items()
                    if records.is_own_file(name)
                }
            except FileNotFoundError:
                return False
            if (local := next((one for one in self._attempts() if one.attempt.folder == folder), None)) is None:
                return False
            is_first_look = folder not in self._indexes
            link, there = self._claim(local)
            index = msgspec.structs.replace(there)
            if is_first_look:
                self._drop_incomplete(local.attempt, link, index)
            base, known = f"{self._remote.path}/{link.folder}", index.files()
            stored = {
                name: known[name]
                if name.startswith("set-up-") and name in known
                else self._remote.store.put(f"{base}/{name}", file, _size(file), between_blocks)
                for name, file in files.items()
            }
        if entry:
            entries = [*(one for one in index.checkpoints if one.file != entry.file), entry]
            index.checkpoints = sorted(entries, key=lambda one: (one.step, one.time))
            index.stored = index.stored | {entry.file: stored}
        index = self._next(local.attempt, index)
        if index != there:
            with contextlib.suppress(FileNotFoundError), open(folder / METRICS, "rb") as metrics:
                self._remote.store.put(f"{base}/{METRICS}", metrics, _size(metrics))
            if (now := self._remote.index(link.folder)) is None or now.revision != there.revision:
                raise Superseded  # by another machine, during the upload
            self._commit(local.attempt, link, index)
        self._indexes[folder] = index
        self._tidy(local.attempt, link, index, there)
        return True

    def _claim(self, local: Local) -> tuple[Link, Index]:
        """Its folder in the mirror. It moves to a new one sooner than write over what another machine has."""
        attempt, link = local.attempt, local.link
        index = self._remote.index(link.folder) if link and link.folder else None
        if link and index and index.revision in (*link.revisions, "lost"):
            return link, index
        taken = set(self._remote.folders())
        if link and link.folder and not index:  # the mirror has lost it, or the first write did not get there
            taken.discard(link.folder)
        name = link.folder if link and link.folder and not index else attempt.folder.name
        link = unlink(attempt, self._remote)
        link.folder = records.free_name(name, taken)
        if index:
            self._tell(f"Another machine has written to {attempt} in the mirror. This one's goes to {link.folder}.")
        index = self._next(attempt, Index(0.0, "", "", []))
        self._commit(attempt, link, index)
        return link, index

    def _drop_incomplete(self, attempt: Attempt, link: Link, index: Index) -> None:
        """So that they are sent again. A drive that uploads lazily may have lost the end of one."""
        sizes = self._remote.store.sizes(f"{self._remote.path}/{link.folder}")
        index.checkpoints = [
            entry
            for entry in index.checkpoints
            if not (attempt.folder / entry.file).exists()
            or all(sizes.get(name) == file.size for name, file in index.stored[entry.file].items())
        ]
        index.stored = {entry.file: index.stored[entry.file] for entry in index.checkpoints}

    def _next(self, attempt: Attempt, index: Index) -> Index:
        """The attempt's record, with those of the mirror's checkpoints that are to stay."""
        here = {entry.file: entry for entry in attempt.entries}
        kept = {entry.file for entry in index.checkpoints if entry.file in here}
        if not all(index.has(entry) for entry in _worth_most(attempt, attempt.checkpoints)):
            kept |= {entry.file for entry in _worth_most(attempt, index.checkpoints)}
        entries = [
            here[one.file] if one.file in here and here[one.file].time == one.time else one
            for one in index.checkpoints
            if one.file in kept
        ]
        about = msgspec.structs.replace(attempt.about, checkpoints=entries, branch=self._branch(attempt))
        return Index(
            **msgspec.structs.asdict(about),
            revision=index.revision,
            stored={one.file: index.stored[one.file] for one in entries},
        )

    def _branch(self, attempt: Attempt) -> Branch | None:
        """With the number that its parent has in the mirror."""
        branch = attempt.about.branch
        link = branch and records.read(self._folder / f"attempt-{branch.attempt:03}" / LINK, Link)
        return Branch(records.number_of(link.folder), branch.step) if branch and link and link.folder else None

    def _commit(self, attempt: Attempt, link: Link, index: Index) -> None:
        """The link is written first: a write may get there although its answer is lost."""
        index.revision = secrets.token_hex(8)
        link.note(index.revision)
        records.write(attempt.folder / LINK, link)
        self._remote.write_index(link.folder, index)

    def _tidy(self, attempt: Attempt, link: Link, index: Index, before: Index) -> None:
        listed = {entry.file for entry in Attempt.read(attempt.folder).entries}
        for entry in index.checkpoints:
            if entry.file in listed and not (before.has(entry) and receipt_path(attempt.folder / entry.file).exists()):
                self._remote.leave_receipt(attempt, entry, link.folder, index)
        for name in before.stored.keys() - index.stored.keys():
            receipt_path(attempt.folder / name).unlink(missing_ok=True)
        if index.revision != before.revision:
            self._remote.delete_all_but(link.folder, {*index.files(), MANIFEST, METRICS})

    def _delete_attempts(self) -> None:
        for path, link in records.deleted(self._folder, self._remote.url).items():
            index = self._remote.index(link.folder) if link.folder else None
            if index and index.revision in link.revisions:
                self._remote.delete_all_but(link.folder, {MANIFEST})
                self._remote.delete_all_but(link.folder, set())
            self._indexes.clear()
            path.unlink()


def _worth_most(attempt: Attempt, entries: list[CheckpointEntry]) -> list[CheckpointEntry]:
    """The newest two, the best, and the last from before it diverged. None goes until its successor is there."""
    found = [Found(attempt, entry) for entry in entries]
    best = selection.best_among(found, goal_of(attempt.about.goal))
    good = [entry for entry in entries if entry.finite and not attempt.is_diverged_at(entry.step)]
    return [*entries[-2:], *good[-1:], *([best.entry] if best else [])]


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size
