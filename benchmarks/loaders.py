"""The part `catching_up` of `run.py`: what a resume loads again, and what it costs an ordinary run to allow that."""

import time

from measuring import in_turn, show

SETUP = """
import itertools
import numpy as np
from torch.utils.data import Dataset, IterableDataset

class Augmented(Dataset):
    def __init__(self, size, seconds):
        self.size, self.seconds = size, seconds
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        return np.float32(np.random.rand(64))

class Stream(IterableDataset):
    def __init__(self, size, seconds):
        self.rows, self.start, self.place = Augmented(size, seconds), 0, 0
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for index in range(self.start, len(self.rows) // (worker.num_workers if worker else 1)):
            self.place = index + 1
            yield np.full(64, index, "float32") + (self.rows[index] < 0)
    def state_dict(self):
        return {"place": self.place}
    def load_state_dict(self, state):
        self.start = state["place"]

def torchdata_resume(make, batches):
    from torchdata.stateful_dataloader import StatefulDataLoader
    if make not in torchdata_states:
        first = make(StatefulDataLoader)
        for _ in itertools.islice(first, batches):
            pass
        torchdata_states[make] = first.state_dict()
    second, began = make(StatefulDataLoader), time.perf_counter()
    second.load_state_dict(torchdata_states[make])
    next(iterator := iter(second))
    return time.perf_counter() - began

def cpu_time():
    return time.process_time() + sum(os.times()[2:4])

torchdata_states = {}
make_model(48, 1)
"""
STEP = "model(x).sum().backward(); opt.step()"
# For each: the loader's arguments, the batches in an epoch, and the batch to resume at.
SOURCES = {
    "no workers": ("Augmented(4000, 0.001), 8, shuffle=True", 500, 450),
    "2 workers": ("Augmented(4000, 0.002), 8, shuffle=True, num_workers=2", 500, 450),
    "2 workers, batches of one item": ("Augmented(10_000, 0.0005), 1, shuffle=True, num_workers=2", 10_000, 9000),
    "2 persistent workers, third epoch": (
        "Augmented(4000, 0.002), 8, shuffle=True, num_workers=2, persistent_workers=True",
        500,
        1450,
    ),
    "a stream with state_dict(), 2 workers": ("Stream(4000, 0.002), 8, num_workers=2", 500, 450),
    "a stream with state_dict(), no workers": ("Stream(4000, 0.001), 8", 500, 450),
}


def catching_up(kernel):
    kernel.must(SETUP)
    for title, source in SOURCES.items():
        show(f"Catching up to batch {source[2]:,}, {title}", _resume(kernel, *source))
    for title, source in {
        "2 workers": "Augmented(5000, 0), 1, num_workers=2",
        "2 workers, ten times as long": "Augmented(50_000, 0), 1, num_workers=2",
        "a stream with state_dict(), no workers": "Stream(20_000, 0), 1",
    }.items():
        times = _batch(kernel, source)
        show(f"CPU time of all processes for a batch of one item, {title}", times, unit=1e6, name="µs")


def _resume(kernel, arguments, length, batch):
    """From the request to the next step. torchdata's is only the loader's part, and leaves out the random state."""
    epochs, rest = divmod(batch, length)
    cell = (
        f"for epoch in range({epochs + 1}):\n    for i, x in enumerate(loader):\n        {STEP}\n"
        f"        if epoch == {epochs} and i >= {rest - 1}:\n"
        "            os.environ['REACHED'] = str(time.time()); ik.get().stop()"
    )
    kernel.must(f"make = lambda cls: cls({arguments})\nloader = make(DataLoader)")
    kernel.run(f"%%train slow --every off\n{cell}")
    path = kernel.value("str(ik.get().checkpoint)")

    def resume():
        kernel.must("loader = make(DataLoader)")
        began = time.time()
        assert "exact." in kernel.run(f"%%train slow --from {path}\n{cell}").text
        return kernel.value("float(os.environ['REACHED'])") - began

    def load():
        kernel.must("loader = make(DataLoader); began = time.perf_counter()")
        kernel.must(f"for count in {[length] * epochs + [rest]}:\n    for _ in itertools.islice(loader, count): pass")
        return kernel.value("time.perf_counter() - began")

    contenders = {"ours": resume}
    if kernel.value("bool(importlib.util.find_spec('torchdata'))"):
        contenders["StatefulDataLoader"] = lambda: kernel.value(f"torchdata_resume(make, {rest})")
    return in_turn(**contenders) | in_turn(1, loading=load)


def _batch(kernel, arguments):
    def measure(header, cls="DataLoader"):
        kernel.must(f"loader = {cls}({arguments})")
        timed = "began = cpu_time()\nfor count, x in enumerate(loader, 1):\n    pass\ntook = cpu_time() - began"
        kernel.must(f"{header}\n{timed}\nfor _ in range(2):\n    {STEP}")
        return kernel.value("took / count")

    contenders = {"ours": lambda: measure("%%train tiny"), "plain": lambda: measure("")}
    if kernel.value("bool(importlib.util.find_spec('torchdata'))"):
        kernel.must("from torchdata.stateful_dataloader import StatefulDataLoader")
        contenders["StatefulDataLoader"] = lambda: measure("", "StatefulDataLoader")
    return in_turn(1 if "50_000" in arguments else 3, **contenders)
