"""The best checkpoint, checkpoints by epoch, and a rewind, above a framework's unchanged `fit`."""

import importlib.util

import pytest
from conftest import require
from lab import Lab, assert_exact
from test_frameworks import CASES

import interruptible_kernel as ik
from interruptible_kernel._control.goal import Goal
from interruptible_kernel._control.options import KEEP_ALL, parse_every

pytestmark = pytest.mark.frameworks
FIGURES = {
    "fastai_fine_tune": "valid_loss",
    "lightning_with": "val_loss",
    "transformers_with": "eval_loss",
    "keras_with": "val_loss",
}


@pytest.mark.parametrize("goes_down", [True, False], ids=["min", "max"])
@pytest.mark.parametrize(("name", "metric"), FIGURES.items())
def test_the_best_is_at_its_figures_step_and_a_rewind_to_it_ends_on_the_same_bits(name, metric, goes_down, tmp_path):
    require(importlib.util.find_spec(name.partition("_")[0]), name)
    case = next(case for case in CASES if case.name.startswith(name))
    Lab("warm-up", case.setup)
    lab = Lab(tmp_path, case.setup)
    session = lab.train(case.cell, best=Goal(metric, goes_down), every=parse_every("1epoch"), keep=KEEP_ALL)
    best, table, weights = session.control.best, session.metrics(), lab.digest(case.result.split(",")[0])
    figures = {step: value for step, value in zip(table["step"], table[metric], strict=True) if value == value}
    assert (best.step, best.value) == (min if goes_down else max)(figures.items(), key=lambda pair: pair[1])
    assert session.control.warnings == []
    assert {ik.load(path)["step"] for path in best.path.parent.glob("*.pt")} >= {*list(figures)[1:]}
    if best.step == max(figures) and name.startswith(("keras", "transf")):
        saved, last = (ik.load(path)["objects"] for path in (best.path, session.control.checkpoint.path))
        assert lab["digest"](saved["model"]) != lab["digest"](last["model"])  # its callbacks have loaded others
        return
    lab.train(case.cell, source=best.path)
    assert_exact(lab)
    assert lab.digest(case.result.split(",")[0]) == weights
