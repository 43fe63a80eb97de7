"""`--isolate`, in real kernels: the same bits, controls and output as a thread, and a kernel that outlives a crash."""

import os
import random
import re
import signal

import psutil
import pytest
from kernel import SETUP, Kernel, is_running, loop, wait_until
from lab import PRELUDE, Case, read_cases, undisturbed

import interruptible_kernel as ik

pytestmark = [pytest.mark.kernel, pytest.mark.core]
SPAWN = "%config TrainMagics.start_method = 'spawn'"
CRASH = """
import ctypes
def crash_once(now, how=lambda: ctypes.string_at(0)):
    if now and not os.path.exists("crashed"):
        open("crashed", "w").close()
        how()
"""
COUNTED = "step = 0\n" + loop(4, "step += 1; {}")


def expected(cell, result, folder, setup=SETUP):
    return undisturbed(Case("", setup, cell, result), folder / "plain")[0]


def children(kernel):
    found = psutil.Process(kernel.pid).children(recursive=True)
    return [one for one in found if one.pid not in kernel.older_children and "tracker" not in str(one.cmdline())]


@pytest.mark.parametrize("case", list(read_cases()), ids=lambda case: case.name)
def test_each_shape_of_loop_is_exact_across_a_pause_and_a_stop(case, kernel, tmp_path):
    result, total = undisturbed(case, tmp_path / "plain")
    plan = f"""
def tick():
    with open("ticks", "ab") as file:
        file.write(b".")
    run = __import__("interruptible_kernel").get()
    {{{total // 3}: run.pause, {2 * total // 3}: run.stop}}.get(os.path.getsize("ticks"), int)()
"""
    kernel.must(PRELUDE + plan + case.setup)
    kernel.must(f"%%train --isolate --background\n{case.cell}")
    said = ""
    while kernel.value("str(ik.get().wait())") != "finished":
        said += kernel.must("%train resume --background")
    assert "approximate" not in said + "".join(str(message["content"]) for message in kernel.log)
    assert (kernel.value(f"digest(({case.result.strip()}\n))"), kernel.ticks) == (result, total)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_results_output_and_edits_cross_in_both_directions(kernel, method):
    kernel.must(f"%config TrainMagics.start_method = {method!r}")
    kernel.must("""
import logging, matplotlib.pyplot as plt
logging.basicConfig(level=logging.INFO, force=True)
class Meter:
    count = 0
    def add(self):
        self.count += 1
meter, history, same, weight, doomed = Meter(), [], model, model[0].weight, 1
schedule = torch.optim.lr_scheduler.StepLR(opt, 1000)
loader = DataLoader(train_set, 16, shuffle=True, num_workers=1)
""")
    cell = kernel.start("""%%train --isolate
from tqdm.notebook import tqdm
class Made:
    pid, name = os.getpid(), "made"
def later(): return len(history)
del doomed
logging.info("logged")
!echo from a shell
display({"shown": 1})
plt.plot([1, 2]); plt.show()
rows = (row for row in range(3))
for epoch in tqdm(range(10**6)):
    for x, y in loader:
        history.append(learn(model, opt, x, y)); meter.add(); schedule.step()
        rate = opt.param_groups[0]["lr"]
        print("step", len(history))
    if rate == 0.5:
        break
made = Made()
len(history)
""")
    kernel.until_ticks(8)
    kernel.interrupt()
    assert (cell.status, "Paused at" in cell.text, "--isolate --resume" in cell.text) == ("error", True, True)
    assert [
        text for text in ("logged", "from a shell", "'shown'", "step 8", "`rows`: generator") if text not in cell.text
    ] == []
    assert "Warning" not in cell.text
    assert any("image/png" in shown["data"] for shown in cell.of_kind("display_data"))
    (bar,) = (state for state in kernel.widgets.values() if state.get("_model_name") == "FloatProgressModel")
    assert bar["max"] == 10**6
    step, path = kernel.value("ik.get().step"), kernel.value("str(ik.get().checkpoint)")
    assert kernel.value("len(history), meter.count, later(), len(ik.get().metrics['step'])") == (step,) * 4
    assert kernel.value("same is model and weight is model[0].weight and weight in opt.state and 'doomed' not in dir()")
    assert kernel.value("weight.tolist()") == ik.load(path)["objects"]["model"]["0.weight"].tolist()

    kernel.must("model.eval(); x = None; opt.param_groups[0]['lr'] = 0.5")
    said = kernel.must("%train resume")
    assert "Finished" in said
    assert said.rstrip().endswith(str(kernel.value("len(history)")))
    assert bar["bar_style"] == "danger"  # tqdm's mark for a loop that was left early
    assert kernel.value("rate, model.training, type(made) is Made, Made.pid != os.getpid()") == (0.5, True, True, True)
    assert children(kernel) == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_shared_memory_files_and_patched_methods_behave_as_in_a_thread(kernel, method):
    kernel.must(f"""%config TrainMagics.start_method = {method!r}
import io, logging
block = np.zeros((4, 2)); row, as_tensor, tensor = block[1], torch.from_numpy(block), torch.zeros(3)
as_array, seen, text = tensor.numpy(), [], io.StringIO()
record = seen.append
(logger := logging.getLogger("mine {method}")).addHandler(logging.FileHandler("log"))
class Rule:
    def factor(self): return 1
rule = Rule()
write = print if {method == "spawn"} else csv.writer(open("rows", "w")).writerow
""")
    kernel.must("""%%train --isolate --background
for step in range(2):
    row[:] += 1; as_array += rule.factor()
    record((as_tensor.sum().item(), tensor.sum().item()))
    logger.warning(step); write([step]); text.write("lost")
    step or __import__("interruptible_kernel").get().pause()
""")
    kernel.until_state("paused")
    assert "any change to the StringIO in `text`" in kernel.fails("%train wait")
    kernel.must("Rule.factor = lambda self: 10\n%train resume")
    assert kernel.value("seen, block.sum().item(), open('log').read()") == ([(2, 3), (4, 33)], 4, "0\n1\n")
    assert method == "spawn" or (kernel.folder / "rows").read_text() == "0\n1\n"


