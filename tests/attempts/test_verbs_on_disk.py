"""list, compare, status, load and clean, on a sweep and on the folders of format 1."""

import shutil

import pytest
from kernel import SETUP, loop
from lab import HERE

CELL = loop(2) + "    val_loss = abs(LR - 0.02) + epoch\n    curve.append(val_loss)\nresults[LR] = val_loss\n"


OPTIMIZER = SETUP.replace("parameters()", "parameters(), LR")


def sweep(kernel, *rates, line=""):
    kernel.must("results = {}")
    for rate in rates:
        kernel.must(f"LR = {rate}\nNOTE = '<img src=x>'\nAPI_TOKEN = AUTH = 'hidden'\ncurve = []{OPTIMIZER}")
        kernel.must(f"%%train {line}\nAPI_TOKEN, AUTH, NOTE\n{CELL}")


def numbers(kernel):
    return kernel.value("[row['attempt'] for row in ik.attempts()]")


def test_a_sweep_is_listed_compared_and_shown_after_a_restart(kernel):
    sweep(kernel, 0.01, 0.02, 0.04, line="--best val_loss")
    kernel.reset(kernel.folder)
    head, *rows = kernel.must("%train list").split("\n\n")[0].splitlines()
    assert head.split() == ["run", "attempt", "state", "step", "val_loss", "loss", "best", "val_loss", "lr", "LR"]
    assert [(row.split()[4], *row.split()[6:10]) for row in rows] == [
        ("1.01", "0.01", "at", "6", "0.01"),
        ("1", "0", "at", "6", "0.02"),
        ("1.02", "0.02", "at", "6", "0.04"),
    ]
    html = kernel.run("%train compare").of_kind("display_data")[0]["data"]["text/html"]
    assert (html.count("attempt-2 <b>"), html.count('role="img"')) == (3, 3)
    assert "train, attempt-3: finished · step 12" in kernel.must("%train status")
    table = "__import__('pandas').DataFrame(ik.attempts('train'))"
    assert kernel.value(f"{table}.sort_values('best_val_loss').lr.tolist()") == [0.02, 0.01, 0.04]
    assert "hidden" not in "".join(path.read_text() for path in kernel.folder.rglob("attempt.json"))
    assert "attempt-2 did better, with 0:" in kernel.must("%train load best --only model")
    assert "%train rewind" in kernel.must("%train help")


def test_the_defaults_for_the_best_the_budget_and_a_nan_can_be_set_and_overridden(kernel):
    kernel.must("%config TrainMagics.best = 'val_loss'\n%config TrainMagics.disk_budget = '1kB'")
    sweep(kernel, 0.01, line="--every 1epoch")
    assert kernel.value("ik.load(ik.get().best)['step']") == 6
    ticks = kernel.ticks
    assert ": exact." in kernel.must(f"%%train --from best\nAPI_TOKEN, AUTH, NOTE\n{CELL}")
    assert kernel.ticks - ticks == 6
    assert "within its disk budget" in kernel.must(f"%%train --every 1epoch\n{loop(8)}")
    kernel.must("%config TrainMagics.on_nan = 'pause'")
    kernel.run("%%train other --best off\n" + loop(extra="loss = val_loss = math.nan"))
    assert kernel.value("str(ik.get().state), ik.get().best") == ("paused", None)


def test_load_leaves_what_has_grown_and_takes_only_what_is_asked_for(kernel):
    sweep(kernel, 0.01, 0.02)
    last = kernel.value("digest(model), digest(opt)")
    assert "Kept what has since been added to `results`" in kernel.must("%train load attempt-1 --exclude opt")
    assert kernel.value(f"len(results), digest(model) != {last[0]!r}, digest(opt)") == (2, True, last[1])
    kernel.must("%train load train attempt-1 --only results")
    assert kernel.value("list(results)") == [0.01]


OWNED = """
def fit(net, optimizer, history):
    for epoch in range(3):
        for x, y in loader:
            learn(net, optimizer, x, y)
        val_loss = abs(epoch - 1)
        history.append(digest(net))
class Trainer:
    def __init__(self):
        self.net, self.history = mlp(), []
        self.opt = torch.optim.Adam(self.net.parameters())
def run():
    model, history = mlp(), []
    fit(model, torch.optim.Adam(model.parameters()), history)
    return model, history
trainer = Trainer()
"""


