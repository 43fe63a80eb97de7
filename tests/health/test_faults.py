"""Each fault is provoked for real, in a real kernel, and has to be explained in plain words."""

import os
import signal

import psutil
import pytest
from kernel import SETUP, Kernel, loop, wait_until

pytestmark = pytest.mark.kernel

FAULTY = """
import ctypes, resource, signal, threading
def segfault(): ctypes.string_at(0)
def close_what_is_not_ours():
    for name in os.listdir("/proc/self/fd"):
        if "/torch_" in os.path.realpath(f"/proc/self/fd/{name}"):
            os.close(int(name))
class Faulty(Dataset):
    def __init__(self, faults, size=96):
        self.faults, self.size = faults, size
    def __len__(self):
        return self.size
    def __getitem__(self, i):
        item = self.faults[i]() if i in self.faults and not os.path.exists("fixed") else None
        return (X[:96][i] if item is None else item), Y[i]
"""


def with_fault(kernel, fault, settings="num_workers=1", item=70):
    kernel.must(FAULTY + f"loader = DataLoader(Faulty({{{item}: lambda: {fault}}}), 16, {settings})")


def children(kernel):
    new = [child for child in psutil.Process(kernel.pid).children(True) if child.pid not in kernel.older_children]
    return [child for child in new if "resource_tracker" not in str(child.cmdline())]


@pytest.mark.parametrize(
    ("fault", "settings", "expected"),
    [
        ("1 / 0", "num_workers=2", ["loading item 70 in a worker raised ZeroDivisionError", "%train doctor"]),
        ("[][1]", "num_workers=0", ["loading item 70 raised IndexError", "more items than there are"]),
        ("torch.ones(3)", "num_workers=1", ["differ in shape"]),
        ("segfault()", "num_workers=1", ["SIGSEGV", "items [64, 65", "ctypes.string_at(0)", "not a lack of memory"]),
        ("os.abort()", "num_workers=1", ["SIGABRT", "native code"]),
        ("os.kill(os.getpid(), 9)", "num_workers=1", ["SIGKILL", "out-of-memory kill"]),
        ("torch.UntypedStorage._new_shared(2**46)", "num_workers=1", ["shared memory is full", "--shm-size"]),
        ("[open(os.devnull) for _ in range(10**7)]", "num_workers=1", ["file descriptors ran out", "ulimit"]),
        ("os.close(999)", "num_workers=1", ["closes a descriptor that it does not own"]),
        ("torch.empty(2**46)", "num_workers=0", ["more main memory"]),
    ],
)
def test_a_failed_fetch_is_explained_saved_and_resumed_after_a_fix(kernel, fault, settings, expected):
    kernel.must(
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (2000, "
        "resource.getrlimit(resource.RLIMIT_NOFILE)[1]))"
    )
    with_fault(kernel, fault, settings)
    text = kernel.fails("%%train\n" + loop(2))
    assert [
        part for part in [*expected, "Observed:", "Likely cause:", "Try:", "nothing is lost"] if part not in text
    ] == [], text
    assert children(kernel) == []
    assert kernel.value("ik.load(ik.get().checkpoint)['step'] == ik.get().step > 0")
    (kernel.folder / "fixed").touch()
    assert "Finished 12 steps" in kernel.must("%train resume")
    assert kernel.ticks == 12


def test_a_failed_next_at_the_top_of_a_step_is_saved_too(kernel):
    with_fault(kernel, "1 / 0")
    assert "nothing is lost" in kernel.fails(
        "%%train\nit = iter(loader)\nfor _ in range(6):\n    x, y = next(it)\n    learn(model, opt, x, y)"
    )
    (kernel.folder / "fixed").touch()
    assert ": exact." in kernel.must("%train resume")
    assert kernel.ticks == 6


@pytest.mark.parametrize("dataset", ["Faulty({0: lambda: 1})", "Faulty({})"], ids=["a lambda", "a notebook's class"])
def test_a_dataset_that_cannot_cross_to_a_spawned_worker(kernel, dataset):
    kernel.must(FAULTY + f"loader = DataLoader({dataset}, 16, num_workers=1, multiprocessing_context='spawn')")
    assert "into a .py file" in kernel.fails("%%train\n" + loop(1))


def test_gpu_memory_is_explained_and_the_traceback_can_be_dropped(kernel):
    kernel.must("""
import weakref
def fill():
    global held
    tensor = torch.ones(3); held = weakref.ref(tensor)
    if torch.cuda.is_available():
        torch.empty(2**42, device="cuda")
    raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
""")
    text = kernel.fails("%%train --every 5\n" + loop(2, "if epoch: fill()"))
    assert all(part in text for part in ("GPU's memory is full", "nothing is lost", "`%train stop` frees them"))
    assert kernel.value("held() is not None")
    kernel.must("%train stop")
    assert kernel.value("held() is None, type(ik.get().error).__name__") == (True, "OutOfMemoryError")


DEATHS = "get_ipython().magics_manager.registry['TrainMagics']._notebook.crash_notices.deaths.messages"


def test_a_dead_worker_breaks_neither_an_idle_kernel_nor_another_cell(kernel):
    for is_idle in (True, False):
        kernel.must("batches = iter(DataLoader(train_set, num_workers=1)); next(batches);")
        worker = kernel.value("batches._workers[0].pid")
        if is_idle:
            os.kill(worker, signal.SIGKILL)
            wait_until(lambda: psutil.Process(worker).status() == "zombie")  # noqa: B023
        said = kernel.must(f"os.kill({worker}, 9)\nwhile not {DEATHS}: time.sleep(0.01)\nprint('unharmed')")
        assert "unharmed" in said
        assert "killed by signal" in said


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("threading.Event().wait()", ["loading items [64, 65", "in __getitem__()", "stuck on an item"]),
        ("(lambda: 0)", ["could not send a batch", "waits for that batch for ever"]),
    ],
    ids=["a worker hangs", "a batch is lost"],
)
def test_a_hung_loader_is_reported_and_force_gets_out_with_a_checkpoint(kernel, fault, expected):
    with_fault(
        kernel,
        fault,
        "num_workers=1, collate_fn=lambda b: b[6][0] if callable(b[6][0]) else torch.utils.data.default_collate(b)",
    )
    cell = kernel.run("%%train --background --stall 1s\n" + loop(1)).until_said("Nothing was killed")
    assert [
        part for part in [*expected, "is waiting for the loader", "for x, y in loader"] if part not in cell.text
    ] == [], cell.text
    kernel.until(lambda: "stalled" in kernel.panel())
    assert "Stopped at" in kernel.must("%train stop --force")
    assert (kernel.value("ik.load(ik.get().checkpoint)['step']"), children(kernel)) == (4, [])


