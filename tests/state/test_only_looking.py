"""Looking at a loader or a value runs none of its code: no draw, no change and no error that the plain cell lacks."""

import pytest
from lab import Case, Lab, assert_exact, resumed, undisturbed

from interruptible_kernel._data.iterables import length_of

pytestmark = pytest.mark.core

DATA = """
import functools, weakref
from torch.utils.data import BatchSampler, ConcatDataset, RandomSampler, WeightedRandomSampler
def sized(expression, base=Dataset, **attributes):
    made = eval(f"lambda self: {expression}")
    data = type("Data", (base,), {"__len__": made, "__iter__": stream})()
    vars(data).update(attributes)
    return data
class Parent(Dataset):
    rows = 9
    @property
    def twice(self):
        return 2 * self.rows
    def __len__(self):
        return self.twice
class Child(Parent):
    def __len__(self):
        total = super().__len__()
        for part in ([1], [2, 3]):
            total += len(part)
        return total if isinstance(self, Parent) else 0
class Counting:
    asked = 0
    def __len__(self):
        self.asked += 1
        return 4
class Endless:
    def __len__(self):
        while True:
            pass
class Forgiving:
    def __len__(self):
        try:
            return random.randrange(5)
        except:
            return len(X)
def stream(*_):
    yield from range(5)
"""


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, DATA)


def test_ordinary_data_has_its_length(lab):
    for expression in [
        "range(7)",
        "X",
        "X.numpy()",
        "X.split(50)",
        "{1: 2}.items()",
        "nn.ModuleList([mlp()])",
        "DataLoader(train_set, 20, shuffle=True)",
        "iter(DataLoader(train_set, 20, drop_last=True))",
        "DataLoader(ConcatDataset([train_set, random_split(val_set, [20, 12])[0]]), 8)",
        "DataLoader(train_set, batch_sampler=BatchSampler(WeightedRandomSampler([1, 2], 9), 2, False))",
        "DataLoader(sized('self.n', IterableDataset, n=10), 4)",
        "DataLoader(Child(), 2)",
        "sized('self.x.shape[0] - self.x.size(1)', x=X)",
        "sized('int(np.ceil(len(self.x) / 3)) + math.ceil(self.x.size / 7)', x=X.numpy())",
        "sized('sum(len(part) // 2 for part in self.parts.values())', parts={1: [0] * 5, 2: X})",
        "sized('len(self.columns[\"x\"]) + int(self.ends[-1])', columns={'x': X}, ends=np.arange(4))",
        "sized('len(os.listdir(self.folder)) + len(Y)', folder='.')",
    ]:
        value = lab[expression]
        assert length_of(value) == len(value), expression


def test_tables_and_bars_have_their_length(lab):
    lab.namespace.update(pd=pytest.importorskip("pandas"), tqdm=pytest.importorskip("tqdm").tqdm)
    table = lab["sized('len(self.t) + self.t.shape[0] + len(self.t[0].index)', t=pd.DataFrame(X.numpy()))"]
    assert (length_of(table), length_of(lab["tqdm(enumerate(range(9)), total=9, disable=True)"])) == (384, 9)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("Counting()", 4),
        ("DataLoader(Counting(), 2)", 2),
        ("Endless()", None),
        ("Forgiving()", None),
        ("sized('1 // 0')", None),
        ("sized('len(torch.randperm(5))')", None),
        ("sized('self.rng.integers(5)', rng=np.random.default_rng(0))", None),
        ("sized('len(list(self.rows))', rows=stream())", None),
        ("sized('self.rows.pop()', rows=[1, 2])", None),
        ("sized('len(self.rows[0])', rows=collections.defaultdict(list))", None),
        ("sized('time.sleep(1000) or 1')", None),
        ("sized('sum(1 for _ in range(10**12))')", None),
    ],
)
def test_a_length_that_would_do_something_does_not(lab, expression, expected):
    lab.run(f"value = {expression}\nown = vars(getattr(value, 'dataset', value))")
    state = "torch.get_rng_state().tolist(), random.getstate(), repr(own), getattr(own.get('rows'), 'gi_suspended', 0)"
    before = lab[state]
    assert (length_of(lab["value"]), lab[state]) == (expected, before)


TRAINING = "model = mlp()\nopt = torch.optim.SGD(model.parameters(), 0.05)\nloader = DataLoader(val_set, 16)\n"


@pytest.mark.parametrize(
    "item",
    [
        "slice('2020-01', '2020-06')",
        "slice(0.25, 0.5)",
        "slice(None, datetime.date(2020, 1, 1))",
        "slice([1], None)",
        "Mode(3)",
    ],
)
def test_a_loop_over_unusual_values_resumes(item, tmp_path):
    setup = f"import datetime, enum\nMode = enum.Flag('Mode', 'a b')\n{TRAINING}items = [{item}] * 3"
    cell = "for item in items:\n    for x, y in loader:\n        learn(model, opt, x, y)\n    last = item\n"
    case = Case("", setup, cell, "model")
    expected, total = undisturbed(case, tmp_path / "plain")
    lab, ticks = resumed(case, tmp_path / "run", [3])
    assert (lab.digest("model"), ticks) == (expected, total)
    assert (lab.verdict, lab["item == last == items[0]"]) == ("approximate" if "[1]" in item else "exact", True)


# Each special method notes who called it. The notes are kept where no checkpoint looks.
SPY = """
import sys
def spying(base, *more, **members):
    def noting(name, answer):
        def method(self, *arguments):
            caller = sys._getframe(1)
            while caller and "/interruptible_kernel/" not in caller.f_code.co_filename:
                caller = None if caller.f_code.co_filename.startswith("<cell") else caller.f_back
            if caller:
                vars(tick).setdefault("asked", set()).add((caller.f_code.co_filename, caller.f_lineno, name))
            return answer(self)
        return method
    answers = {"__bool__": True, "__eq__": False, "__repr__": "spy", "__hash__": 1, **dict.fromkeys(more, 1)}
    members |= {name: noting(name, lambda self, answer=answer: answer) for name, answer in answers.items()}
    members["__class__"] = property(noting("__class__", type))
    members["__getattr__"] = noting("__getattr__", lambda self: object().missing)
    return type("Spy", (base,), members)
class Callable:
    def __call__(self):
        return 1
    method = __call__
class Batches:
    def __iter__(self):
        return iter(loader)
"""
USES = """
def use(thing):
    for _ in range(2):
        kept = thing
    return thing
history = []
for fold in [spy, spy]:
    holder = {"spy": use(spy)}
    for x, y in batches:
        val_loss = fold
        accuracy = spy
        called()
        called.method()
        learn(model, opt, x, y)
    for item in [spy]:
        error = [item for _ in range(2)]
    history.append(spy)
"""


@pytest.mark.parametrize(
    "spy",
    [
        "spying(object, __slots__=('size',))()",
        "spying(object, '__len__', '__float__')()",
        "spying(list)()",
        "spying(dict)()",
    ],
)
def test_no_special_method_of_a_value_is_called(spy, tmp_path):
    setup = f"{TRAINING}{SPY}spy, called, batches = {spy}, spying(Callable)(), spying(Batches)()"
    asked = set()
    for stop_at in (3, None):
        lab = Lab(tmp_path, setup)
        lab.train(USES, stop_at=stop_at, resume=True)
        asked |= vars(lab["tick"]).get("asked", set())
    assert asked == set()
    assert_exact(lab)
