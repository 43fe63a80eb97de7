"""A length that is changed during a pause counts for the loop that has begun."""

import pytest
from lab import Case, Lab, assert_exact, undisturbed

from interruptible_kernel._control import runs

SETUP = """
from types import SimpleNamespace
from tqdm import tqdm, trange
EPOCHS = {0}
cfg, table = SimpleNamespace(run=SimpleNamespace(epochs={0})), dict(epochs={0})
model, loader, log = mlp(), DataLoader(train_set, 32, shuffle=True), []
opt = torch.optim.Adam(model.parameters())
def one_epoch(epoch):
    for x, y in loader:
        learn(model, opt, x, y)
    log.append(epoch)
def fit(net, epochs):
    for epoch in range(epochs):
        one_epoch(epoch)
    log.append(epochs)
def experiment(config):
    count = config["epochs"]
    fit(model, epochs=count)
def by_a_global():
    for epoch in range(EPOCHS):
        one_epoch(epoch)
class Trainer:
    def train(self, epochs):
        for epoch in range(epochs):
            one_epoch(epoch)
"""
RESULT = "model, opt, log"
BODY = ":\n    one_epoch(epoch)"
CELLS = {
    "range": f"for epoch in range(EPOCHS){BODY}",
    "from one": f"for epoch in range(1, EPOCHS + 1){BODY}",
    "tqdm": f"for epoch in tqdm(range(EPOCHS), desc='epochs'){BODY}",
    "a named bar": f"bar = trange(EPOCHS)\nfor epoch in bar{BODY}\nlog.append((bar.n, bar.total))",
    "with a bar": "with trange(EPOCHS) as bar:\n    for epoch in bar:\n        one_epoch(epoch)",
    "a widget": f"from tqdm import notebook\nfor epoch in notebook.trange(EPOCHS){BODY}",
    "a bar that is off": f"for epoch in trange(EPOCHS, disable=True){BODY}",
    "attribute": f"for epoch in range(cfg.run.epochs){BODY}",
    "item": f"for epoch in range(table['epochs']){BODY}",
    "argument": "fit(model, EPOCHS)",
    "two calls deep": "experiment(table)",
    "global": "by_a_global()",
    "method": "Trainer().train(EPOCHS)",
    "comprehension": "done = [one_epoch(epoch) for epoch in range(EPOCHS)]\nlog.append(len(done))",
    "steps": "total = EPOCHS * len(loader)\nfor step in range(total):\n    log.append(learn(model, opt, X, Y))",
    "folds": "for fold in range(2):\n    fit(model, EPOCHS)",
}
EDIT = "EPOCHS = cfg.run.epochs = table['epochs'] = {}"


def plain(cell, epochs, folder):
    return undisturbed(Case("", SETUP.format(epochs), cell, RESULT), folder / "plain")[0]


def paused(cell, epochs, folder, tick=4, more=""):
    lab = Lab(folder / "run", SETUP.format(epochs) + more)
    lab.plan[tick] = lambda: runs.current.session.pause()
    assert lab.train(cell).control.state == "paused"
    return lab


def goes_on(lab, edit, stop_at=None):
    lab.run(edit)
    lab.plan[stop_at] = lambda: runs.current.session.stop()
    lab.session.resume()
    return lab.wait()


@pytest.mark.parametrize(
    ("name", "before", "after"), [*((name, 2, 4) for name in CELLS), ("a named bar", 5, 3), ("argument", 5, 3)]
)
def test_it_equals_a_run_that_had_that_length_from_the_start(name, before, after, tmp_path):
    expected, lab = plain(CELLS[name], after, tmp_path), paused(CELLS[name], before, tmp_path)
    goes_on(lab, EDIT.format(after))
    assert lab.digest(RESULT) == expected
    size = 3 if name == "steps" else 1
    assert f"now has {after * size} passes instead of {before * size}" in lab.said
    assert "does not count" not in lab.said


@pytest.mark.parametrize(
    ("name", "later"),
    [*((name, 4) for name in CELLS), *((name, 5) for name in ("attribute", "two calls deep", "global", "steps"))],
)
def test_a_later_checkpoint_resumes_exactly(name, later, tmp_path):
    expected, lab = plain(CELLS[name], later, tmp_path), paused(CELLS[name], 2, tmp_path)
    bar = goes_on(lab, EDIT.format(4), stop_at=8).control.status().bars[name == "folds"]
    assert bar.total == (12 if name == "steps" else 4)
    lab = Lab(tmp_path / "run", SETUP.format(later), seed=1)
    lab.train(CELLS[name], resume=True)
    assert_exact(lab)
    assert lab.digest(RESULT) == expected
    assert ("is now" in lab.said, "overrides" in lab.said) == (later == 5, False)


