"""Generates notebooks that vary the kind of state, where it is kept, and how it is reached and changed."""

import random
import re

from lab import Case

# How to make each kind of state, change it (`S` is the state, `v` a number), and read a number from it.
KINDS = {
    "number": ("0.5", "S = 0.9 * S + v", "S"),
    "drawn number": ("random.random()", "pass", "S"),
    "text": ("''", "S += str(v)[:3]", "len(S) + S.count('1')"),
    "list": ("[0.5]", "S.append(v)", "sum(S[-3:])"),
    "long list": ("[0.5] * 20_000", "S[int(v * 1e4) % 977 * 7 + 3] += v", "sum(S)"),
    "set": ("set()", "S.add(int(v * 1e4) % 50)", "sum(S)"),
    "deque": ("collections.deque([0.5], 3)", "S.append(v)", "sum(S)"),
    "counter": ("collections.Counter()", "S[int(v * 1e4) % 5] += 1", "max(S.values(), default=0)"),
    "long dict": ("dict.fromkeys(range(9000), 1.0)", "S[int(v * 1e4) % 97 * 3 + 1] += v", "sum(S.values())"),
    "ordered": ("collections.OrderedDict(a=1, b=2, c=3)", "S.move_to_end('abc'[int(v * 99) % 3])", "[*S.values()][0]"),
    "tensor": ("torch.zeros(3)", "S.data.add_(v)", "S.sum().item()"),
    "large tensor": ("torch.zeros(200, 100)", "S.data[int(v * 1e4) % 200, 7] += v", "S.sum().item()"),
    "replaced tensor": ("torch.zeros(200, 100)", "S = torch.randn(200, 100)", "S.mean().item()"),
    "drawn tensor": ("torch.randn(300, 100)", "pass", "S.mean().item()"),
    "array": ("np.zeros((4, 2))", "S[int(v * 1e4) % 4] += v", "float(S[1:].sum())"),
    "large array": ("np.zeros(30_000)", "S[int(v * 1e4) % 977 * 7] = v", "float(S.sum())"),
    "record array": ("np.zeros(4, [('a', 'f8'), ('b', 'i2')])", "S['a'][1] += v", "float(S['a'].sum())"),
    "masked array": ("np.ma.ones(9)", "S[int(v * 1e4) % 8] = np.ma.masked", "float(S.sum())"),
    "table": ("pd.DataFrame({'t': [[1]] * 9, 'n': 0.0})", "S.loc[int(v * 1e4) % 9, 'n'] += v", "float(S.n.sum())"),
    "transitions": (
        "collections.deque(((np.ones(2), 1, 0.5, False) for _ in range(300)), 300)",
        "S.append((S[-1][0] * v, int(v), v, v > 1))",
        "float(S[-1][0].sum() + S[-2][2] + S[0][1])",
    ),
    "records": ("[dict(n=n, t=torch.ones(1)) for n in range(2000)]", "S[1003]['t'] += v", "S[1003]['t'].item()"),
    "queue": ("queue.Queue()", "S.put(v)", "S.qsize() + sum(S.queue)"),
    "heap": ("queue.PriorityQueue()", "S.put(v)", "S.queue[0] if S.queue else 0"),
    "event": ("threading.Event()", "S.clear() if S.is_set() else S.set()", "S.is_set()"),
    "count": ("itertools.count(1)", "pass", "next(S)"),
    "cycle": ("itertools.cycle([1, 2, 3, 5, 8])", "pass", "next(S)"),
    "list iterator": ("iter(list(range(999)))", "pass", "next(S)"),
    "generator": ("ramp()", "pass", "next(S)"),
    "random generator": ("walk()", "pass", "next(S)"),
    "numpy generator": ("np.random.default_rng(SEED)", "pass", "S.random()"),
    "torch generator": ("torch.Generator().manual_seed(SEED)", "pass", "torch.rand(1, generator=S).item()"),
    "bytes": ("bytearray(4)", "S[int(v * 1e4) % 4] = int(v * 1e3) % 256", "sum(S)"),
    "text buffer": ("io.StringIO()", "print(v, file=S)", "S.getvalue().count('1')"),
    "list with attributes": ("Series()", "S.total = getattr(S, 'total', 0) + v", "getattr(S, 'total', 0)"),
    "tensor with attributes": ("torch.ones(1)", "S.seen = getattr(S, 'seen', 0) + v", "getattr(S, 'seen', 0)"),
    "deleted attribute": ("Box(1.0)", "vars(S).pop('held', 0)", "getattr(S, 'held', 2.0)"),
    "partial state_dict": ("Forgetful()", "S.add(v)", "S.total / S.count"),
    "closure": ("averager()", "S(v)", "S(0.5)"),
    "new closure": ("constant(0.5)", "S = constant(v)", "S()"),
    "module": ("nn.BatchNorm1d(1)", "S(torch.tensor([[v], [0.0]]))", "S.running_mean.item()"),
    "new module": ("nn.Linear(1, 1)", "S = nn.Linear(1, 1)", "S.bias.item()"),
    "estimator": (
        "StandardScaler().fit([[0.0], [1.0]])",
        "S.partial_fit([[v]])",
        "float(S.mean_[0])",
    ),
    "digest": ("hashlib.md5()", "S.update(str(v).encode())", "S.digest()[0]"),
}
CANNOT_BE_SAVED = {"digest"}
# How to keep it (`M` makes it, `N` is a fresh name), and how to refer to it.
PLACES = [
    ("N = M", "N"),
    ("N = {'state': M, 'name': 'x'}", "N['state']"),
    ("N = [None, M]", "N[1]"),
    ("N = Box(M)", "N.held"),
    ("N = Slots()\nN.held = M", "N.held"),
    ("N = argparse.Namespace(inner=Box(M))", "N.inner.held"),
    ("model.N = Box(M)", "model.N.held"),
    ("model[0].weight.N = M", "model[0].weight.N"),
    ("class N:\n    held = M", "N.held"),
    ("def N(): pass\nN.held = M", "N.held"),
    ("N = Series()\nN.held = M", "N.held"),
]
SETUP = """
import argparse, io, queue, threading
import pandas as pd
from sklearn.preprocessing import StandardScaler
class Box:
    def __init__(self, held):
        self.held = held
class Slots:
    __slots__ = ("held",)
class Series(list):
    pass
class Forgetful:
    def __init__(self):
        self.total, self.count = 0.0, 1
    def add(self, v):
        self.total, self.count = self.total + v, self.count + 1
    def state_dict(self):
        return {"total": self.total}
    def load_state_dict(self, state):
        self.total = state["total"]
def ramp():
    level = 0
    while True:
        for rise in (1, 2, 4):
            level += rise
            yield level
def walk():
    place = 0.0
    while True:
        place += torch.randn(1).item()
        yield place
def averager():
    mean = 0.0
    def add(v):
        nonlocal mean
        mean = 0.9 * mean + v
        return mean
    return add
def constant(v):
    return lambda: v
model = mlp(4)
opt = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
loader = DataLoader(val_set, 8, shuffle=True)
trace = []
"""
RESULT = "list(model.parameters()), trace, torch.rand(1)"


