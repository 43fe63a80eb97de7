"""What many small objects cost to save and to restore: replay buffers and histories, beside pickle and `torch.save`."""

from measuring import in_turn, show

SETUP = """
import collections, dataclasses, io, pickle, tracemalloc
import numpy as np
from random import random as draw

Move = collections.namedtuple("Move", "state action reward following done")

@dataclasses.dataclass
class Record:
    state: object
    action: int
    reward: float
    following: object
    done: bool

class Ring:
    def __init__(self, items):
        self.items, self.place = list(items), 0
    def append(self, item):
        self.items[self.place], self.place = item, (self.place + 1) % len(self.items)

def of_arrays():
    return np.random.rand(4), 1, draw(), np.random.rand(4), False

latest = [np.random.rand(4)]
def with_shared_states():
    state, latest[0] = latest[0], np.random.rand(4)
    return Move(state, 1, draw(), latest[0], False)

def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began
"""
RECENT = "collections.deque({}, count)"
# The count, an item, and what holds the items.
BUFFERS = {
    "transitions in a deque": (100_000, "of_arrays()", RECENT),
    "named tuples that share states": (100_000, "with_shared_states()", RECENT),
    "dataclasses in a ring": (100_000, "Record(*of_arrays())", "Ring({})"),
    "transitions of tensors": (10_000, "Move(torch.rand(4), 1, torch.rand(1), torch.rand(4), False)", RECENT),
    "transitions of scalars": (100_000, "(int(99 * draw()), 1, draw(), int(99 * draw()), False)", RECENT),
    "dicts of history": (100_000, "dict(step=int(1e6 * draw()), loss=draw(), phase='train')", "list({})"),
    "floats of history": (1_000_000, "draw()", "list({})"),
    "weights": (5_000, "nn.Parameter(torch.rand(3))", "nn.ParameterList({})"),
}
CELL = """while True:
    model(torch.ones(32, 64)).sum().backward(); opt.step(); opt.zero_grad()
    {}
    os.bench["ends"].append(time.perf_counter())"""


def _start(kernel, name, flags=""):
    """The seconds until its first step."""
    change = "buffer[0].data += 1" if name == "weights" else f"buffer.append({BUFFERS[name][1]})"
    kernel.must("os.bench['ends'].clear(); began = time.perf_counter()")
    kernel.must(f"%%train buffer --background --every 1000h {flags}\n{CELL.format(change)}")
    kernel.must("while len(os.bench['ends']) < 30 and ik.get().state == 'running': time.sleep(0.05)")
    return kernel.value("os.bench['ends'][0] - began")


def _fill(kernel, name, times=1):
    """Its size in bytes, without the memory that torch allocates."""
    count, item, holder = BUFFERS[name]
    kernel.must(f"buffer, count = None, {count * times}\nmake_model(48, 32)")
    kernel.must("tracemalloc.start()\nbuffer = " + holder.format(f"({item} for _ in range(count))"))
    kernel.must("size = tracemalloc.get_traced_memory()[0]; tracemalloc.stop()")
    return kernel.value("size")


def _first_pause(kernel, name):
    """The first, since later ones know that the buffer is no input. Its seconds, and its extra bytes."""
    _start(kernel, name)
    kernel.must("before = forget_the_peak(); took = seconds(ik.get().pause); extra = peak_memory() - before")
    kernel.must("%train stop")
    return kernel.value("took, extra")


def measure(kernel):
    kernel.must(SETUP)
    for name, (count, _, _) in BUFFERS.items():
        size, extras = _fill(kernel, name), []

        def pause(name=name, extras=extras):
            took, extra = _first_pause(kernel, name)
            extras.append(extra)
            return took

        peers = {
            "pickle": lambda: kernel.value("seconds(pickle.dumps, buffer)"),
            "torch.save": lambda: kernel.value("seconds(torch.save, buffer, io.BytesIO())"),
        }
        show(f"Pause with {count:,} {name}", in_turn(ours=pause, **peers))
        print(f"    extra memory {max(extras) / 1e6:,.0f} MB, for {size / 1e6:,.0f} MB of items")
        kernel.must("path, pickled = ik.get().checkpoint, pickle.dumps(buffer)")
        loads = {
            "ours": lambda: kernel.value("seconds(ik.load, path)"),
            "pickle": lambda: kernel.value("seconds(pickle.loads, pickled)"),
        }
        show("    ik.load", in_turn(**loads))
        kernel.must("del pickled")
        resume = _start(kernel, name, "--resume")
        assert kernel.value("ik.get().verdict") == "exact"
        kernel.must("%train stop")
        print(f"    to the first step: {_start(kernel, name) * 1e3:,.0f} ms; of a resume: {resume * 1e3:,.0f} ms")
        kernel.must("%train stop")
    kernel.must("del buffer")


def measure_growth(kernel):
    kernel.must(SETUP)
    for name in ("weights", "floats of history", "dicts of history"):
        pauses = {}
        for label, times in (("once", 1), ("ours", 10)):
            _fill(kernel, name, times)
            pauses[label] = sorted(_first_pause(kernel, name) for _ in range(3))[1]
        show(f"Pause with ten times the {name}", {label: took for label, (took, _) in pauses.items()})
        print(f"    extra memory {pauses['ours'][1] / 1e6:,.0f} MB from {pauses['once'][1] / 1e6:,.0f} MB")

    def stall(*, is_first):
        if is_first:
            kernel.must("%train stop")
            _start(kernel, "floats of history")
        return kernel.value("periodic_stall()")

    _fill(kernel, "floats of history")
    _start(kernel, "floats of history")
    stalls = in_turn(first=lambda: stall(is_first=True), ours=lambda: stall(is_first=False))
    show("Stall at the second checkpoint of a million floats", stalls)
    kernel.must("%train stop\ndel buffer")
