"""What Linux, macOS and Windows each do in their own way, for files and processes."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import sys
from collections.abc import Collection

import psutil

from . import _log

if sys.platform != "win32":
    import fcntl

_CLOCK_DRIFT = 2  # seconds by which two readings of a process's time of creation may differ


def relative_path(path: str | os.PathLike[str], start: str | os.PathLike[str] = os.curdir) -> str:
    """The absolute path where there is no other, as between two drives."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)


def flush_to_disk(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        with _log.ignoring(OSError, "emptying a drive's cache"):  # network drives cannot
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def allocate(descriptor: int, size: int) -> bool:
    """Reserve a file's space. Not through `posix_fallocate`, which writes to every block where that cannot be done."""
    call = getattr(ctypes.CDLL(None), "fallocate", None) if sys.platform == "linux" and sys.maxsize > 2**32 else None
    return bool(call and call(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)) == 0)


def advise(memory: mmap.mmap, advice: str) -> None:
    """`advice` names one of mmap's constants for Linux. It only affects speed."""
    if sys.platform == "linux":
        with _log.ignoring((AttributeError, OSError), f"advising {advice}"):
            memory.madvise(getattr(mmap, advice))


def is_alive(process: psutil.Process | int, born: float | None = None) -> bool:
    """A zombie is not. An id alone may be a later process's by now: `born`, the time of creation, tells them apart."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        is_another = born is not None and abs(process.create_time() - born) >= _CLOCK_DRIFT
        return process.is_running() and not is_another and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def kill_group(leader: int) -> None:
    """With the processes that it has started. Windows has no groups, so there the leader must still be alive."""
    if sys.platform == "win32":
        with _log.ignoring(psutil.Error, "listing a process's children"):
            for member in [*psutil.Process(leader).children(recursive=True), psutil.Process(leader)]:
                with _log.ignoring(psutil.Error, "killing a process"):
                    member.kill()
    else:
        with _log.ignoring((ProcessLookupError, PermissionError), "killing a process group"):
            os.killpg(leader, signal.SIGKILL)


if sys.platform == "win32":
    _SHARING_VIOLATION = 32

    def open_for_writing(paths: Collection[str]) -> set[str]:
        """Those of these real paths that are, by any process. Windows does not tell how a listed file was opened."""
        return {path for path in paths if os.path.isfile(path) and _has_a_writer(path)}

    def _has_a_writer(path: str) -> bool:
        """Opening a file on the condition that nobody writes to it fails if somebody does."""
        system = ctypes.WinDLL("kernel32", use_last_error=True)
        system.CreateFileW.restype = ctypes.c_void_p
        to_read, shared_but_for_writing, if_it_exists = 1, 1 | 4, 3
        handle = system.CreateFileW(path, to_read, shared_but_for_writing, None, if_it_exists, 0, None)
        if handle == ctypes.c_void_p(-1).value:
            return ctypes.get_last_error() == _SHARING_VIOLATION
        system.CloseHandle(ctypes.c_void_p(handle))
        return False

else:

    def open_for_writing(paths: Collection[str]) -> set[str]:
        """Those of these real paths that are, by this process. psutil tells a file's mode only on Linux."""
        found = set()
        with _log.ignoring(psutil.Error, "listing open files"):
            for file in psutil.Process().open_files() if paths else ():
                with _log.ignoring(OSError, "asking after a file that has just been closed"):
                    if file.path in paths and fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                        found.add(file.path)
        return found
