"""A function that is changed during a pause is used from its next call, and a run can still stop inside it."""

import os

import pytest
from kernel import SETUP
from lab import Lab, assert_exact

from interruptible_kernel._control import runs

pytestmark = pytest.mark.core

MODULE = """import torch
def evaluate(net, notes):
    notes.append("first")
class Trainer:
    def epoch(self, net, optimizer, batches, tick, notes):
        for x, y in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(net(x), y)
            loss.backward()
            tick()
            optimizer.step()
        notes.append("old")
def shifted(net, batches):
    with torch.no_grad():
        return [net(x).sum().item() for x, y in batches]
"""
EDITED = MODULE.replace('"old"', '\n"new"').replace('"first")', '"second")\n    return net')
CELL = """for epoch in range(4):
    trainer.epoch(model, opt, loader, count, notes)
    helpers.evaluate(model, notes)
    helpers.shifted(model, loader)
"""
IMPORT = """import helpers
import interruptible_kernel as ik
trainer, notes, counted = helpers.Trainer(), [], []
def count():
    counted.append(1)
    if len(counted) in (2, 15):
        ik.get()._runner.pause()
"""


def write(path, text):
    """With a later time, which a reload needs to see, whatever the clock's resolution."""
    later = (path.stat().st_mtime if path.exists() else 0) + 2
    path.write_text(text)
    os.utime(path, (later, later))


def pause_at(lab, tick):
    lab.plan[tick] = lambda: runs.current.session.pause()


def test_a_function_that_gains_a_loop_in_another_cell(tmp_path):
    outer = "def each_step():\n    return check()\n"
    looping = "def check():\n    with torch.no_grad():\n        for x, y in loader:\n            model(x), tick()\n"
    cell = "for x, y in loader:\n    learn(model, opt, x, y)\n    each_step()\n"
    lab = Lab(tmp_path, SETUP, outer, "def check():\n    pass")
    pause_at(lab, 2)
    session = lab.train(cell)
    lab.run(looping)
    lab.plan[5] = lambda: runs.current.session.stop()  # in the second batch of the first evaluation
    session.resume()
    lab.wait()
    assert lab.ticks == 5


def test_a_reloaded_module_whose_edit_is_only_indentation(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    text = "def note(notes, n):\n    if n < 0:\n        n = 0\n        notes.append(n)\n    return notes\n"
    write(tmp_path / "indented.py", text)
    lab = Lab(tmp_path, SETUP, "import importlib, indented\nnotes = []")
    pause_at(lab, 8)
    session = lab.train(
        "for n in range(3):\n    for x, y in loader:\n        learn(model, opt, x, y)\n    indented.note(notes, n)"
    )
    write(tmp_path / "indented.py", text.replace("        notes", "    notes"))
    lab.run("importlib.reload(indented)")
    session.resume()
    lab.wait()
    assert lab["notes"] == [1, 2]


def test_autoreload_and_then_a_restart(kernel, tmp_path, monkeypatch):
    write(tmp_path / "helpers.py", MODULE)
    kernel.must(
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n%load_ext IPython.extensions.autoreload\n%autoreload 2"
    )
    try:
        kernel.must(IMPORT)
        requests = [kernel.run(f"%%train job --background\n{CELL}")]
        kernel.until_state("paused")
        write(tmp_path / "helpers.py", EDITED)
        requests.append(kernel.run("%train resume --background"))
        kernel.until(lambda: kernel.value("len(counted) >= 15"))
        kernel.until_state("paused")
        assert kernel.value("notes, len(ik.get().metrics['loss'])") == (["old", "second", "new", "second"], 15)
        kernel.must("%train stop")
        assert "cannot be seen" not in "".join(request.text for request in requests)
    finally:
        kernel.must("%autoreload 0\nsys.path.pop(0); del sys.modules['helpers']")
    monkeypatch.syspath_prepend(tmp_path)
    lab = Lab(tmp_path, SETUP, IMPORT)
    try:
        lab.train(CELL, resume=True)
    finally:
        lab.run("import sys; del sys.modules['helpers']")
    assert lab["len(counted), notes[4:]"] == (24, ["new", "second"] * 2)
    assert_exact(lab)
