"""A resume goes straight to its batch where the workers' state is known, and is exact where it is not."""

import contextlib
import itertools
import pickle
import sys
import tempfile

import pytest
from lab import Lab
from loading import EPOCH, EPOCHS, SETUP, loaded_again
from torch.utils.data import DataLoader

from interruptible_kernel._data.bookmarks import keeper, plain
from interruptible_kernel._data.bookmarks.worker_state import WorkerState
from interruptible_kernel._data.iterables import passed_on

pytestmark = pytest.mark.slow
STREAM = """
class Lines(IterableDataset):
    start = place = 0
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        {before}
        for row in range(self.start, 40 if worker and worker.id else 480):
            count()
            self.place = row + 1
            {each}
            yield X[row % 128] + {noise}, Y[row % 128]
    def state_dict(self):
        return dict(place=self.place)
    def load_state_dict(self, state):
        self.start = state["place"]
"""


def stream(before="", each="", noise="torch.randn(8)"):
    return STREAM.format(before=before, each=each, noise=noise)


@pytest.fixture(autouse=True)
def _a_bookmark_whenever_there_can_be_one(monkeypatch):
    monkeypatch.setattr(keeper, "PATIENCE", 0)


@pytest.fixture
def library(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "augmenter.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield
    sys.modules.pop("augmenter", None)


OWN_STATE = """
calls = 0
def make_closure():
    total = 0
    def step():
        nonlocal total
        total += 1
        return total
    return step
step = make_closure()

class Stateful(Rows):
    served = 0
    def __init__(self):
        self.file, self.count, self.ticket = None, 0, itertools.count()
        self.visits, self.recent = np.zeros(7), collections.deque(maxlen=3)
        self.alias, self.table = self.visits, {}
        with open("bytes", "wb") as file:
            file.write(bytes(range(256)) * 9)
    def noise(self, i):
        global calls
        self.file = self.file or open("bytes", "rb", buffering=0)
        calls, self.count, Stateful.served = calls + 1, self.count + 1, Stateful.served + 1
        self.visits[i % 7] += 1
        self.recent.append(torch.randn(8))
        self.table[i % 5] = self.rng.random()
        late = calls + self.count + self.served + step() + next(self.ticket) + self.file.read(1)[0] + self.alias.sum()
        late += sum(self.table.values()) + self.recent[0].sum()
        return super().noise(i) + (float(late) / 1000 if self.count > 225 else 0)

def prepare(worker):
    info = torch.utils.data.get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)
loader = DataLoader(Stateful(), 8, shuffle=True, num_workers=2, worker_init_fn=prepare)
"""


@pytest.mark.core
def test_a_workers_own_state_comes_back_though_it_matters_only_later(tmp_path):
    cell = "for i, (x, y) in enumerate(loader):\n    learn(model, opt, x, y)"
    assert max(loaded_again(tmp_path, OWN_STATE, cell, 48, 2)) < 0.5


@pytest.mark.core
def test_persistent_workers_load_no_earlier_epoch_again(tmp_path):
    setup = """
Rows.size = 96
sampler = torch.utils.data.DistributedSampler(Rows(), 1, 0)
Rows.noise = lambda self, i: torch.randn(1 + i % 3).sum()
loader = DataLoader(Rows(), 16, sampler=sampler, num_workers=2, persistent_workers=True)
val_loader = DataLoader(Rows(), 32, num_workers=1, persistent_workers=True)
scores = []
"""
    cell = """for epoch in range(10):
    sampler.set_epoch(epoch)
    for x, y in loader:
        learn(model, opt, x, y)
    for x, _ in val_loader:
        scores.append(x.sum().item())
        if len(scores) % 5 == 0:
            break
"""
    assert max(loaded_again(tmp_path, setup, cell, 51, 4, result="model, scores")) < 0.3


def test_a_generator_that_repeats_a_loader_skips_its_earlier_passes_too(tmp_path):
    setup = """
class Episodes:
    def __iter__(self):
        for _ in range(27):
            yield np.random.choice(480, 16)
def cycle(loader):
    while True:
        for batch in loader:
            yield batch
loader = DataLoader(Rows(), batch_sampler=Episodes(), num_workers=1, prefetch_factor=1)
"""
    cell = "it = cycle(loader)\nfor _ in range(56):\n    learn(model, opt, *next(it))"
    assert max(loaded_again(tmp_path, setup, cell, 52)) < 0.4


@pytest.mark.core
@pytest.mark.parametrize("workers", ["", "num_workers=2, persistent_workers=True"], ids=["alone", "in workers"])
def test_a_stream_goes_to_its_place_and_begins_the_next_pass_at_its_start(workers, tmp_path):
    setup = stream() + f"loader = DataLoader(Lines(), 16, {workers})"
    assert max(loaded_again(tmp_path, setup, EPOCHS.format(2), 28)) < 0.5


HIDDEN = """
class Hidden(Rows):
    def noise(self, i):
        os.environ["SEEN"] = str(seen := int(os.getenv("SEEN", 0)) + 1)
        return torch.randn(8) + seen / 1000 * (seen > FROM)
"""


@pytest.mark.core
def test_the_batches_are_loaded_again_where_a_check_fails(tmp_path):
    setup = HIDDEN + stream("n = 0", "n += 1", "n // 440")  # `n` is not in its state_dict(), and matters only later
    setup += "FROM = 0\nfirst, second = (DataLoader(data, 16, num_workers=1) for data in (Hidden(), Lines()))"
    setup += "\nthird = DataLoader(Lines(), 16)"
    cell = "for (a, y), (b, _), (c, _) in zip(first, second, third):\n    learn(model, opt, a + b + c, y)"
    assert min(loaded_again(tmp_path, setup, cell, 24)) > 0.85


@pytest.mark.core
def test_persistent_workers_are_replaced_when_a_check_fails_in_a_later_pass(tmp_path):
    # The first pass ends before the hidden count matters, so its bookmark holds, and that of the second does not.
    setup = HIDDEN + "FROM = 300\nloader = DataLoader(Hidden(), 16, True, num_workers=2, persistent_workers=True)"
    assert min(loaded_again(tmp_path, setup, EPOCHS.format(2), 57)) > 0.85


def test_no_batch_is_skipped_behind_code_that_uses_it():
    def repeating(loader):
        while True:
            yield from loader

    def passing(loader):
        for batch in loader:  # noqa: UP028
            yield batch

    def remembering(loader, seen):
        for batch in loader:
            yield batch
            seen.append(batch)

    def changing(loader):
        for batch in loader:
            yield batch + 1

    loader = DataLoader(range(9))
    harmless = [repeating(loader), enumerate(passing(repeating(loader)))]
    others = [remembering(loader, []), passing(changing(loader)), itertools.cycle(loader), map(abs, loader)]
    for iterator in harmless + others:
        next(iterator)
    assert [len(passed_on(iterator)) for iterator in harmless + others] == [1, 1, 0, 0, 0, 0]


LIBRARY = """
import random
class Source:
    rng = random.Random(0)
calls = 0
def count():
    global calls
    calls += 1
"""
UNKNOWN = {
    "a generator": ("self.own = (n for n in range(9))", "next(self.own)"),
    "large data": ("self.own = np.zeros(10**6)", "self.own[-1] += 1"),
    "a set": ("self.own = set()", "self.own.add(i)"),
    "a cache": ("self.own = functools.cache(lambda i: random.random())", "self.own(i)"),
    "a new object": ("pass", "self.own = Data()"),
    "a view": ("self.data = np.zeros(9)", "self.own = self.data[i:]"),
    "shared memory": ("self.own = torch.zeros(1).share_memory_()", "self.own += 1"),
    "a library's counter": ("pass", "augmenter.count()"),
    "a generator in native code": ("pass", "augmenter.seed(i)"),
}


def data_with(made, each):
    text = f"class Data:\n    def __init__(self):\n        {made}\n    def __getitem__(self, i):\n        {each}\n"
    return Lab("data", "import augmenter, functools\naugmenter.seed = random.Random().random\n" + text)["Data()"]


@pytest.mark.parametrize("change", UNKNOWN)
def test_no_bookmark_is_trusted_after_a_change_to(change, library):
    data = data_with(*UNKNOWN[change])
    with contextlib.suppress(plain.Unknown):
        state = WorkerState({"dataset": data})
        sums = state.sums()
        data[1], data[2]
        state.changes()
        assert state.sums() != sums


def test_a_librarys_own_generator_is_found(library):
    state = WorkerState({"dataset": data_with("pass", "augmenter.Source.rng.random()")})
    assert state.generators()["augmenter.Source.rng"] is sys.modules["augmenter"].Source.rng


def test_other_data_is_still_named(tmp_path):
    setup = SETUP + "loader = DataLoader(Rows(), 16, shuffle=True, num_workers=1)"
    Lab(tmp_path, setup).train(EPOCH, stop_at=28)
    lab = Lab(tmp_path, setup.replace("X[i % 128]", "X[i % 127]"))
    lab.train(EPOCH, resume=True)
    assert "gives other data" in lab.said


def test_bookmarks_take_no_more_room_as_the_run_goes_on_and_end_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    setup = SETUP + "loader = DataLoader(Rows(), 16, num_workers=1, persistent_workers=True)"
    plain_lab = Lab(tmp_path / "plain", setup)
    plain_lab.run(EPOCHS.format(2))
    expected = plain_lab.digest("list(loader)")
    lab, files = Lab(tmp_path / "run", setup), []
    lab.plan[55] = lambda: files.extend(tmp_path.glob("bookmarks-*/*"))
    lab.train(EPOCHS.format(2))
    assert 0 < len(files) < 10
    assert (lab.digest("list(loader)"), list(tmp_path.glob("bookmarks-*"))) == (expected, [])


def test_a_bookmark_cannot_name_a_function_to_call(tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(KeyError):
        plain.loads(pickle.dumps(Touching()))
    assert not (tmp_path / "made").exists()
