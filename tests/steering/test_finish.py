"""Finish leaves the training loops as `break` would, and the rest of the cell runs."""

import pytest
from lab import Case, Lab, assert_exact, undisturbed

from interruptible_kernel._control import runs

SETUP = """
model, log, steps, EPOCHS = mlp(), [], [0], 3
loader, val_loader = DataLoader(train_set, 24, shuffle=True), DataLoader(val_set, 16)
opt = torch.optim.Adam(model.parameters())
sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
def step(x, y):
    steps[0] += 1
    return learn(model, opt, x, y)
def validate():
    model.eval()
    total = 0
    with torch.no_grad():
        for x, y in val_loader:
            tick()
            total += model(x).sum().item()
    model.train()
    return total
"""
RESULT = "model, opt, log, steps, torch.rand(1)"
# A line that begins with `#!` is what Finish stands for. Four steps and two evaluations make an epoch.
BREAK = "#!if steps[0] == LAST: break"
EPOCHS = f"""
for epoch in range(EPOCHS):
    total = count = 0
    for x, y in loader:
        total += step(x, y)
        count += 1
        {BREAK}
    log.append((total / count, validate()))
    sched.step()
    {BREAK}
else:
    log.append("all epochs")
log.append(epoch)
"""
SHAPES = {
    "epochs": EPOCHS,
    "functions and folds": f"""
def one_epoch():
    for x, y in loader:
        loss = step(x, y)
        {BREAK}
    return loss
def fit(epochs):
    for epoch in range(epochs):
        log.append((one_epoch(), validate()))
        {BREAK}
    return epoch
for fold in range(2):
    log.append(fit(2))
    {BREAK}
""",
    "while": f"""
while len(log) < 3:
    batches, index = iter(loader), 0
    while index < 4:
        step(*next(batches))
        index += 1
        {BREAK}
    log.append(validate())
    {BREAK}
else:
    log.append("ran out")
""",
    "phases": f"""
for epoch in range(EPOCHS):
    for phase in ["train", "val"]:
        model.train(phase == "train")
        for x, y in loader if phase == "train" else val_loader:
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            tick()
            if phase == "train":
                loss.backward()
                opt.step()
                steps[0] += 1
                {BREAK}
            log.append(phase) if phase == "val" else None
    {BREAK}
""",
}


def with_breaks(cell, last, folder, setup=SETUP):
    return undisturbed(Case("", f"{setup}\nLAST = {last}", cell.replace("#!", ""), RESULT), folder / "plain")[0]


def ask(lab, **ticks):
    for request, tick in ticks.items():
        lab.plan[lab.ticks + tick] = lambda request=request: getattr(runs.current.session, request)()


def finished(folder, cell, tick, setup=SETUP):
    lab = Lab(folder / "run", setup)
    ask(lab, finish=tick)
    assert lab.train(cell).control.state == "finished"
    return lab


@pytest.mark.parametrize(("tick", "last"), [(1, 1), (4, 4), (5, 4), (6, 4), (8, 6)])
@pytest.mark.parametrize("shape", SHAPES)
def test_it_equals_the_plain_cell_with_breaks(shape, tick, last, tmp_path):
    expected = with_breaks(SHAPES[shape], last, tmp_path)
    lab = finished(tmp_path, SHAPES[shape], tick)
    assert lab.digest(RESULT) == expected
    assert f"Finished early, by request, after {last} steps" in lab.summary
    assert "after the Finish" not in lab.said


def test_comprehensions_keep_what_they_have_made(tmp_path):
    lab = finished(tmp_path, "log = [[step(x, y) for x, y in loader] for _ in range(3)]", 6)
    assert lab["list(map(len, log))"] == [4, 2]


def test_the_else_of_a_cut_loop_is_skipped_and_that_of_an_evaluation_is_not(tmp_path):
    cell = """
for x, y in loader:
    step(x, y)
    with torch.no_grad():
        for x, y in val_loader:
            model(x), tick()
        else:
            log.append("evaluated")
else:
    log.append("trained")
"""
    assert finished(tmp_path, cell, 2)["log, steps"] == (["evaluated"], [1])


@pytest.mark.parametrize(
    ("cell", "tick", "last"),
    [("tick()" + EPOCHS, 1, 1), (EPOCHS.replace("total = count = 0", "total = count = 0; validate()"), 9, 5)],
    ids=["before the first step", "in an evaluation that begins the epoch"],
)
def test_no_epoch_is_left_without_a_step(cell, tick, last, tmp_path):
    expected = with_breaks(cell, last, tmp_path)
    assert finished(tmp_path, cell, tick).digest(RESULT) == expected


def test_after_the_last_step_it_is_not_early(tmp_path):
    assert "Finished 12 steps" in finished(tmp_path, EPOCHS, 17).summary


@pytest.mark.parametrize(("tick", "last"), [(2, 2), (5, 4)], ids=["in training", "in validation"])
def test_from_a_pause_it_takes_no_step(tick, last, tmp_path):
    expected, lab = with_breaks(EPOCHS, last, tmp_path), Lab(tmp_path / "run", SETUP)
    ask(lab, pause=tick)
    lab.train(EPOCHS).finish()
    lab.wait()
    assert lab.digest(RESULT) == expected


