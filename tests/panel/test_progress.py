"""Bars, epoch marks, speed and time left."""

import contextlib
import textwrap

import pytest
from kernel import SETUP, loop
from lab import Lab

from interruptible_kernel._metrics.progress import Clock
from interruptible_kernel._session.resume import Resume


def at(count, action):
    cell = "done = 0\n" + loop(9, f"if (done := done + 1) == {count}: {action}")
    return cell.replace("loss = learn(model, opt, x, y)", "model(x).sum().backward(); opt.step()")


@pytest.mark.parametrize(
    ("cell", "position"),
    [
        (at(15, "break") + "    if epoch == 2: break", "epoch 3/9, batch 3/6 (step 15)"),
        (loop(9) + "    if epoch == 2: break", "epoch 3/9, batch 6/6 (step 18)"),
        (at(9, "1 / 0"), "epoch 2/9, batch 2/6 (step 8)"),
        (loop(9) + "    1 / (1 - epoch)", "epoch 2/9, batch 6/6 (step 12)"),
        (f"def fit():\n{textwrap.indent(at(9, 'return'), '    ')}fit()", "epoch 2/9, batch 3/6 (step 9)"),
        ("for n in range(99):\n    learn(model, opt, X, Y)\n    if n == 4: break", "step 5/99"),
    ],
    ids=["break twice", "break", "error in a step", "error after an epoch", "return", "one loop"],
)
def test_the_bars_say_where_it_ended(tmp_path, cell, position):
    lab = Lab(tmp_path, SETUP)
    with contextlib.suppress(ZeroDivisionError):
        lab.train(cell)
    status = lab.session.control.status()
    assert position in (status.position, *map(str, status.bars))


def test_epochs_are_marked_once_through_phases_folds_and_a_resume(tmp_path):
    cell = """
for fold in range(2):
    for epoch in range(2):
        for phase in ["train", "val"]:
            for x, y in loader:
                loss = F.cross_entropy(model(x), y)
                if phase == "train":
                    loss.backward(); tick(); opt.step()
"""
    Lab(tmp_path, SETUP).train(cell, stop_at=12)
    status = Lab(tmp_path, SETUP).train(cell, resume=True).control.status()
    assert status.epochs == ((1, 6), (2, 12), (1, 18), (2, 24))


def test_speed_and_time_left_after_a_resume_are_of_this_run_alone(tmp_path, monkeypatch):
    """Each step takes two seconds, and the monitor looks just before the checkpoint's clock is taken over."""
    labs, adopt = [Lab(tmp_path, SETUP)], Resume._adopt
    monkeypatch.setattr(Clock, "elapsed", property(lambda clock: clock.before + 2.0 * labs[0].ticks))
    monkeypatch.setattr(Resume, "_adopt", lambda resume: (resume._status.update(), adopt(resume))[1])
    labs[0].train(loop(10), stop_at=30)
    labs[0] = Lab(tmp_path, SETUP)
    status = labs[0].train(loop(10), resume=True, stop_at=3).control.status()
    assert status.step == 33
    assert (status.rate, status.remaining) == pytest.approx((0.5, 54))


def test_time_left_follows_a_change_of_pace(tmp_path, monkeypatch):
    lab = Lab(tmp_path, SETUP)
    monkeypatch.setattr(Clock, "elapsed", property(lambda _: lab.ticks + 4.0 * max(0, lab.ticks - 60)))
    lab.plan = dict.fromkeys(range(200), lambda: lab.session.status.update())
    assert lab.train(loop(20), stop_at=100).control.status().remaining == pytest.approx(20 * 5, rel=0.1)
