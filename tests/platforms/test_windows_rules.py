"""What Windows and macOS do otherwise, as far as Linux can imitate it. `scripts/wine` runs the rest."""

import errno
import fcntl
import json
import ntpath
import os
import sys
import types
from pathlib import Path

import h5py
import psutil
import pytest
from kernel import SETUP, loop
from lab import Lab, assert_exact

import interruptible_kernel as ik
from interruptible_kernel import _platform, _text
from interruptible_kernel._control.options import Every, check_name
from interruptible_kernel._errors import BadInput, CheckpointError, TrainingError
from interruptible_kernel._health import crashes, stacks
from interruptible_kernel._health.workers import WorkerReport
from interruptible_kernel._metrics import history
from interruptible_kernel._notebook.magics import arguments
from interruptible_kernel._replay import file_guard
from interruptible_kernel._replay.side_effect_guard import SideEffectGuard
from interruptible_kernel._store import atomic, file
from interruptible_kernel._store.lock import FolderLock


def denied(path):
    return PermissionError(errno.EACCES, "Access is denied", str(path))


@pytest.fixture
def _no_waits(monkeypatch):
    monkeypatch.setattr(atomic, "_WAITS", (0,) * len(atomic._WAITS))


@pytest.mark.usefixtures("_no_waits")
@pytest.mark.parametrize(("refusals", "expected"), [(3, "new"), (1000, "old")])
def test_a_file_that_a_scanner_holds_is_replaced_once_it_is_free(monkeypatch, refusals, expected):
    path, replace, errors = Path("file"), os.replace, [denied("file")] * refusals
    path.write_text("old")

    def held(source, target):
        if errors:
            raise errors.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", held)
    try:
        with atomic.replacing(path) as temporary:
            temporary.write_text("new")
    except PermissionError:
        assert errors
    assert (path.read_text(), os.listdir()) == (expected, ["file"])


def test_a_checkpoint_that_is_held_open_is_deleted_later(tmp_path, monkeypatch):
    lab, unlink, seen = Lab(tmp_path, SETUP), Path.unlink, []

    def held(path, **keywords):
        if path.name == "step-000002.pt" and not seen:
            seen.append(path)
            raise denied(path)
        unlink(path, **keywords)

    monkeypatch.setattr(Path, "unlink", held)
    lab.train(loop(1), stop_at=2, keep=1, every=Every(None, None))
    lab.train(loop(1), stop_at=2, keep=1, every=Every(None, None), resume=True)
    assert seen[0].exists()
    lab.train(loop(1), keep=1, every=Every(None, None), resume=True)
    assert [path.name for path in tmp_path.rglob("step-*.pt")] == ["step-000006.pt"]


@pytest.mark.parametrize(("platform", "is_mapped"), [("linux", True), ("win32", False)])
def test_windows_gets_no_tensor_that_keeps_its_checkpoint_mapped(tmp_path, monkeypatch, platform, is_mapped):
    path = Lab(tmp_path, SETUP).train(loop(1)).control.checkpoint.path
    monkeypatch.setattr(file, "_MAPPED_FROM", 1)
    monkeypatch.setattr(file, "sys", types.SimpleNamespace(platform=platform))
    loaded = ik.load(path)
    assert (loaded["step"], str(path) in Path("/proc/self/maps").read_text()) == (6, is_mapped)


@pytest.fixture
def _open_files_stay_put(monkeypatch, _no_waits):
    def replace(source, target):
        if held := {str(source), str(target)} & {one.path for one in psutil.Process().open_files()}:
            raise denied(held.pop())
        os_replace(source, target)

    os_replace = os.replace
    monkeypatch.setattr(file_guard, "_replace", replace)