def test_a_later_loop_runs_in_full_and_can_be_finished_too(tmp_path):
    cell = EPOCHS + "for x, y in loader:\n    step(x, y)"
    lab = finished(tmp_path, cell, 2)
    assert lab["steps"] == [6]
    assert lab.said.count("The loop on line 14 began after the Finish, so it trains in full.") == 1
    lab = Lab(tmp_path / "twice", SETUP)
    ask(lab, finish=2), ask(lab, finish=6)
    lab.train(cell)
    assert lab["steps"] == [4]


@pytest.mark.parametrize("restarts", [True, False], ids=["new kernel", "same kernel"])
@pytest.mark.parametrize("shape", ["epochs", "functions and folds"])
def test_a_stop_in_the_rest_of_the_epoch_resumes_to_the_same_end(shape, restarts, tmp_path):
    expected, lab = with_breaks(SHAPES[shape], 6, tmp_path), Lab(tmp_path / "run", SETUP)
    ask(lab, finish=8, stop=9)
    assert lab.train(SHAPES[shape]).control.state == "stopped"
    lab = Lab(tmp_path / "run", SETUP, seed=1) if restarts else lab
    lab.train(SHAPES[shape], resume=True)
    assert_exact(lab)
    assert lab.digest(RESULT) == expected
    assert "Finish had been asked for" in lab.said
    assert "Finished early" in lab.summary


def test_the_request_is_on_disk_before_the_loops_are_left(tmp_path):
    expected, lab = with_breaks(EPOCHS, 6, tmp_path), Lab(tmp_path / "run", SETUP)
    ask(lab, finish=8, force=9)
    lab.train(EPOCHS)
    lab = Lab(tmp_path / "run", SETUP, seed=1)
    lab.train(EPOCHS, resume=True)
    assert_exact(lab)
    assert lab.digest(RESULT) == expected


@pytest.mark.parametrize("line", ["sched.step()", "log.append(epoch)"], ids=["in the epoch", "after the loops"])
def test_an_error_after_it_is_fixed_and_resumed_without_training(line, tmp_path):
    expected, lab = with_breaks(EPOCHS, 2, tmp_path), Lab(tmp_path / "run", SETUP)
    ask(lab, finish=2)
    with pytest.raises(NameError):
        lab.train(EPOCHS.replace(line, line.replace("(", "(typo or ").replace(" or )", ")")))
    lab = Lab(tmp_path / "run", SETUP, seed=1)
    lab.train(EPOCHS, resume=True)
    assert_exact(lab)
    assert lab.digest(RESULT) == expected


@pytest.mark.parametrize("epochs", [3, 1], ids=["the same length", "shorter than was trained"])
def test_resuming_it_restores_the_end_and_says_how_to_train_on(epochs, tmp_path):
    expected = finished(tmp_path, EPOCHS, 8).digest(RESULT)
    lab = Lab(tmp_path / "run", f"{SETUP}EPOCHS = {epochs}", seed=1)
    lab.train("note = 'an edit'" + EPOCHS, resume=True)
    assert (lab.digest(RESULT), lab.ticks) == (expected, 0)
    assert "had finished early, by request, at step 6" in lab.said
    assert "change the length of the loop" in lab.said


@pytest.mark.parametrize("epochs", [2, 4])
@pytest.mark.parametrize("header", ["for epoch in range(EPOCHS):", "while (epoch := len(log)) < EPOCHS:"])
def test_with_a_new_length_it_goes_on_as_if_it_had_not_been_finished(header, epochs, tmp_path):
    cell, setup = EPOCHS.replace("for epoch in range(EPOCHS):", header), f"{SETUP}EPOCHS = {epochs}"
    expected = with_breaks(cell, None, tmp_path, setup)
    finished(tmp_path, cell, 8)
    lab = Lab(tmp_path / "run", SETUP, seed=1)
    lab.train(cell, resume=True)
    assert lab.ticks == 0
    lab = Lab(tmp_path / "run", setup, seed=2)
    lab.train(cell, resume=True)
    assert_exact(lab)
    assert lab.digest(RESULT) == expected
    assert "early" not in lab.summary


LIBRARY = """
library = {"__name__": "skorch.net"}
source = "def train(loader, step):\\n    for x, y in loader:\\n        step(x, y)"
exec(compile(source, os.path.join(os.path.dirname(torch.__file__), "elsewhere.py"), "exec"), library)
train = library.pop("train")
"""


@pytest.mark.parametrize(
    ("cell", "said", "is_early"),
    [
        ("train(loader, step)", "It trains on to its end.", False),
        ("for epoch in range(3):\n    train(loader, step)", "Your loops round it end once it returns.", True),
    ],
    ids=["alone", "in a loop"],
)
def test_an_unknown_librarys_loop_is_not_said_to_be_left(cell, said, is_early, tmp_path):
    lab = finished(tmp_path, cell, 2, SETUP + LIBRARY)
    assert "Finish cannot leave this loop" in lab.said
    assert said in lab.said
    assert (lab["steps"], "early" in lab.summary) == ([4], is_early)
