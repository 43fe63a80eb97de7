"""An attempt belongs to the cell that made it, through edits, restarts and a renamed notebook."""

import nbformat
import pytest
from kernel import SETUP, loop

MORE = "fine = DataLoader(val_set, 8, shuffle=True)\nslow = torch.optim.SGD(model.parameters(), 0.01)"
AGAIN = "loader = DataLoader(val_set, 8, shuffle=True)\nopt = torch.optim.SGD(model.parameters(), 0.01)"
STOP = "(ik.get().stop() if os.path.exists('stop') and epoch == 1 else None)"
NOTEBOOKS = {
    "other data and optimizer": [MORE, loop(2), loop(3).replace("loader", "fine").replace("opt", "slow")],
    "the same names, made again": ["pass", loop(2), AGAIN, loop(3)],
    "the very same text": ["pass", loop(2), AGAIN, loop(2)],
    "a frozen layer": ["pass", loop(2), "model[0].requires_grad_(False)\n" + loop(3)],
    "a shorter second phase": ["pass", loop(3), loop(2)],
    "three functions": [
        "".join(
            f"def phase{n}():\n  for epoch in range({n}):\n    for x, y in loader: learn(model, opt, x, y)\n"
            for n in (1, 2, 3)
        ),
        *(f"for _ in [0]: phase{n}()" for n in (1, 2, 3)),
    ],
}


def run_all(kernel, cells, line, *, ids=False):
    before = kernel.ticks
    for number, cell in enumerate(cells):
        trains = "for " in cell and "def " not in cell
        kernel.must(f"{line}\n" * (trains and bool(line)) + cell, cell_id=f"cell-{number}" if ids else None)
    return kernel.value("digest(model)"), kernel.ticks - before


def restart(kernel, notebook=None):
    kernel.reset(kernel.folder)
    kernel.must("import interruptible_kernel as ik" + f"\n__session__ = {str(notebook)!r}" * bool(notebook))


@pytest.mark.parametrize("cells", NOTEBOOKS.values(), ids=NOTEBOOKS)
def test_unnamed_cells_with_resume_run_top_to_bottom_any_number_of_times(cells, kernel):
    weights, ticks = run_all(kernel, cells, "")
    restart(kernel)
    assert run_all(kernel, cells, "%%train --resume") == (weights, ticks)
    assert run_all(kernel, [SETUP, *cells], "%%train --resume") == (weights, 0)
    restart(kernel)
    assert run_all(kernel, cells, "%%train --resume") == (weights, 0)


def test_only_a_cells_id_tells_a_longer_second_phase_from_more_epochs(kernel):
    cells = [loop(2), loop(3)]
    weights, ticks = run_all(kernel, cells, "")
    for expected in (ticks, 0):
        restart(kernel)
        assert run_all(kernel, cells, "%%train --resume", ids=True) == (weights, expected)
    restart(kernel)
    kernel.must(f"%%train --resume\n{loop(2)}", cell_id="cell-0")
    assert "now longer" in kernel.must(f"%%train --resume\n{loop(4)}", cell_id="cell-1")


@pytest.mark.parametrize("ids", [False, True], ids=["by text", "by id"])
def test_two_plain_cells_are_each_resumed_after_a_stop_in_the_second_and_an_edit(ids, kernel):
    second = loop(3, STOP).replace("loader", "fine").replace("opt", "slow")
    restart(kernel)
    weights, ticks = run_all(kernel, [MORE, loop(2), second], "")
    restart(kernel)
    (kernel.folder / "stop").touch()
    run_all(kernel, [MORE, loop(2)], "%%train", ids=ids)
    assert kernel.run(f"%%train\n{second}", cell_id="cell-2" if ids else None).status == "error"
    (kernel.folder / "stop").unlink()
    restart(kernel)
    edited = [MORE, loop(2) + "print('done')", second + "    print(epoch)\n    seen = epoch"]
    assert run_all(kernel, edited, "%%train --resume", ids=ids) == (weights, ticks - 17)


