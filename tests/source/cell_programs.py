"""Generates cells that use much of Python's syntax, log what they do, and often fail."""

import random
import re
import textwrap

SETUP = """
import contextlib
weight = torch.ones(1, requires_grad=True)
opt = torch.optim.SGD([weight], 0.01)
log, a, b, c = [], 1, 2, 3
def note(value):
    log.append(value)
    return value
def risky(value):
    if value % 7 == 6:
        raise (KeyError, ValueError, StopIteration)[value % 3](value)
    return value
def numbers(count):
    for number in range(count % 4):
        yield risky(note(number + count))
def closing(count, log=log):
    try:
        yield from range(count % 4)
    finally:
        log.append("closed")
class Truth:
    def __init__(self, value):
        self.value = value
    def __bool__(self):
        return bool(risky(note(self.value)) % 2)
class Box:
    def __init__(self, value):
        self.value = value
    def plus(self, other):
        return Box(risky(self.value + other))
    def __enter__(self):
        return risky(note(self.value))
    def __exit__(self, kind, error, traceback):
        note(kind and kind.__name__)
        return risky(self.value + 1) % 3 == 0
class Child(Box):
    def plus(self, other):
        for _ in range(2):
            other += 1
        return super().plus(other)
"""
# V is a variable, E an expression, T a condition, S something to loop over, and B a block. In L, a loop is open.
EXPRESSIONS = [
    "(E + E) % 11",
    "note(E)",
    "risky(\n E\n)",
    "(12 // (E % 9))",
    "(E if T else E)",
    "(W := E)",
    "sum(i + E for i in I if T)",
    "len([\n note(i + j)\n for i in I\n for j in I\n if T\n])",
    "len({i: E for i in I})",
    "len({risky(i) for i in I})",
    "sum([sum([E for j in I]) for i in I])",
    "int(any(note(i) > 2 for i in I))",
    "int(all(i < 1 for i in closing(V)))",
    "next((i for i in I), 0)",
    "(lambda k=E: k + V)()",
    "(\n Box(E)\n .plus(E)\n .plus(other=E)\n).value",
    "Child(E).plus(*[E]).value",
    "len(f'{note(E)}')",
]
CONDITIONS = ["E % 2", "E < E", "Truth(E)", "(Truth(E) and\n Truth(E))", "(Truth(E) or not Truth(E))"]
SOURCES = ["range(E % 3)", "[E, E]", "numbers(E)", "(\n numbers(E)\n)", "{8, 0, 16, 1}", "(range(2) if E % 9 else 5)"]
SIMPLE = [
    *["V = E", "V += E", "note(E)"] * 3,
    "V, V = E, E",
    "V = V = E; note(V)",
    "del V",
    "assert E % 8, E",
    "if T:\n    raise ValueError(E)",
    "it = iter(S)\nV = next(it, 0)\nfor V in it:\n    note(V)",
    "def inner(k=E):\n    return k + V\nV = inner()",
    "def made():\n    for k in S:\n        yield k + V\nV = sum(made())",
    "class Made:\n    size = E\nV = Made.size",
    "V = [f() for f in [lambda: i for i in range(2)]][0]",
]
COMPOUND = [
    *["for V in S:\n    L", "for V in S:\n    L\nelse:\n    B"] * 2,
    "for V in closing(E):\n    L",
    "for V, (V, *_) in enumerate(zip(S, S)):\n    L",
    "N = 2\nwhile (N := N - 1) >= 0 and T:\n    L\nelse:\n    B",
    "N = 0\nwhile True:\n    N += 1\n    if N > 2:\n        break\n    L",
    "if T:\n    B\nelif T:\n    B\nelse:\n    B",
    "try:\n    B\nexcept (KeyError, NameError) as error:\n    note(str(error))\n    B\nelse:\n    B",
    "try:\n    B\nfinally:\n    B",
    "try:\n    B\nexcept:\n    B\nfinally:\n    note('finally')",
    "try:\n    B\nexcept ValueError as error:\n    raise KeyError(E) from error\nexcept KeyError:\n    raise",
    "try:\n    note(E)\nexcept* KeyError:\n    note(E)",
    "with Box(E) as V, Box(\n E\n):\n    B",
    "with contextlib.suppress(Exception):\n    B",
    "match [E % 3, E]:\n    case [0, V]:\n        B\n    case [1, _] if T:\n        B\n    case _:\n        B",
]
STEP = "opt.zero_grad()\n(weight * weight).sum().backward()\nopt.step()\n"


class Program:
    """A cell, and the functions that it calls. Half of the seeds train in some loops."""

    def __init__(self, seed):
        self._chance, self._trains, self._counters = random.Random(seed), seed % 2, 0
        self._functions = []
        self.setup = SETUP
        for name in ("first", "second"):
            start = self._chance.choice(["a, b, c = k, 2, 5", "global a\nb = c = k"])
            body = f"{start}\n{self._block(2, ['return E'])}{self._fill('return E')}"
            self.setup += f"def {name}(k):\n{textwrap.indent(body, '    ')}\n"
            self._functions += [f"{name}(E)"] * 2
        self.cell = self._block(3, []) + self._block(3, []) + self._fill("E") + "\n"

    def _block(self, depth, jumps, is_loop=False):
        chance = self._chance
        jumps = [*jumps, "break", "continue"] if is_loop else jumps
        kinds = [COMPOUND if chance.random() < 0.25 * depth else SIMPLE for _ in range(chance.randint(1, 2))]
        forms = [chance.choice(kind) for kind in kinds]
        if jumps and chance.random() < 0.3:
            forms.insert(chance.randint(0, len(forms)), f"if T:\n    {chance.choice(jumps)}")
        statements = [self._statement(form, depth, jumps) for form in forms]
        if is_loop and self._trains and chance.random() < 0.6:
            statements.insert(chance.randint(0, len(statements)), STEP)
        return "".join(statements)

    def _statement(self, form, depth, jumps):
        self._counters += 1
        lines = []
        for line in re.sub(r"\bN\b", f"n{self._counters}", form).splitlines():
            if line.strip() in ("B", "L"):
                block = self._block(depth - 1, jumps, is_loop=line.strip() == "L")
                lines.append(textwrap.indent(block, line[:-1]))
            else:
                lines.append(self._fill(line, may_assign="class" not in form) + "\n")
        return "".join(lines)

    def _fill(self, form, depth=2, may_assign=True):
        """Python allows no `:=` in what a comprehension loops over, nor a line break in an f-string."""
        may_assign = may_assign and not re.search(r"\bI\b|f'", form)

        def part(match):
            letter = match[0]
            if letter in "VW":
                return self._chance.choice("abc")
            if letter == "E" and (depth <= 0 or "f'" in form or self._chance.random() < 0.45):
                return self._chance.choice(["a", "b", "c", str(self._chance.randrange(6))])
            forms = {"E": EXPRESSIONS + self._functions, "T": CONDITIONS}.get(letter, SOURCES)
            chosen = self._chance.choice([one for one in forms if may_assign or ":=" not in one])
            return self._fill(chosen, depth - (letter == "E"), may_assign)

        return re.sub(r"\b[VWETSI]\b", part, form)
