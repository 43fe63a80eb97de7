"""What the mirror keeps beside the checkpoints.

There, each attempt has an `Index`. Here it has a `Link`, and a `Receipt` for each checkpoint that is there. A deleted
attempt leaves its link in the run's folder, until the mirror's copy is deleted too.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct, field

from .. import _log
from .._store.atomic import replacing
from .._store.attempts import CHECKPOINT, DELETED, LINK, MANIFEST, Attempt, RunFolder
from .._store.manifest import CheckpointEntry, Manifest, Receipt, Stored

_Record = TypeVar("_Record")
_REVISIONS_KEPT = 100
# An index comes from outside, and must not name a file beyond its attempt's folder.
_OWN_FILE = re.compile(
    rf"{CHECKPOINT.pattern}|set-up-[0-9a-f]{{8}}\.data|step-[\d-]+\.[0-9a-f]{{8}}\.shards/(\.metadata|\w+\.distcp)"
)


class Index(Manifest):
    """The mirror's attempt.json. It is written last, and lists only the checkpoints that have arrived whole."""

    revision: str = ""  # new at each write, so that another machine's write is noticed
    stored: dict[str, dict[str, Stored]] = field(default_factory=dict)  # the files of each checkpoint

    def has(self, entry: CheckpointEntry) -> bool:
        return any((one.file, one.time) == (entry.file, entry.time) for one in self.checkpoints)

    def files(self) -> dict[str, Stored]:
        return {name: file for files in self.stored.values() for name, file in files.items()}


class Link(Struct):
    """Ties an attempt to its folder in the mirror, whose number may differ."""

    run: str  # the run's URL
    folder: str  # empty until it has one
    revisions: list[str]  # of the index: those that this machine has lately seen or written

    def note(self, revision: str) -> None:
        self.revisions = [*self.revisions[-_REVISIONS_KEPT:], revision]


class Local(NamedTuple):
    """An attempt on this machine."""

    attempt: Attempt
    link: Link | None
    is_readable: bool  # whether its attempt.json is


def is_own_file(name: str) -> bool:
    return bool(_OWN_FILE.fullmatch(name))


def encode(record: Struct) -> bytes:
    return json.dumps(msgspec.to_builtins(record), indent=1).encode()


def decode(data: bytes, kind: type[_Record]) -> _Record | None:
    try:
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, msgspec.ValidationError):
        _log.ignored("reading a record of the mirror")
        return None


def read(path: Path, kind: type[_Record]) -> _Record | None:
    try:
        return decode(path.read_bytes(), kind)
    except FileNotFoundError:
        return None


def write(path: Path, record: Link | Receipt) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(encode(record))


def local_attempts(folder: Path, run: str) -> list[Local]:
    found = []
    for attempt in RunFolder(folder).attempts():
        link, about = read(attempt.folder / LINK, Link), read(attempt.folder / MANIFEST, Manifest)
        found.append(Local(attempt, link if link and link.run == run else None, about == attempt.about))
    return found


def deleted(folder: Path, run: str) -> dict[Path, Link]:
    """The links of attempts that have been deleted here, and not yet there."""
    return {path: link for path in folder.glob(f"{DELETED}*") if (link := read(path, Link)) and link.run == run}


def number_of(folder: str) -> int:
    return int(folder.removeprefix("attempt-"))


def free_name(wanted: str, taken: set[str]) -> str:
    return f"attempt-{max(map(number_of, taken)) + 1:03}" if wanted in taken else wanted
