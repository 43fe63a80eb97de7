"""`--nproc`, in real kernels, with gloo."""

import psutil
import pytest
import torch
from kernel import Kernel
from rank_programs import RESULT, SETUP, cell, undisturbed

import interruptible_kernel as ik


def stopping_at(epoch):
    is_time = f"rank == dist.get_world_size() - 1 and epoch == {epoch} and os.path.exists('stop')"
    return f"{is_time} and (os.remove('stop'), ik.get().stop())"


@pytest.mark.core
def test_two_ranks_interrupted_and_resumed_in_a_new_kernel_equal_two_undisturbed(kernel, tmp_path):
    expected = undisturbed(kernel, 2, cell())
    kernel.dawdle_until_resumed()
    request = kernel.start(f"%%train --nproc 2\n{cell()}")
    kernel.until_ticks(15)
    family = psutil.Process(kernel.pid).children(recursive=True)
    sockets = getattr(psutil.Process, "net_connections", None) or psutil.Process.connections  # before psutil 6
    assert {one.laddr.ip for member in family for one in sockets(member) if one.status == "LISTEN"} == {"127.0.0.1"}
    kernel.interrupt()
    assert "Paused at" in request.wait().text
    path = kernel.value("str(ik.get().checkpoint)")
    saved = torch.load(path, weights_only=True)
    assert kernel.value("model[0].weight.tolist(), net is model, rank") == (
        saved["objects"]["model"]["0.weight"].tolist(),
        True,
        0,
    )
    assert (
        len({tensor.data_ptr() for tensor in saved["ranks"][0]["tensors"]} - {t.data_ptr() for t in saved["tensors"]})
        < 8
    )
    assert [one.name for one in (tmp_path / path).parent.glob("step-*")] == [path.rpartition("/")[2]]
    kernel.must("%train stop")
    with Kernel(tmp_path, seed=1) as second:
        second.must(SETUP)
        assert ": exact." in second.must(f"%%train --nproc 2 --resume\n{cell()}")
        assert (second.value(RESULT), second.ticks) == expected


@pytest.mark.parametrize(("wrap", "ranks"), [("ddp", 3), ("fsdp", 2)])
def test_a_stop_asked_for_by_the_last_rank_resumes_exactly(kernel, tmp_path, wrap, ranks):
    code = cell(wrap, stopping_at(1))
    expected = undisturbed(kernel, ranks, code)
    (tmp_path / "stop").touch()
    kernel.dawdle_until_resumed()
    assert "Stopped at epoch 2/3" in kernel.fails(f"%%train --nproc {ranks} --every 2\n{code}")
    kernel.must(SETUP + "model = mlp()")
    said = kernel.must(f"%%train --nproc {ranks} --resume\n{code}")
    assert (": exact." in said, "approximate" in said) == (True, False), said
    assert (kernel.value(RESULT), kernel.ticks) == expected
    kernel.must(SETUP)
    assert "had finished" in kernel.must(f"%%train --nproc {ranks} --resume\n{code}")
    assert kernel.value(RESULT) == expected[0]


def test_sharded_state_loads_in_one_process_is_verified_and_resumes_on_other_ranks(kernel, tmp_path):
    import torch.distributed.checkpoint as dcp

    code = cell("fsdp", stopping_at(0), epochs=9)
    kernel.must(SETUP)
    (tmp_path / "stop").touch()
    kernel.fails(f"%%train --nproc 2\n{code}")
    path = tmp_path / kernel.value("str(ik.get().checkpoint)")
    (folder,) = path.parent.glob("*.shards")
    whole, trained = ik.load(path)["objects"]["model"], kernel.value("digest(model)")
    assert "model" not in torch.load(path, weights_only=True)["objects"]
    assert kernel.value("model[4].weight.tolist(), type(model).__name__") == (whole["4.weight"].tolist(), "Sequential")
    theirs = {"model": {name: torch.zeros_like(tensor) for name, tensor in whole.items()}}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(theirs, checkpoint_id=folder)
    torch.testing.assert_close(theirs["model"], dict(whole), rtol=0, atol=0)
    kernel.must("model = mlp()\n%train load")
    assert kernel.value("digest(model)") == trained

    shard = max(folder.glob("*.distcp"))
    sound = shard.read_bytes()
    shard.write_bytes(sound[:-300] + bytes([sound[-300] ^ 1]) + sound[-299:])
    with pytest.raises(ik.TrainingError, match="does not match its checksum"):
        ik.load(path)
    shard.write_bytes(sound)

    said = kernel.must(f"%%train --nproc 3 --resume --keep 1\n{code}")
    assert "the number of ranks was 2 and is now 3" in said
    assert kernel.value("[one[:3] for one in everyones], len({one[4] for one in everyones})") == (
        [(r, r, 3) for r in range(3)],
        3,
    )
    assert (folder.exists(), len(list(path.parent.glob("*.shards")))) == (False, 1)


