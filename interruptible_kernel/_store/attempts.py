"""A run's folder: its attempts, their checkpoints, and which of them are kept.

    <dir>/<notebook>/<name>/attempt-001/attempt.json
                                        step-000120.pt
                                        step-000120.1f0c9a3e.shards/
                                        set-up-7be01c55.data
                                        metrics.csv

A file is entered in attempt.json before it is written, and only entered files are ever deleted.
"""

from __future__ import annotations

import glob
import json
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .. import _log, _text
from .._errors import CheckpointError
from .atomic import partial_path, replacing, sync_folder
from .lock import FolderLock

KEPT_ATTEMPTS = 3
METRICS, OUTPUT = "metrics.csv", "output.log"

_MANIFEST = "attempt.json"
_CHECKPOINT = re.compile(r"step-(\d{6,})\.pt")


@dataclass(frozen=True)
class CheckpointEntry:
    """One checkpoint, as attempt.json lists it."""

    file: str
    step: int
    time: float
    finite: bool = True
    finished: bool = False
    damaged: bool = False


@dataclass
class Attempt:
    """One try at a run, with its resumes: a folder of checkpoints."""

    folder: Path
    started: float = field(default_factory=time.time)
    cell: str = ""  # a digest of the cell's code
    notebook: str = ""  # its file, where the front end names one
    entries: list[CheckpointEntry] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Attempt:
        try:
            record = json.loads((folder / _MANIFEST).read_bytes())
            entries = [
                CheckpointEntry(**entry) for entry in record["checkpoints"] if _CHECKPOINT.fullmatch(entry["file"])
            ]
            return cls(folder, float(record["started"]), str(record["cell"]), str(record["notebook"]), entries)
        except (OSError, ValueError, KeyError, TypeError):
            _log.ignored("reading attempt.json")
            # The checkpoints stand alone, so a lost list costs nothing but what it knew about them.
            found = [(path, _CHECKPOINT.fullmatch(path.name)) for path in folder.glob("step-*.pt")]
            entries = [
                CheckpointEntry(path.name, int(match[1]), path.stat().st_mtime) for path, match in found if match
            ]
            return cls(folder, folder.stat().st_mtime, entries=sorted(entries, key=lambda entry: entry.step))

    @property
    def number(self) -> int:
        return int(self.folder.name.removeprefix("attempt-"))

    @property
    def checkpoints(self) -> list[CheckpointEntry]:
        """Those on disk and not known to be damaged, oldest first."""
        return [entry for entry in self.entries if not entry.damaged and (self.folder / entry.file).is_file()]

    @property
    def last(self) -> CheckpointEntry | None:
        return next(reversed(self.checkpoints), None)

    def new_side_folder(self, step: int) -> Path:
        """Under a new name, since the checkpoint that it is for may replace one of the same step."""
        name = _file_name(step)
        self.folder.mkdir(parents=True, exist_ok=True)
        if all(entry.file != name for entry in self.entries):
            self._record([*self.entries, CheckpointEntry(name, step, time.time())])
        folder = (self.folder / name).with_suffix(f".{secrets.token_hex(4)}.shards")
        folder.mkdir()
        return folder

    def add(
        self, step: int, write: Callable[[Path], None], *, finite: bool, finished: bool, side_folder: Path | None = None
    ) -> Path:
        entry, before = CheckpointEntry(_file_name(step), step, time.time(), finite, finished), self.entries
        others = [old for old in before if old.file != entry.file]
        replaces = any(old.file == entry.file for old in self.checkpoints)
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            if not replaces:
                self._record([*others, entry])
            if side_folder:
                sync_folder(side_folder)
            write(self.folder / entry.file)
            if replaces:
                self._record([*others, entry])
        except BaseException:
            self.entries = before
            raise
        for folder in _side_folders(self.folder / entry.file):
            _clear(folder, but_for_shards=folder == side_folder)
        return self.folder / entry.file

    def prune(self, keep: int) -> list[Path]:
        """Keep the newest `keep`, and the newest with finite weights. Return what was deleted."""
        sound = self.checkpoints
        kept = {*sound[-keep:], *[entry for entry in sound if entry.finite][-1:]} if keep else set()
        doomed = [self.folder / entry.file for entry in self.entries if entry not in kept]
        self.entries = [entry for entry in self.entries if entry in kept]
        deleted = [path for path in doomed if _delete(path)]
        for folder in (folder for path in doomed if not path.exists() for folder in _side_folders(path)):
            _clear(folder)
        return deleted

    def mark_damaged(self, damaged: CheckpointEntry) -> None:
        self.entries = [CheckpointEntry(**{**asdict(e), "damaged": True}) if e == damaged else e for e in self.entries]

    def clear_leftovers(self) -> None:
        for name in [_MANIFEST, *(entry.file for entry in self.entries)]:
            _delete(partial_path(self.folder / name))

    def delete(self) -> None:
        self.clear_leftovers()
        self.prune(0)
        for name in (METRICS, OUTPUT, _MANIFEST, *(path.name for path in self.set_up_files())):
            _delete(self.folder / name)
        with _log.ignoring(OSError, "removing an attempt's folder"):
            self.folder.rmdir()

    def set_up_files(self) -> list[Path]:
        return list(self.folder.glob(f"set-up-{'[0-9a-f]' * 8}.data"))

    def save_manifest(self) -> None:
        self._record(self.entries)

    def _record(self, entries: list[CheckpointEntry]) -> None:
        record = {"started": self.started, "cell": self.cell, "notebook": self.notebook}
        with replacing(self.folder / _MANIFEST) as temporary:
            temporary.write_text(json.dumps({**record, "checkpoints": list(map(asdict, entries))}, indent=1))
        self.entries = entries


