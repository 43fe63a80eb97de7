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


@pytest.mark.parametrize(
    ("cell", "edit", "words", "check"),
    [
        (PLAIN, "EPOCHS = 3", "does not count for `for epoch in range(EPOCHS)`", "len(seen) == 12"),
        (PLAIN, "SCALE = 2", "`SCALE` counts from the next line", "seen[2:4] == [1, 2]"),
        (WHILE, "LIMIT = 5", "`LIMIT` counts from the next line", "len(seen) == 5"),
        (PLAIN, "loader = DataLoader(train_set, 48)", "next time that `for x, y in loader`", "len(seen) == 8"),
        (PLAIN, "epoch = 5", "`epoch` does not count: the loop assigns it", "epoch == 1"),
    ],
    ids=["an open range", "read by a function", "a while", "an inner loop", "the loop's own"],
)
def test_what_is_said_is_what_happens(kernel, cell, edit, words, check):
    assert words in paused_and_edited(kernel, cell, edit)
    kernel.must("%train resume")
    assert kernel.value(check)


@pytest.mark.parametrize(
    ("cell", "edit", "check"),
    [
        (PLAIN, "EPOCHS = 3", "len(seen) == 18"),
        ("train(EPOCHS)", "EPOCHS = 3", "len(seen) == 18"),
        ("train_by_globals()", "EPOCHS = 3", "len(seen) == 18"),
        ("twice = 2 * LIMIT\n" + PLAIN, "LIMIT = 5", "twice == 10"),
    ],
    ids=["an open range", "an argument", "in a function", "read earlier"],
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
