"""One writer for each run's folder.

A POSIX record lock ends with its process and, unlike flock, is not inherited by forked loader workers,
which may outlive a killed kernel.
"""

from __future__ import annotations

import errno
import os
import socket
import sys
from pathlib import Path

from .._errors import CheckpointError

# Closing any descriptor of a file drops the process's lock on it, so a held lock is never opened again.
_held: set[Path] = set()


class FolderLock:
    """Held from its construction until `release`."""

    def __init__(self, folder: Path) -> None:
        self._path = (folder / ".lock").resolve()
        if any(_is_same(self._path, held) for held in _held):
            raise CheckpointError(f"The run `{folder.name}` is live in this kernel. Stop it first: `%train stop`.")
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if not _try_to_lock(descriptor):
                holder = os.read(descriptor, 200).decode(errors="replace").strip() or "unknown process"
                raise CheckpointError(
                    f"Another kernel ({holder}) is using the run `{folder.name}`. "
                    "Stop it there, or give this run another name: `%%train NAME`."
                )
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        except BaseException:
            os.close(descriptor)
            raise
        self._descriptor: int | None = descriptor
        _held.add(self._path)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            _held.discard(self._path)


def _is_same(one: Path, other: Path) -> bool:
    """On macOS, names that differ in case are one file."""
    return one == other or (one.exists() and other.exists() and one.samefile(other))


def _try_to_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            os.lseek(descriptor, 4096, os.SEEK_SET)  # past the text, which others must be able to read
            try:
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            finally:
                os.lseek(descriptor, 0, os.SEEK_SET)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some network drives have no locks at all; training there beats refusing to.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