def indented(lines, depth=1):
    return "".join(f"{'    ' * depth}{line}\n" for text in lines for line in text.splitlines())


def program(seed):
    """A case, and the kinds of state in it."""
    chance = random.Random(seed)
    kinds = chance.sample(sorted(KINDS), 3)
    setup, top, each_step, each_epoch = [SETUP], [], [], []
    for number, kind in enumerate(kinds):
        make, change, read = KINDS[kind]
        keep, state = (re.sub(r"\bN\b", f"kept{number}", text) for text in chance.choice(PLACES))
        chance.choice([setup, setup, top]).append(re.sub(r"\bM\b", make, keep) + "\n")
        use = re.sub(r"\bS\b", state, f"{change}\ntrace.append({read})")
        body = indented([f"global {state}"] * state.isidentifier() + [use])
        way = chance.randrange(4)
        if way == 0:
            chance.choice([each_step, each_step, each_epoch]).append(use)
        elif way < 3:
            setup.append(f"def use{number}(v):\n{body}")
            (each_step if way == 1 else each_epoch).append(f"use{number}(v)")
        else:
            setup.append(f"def use{number}(layer, given, made):\n    v = made.abs().mean().item()\n{body}")
            setup.append(f"model[0].register_forward_hook(use{number})\n")
    step = ["v = learn(model, opt, x + math.sin(sum(trace[-3:])) / 9, y)", *each_step]
    loops = f"for epoch in range(3):\n    for x, y in loader:\n{indented(step, 2)}{indented(each_epoch)}"
    return Case("", "".join(setup), "".join(top) + loops, RESULT), kinds
