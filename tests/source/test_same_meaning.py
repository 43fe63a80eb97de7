"""Under the real tracer a cell does what it does in plain Python: the same values, errors and lines."""

import ast
import os
import textwrap
import traceback

import pytest
from cell_programs import SETUP, STEP, Program
from lab import Lab

pytestmark = pytest.mark.core


def described(error):
    if error is None:
        return None
    frames = traceback.extract_tb(error.__traceback__)
    lines = [(frame.name, frame.lineno) for frame in frames if frame.filename.startswith("<cell")]
    return repr(error), lines, described(error.__cause__), described(error.__context__)


def outcome(folder, setup, cell, is_traced):
    lab = Lab(folder, setup)
    value = error = None
    try:
        if is_traced:
            value = lab.train(cell).control.value
        else:
            start = ast.parse(cell).body[-1].lineno - 1
            lines = cell.splitlines(keepends=True)
            lab.run("".join([*lines[:start], "value = ", *lines[start:]]))
            value = lab.namespace.pop("value")
    except Exception as raised:
        error = raised
    variables = {name: one if type(one) is int else type(one).__name__ for name, one in lab.namespace.items()}
    return value, described(error), list(lab["log"]), lab["weight.item()"], variables


def assert_the_same(folder, setup, cell):
    expected = outcome(folder, setup, cell, is_traced=False)
    assert outcome(folder, setup, cell, is_traced=True) == expected
    return expected


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", "20"))))
def test_a_generated_cell(seed, tmp_path):
    program = Program(seed)
    print(program.setup.removeprefix(SETUP), program.cell, sep="\n")
    assert_the_same(tmp_path, program.setup, program.cell)


def nested(headers, body):
    for header in reversed(headers):
        opening, _, closing = header.partition("...\n")
        body = opening + textwrap.indent(body, "    ") + closing
    return body


def deepest(kinds, body, around):
    """As many of these blocks inside each other as this Python compiles."""
    for count in range(45, 0, -1):
        text = around(nested([kinds[level % len(kinds)] for level in range(count)], body))
        try:
            compile(text, "<probe>", "exec")
        except SyntaxError:
            continue
        return text
    raise AssertionError


FOR, WHILE = "for i in range(1 + (len(log) < 2)):\n", "while len(log) < 3:\n"
CATCHING = "try:\n...\nexcept KeyError:\n    for j in range(2):\n        note(j)\n"
KINDS = [[FOR], [FOR, WHILE], [FOR, CATCHING, FOR], [FOR, "with contextlib.suppress(KeyError):\n", FOR]]


@pytest.mark.parametrize("kinds", KINDS)
@pytest.mark.parametrize("in_a_function", [False, True])
def test_the_deepest_nesting_that_python_compiles(kinds, in_a_function, tmp_path):
    body = "note(i)\n" + STEP + "risky(3 + len(log))\n"
    around = (lambda text: nested(["def deep():\n"], text) + "deep()\n") if in_a_function else str
    assert assert_the_same(tmp_path, SETUP, deepest(kinds, body, around) + "a\n")[2]


@pytest.mark.parametrize(("header", "call"), [([], ""), (["def deep():\n"], "deep()\n")])
def test_a_run_stops_and_resumes_under_many_loops(header, call, tmp_path):
    loops = [f"for i{level} in range({2 if level % 6 == 0 else 1}):\n" for level in range(19)]
    cell = nested(header + loops, STEP + "tick()\n") + call
    expected = outcome(tmp_path / "plain", SETUP, cell + "a\n", is_traced=False)[3]
    Lab(tmp_path, SETUP).train(cell, stop_at=5)
    lab = Lab(tmp_path, SETUP)
    lab.train(cell, resume=True)
    assert (lab.verdict, lab.ticks, lab["weight.item()"]) == ("exact", 11, expected)


def test_a_function_with_no_room_for_hooks_says_so(tmp_path):
    lab = Lab(tmp_path, SETUP, deepest([FOR], STEP + "note(i)\n", lambda text: nested(["def deep():\n"], text)))
    lab.train("deep()")
    assert "nested as deeply as Python allows" in lab.said


@pytest.mark.parametrize(("header", "call"), [([], ""), (["def long():\n"], "long()\n")])
@pytest.mark.parametrize(
    "body",
    [
        "if i < 0:\n    pass\n" + "elif i < 0:\n    pass\n" * 200 + "else:\n    note(i)\n",
        "note(" + " + ".join("i" * 200) + ")\n",
    ],
    ids=["branches", "terms"],
)
def test_a_very_long_statement(header, call, body, tmp_path):
    assert assert_the_same(tmp_path, SETUP, nested([*header, FOR], STEP + body) + call + "a\n")[2]
