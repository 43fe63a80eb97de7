"""A resume goes straight to its batch where the workers' state is known, and is exact where it is not."""

import pickle
import sys
import tempfile

import pytest
from lab import Lab
from loading import EPOCH, EPOCHS, SETUP, loaded_again

from interruptible_kernel._data.bookmarks import keeper, plain

pytestmark = pytest.mark.slow
LOADER = "loader = DataLoader(data, 8, shuffle=True, num_workers=2)\n"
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
    def install(text):
        (folder := tmp_path / "site-packages").mkdir()
        (folder / "augmenter.py").write_text(text)
        monkeypatch.syspath_prepend(folder)

    yield install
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
    cell = """for epoch in range(12):
    sampler.set_epoch(epoch)
    for x, y in loader:
        learn(model, opt, x, y)
    for x, _ in val_loader:
        scores.append(x.sum().item())
        if len(scores) % 5 == 0:
            break
"""
    assert max(loaded_again(tmp_path, setup, cell, 57, 3, 2, result="model, scores")) < 0.3


SOURCES = {
    "a named iterator": (
        "data = Rows()\n" + LOADER,
        "it = iter(loader)\nfor _ in range(60):\n    learn(model, opt, *next(it))",
    ),
    "a batch sampler that draws as it goes": (
        "class Episodes:\n    def __iter__(self):\n        for _ in range(60):\n"
        "            yield np.random.choice(480, 8)\n"
        "loader = DataLoader(Rows(), batch_sampler=Episodes(), num_workers=3, prefetch_factor=1)",
        EPOCH,
    ),
    "a stream, in the first of two passes": (
        stream() + "loader = DataLoader(Lines(), 8, num_workers=2, persistent_workers=True)",
        EPOCHS.format(2),
    ),
    "a stream without workers": (stream() + "loader = DataLoader(Lines(), 8)", EPOCHS.format(2)),
}


@pytest.mark.core
@pytest.mark.parametrize("source", SOURCES)
def test_a_resume_skips_the_batches_of(source, tmp_path):
    assert max(loaded_again(tmp_path, *SOURCES[source], 54)) < 0.5


def test_a_librarys_own_generator_comes_back(tmp_path, library):
    library("import random\nclass Source:\n    rng = random.Random()\ndef draw():\n    return Source.rng.random()")
    setup = """
import augmenter
augmenter.Source.rng.seed(0)
class Augmented(Rows):
    seen = 0
    def noise(self, i):
        self.seen += 1
        return augmenter.draw() if self.seen % 110 == 0 else 0
data = Augmented()
"""
    assert max(loaded_again(tmp_path, setup + LOADER, EPOCH, 48)) < 0.5


LATE = "class Late(Rows):\n    def __init__(self):\n        {}\n    def noise(self, i):\n        {}\ndata = Late()\n"
HIDDEN = "class Late(Rows):\n    def noise(self, i):\n        os.environ['N'] = str(n := int(os.getenv('N', 0)) + 1)\n"
HIDDEN += "        return n / 1000 + torch.randn(8)\ndata = Late()\n"
UNKNOWN = {
    "a generator": LATE.format("self.g = (n // 220 for n in range(999))", "return next(self.g)") + LOADER,
    "large data that is written to": LATE.format(
        "self.big = np.zeros(10**6)", "self.big[-1] += 1\n        return self.big[-1] // 220"
    )
    + LOADER,
    "a library's counter": "import augmenter\n" + LATE.format("pass", "return augmenter.bump()") + LOADER,
    "state out of sight": HIDDEN + LOADER,
    "a variable that state_dict leaves out": stream("n = 0", "n += 1", "n // 440")
    + "loader = DataLoader(Lines(), 8, num_workers=2)",
    "the same without workers": stream("n = 0", "n += 1", "n // 440") + "loader = DataLoader(Lines(), 8)",
    "a wrapper that remembers": "data = Rows()\n"
    + LOADER
    + "def mixed(batches):\n    old = 0\n    for x, y in batches:\n        yield (old := old + x / 99), y\n"
    + "loader = mixed(loader)",
}


@pytest.mark.core
@pytest.mark.parametrize("state", UNKNOWN)
def test_the_batches_are_loaded_again_for(state, tmp_path, library):
    library("calls = 0\ndef bump():\n    global calls\n    calls += 1\n    return calls // 220")
    assert min(loaded_again(tmp_path, UNKNOWN[state], EPOCH, 48)) > 0.85


def test_persistent_workers_are_replaced_when_a_bookmark_fails_late_in_the_run(tmp_path):
    setup = HIDDEN.replace("n / 1000", "(n / 1000 if n > 300 else 0)")
    setup += LOADER.replace("workers=2", "workers=2, persistent_workers=True")
    # The first pass ends before the hidden count matters, so its bookmark holds, and that of the second does not.
    setup = setup.replace("n > 300 else 0", "n > 400 else 0")
    assert min(loaded_again(tmp_path, setup, EPOCHS.format(2), 117)) > 0.85


def test_other_data_is_still_named(tmp_path):
    setup = SETUP + "data = Rows()\n" + LOADER
    Lab(tmp_path, setup).train(EPOCH, stop_at=50)
    lab = Lab(tmp_path, setup.replace("X[i % 128]", "X[i % 127]"))
    lab.train(EPOCH, resume=True)
    assert "gives other data" in lab.said


def test_bookmarks_take_no_more_room_as_the_run_goes_on_and_end_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    setup = SETUP + "loader = DataLoader(Rows(), 8, num_workers=1, persistent_workers=True)"
    plain_lab = Lab(tmp_path / "plain", setup)
    plain_lab.run(EPOCHS.format(2))
    expected = plain_lab.digest("list(loader)")
    lab, files = Lab(tmp_path / "run", setup), []
    lab.plan[110] = lambda: files.extend(tmp_path.glob("bookmarks-*/*"))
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
