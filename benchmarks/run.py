"""Measures what safety costs, in a real kernel: `python benchmarks/run.py [PART ...]`.

Contenders take turns within one run. Each row gives medians, and the ratio that the target is about.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import buffers
import loaders
import python_code
from measuring import in_turn, show, timed

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))

from kernel import Kernel  # noqa: E402

EPOCHS = (
    "for epoch in range({}):\n    for x, y in loader:\n        loss = F.cross_entropy(model(x), y)\n        "
    "opt.zero_grad(); loss.backward(); opt.step()\n"
)


def steps(kernel):
    for title, width, batch, epochs, rounds in (("tiny model", 48, 32, 6, 15), ("10 ms steps", 700, 128, 1, 11)):
        count = kernel.value(f"make_model({width}, {batch})") * epochs
        cell = EPOCHS.format(epochs)
        contenders = {
            "ours": lambda: timed(kernel, "%%train", cell) / count,
            "plain": lambda: timed(kernel, "", cell) / count,
        }
        if width == 48 and kernel.value("has_lightning()"):
            contenders["Lightning"] = lambda: kernel.value("lightning_step()")
        show(f"Step, {title}", in_turn(rounds, **contenders), unit=1e6, name="µs")


def checkpoints(kernel):
    size = kernel.value("make_large_state()")
    print(f"State: {size / 1e6:,.0f} MB")
    kernel.must("%%train large --background --every 1000h\n" + "while True:\n    large_step()")
    kernel.until(lambda: kernel.value("ik.get().step > 50"))
    kernel.must("time.sleep(2)")
    extra = kernel.value("memory() - memory_before")
    peers = {name: lambda name=name: kernel.value(f"peer({name!r})") for name in kernel.value("list(PEERS)")}
    show("Stall per periodic checkpoint", in_turn(5, ours=lambda: kernel.value("periodic_stall()"), **peers))
    peers = {
        name: lambda name=name: kernel.value(f"peer({name!r})")
        for name in ("torch.save with fsync", "raw direct write")
    }
    show("Interrupt to a paused run", in_turn(5, ours=lambda: kernel.value("pause_time()"), **peers))
    show(
        "Step during a write",
        in_turn(ours=lambda: kernel.value("step_time(True)"), no_write=lambda: kernel.value("step_time(False)")),
    )
    held = kernel.value("memory()")
    kernel.must("%train stop")
    print(
        f"Extra memory: {extra / size:.3f} times the state; "
        f"{(held - kernel.value('memory()')) / size:.3f} times given back"
    )
    loads = {"ours": "ik.load(ik.get().checkpoint)", "torch.load": "torch.load(ik.get().checkpoint, weights_only=True)"}
    show(
        "Verified load",
        in_turn(**{name: lambda code=code: timed(kernel, "", code + ";") for name, code in loads.items()}),
    )
    kernel.must("drop_large_state()")


def dataset(kernel):
    """What proving a large input unchanged costs: once for a run, and at each periodic checkpoint."""
    kernel.must("make_model(700, 128)\nsmall, large = (TensorDataset(torch.ones(rows, 64)) for rows in (2**12, 2**23))")
    cell = "for step in range({}):\n    model({}[step % 32 * 128 :][0][:128]).sum().backward(); opt.zero_grad()"

    def whole_cell(name, count):
        began = time.perf_counter()
        kernel.must(f"%%train\n{cell.format(count, name)}")
        return time.perf_counter() - began

    times = in_turn(5, ours=lambda: whole_cell("large", 2), small=lambda: whole_cell("small", 2))
    show("Start and end of a run with a 2 GB dataset", times)
    stalls = {}
    for name in ("small", "large"):
        step = "; os.bench['ends'].append(time.perf_counter())"
        kernel.must(f"%%train --background --every 1000h\n{cell.format(10**9, name)}{step}")
        kernel.until(lambda: kernel.value("ik.get().step > 50"))
        stalls |= in_turn(5, **{"ours" if name == "large" else name: lambda: kernel.value("periodic_stall()")})
        proving = kernel.value("ik.get()._runner.saver.schedule.background_cost")
        kernel.must("%train stop")
    show("Stall per periodic checkpoint with it", stalls)
    print(f"    reading it, in the background: {proving * 1e3:,.0f} ms")
    kernel.must("del small, large")


def starting(kernel):
    def until_the_cell_runs(flags, method=""):
        kernel.must(f"%config TrainMagics.start_method = {method!r}\nbegan = time.time()")
        kernel.must(f"%%train start {flags}\ntook = time.time() - began\nfor _ in range(2): model, opt, loader")
        return kernel.value("took")

    kernel.must("make_model(48, 32)")
    ways = {
        f"{flags}, {method}": (flags, method) for flags in ("--isolate", "--nproc 2") for method in ("fork", "spawn")
    }
    contenders = {name: lambda way=way: until_the_cell_runs(*way) for name, way in ways.items()}
    show("Until the cell's first line runs, in a thread", in_turn(ours=lambda: until_the_cell_runs(""), **contenders))


def latency(kernel):
    def trivial_cell():
        began = time.perf_counter()
        kernel.must("1")
        return time.perf_counter() - began

    def click():
        kernel.until(lambda: kernel.offers("Pause"))
        began = time.perf_counter()
        kernel.click("Pause")
        kernel.until(lambda: kernel.offers("Resume"))
        took = time.perf_counter() - began
        kernel.click("Resume")
        time.sleep(0.1)
        return took

    kernel.must("make_model(48, 32)")
    idle = in_turn(31, idle=trivial_cell)
    kernel.must("%%train --background\n" + EPOCHS.format(10**6))
    show("Trivial cell beside a run", in_turn(31, ours=trivial_cell) | idle)
    show("Click to a changed panel", in_turn(15, ours=click) | idle)
    kernel.must("%train stop")


def loading(kernel):
    def after_start(code):
        plan = (
            "import IPython, time, sys; shell = IPython.InteractiveShell.instance(); began = "
            f"time.perf_counter(); {code}; assert 'torch' not in sys.modules; print(time.perf_counter() - began)"
        )
        return lambda: float(subprocess.run([sys.executable, "-c", plan], capture_output=True, check=True).stdout)

    show(
        "%load_ext",
        in_turn(
            ours=after_start("shell.run_line_magic('load_ext', 'interruptible_kernel')"),
            ipywidgets=after_start("import ipywidgets"),
        ),
    )


def growth(kernel):
    jobs = {
        "steps": (20_000, "for step in range({}):\n    loss = 1 / (1 + step)"),
        "epochs": (
            200,
            "for epoch in range({}):\n    losses = [w.sum().backward() for w in [torch.ones(1, "
            "requires_grad=True)] * 2]",
        ),
        "tensors": (500, "many = nn.ParameterList(torch.ones(3) for _ in range({}))\nfor _ in range(2): pass"),
        "history": (100_000, "history = [random.random() for _ in range({})]\nfor _ in range(2): history.append(0.5)"),
        "state": (10**7, "big = torch.ones({}, requires_grad=True)\nfor _ in range(2): big.data += 1"),
    }
    for name, (count, cell) in jobs.items():
        peaks = {}

        def measure(count, cell=cell):
            before = kernel.value("forget_the_peak()")
            began = time.perf_counter()
            kernel.must(f"%%train growth\n{cell.format(count)}")
            took = time.perf_counter() - began
            peaks.setdefault(count, []).append(kernel.value("peak_memory()") - before)
            return took

        show(f"Ten times the {name}", in_turn(3, ours=lambda: measure(10 * count), once=lambda: measure(count)))
        print("    peak memory:", " from ".join(f"{statistics.median(peak) / 1e6:,.1f} MB" for peak in peaks.values()))


PARTS = {
    "steps": steps,
    "python": python_code.measure,
    "checkpoints": checkpoints,
    "buffers": buffers.measure,
    "dataset": dataset,
    "catching_up": loaders.catching_up,
    "starting": starting,
    "latency": latency,
    "loading": loading,
    "growth": growth,
    "buffer_growth": buffers.measure_growth,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default all")
    with (
        tempfile.TemporaryDirectory() as folder,
        Kernel(folder, cells=[(HERE / "workloads.py").read_text(), "%load_ext interruptible_kernel"]) as kernel,
    ):
        print(f"{platform.platform()}, {os.cpu_count()} cores, torch {kernel.value('str(torch.__version__)')}")
        for name in parser.parse_args().parts or PARTS:
            PARTS[name](kernel)