def test_a_slow_first_step_an_evaluation_and_a_pause_raise_no_alarm(kernel):
    cell = kernel.run("""%%train --background --stall 1s
for epoch in range(2):
    for i, (x, y) in enumerate(loader):
        time.sleep(2 * (epoch == i == 0))
        learn(model, opt, x, y)
    time.sleep(2)
""")
    kernel.until_ticks(2)
    kernel.must("%train pause\ntime.sleep(2)\n%train resume --background\n%train wait")
    assert "No step has ended" not in "".join(message["content"].get("text", "") for message in kernel.log)
    assert cell.status == "ok"


def test_native_code_that_cannot_be_left_is_never_called_stopped(kernel):
    kernel.must("import threading; lock = threading.Lock(); lock.acquire();")
    cell = kernel.run("%%train --background --stall 1s\n" + loop(2, "if epoch: lock.acquire()")).until_said(
        "not waiting for the loader"
    )
    assert "lock.acquire()" in cell.text
    assert "is not stopped" in kernel.fails("%train stop --force")
    assert kernel.value("str(ik.get().state)") == "running"
    kernel.must("lock.release()")
    kernel.until_state("stopped")


def test_warnings_of_descriptors_growth_and_a_loss_that_is_not_finite(kernel):
    kernel.must(
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1000, "
        "resource.getrlimit(resource.RLIMIT_NOFILE)[1]))"
    )
    kernel.must("files, kept = [open(os.devnull) for _ in range(800)], []")
    leak = "kept.append(torch.ones(250_000)); time.sleep(0.04); loss = loss if len(kept) < 7 else math.nan"
    cell = kernel.run("%%train --background --every off --exclude kept\n" + loop(extra=leak))
    for warning in ("descriptors are running out", "stopped being finite at step 7", "Memory grows steadily"):
        cell.until_said(warning)
    assert list(kernel.folder.rglob("*.pt"))


def test_200_runs_leak_nothing(kernel):
    kernel.must(
        """
import gc, threading, ipywidgets
def census():
    while any(thread.name.startswith("train-") for thread in threading.enumerate()): time.sleep(0.05)
    gc.collect()
    sent = threading.Event()  # messages that wait to be sent refer to widgets
    get_ipython().kernel.iopub_thread.schedule(sent.set), sent.wait()
    gc.collect()
    objects = gc.get_objects()
    kinds = (ipywidgets.Widget, nn.Module, torch.Tensor)
    counts = [sum(issubclass(type(one), kind) for one in objects) for kind in kinds]
    files = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return [sum("train_runs" in file for file in files), *counts], len(objects)
def runs(count):
    for run in range(count):
        try:
            cell = SETUP + "for x, y in [(X, Y)] * 2:\\n    learn(model, opt, x, y) / " + str(run % 2)
            get_ipython().run_cell_magic("train", "", cell)
        except ZeroDivisionError:
            pass
"""
        + f"SETUP = {SETUP!r}"
    )
    (before, objects_before), (after, objects_after) = (
        kernel.value("runs(20) or census()"),
        kernel.value("runs(200) or census()"),
    )
    assert after == before
    assert objects_after - objects_before < 20_000


