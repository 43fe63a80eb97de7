"""Brings a run's records from the mirror. A checkpoint gets only a receipt, until someone reads it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import msgspec

from .._errors import CheckpointError, DamagedCheckpoint, MirrorError
from .._store.atomic import replacing
from .._store.attempts import LINK, METRICS, Attempt, RunFolder, receipt_path
from .._store.manifest import Branch, Manifest, Receipt, Stored
from . import records
from .records import Index, Link, Local
from .remote_run import RemoteRun
from .store import Store

_MOST_DOWNLOADS = 4


def pull(remote: RemoteRun, folder: Path) -> list[str]:
    """Return what to tell the user. A run that is live is left alone."""
    gone = {(link.folder, one) for link in records.deleted(folder, remote.url).values() for one in link.revisions}
    found = {name: index for name in remote.folders() if (index := remote.index(name))}
    indexes = {name: index for name, index in found.items() if (name, index.revision) not in gone}
    if not indexes:
        return []
    run, notes, numbers = RunFolder(folder), [], dict[int, int]()
    try:
        run.acquire()
    except CheckpointError:
        if (folder / ".lock").exists():
            return []
        raise
    with contextlib.ExitStack() as undo:
        undo.callback(run.release)
        for name, index in indexes.items():
            attempts = records.local_attempts(folder, remote.url)
            own = next((one for one in attempts if _is_the_same(one, name, index)), None)
            if own and _is_ahead(own, index):
                if not (own.link and index.revision in own.link.revisions):
                    records.write(own.attempt.folder / LINK, Link(remote.url, name, [index.revision]))
                numbers[records.number_of(name)] = own.attempt.number
                continue
            if own and not _is_behind(own, index):
                unlink(own.attempt, remote)
                notes.append(f"{own.attempt} has gone on both here and on another machine. Both are kept.")
                own = None
            target = folder / records.free_name(name, {one.attempt.folder.name for one in attempts})
            attempt = own.attempt if own else Attempt(target, Manifest(0.0, "", "", []))
            if not own and target.name != name:
                notes.append(f"The mirror's attempt-{records.number_of(name)} is {attempt} on this machine.")
            numbers[records.number_of(name)] = attempt.number
            _take(remote, name, index, attempt, numbers)
    return notes


def unlink(attempt: Attempt, remote: RemoteRun) -> Link:
    """Its folder in the mirror is no longer its own. It gets a new one with its next upload."""
    link = Link(remote.url, "", [])
    records.write(attempt.folder / LINK, link)
    for entry in attempt.entries:
        if (attempt.folder / entry.file).exists():
            receipt_path(attempt.folder / entry.file).unlink(missing_ok=True)
    return link


def fetch(store: Store, receipt: Receipt, checkpoint: Path) -> None:
    """The checkpoint's own file comes last, so that it is never here without its shards."""
    for name in sorted(filter(records.is_own_file, receipt.files), key=lambda name: name == checkpoint.name):
        (checkpoint.parent / name).parent.mkdir(exist_ok=True)
        try:
            _download(store, f"{receipt.folder}/{name}", checkpoint.parent / name, receipt.files[name])
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{name} is missing there") from None
    if receipt.time:
        os.utime(checkpoint, (receipt.time, receipt.time))


def _is_the_same(local: Local, name: str, index: Index) -> bool:
    if local.link and local.link.folder != name:
        return False
    if local.link and (not local.is_readable or index.revision == "lost"):
        return True
    return local.attempt.about.started == index.started


def _is_ahead(local: Local, index: Index) -> bool:
    """Whether the mirror has nothing that this machine has not seen."""
    if not local.is_readable:
        return False
    if local.link and (index.revision in local.link.revisions or index.revision == "lost"):
        return True
    return all(entry in local.attempt.entries for entry in index.checkpoints[-1:]) and bool(local.attempt.last)


def _is_behind(local: Local, index: Index) -> bool:
    """Whether the newest checkpoint here has been in the mirror."""
    if (last := local.attempt.last) is None or not local.is_readable or index.has(last):
        return True
    receipt = records.read(receipt_path(local.attempt.folder / last.file), Receipt)
    return bool(local.link and receipt and receipt.time == last.time)


def _take(remote: RemoteRun, name: str, index: Index, attempt: Attempt, numbers: dict[int, int]) -> None:
    """The link comes last, so a pull that is cut short is done again."""
    on_disk = {entry.file: entry for entry in attempt.entries if (attempt.folder / entry.file).exists()}
    is_new = not attempt.folder.exists()
    attempt.folder.mkdir(exist_ok=True)
    try:
        with contextlib.suppress(FileNotFoundError):
            _download(remote.store, f"{remote.path}/{name}/{METRICS}", attempt.folder / METRICS, None)
    except BaseException:
        attempt.delete() if is_new else None
        raise
    attempt.remove([entry for entry in attempt.entries if entry.file not in on_disk])
    if attempt.about.cell:  # or its record is lost, and with it the times
        attempt.remove([one for one in on_disk.values() if one.file in index.stored and not index.has(one)])
    for entry in index.checkpoints:
        remote.leave_receipt(attempt, entry, name, index)
    only_here = [entry for entry in attempt.entries if entry.file not in index.stored]
    attempt.about = about = Manifest(**{field: getattr(index, field) for field in Manifest.__struct_fields__})
    about.checkpoints = sorted([*only_here, *index.checkpoints], key=lambda entry: entry.step)
    parent = about.branch and numbers.get(about.branch.attempt)
    about.branch = Branch(parent, about.branch.step) if about.branch and parent else None
    about.facts = msgspec.structs.replace(about.facts, inode=0)  # which means nothing on another machine
    attempt.save_manifest()
    records.write(attempt.folder / LINK, Link(remote.url, name, [index.revision]))


def _download(store: Store, name: str, target: Path, expected: Stored | None) -> None:
    """A file that differs in the same way twice is what the mirror holds. Its reader then finds any damage."""
    seen = [expected]
    with replacing(target) as temporary:
        for _ in range(_MOST_DOWNLOADS):
            with open(temporary, "wb") as file:
                got = store.get(name, file)
            if expected is None or got in seen:
                return
            seen.append(got)
        raise MirrorError(f"{target.name} is changed on its way here")
