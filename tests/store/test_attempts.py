"""Checkpoint files and folders: damage, foreign files, kills, locks and retention."""

import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest
import torch
from kernel import SETUP, loop, started, wait_until
from lab import HERE, Case, Lab, undisturbed

import interruptible_kernel as ik
from interruptible_kernel._control.options import Every

pytestmark = pytest.mark.core


def names(folder):
    return sorted(f"{path.parent.name[-1]}:{int(path.stem[5:])}" for path in folder.rglob("step-*.pt"))


@pytest.fixture
def saved(tmp_path):
    return (
        Lab(tmp_path, SETUP).train(loop(2, "history = [loss]"), stop_at=8, every=Every(4, None)).control.checkpoint.path
    )


def test_the_file_opens_with_plain_torch_and_decodes_with_load(saved):
    plain, decoded = torch.load(saved, weights_only=True), ik.load(saved)
    assert (plain["format"], decoded["format"], decoded["step"], decoded["variables"]["epoch"]) == (2, 2, 8, 1)
    assert decoded["variables"]["history"] == [decoded["variables"]["loss"]]
    lab = Lab(saved.parent, SETUP)
    lab["model"].load_state_dict(plain["objects"]["model"])
    lab["opt"].load_state_dict(plain["objects"]["opt"])
    assert lab.digest("model, opt") == lab["digest"](list(decoded["objects"].values()))


def test_any_flipped_bit_or_cut_is_reported_as_damage(saved):
    data, chance = saved.read_bytes(), random.Random(0)
    for place in [*chance.sample(range(len(data)), 150), *range(4), *range(len(data) - 60, len(data))]:
        flipped = bytearray(data)
        flipped[place] ^= 1 << chance.randrange(8)
        for broken in (flipped, data[:place]):
            saved.write_bytes(broken)
            with pytest.raises(ik.TrainingError, match="is damaged"):
                ik.load(saved)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(saved, tmp_path):
    saved.write_bytes(saved.read_bytes()[:-100])
    expected, _ = undisturbed(Case("", SETUP, loop(2), "model, opt"), tmp_path / "plain")
    lab = Lab(tmp_path, SETUP, seed=1)
    lab.train(loop(2, "history = [loss]"), resume=True)
    assert "step-000008.pt is damaged" in lab.said
    assert (lab.digest("model, opt"), lab.ticks) == (expected, 8)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def compress(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(10**7))


