"""What the stand-in cannot show. These run on a real CUDA device only."""

import threading

import pytest
import torch
from cuda_programs import IMAGES, LOOP, PROGRAMS, WITH_WORKERS
from kernel import TICK, Kernel
from lab import PRELUDE, Lab, assert_exact
from on_device import KIND, first_cell

from interruptible_kernel._control.options import Every
from interruptible_kernel._store import file

pytestmark = [pytest.mark.device, pytest.mark.skipif(KIND != "cuda", reason="needs a CUDA device")]
WIDE = """
model = nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 3)).to(device)
opt, x, y = torch.optim.AdamW(model.parameters()), X.to(device), Y.to(device)
"""
STEPS = """
for step in range({}):
    loss = F.cross_entropy(model(x), y)
    opt.zero_grad()
    loss.backward()
    tick()
    opt.step()
"""


@pytest.fixture(autouse=True)
def _own_settings():
    yield
    torch.cuda.set_sync_debug_mode("default")
    torch.use_deterministic_algorithms(True, warn_only=True)


def kernel_with(folder, setup, seed=0):
    return Kernel(folder, seed=seed, cells=(PRELUDE, TICK, first_cell(), setup, "%load_ext interruptible_kernel"))


@pytest.mark.parametrize("source", ["a stop", "a periodic checkpoint"])
@pytest.mark.parametrize("case", PROGRAMS, ids=lambda case: case.name)
def test_a_resume_is_exact(case, source, tmp_path):
    setup = first_cell() + case.setup
    plain = Lab(tmp_path / "plain", setup, case.cell)
    expected = plain.digest(case.result)
    Lab(tmp_path, setup).train(case.cell, every=Every(3, None), stop_at=10)
    earlier = {} if source == "a stop" else {"source": sorted(tmp_path.rglob("attempt-001/step-*.pt"))[-2]}
    lab = Lab(tmp_path, setup, seed=1)
    lab.train(case.cell, resume=True, **earlier)
    assert_exact(lab)
    assert lab.digest(case.result) == expected
    assert 0 < lab.ticks < 12


def test_no_step_waits_for_the_device(tmp_path):
    lab = Lab(tmp_path, first_cell(), WIDE)
    lab.plan = {3: lambda: torch.cuda.set_sync_debug_mode("error"), 900: lambda: torch.cuda.set_sync_debug_mode(0)}
    session = lab.train(STEPS.format(901), pauses_on_nan=True, finds_best=True)
    assert (session.metrics()["loss"][-1], len(session.metrics()["loss"])) == (lab["loss.item()"], 901)


def test_a_write_takes_no_memory_on_the_device(tmp_path, monkeypatch):
    may_write, write, taken = threading.Event(), file.write, []
    monkeypatch.setattr(file, "write", lambda *arguments: may_write.wait(120) and write(*arguments))
    lab = Lab(tmp_path, first_cell(), WIDE)

    def note():
        taken.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    lab.plan = {3: note, 5: note, 8: note, 9: may_write.set}
    lab.train(STEPS.format(9), every=Every(6, None))
    assert taken[2] - taken[1] < 4 * 2048**2 / 20


def test_running_out_of_memory_loses_no_step(tmp_path):
    cell = LOOP.replace(
        "        opt.zero", "        torch.empty(size if epoch else 1, device=device)\n        opt.zero"
    )
    expected = Lab(tmp_path / "plain", first_cell(), IMAGES, "size = 1", cell).digest("model, opt")
    lab = Lab(tmp_path, first_cell(), IMAGES, "size = 1")
    with pytest.raises(torch.OutOfMemoryError):
        lab.train(cell.replace("size", "2**40"))
    lab.train(cell, resume=True)
    assert (lab.digest("model, opt"), lab.ticks, lab.reasons) == (expected, 12, [])


@pytest.mark.kernel
@pytest.mark.parametrize("flags", ["", "--isolate"])
def test_a_kernel_is_interrupted_and_killed(flags, tmp_path):
    setup, cell = WITH_WORKERS, LOOP.replace("range(3)", "range(6)")
    expected = Lab(tmp_path / "plain", first_cell(), setup, cell).digest("model, opt")
    with kernel_with(tmp_path, setup) as kernel:
        kernel.dawdle_until_resumed()
        request = kernel.start(f"%%train {flags} --every 2{cell}")
        kernel.until_ticks(5)
        kernel.interrupt()
        assert "Paused" in request.wait().text
        kernel.start("%train resume")
        kernel.dawdle_until_resumed()
        kernel.until_ticks(5)
        kernel.kill()
    with kernel_with(tmp_path, setup, seed=1) as kernel:
        kernel.must(f"%%train {flags} --resume{cell}")
        assert kernel.value("digest((model, opt)), ik.get().verdict") == (expected, "exact")


@pytest.mark.kernel
def test_a_rank_resumes_with_nccl(tmp_path):
    cell = (
        "torch.distributed.init_process_group('nccl')\nnet = nn.parallel.DistributedDataParallel(model)"
        + LOOP.replace("model(", "net(")
        + "torch.distributed.destroy_process_group()"
    )
    expected = Lab(tmp_path / "plain", first_cell(), IMAGES, LOOP).digest("model")
    with kernel_with(tmp_path, IMAGES) as kernel:
        kernel.dawdle_until_resumed()
        request = kernel.start(f"%%train --nproc 1\n{cell}")
        kernel.until_ticks(5)
        kernel.interrupt()
        assert "Paused" in request.wait().text
        kernel.must("%train stop")
        kernel.must(f"%%train --nproc 1 --resume\n{cell}")
        assert kernel.value("digest(model), ik.get().verdict") == (expected, "exact")
