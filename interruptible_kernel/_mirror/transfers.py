"""Starts the transfer process, and has it do the jobs that someone waits for."""

from __future__ import annotations

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from .. import _log, _text
from .._control.options import Options
from .._errors import DamagedCheckpoint, MirrorError
from .messages import Fetch, Job, Pull, Push, Report, Wake

_ANSWERS_WITHIN = 15.0  # seconds, for a small request
BLOCK_WITHIN = 300.0  # for 8 MB, on a slow link
_STARTS_WITHIN = 60.0

# `Popen` waits for a pipe to close, which a loader's worker that is forked meanwhile would hold open.
_starting = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


class TransferProcess:
    """In a session of its own, so that neither an interrupt nor a restart of the kernel ends it."""

    def __init__(self, job: Job) -> None:
        self.environment = dict(os.environ)
        self._reports: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        self._heard_at: float | None = None
        self._started_at = time.monotonic()
        with _starting:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a driver's log may hold credentials
                env=self.environment | {"PYTHONPATH": os.pathsep.join(_import_path())},
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        settings = sys.modules["fsspec.config"].conf if "fsspec.config" in sys.modules else {}
        self._write(json.dumps(settings, default=str).encode())
        self.send(job)
        threading.Thread(target=self._read, name="train-mirror-reports", daemon=True).start()

    def send(self, message: Job | Wake) -> None:
        self._write(msgspec.json.encode(message))

    def receive(self, patience: float) -> Report | None:
        """Waits only a moment. Raises if the process has ended, or has been silent for `patience` seconds."""
        try:
            report = self._reports.get(timeout=0.05)
        except queue.Empty:
            patience = patience if self._heard_at else _STARTS_WITHIN
            if self.silence() > patience:
                raise MirrorError(f"it has not answered for {_text.duration(patience)}") from None
            return None
        if report is None:
            raise MirrorError("the process that does the transfers has ended")
        self._heard_at = time.monotonic()
        return report

    def silence(self) -> float:
        return time.monotonic() - (self._heard_at or self._started_at)

    def expect_an_answer(self) -> None:
        self._heard_at = self._heard_at and time.monotonic()

    def close(self) -> None:
        self._process.kill()
        assert self._process.stdin
        self._process.stdin.close()

    def _write(self, line: bytes) -> None:
        assert self._process.stdin
        with _log.ignoring(OSError, "writing to the transfer process, whose end `receive` reports"):
            self._process.stdin.write(line + b"\n")

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            rest = b""
            while data := pipe.read(2**16):  # unbuffered, since a fork would copy a buffer's lock
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    self._reports.put(msgspec.json.decode(line, type=Report))
        self._reports.put(None)
        self._process.wait()


def pull(place: Options, name: str | None, *, writes: bool, meanwhile: Callable[[], None] = lambda: None) -> Report:
    """Check the mirror, and bring the records of that run, or of all the notebook's."""
    try:
        return _run(Pull(place.mirror, str(place.run_folder.parent), name, writes), meanwhile)
    except MirrorError as error:
        raise MirrorError(f"Cannot use the mirror {place.mirror}: {error}.") from None


def push(place: Options) -> None:
    """For a run that is not live, after its folder has changed."""
    _run(Push(place.mirror, str(place.run_folder), os.getpid()))


def fetch(checkpoint: Path) -> None:
    """Download a checkpoint that has a receipt."""
    try:
        _run(Fetch(str(checkpoint.absolute())))
    except DamagedCheckpoint as error:
        raise DamagedCheckpoint(f"The mirror's copy of {_text.path(checkpoint)} is damaged: {error}.") from None
    except MirrorError as error:
        raise MirrorError(
            f"Cannot fetch {_text.path(checkpoint)} from the mirror: {error}. Nothing was changed; try again when the "
            "mirror is back."
        ) from None


def _run(job: Job, meanwhile: Callable[[], None] = lambda: None) -> Report:
    process, patience = TransferProcess(job), _ANSWERS_WITHIN
    try:
        if isinstance(job, Push):
            patience = BLOCK_WITHIN
            process.send(Wake(0, is_urgent=True))
        while True:
            meanwhile()
            report = process.receive(patience) or Report()
            patience = BLOCK_WITHIN if report.is_checked else patience
            if report.error:
                raise (DamagedCheckpoint if report.is_damaged else MirrorError)(report.error)
            if report.done is not None and report.done >= 0:
                return report
    finally:
        process.close()


def _import_path() -> list[str]:
    """The kernel's, but for the working folder, where a file of the user's may have the name of a library."""
    ours = str(Path(__file__).parents[2])
    return [*(path for path in map(os.path.abspath, sys.path) if path == ours or path != os.getcwd()), ours]
