"""The doctor where it cannot fork: on Windows and macOS, and beside an accelerator that has started."""

import multiprocessing
import os
import re

import pytest
from lab import Lab

from interruptible_kernel._errors import BadInput
from interruptible_kernel._health import data_checks
from interruptible_kernel._notebook.magics import doctor_output

pytestmark = pytest.mark.slow

ROWS = """
def scaled(index):
    return X[index] / (index != BAD)
class Rows(Dataset):
    def __len__(self):
        return 12
    def __getitem__(self, index):
        return scaled(index)
"""


@pytest.fixture
def _no_fork(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("it has forked"))


@pytest.mark.usefixtures("_no_fork")
def test_beside_a_started_gpu_it_spawns_and_takes_the_notebooks_dataset(tmp_path, capsys):
    doctor_output.examine("Rows()", Lab(tmp_path, ROWS, "BAD = 5").namespace)
    assert "1 bad item among 12 read:\n  - item 5: holds NaN" in capsys.readouterr().out
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize(
    ("setup", "expected"),
    [("rows.file = open('f', 'w')", "it holds what cannot"), ("BAD = open('f', 'w')", "it uses `BAD`, which holds")],
)
def test_what_cannot_be_sent_is_refused_by_name(tmp_path, setup, expected):
    lab = Lab(tmp_path, ROWS, "rows, BAD = Rows(), 5", setup)
    with pytest.raises(BadInput, match=re.escape(f"cannot send `rows` to another process: {expected}")):
        doctor_output.examine("rows", lab.namespace, "spawn")


def test_it_tries_workers_as_the_notebook_would_start_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(data_checks, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr("interruptible_kernel._health.doctor.start_method", lambda loader: "spawn")
    doctor_output.examine("DataLoader(Rows(), 4, num_workers=1)", Lab(tmp_path, ROWS, "BAD = None").namespace)
    said = capsys.readouterr().out
    cures = re.findall(r"^  - `(.*?)`", said, re.M)
    assert ("defined in the notebook" in said, cures) == (True, ['multiprocessing_context="fork"', "num_workers=0"]), (
        said
    )
