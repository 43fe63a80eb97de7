"""The best checkpoint holds the very weights that were evaluated, wherever the loop evaluates them."""

import pytest
import torch
from kernel import SETUP
from lab import Lab, assert_exact

from interruptible_kernel._control.goal import Goal, goal_of, is_validation
from interruptible_kernel._control.options import Every
from interruptible_kernel._steering import best as best_module

pytestmark = pytest.mark.core

# The third evaluation is the best. Each one notes the weights that it saw.
EVALUATE = """
import interruptible_kernel as ik
seen = []
def evaluate():
    model.eval()
    with torch.no_grad():
        for x, y in DataLoader(val_set, 16):
            model(x)
    model.train()
    seen.append(digest(model))
    return [5.0, 3.0, 1.0, 2.0, 4.0, 6.0, 7.0][len(seen) - 1]
"""
EPOCH = "    for x, y in loader:\n        loss = learn(model, opt, x, y)\n"
STEP = "    loss = learn(model, opt, X[step::4], Y[step::4])\n"
LOOPS = {
    "after the epoch": f"for epoch in range(5):\n{EPOCH}    val_loss = evaluate()\n",
    "before the epoch": f"for epoch in range(5):\n    val_loss = evaluate()\n{EPOCH}",
    "the last epoch": f"for epoch in range(3):\n{EPOCH}    val_loss = evaluate()\n",
    "and the weights change afterwards": f"for epoch in range(3):\n{EPOCH}    val_loss = evaluate()\nmodel[0].weight.data.zero_()",  # noqa: E501
    "at a break": f"for epoch in range(5):\n{EPOCH}    val_loss = evaluate()\n    if val_loss < 2:\n        break\nmodel[0].weight.data.zero_()",  # noqa: E501
    "a sum that is reset": f"for epoch in range(5):\n    val_loss = 0\n{EPOCH}    val_loss += evaluate()\n",
    "in a history": f"history = {{'val_loss': []}}\nfor epoch in range(5):\n{EPOCH}    history['val_loss'].append(evaluate())\n",  # noqa: E501
    "logged": f"for epoch in range(5):\n{EPOCH}    ik.log(val_loss=evaluate())\n",
    "after some steps": f"for step in range(15):\n{STEP}    if step % 3 == 0:\n        val_loss = evaluate()\n",
    "before some steps": f"for step in range(15):\n    if step % 3 == 0:\n        val_loss = evaluate()\n{STEP}",
    "logged before some steps": f"for step in range(15):\n    if step % 3 == 0:\n        ik.log(val_loss=evaluate())\n{STEP}",  # noqa: E501
    "after each step": f"for step in range(5):\n{STEP}    val_loss = evaluate()\n",
    "before each step": f"for step in range(5):\n    val_loss = evaluate()\n{STEP}",
    "in a function": f"def fit():\n  for epoch in range(5):\n{EPOCH}    val_loss = evaluate()\nfit()",
}
GOAL = Goal("val_loss", goes_down=True)


def weights_in(lab, path):
    return lab["digest"](torch.load(path, weights_only=True)["objects"]["model"])


@pytest.mark.parametrize("cell", LOOPS.values(), ids=LOOPS)
def test_it_holds_the_evaluated_weights_and_resumes_exactly(cell, tmp_path):
    plain = Lab(tmp_path / "plain", SETUP, EVALUATE, cell)
    expected, evaluated = plain.digest("model, opt, seen"), plain["seen"][2]
    lab = Lab(tmp_path, SETUP, EVALUATE)
    control = lab.train(cell, best=GOAL, keep=1).control
    assert (control.best.value, weights_in(lab, control.best.path), control.warnings) == (1.0, evaluated, [])
    assert lab.digest("model, opt, seen") == expected
    lab = Lab(tmp_path, SETUP, EVALUATE, seed=1)
    lab.train(cell, source=control.best.path)
    assert_exact(lab)
    assert lab.digest("model, opt, seen") == expected


@pytest.mark.parametrize("name", ["after the epoch", "before the epoch", "before some steps"])
def test_a_resume_without_the_flag_goes_on_keeping_it(name, tmp_path):
    lab = Lab(tmp_path, SETUP, EVALUATE)
    lab.train(LOOPS[name], best=GOAL, keep=1, stop_at=7 if "epoch" in name else 2)
    for life in range(1, 20):
        lab = Lab(tmp_path, SETUP, EVALUATE, seed=life)
        control = lab.train(LOOPS[name], resume=True, finds_best=True, keep=1, stop_at=4).control
        if control.state == "finished":
            break
    assert (control.best.value, weights_in(lab, control.best.path)) == (1.0, lab["seen"][2])


