"""One run's folder in the mirror."""

from __future__ import annotations

import io
import re

from .._store.attempts import CHECKPOINT, MANIFEST, METRICS, Attempt, receipt_path
from .._store.manifest import CheckpointEntry, Receipt, Stored
from . import records
from .records import Index
from .store import Store


class RemoteRun:
    """It has the layout of the run's folder here."""

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path, self.url = store, path, f"{store.url}/{path}"

    def folders(self) -> list[str]:
        names = [name for name in self.store.names(self.path) if re.fullmatch(r"attempt-\d{1,9}", name, re.A)]
        return sorted(names, key=records.number_of)

    def index(self, folder: str) -> Index | None:
        """None if nothing of the attempt is there."""
        data = self.store.read(f"{self.path}/{folder}/{MANIFEST}")
        index = (data and records.decode(data, Index)) or self._from_its_files(folder)
        if index:
            index.stored = {name: files for name, files in index.stored.items() if all(map(records.is_own_file, files))}
            index.checkpoints = [one for one in index.checkpoints if one.file in index.stored.get(one.file, ())]
        return index

    def write_index(self, folder: str, index: Index) -> None:
        data = records.encode(index)
        self.store.put(f"{self.path}/{folder}/{MANIFEST}", io.BytesIO(data), len(data))

    def leave_receipt(self, attempt: Attempt, entry: CheckpointEntry, folder: str, index: Index) -> None:
        receipt = Receipt(self.store.url, f"{self.path}/{folder}", entry.time, index.stored[entry.file])
        records.write(receipt_path(attempt.folder / entry.file), receipt)

    def delete_all_but(self, folder: str, kept: set[str]) -> None:
        """Only files that the mirror writes, and what an upload that was cut short has left of one."""
        for name in sorted(self.store.sizes(f"{self.path}/{folder}").keys() - kept):
            whole = re.sub(r"(^|/)\.([^/]+)\.partial(\.old)?$", r"\1\2", name)
            if records.is_own_file(whole) or whole in (MANIFEST, METRICS):
                self.store.delete(f"{self.path}/{folder}/{name}")

    def _from_its_files(self, folder: str) -> Index | None:
        """The checkpoints stand alone, so a lost index costs nothing but what it knew about them."""
        sizes = self.store.sizes(f"{self.path}/{folder}")
        files = {name: Stored(size, "") for name, size in sizes.items() if records.is_own_file(name)}
        steps = sorted((int(match[1]), name) for name in files if (match := CHECKPOINT.fullmatch(name)))
        stored = {
            name: {other: file for other, file in files.items() if other.startswith((name[:-2], "set-up-"))}
            for _, name in steps
        }
        entries = [CheckpointEntry(name, step, 0.0) for step, name in steps]
        return Index(0.0, "", "", entries, revision="lost", stored=stored) if entries else None
