"""Every notebook runs from top to bottom under nbconvert, with text and pictures in place of widgets."""

import os
import subprocess
import sys

import nbformat
import pytest
from kernel import without_ports
from lab import HERE

SAYS = {
    "quickstart": ["Finished 3,600 steps", "val_acc"],
    "gan": ["Finished 725 steps", "loss_g"],
    "rewind": [
        "Diverged",
        "The last good checkpoint",
        ": exact.",
        "Finished 400 steps",
        "the very weights",
        "attempt-2",
    ],
    "restart": ["bit for bit"],
    "typo": ["nothing is lost", "val_ac'", ": exact.", "Finished 150 steps", "The same weights"],
    "troubleshooting": ["loading item 137", "137.npy", ": exact.", "No step has ended", "Finished 20 steps"],
    "distilgpt2": ["Stopped at epoch 1/1, batch 9/20", ": exact.", "Finished 20 steps"],
}


@pytest.mark.kernel
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=[pytest.mark.frameworks] * ("gpt" in path.stem))
        for path in sorted(HERE.parent.glob("notebooks/*.ipynb"))
    ],
)
def test_notebook(name, tmp_path):
    copy = tmp_path / f"{name}.ipynb"
    copy.write_bytes((HERE.parent / "notebooks" / copy.name).read_bytes())
    env = {**os.environ, "OMP_NUM_THREADS": "1", "JUPYTER_PREFER_ENV_PATH": "1"}
    env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + env["PATH"]
    command = [sys.executable, "-m", "nbconvert", "--execute", "--inplace", "--ExecutePreprocessor.iopub_timeout=60"]
    with without_ports() as options:
        done = subprocess.run([*command, *options, copy], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    cells = nbformat.read(copy, 4).cells
    outputs = str([cell.get("outputs") for cell in cells])
    assert [text for text in SAYS[name] if text not in outputs] == []
    assert "<svg" in outputs
    assert "widget-view" not in str([cell.outputs for cell in cells if cell.source.startswith("%")])