def test_the_validation_that_follows_a_finish_counts(tmp_path):
    lab = Lab(tmp_path, SETUP, EVALUATE)
    lab.plan[14] = lambda: lab.session.finish()
    best = lab.train(LOOPS["after the epoch"] + "model[0].weight.data.zero_()", best=GOAL).control.best
    assert (best.step, best.value, weights_in(lab, best.path)) == (14, 1.0, lab["seen"][2])


def test_in_a_loop_over_phases_only_the_validation_counts(tmp_path):
    cell = """
for epoch in range(4):
    for phase in ["train", "val"]:
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            if phase == "train":
                loss.backward()
                opt.step()
        epoch_loss = -epoch if phase == "train" else abs(epoch - 1)
"""
    session = Lab(tmp_path, SETUP).train(cell, best=Goal("epoch_loss", goes_down=True))
    assert (str(session.control.best), "train_epoch_loss" in session.metrics()) == ("epoch_loss 0 at step 12", True)


def test_by_default_it_is_the_first_validation_figure_unless_that_costs_too_much(tmp_path, monkeypatch):
    cell = LOOPS["after the epoch"] + "    test_acc = epoch\n"
    monkeypatch.setattr(best_module, "_MOST_COST", 1e9)
    lab = Lab(tmp_path / "cheap", SETUP, EVALUATE)
    status = lab.train(cell, finds_best=True).control.status()
    assert (str(status.best), weights_in(lab, status.best.path)) == ("val_loss 1 at step 18", lab["seen"][2])
    # It becomes too dear after the second evaluation, whose checkpoint must then not pass for the best.
    lab = Lab(tmp_path / "dear", SETUP, EVALUATE)
    lab.plan[13] = lambda: monkeypatch.setattr(best_module, "_MOST_COST", 0.0)
    status = lab.train(cell, finds_best=True).control.status()
    assert (status.best, status.warnings) == (None, ())
    assert "--best val_loss keeps it" in status.best_note


def test_a_training_figure_is_compared_by_its_mean_over_each_epoch(tmp_path):
    cell = f"for epoch in range(4):\n{EPOCH}        loss = [3, 1, 2, 4][epoch] - 9 * (epoch == 3 and len(seen) == 20)\n        seen.append(0)"  # noqa: E501
    lab = Lab(tmp_path, SETUP, "seen = []")
    assert str(lab.train(cell, best=Goal("loss", goes_down=True), every=Every(None, None)).control.best) == (
        "loss 1 at step 12"
    )
    assert "its mean over each epoch" in lab.said


@pytest.mark.parametrize(
    ("cell", "warning"),
    [
        (LOOPS["after the epoch"] + "    model[0].weight.data.mul_(0.5)\n", "changes the weights after it measures"),
        (
            "for step in range(5):\n    loss = model(X).sum()\n    val_loss = evaluate()\n    loss.backward()\n    opt.step()",  # noqa: E501
            "between a forward pass and its backward pass",
        ),
        (f"for epoch in range(2):\n{EPOCH}    val_acc = evaluate()", "It has `loss`, `lr` and `val_acc`"),
    ],
)
def test_what_cannot_be_kept_is_said_once(cell, warning, tmp_path):
    lab = Lab(tmp_path, SETUP, EVALUATE)
    lab.train(cell, best=GOAL)
    assert lab.said.count(warning) == 1


@pytest.mark.parametrize(
    ("name", "way", "validates"),
    [
        *[(name, "min", True) for name in ("val_loss", "eval/loss", "validError", "test_rmse", "vloss", "dev_wer")],
        *[(name, "max", True) for name in ("val_acc", "valid_f1", "test_r2", "eval_accuracy", "val_mAP", "val_top5")],
        *[("score", "max", False), ("accuracy", "max", False), ("value_loss", "min", False), ("max:gap", "max", False)],
        *[(name, None, False) for name in ("lr", "accumulation", "interval")],
    ],
)
def test_names(name, way, validates):
    assert (goal_of(name) and str(goal_of(name))[:3], is_validation(name)) == (way, validates)
