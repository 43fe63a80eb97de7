"""A cell that assigns a paused run's variable is told whether that counts, and what to type if it does not."""

import re

import pytest
from kernel import loop

SETTINGS = """
import interruptible_kernel as ik
EPOCHS, RATE, SCALE, LIMIT, seen = 2, 0.1, 1, 12, []
def train(epochs):
    for epoch in range(epochs):
        for x, y in loader:
            learn(model, opt, x, y); after_a_step()
def train_by_globals():
    for epoch in range(EPOCHS):
        for x, y in loader:
            learn(model, opt, x, y); after_a_step()
def after_a_step():
    seen.append(SCALE)
    if len(seen) == 3:
        ik.get().pause()
"""
PLAIN = loop("EPOCHS", "after_a_step()")
WHILE = "while len(seen) < LIMIT:\n    learn(model, opt, X, Y); after_a_step()"
WITH_A_RATE = "opt = torch.optim.SGD(model.parameters(), RATE)\n" + PLAIN


def paused_and_edited(kernel, cell, edit):
    kernel.must(SETTINGS)
    kernel.must("%%train job --dir runs --background\n" + cell)
    kernel.must("ik.get().wait();")
    return kernel.must(edit)


def test_what_is_said_of_each_name_is_what_happens(kernel):
    said = paused_and_edited(kernel, PLAIN, "EPOCHS, SCALE, epoch, loader = 3, 2, 5, DataLoader(train_set, 48)")
    expected = [
        "`EPOCHS` counts: `for epoch in range(EPOCHS)` will have 3 passes instead of 2",
        "`SCALE` counts from the next line",
        "`epoch` does not count: the loop assigns it",
        "`loader` counts from the next time that `for x, y in loader` begins",
    ]
    assert [part for part in expected if part not in said] == [], said
    kernel.must("%train resume")
    assert kernel.value("epoch, seen") == (2, [1, 1, 1, 2, 2, 2, 2, 2, 2, 2])


@pytest.mark.parametrize("cell", ["train(EPOCHS)", "train_by_globals()"])
def test_a_length_reaches_the_loop_in_a_function(kernel, cell):
    assert "`EPOCHS` counts: `for epoch in range(" in paused_and_edited(kernel, cell, "EPOCHS = 3")
    assert "now has 3 passes instead of 2" in kernel.must("%train resume")
    assert kernel.value("len(seen)") == 18


def test_an_open_while_loop_reads_its_limit_again(kernel):
    assert "`LIMIT` counts from the next line" in paused_and_edited(kernel, WHILE, "LIMIT = 5")
    kernel.must("%train resume")
    assert kernel.ticks == 5


@pytest.mark.parametrize(
    ("cell", "edit", "check"),
    [
        ("twice = 2 * LIMIT\n" + PLAIN, "EPOCHS, LIMIT = 3, 5", "(len(seen), twice) == (18, 10)"),
        (loop("abs(EPOCHS)", "after_a_step()"), "EPOCHS = 3", "len(seen) == 18"),
        ("train(abs(EPOCHS))", "EPOCHS = 3", "len(seen) == 18"),
    ],
    ids=["a line that has run", "a call in the header", "a call in an argument"],
)
def test_the_advice_makes_it_count(kernel, cell, edit, check):
    line = re.search(r"To make it count, run the training cell with `(.*)`", paused_and_edited(kernel, cell, edit))[1]
    kernel.must(f"{line}\n{cell}")
    assert kernel.value(f"{check}, ik.get().step") == (True, kernel.ticks)


def test_an_optimizers_setting_is_changed_on_the_optimizer(kernel):
    said = paused_and_edited(kernel, WITH_A_RATE, "RATE = 0.0; weights = model[0].weight.tolist()")
    assert "have run already" in said
    kernel.must(re.search(r"To make it count, run `(.*)`", said)[1])
    kernel.must("%train resume")
    assert kernel.value("model[0].weight.tolist() == weights, len(seen)") == (True, 12)
