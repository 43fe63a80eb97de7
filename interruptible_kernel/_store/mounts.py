"""Tells a mounted drive, where each write is an upload, from a disk."""

from __future__ import annotations

import os
import re
from pathlib import Path

import psutil

_DRIVE_FOLDERS = ("MyDrive", "My Drive", "Shareddrives", "Shared drives")
_PAUSE = 30.0
_REMOTE = re.compile(r"fuse(\.(?!.*overlay).*)?|cifs|smb.*|davfs")


def mount_point(path: Path) -> Path:
    path = path.resolve()
    return next((folder for folder in (path, *path.parents) if os.path.ismount(folder)), Path(path.anchor))


def drive_of(path: Path) -> Path | None:
    """The top folder of Google Drive, if the path is in it."""
    return next((folder for folder in (*reversed(path.parents), path) if folder.name in _DRIVE_FOLDERS), None)


def is_mounted(drive: Path) -> bool:
    """On Colab, code that wrote there before `drive.mount` has left an ordinary folder of that name."""
    return drive.is_dir() and (not drive.is_relative_to("/content") or os.path.ismount(drive.parent))


def pause_between_writes(folder: Path) -> float:
    """In seconds, for files that change all the time."""
    return _PAUSE if is_remote(folder) else 0.0


def is_remote(path: Path) -> bool:
    point = str(mount_point(path))
    kinds = [one.fstype for one in psutil.disk_partitions(all=True) if one.mountpoint == point]
    return drive_of(path.resolve()) is not None or any(map(_REMOTE.fullmatch, kinds))
