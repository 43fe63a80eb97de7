"""A loop that only computes runs with no hook for each pass, and still stops and resumes."""

import itertools
import sys

import pytest
from lab import Case, Lab, assert_exact, resumed, undisturbed

from interruptible_kernel._owner import is_our_file
from interruptible_kernel._recovery import budget, restore_points
from interruptible_kernel._session import safe_points

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore::ResourceWarning")]

SETUP = """
import csv, json, math
model = mlp(); opt = torch.optim.SGD(model.parameters(), 0.1)
texts = [f"word {n}" for n in range(5000)]
with open("rows.csv", "w") as file:
    file.write("a,b\\n" * 5000)
def words(text):
    return [word.lower() for word in text.split()]
def records():
    for text in texts:
        yield json.dumps(text)
def noisy():
    for n in range(5000):
        yield n + random.random()
class Env:
    place = 0
    def step(self, move):
        self.place += move
class Rewinds:
    def __iter__(self):
        self.count = 0
        return self
    def __next__(self):
        if self.count == 5000:
            raise StopIteration
        self.count += 1
        return self.count
envs, out = [Env() for _ in range(10)], []
"""
STEP = "opt.zero_grad(); F.cross_entropy(model(X[:8]), Y[:8]).backward(); opt.step()"
EPOCHS = f"for epoch in range(2):\n    for i in range(2):\n        {STEP}\n"
LOOPS = {
    "rows of a file": "for row in csv.reader(open('rows.csv')):\n    out.append(row[0].strip())",
    "a named reader": "reader = csv.reader(open('rows.csv'))\nnext(reader)\nfor row in reader:\n    out.append(row[0])",
    "a generator": "for record in records():\n    out.append(len(record))",
    "a comprehension": "out = [len(words(text)) for text in texts if text]",
    "a sum": "out = [sum(math.sin(n) for n in range(5000))]",
    "a while loop": "n = 0\nwhile n < 5000:\n    n += 1\n    out.append(n)",
    "the user's methods": "for n in range(500):\n    for env in envs:\n        env.step(random.random())",
    "an iterator that rewinds": "for n in Rewinds():\n    out.append(n)",
}


class Calls:
    """Counts the calls of our functions in the thread that starts it."""

    __module__ = "logging"  # so that a checkpoint leaves it alone

    def __init__(self):
        self.count, self.counts = 0, []

    def start(self):
        sys.setprofile(self._note)

    def lap(self):
        self.counts.append(self.count)
        self.count = 0

    def _note(self, frame, event, argument):
        name = frame.f_code.co_filename
        self.count += event == "call" and is_our_file(name) and ("hooks" in name or "walk" in name)


def indented(text):
    return "    " + text.replace("\n", "\n    ")


@pytest.fixture
def calls():
    return Calls()


@pytest.mark.parametrize(
    ("name", "place"),
    list(itertools.product(LOOPS, ["before the training", "in a step"])),
)
def test_it_has_no_hook_for_each_pass_and_the_same_result(name, place, calls, tmp_path):
    timed = f"calls.start()\n{LOOPS[name]}\ncalls.lap(); sys.setprofile(None)\n"
    cell = f"for step in range(2):\n{indented(timed + STEP)}"
    if place == "before the training":
        cell = f"def main():\n    global out\n{indented(timed)}for step in range(2):\n        {STEP}\nmain()"
    results = []
    for run in (Lab.run, Lab.train):
        lab = Lab(tmp_path, SETUP, "import sys")
        lab.namespace["calls"] = calls
        run(lab, cell)
        results.append(lab.digest("out, envs[0].place, model"))
    assert results[0] == results[1]
    assert 0 < max(calls.counts) < 2500


