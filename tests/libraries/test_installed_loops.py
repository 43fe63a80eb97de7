"""Loops in an installed package. The real libraries are in tests/frameworks."""

import importlib
import shutil
import sys

import pytest
import torch
from lab import HERE, Case, Lab, assert_exact, undisturbed

from interruptible_kernel._errors import ResumeRefused
from interruptible_kernel._source import functions

pytestmark = pytest.mark.core
SETUP = """
import functools, importlib, coursekit
importlib.reload(coursekit)
model, train, valid = mlp(), DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 16)
opt = torch.optim.Adam(model.parameters())
ensemble = coursekit.Ensemble(mlp)

def objective(rate, epochs=1):
    net = mlp()
    sgd = torch.optim.SGD(net.parameters(), rate)
    for x, y in train:
        loss = learn(net, sgd, x, y)
    return loss

class Objective:
    def __call__(self, rate):
        return objective(rate)

def make_objective():
    return lambda rate: objective(rate)
"""
CELLS = {
    "a plain loop": ("coursekit.practise(model, train, 2, tick)", "model"),
    "its step in the user's loop": ("for x, y in train:\n    coursekit.step(model, opt, x, y, tick)", "model"),
    "its epoch and evaluation in the user's loop": (
        "scores = []\nfor _ in range(2):\n    coursekit.practise(model, train, 1, tick)\n"
        "    scores.append(coursekit.score(model, valid, tick))",
        "model, scores",
    ),
    "state in its module": ("coursekit.practise_on_the_shared_model(train, tick)", "coursekit.shared, coursekit.seen"),
    "a trainer made in the cell": (
        "trainer = coursekit.Trainer(model, tick)\ntrainer.fit(train, valid, epochs=3)",
        "model, trainer.history, [type(key).__name__ for key in trainer.history]",
    ),
    "a trainer for each fold": (
        "found = []\nfor fold in range(2):\n    trainer = coursekit.Trainer(mlp(), tick)\n"
        "    found.append(trainer.fit(train, valid, 1).history)",
        "trainer.net, found",
    ),
    "a trainer for each fold, after the user's own loop": (
        "for x, y in valid:\n    learn(model, opt, x, y)\nfor fold in range(2):\n"
        "    trainer = coursekit.Trainer(mlp(), tick)\n    trainer.fit(train, valid, 1)",
        "model, trainer.net",
    ),
    "members that a loop adds": ("ensemble = coursekit.Ensemble(mlp)\nensemble.boost(train, tick)", "ensemble"),
    "copies of the weights": ("ensemble.take_snapshots(train, tick)", "ensemble"),
    "a generator over a loader": ("coursekit.Engine(lambda x, y: learn(model, opt, x, y)).run(train, 7)", "model"),
    "a generator over a list": (
        "engine = coursekit.Engine(functools.partial(learn, model, opt))\nengine.run([*valid], 5)",
        "model",
    ),
    "long rollouts": ("agent = coursekit.Agent(model, tick, 3, 2)\nagent.learn(9)", "model, agent.memory"),
    "short rollouts": ("agent = coursekit.Agent(model, tick, 1, 1)\nagent.learn(6)", "model, agent.memory"),
    "a search": ("found = coursekit.minimise(objective, [0.1, 0.2])", "found"),
    "a search with a lambda": ("found = coursekit.minimise(lambda rate: objective(rate, 1), [0.1, 0.2])", "found"),
    "a search with an object": ("found = coursekit.minimise(Objective(), [0.1, 0.2])", "found"),
    "a search with a closure": ("found = coursekit.minimise(make_objective(), [0.1, 0.2])", "found"),
}


