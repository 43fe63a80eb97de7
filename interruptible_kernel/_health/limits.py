"""What a run can run out of, and how much of each is left."""

from __future__ import annotations

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from .. import _log

SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class Usage:
    """How much of something is in use."""

    used: int
    limit: int

    @property
    def left(self) -> int:
        return self.limit - self.used


def shared_memory() -> Usage | None:
    return disk(SHARED_MEMORY) if SHARED_MEMORY.is_dir() else None


def disk(folder: Path) -> Usage | None:
    with _log.ignoring((OSError, StopIteration), "measuring a disk"):
        usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
        return Usage(usage.total - usage.free, usage.total)
    return None


def descriptors() -> Usage | None:
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        return Usage(psutil.Process().num_fds(), limit) if limit > 0 else None
    except (OSError, psutil.Error):
        return Usage(limit, limit)  # counting them takes one