def test_the_way_back_reads_the_data_with_no_hook_for_each_row(calls, tmp_path):
    reading = "for row in csv.reader(open('rows.csv')):\n    out.append(words(row[0]))"
    cell = f"calls.start()\n{reading}\ncalls.lap(); sys.setprofile(None)\nfor step in range(4):\n    tick(); {STEP}"
    for stop_at in (2, None):
        lab = Lab(tmp_path, SETUP, "import sys")
        lab.namespace["calls"] = calls
        lab.train(cell, stop_at=stop_at, resume=True)
    assert_exact(lab)
    assert len(lab["out"]) == 5000
    assert calls.counts[1] < 2500


def test_the_way_back_still_skips_the_output_of_a_function_that_such_a_loop_calls(tmp_path):
    setup = "import os\nsent = os.open('sent', os.O_CREAT | os.O_APPEND | os.O_WRONLY)\n"
    setup += "def prepare(n):\n    os.write(sent, b'.')\n    return n"
    cell = f"for n in range(3):\n    out.append(prepare(n))\nfor step in range(4):\n    tick(); {STEP}"
    resumed(Case("", SETUP + setup, cell, ""), tmp_path, [2])
    assert (tmp_path / "sent").read_text() == "..."


BETWEEN_EPOCHS = {
    "a range": "for n in range(5000):",
    "a while loop": "n = 0\nwhile (n := n + 1) < 5000:",
    "a named reader": "reader = csv.reader(open('rows.csv'))\nfor n in reader:",
    "a generator": "for n in records():",
    "a generator of random numbers": "for n in noisy():",
    "a named one": "numbers = noisy()\nfor n in numbers:",
}


@pytest.mark.parametrize("name", BETWEEN_EPOCHS)
def test_a_stop_in_a_long_one_is_exact_and_waits_only_if_it_has_to(name, monkeypatch, tmp_path):
    monkeypatch.setattr(safe_points, "_SLOW_SIDE_LOOP", -1)
    loop = f"{BETWEEN_EPOCHS[name]}\n    tick()\n    out.append(n)"
    case = Case(name, SETUP, EPOCHS + indented(loop), "")
    result = "out, model, random.random()"
    expected, total = undisturbed(Case(name, case.setup, case.cell, result), tmp_path / "plain")
    (first := Lab(tmp_path / "run", SETUP)).train(case.cell, stop_at=1000)
    ticks = first.ticks
    (lab := Lab(tmp_path / "run", SETUP, seed=1)).train(case.cell, resume=True)
    assert ticks <= 1000 + 256 or name == "a generator of random numbers"
    assert_exact(lab)
    assert (lab.digest(result), ticks + lab.ticks) == (expected, total)


@pytest.mark.parametrize("call", ["net(X)", "net.encode(X)", "nets[0](X)", "holder.net(X)", "holder.net.encode(X)"])
def test_a_loop_that_runs_a_model_keeps_its_safe_points(call, tmp_path):
    setup = """
class Coder(nn.Identity):
    def encode(self, x):
        return self(x)
nets, holder = [Coder()] * 600, Env()
holder.net = nets[0]
"""
    cell = (
        f"for epoch in range(2):\n    for i in range(2):\n        {STEP}\n    for net in nets:\n        tick(); {call}"
    )
    lab = Lab(tmp_path, SETUP + setup)
    lab.train(cell, stop_at=300)
    assert lab.ticks == 300


def test_an_epoch_costs_no_more_as_its_history_grows(calls, monkeypatch, tmp_path):
    # A restore point goes through the history for as long as that is cheap. Here it never is, on any machine.
    monkeypatch.setattr(budget, "_LARGEST_SHARE", 1e-9)
    monkeypatch.setattr(restore_points, "_BETWEEN_MARKINGS", -1)
    lab = Lab(tmp_path, SETUP, "import sys")
    lab.namespace["calls"] = calls
    lab.train(
        f"calls.start()\nfor epoch in range(200):\n    for i in range(2):\n        {STEP}\n"
        "    out.append(dict(epoch=epoch))\n    latest = out[-1]['epoch']\n    calls.lap()\nsys.setprofile(None)"
    )
    assert min(calls.counts[150:]) <= min(calls.counts[20:70])