def test_a_phase_says_so_if_the_one_before_it_has_another_result_now(kernel):
    second = f"%%train fine --resume\n{loop(1)}"
    for epochs, is_told in ((1, False), (1, False), (2, True)):
        restart(kernel)
        kernel.must(f"%%train --resume\n{loop(epochs)}")
        said = kernel.must(second)
        assert ("began from" in said, "The model now holds those of step 12 of `train`" in said) == (is_told, is_told)


def test_in_doubt_it_lists_the_candidates_and_changes_nothing(kernel):
    restart(kernel)
    kernel.must(f"{MORE}\nopen('stop', 'w').close()")
    kernel.fails(f"%%train\n{loop(3, STOP)}")
    weights = kernel.value("digest(model)")
    said = kernel.fails(f"%%train --resume\n{loop(3, STOP).replace('loader', 'fine')}")
    assert (said[:13], "`--from attempt-1`: stopped at step 7" in said) == ("Cannot resume", True)
    assert kernel.value("digest(model), len(ik.attempts())") == (weights, 1)


def test_resume_names_a_further_attempt_and_never_restores_an_older_experiment(kernel):
    restart(kernel)
    cell = "assert not os.path.exists('fail')\n" + loop(3, STOP)
    kernel.must(f"%%train\n{cell}")
    restart(kernel)
    (kernel.folder / "fail").touch()
    kernel.fails(f"%%train\n{cell}")
    (kernel.folder / "fail").rename(kernel.folder / "stop")
    restart(kernel)
    said = kernel.fails(f"%%train --resume\n{cell}")
    assert ("attempt-1, is finished at step 18" in said, kernel.value("ik.get().step")) == (True, 7)
    (kernel.folder / "stop").unlink()
    assert "attempt-1 got further, to step 18" in kernel.must(f"%%train --resume\n{cell}")


@pytest.mark.parametrize("how", ["", "--background", "--isolate"])
def test_a_plain_run_offers_a_button_that_continues_unfinished_work_instead(how, kernel):
    cell = loop(3, STOP)
    restart(kernel)
    weights, _ = run_all(kernel, [cell], "")
    restart(kernel)
    (kernel.folder / "stop").touch()
    kernel.fails(f"%%train\n{cell}")
    (kernel.folder / "stop").unlink()
    restart(kernel)
    with kernel.gate_closed():
        request = kernel.start(f"%%train {how}\n{cell}")
        kernel.until((kernel.folder / "held").exists)
        kernel.click("Continue from step 7 instead")
        kernel.until(lambda: kernel.button("Stop")[1]["disabled"], "the click to arrive")
    assert "exact" in request.until_said("Finished 18 steps").text
    assert (request.status, "Stopped" in request.text, kernel.value("digest(model)")) == ("ok", False, weights)


def save(path, *cells):
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), path)


@pytest.mark.parametrize("is_saved", [True, False], ids=["saved", "not saved yet"])
def test_a_run_follows_its_renamed_notebook_and_a_new_one_of_the_old_name_cannot_take_it(is_saved, kernel):
    old, new, cell = kernel.folder / "Untitled.ipynb", kernel.folder / "digits.ipynb", f"%%train --resume\n{loop(1)}"
    save(old, "import torch", cell * is_saved)
    restart(kernel, old)
    kernel.must(cell.replace(" --resume", ""))
    kernel.must(cell.replace(" --resume", ""))
    weights = kernel.value("digest(model)")
    old.rename(new)
    save(old, "")
    restart(kernel, old)
    assert ("attempt-001" in kernel.must("%train list"), "nothing of" in kernel.must("%train clean")) == (False, True)
    restart(kernel, new)
    assert ("attempt-001" in kernel.must("%train list"), "Loaded step 6" in kernel.must("%train load")) == (True, True)
    assert kernel.value("digest(model)") == weights
    restart(kernel, old)
    assert "since its notebook is now called digits.ipynb" in kernel.must(f"%%train --resume\n{loop(2, 'other = 1')}")
    restart(kernel, new)
    assert "had finished at step 6" in kernel.must(cell)
    assert kernel.value("digest(model), len(ik.attempts())") == (weights, 2)
