"""Each test types what a message says, word for word."""

import re
import textwrap

import pytest
from kernel import SETUP, loop

pytestmark = [pytest.mark.kernel, pytest.mark.core]

SEEDED = "torch.manual_seed(5)\nscores = []" + SETUP
EVALUATE = """
def evaluate():
    scores.append(torch.rand(1).item())
    scores.append(model(X).{}().item())
"""
CELL = loop(3).replace("        pass\n", "    evaluate()\n")


def quoted(text, start):
    return re.search(rf"`({re.escape(start)}[^`]*)`", text)[1]


def undisturbed(kernel):
    kernel.must(SEEDED + EVALUATE.format("sum") + CELL)
    expected = kernel.value("digest((model, opt, scores))")
    (kernel.folder / "ticks").unlink()
    kernel.must(SEEDED)
    return expected, 18, "exact"


def outcome(kernel):
    return kernel.value("digest((model, opt, scores))"), kernel.ticks, kernel.value("ik.get().verdict")


@pytest.mark.parametrize("flags", ["", "--isolate"])
def test_a_fix_to_the_cell(kernel, flags):
    expected = undisturbed(kernel)
    said = kernel.fails(f"%%train job {flags} --dir 'my runs' --every 5\n" + CELL.replace("evaluate", "evaluat"))
    line = quoted(said, "%%train")
    assert "--every 5" in line
    kernel.must(f"{line}\n{CELL}")
    assert outcome(kernel) == expected


@pytest.mark.parametrize("where", ["above", "in the cell"])
def test_a_fix_to_a_helper(kernel, where):
    expected, wrong = undisturbed(kernel), EVALUATE.format("summ")
    kernel.must(wrong)
    said = kernel.fails("%%train\n" + wrong * (where == "in the cell") + CELL)
    kernel.must(EVALUATE.format("sum"))
    kernel.must(quoted(said, "%train resume"))
    assert outcome(kernel) == expected


def test_a_fix_to_a_class_reaches_its_objects(kernel):
    expected = undisturbed(kernel)
    method = textwrap.indent(EVALUATE.replace("evaluate()", "__call__(self)"), "    ")
    kernel.must(f"class Scorer:{method.format('summ')}evaluate = Scorer()")
    said = kernel.fails("%%train\n" + CELL)
    kernel.must(f"class Scorer:{method.format('sum')}")
    kernel.must(quoted(said, "%train resume"))
    assert outcome(kernel) == expected


@pytest.mark.parametrize("reloading", ["pass", "importlib.reload(scoring)", "%autoreload 2"])
def test_a_fix_to_a_module(kernel, reloading):
    expected, module = undisturbed(kernel), kernel.folder / "scoring.py"
    text = "import torch\n@torch.no_grad()" + EVALUATE.replace("evaluate()", "evaluate(model, X, scores)")
    module.write_text(text.format("summ"))
    kernel.must("import importlib, sys; sys.modules.pop('scoring', None); importlib.invalidate_caches()")
    kernel.must("%load_ext IPython.extensions.autoreload\n%autoreload 2" if "%" in reloading else "pass")
    kernel.must("import scoring; from scoring import evaluate")
    try:
        said = kernel.fails("%%train\n" + CELL.replace("evaluate()", "evaluate(model, X, scores)"))
        module.write_text(text.format("sum"))
        kernel.must(reloading)
        assert "Reloaded `scoring`" in kernel.must(quoted(said, "%train resume")) or reloading != "pass"
    finally:
        kernel.must("%autoreload 0" if "%" in reloading else "pass")
    assert outcome(kernel) == expected


def test_a_fix_under_a_decorator_that_is_no_function(kernel):
    expected = undisturbed(kernel)
    decorated = "import functools\n@torch.no_grad()\n@functools.lru_cache(0)" + EVALUATE
    kernel.must(decorated.format("summ") + "callbacks = [evaluate]")
    said = kernel.fails("%%train\n" + CELL.replace("evaluate()", "callbacks[0]()"))
    kernel.must(decorated.format("sum"))
    kernel.must(quoted(said, "%train resume"))
    assert outcome(kernel) == expected


def test_half_a_step(kernel):
    cell = "n = 0\n" + loop(2, "n += 1; assert n != 9; opt.step()")
    said = kernel.fails("%%train --every 4\n" + cell)
    assert "step 8" in said
    weights, saved = kernel.value("digest(model)"), kernel.must(quoted(said, "%train save"))
    kernel.must(SETUP)
    assert "half a step" in kernel.must(quoted(saved, "%train load"))
    assert kernel.value("digest(model)") == weights
    assert "approximate" in kernel.must(f"%%train {quoted(saved, '--from')}\n{cell}")


def test_a_failure_with_no_checkpoint_offers_no_resume(kernel):
    said = kernel.fails("%%train\nn = 0\n" + loop(2, "n += 1; assert n != 3; opt.step()"))
    assert "resume" not in said
    assert "ik." not in said


def test_a_run_that_cannot_be_resumed_is_not_told_to(kernel):
    kernel.must("def steps():\n    while True:\n        for x, y in loader:\n            yield learn(model, opt, x, y)")
    kernel.must("%%train --background\nfor loss in steps():\n    pass")
    kernel.until_ticks()
    paused = kernel.must("%train pause")
    assert "--resume" not in paused
    kernel.must(quoted(paused, "%train resume") + " --background")
    stopped = kernel.must("%train stop")
    assert "Continue" not in stopped
    assert "Loaded step" in kernel.must(quoted(stopped, "%train load"))


def test_the_pause_button_offers_no_verb_that_would_queue(kernel):
    cell = kernel.start("%%train\n" + loop())
    kernel.until_ticks()
    kernel.click("Pause")
    assert "%train" not in cell.until_said("Press Resume").text
    kernel.click("Resume")
    kernel.until_ticks()
    kernel.click("Pause")
    kernel.until(lambda: cell.text.count("Press Resume") == 2)
    kernel.interrupt()
    assert (cell.status, kernel.value("str(ik.get().state)")) == ("error", "paused")
    kernel.must(quoted(cell.text, "%train resume") + " --background")
    kernel.until_ticks()


def test_a_stall_says_how_to_reach_its_verb(kernel):
    cell = kernel.start("%%train --stall 0.3s\n" + loop())
    kernel.until_ticks()
    with kernel.step_held_open():
        cell.until_said("press Background")
        kernel.click("Background")
        assert "Stopped" in kernel.must(quoted(cell.wait().text, "%train stop"))