@pytest.mark.parametrize(
    ("death", "expected"),
    [
        ("segfault()", ["SIGSEGV", "ctypes.string_at(0)", "native code"]),
        ("os.abort()", ["SIGABRT", "if ticks == 9: until_recorded('ticks == 9'); os.abort()"]),
        ("os.kill(os.getpid(), 9)", ["SIGKILL", "if ticks == 9", "kill from outside"]),
    ],
)
def test_the_next_kernel_tells_of_a_crash_once(tmp_path, death, expected):
    with Kernel(tmp_path) as kernel:
        kernel.must(FAULTY + "ticks = 0")
        kernel.send(
            "%%train job --every 4 --dir elsewhere\n"
            + loop(extra=f"ticks += 1\n        if ticks == 9: until_recorded('ticks == 9'); {death}")
        )
        wait_until(lambda: not kernel.manager.is_alive())
    with Kernel(tmp_path, cells=[]) as kernel:
        said = kernel.must("%load_ext interruptible_kernel")
        expected = [
            *expected,
            "`job`, after step 8",
            "Memory in its last seconds",
            "not point to memory",
            "%%train job --resume --dir elsewhere",
        ]
        assert [part for part in expected if part not in said] == [], said
        assert kernel.must("%reload_ext interruptible_kernel") == ""


def test_a_kill_straight_after_a_pause_is_reported_with_that_checkpoint(tmp_path):
    with Kernel(tmp_path) as kernel:
        cell = kernel.send("%%train job\n" + loop())
        kernel.until_ticks()
        kernel.interrupt()
        cell.wait()
        kernel.kill()
    (saved,) = tmp_path.glob("train_runs/*/job/*/*.pt")
    with Kernel(tmp_path, cells=[]) as kernel:
        said = kernel.must("%load_ext interruptible_kernel")
    assert [part for part in ("while it was paused", saved.name) if part not in said] == [], said


def test_a_restart_mid_step_is_no_crash_and_the_next_kernel_says_what_was_saved(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.send("%%train job --every 2\n" + loop())
        kernel.until_ticks(4)
        with kernel.step_held_open():
            kernel.manager.shutdown_kernel()
    with Kernel(tmp_path, cells=[]) as kernel:
        said = kernel.must("%load_ext interruptible_kernel")
    expected = ["restarted or shut down", "no time to save", "Saved: step ", "`%%train job --resume --every 2`"]
    assert ([part for part in expected if part not in said], "died" in said) == ([], False), said


def test_doctor_names_each_bad_item(kernel):
    kernel.must(
        FAULTY
        + """
from interruptible_kernel._health import doctor; doctor.HANG_AFTER = 3
open("cat.bin", "w").close()
faults = {0: segfault, 3: lambda: 1 / len(open("cat.bin").read()), 20: threading.Event().wait}
faults[31] = lambda: X[0] * math.nan
loader = DataLoader(Faulty(faults | {40: lambda: torch.ones(5), 41: lambda: "text"}, size=98), 16)
"""
    )
    said = kernel.must("%train doctor loader")
    expected = [
        "8 bad items",
        "item 0: crashes the process with SIGSEGV",
        "item 3 (cat.bin): raises ZeroDivisionError",
        "item 20: hangs",
    ]
    expected += [
        "item 31: holds NaN",
        "item 40: will not collate: it is (float32[5], int64[])",
        "item 41: will not",
        "item 97: out of range",
    ]
    assert [part for part in expected if part not in said] == [], said
    assert children(kernel) == []


def test_doctor_finds_the_setting_that_cures_a_fault_in_the_worker_set_up(kernel):
    kernel.must(FAULTY + "from interruptible_kernel._health import doctor; doctor.HANG_AFTER = 8")
    kernel.must("loader = DataLoader(Faulty(dict.fromkeys(range(96), close_what_is_not_ours)), 4, num_workers=2)")
    said = kernel.must("%train doctor loader")
    assert all(part in said for part in ("fine alone", "worker set-up", "file_system", "num_workers=0")), said
    assert "fine too" in kernel.must("%train doctor train_set")


def test_doctor_can_be_interrupted_and_checks_the_machine(kernel):
    with_fault(kernel, "time.sleep(25)")
    cell = kernel.start("%train doctor loader.dataset").until_said("/96 items")
    kernel.interrupt()
    assert "Interrupted." in cell.wait().text
    assert children(kernel) == []
    assert "not a loader or a dataset" in kernel.fails("%train doctor opt")
    assert all(
        row in kernel.must("%train doctor")
        for row in ("memory", "shared memory", "open files", "disk", "start method", "widgets")
    )
