"""What a run takes from a device: no wait in a step, no memory, and nothing from another thread."""

import gc
import threading

import pytest
import torch
from kernel import wait_until
from lab import Lab, assert_exact
from on_device import KIND, accelerator, first_cell, only_the_standin, pytestmark  # noqa: F401
from programs import LOOP, MODEL

import interruptible_kernel as ik
from interruptible_kernel._control.goal import goal_of
from interruptible_kernel._control.options import Every
from interruptible_kernel._devices import sums
from interruptible_kernel._store import file

WIDE = MODEL.replace("mlp()", "nn.Sequential(nn.Linear(8, 700), nn.Linear(700, 700), nn.Linear(700, 3))")
WEIGHTS = 4 * 700 * 700  # bytes
STEPS = """
x, y = X.to(device), Y.to(device)
for step in range({}):
    loss = F.cross_entropy(model(x), y)
    opt.zero_grad()
    loss.backward()
    tick()
    opt.step()
"""


def counts_at(lab, accelerator, *ticks):  # noqa: F811
    found = {}
    for tick in ticks:
        lab.plan[tick] = lambda tick=tick: found.update({tick: accelerator.counts()})
    return found


@only_the_standin
@pytest.mark.parametrize(
    "options", [{}, {"pauses_on_nan": True}, {"best": goal_of("loss")}, {"finds_best": True}], ids=str
)
def test_no_step_waits_for_the_device(options, accelerator, tmp_path):  # noqa: F811
    lab = Lab(tmp_path, first_cell(), MODEL)
    counts = counts_at(lab, accelerator, 2, 40)
    for tick in range(3, 40, 5):
        lab.plan[tick] = lambda: monitor_looks(lab.session)
    session = lab.train(STEPS.format(41), **options)
    assert (counts[40]["reads"], counts[40]["waits"]) == (0, 0)
    assert session.metrics()["loss"][-1] == lab["loss.item()"]
    assert session.metrics()["step"] == list(range(1, 42))


def monitor_looks(session):
    thread = threading.Thread(target=session.status.update)
    thread.start()
    thread.join()


def test_the_chart_and_the_memory_reading_follow_a_live_run(tmp_path):
    lab = Lab(tmp_path, first_cell(), MODEL)
    control = lab.start(STEPS.format(10**9)).control

    def is_shown():
        status = control.latest
        return any(curve.name == "loss" for curve in status.curves) and status.resources and status.resources.gpu

    wait_until(is_shown)
    lab.session.stop()
    lab.wait()


def test_a_loss_that_is_not_finite_pauses_the_run(tmp_path):
    lab = Lab(tmp_path, first_cell(), MODEL)
    lab.plan[5] = lambda: lab["model[4].bias.data.fill_(math.nan)"]
    control = lab.train(STEPS.format(10**9), pauses_on_nan=True).control
    assert (control.state, control.divergence.step) == ("paused", 6)
    assert control.step <= 6 or KIND != "standin"


@only_the_standin
def test_a_write_and_a_resume_take_no_memory_on_the_device(accelerator, tmp_path, monkeypatch):  # noqa: F811
    setup = WIDE + "model.register_buffer('table', torch.zeros(700, 700, device=device))"
    cell = STEPS.format(9) + "    model.table += 1"

    def measure(run, *ticks):
        lab = Lab(tmp_path, first_cell(), setup)
        gc.collect()
        counts = counts_at(lab, accelerator, *ticks)
        gc.disable()  # what only the collector frees is taken for as long as it pleases
        try:
            run(lab)
        finally:
            gc.enable()
        return counts[ticks[-1]]

    def with_a_slow_write(lab):
        may_write, write = threading.Event(), file.write
        with monkeypatch.context() as patch:
            patch.setattr(file, "write", lambda *arguments: may_write.wait(120) and write(*arguments))
            lab.plan[6] = may_write.set
            lab.train(cell, every=Every(3, None), stop_at=7)

    plain = measure(lambda lab: lab.run(cell), 2, 5)
    writing = measure(with_a_slow_write, 2, 5)
    resumed = measure(lambda lab: lab.train(cell, resume=True), 1, 2)
    for counts in (writing, resumed):
        assert counts["allocated"] - plain["allocated"] < WEIGHTS / 50
        assert counts["peak"] - plain["peak"] < WEIGHTS / 50


