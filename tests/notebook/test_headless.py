"""`python -m interruptible_kernel`, alone and under torchrun."""

import contextlib
import json
import os
import re
import signal
import socket
import sys

import pytest
import rank_programs as ranks
from commands import COMMAND, notebook, outcome, running
from kernel import SETUP, TICK, loop, wait_until
from lab import PRELUDE, Case, undisturbed

import interruptible_kernel as ik
from interruptible_kernel._notebook.cli.ipynb import code_cells

START = [PRELUDE, TICK, "%load_ext interruptible_kernel"]


def until_ticks(folder, count):
    wait_until(lambda: (folder / "ticks").exists() and (folder / "ticks").stat().st_size >= count, "steps")


@pytest.mark.core
def test_a_run_moves_from_the_notebook_to_the_command_line_and_back(kernel, tmp_path):
    setup = SETUP + "loader = DataLoader(train_set, 16, shuffle=True, num_workers=1)"
    expected, total = undisturbed(Case("", setup, loop(4), "model, opt"), tmp_path / "plain")
    os.chdir(tmp_path)
    cell, file = f"%%train job --background\n{loop(4)}", tmp_path / "my work.ipynb"
    file.write_text(json.dumps(notebook(*START, setup, cell, "open('after', 'w')")))
    kernel.must(f"torch.manual_seed(0)\n{setup}\n__session__ = {str(file)!r}")
    kernel.dawdle_until_resumed()
    kernel.must(cell)
    kernel.until_ticks(2)
    kernel.must("%train stop")
    for seed, number in enumerate((signal.SIGTERM, signal.SIGINT), 1):
        with running(*COMMAND, file, "--resume", seed=seed) as process:
            until_ticks(tmp_path, kernel.ticks + 3)
            os.killpg(process.pid, number)  # the loader's workers too, as a scheduler does
            code, said = outcome(process)
        assert (code, ": exact." in said, "work.ipynb' --resume`" in said) == (75, True, True), said
    kernel.must(setup)
    assert ": exact." in kernel.must(f"%%train job --resume\n{loop(4)}")
    assert (kernel.value("digest((model, opt))"), kernel.ticks, os.path.exists("after")) == (expected, total, False)


def test_two_torchrun_nodes_equal_two_undisturbed_ranks_after_a_sigterm_to_one(kernel, tmp_path):
    expected = ranks.undisturbed(kernel, 2, ranks.cell())
    cells = *START, ranks.SETUP, f"%%train --nproc 2 --every 0.5s\n{ranks.cell()}", f"print('result', {ranks.RESULT})"
    (tmp_path / "job.ipynb").write_text(json.dumps(notebook(*cells)))

    @contextlib.contextmanager
    def nodes(seed):
        # The store is the test's own, so that it listens on loopback alone. torchrun's would listen everywhere.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = f"""
import socket, sys, torch.distributed.run
if "--node-rank=0" in sys.argv:
    server = socket.create_server(("127.0.0.1", {port})).detach()
    store = torch.distributed.TCPStore("127.0.0.1", {port}, None, True, wait_for_workers=False,
                                       multi_tenant=True, master_listen_fd=server)