@pytest.mark.parametrize(
    ("write", "refusal"),
    [
        (lambda path: path.write_text("epoch,loss"), "not a checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps(Trap())), "not a checkpoint"),
        (lambda path: torch.save({"format": 1, "objects": Trap()}, path), "not a checkpoint"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not a checkpoint"),
        (compress, "not a checkpoint"),
        (lambda path: torch.save(torch.load(path, weights_only=True) | {"format": 3}, path), "newer"),
        (lambda path: torch.save(torch.load(path, weights_only=True) | {"x": nested(150)}, path), "nested"),
        (lambda path: torch.save(torch.load(path, weights_only=True) | {"x": "x" * 2**26}, path), "over the limit"),
        (
            lambda path: torch.save(
                torch.load(path, weights_only=True) | {"run": torch.full([10**6], 91).byte()}, path
            ),
            "nested",
        ),
        (lambda path: path.unlink(), "Cannot read"),
    ],
)
def test_foreign_and_newer_files_are_refused_and_run_no_code(saved, write, refusal):
    write(saved)
    with pytest.raises(ik.TrainingError, match=refusal):
        ik.load(saved)
    assert not os.path.exists("sprung")


WRITER = """
import faulthandler, os, sys, psutil
sys.path.insert(0, {tests!r})
from kernel import SETUP, loop, wait_until
from lab import Lab
from interruptible_kernel._control.options import Every
threads = psutil.Process().num_threads
warm = Lab({folder!r} + "/warm", SETUP)
before = threads()
warm.train(loop(1))
wait_until(lambda: threads() <= before)  # a thread that is still ending may hold a lock across the fork
for line in sys.stdin:
    if (child := os.fork()) == 0:
        faulthandler.dump_traceback_later(100, exit=True)
        lab = Lab({folder!r}, SETUP + "extra = torch.zeros(200_000)")
        session = lab.start(loop(extra="extra += 1"), resume=True, every=Every(1, None), keep=1)
        control = session.control
        while not (control.checkpoint and lab.ticks > 1):
            assert not control.wait_for(lambda: control.state != "running", 0.002), (control.summary, control.error)
        print(os.getpid(), flush=True)
        session.thread.join()
    os.wait()
    print("dead", flush=True)
"""


@pytest.mark.slow
def test_100_kills_while_checkpointing_always_leave_a_sound_checkpoint(tmp_path):
    command = [sys.executable, "-c", WRITER.format(tests=str(HERE), folder=str(tmp_path))]
    chance, runs, mid_write, step = random.Random(0), tmp_path / "train_runs", 0, 0
    with started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as parent:
        for _ in range(100):
            parent.stdin.write("\n")
            child = int(parent.stdout.readline())
            time.sleep(chance.uniform(0, 0.04))
            os.kill(child, signal.SIGKILL)
            assert parent.stdout.readline() == "dead\n"
            mid_write += bool(list(runs.rglob("*.partial")))
            loaded = [ik.load(path) for path in sorted(runs.rglob("*.pt"))]
            assert all(set(one["variables"]["extra"].tolist()) == {one["step"]} for one in loaded)
            assert step <= (step := loaded[-1]["step"])
    assert mid_write > 3
    Lab(tmp_path, SETUP + "extra = torch.zeros(200_000)").train(
        loop(extra="extra += 1"), resume=True, stop_at=1, keep=1
    )
    assert (len(list(runs.rglob("*.pt"))), list(runs.rglob("*.partial"))) == (1, [])


@pytest.mark.slow
def test_two_processes_cannot_write_to_one_run_and_a_dead_ones_lock_frees_itself(tmp_path):
    folder = tmp_path / "train_runs/notebook/job"
    code = (
        f"from interruptible_kernel._store.attempts import *; RunFolder(Path({str(folder)!r})).acquire(); "
        "print(); input()"
    )
    with started([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(ik.TrainingError, match=f"process {other.pid}"):
            Lab(tmp_path, SETUP).train(loop(1))
        other.kill()
    assert Lab(tmp_path, SETUP).train(loop(1)).control.state == "finished"


def test_nan_weights_never_push_out_the_last_finite_checkpoint(tmp_path):
    lab = Lab(tmp_path, SETUP)
    lab.plan = {tick: lambda: lab.session.saver.wait() for tick in range(20)}
    lab.plan[6] = lambda: lab["model"][4].bias.data.fill_(float("nan"))
    lab.train(loop(2), every=Every(2, None), keep=2)
    assert names(tmp_path) == ["1:10", "1:12", "1:4"]


def test_over_the_budget_the_latest_attempts_and_the_furthest_are_kept_and_other_files_are_never_deleted(tmp_path):
    lab = Lab(tmp_path, SETUP)
    for stop_at in (9, 2, 3, 4, 5, 6):
        lab.train(loop(2, "loss = None"), stop_at=stop_at, every=Every(4, None), disk_budget=1, track=("none",))
        (lab.session.control.checkpoint.path.parent / "step-000001.pt").write_text("mine")
    assert "An unfinished attempt (step 5) is on disk" in lab.said
    assert names(tmp_path) == ["1:1", "1:9", "2:1", "3:1", "3:3", "4:1", "4:4", "5:1", "5:5", "6:1", "6:4", "6:6"]
    assert (tmp_path / "train_runs/.gitignore").read_text() == "*\n"


def test_a_moved_project_with_a_renamed_notebook_resumes_and_a_copy_does_not(tmp_path):
    def train(folder, name, **options):
        lab = Lab(tmp_path / folder, SETUP)
        (lab.folder / f"{name}.ipynb").touch()
        lab.train(loop(2), notebook=name, notebook_file=str(lab.folder / f"{name}.ipynb"), **options)
        return lab

    train("old", "first", stop_at=8)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    assert "add `--from train_runs/first/job/attempt-001`" in train("old", "copy", resume=True).said
    (tmp_path / "new/first.ipynb").unlink()
    renamed = train("new", "second", resume=True)
    assert (renamed.ticks, renamed.session.metrics()["step"]) == (4, list(range(1, 13)))


def test_from_starts_a_new_attempt_and_leaves_the_old_one(saved, tmp_path):
    lab = Lab(tmp_path, SETUP)
    lab.train(loop(2, "history = [loss]"), source=saved.with_name("step-000004.pt"))
    assert (lab.ticks, names(tmp_path)) == (8, ["1:4", "1:8", "2:12"])


def test_a_slow_disk_delays_checkpoints_and_not_training(tmp_path, monkeypatch):
    lab, sync = Lab(tmp_path, SETUP), os.fsync
    lab.plan[1] = lambda: monkeypatch.setattr(
        os, "fsync", lambda file: (wait_until(lambda: lab.ticks == 12), sync(file))
    )
    lab.train(loop(2), every=Every(2, None), keep=9)
    assert "disk is slower" in lab.said
    assert names(tmp_path) == ["1:12", "1:2"]


def test_a_stop_after_a_failed_save_tries_again(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(28, "No space left on device")

    lab, sync = Lab(tmp_path, SETUP), os.fsync
    lab.plan[3] = lambda: (monkeypatch.setattr(os, "fsync", refuse), lab.session.pause())
    session = lab.start(loop(2))
    assert session.control.wait_for(lambda: session.control.state == "paused", 120)
    assert ("No space left" in session.control.summary, session.control.checkpoint) == (True, None)
    monkeypatch.setattr(os, "fsync", sync)
    session.stop()
    session.thread.join()
    assert ik.load(session.control.checkpoint.path)["step"] == 3