@pytest.fixture(autouse=True)
def _coursekit(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    shutil.copy(HERE / "libraries" / "coursekit.txt", folder / "coursekit.py")
    monkeypatch.syspath_prepend(folder)
    importlib.import_module("coursekit")
    yield
    del sys.modules["coursekit"]


@pytest.mark.parametrize("name", CELLS)
def test_stops_in_an_installed_loop_end_on_the_same_bits(name, tmp_path):
    cell, result = CELLS[name]
    expected, total = undisturbed(Case(name, SETUP, cell, result), tmp_path / "plain")
    lab, ticks, stops = Lab(tmp_path / "run", SETUP), 0, 0
    while lab.train(cell, stop_at=1 + stops % 2, resume=True).control.state != "finished":
        assert "No loop" not in lab.said
        stops += 1
        if stops % 3:  # otherwise it goes on in the same kernel
            ticks += lab.ticks
            lab = Lab(tmp_path / "run", SETUP, seed=stops)
    assert_exact(lab)
    assert (lab.digest(result), ticks + lab.ticks) == (expected, total)
    assert stops >= total // 2 - 1
    assert "loss" in lab.session.metrics()


@pytest.mark.parametrize(
    ("name", "stop_at", "position"),
    [
        ("a plain loop", 4, ("epoch 2/2, batch 1/3", 4)),
        ("a trainer made in the cell", 4, ("epoch 1/3, evaluating 1/2", 3)),
        ("a generator over a loader", 5, ("step 5/7", 5)),
        ("short rollouts", 4, ("step 4/6", 4)),
    ],
)
def test_the_position_counts_steps_and_knows_their_total(name, stop_at, position, tmp_path):
    lab = Lab(tmp_path, SETUP)
    status = lab.train(CELLS[name][0], stop_at=stop_at).control.status()
    assert (", ".join(map(str, status.bars)), status.step) == position


def test_a_generator_that_has_yielded_goes_on_after_the_run_and_cannot_be_resumed(tmp_path):
    setup = SETUP + "engine = coursekit.Engine(functools.partial(learn, model, opt), yields_at=2)"
    cell, rest = "said = engine.run(train, 8)\n", "engine.run(train, 8)"
    expected, _ = undisturbed(Case("", setup, cell + rest, "model, said"), tmp_path / "plain")
    lab = Lab(tmp_path / "run", setup)
    lab.train(cell)
    lab.run(rest)
    assert (lab.digest("model, said"), lab.ticks) == (expected, 8)
    assert "not resumed: `Engine.steps` is a generator that trains" in lab.said


def test_a_package_that_does_not_train_is_neither_read_nor_followed(tmp_path, monkeypatch):
    pytest.importorskip("sklearn")
    setup = SETUP + "import pandas\nfrom sklearn.preprocessing import StandardScaler"
    lab, parsed, parse = Lab(tmp_path, setup), [], functions._parse
    monkeypatch.setattr(
        functions, "_parse", lambda text, is_library: parsed.append(is_library) or parse(text, is_library=is_library)
    )
    cell = """
scaler, column = StandardScaler(), 1
scaler.fit(X.numpy())
rows = len(pandas.DataFrame({"a": [1, 2]}).query("a > @column"))
for x, y in train:
    learn(model, opt, x, y)
"""
    lab.train(cell)
    assert (lab["rows"], lab.ticks, any(parsed)) == (1, 3, False)
    assert "No loop" not in lab.said


@pytest.mark.parametrize("where", ["set-up", "cell"])
def test_one_native_fit_is_announced_before_it_runs_and_its_checkpoint_is_refused(where, tmp_path):
    making, fitting = "booster = coursekit.Booster()\n", "booster.fit(tick)"
    setup, cell = (SETUP + making, fitting) if where == "set-up" else (SETUP, making + fitting)
    lab, before = Lab(tmp_path, setup), []
    lab.plan[1] = lambda: before.extend(lab.notices)
    lab.train(cell)
    assert sum("No loop can be seen" in notice for notice in before) == 1
    assert "Checkpoints lack the model" in lab.said
    with pytest.raises(ResumeRefused, match=r"lacks the model: what `Booster.fit\(\)` made"):
        Lab(tmp_path, setup).train(cell, resume=True)


def test_weights_that_a_library_keeps_to_itself_are_missed_until_they_have_a_name(tmp_path):
    cell = "for x, y in train:\n    coursekit.infer(x, tick)"
    for stop_at in (2, None):
        lab = Lab(tmp_path / str(stop_at), SETUP)
        lab.train(cell, stop_at=stop_at)
        assert "Checkpoints lack the model" in lab.said
        with pytest.raises(ResumeRefused, match="lacks the model: a library keeps the weights"):
            Lab(lab.folder, SETUP).train(cell, resume=True)
    named = "store = coursekit.store\n" + cell
    expected, _ = undisturbed(Case("", SETUP, named, "store['mean']"), tmp_path / "plain")
    Lab(tmp_path / "named", SETUP).train(named, stop_at=2)
    lab = Lab(tmp_path / "named", SETUP, seed=1)
    lab.train(named, resume=True)
    assert_exact(lab)
    assert lab.digest("coursekit.store['mean']") == expected


@pytest.mark.parametrize(
    ("cell", "why"),
    [
        ("coursekit.report_back(model, train, tick)", "hands each step's results back to a generator"),
        ("coursekit.in_threads(objective, [0.1])", "trains in threads of its own"),
    ],
)
def test_a_loop_that_cannot_be_entered_again_says_so_by_its_second_step(cell, why, tmp_path):
    lab, before = Lab(tmp_path, SETUP), []
    lab.plan[2] = lambda: before.extend(lab.notices)
    lab.train(cell)
    assert why in "".join(before)
    assert lab.said.count(why) == 1


def test_finish_leaves_an_installed_loop_and_a_longer_one_goes_on(tmp_path):
    cell = "coursekit.practise(model, train, {}, tick)\ndone = True"
    expected, _ = undisturbed(Case("", SETUP, cell.format(3), "model"), tmp_path / "plain")
    lab = Lab(tmp_path / "run", SETUP)
    lab.plan[2] = lambda: lab.session.finish()
    lab.train(cell.format(2))
    assert (lab.ticks, lab["done"]) == (2, True)
    lab = Lab(tmp_path / "run", SETUP, seed=1)
    lab.train(cell.format(3), resume=True)
    assert (lab.ticks, lab.digest("model")) == (7, expected)
    assert torch.load(lab.session.control.checkpoint.path, weights_only=True)["objects"]["model"]


def test_an_error_that_the_library_hands_to_a_method_is_saved(tmp_path):
    cell = "ensemble.take_snapshots(train, tick, lambda epoch: 1 / (epoch != bad))"
    lab = Lab(tmp_path, SETUP, "bad = 1")
    with pytest.raises(ZeroDivisionError):
        lab.train(cell)
    assert lab.session.control.checkpoint.step == 6
    lab.run("bad = 9")
    lab.train(cell, resume=True)
    assert (lab.ticks, lab["len(ensemble.members)"], "lack the model" in lab.said) == (9, 3, False)