@pytest.mark.parametrize(
    ("cell", "owner", "history"),
    [
        ("fit(trainer.net, trainer.opt, trainer.history)", "trainer.net", "trainer.history"),
        ("best, seen = run()", "best", "seen"),
    ],
)
@pytest.mark.parametrize("is_alone", [False, True], ids=["all", "only"])
def test_the_best_reaches_a_model_that_an_object_owns_or_a_function_returns(cell, owner, history, is_alone, kernel):
    kernel.must(OWNED)
    kernel.must(f"%%train --best val_loss\n{cell}")
    seen, unrelated = kernel.value(f"{history}, digest(model)")
    assert "differs" not in kernel.must("%train load best" + f" --only {owner}" * is_alone)
    assert kernel.value(f"digest({owner}), {history}, digest(model)") == (seen[1], seen, unrelated)


def test_load_brings_back_a_list_that_the_run_has_shortened(kernel):
    for code in ("pool = list(range(9))", f"%%train\n{loop(1, 'pool.pop()')}", "pool = list(range(9))", "%train load"):
        kernel.must(code)
    assert kernel.value("pool") == [0, 1, 2]


def test_restoring_a_finished_run_keeps_results_that_were_added_since(kernel):
    cell = f"%%train --resume\n{loop(1)}names.append('ours')\nby_rate[0.1] = 1"
    for code in ("names, by_rate = [], {}", cell, "names.append('baseline'); by_rate[0.2] = 2"):
        kernel.must(code)
    assert "Kept what has since been added to `by_rate` and `names`" in kernel.must(cell)
    assert kernel.value("names, by_rate") == (["ours", "baseline"], {0.1: 1, 0.2: 2})


def test_clean_spares_what_was_loaded_and_the_last_sound_checkpoint(kernel):
    sweep(kernel, 0.01, 0.02, 0.03, 0.04)
    kernel.must("%train load attempt-1")
    for path in kernel.folder.rglob("attempt-004/*.pt"):
        path.write_bytes(path.read_bytes()[:-50])
    assert "attempt-002 (up to step 12" in kernel.must("%train clean --dry-run")
    assert numbers(kernel) == [1, 2, 3, 4]
    assert "attempt-003 (it has the last sound checkpoint)" in kernel.must("%train clean")
    assert numbers(kernel) == [1, 3, 4]


def test_clean_spares_the_best_and_each_cells_own(kernel):
    kernel.must("%%train\nfor step in range(2):\n    learn(model, opt, X, Y)")
    sweep(kernel, 0.01, 0.02, 0.03, 0.04, line="--best val_loss")
    kernel.must("%train clean")
    assert numbers(kernel) == [1, 3, 5]


@pytest.mark.core
@pytest.mark.parametrize("edit", ["", "    print(epoch)\n"], ids=["unchanged", "edited"])
def test_a_run_folder_of_format_1_is_listed_loaded_and_resumed(edit, kernel):
    source = HERE / "formats/1-run-folder"
    set_up, cell = (source / "cells.txt").read_text().split("%%train\n")
    shutil.copytree(source / "train", kernel.folder / "train_runs/notebook/train")
    kernel.must(set_up + cell)
    expected = kernel.value("digest((model, opt))")
    kernel.must(set_up)
    assert kernel.value("[(row['state'], row['step']) for row in ik.attempts()]") == [
        ("finished", 8),
        ("unfinished", 5),
    ]
    assert "attempt-002/step-000005.pt" in kernel.must("%train list")
    assert "%%train --resume" in kernel.must("%train status")
    kernel.must("%train compare")
    kernel.must("%train load attempt-1")
    assert kernel.value("digest((model, opt))") == expected
    kernel.must(set_up)
    assert "(step 5)" in kernel.must(f"%%train --resume\n{cell}{edit}")
    assert (kernel.value("digest((model, opt))"), numbers(kernel)) == (expected, [1, 2])
