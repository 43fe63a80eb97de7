"""Many small records: generated buffers, saved with and without packing, and buffers in runs."""

import collections
import dataclasses
import enum
import random
import sys
import types

import numpy as np
import pytest
import torch
from lab import Case, Lab, assert_exact, resumed, undisturbed
from test_codecs import restore, save

import interruptible_kernel as ik
from interruptible_kernel._control.options import Every
from interruptible_kernel._state import number_blocks
from interruptible_kernel._state.checksum import checksum
from interruptible_kernel._state.graph.compare import Comparison
from interruptible_kernel._state.graph.decoder import Decoder
from interruptible_kernel._state.graph.packing import Packer

Pair = collections.namedtuple("Pair", "first second")
Colour = enum.Enum("Colour", "red green")


@dataclasses.dataclass
class Step:
    first: object
    second: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    first: object
    second: object


LEAVES = [
    lambda n: n / 7,
    lambda n: [0.0, -0.0, float("nan"), float("inf")][n % 4],
    lambda n: [0, 1, 0.0, 1.0, True, False, None][n % 7],
    lambda n: n % 200,
    lambda n: (n - 150) * 2**25,
    lambda n: 2**70 + n % 3,
    lambda n: n % 3 == 0,
    lambda n: ["train", "\udc80"][n % 2],
    lambda n: f"text {n}",
    lambda n: np.float32(n) if n % 5 else np.int8(3),
    lambda n: np.full(3, n, ">f4"),
    lambda n: np.array(n),
    lambda n: np.arange(n % 4) + n,
    lambda n: (np.arange(6).reshape(2, 3) + n).T if n % 2 else np.arange(12).reshape(3, 4)[:, ::2],
    lambda n: torch.full([1, 2], n, dtype=torch.bfloat16),
    lambda n: torch.tensor([n / 3], requires_grad=n % 50 == 0),
    lambda n: list(range(n % 40)),
    lambda n: tuple(range(n % 3)),
    lambda n: [Colour.red, b"raw", {n}][n % 3],
]
HOLDERS = [Pair, Step, Slotted, lambda *two: two, lambda *two: list(two)]
HOLDERS += [lambda a, b: {"a": a, 1: b}, lambda a, b: {1: b, "a": a}, lambda a, b: types.SimpleNamespace(a=a, b=b)]


def maker(chance, depth=0):
    """Of the nth item. Some are of two forms, and some hold an object that an earlier item holds."""
    if depth and (depth > 2 or chance.random() < 0.5):
        return chance.choice(LEAVES)
    holders, first, second = chance.sample(HOLDERS, chance.choice([1, 1, 2])), *(maker(chance, depth + 1) for _ in "ab")
    shares, last = chance.random() < 0.4, [None]

    def make(n):
        earlier, last[0] = last[0], first(n)
        return holders[n % len(holders)](earlier if shares and n % 9 else second(n), last[0])

    return make


def generated(seed):
    chance = random.Random(seed)
    items = list(map(maker(chance), range(260)))
    items += chance.sample(items, chance.choice([0, 20]))
    holder = chance.choice([list, tuple, lambda all: collections.deque(all, 500), lambda all: dict(enumerate(all))])
    return [items[5] if seed % 2 else None, holder(items), items[7]]


def described(value, met):
    """Its types, its bits, and which of its parts are one object."""
    if isinstance(value, int | float | str | bytes | enum.Enum | np.generic | set | None):
        return type(value), repr(value)
    if id(value) in met:
        return met[id(value)]
    met[id(value)] = len(met)
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.flags.fnc, value.tolist()
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.requires_grad, value.tolist()
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", 0), [described(part, met) for part in value]
    parts = (
        {"first": value.first, "second": value.second} if type(value) is Slotted else getattr(value, "__dict__", value)
    )
    return type(value), [(key, described(part, met)) for key, part in parts.items()]


@pytest.mark.core
@pytest.mark.parametrize("seed", range(16))
def test_packed_and_unpacked_saving_restore_the_same(seed, monkeypatch):
    value = generated(seed)
    saved, graph, problems = save(value)
    made = restore(saved, graph)
    with monkeypatch.context() as patch:
        patch.setattr(Packer, "can_pack", lambda *_: False)
        _, plain, _ = save(value)
    assert (problems, any(node["kind"] == "group" for node in graph.nodes)) == ([], True)
    assert described(made, {}) == described(restore(saved, plain), {}) == described(value, {})
    assert checksum(Decoder(graph).decode(saved)) == checksum(Decoder(plain).decode(saved)) is not None
    assert checksum(made[1]) == checksum(value[1]) is not None
    for other in (save(made)[1], plain):
        assert list(Comparison(graph, other).differences(saved, saved, "it")) == []


EDITS = {
    "a sign": (lambda n: {"loss": 0.0}, lambda it: it.update(loss=-0.0)),
    "a type": (lambda n: [1, n], lambda it: it.__setitem__(0, True)),
    "a key": (lambda n: {"a": n}, lambda it: it.update(b=it.pop("a"))),
    "a text": (lambda n: Step("train", n), lambda it: setattr(it, "first", "val")),
    "a length": (lambda n: [0] * (40 + n % 2), lambda it: it.pop()),
    "an array": (lambda n: Pair(np.zeros(3), n), lambda it: it.first.fill(1)),
    "a shape": (lambda n: np.zeros((2, 3)), lambda it: it.resize((3, 2), refcheck=False)),
    "a tensor": (lambda n: Slotted(torch.zeros(2), n), lambda it: it.first.data.add_(1)),
    "a loose part": (lambda n: (n, {n}), lambda it: it[1].add(-1)),
}


