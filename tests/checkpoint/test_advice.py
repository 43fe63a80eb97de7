"""What a run says about its checkpoints is true, and the advice works as it is written."""

import re

import pytest
from kernel import SETUP, loop
from lab import Lab, assert_exact

import interruptible_kernel as ik
from interruptible_kernel._attempts.selection import named
from interruptible_kernel._health import crashes

BY_HAND = """
same = model
scale = torch.ones(1, requires_grad=True)
opt = torch.optim.SGD([{"params": model.parameters()}, {"params": [scale]}], 0.1)
"""
LEFTOVERS = """for x, y in loader:
    learn(model, opt, x * scale, y)
    for param_group in opt.param_groups:
        for p in param_group["params"]:
            p.data.clamp_(-1, 1)
    for layer in model:
        for weight in layer.parameters():
            weight.data.mul_(0.99)
"""
TABLES = "tables = {str(n): torch.full((1000,), float(n)) for n in range(300)}"


def test_each_object_is_named_once_and_the_other_variables_can_be_seen(kernel):
    kernel.must(BY_HAND)
    said = kernel.must("%%train job --dir elsewhere\n" + LEFTOVERS)
    named, count, code = re.search(r"hold (.*), the random state and (\d+) other .*\nTo see .*: `(.*)`", said).groups()
    assert named == "`model`, `opt` and `scale`"
    assert kernel.must(code.replace("; ", "; seen = ")) == ""
    assert kernel.value("len(seen), 'x' in seen") == (int(count), True)


@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        ("outputs = []", loop(1, "outputs.append(torch.ones(100_000))")),
        (TABLES, loop(1, "len(tables)") + "tables['0'] += 1"),
        (TABLES, loop(1, "len(tables)") + "tables['best'] = loss"),
    ],
    ids=["grows", "is filled in at the end", "gets a key"],
)
def test_a_result_is_never_offered_for_exclusion(tmp_path, setup, cell):
    lab = Lab(tmp_path, SETUP, setup)
    lab.train(cell, stop_at=4)
    said = lab.said
    lab.train(cell, resume=True)
    assert "to each checkpoint" in said
    assert "--exclude" not in said + lab.said


def test_excluding_what_is_offered_keeps_the_resume_exact(tmp_path):
    cell, setup = loop(1, "total = tables['7'].sum() + spare"), (SETUP, TABLES, "spare = 1")
    lab = Lab(tmp_path / "whole", *setup)
    size = lab.train(cell, exclude=frozenset({"spare"})).control.checkpoint.size
    expected, names = lab.digest("model, total"), frozenset(re.search(r"`--exclude (.*?)`", lab.said)[1].split(","))
    assert names == {"spare", "tables"}
    Lab(tmp_path / "cut", *setup).train(cell, stop_at=3, exclude=names)
    lab = Lab(tmp_path / "cut", *setup)
    assert lab.train(cell, resume=True, exclude=names).control.checkpoint.size < size / 10
    assert_exact(lab)
    assert lab.digest("model, total") == expected


def test_the_attempt_that_a_fresh_start_passed_over_can_be_continued(tmp_path):
    lab = Lab(tmp_path, SETUP)
    lab.train(loop(1), stop_at=4)
    lab.train(loop(1), stop_at=1)
    source = named(re.search(r"`--from (.*?)`", lab.said)[1], lab.session.saver.folder.attempts(), None).path
    lab = Lab(tmp_path, SETUP)
    assert (lab.train(loop(1), source=source).control.step, lab.ticks) == (6, 2)


def test_advice_about_files_finds_a_named_run_in_another_folder(kernel):
    kernel.must("%%train job --dir 'my runs'\n" + loop(1))
    kernel.must("from interruptible_kernel._control import runs; runs._runs.clear(); model = mlp(5)")
    listing = re.search(r"`(%train list.*?)`", kernel.fails("%%train job --dir 'my runs' --from typo.pt\npass"))[1]
    assert "step-000006.pt" in kernel.must(listing)
    kernel.must(re.search(r"`(import .*?)`", kernel.fails("%train load job --dir 'my runs'"))[1])
    assert kernel.value("saved['step']") == 6


def test_a_damaged_run_that_was_named_by_its_path_is_not_blamed_on_resume(tmp_path):
    lab = Lab(tmp_path, SETUP)
    path = lab.train(loop(1), stop_at=2).control.checkpoint.path
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ik.TrainingError, match=r"is damaged\. `%train list`"):
        lab.train(loop(1), source=path.parent)
    assert "before it" not in lab.said


@pytest.fixture
def next_kernel(tmp_path, monkeypatch):
    """What a new kernel would say, were this process gone."""
    monkeypatch.setattr(crashes, "_is_alive", lambda run, folder: False)
    return lambda folder="train_runs": "".join(crashes.reports(tmp_path / folder / "notebook"))


def test_a_step_that_ends_late_in_a_shutdown_leaves_nothing_to_tell(tmp_path, next_kernel):
    lab = Lab(tmp_path, SETUP)
    lab.plan[3] = lambda: lab.session.leave(0)
    assert (lab.train(loop(1)).control.checkpoint.step, next_kernel()) == (3, "")


def test_a_shutdown_before_any_checkpoint_does_not_advise_a_resume(tmp_path, next_kernel):
    lab, said = Lab(tmp_path, SETUP), []
    lab.plan[3] = lambda: (lab.session.leave(0), said.append(next_kernel()))
    lab.train(loop(1))
    assert [part for part in ("after step 2", "Saved: nothing", "cell as it was") if part not in said[0]] == []


def test_after_a_crash_the_advice_leads_to_where_the_run_was_moved(tmp_path, next_kernel):
    lab = Lab(tmp_path, SETUP)
    lab.plan[2], lab.plan[4] = lambda: lab.session.save(tmp_path / "roomy"), lambda: lab.session.pause()
    lab.train(loop(1))
    assert "`%%train job --resume --dir roomy`" in next_kernel()
