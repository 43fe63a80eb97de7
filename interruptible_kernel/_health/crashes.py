"""A record that a live run keeps on disk and deletes as it ends. One that is left over tells of a crash."""

from __future__ import annotations

import faulthandler
import json
import math
import mmap
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from .. import _credentials, _log, _platform, _text
from . import resources, stacks
from .resources import Resources

FOLDER = ".live"
_FILES = ("run.json", "now.json", "now.partial", "state.json", "state.partial", "step", "fault", "leaving")
_NOTHING = "nothing since the cell started"
_SAMPLES = 5
_SILENT_AFTER = 120.0  # seconds, for a record from another machine, whose processes cannot be seen


class Recorder:
    """Writes the crash record. `step` and the state are written as they change, and the rest once a second.

    On a mounted drive, all but the state is written only every `pause` seconds.
    """

    def __init__(self, run_folder: Path, about: dict[str, Any], rank: int, pause: float = 0.0) -> None:
        self._pause, self._noted_at = pause, -math.inf
        self.folder = folder_of(run_folder, rank)
        self.folder.mkdir(parents=True, exist_ok=True)
        # Loaders' workers write at every batch, and only the live run reads that.
        self.probe_folder = Path(tempfile.mkdtemp(prefix="train-probes-")) if pause else self.folder
        identity = {"pid": os.getpid(), "born": psutil.Process().create_time(), "host": socket.gethostname()}
        about = about | {"platform": sys.platform}
        (self.folder / "run.json").write_text(json.dumps(about | identity | {"kills": resources.out_of_memory_kills()}))
        (self.folder / "step").touch()
        with open(self.folder / "step", "r+b", buffering=0) as file:  # Windows empties no file that is still mapped
            file.write(bytes(8))
            # Mapped memory survives even SIGKILL, and costs a step no system call.
            self.step = memoryview(bytearray(8) if pause else mmap.mmap(file.fileno(), 8)).cast("q")
        self._fault = open(self.folder / "fault", "w")  # noqa: SIM115
        self._had_handler = faulthandler.is_enabled()
        faulthandler.enable(self._fault, all_threads=True)
        self._memory: list[list[int]] = []
        self._state = "", "", ""

    def note(self, used: Resources, where: str) -> None:
        self._memory = [*self._memory[1 - _SAMPLES :], [used.memory, used.memory_left, used.memory_limit]]
        if time.monotonic() - self._noted_at >= self._pause:
            self._noted_at = time.monotonic()
            self._write("now", {"memory": self._memory, "where": where})

    def note_state(self, state: str, checkpoint: str, resume: str) -> None:
        """The line that resumes changes when the run is saved to another folder."""
        if (state, checkpoint, resume) != self._state:
            self._state = state, checkpoint, resume
            self._write("state", {"state": state, "checkpoint": checkpoint, "resume": resume})

    def _write(self, name: str, contents: dict[str, object]) -> None:
        with _log.ignoring(OSError, "writing the crash record"):
            if (self.folder / "run.json").exists():
                (self.folder / f"{name}.partial").write_text(json.dumps(contents))
                os.replace(self.folder / f"{name}.partial", self.folder / f"{name}.json")
                if self._pause:
                    (self.folder / "step").write_bytes(self.step)

    def note_leaving(self) -> None:
        """The process is being ended on purpose, and may be gone before the run is saved."""
        with _log.ignoring(OSError, "writing the crash record"):
            (self.folder / "leaving").touch()

    def excuse(self) -> None:
        """The process is being ended on purpose, and nothing is lost."""
        with _log.ignoring(OSError, "withdrawing the crash record"):
            (self.folder / "run.json").unlink()

    def close(self) -> None:
        faulthandler.disable()
        if self._had_handler and sys.__stderr__:
            faulthandler.enable(sys.__stderr__)
        self._fault.close()
        self.step = memoryview(bytearray(8)).cast("q")  # the map holds a descriptor
        for folder in {self.probe_folder, self.folder}:
            clear(folder)


def sources_to_record() -> dict[str, list[str]]:
    hide = _credentials.hider()
    return {name: hide("".join(lines)).splitlines(keepends=True) for name, lines in stacks.cell_sources().items()}


def folder_of(run_folder: Path, rank: int) -> Path:
    return run_folder / (f"{FOLDER}-{rank}" if rank else FOLDER)


def clear_all(run_folder: Path) -> None:
    for folder in run_folder.glob(f"{FOLDER}*"):
        clear(folder)


def clear(folder: Path) -> None:
    for path in [*(folder / name for name in _FILES), *folder.glob("worker-*")]:
        with _log.ignoring(OSError, "deleting the crash record"):
            path.unlink()
    with _log.ignoring(OSError, "deleting the crash record"):
        folder.rmdir()


