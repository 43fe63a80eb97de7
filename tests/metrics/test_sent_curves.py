"""Which of the figures that a loop sends to a tracker the panel charts."""

import math

import pytest

from interruptible_kernel._checkpoint import schema
from interruptible_kernel._metrics.collector import MetricCollector
from interruptible_kernel._metrics.history import MetricHistory, MetricsRecord
from interruptible_kernel._state.object_registry import ObjectRegistry


def charted(steps, restart_at=None, track=()):
    """Each step is what it sends, and then what the panel reads from its variables."""
    history = MetricHistory()
    for step, (sent, own) in enumerate(steps, 1):
        MetricCollector(history, ObjectRegistry({}), track, "").add_sent(step, sent)
        history.queue.extend((step, name, value) for name, value in own.items())
        if step == restart_at:
            record, history = schema.loads(schema.dumps(history.record()), MetricsRecord), MetricHistory()
            history.adopt(record, step)
    history.drain(is_last=True)
    return {curve.name: [point.mean for point in curve.points] for curve in history.curves()}


@pytest.mark.parametrize("restart_at", [None, 1, 2])
@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_a_figure_that_has_a_curve_gets_no_second_one(shift, restart_at):
    steps = [({"train/loss": n + shift + 0.5} if 0 <= n + shift < 6 else {}, {"loss": n + 0.5}) for n in range(6)]
    assert charted(steps, restart_at).keys() == {"loss"}


@pytest.mark.parametrize("restart_at", [None, 1, 2])
def test_a_figure_that_only_begins_like_another_keeps_all_its_points(restart_at):
    steps = [({"loss": mean}, {"loss": loss}) for mean, loss in [(4.0, 4.0), (3.0, 2.0), (7 / 3, 1.0), (1.75, 0.0)]]
    assert charted(steps, restart_at) == {"loss": [4.0, 2.0, 1.0, 0.0], "loss (logged)": [4.0, 3.0, 7 / 3, 1.75]}


def test_a_figure_under_two_names_is_charted_once_and_a_rate_that_lags_not_at_all():
    steps = [({"a/acc": n / 7, "acc": n / 7, "rate": 0.9**n}, {"lr": 0.9 ** (n + 1)}) for n in range(1, 7)]
    assert charted(steps).keys() == {"a/acc", "lr"}


@pytest.mark.parametrize("restart_at", [None, 1, 2])
def test_of_two_twins_the_score_is_kept_whichever_is_sent_first(restart_at):
    steps = [({"ep_len_mean": n + 0.5, "ep_rew_mean": n + 0.5}, {}) for n in range(5)]
    assert charted(steps, restart_at).keys() == {"ep_rew_mean"}


@pytest.mark.parametrize("restart_at", [None, 4])
def test_a_constant_is_charted_once_it_moves(restart_at):
    steps = [({"clip": 0.2, "val/acc": 0.5}, {})] * 5
    assert charted(steps, restart_at).keys() == {"val/acc"}
    assert charted([*steps, ({"clip": 0.1}, {})], restart_at)["clip"] == [0.2] * 5 + [0.1]


def test_counters_text_and_a_flood_of_names_leave_room_for_a_score():
    flood = {f"norm/{layer}": layer + 0.5 for layer in range(100)} | {"epoch": 0, "note": "text", "done": True}
    found = charted([(flood, {}), ({}, {"loss": math.pi}), ({"val/acc": 0.25}, {})])
    assert (len(found), found["val/acc"]) == (10, [0.25])


def test_track_chooses_among_them():
    assert charted([({"a/b": 1.0, "a/c": 2.0}, {})], track=("a/c",)) == {"a/c": [2.0]}