class RunFolder:
    """All the attempts under one name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: FolderLock | None = None

    def attempts(self) -> list[Attempt]:
        """Oldest first."""
        folders = [path for path in self.path.glob("attempt-*") if path.name[8:].isdecimal() and path.is_dir()]
        return sorted(map(Attempt.read, folders), key=lambda attempt: attempt.number)

    def acquire(self) -> None:
        """Take the folder for writing, which also proves that it can be written."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(self.path)
        except OSError as error:
            raise self._unwritable(error) from None
        for attempt in self.attempts():
            attempt.clear_leftovers()

    def hold(self) -> None:
        """Take the folder again if it has been deleted, and the lock with it."""
        if self._lock and not (self.path / ".lock").exists():
            self.release()
            self.acquire()

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def start_attempt(self, cell: str, notebook: str) -> Attempt:
        number = max((attempt.number for attempt in self.attempts()), default=0) + 1
        return self.take_over(Attempt(self.path / f"attempt-{number:03}"), cell, notebook)

    def take_over(self, attempt: Attempt, cell: str, notebook: str) -> Attempt:
        attempt.cell, attempt.notebook = cell, notebook
        try:
            attempt.folder.mkdir(exist_ok=True)
            attempt.save_manifest()
        except OSError as error:
            raise self._unwritable(error) from None
        return attempt

    def retire_before(self, current: Attempt, source: Path | None) -> None:
        """Of earlier attempts keep the last checkpoint of the latest few, and of the one that got furthest."""
        earlier = [attempt for attempt in self.attempts() if attempt.number != current.number]
        useful = [attempt for attempt in earlier if attempt.last]
        furthest = max(reversed(useful), key=lambda attempt: attempt.checkpoints[-1].step, default=None)
        for attempt in earlier:
            if source and attempt.folder in (source, source.parent):
                continue  # the user has just asked for it by name
            if attempt is furthest or attempt in useful[-KEPT_ATTEMPTS:]:
                attempt.prune(1)
            else:
                attempt.delete()

    def _unwritable(self, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"Cannot write checkpoints to {_text.path(self.path)}: {error.strerror or error}. "
            "Choose another folder with `--dir PATH`."
        )


def set_up_name(digest: int) -> str:
    return f"set-up-{digest:08x}.data"


def part_path(side_folder: Path, rank: int) -> Path:
    return side_folder / f"rank-{rank}.part"


def size_of(checkpoint: Path) -> int:
    files = [checkpoint, *(path for folder in _side_folders(checkpoint) for path in folder.iterdir())]
    return sum(path.stat().st_size for path in files)


def _file_name(step: int) -> str:
    return f"step-{step:06}.pt"


def _side_folders(checkpoint: Path) -> list[Path]:
    return list(checkpoint.parent.glob(f"{glob.escape(checkpoint.stem)}.{'[0-9a-f]' * 8}.shards"))


def _clear(side_folder: Path, *, but_for_shards: bool = False) -> None:
    for pattern in ("rank-*.part", ".rank-*.partial", *([] if but_for_shards else ["__*.distcp", ".metadata*"])):
        for path in side_folder.glob(pattern):
            _delete(path)
    with _log.ignoring(OSError, "removing a folder of shards"):
        side_folder.rmdir()


def _delete(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        _log.ignored("deleting a file")
        return False
    return True
