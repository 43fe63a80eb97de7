"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import _log, _platform

_WAITS = (0.01, 0.04, 0.15, 0.3, 0.5, 1.0, 1.0, 2.0)  # seconds


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write; then fsync it, rename it to `path`, and fsync the folder."""
    temporary = partial_path(path)
    try:
        yield temporary
        when_free(lambda: _sync(temporary, os.O_RDWR))
        when_free(lambda: os.replace(temporary, path))
    except BaseException:
        with _log.ignoring(OSError, "removing a partial file"):
            temporary.unlink()
        raise
    sync_folder(path.parent)


def when_free(change: Callable[[], object]) -> None:
    """Windows and its network drives refuse to change a file that is open, as it is while a virus scanner reads it."""
    for seconds in _WAITS:
        with _log.ignoring(PermissionError, "changing a file that another program may hold"):
            change()
            return
        time.sleep(seconds)
    change()


def sync_folder(folder: Path) -> None:
    with _log.ignoring(OSError, "syncing a folder"):  # Windows and some network drives cannot
        _sync(folder, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        _platform.flush_to_disk(descriptor)
    finally:
        os.close(descriptor)
