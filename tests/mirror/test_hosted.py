"""Colab and Kaggle, simulated: the warning, notebooks with no file, and a run's folder on Drive."""

import os

import pytest
from kernel import SETUP, loop
from lab import Lab

from interruptible_kernel._attempts import owners
from interruptible_kernel._control.options import Options
from interruptible_kernel._health import crashes
from interruptible_kernel._health.resources import Meter
from interruptible_kernel._metrics.history import MetricHistory
from interruptible_kernel._notebook import hosted
from interruptible_kernel._store.attempts import Attempt
from interruptible_kernel._store.manifest import CellFacts, Manifest

# The calls that Colab's `output.clear()` and `!ls` make.
COLAB = """
import sys, types, zmq
sys.modules["google.colab"] = types.ModuleType("google.colab")
def clear():
    kernel = get_ipython().kernel
    publisher = kernel.shell.display_pub
    content = {"wait": False, "output_tags": ()}
    kernel.session.send(publisher.pub_socket, "clear_output", content, parent=publisher.parent_header)
def poll_input():
    kernel = get_ipython().kernel
    return kernel.session.recv(kernel.stdin_socket, zmq.NOBLOCK)
%reload_ext interruptible_kernel
"""


@pytest.mark.parametrize(
    ("variable", "folder", "mirror", "advice"),
    [
        ("COLAB_RELEASE_TAG", "train_runs", "", "drive.mount"),
        ("KAGGLE_KERNEL_RUN_TYPE", "train_runs", "", "Persistence"),
        ("COLAB_RELEASE_TAG", "MyDrive/train_runs", "", None),
        ("COLAB_RELEASE_TAG", "train_runs", "s3://bucket", None),
        ("ELSEWHERE", "train_runs", "", None),
    ],
)
def test_the_warning_is_for_a_folder_that_will_not_last(monkeypatch, tmp_path, variable, folder, mirror, advice):
    monkeypatch.setenv(variable, "1")
    text = hosted.warning(Options(folder=tmp_path / folder, mirror=mirror))
    assert advice in text if advice else text == ""


@pytest.mark.core
def test_on_colab_it_warns_once_files_runs_by_id_and_keeps_the_panel(kernel):
    kernel.must(COLAB + "__session__ = '/fileId=1Ab-c'")
    try:
        for flags, warnings in (("", 1), ("--isolate", 0)):
            request = kernel.run(f"%%train {flags}\n{loop(1)}poll_input()\nprint('to be cleared')\nclear()")
            kinds = [message["msg_type"] for message in request.messages]
            assert (request.status, request.text.count("will not last")) == ("ok", warnings), request.text
            assert "display_data" in kinds[kinds.index("clear_output") :]
    finally:
        kernel.must("del sys.modules['google.colab'], __session__")
    assert (kernel.folder / "train_runs/colab-1Ab-c/train/attempt-002").is_dir()


@pytest.mark.parametrize(
    ("set_up", "is_the_same"),
    [
        (SETUP.replace("16", "32").replace("Adam", "SGD"), True),
        ("model = resnet()\nloader = DataLoader(cifar, 16)\nopt = torch.optim.Adam(model.parameters())", False),
    ],
)
def test_notebooks_with_no_file_are_told_apart_by_their_set_up(tmp_path, set_up, is_the_same):
    facts = CellFacts("owner", set_up_lines=" ".join(owners.line_digests([SETUP])))
    attempt = Attempt(tmp_path / "attempt-001", Manifest(0.0, "cell", "", [], facts))
    evidence = owners.Evidence(CellFacts(resumes=True), "cell", False, lines=owners.line_digests([set_up]))
    assert owners.candidates(evidence, [attempt])[1] == ["owner"] * is_the_same


def test_another_notebook_with_the_same_training_cell_starts_afresh(kernel):
    cell = "%%train --resume\nfor step in range(3):\n    fit(net, batch)"
    kernel.must("net, batch = mlp(), X\ndef fit(net, batch):\n    tick(); net(batch).sum().backward()")
    kernel.must(cell)
    kernel.reset(kernel.folder)
    kernel.must("net = mlp()\nbatch = -X\ndef fit(model, x):\n    tick()\n    model(x).mean().backward()")
    assert ("starts from the beginning" in kernel.must(cell), kernel.ticks) == (True, 6)


def test_a_copy_of_a_notebook_with_other_data_does_not_take_over_the_run(kernel):
    cell = "%%train --resume\n" + loop(1)
    kernel.must(cell, cell_id="original")
    kernel.reset(kernel.folder)
    kernel.must(SETUP.replace("train_set", "val_set"))
    assert "not clear which attempt is this cell's" in kernel.run(cell, cell_id="copy").text
    kernel.must(cell.replace(" --resume", ""), cell_id="copy")
    kernel.reset(kernel.folder)
    assert "had finished at step 6" in kernel.must(cell, cell_id="original")


def test_on_drive_figures_and_the_crash_record_wait_for_a_checkpoint(tmp_path):
    (drive := tmp_path / "MyDrive").mkdir()
    history, recorder = MetricHistory(), crashes.Recorder(drive, {}, 0, pause=1000)
    history.write_to(drive / "metrics.csv")
    for step in (1, 2):
        history.queue.append((step, "loss", 0.5))
        history.drain()
        recorder.step[0] = step
        recorder.note(Meter().read(()), "")
    assert ((drive / "metrics.csv").read_text().count("\n"), crashes.step_in(recorder.folder)) == (1, 1)
    history.record()
    recorder.note_state("running", "step 2", "")
    assert ((drive / "metrics.csv").read_text().count("\n"), crashes.step_in(recorder.folder)) == (3, 2)
    recorder.close()
    assert (os.listdir(drive), recorder.probe_folder.exists()) == (["metrics.csv"], False)


def test_a_run_on_drive_keeps_all_its_figures(tmp_path):
    for stop_at in (7, None):
        lab = Lab(tmp_path / "MyDrive", SETUP)
        lab.train(loop(2), stop_at=stop_at, resume=True)
    rows = (lab.folder / "train_runs/notebook/job/attempt-001/metrics.csv").read_text()
    assert (rows.count(",loss,"), lab.verdict) == (12, "exact")