@pytest.mark.usefixtures("_open_files_stay_put")
def test_a_file_that_a_library_empties_is_put_back_once_it_is_closed(tmp_path):
    cell = "with h5py.File('out.h5', 'w') as out:\n    out['start'] = 1\n" + loop(
        1, "with h5py.File('out.h5', 'a') as more: more[str(loss)] = 1"
    )
    Lab(tmp_path, SETUP, "import h5py").train(cell, stop_at=3)
    lab = Lab(tmp_path, SETUP, "import h5py")
    lab.train(cell, resume=True)
    with h5py.File("out.h5") as written:
        assert (len(written), list(tmp_path.glob(".out*"))) == (7, [])


@pytest.mark.usefixtures("_open_files_stay_put")
def test_a_file_that_cannot_be_put_back_keeps_its_copy_for_the_next_resume(tmp_path):
    path = tmp_path / "out"
    path.write_text("the run's")
    guard = file_guard.FileGuard(0, 5)
    guard.protect([str(path)])
    with open(path, "w"):
        assert guard.still_open() == [path]
        guard.close()
        [copy] = tmp_path.glob(".out*")
        assert (copy.name in guard.whereabouts(path), copy.read_text()) == (True, "the run's")
    again = file_guard.FileGuard(0, 5)
    again.protect([str(path)])
    again.close()
    assert (path.read_text(), os.listdir()) == ("the run's", ["out"])


def test_a_resume_says_which_file_is_locked(tmp_path, monkeypatch):
    cell = "out = h5py.File('out.h5', 'w')\nout.close()\n" + loop(1)
    Lab(tmp_path, SETUP, "import h5py").train(cell, stop_at=3)

    def locked(source, target):
        raise denied(source)

    monkeypatch.setattr(file_guard.shutil, "copy2", locked)
    with pytest.raises(TrainingError, match=r"(?s)Cannot resume.*out\.h5, which is locked"):
        Lab(tmp_path, SETUP, "import h5py").train(cell, resume=True)


def test_a_file_that_was_opened_to_append_still_appends_after_a_resume(tmp_path):
    cell = "with open('log', 'a', buffering=1) as one, open('log', 'a', buffering=1) as other:\n" + "".join(
        f"    {line}\n" for line in loop(1, "print(1, file=one), print(2, file=other)").splitlines()
    )
    Lab(tmp_path, SETUP).train(cell, stop_at=3)
    lab = Lab(tmp_path, SETUP)
    lab.train(cell, resume=True)
    assert_exact(lab)
    assert Path("log").read_text() == "1\n2\n" * 6


def test_a_run_resumes_while_its_metrics_are_locked(tmp_path, monkeypatch):
    def locked(path, mode, **keywords):
        raise denied(path)

    expected = Lab(tmp_path / "whole", SETUP).train(loop(1)).history.rows()[0].read_text()
    path = Lab(tmp_path, SETUP).train(loop(1), stop_at=2).history.rows()[0]
    path.write_text(path.read_text() + "99,loss,1.0\n" * 50)  # from after the checkpoint
    monkeypatch.setattr(history, "open", locked, raising=False)
    lab = Lab(tmp_path, SETUP)
    lab.plan[3] = lambda: monkeypatch.delattr(history, "open")
    lab.train(loop(1), resume=True)
    losses = [[row for row in text.splitlines() if ",loss," in row] for text in (path.read_text(), expected)]
    assert (len(losses[0]), losses[0]) == (6, losses[1])


def test_windows_own_way_of_copying_is_held_back_on_the_way_back(monkeypatch):
    copied, guard = [], SideEffectGuard()
    windows = types.SimpleNamespace(CopyFile2=lambda source, target, flags: copied.append(target))
    monkeypatch.setitem(sys.modules, "_winapi", windows)
    Path("the run's").touch()
    guard.install({})
    try:
        for target in ("the run's", "new"):
            windows.CopyFile2("source", target, 0)
    finally:
        guard.remove()
    assert copied == ["new"]


def test_a_file_that_is_only_read_is_not_taken_for_one_that_is_written(tmp_path):
    paths = [str(tmp_path / name) for name in ("read", "written", "closed")]
    for path in paths:
        Path(path).touch()
    with open(paths[0]), open(paths[1], "a"):
        assert _platform.open_for_writing(paths) == {paths[1]}