@pytest.mark.core
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_one_item_shows_in_the_sum_and_in_a_comparison(edit):
    make, change = EDITS[edit]
    items = collections.deque(map(make, range(300)))
    total, (saved, graph, _) = checksum(items), save(items)
    change(items[123])
    assert checksum(items) not in (total, None)
    assert list(Comparison(graph, save(items)[1]).differences(saved, saved, "it")) == ["it"]


@pytest.mark.parametrize("holder", [Pair, Step, lambda *two: two, lambda n, earlier: (n, [earlier])])
def test_items_that_hold_each_other_come_back(holder):
    items = [holder(0, None)]
    for n in range(2000):
        items.append(holder(n, items[-1]))
    assert described(restore(*save(items)[:2]), {}) == described(items, {})


@pytest.mark.parametrize("make", [lambda n: Step(np.zeros(2), n), lambda n: {"a": (n, n / 2), "b": [np.int8(1), "c"]}])
def test_no_pass_calls_a_function_for_each_item(make):
    def calls(count):
        items, events = list(map(make, range(count))), []
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            saved, graph, _ = save(items)
            made = restore(saved, graph)
            assert checksum(made) == checksum(items)
            assert not any(Comparison(graph, save(made)[1]).differences(saved, saved, "it"))
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls(4000) < calls(1000) + 100


def test_only_the_new_and_the_edited_part_of_a_history_is_converted_again(tmp_path, monkeypatch):
    converted, convert = [], number_blocks.as_numbers
    monkeypatch.setattr(number_blocks, "as_numbers", lambda items: converted.append(len(items)) or convert(items))
    lab = Lab(tmp_path, "history = [n / 3 for n in range(50_000)]\nrows = [{'a': one + 1} for one in history]")
    cell = "for step in range(4):\n    tick()\n    history.append(0.5); rows.append({'a': 0.5})\n"
    cell += "    if step == 2:\n        history[0], rows[9000]['a'] = -0.0, 7.0"
    lab.plan = {3: lambda: (converted.clear(), lab.session.stop())}
    lab.train(cell, every=Every(1, None))
    assert 0 < sum(converted) < 4 * number_blocks.BLOCK
    saved = ik.load(lab.session.control.checkpoint.path)["variables"]
    assert repr((saved["history"], saved["rows"])) == repr(lab["history, rows"])


RING = """
@dataclasses.dataclass
class Move:
    state: object
    following: object
    visits: int = 0
    made = 0
class Ring:
    def __init__(self):
        self.moves, self.at, self.state = [], 0, np.zeros(40)
    def add(self):
        move = Move(self.state, self.state + np.random.rand(40))
        self.moves[self.at : self.at + 1], self.at, self.state = [move], (self.at + 1) % 300, move.following
        Move.made += 1
ring = Ring()
for _ in range(300):
    ring.add()
"""
PLAY = "for step in range(6):\n    tick()\n    ring.add()\n    move = random.choice(ring.moves)\n    move.visits += 1\n"
CASES = [
    Case("a ring", RING, PLAY, "ring, Move.made, ring.moves[2].following is ring.moves[3].state"),
    Case(
        "a line above the loop changes the items",
        RING,
        "def scaled(moves):\n    for one in moves:\n        one.visits += 5; one.state[0] += 1\n    return mlp()\n"
        "for trial in range(2):\n    net = scaled(ring.moves)\n    opt = torch.optim.SGD(net.parameters(), 0.1)\n"
        "    for step in range(3):\n        learn(net, opt, X, Y); ring.add()",
        "ring, net",
    ),
    Case(
        "parts that are not packed",
        "rows = []",
        "for step in range(6):\n    tick()\n    rows += [(n, {step}, collections.deque([n])) for n in range(100)]",
        "rows",
    ),
    Case(
        "objects that other data holds too",
        "class Item:\n    def __init__(self, n): self.x = np.full(40, n)\n"
        "data = [Item(n) for n in range(300)]\npool, count = data[:], 0",
        "for step in range(6):\n    tick()\n    pool.append(Item(step))\n    count += data[step] in pool",
        "count",
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_run_with_a_buffer_resumes_exactly(case, tmp_path):
    expected, _ = undisturbed(case, tmp_path / "plain")
    lab, _ = resumed(case, tmp_path / "run", [4])
    assert_exact(lab)
    assert lab.digest(case.result) == expected


def test_records_whose_class_is_gone_are_named(tmp_path):
    cell = "for step in range(6):\n    tick()\n    rows += [Row() for _ in range(200)]"
    Lab(tmp_path, "class Old: pass\nRow, rows = Old, []").train(cell, stop_at=3)
    lab = Lab(tmp_path, "class New: pass\nRow, rows = New, []")
    lab.train(cell, resume=True)
    assert "`rows[…]` (Old) could not be made again" in lab.said


def test_a_state_dict_with_many_records_is_stored_once_and_packed(tmp_path):
    setup = """
class Agent:
    def __init__(self): self.net, self.memory = mlp(), [(np.full(2, n), n) for n in range(5000)]
    def state_dict(self): return {"memory": list(self.memory)}
    def load_state_dict(self, state): self.memory = state["memory"]
agent = Agent()
"""
    case = Case("", setup, "for step in range(4):\n    tick()\n    agent.memory.append((np.ones(2), step))", "agent")
    expected, _ = undisturbed(case, tmp_path / "plain")
    lab, _ = resumed(case, tmp_path / "run", [2])
    assert_exact(lab)
    saved = ik.load(path := lab.session.control.checkpoint.path)
    assert (lab.digest("agent"), lab["digest"](saved["variables"]["agent"])) == (expected, expected)
    assert (list(saved["objects"]), path.stat().st_size < 600_000) == (["agent.net"], True)
