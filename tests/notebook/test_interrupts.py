"""Real signals to a real kernel."""

import os
import random
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from kernel import SETUP, Kernel, is_running, loop, wait_until

pytestmark = [pytest.mark.kernel, pytest.mark.core]


def plain_result(kernel, cell, result="model, opt"):
    """Leaves the kernel as it found it."""
    seed = "torch.manual_seed(5); random.seed(5); np.random.seed(5)\n"
    kernel.must(seed + SETUP + cell)
    expected = kernel.value(f"digest(({result}))")
    kernel.must(seed + SETUP)
    kernel.dawdle_until_resumed()
    return expected


def test_interrupt_pauses_saves_and_drops_queued_cells(kernel):
    expected = plain_result(kernel, loop(8))
    cell = kernel.start("%%train job\n" + loop(8))
    queued = kernel.send("ran = True")
    kernel.until_ticks(5)
    kernel.interrupt()
    assert (cell.status, queued.status) == ("error", "aborted")
    assert "Paused at epoch" in cell.text
    assert "%train resume" in cell.text
    assert "Traceback" not in cell.text
    saved = torch.load(kernel.value("str(ik.get().checkpoint)"), weights_only=True)
    assert saved["step"] == kernel.value("ik.get().step") == int(saved["objects"]["opt"]["state"][0]["step"])
    assert saved["objects"]["model"]["0.weight"].tolist() == kernel.value("model[0].weight.tolist()")
    assert "Finished 48 steps" in kernel.must("%train resume")
    assert kernel.value("digest((model, opt))") == expected


def test_no_state_is_torn_by_200_interrupts_at_random_moments(kernel):
    kernel.must("""
other = mlp(); other_opt = torch.optim.Adam(other.parameters()); done = 0
def counts():
    steps = [int(state["step"]) for o in (opt, other_opt) for state in o.state.values()]
    return {done, *steps, int(model[1].num_batches_tracked), int(other[1].num_batches_tracked), ik.get().step}
""")
    cell = kernel.start("""%%train
while True:
    for x, y in loader:
        for net, optimizer in ((model, opt), (other, other_opt)):
            F.cross_entropy(net(x), y).backward()
        opt.step(); other_opt.step()
        opt.zero_grad(); other_opt.zero_grad()
        done += 1
        open("ticks", "ab", buffering=0).write(b".")
""")
    chance = random.Random(0)
    for _ in range(200):
        kernel.until_ticks(2)
        time.sleep(chance.uniform(0, 0.01))
        kernel.interrupt()
        assert cell.status == "error"
        assert kernel.value("len(counts()), all(p.grad is None for p in model.parameters())") == (1, True)
        cell = kernel.send("%train resume")
    kernel.until_ticks(2)
    kernel.interrupt()
    cell.wait()


def test_a_burst_of_interrupts_tears_nothing(kernel):
    expected = plain_result(kernel, loop(8))
    cell = kernel.start("%%train\n" + loop(8))
    kernel.until_ticks()
    for _ in range(20):
        kernel.interrupt()
        time.sleep(0.004)
    assert "Paused" in cell.wait().text
    kernel.must("%train resume")
    assert kernel.value("digest((model, opt))") == expected


def test_interrupt_while_idle_pauses_a_background_run(kernel):
    cell = kernel.run("%%train --background\n" + loop())
    kernel.until_ticks()
    kernel.interrupt()
    cell.until_said("Paused at")
    assert kernel.value("str(ik.get().state), ik.get().checkpoint.exists()") == ("paused", True)


def test_interrupt_of_another_cell_leaves_the_run_alone(kernel):
    kernel.must("%%train --background\n" + loop())
    other = kernel.start("print('asleep', flush=True); time.sleep(60)").until_said("asleep")
    kernel.interrupt()
    assert "KeyboardInterrupt" in other.wait().text
    kernel.until_ticks(10)
    assert kernel.value("str(ik.get().state)") == "running"


def test_interrupt_before_the_first_step_ends_the_cell_as_usual(kernel):
    cell = kernel.start("%%train\nprint('loading', flush=True)\ntime.sleep(60)\n" + loop()).until_said("loading")
    kernel.interrupt()
    assert cell.status == "error"
    assert "KeyboardInterrupt" in cell.text
    assert "time.sleep(60)" in cell.text
    assert kernel.value("str(ik.get().state), ik.get().checkpoint") == ("stopped", None)


def test_insisting_ends_the_cell_and_the_request_stays_pending(kernel):
    cell = kernel.start("%%train\n" + loop())
    kernel.until_ticks()
    with kernel.step_held_open():
        kernel.until(lambda: (kernel.interrupt(), time.sleep(0.3), kernel.receive(), cell.is_done)[-1])
        assert "in tick()" in cell.text
        assert "%train stop --force" in cell.text
        assert kernel.value("str(ik.get().state)") == "running"
    cell.until_said("Paused at")


def test_force_gives_up_on_a_step_and_saves_none_of_it(kernel):
    kernel.must("%%train --background --every off\n" + loop())
    kernel.until_ticks()
    with kernel.step_held_open():
        assert "half a step" in kernel.must("%train stop --force")
    assert kernel.value("str(ik.get().state), ik.get().checkpoint") == ("stopped", None)


def new_children(kernel):
    """Not the shell that leads the process group in which forked children spend a run."""
    children = psutil.Process(kernel.pid).children()
    return [child for child in children if child.pid not in kernel.older_children and child.name() != "sh"]