def test_a_spawned_run_has_the_bits_of_a_thread_and_resumes_in_the_same_kernel(kernel, tmp_path):
    setup = SETUP + "from torch.nn.utils.parametrizations import spectral_norm\nspectral_norm(model[0])\nscale = 2"
    cell = "scale = scale * 2\n" + COUNTED.format("noise = random.random() + np.random.rand()")
    result = "model, opt, scale, noise, torch.rand(1)"
    kernel.must(f"torch.manual_seed(0)\n{setup}\n{SPAWN}")
    kernel.dawdle_until_resumed()
    request = kernel.start(f"%%train --isolate\n{cell}")
    kernel.until_ticks(2)
    kernel.click("Stop")
    assert "Stopped at" in request.wait().text
    assert ": exact." in kernel.must("%train resume")
    assert kernel.value(f"digest(({result}))") == expected(cell, result, tmp_path, setup)


@pytest.mark.parametrize(
    ("method", "setup", "named"),
    [
        ("spawn", "import threading; helper = {'lock': threading.Lock()}", "`helper` cannot be pickled (lock)"),
        ("spawn", "rows = (row for row in range(3))\ndef helper(): return rows", "`rows` cannot be pickled"),
        ("fork", "helper = itertools.cycle(DataLoader(train_set, num_workers=1))", "`helper` relies on a"),
        ("fork", "import concurrent.futures as f; helper = f.ThreadPoolExecutor(); helper.submit(int)", "a thread"),
    ],
)
def test_what_cannot_cross_is_named_before_training(kernel, method, setup, named):
    kernel.must(f"%config TrainMagics.start_method = {method!r}\n{setup}")
    assert named in kernel.fails(f"%%train --isolate\n{loop(1, 'helper')}")
    assert kernel.ticks == 0


def test_a_fork_is_used_only_where_it_can_train(kernel):
    kernel.must("from interruptible_kernel._isolation.launcher import *; from unittest.mock import patch")
    kernel.must("""def choose(gpus=1, started=False, spoilt=False):
    answers = dict(device_count=lambda: gpus, is_initialized=lambda: started, _is_in_bad_fork=lambda: spoilt)
    with patch.multiple("torch.cuda", **answers):
        return choose_start_method("")
""")
    assert kernel.value("choose(), choose(gpus=0, spoilt=True)") == ("fork", "fork")
    assert kernel.value("choose(started=True), choose(spoilt=True)") == ("spawn", "spawn")


