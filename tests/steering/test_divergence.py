"""A NaN or a blow-up names a checkpoint that is really good, and ordinary curves raise no alarm."""

import math
import random
import re

import pytest
from kernel import SETUP, loop
from lab import Lab

import interruptible_kernel as ik
from interruptible_kernel._control.options import Every
from interruptible_kernel._steering.divergence import _Loss

pytestmark = pytest.mark.core


def spoil(lab, tick, value):
    lab.plan = {one: lambda: lab.session.saver.wait() for one in range(100)}
    lab.plan[tick] = lambda: lab["model"][4].weight.data.mul_(value)


@pytest.mark.parametrize(
    ("value", "word"), [(math.nan, "stopped being finite at step 10"), (1e6, "blew up at step 10")]
)
def test_the_named_checkpoint_is_good_and_stays_and_the_end_is_no_success(value, word, tmp_path):
    lab = Lab(tmp_path, SETUP)
    spoil(lab, 9, value)
    lab.train(loop(5), every=Every(3, None), keep=2)
    assert word in lab.summary
    assert ("Finished" in lab.summary, re.findall(r"`%train rewind job (\d+) --set lr=(.*)`", lab.summary)) == (
        False,
        [("6", "0.0001")],
    )
    good = next(tmp_path.rglob("step-000006.pt"))
    assert ik.load(good)["objects"]["model"]["4.weight"].abs().max() < 1
    assert [row["state"] for row in ik.attempts()] == ["diverged"]
    again = Lab(tmp_path, SETUP)
    assert again.train(loop(5), resume=True).control.divergence.step == 10
    assert "from after the loss diverged" in again.said


def test_with_no_checkpoint_from_before_it_says_so(tmp_path):
    lab = Lab(tmp_path, SETUP)
    spoil(lab, 2, math.nan)
    lab.train(loop(2), every=Every(4, None))
    assert ("No checkpoint is from before that" in lab.summary, "rewind" in lab.said) == (True, False)


def test_on_nan_pauses_at_that_very_step_and_only_once(tmp_path):
    lab = Lab(tmp_path, SETUP)
    spoil(lab, 9, math.nan)
    session = lab.train(loop(3), every=Every(3, None), pauses_on_nan=True)
    assert (session.control.state, session.control.step, session.control.needs_a_decision) == ("paused", 10, True)
    session.resume()
    assert lab.wait().control.step == 18


def test_one_bad_batch_that_leaves_the_weights_alone_is_not_a_diverged_run(tmp_path):
    lab = Lab(tmp_path, SETUP, "count = itertools.count()")
    lab.train(loop(2, "loss = math.inf if next(count) == 4 else loss"))
    assert ("has recovered" in lab.said, lab.summary[:8], ik.attempts()[0]["state"]) == (True, "Finished", "finished")


CURVES = {
    "folds": lambda n, noise: 2.3 * 0.97 ** (n % 300) * noise,
    "a noisy end": lambda n, noise: 0.99**n * noise**6,
    "a slow rise, as in Q-learning": lambda n, noise: (1 + n) * noise,
    "a policy loss round zero": lambda n, noise: (noise - 1) * (1 + n / 300),
    "spikes": lambda n, noise: 5000.0 if n % 100 in (50, 51) else noise,
}


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_ordinary_curves_raise_no_alarm(curve):
    for seed in range(20):
        chance = random.Random(seed)
        values = [curve(n, chance.lognormvariate(0, 0.4)) for n in range(2000)]
        loss = _Loss(abs(values[0]), abs(values[0]))
        assert not any(loss.add(step, value) for step, value in enumerate(values, 1))


@pytest.mark.parametrize("growth", [1.1, 2, 50])
def test_growth_is_caught_and_dated_to_before_it_got_far(growth):
    loss = _Loss(1.0, 1.0)
    assert any(loss.add(step, growth ** max(0, step - 100)) for step in range(1, 250))
    assert 100 < loss.rising_since <= 101 + math.log(30, growth)