torch.distributed.run.main()"""
        command = sys.executable, "-c", torchrun, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"
        rest = "-m", "interruptible_kernel", "job.ipynb", "--resume"
        with (
            running(*command, "--node-rank=0", *rest, seed=seed) as first,
            running(*command, "--node-rank=1", *rest, seed=seed) as second,
        ):
            yield first, second

    (tmp_path / "slow").touch()
    with nodes(0) as (first, second):
        until_ticks(tmp_path, 15)
        assert list(tmp_path.glob("train_runs/job/train/*/step-*.pt")), "no checkpoint by time"
        second.terminate()
        code, said = outcome(first)
        assert (code != 0, "Stopped at epoch 2/3" in said, "75" in said, outcome(second)[0] != 0) == (True,) * 4, said
    (tmp_path / "slow").unlink()
    with nodes(1) as (first, second):
        code, said = outcome(first)
        assert (code, outcome(second)[0], ": exact." in said) == (0, 0, True), said
    assert (f"result {expected[0]}" in said, kernel.ticks) == (True, expected[1])


@pytest.mark.slow
def test_exit_codes(tmp_path):
    def run(*cells):
        (tmp_path / "job.ipynb").write_text(json.dumps(notebook(*cells)))
        return running(*COMMAND, "job.ipynb")

    with run("%cd .\n!echo from a shell", "1 + 1") as process:
        code, said = outcome(process)
    assert (code, "from a shell" in said) == (0, True)
    with run("1 / 0", "open('after', 'w')") as process:
        code, said = outcome(process)
    assert (code, "ZeroDivisionError" in said, "Cell 1 failed" in said, os.path.exists("after")) == (
        1,
        True,
        True,
        False,
    )
    with run("import time; print('waiting'); time.sleep(1000)") as process:
        assert process.stdout.readline() == "waiting\n"
        process.terminate()
        assert outcome(process)[0] == 75
    with run("total = 0", *["%%train\nfor _ in range(2): total += 1"] * 2, "print('total', total)") as process:
        assert "total 4" in outcome(process)[1]
    with running(*COMMAND, "job.ipynb", "--resume") as process:
        code, said = outcome(process)
    assert (code, "total 4" in said, re.findall(r"attempt-\d+(?=/.*\nTo train more)", said)) == (
        0,
        True,
        ["attempt-001", "attempt-002"],
    )
    with running(*COMMAND, "absent.ipynb") as process:
        assert outcome(process) == (2, "Cannot read absent.ipynb: No such file or directory.\n")


@pytest.mark.slow
def test_resume_skips_finished_cells_and_never_takes_a_stale_result(tmp_path):
    first = "%%train first --isolate\nfor step in range(3): total = step + int(os.environ['CASE_SEED'])"
    cells = (
        "import os\n" + "%reload_ext interruptible_kernel\n" * 2,
        first,
        "%%train second\nfor _ in range(2): total *= 10",
        "print('total', total)",
    )
    (tmp_path / "job.ipynb").write_text(json.dumps(notebook(*cells)))
    with running(*COMMAND, "job.ipynb") as process:
        assert "total 200" in outcome(process)[1]
    with running(*COMMAND, "job.ipynb", "--resume", seed=5) as process:
        said = outcome(process)[1]
        assert (said.count("nothing was trained"), "total 200" in said) == (2, True), said
    (tmp_path / "train_runs/job/first").rename(tmp_path / "gone")
    with running(*COMMAND, "job.ipynb", "--resume", seed=5) as process:
        assert "total 700" in outcome(process)[1]


COLAB = {"nbformat": 4, "nbformat_minor": 0, "metadata": {"colab": {"provenance": []}, "accelerator": "GPU"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("rest", [{}, COLAB], ids=["no metadata", "Colab"])
def test_notebooks_as_people_save_them(tmp_path, encoding, rest):
    content = notebook("%%train\r\nfor é in x:\r\n  pass", " ", **rest)
    content["cells"] += [{"cell_type": "markdown", "source": "# Title"}, {"cell_type": "code", "source": "a\nb"}]
    (path := tmp_path / "saved.ipynb").write_text(
        json.dumps(content, indent=1, ensure_ascii=False), encoding, newline="\r\n"
    )
    assert code_cells(path) == {1: "%%train\nfor é in x:\n  pass", 4: "a\nb"}


@pytest.mark.parametrize(
    ("content", "refusal"),
    [
        ("print(1)", "not JSON"),
        ('{"cells": [', "not JSON"),
        ("[]", "no list of cells"),
        ('{"worksheets": []}', "old notebook format"),
        (notebook(), "no code"),
        (notebook("x <- 1", metadata={"kernelspec": {"language": "R"}}), "in R"),
        ({"cells": [{"cell_type": "code", "source": 3}]}, "Cell 1 .* not text"),
        ({"cells": [{"source": "x"}]}, "Cell 1 .* damaged"),
    ],
)
def test_anything_else_gets_a_clear_error(tmp_path, content, refusal):
    (path := tmp_path / "odd.ipynb").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ik.TrainingError, match=refusal):
        code_cells(path)