def test_a_path_on_another_drive_stays_absolute(monkeypatch):
    monkeypatch.setattr(_platform, "os", types.SimpleNamespace(path=ntpath))
    found = [_platform.relative_path(r"C:\work\a.ipynb", start) for start in (r"D:\runs", r"C:\work\runs")]
    assert found == [r"C:\work\a.ipynb", r"..\a.ipynb"]


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_empties_the_drives_cache_where_it_can(monkeypatch, is_supported):
    calls = []

    def control(descriptor, command):
        calls.append(command)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(_platform, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
    _platform.flush_to_disk(0)
    assert calls == (["full"] if is_supported else ["full", "plain"])


def test_a_lock_is_known_under_another_spelling(tmp_path):
    for name in ("job", "JOB"):
        (tmp_path / name).mkdir(exist_ok=True)
    lock = FolderLock(tmp_path / "job")
    os.link("job/.lock", "JOB/.lock")
    with pytest.raises(CheckpointError, match="live in this kernel"):
        FolderLock(tmp_path / "JOB")
    lock.release()


@pytest.mark.parametrize("platform", ["linux", "win32"])
@pytest.mark.parametrize("text", [r"D:\runs", "D:\\my runs\\", "it's", 'a "b"'])
def test_a_printed_argument_reads_back_as_it_was(monkeypatch, platform, text):
    monkeypatch.setattr(_text, "sys", types.SimpleNamespace(platform=platform))
    monkeypatch.setattr(arguments, "os", types.SimpleNamespace(name="nt" if platform == "win32" else "posix"))
    assert arguments.split(_text.argument(text)) == [text]


def test_only_windows_refuses_a_name_that_begins_as_a_device(monkeypatch):
    assert check_name("aux.v2") == "aux.v2"
    monkeypatch.setattr(sys, "platform", "win32")
    assert check_name("auxiliary.v2") == "auxiliary.v2"
    with pytest.raises(BadInput, match="cannot name a run"):
        check_name("aux.v2")


CELL = r"C:\users\José\x64\ipykernel_7\1.py"
HANDLED = 'Windows fatal exception: code 0x8001010d\n\nCurrent thread 0x01 (most recent call first):\n  File "a.py", line 1 in f\n'  # noqa: E501
FATAL = f"""{HANDLED}Windows fatal exception: access violation

Current thread 0x02 (most recent call first):
  File "{CELL.encode("ascii", "backslashreplace").decode()}", line 2 in <module>
"""


@pytest.mark.parametrize(
    ("fault", "exit_code", "expected", "unexpected"),
    [
        (FATAL, None, ["an access violation (0xc0000005) at:", "line 2: crash()", "native code"], "VS Code"),
        (HANDLED, None, ["Task Manager", "VS Code", "interrupt the run before you restart"], "native code"),
        ("", 0xC0000409, ["an abort (0xc0000409)", "a crash in native code"], "os._exit"),
        ("", 1, ["exit code 1", "another program"], "VS Code"),
    ],
)
def test_a_crash_on_windows_is_told_in_its_own_terms(tmp_path, fault, exit_code, expected, unexpected):
    run = {"platform": "win32", "host": "", "sources": {CELL: ["pass\n", "crash()\n"]}}
    for name, text in {"run.json": json.dumps(run), "fault": fault, "step": "\0"}.items():
        (tmp_path / name).write_text(text)
    said = crashes.describe(tmp_path, exit_code)
    assert ([part for part in expected if part not in said], unexpected in said, "SIG" in said) == ([], False, False)


def test_a_workers_exception_code_is_a_native_fault():
    assert "killed by an access violation" in str(WorkerReport(1, 0xC0000005))
    assert [stacks.is_a_native_fault(code) for code in (0xC0000005, -11, 11, -15)] == [True, True, False, False]