@pytest.mark.parametrize("name", ["range", "attribute", "argument"])
def test_a_set_up_that_still_has_the_old_length_is_named(name, tmp_path):
    goes_on(paused(CELLS[name], 2, tmp_path), EDIT.format(4), stop_at=5)
    lab = Lab(tmp_path / "run", SETUP.format(2), seed=1)
    assert lab.train(CELLS[name], resume=True).control.step == 6
    assert "was 4 and is now 2" in lab.said


@pytest.mark.parametrize("in_the_cell", [2, 4, 5])
def test_a_length_that_the_cell_assigns(in_the_cell, tmp_path):
    cell = "EPOCHS = {}\n" + CELLS["argument"]
    expected = plain(cell.format(max(4, in_the_cell)), 0, tmp_path)
    goes_on(paused(cell.format(2), 0, tmp_path), "EPOCHS = 4", stop_at=8)
    lab = Lab(tmp_path / "run", SETUP.format(0), seed=1)
    lab.train(cell.format(in_the_cell), resume=True)
    assert_exact(lab)
    assert lab.digest(RESULT) == expected


@pytest.mark.parametrize("name", ["range", "tqdm"])
def test_fewer_than_have_begun_completes_the_epoch_also_through_a_resume(name, tmp_path):
    expected, lab = plain(CELLS[name], 2, tmp_path), paused(CELLS[name], 5, tmp_path)
    goes_on(lab, "EPOCHS = 1", stop_at=5)
    assert "now has 2 passes instead of 5, since 2 have begun" in lab.said
    lab = Lab(tmp_path / "run", SETUP.format(1), seed=1)
    lab.train(CELLS[name], resume=True)
    assert_exact(lab)
    assert lab.digest(RESULT) == expected


def test_it_can_be_changed_again_and_a_save_in_the_pause_holds_it(tmp_path):
    cell = CELLS["a named bar"]
    expected, lab = plain(cell, 3, tmp_path), paused(cell, 2, tmp_path)
    for epochs in (6, 3):
        lab.run(f"EPOCHS = {epochs}")
        assert lab.session.control.wait_for(lab.session.save(), 60)
    lab.session.stop()
    lab.session.thread.join()
    lab.train(cell, resume=True)
    assert (lab.digest(RESULT), "is now" in lab.said) == (expected, False)


@pytest.mark.parametrize(
    "header",
    ["range(counted(EPOCHS))", "itertools.islice(itertools.count(), EPOCHS)", "list(range(cfg.run.epochs))"],
)
def test_a_header_that_would_have_to_run_again_does_not_and_the_cure_works(header, tmp_path):
    cell = f"for epoch in {header}{BODY}"
    lab = paused(cell, 2, tmp_path, more="calls = []\ndef counted(n):\n    calls.append(n)\n    return n")
    assert goes_on(lab, EDIT.format(3)).control.step == 6
    assert lab["calls"] in ([], [2])
    assert "does not count for `for epoch in" in lab.said
    assert "run the training cell with `%%train job --resume`" in lab.said
    assert ("write the new number into the lines" in lab.said) == ("cfg" in header)
    assert lab.train(cell.replace("cfg.run.epochs", "3"), resume=True).control.step == 9


def test_a_value_that_also_gives_the_start_does_not_count(tmp_path):
    lab = paused(f"for epoch in range(EPOCHS, 2 * EPOCHS){BODY}", 2, tmp_path)
    goes_on(lab, "EPOCHS = 3")
    assert (lab["log"], "`EPOCHS` does not count" in lab.said) == ([2, 3], True)


def test_a_length_that_no_checkpoint_holds_is_named_when_it_differs(tmp_path, monkeypatch):
    monkeypatch.setattr("string.EPOCHS", 2, raising=False)
    cell = f"import string\nfor epoch in range(string.EPOCHS){BODY}"
    goes_on(lab := paused(cell, 0, tmp_path), "string.EPOCHS = 4", stop_at=5)
    lab.run("string.EPOCHS = 2")
    lab.train(cell, resume=True)
    assert "had 4 passes and now has 2" in lab.said


@pytest.mark.parametrize("edit", ["EPOCHS = 'many'", "EPOCHS = 2.5", "del EPOCHS"])
def test_what_is_no_length_changes_nothing(edit, tmp_path):
    lab = paused(CELLS["range"], 2, tmp_path)
    assert goes_on(lab, edit).control.step == 6
    assert "`EPOCHS` does not count" in lab.said


def test_a_one_cycle_schedule_is_not_run_past_its_end(tmp_path):
    make = "sched = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, EPOCHS)"
    cell = f"{CELLS['range']}\n    sched.step()"
    lab = paused(cell, 2, tmp_path, more=make)
    assert goes_on(lab, "EPOCHS = 4").control.step == 6
    assert "`sched` was made for the old length" in lab.said
    assert "make `sched` again, and run the training cell" in lab.said
    lab.run(make)
    assert lab.train(cell, resume=True).control.step == 12
