"""What only the main thread can do, or only it has, works under `%%train` too."""

import psutil
import pytest
from kernel import loop

pytestmark = [pytest.mark.kernel, pytest.mark.core]

TIME_OUT = """
import signal, subprocess, threading
def give_up(number, frame):
    raise TimeoutError("too slow")
def limited(work, seconds=0.1):
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        work()
    except TimeoutError as error:
        return str(error)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
def spin():
    while True: pass
"""
INSTALL = "signal.signal(signal.SIGALRM, give_up)\n"


@pytest.mark.parametrize("flags", ["", "--background", "--isolate"])
def test_an_alarm_times_out_sleeping_computing_and_a_subprocess(kernel, flags):
    kernel.must(TIME_OUT)
    works = "lambda: time.sleep(999), spin, lambda: subprocess.run(['sleep', '999'], capture_output=True)"
    step = f"said += [limited(work) for work in ({works})] if len(said) < 3 else []"
    kernel.must(f"%%train {flags}\n{INSTALL}said = []\n" + loop(1, step))
    kernel.until_state("finished")
    assert kernel.value("said") == ["too slow"] * 3
    assert kernel.value("signal.signal(signal.SIGALRM, signal.SIG_DFL) is give_up") == (flags != "--isolate")


def test_a_handler_from_an_earlier_cell_raises_in_the_run(kernel):
    kernel.must(TIME_OUT + INSTALL + "asked = []\nsignal.signal(signal.SIGUSR1, lambda *_: asked.append(epoch))")
    kernel.must("%%train\n" + loop(1) + "said = limited(spin)\nos.kill(os.getpid(), signal.SIGUSR1)\nseen = asked[:]")
    assert kernel.value("said, seen, signal.getsignal(signal.SIGALRM) is give_up") == ("too slow", [0], True)
    kernel.must("for number in (signal.SIGALRM, signal.SIGUSR1): signal.signal(number, signal.SIG_DFL)")


def test_a_call_that_no_signal_can_wake_is_named(kernel):
    kernel.must(TIME_OUT + "near, far = os.pipe()")
    cell = kernel.run(f"%%train --background\n{INSTALL}" + loop(1) + "said = limited(lambda: os.read(near, 1), 1)")
    assert "os.read(near, 1)" in cell.until_said("time-out of its own").text
    kernel.must("os.write(far, b'.')\n%train wait\nsignal.signal(signal.SIGALRM, signal.SIG_DFL)")
    assert kernel.value("said") == "too slow"


@pytest.mark.parametrize("flags", ["", "--background"])
def test_thread_local_state_carries_in_and_back_out(kernel, flags):
    kernel.must("""import sqlite3, sys, threading, types
class Policy(threading.local):
    def __init__(self):
        self.name = "default"
library = sys.modules["library"] = types.ModuleType("library")
library.state, library.policy = threading.local(), Policy()
library.state.run, library.state.done, library.policy.name = "first", True, "mixed"
library.state.pool = {"main": sqlite3.connect(":memory:")}
torch.set_autocast_cpu_dtype(torch.float16)
def cast():
    with torch.autocast("cpu"):
        return str(model[0](X).dtype)
del library""")
    kernel.must(f"""%%train {flags}
library = sys.modules["library"]
inside = sorted(vars(library.state)), library.state.run, library.policy.name, cast()
library.state.run = "second"
del library.state.done
torch.set_autocast_cpu_dtype(torch.bfloat16)
""")
    kernel.until_state("finished")
    assert kernel.value("inside") == (["done", "run"], "first", "mixed", "torch.float16")
    after = "sorted(vars(library.state)), library.state.run, cast()"
    assert kernel.value(after) == (["pool", "run"], "second", "torch.bfloat16")


def test_context_variables_carry_in_and_back_out(kernel):
    kernel.must("import contextvars; tag = contextvars.ContextVar('tag'); tag.set('before')")
    cell = "inside = tag.get(None); tag.set('after');"
    after = f"get_ipython().run_cell_magic('train', '', {cell!r}) or tag.get()"
    assert kernel.value(f"not tag.set('before'), {after}, inside") == (False, "after", "before")


def test_the_cell_has_an_event_loop_and_its_tasks_go_on(kernel):
    kernel.must("""import asyncio
async def later():
    while not os.path.exists("go"):
        await asyncio.sleep(0.01)
    open("done", "w").close()""")
    start = "events = asyncio.get_event_loop()\nwoke = events.run_until_complete(asyncio.sleep(0, 7))\n"
    kernel.must(f"%%train\n{start}task = events.create_task(later())\n" + loop(1))
    (kernel.folder / "go").touch()
    kernel.until((kernel.folder / "done").exists)
    assert kernel.value("woke") == 7


def test_locals_and_recursion(kernel):
    kernel.must("""import sys
def fit(epochs=1, smoothing=0.1):
    settings = locals()
    for x, y in loader:
        loss = learn(model, opt, x, y)
    return sorted(settings), sorted(locals())
def depth(n=0):
    try:
        return depth(n + 1)
    except RecursionError:
        return n
plain, deepest = fit(), depth()""")
    kernel.must("%%train\nnames, ours = fit(), depth()")
    assert kernel.value("names == plain, ours >= deepest") == (True, True)


def test_a_subprocess_takes_its_own_interrupt_but_not_the_runs(kernel):
    cell = kernel.start(
        "%%train\nimport signal, subprocess\nfirst, second = [subprocess.Popen(['sleep', '999']) for _ in 'ab']\n"
        "first.send_signal(signal.SIGINT)\ncodes = first.wait(), os.system('kill -INT $$'), os.system('exit 3')\n"
        + loop()
    )
    kernel.until_ticks()
    kernel.interrupt()
    assert "Paused" in cell.wait().text
    assert kernel.value("codes, second.poll()") == ((-2, 2, 768), None)
    kernel.must("%train stop\nsecond.kill(); second.wait()")


@pytest.mark.parametrize("line", ["subprocess.run(['sleep', '999'])", "os.system('sleep 999')", "!sleep 999"])
def test_an_interrupt_before_the_first_step_ends_a_subprocess(kernel, line):
    def sleepers():
        return [one for one in psutil.Process(kernel.pid).children(recursive=True) if one.name() == "sleep"]

    cell = kernel.start(f"%%train\nimport subprocess\n{line}\n" + loop())
    kernel.until(sleepers)
    kernel.interrupt()
    assert (cell.status, kernel.ticks) == ("error", 0)
    kernel.until(lambda: all(one.status() == psutil.STATUS_ZOMBIE for one in sleepers()))
