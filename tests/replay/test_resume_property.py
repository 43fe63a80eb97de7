"""Generated programs, stopped at random: each resume equals plain Python, or is announced as approximate."""

import os
import random

import pytest
import state_programs
from lab import Case, resumed, undisturbed

SETUP = """
model = mlp(4)
opt = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
loader = DataLoader(val_set, 16, shuffle=True)
rng, log, total, size, table = np.random.default_rng(SEED), [], 0.0, 11, {"n": 0}
def forever():
    while True:
        yield from loader
stream = forever()
"""
RESULT = "model, opt, log, total, size, table, torch.rand(1), rng.random(), random.random(), open('notes').read()"
SOURCES = [
    "for x, y in loader:",
    "for i, (x, y) in enumerate(DataLoader(val_set, size, shuffle=True)):",
    "for x, y in itertools.islice(stream, 2):",
    "for x, y in zip(X.split(64), Y.split(64)):",
    "for rows in rng.permutation(128).reshape(2, 64):\n    x, y = X[rows], Y[rows]",
    "for _ in range(3):\n    x, y = next(stream)",
    "left = 2\nwhile left:\n    left -= 1\n    x, y = next(iter(loader))",
]
IN_A_STEP = [
    "total += random.random()",
    "log.append(round(total, 3))",
    "table['n'] += 1",
    "if table['n'] % 3 == 2:\n    continue",
    "if random.random() < 0.2:\n    break",
    "for p in model.parameters():\n    p.data.mul_(0.99)",
]
BETWEEN = [
    *IN_A_STEP[:3],
    "size = 11 + (size + 3) % 5",
    "opt = torch.optim.Adam(model.parameters(), 0.01 + abs(total) / 1000)",
    "loader = DataLoader(val_set, size, shuffle=True)",
    "stream = forever()",
    "model = mlp(4)\nopt = torch.optim.SGD(model.parameters(), 0.1)",
    "log.append(copy.deepcopy(model))",
    "model.train(random.random() < 0.7)",
    "torch.manual_seed(table['n'])",
    "with open('notes', 'a') as notes:\n    notes.write(str(total))",
    "with torch.no_grad():\n    for x, y in loader:\n        total += model(x).sum().item()\n        tick()",
    "loader = DataLoader(TensorDataset(X[:32], model(X[:32]).argmax(1)), 16, shuffle=True)",
]
GLOBALS = "global model, opt, loader, total, size, stream\n"


def indented(text):
    return "".join(f"    {line}\n" for line in text.splitlines())


class Program:
    def __init__(self, seed):
        self.chance, self.functions = random.Random(seed), []
        self.cell = "rng, model, opt\nopen('notes', 'w').close()\n" + self.block(2)

    def block(self, depth):
        parts = [self.training(depth), *self.chance.choices(BETWEEN, k=self.chance.randrange(4))]
        parts += [self.training(0)] * (self.chance.random() < 0.3)
        self.chance.shuffle(parts)
        return "\n".join(part.rstrip() for part in parts) + "\n"

    def training(self, depth):
        if depth == 0:
            step = ["total += learn(model, opt, x, y)", *self.chance.sample(IN_A_STEP, self.chance.randrange(3))]
            return self.chance.choice(SOURCES) + "\n" + indented("\n".join(step))
        inner, name = self.block(depth - 1), f"part{len(self.functions)}"
        shape = self.chance.randrange(7)
        if shape > 3:
            self.functions.append(
                f"def {name}():\n{indented(GLOBALS + 'mine = total')}{indented(inner)}    return mine\n"
            )
        return [
            f"for pass{depth} in range(2):\n{indented(inner)}",
            f"count{depth} = 0\nwhile count{depth} < 2:\n{indented(inner)}    count{depth} += 1\n",
            f"if random.random() < 0.8:\n{indented(inner)}else:\n    total -= 1\n",
            f"try:\n{indented(inner)}finally:\n    table['left'] = None\n",
            f"log.append({name}())",
            f"log.append([{name}() for _ in range(2)])",
            f"total = {name}() + {name}()",
        ][shape]


each_seed = pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", "60"))))


def stopped_twice(case, total, chance, folder):
    lab, ticks = resumed(case, folder, [chance.randint(1, max(1, total // 2)) for _ in range(2)])
    print(lab.said)
    return lab, ticks


@pytest.mark.slow
@each_seed
def test_any_kind_of_state_in_any_place_is_exact_or_named(seed, tmp_path):
    case, kinds = state_programs.program(seed)
    print(kinds, case.setup.removeprefix(state_programs.SETUP), case.cell, sep="\n")
    expected, total = undisturbed(case, tmp_path / "plain")
    lab, ticks = stopped_twice(case, total, random.Random(seed), tmp_path / "run")
    if lab.verdict == "approximate":
        assert state_programs.CANNOT_BE_SAVED & {*kinds}
        assert all("(HASH)" in reason and "kept" in reason for reason in lab.reasons)
    else:
        assert (lab.verdict, lab.digest(case.result), ticks) == ("exact", expected, total)


@pytest.mark.slow
@each_seed
def test_a_resume_equals_plain_python_or_says_that_it_does_not(seed, tmp_path):
    program = Program(seed)
    case = Case("", SETUP + "".join(program.functions), program.cell, RESULT)
    print(*program.functions, case.cell, sep="")
    expected, total = undisturbed(case, tmp_path / "plain")
    lab, ticks = stopped_twice(case, total, program.chance, tmp_path / "run")
    if lab.verdict == "approximate":
        # The one excuse: the generator reads a variable that has been rebound since, so it cannot be drawn again.
        assert all("stream" in reason for reason in lab.reasons)
        assert "loader = " in program.cell + "".join(program.functions)
    else:
        assert (lab.digest(RESULT), ticks) == (expected, total)