def is_safe_from_sigint(process):
    masks = re.findall(r"Sig(?:Blk|Ign):\s+(\w+)", Path(f"/proc/{process.pid}/status").read_text())
    return any(int(mask, 16) >> (signal.SIGINT - 1) & 1 for mask in masks)


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("started", ["by the run", "before, persistent", "before, part-way"])
def test_loader_workers_survive_interrupts(kernel, context, started):
    kernel.must(f"""
%unload_ext interruptible_kernel
__spec__ = None  # which `%reset` has removed, and plain multiprocessing needs
loader = DataLoader(train_set, 4, num_workers=1, persistent_workers=True, multiprocessing_context={context!r})
batches = iter(loader) if {started != "by the run"} else None
first = batches and next(batches)
if "persistent" in {started!r}: del batches
%load_ext interruptible_kernel
""")
    kernel.dawdle_until_resumed()
    source = "batches" if "part-way" in started else "loader"
    cell = kernel.start(f"%%train\nfor x, y in {source}:\n    learn(model, opt, x, y)\nfor x, y in loader: pass")
    kernel.until_ticks(2)
    with kernel.step_held_open():
        kernel.until(lambda: all(map(is_safe_from_sigint, new_children(kernel))), "the worker to take its message")
        kernel.interrupt()
    assert "Paused" in cell.wait().text
    kernel.interrupt()
    assert "Finished" in kernel.must("%train resume")


@pytest.mark.parametrize("flags", ["", "--isolate"])
def test_workers_from_a_fork_server_that_the_set_up_started_survive_interrupts(kernel, flags):
    kernel.must("""
multiprocessing.set_start_method("forkserver", force=True)
loader = DataLoader(train_set, 4, num_workers=1)
first = next(iter(loader))
""")
    kernel.dawdle_until_resumed()
    cell = kernel.start(f"%%train {flags}\n" + loop(2))
    kernel.until_ticks(2)
    kernel.interrupt()
    assert "Paused" in cell.wait().text
    assert "Finished 48 steps" in kernel.must("%train resume")


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_a_pool_that_was_not_forked_is_kept_from_interrupts_during_the_run_alone(kernel, context):
    kernel.must(POOL.replace('"fork"', repr(context)))
    cell = kernel.start("%%train\n" + loop(extra="assert ask(epoch) == 2 * epoch"))
    kernel.until_ticks()
    kernel.interrupt()
    assert "Paused" in cell.wait().text
    kernel.must("%train resume --background")
    kernel.until_ticks()
    assert "Stopped" in kernel.must("%train stop")
    kernel.must("nap = pool.submit(exec, \"import time; open('asleep', 'w'); time.sleep(999)\", {})")
    kernel.until((kernel.folder / "asleep").exists)
    kernel.interrupt()
    assert kernel.value("type(nap.exception()).__name__, pool.shutdown()") == ("KeyboardInterrupt", None)


SERVER = """
import multiprocessing
forking = multiprocessing.get_context("fork")
def serve(pipe):
    while True:
        pipe.send(2 * pipe.recv())
near, far = forking.Pipe()
server = forking.Process(target=serve, args=(far,), daemon=True)
server.start()
far.close()
def ask(number):
    near.send(number)
    return near.recv()
ask(0)
"""
POOL = """
import concurrent.futures, multiprocessing, operator
pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
def ask(number):
    return pool.submit(operator.mul, 2, number).result()
ask(0)
"""


@pytest.mark.parametrize(
    ("set_up", "flags"), [(SERVER, ""), (POOL, ""), (SERVER, "--isolate")], ids=["pipe", "pool", "isolated"]
)
def test_processes_that_the_set_up_forked_survive_interrupts(kernel, set_up, flags):
    kernel.must(set_up)
    (child,) = new_children(kernel)
    cell = kernel.start(f"%%train {flags}\n" + loop(extra="assert ask(epoch) == 2 * epoch"))
    kernel.until_ticks()
    kernel.interrupt()
    assert "Paused" in cell.wait().text
    kernel.interrupt()
    kernel.must("%train resume --background")
    kernel.until_ticks()
    assert "Stopped" in kernel.must("%train stop")
    assert kernel.value("ask(21)") == 42
    assert os.getpgid(child.pid) == kernel.pid
    child.kill()


def test_processes_that_the_set_up_forked_end_with_a_kernel_that_is_killed(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.must(POOL)
        kernel.must("%%train --background\n" + loop(extra="ask(epoch)"))
        kernel.until_ticks()
        children = psutil.Process(kernel.pid).children()
        assert any(os.getpgid(child.pid) != kernel.pid for child in children)
        os.killpg(kernel.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, children)), "the kernel's children to end")


@pytest.mark.parametrize("how", ["SIGTERM", "shutdown request", "restart"])
def test_the_kernels_end_leaves_a_checkpoint_that_resumes_exactly(tmp_path, how):
    with Kernel(tmp_path) as kernel:
        expected = plain_result(kernel, loop(30))
        (tmp_path / "ticks").unlink()
        kernel.start("%%train --every off" + " --background" * (how != "restart") + "\n" + loop(30))
        kernel.until_ticks(5)
        if how == "SIGTERM":
            os.kill(kernel.pid, signal.SIGTERM)
        else:
            kernel.manager.shutdown_kernel() if how == "restart" else kernel.client.shutdown()
        wait_until(lambda: not kernel.manager.is_alive())
    with Kernel(tmp_path, seed=1) as kernel:
        assert ": exact." in kernel.must("%%train --resume\n" + loop(30))
        assert (kernel.value("digest((model, opt))"), kernel.ticks) == (expected, 180)