@only_the_standin
@pytest.mark.parametrize("is_moved_in_the_cell", [False, True])
def test_frozen_weights_are_not_read_back_for_each_checkpoint(is_moved_in_the_cell, accelerator, tmp_path):  # noqa: F811
    setup = WIDE + "model[1].requires_grad_(False)\n" + "model.cpu()" * is_moved_in_the_cell
    cell = "model.to(device)" + STEPS.format(8)
    lab = Lab(tmp_path, first_cell(), setup)
    counts = counts_at(lab, accelerator, 3, 6)
    path = lab.train(cell, skips_frozen=True, every=Every(2, None), stop_at=7).control.checkpoint.path
    assert 0 < counts[6]["read_bytes"] < WEIGHTS / 4
    assert "1.weight" not in ik.load(path)["objects"]["model"]


def test_frozen_weights_that_change_out_of_sight_are_saved(tmp_path):
    setup, cell = WIDE + "model[1].requires_grad_(False)", STEPS.format(4) + "    model[1].weight.data[9, step] = 1"
    expected = Lab(tmp_path / "plain", first_cell(), setup, cell)["model[1].weight.cpu()"]
    path = Lab(tmp_path, first_cell(), setup).train(cell, skips_frozen=True).control.checkpoint.path
    assert torch.equal(ik.load(path)["objects"]["model"]["1.weight"], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_sums_on_the_device_show_each_kind_of_change(dtype):
    data = (torch.rand(2, 1021, 128) * 99).to(KIND, dtype)
    last = data.clone()
    last[-1, -1, -1] += 2
    others = [data, data.clone().neg_(), data * 2, data.flip(0), data.flip(2), last]
    assert len({tuple(sums.of(one).tolist()) for one in others}) == len(others)
    assert torch.equal(sums.of(data), sums.of(data.clone().permute(2, 0, 1)))


@pytest.mark.parametrize("holder", ["[part for part in big.to(device)]", "dict(enumerate(big.view(1000, -1)))"])
def test_large_data_on_the_device_is_checked_by_the_training_thread(holder, tmp_path, monkeypatch):
    monkeypatch.setattr("interruptible_kernel._state.graph.encoder._READ_AT_ONCE", 0)
    lab = Lab(tmp_path, first_cell(), MODEL, f"big = torch.ones(40, 1000)\ndata = {holder}")
    move = "for key in data: data[key] = data[key].to(device)" * holder.startswith("dict")
    lab.plan[1] = lambda: lab.run(move)
    lab.train(STEPS.format(5) + "    data[0].sum()", every=Every(2, None))
    assert lab.session.control.state == "finished"  # and the fixture has looked at the threads


@only_the_standin
def test_checkpoints_are_right_where_data_ptr_is_no_address(accelerator, tmp_path):  # noqa: F811
    accelerator.hide_addresses(True)
    setup = WIDE + "flat = torch.randn(5000, device=device)\nhalves = flat[:3000], flat[2000:]"
    cell, result = STEPS.format(4) + "    halves[1].add_(halves[0].sum())", "model[0], model[2], halves"
    expected = Lab(tmp_path / "plain", first_cell(), setup, cell).digest(result)
    Lab(tmp_path, first_cell(), setup).train(cell, every=Every(2, None), stop_at=3)
    for step in (2, 3):  # one written from a copy, one from the live tensors
        lab = Lab(tmp_path, first_cell(), setup, seed=1)
        lab.train(cell, resume=True, source=next(tmp_path.rglob(f"attempt-001/step-00000{step}.pt")))
        assert_exact(lab)
        assert lab.digest(result) == expected


def test_an_error_in_validation_is_undone_on_the_device(tmp_path):
    cell = "seen = torch.zeros(2, device=device)" + LOOP
    cell += "    seen += model(X.to(device)).sum()\n    1 / (epoch - bad)"
    expected = Lab(tmp_path / "plain", first_cell(), MODEL, "bad = 9", cell).digest("model, seen")
    with pytest.raises(ZeroDivisionError):
        Lab(tmp_path, first_cell(), MODEL, "bad = 9").train(cell.replace("bad", "1"))
    lab = Lab(tmp_path, first_cell(), MODEL, "bad = 9", seed=1)
    lab.train(cell, resume=True)
    assert (lab.digest("model, seen"), lab.ticks, lab.reasons) == (expected, 4, [])


def test_tensors_keep_their_attributes(tmp_path):
    cell = LOOP + "        if not pages:\n            pages += [torch.ones(4, device=device) for _ in range(40)]\n"
    cell += "            for page in [*pages, opt.state[model[0].bias]['exp_avg']]:\n"
    cell += "                page.is_paged = True"
    Lab(tmp_path, first_cell(), MODEL, "pages = []").train(cell, stop_at=3)
    for device in (KIND, "cpu"):
        lab = Lab(tmp_path, first_cell(device), MODEL, "pages = []", seed=1)
        lab.train(cell, resume=True, stop_at=1)
        assert lab["[page.is_paged for page in [*pages, opt.state[model[0].bias]['exp_avg']]]"] == [True] * 41