def test_a_fork_survives_threads_and_persistent_workers_of_the_kernel(kernel):
    kernel.must("torch.set_num_threads(2); big = torch.rand(600, 600); (big @ big).sum()")
    kernel.must("loader = DataLoader(train_set, 16, num_workers=1, persistent_workers=True); list(loader)")
    assert "Finished 12 steps" in kernel.must(f"%%train --isolate\n{loop(2, '(big @ big).sum()')}")
    assert kernel.value("len(list(loader))") == 6


@pytest.mark.parametrize("seed", range(3))
def test_a_segfault_at_a_random_step_is_retried_to_the_same_bits(kernel, tmp_path, seed):
    step = random.Random(seed).randrange(1, 24) if seed else 1
    kernel.must(CRASH)
    kernel.must("%%train --isolate\nfor _ in range(9): pass")  # an earlier attempt, which no retry may pick up
    said = kernel.must(f"%%train --isolate --retries 1 --every 5\n{COUNTED.format(f'crash_once(step == {step})')}")
    assert [
        text for text in ("SIGSEGV", f"crash_once(step == {step})", "Memory in", "retry 1 of 1") if text not in said
    ] == []
    assert kernel.value("digest((model, opt)), os.getpid()") == (
        expected(COUNTED.format(""), "model, opt", tmp_path),
        kernel.pid,
    )


@pytest.mark.parametrize(
    ("flags", "death", "texts"),
    [
        ("--every 5", "os.abort()", ["SIGABRT", "line 6", "hold the last checkpoint, of step 10", "`--retries 2`"]),
        (
            "",
            "until_recorded('step == 13') or os.kill(os.getpid(), 9)",
            ["SIGKILL", "line 6", "Memory in", "their first state"],
        ),
        ("--every 5 --retries 9", "os._exit(3)", ["exit code 3", "retry 1 of 9", "same step has died twice"]),
    ],
)
def test_a_crash_leaves_the_kernel_and_says_what_the_objects_hold(kernel, flags, death, texts):
    first = kernel.value("digest(model)")
    said = kernel.fails(f"%%train --isolate {flags}\n{COUNTED.format(f'step == 13 and ({death}); time.sleep(0.02)')}")
    assert [text for text in texts if text not in said] == []
    assert "retry 2" not in said
    saved = "digest(ik.load(ik.get().checkpoint)['objects']['model'])" if flags else repr(first)
    assert kernel.value(f"str(ik.get().state), ik.get().step, digest(model) == {saved}") == ("failed", 12, True)
    assert "died" not in kernel.must("%reload_ext interruptible_kernel")


def test_a_workers_crash_is_retried_and_results_that_cannot_be_unpickled_give_way_to_the_checkpoint(kernel):
    kernel.must(f"""{CRASH}
class Crashing(Dataset):
    def __len__(self): return 96
    def __getitem__(self, index): return crash_once(index == 50) or train_set[index]
class Poison:
    def __reduce__(self): return int, ("x",)
loader = DataLoader(Crashing(), 16, num_workers=1)
""")
    said = kernel.must(f"%%train --isolate --retries 1\n{loop(1)}poison = Poison()")
    texts = "SIGSEGV", "retry 1 of 1", "`poison` cannot be unpickled", "hold the last checkpoint, of step 6"
    assert [text for text in texts if text not in said] == []
    assert kernel.value("digest(model) == digest(ik.load(ik.get().checkpoint)['objects']['model'])")


def test_a_workers_crash_is_retried_when_it_first_shows_as_a_broken_connection(kernel):
    kernel.must(f"""{CRASH}
def hang_up_and_crash():
    time.sleep(0.2)
    __import__("multiprocessing.resource_sharer").resource_sharer.stop()
    open("hung up", "w").close()
    time.sleep(0.3)
    ctypes.string_at(0)
class Crashing(Dataset):
    def __len__(self): return 96
    def __getitem__(self, index): return crash_once(index == 50, hang_up_and_crash) or train_set[index]
loader = DataLoader(Crashing(), 16, num_workers=1)
""")
    wait = "while step == 2 and not os.path.exists('hung up'): time.sleep(0.01)"
    said = kernel.must(f"%%train --isolate --retries 1\nstep = 0\n{loop(1, 'step += 1')}        {wait}")
    assert [text for text in ("SIGSEGV", "retry 1 of 1", "Finished 6 steps") if text not in said] == []


