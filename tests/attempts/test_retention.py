"""Thinning, the disk budget, and checkpoints by epoch."""

import itertools

import pytest
from kernel import SETUP, loop
from lab import Lab

import interruptible_kernel as ik
from interruptible_kernel._attempts.retention import thinned
from interruptible_kernel._control.goal import Goal
from interruptible_kernel._control.options import KEEP_ALL, parse_every
from interruptible_kernel._store.manifest import CheckpointEntry

pytestmark = pytest.mark.core
EACH_EPOCH = parse_every("1epoch")


def steps(folder, attempt=1):
    return sorted(int(path.stem[5:11]) for path in folder.rglob(f"attempt-{attempt:03}/step-*.pt"))


def test_thinning_always_leaves_somewhere_near_to_go_back_to_and_few_files():
    kept = []
    for step in range(1, 5001):
        kept = thinned([*kept, CheckpointEntry("", step, 0)])
        assert all(b.step - a.step <= max(1, (step - b.step) / 2) for a, b in itertools.pairwise(kept))
    assert (kept[0].step, len(kept) < 32) == (1, True)


@pytest.mark.parametrize(("every", "expected"), [("1epoch", [6, 12, 18, 24, 30]), ("2epochs", [12, 24, 30])])
def test_by_epochs_also_across_a_resume(every, expected, tmp_path):
    for stop_at in (7, None):
        Lab(tmp_path, SETUP).train(loop(5), every=parse_every(every), keep=KEEP_ALL, resume=True, stop_at=stop_at)
    assert steps(tmp_path) == sorted([7, *expected])


def test_a_loop_without_epochs_says_what_it_does_instead(tmp_path):
    lab = Lab(tmp_path, SETUP)
    lab.train("for step in range(3):\n    learn(model, opt, X, Y)", every=EACH_EPOCH)
    assert "no epochs for `--every`" in lab.said


def sweep(folder, scores, **options):
    said = ""
    for score in scores:
        lab = Lab(folder, SETUP, f"SCORE = {score}")
        lab.train(loop(3, "loss = SCORE") + "    val_loss = SCORE + abs(epoch - 1)", every=EACH_EPOCH, **options)
        said += lab.said
    return said


def test_a_sweep_loses_nothing_within_the_budget(tmp_path):
    assert "deleted" not in sweep(tmp_path, range(8))
    assert [steps(tmp_path, attempt) for attempt in range(1, 9)] == [[6, 12, 18]] * 8


def test_over_the_budget_the_user_is_told_and_the_winner_and_all_figures_stay(tmp_path):
    said = sweep(tmp_path, [5, 1, 6, 7, 8, 9, 10, 11], disk_budget=1000)
    assert "attempt-3: step 18, which leaves it no weights" in said
    assert "TrainMagics.disk_budget" in said
    rows = ik.attempts("job")
    assert [row["attempt"] for row in rows if row["checkpoint"]] == [2, 5, 6, 7, 8]
    assert [(row["SCORE"], row["best_val_loss"], row["last_val_loss"]) for row in rows[:2]] == [(5, 5, 6), (1, 1, 2)]


def test_no_budget_takes_a_best_checkpoint(tmp_path):
    sweep(tmp_path, range(6), disk_budget=1000, best=Goal("val_loss", goes_down=True))
    assert [ik.load(row["best"])["step"] for row in ik.attempts()] == [12] * 6


def test_a_long_run_stays_within_the_budget_and_keeps_its_checkpoints_spread_out(tmp_path):
    size = Lab(tmp_path / "one", SETUP).train(loop(40), stop_at=230).control.checkpoint.size
    lab = Lab(tmp_path / "many", SETUP)
    lab.train(loop(40), stop_at=230, every=EACH_EPOCH, disk_budget=6 * size)
    assert sum(path.stat().st_size for path in lab.folder.rglob("*.pt")) <= 6 * size
    assert (steps(lab.folder)[0], len(steps(lab.folder)) >= 5, lab.said.count("disk budget")) == (6, True, 1)
