"""A worker that is slow to start is neither a hang nor a lost batch; and the doctor knows what it can examine."""

import itertools
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from kernel import SETUP, loop, wait_until
from lab import Lab

from interruptible_kernel._errors import BadInput
from interruptible_kernel._health import doctor
from interruptible_kernel._notebook.magics import doctor_output
from interruptible_kernel._session import stalls

GATED = """
def wait_at_the_gate(worker):
    open("held", "w").close()
    while not os.path.exists("open"):
        time.sleep(0.01)
loader = DataLoader(train_set, 48, num_workers=1, worker_init_fn=wait_at_the_gate, multiprocessing_context="fork")
"""


@pytest.mark.slow
def test_a_starting_worker_raises_no_alarm_until_it_is_overdue(tmp_path, monkeypatch):
    checks, check = itertools.count(), stalls.StallDetector.check
    monkeypatch.setattr(stalls.StallDetector, "check", lambda self: (check(self), done.append(next(checks))))
    monkeypatch.setattr(stalls, "_FIRST_BATCH_WITHIN", 0)
    lab, done = Lab(tmp_path, SETUP, GATED), []
    lab.start(loop(1), stall=0.01)
    wait_until(Path("held").exists)
    done.clear()
    wait_until(lambda: len(done) >= 3)
    assert "No step has ended" not in lab.said
    monkeypatch.setattr(stalls, "_WORKERS_START_WITHIN", 0)
    wait_until(lambda: "No step has ended" in lab.said)
    assert [
        part for part in ("is still starting", "in wait_at_the_gate()", "slow to start") if part not in lab.said
    ] == []
    Path("open").touch()
    assert lab.wait().control.step == 2


@pytest.mark.slow
def test_the_doctor_waits_for_a_starting_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor.data_checks, "_TRIAL_SECONDS", 0)
    looks = itertools.count()

    def show(label, done, total):
        if Path("held").exists() and not Path("open").exists():
            is_enough = next(looks) == 3
            monkeypatch.setattr(doctor, "HANG_AFTER", 120 if is_enough else 0)
            if is_enough:
                Path("open").touch()

    assert "fine too" in doctor.Doctor("loader", Lab(tmp_path, GATED)["loader"], show).examine()


@pytest.mark.parametrize(
    "subject",
    [torch.nn.Sequential(torch.nn.Linear(2, 2)), pd.DataFrame({"a": [1]}), torch.utils.data.TensorDataset, {0: 1}],
    ids=["a model", "a table", "a class", "a dict"],
)
def test_the_doctor_refuses_what_is_not_data_and_names_a_loader(subject):
    with pytest.raises(BadInput, match=re.escape("not a loader or a dataset. Try `%train doctor batches`")):
        doctor_output.examine("subject", {"subject": subject, "batches": torch.utils.data.DataLoader([1])})


def test_the_doctor_refuses_a_dataset_with_no_length():
    with pytest.raises(BadInput, match="cannot be counted"):
        doctor_output.examine("subject", {"subject": torch.utils.data.Dataset()})