def test_an_error_shows_the_users_lines_and_the_run_goes_on_after_a_fix(kernel, tmp_path):
    kernel.must("def check(step):\n    if step == 8: {}['absent']")
    said = kernel.fails(f"%%train --isolate --every 1 --retries 1\n{COUNTED.format('check(step); time.sleep(0.05)')}")
    assert [
        text for text in ("KeyError", "{}['absent']", "check(step)", "the last checkpoint") if text not in said
    ] == []
    assert re.search(r"(?s)-> 6 +step \+= 1; check.*-> 2 +if step == 8", said), said
    assert ("interruptible_kernel/" not in said, kernel.value("repr(ik.get().error)")) == (True, "KeyError('absent')")
    kernel.must("def check(step): pass")
    assert ": exact." in kernel.must("%train resume")
    assert kernel.value("digest((model, opt))") == expected(COUNTED.format(""), "model, opt", tmp_path)


def test_force_gets_out_of_native_code_that_holds_the_interpreter(kernel):
    kernel.must("import ctypes; loader = DataLoader(train_set, 16, num_workers=2)")
    stuck = "step == 3 and (open('stuck', 'w').close(), ctypes.PyDLL(None).sleep(1000))"
    kernel.must(f"%%train --isolate --background\n{COUNTED.format(stuck)}")
    kernel.until((kernel.folder / "stuck").exists)
    said = kernel.must("%train stop --force")
    assert ("Stopped at step 2." in said, "their first state" in said) == (True, True), said
    assert (kernel.value("str(ik.get().state), ik.get().step"), children(kernel)) == (("stopped", 2), [])


def test_an_interrupt_before_the_first_step_and_a_question(kernel):
    request = kernel.start(f"%%train --isolate\nprint('loading')\ntime.sleep(1000)\n{loop()}").until_said("loading")
    kernel.interrupt()
    assert "KeyboardInterrupt" in request.wait().text
    request = kernel.start(f"%%train --isolate\nname = input('who?')\n{loop(1)}", allow_stdin=True)
    assert kernel.client.get_stdin_msg(timeout=60)["content"]["prompt"] == "who?"
    kernel.client.input("me")
    assert (request.status, kernel.value("name")) == ("ok", "me")
    assert "needs `--isolate`" in kernel.fails(f"%%train --retries 1\n{loop()}")


@pytest.mark.parametrize("flags", ["--isolate", "--nproc 2"])
def test_a_dead_kernel_leaves_a_checkpoint_and_no_orphan(tmp_path, flags):
    with Kernel(tmp_path) as kernel:
        kernel.must("loader = DataLoader(train_set, 16, num_workers=1, persistent_workers=True)")
        kernel.start(f"%%train {flags} --every off\n{loop()}")
        kernel.until_ticks(10)
        family = psutil.Process(kernel.pid).children(recursive=True)
        os.kill(kernel.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, family)), "the children to end")
        (path,) = tmp_path.rglob("step-*.pt")
        assert ik.load(path)["step"] * (2 if "nproc" in flags else 1) == kernel.ticks


def test_a_set_keeps_its_order_on_the_way_to_a_spawned_child_and_back(kernel, tmp_path):
    (case,) = [case for case in read_cases("loops.py") if "from sets" in case.name]
    result, _ = undisturbed(case, tmp_path / "plain")
    kernel.must(PRELUDE + case.setup)
    kernel.must(SPAWN)
    kernel.must(f"%%train --isolate\n{case.cell}")
    assert kernel.value(f"digest(({case.result.strip()}))") == result


def test_an_output_widget_works_in_a_child(kernel):
    kernel.must("import ipywidgets")
    assert "inside" in kernel.must(f"%%train --isolate\nwith ipywidgets.Output():\n    print('inside')\n{loop(1)}")