def reports(notebook_folder: Path) -> Iterator[str]:
    """Of each of the notebook's runs that died, once."""
    records = list(notebook_folder.glob(f"*/{FOLDER}*/run.json"))
    for path in sorted(records, key=lambda path: (not _has_fault(path.parent), path)):  # the rank that crashed
        with _log.ignoring((OSError, ValueError, KeyError, TypeError), "reading a crash record"):
            run = json.loads(path.read_bytes())
            if not _is_alive(run, path.parent):
                run |= _read_if_there(path.parent / "state.json")
                if (path.parent / "leaving").exists() and not _has_fault(path.parent):
                    text = _of_a_shutdown(run, step_in(path.parent))
                else:
                    text = f"The kernel died during the run `{run['name']}`{describe(path.parent)}"
                clear_all(path.parent.parent)
                yield f"{text}\nTry: {_how_to_go_on(run)}."


def _of_a_shutdown(run: dict[str, Any], step: int) -> str:
    why = "its checkpoint could not be written" if run.get("state") == "paused" else "there was no time to save it"
    return (
        f"The kernel was restarted or shut down during the run `{run['name']}`, after step {step:,}, and {why}."
        f"\nSaved: {run.get('checkpoint') or _NOTHING}."
    )


def _how_to_go_on(run: dict[str, Any]) -> str:
    if not run["resume"].startswith("%%"):
        return f"`{run['resume']}`"
    # With no checkpoint of its own, `--resume` would take an earlier attempt's.
    how = f"with `{run['resume']}`" if run.get("checkpoint") or run.get("is_resumed") else "as it was"
    return f"run your set-up cells, then the training cell {how}"


def describe(folder: Path, exit_code: int | None = None, saved: str = "") -> str:
    """Only a training process has a known exit code; a kernel has none."""
    run = json.loads((folder / "run.json").read_bytes())
    now = _read_if_there(folder / "now.json") | _read_if_there(folder / "state.json")
    fault = (folder / "fault").read_text(errors="replace") if _has_fault(folder) else ""
    signal_name = stacks.signal_in_dump(fault) if exit_code is None else stacks.ending(exit_code)
    if where := stacks.describe(stacks.from_dump(fault, run["sources"])):
        observed = f"{signal_name} at:{where}"
    else:
        kill = "Task Manager" if run.get("platform") == "win32" else "SIGKILL"
        how = signal_name or f"It left no trace, as happens with {kill} or a power cut"
        observed = f"{how}." + (f" A moment earlier it was at:{now['where']}" if now.get("where") else "")
    memory = now.get("memory", [])
    if memory:
        sizes = ", ".join(_text.size(used) for used, _, _ in memory)
        left, limit = map(_text.size, memory[-1][1:])
        observed += f"\n    Memory in its last seconds: {sizes}, with {left} of {limit} free."
    if fault or exit_code is None or stacks.crash_name(exit_code):  # on Windows, an abort may be the exit code 3
        has_fault = bool(fault) or (exit_code in stacks.WINDOWS_FAULTS)
        cause = _cause(run, memory, has_fault, is_kernel=exit_code is None)
    elif run.get("platform") == "win32":
        cause = "native code, `os._exit()` or another program ended the process."
    else:
        cause = "native code, or `os._exit()`, ended the process."
    paused = ", while it was paused" * (now.get("state") == "paused")
    saved = saved or now.get("checkpoint") or _NOTHING
    return f", after step {step_in(folder):,}{paused}.\nObserved: {observed}\nLikely cause: {cause}\nSaved: {saved}."


def _read_if_there(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def step_in(folder: Path) -> int:
    return int.from_bytes((folder / "step").read_bytes(), sys.byteorder)


def _has_fault(folder: Path) -> bool:
    try:
        return bool(stacks.signal_in_dump((folder / "fault").read_text(errors="replace")))
    except OSError:
        return False


def _cause(run: dict[str, Any], memory: list[list[int]], has_fault: bool, *, is_kernel: bool) -> str:
    is_tight = bool(memory) and memory[-1][1] < max(0.05 * memory[-1][2], 2 * (memory[-1][0] - memory[-2:][0][0]))
    if has_fault:
        return "a crash in native code under that line. " + (
            "Memory was short too." if is_tight else "The readings do not point to memory."
        )
    if run["host"] == socket.gethostname() and (resources.out_of_memory_kills() or 0) > (run["kills"] or 0):
        return "memory ran out: the system has recorded an out-of-memory kill since the run began."
    if is_tight:
        return "memory ran out: the readings point to it."
    if is_kernel and run.get("platform") == "win32":
        return (
            "a kill from outside. On Windows, that is how VS Code restarts a kernel, which leaves no time to save: "
            "interrupt the run before you restart."
        )
    return (
        "a kill from outside. The readings do not point to memory, though one sudden large allocation would "
        "not show in them."
    )


def _is_alive(run: dict[str, Any], folder: Path) -> bool:
    if run["host"] != socket.gethostname():
        return time.time() - folder.stat().st_mtime < _SILENT_AFTER
    return _platform.is_alive(run["pid"], run["born"])