@pytest.mark.core
def test_a_dead_rank_is_named_and_retried(kernel):
    crash = "rank == 1 and epoch == 1 and os.path.exists('crash') and (os.remove('crash'), os.abort())"
    expected, _ = undisturbed(kernel, 2, cell(extra=crash))
    (kernel.folder / "crash").touch()
    said = kernel.must(f"%%train --nproc 2 --retries 1 --every 2\n{cell(extra=crash)}")
    assert [text for text in ("Rank 1 died", "SIGABRT", "os.abort()", ": exact.") if text not in said] == []
    assert kernel.value(RESULT) == expected
    said = kernel.fails(f"%%train --nproc 2\n{cell(extra='1 / (rank - 1)')}")
    assert ("Rank 1: Failed" in said, "ZeroDivisionError" in said) == (True, True), said


def test_spawned_ranks_with_unequal_batches_pause_and_all_take_a_new_learning_rate(kernel):
    kernel.must(SETUP + "%config TrainMagics.start_method = 'spawn'")
    request = kernel.start("""%%train --nproc 2
dist.init_process_group("gloo")
net = DistributedDataParallel(nn.Linear(8, 3))
opt = torch.optim.SGD(net.parameters(), 0.01)
while opt.param_groups[0]["lr"] != 0.5:
    with net.join():
        for x, y in DataLoader(Subset(train_set, range(16 + 8 * dist.get_rank())), 8):
            learn(net, opt, x, y)
""")
    kernel.until_ticks(20)
    kernel.click("Pause")
    request.until_said("Paused at")
    kernel.click("Background")
    request.wait()
    kernel.must("opt.param_groups[0]['lr'] = 0.5\n%train save")
    assert "Finished" in kernel.must("%train resume")


@pytest.mark.frameworks
def test_accelerate(kernel, tmp_path):
    code = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
opt = torch.optim.Adam(model.parameters())
net, opt, loader = accelerator.prepare(model, opt, DataLoader(train_set, 8, shuffle=True))
everyones = accelerator.num_processes
for epoch in range(3):
    for x, y in loader:
        with accelerator.accumulate(net):
            accelerator.backward(F.cross_entropy(net(x), y))
            tick()
            opt.step()
            opt.zero_grad()
"""
    expected = undisturbed(kernel, 2, code)
    kernel.dawdle_until_resumed()
    request = kernel.start(f"%%train --nproc 2\n{code}")
    kernel.until_ticks(15)
    kernel.click("Stop")
    assert "Stopped at" in request.wait().text
    kernel.must(SETUP + "model = mlp()")
    assert ": exact." in kernel.must(f"%%train --nproc 2 --resume\n{code}")
    assert (kernel.value(RESULT), kernel.ticks, kernel.value("everyones")) == (*expected, 2)


@pytest.mark.core
def test_ranks_agree_on_checkpoints_without_allocating_outside_the_gil(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONMALLOC", "debug")  # aborts at once, where the usual allocator crashes now and then
    with Kernel(tmp_path) as kernel:
        kernel.must(SETUP)
        kernel.must(f"%%train --nproc 2 --every 2\n{cell()}")
        assert kernel.value("ik.get().step") == 18
