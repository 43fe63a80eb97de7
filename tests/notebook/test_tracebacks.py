"""An error is shown as IPython shows it for the plain cell: the same frames, lines, variables and arrows."""

import functools
import re
import sys

import pytest

pytestmark = pytest.mark.core

HELPERS = """\
import contextlib
def divide(a, b=0):
    return a / b
def summed(items):
    total = 0
    for item in items:
        total += item
    return divide(
        total,
    )
def broken():
    yield 1
    raise KeyError("drawn")
class Fussy:
    def __bool__(self):
        raise ValueError("ambiguous")
    def __enter__(self):
        return self
    def __exit__(self, *error):
        raise OSError("leaving")
    def same(self):
        return self
    def fail(self):
        raise ValueError("chained")
    def __repr__(self):
        return "Fussy()"
"""
IN_A_LOOP = {
    "statement": "a = 1\nb = a / 0\nc = 2",
    "loop header": "for a in 5:\n    pass",
    "long header": "for a in (\n    n\n):\n    pass",
    "draw": "for a in broken():\n    b = a",
    "unpacking": "for a, b in [1]:\n    pass",
    "condition": "if n < 0:\n    pass\nelif Fussy():\n    pass",
    "while": "while Fussy():\n    pass",
    "entering": "with n as a:\n    pass",
    "leaving": "with Fussy():\n    a = 1",
    "arguments": "a = divide(n)\nb = a",
    "return": "a = summed([1, 2])",
    "comprehension": "a = [\n    1 / b\n    for b in (1, 0)\n]",
    "comprehension's source": "a = [\n    b\n    for b in broken()\n]",
    "generator": "a = sum(divide(b) for b in [1])",
    "cause": "try:\n    divide(1)\nexcept ZeroDivisionError as error:\n    raise KeyError(n) from error",
    "context": "try:\n    {}[n]\nfinally:\n    divide(2)",
    "not caught": "try:\n    divide(1)\nexcept KeyError:\n    pass",
    "methods": "a = (\n    Fussy()\n    .same()\n    .fail()\n)",
    "not callable": "n(1)",
    "library": "import json\njson.loads('{')",
    "native": "np.random.default_rng(0).integers(0)",
    "assert": "assert n, 'no'",
    "group": "try:\n    divide(1)\nexcept Exception as error:\n    raise ExceptionGroup('all', [error]) from None",
    "syntax": "eval('1 +')",
    "exit": "raise SystemExit(3)",
}
# Here some versions of IPython mark the last line that the plain cell ran, and not the one that failed.
ARROWS = {"cause": [5, 3, 7], "context": [5, 7, 3], "not caught": [5, 3]}
if sys.version_info >= (3, 12):  # where a comprehension has no frame of its own
    ARROWS = {"comprehension": [5], "comprehension's source": [6, 13]} | ARROWS


def cell(name):
    return "z = 0\nfor n in range(2):\n" + "".join(f"    {line}\n" for line in IN_A_LOOP[name].splitlines())


def printed(request):
    parts = [one["text"] for one in request.of_kind("stream") if "To exit: use" not in one["text"]]
    parts += [f"{line}\n" for one in request.of_kind("error") for line in one["traceback"]]
    return re.sub(r"\x1b\[[\d;]*m", "", "".join(parts))


def shown(request):
    """Without the cell's own number, so that any other stays and differs. And without IPython's own frame."""
    text = printed(request.wait())
    text = text[re.search(r"^(-{20}|Traceback|  \+ Exc|An exc)|^\w+Error: .*\n*\Z", text, re.M).start() :]
    count = request.of_kind("execute_input")[0]["execution_count"]
    text = re.sub(rf"In ?\[{count}\]|\d+/\d+\.py|<function.*?>|0x[0-9a-f]+|<cell line: 0>.*|<module>.*", "", text)
    text = re.sub(r"(exec\(code_obj.*)\n[ |]*~+\^+", r"\1", text)  # from Python 3.13, that line is underlined
    noise = r"[->\s\d]*(# plain)?|.*(in run_code|exec\(code_obj).*"
    return [line for line in text.splitlines() if not re.fullmatch(noise, line)]


def has_failed(request):
    return re.search(r"(^|\n)ZeroDivisionError: [^\n]*\n*\Z", printed(request))


@pytest.fixture
def shell(kernel):
    kernel.must(HELPERS)
    yield kernel
    kernel.must("%xmode Context")


def test_a_waiting_cell(shell):
    for name in sorted(IN_A_LOOP.keys() - ARROWS.keys()):
        assert shown(shell.run(f"%%train\n{cell(name)}")) == shown(shell.run(f"# plain\n{cell(name)}")), name
    for name, lines in ARROWS.items():
        text = shell.fails(f"%%train\n{cell(name)}")
        assert [int(line) for line in re.findall(r"-> +(\d+)", text)] == lines, name
    assert "----> 5 " in shell.must("%tb")


def test_every_mode_waiting_in_the_background_and_in_a_child(shell):
    for mode in ("Plain", "Verbose", "Minimal", "Context"):
        shell.must(f"%xmode {mode}")
        expected = shown(shell.run(f"# plain\n{cell('arguments')}"))
        for flag in ("", "--background", "--isolate"):
            request = shell.run(f"%%train {flag}\n{cell('arguments')}")
            shell.until(functools.partial(has_failed, request))
            assert shown(request) == expected, (mode, flag)


def test_a_child_sends_the_frames_of_generators_causes_groups_and_extensions(shell):
    shell.must("%xmode Plain")
    for name in ("draw", "cause", "group", "native"):
        assert shown(shell.run(f"%%train --isolate\n{cell(name)}")) == shown(shell.run(f"# plain\n{cell(name)}")), name
