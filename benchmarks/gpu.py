"""Measures what safety costs on an accelerator: this machine's, or the one that TEST_DEVICE names."""

import gc
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "devices")]

from lab import Lab  # noqa: E402

from interruptible_kernel._control.options import Every  # noqa: E402
from interruptible_kernel._devices import backends  # noqa: E402

SETUP = """
model = nn.Sequential(*(nn.Linear({width}, {width}) for _ in range({depth}))).to(device)
opt, x = torch.optim.AdamW(model.parameters()), torch.randn(64, {width}, device=device)
"""
CELL = """
for step in range({steps}):
    loss = model(x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    tick()
"""


def find():
    wanted = os.environ.get("TEST_DEVICE")
    if wanted == "standin":
        import standin  # noqa: F401
    kinds = [kind for kind in backends.modules() if backends.count(kind) and wanted in (None, "", kind)]
    if not kinds:
        sys.exit(f"There is no {wanted or 'GPU'} that torch {torch.__version__} can use, so nothing was run.")
    return torch.device(kinds[0], 0)


def measure(device, width, depth, first, last, options=None):
    """The seconds from one step to a later one, and the device memory then in use. Plain Python if no options."""
    with tempfile.TemporaryDirectory() as folder:
        lab, times, memory = Lab(folder, f"device = {str(device)!r}", SETUP.format(width=width, depth=depth)), [], []

        def note():
            backends.synchronize([device])
            times.append(time.perf_counter())
            memory.append(allocated(device))

        lab.plan = {first: note, last: note}
        cell = CELL.format(steps=last)
        lab.run(cell) if options is None else lab.train(cell, **options)
        Lab.close_latest()
        gc.collect()
        os.chdir(TESTS)
    return times[1] - times[0], memory[1]


def allocated(device):
    module = backends.modules()[device.type]
    if device.type == "mps":
        return module.current_allocated_memory()
    return (module if hasattr(module, "memory_allocated") else torch.accelerator).memory_allocated(device)


def main(device):
    large = (256, 4) if device.type == "standin" else (2048, 8)
    for title, shape, steps in (("tiny model", (32, 2), 200), ("large model", large, 20)):
        rounds = [[measure(device, *shape, 5, 5 + steps, options)[0] for options in (None, {})] for _ in range(3)]
        plain, ours = (statistics.median(times) / steps for times in zip(*rounds, strict=True))
        print(f"Step, {title}: {ours * 1e3:.2f} ms; plain {plain * 1e3:.2f} ms (ours is {ours / plain:.2f} times)")
    (plain, needed), (ours, used) = (measure(device, *large, 20, 22, one) for one in (None, {"every": Every(21, None)}))
    size = 16 * large[0] ** 2 * large[1]
    print(f"Stall for the first periodic checkpoint, of {size / 1e6:,.0f} MB: {(ours - plain) * 1e3:,.0f} ms")
    print(f"Extra device memory while it is written: {(used - needed) / 1e6:.2f} MB")


if __name__ == "__main__":
    device = find()
    if "--find" in sys.argv:
        print(f"{device.type} ({backends.count(device.type)} x {backends.card(device)}), torch {torch.__version__}")
    else:
        main(device)
