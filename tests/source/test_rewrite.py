"""Rewritten code means what the original means."""

import ast
import itertools
import linecache
import traceback

import pytest
from lab import Lab

from interruptible_kernel._source.functions import find_source
from interruptible_kernel._source.rewrite import Rewriter
from interruptible_kernel._source.sites import Scope

pytestmark = pytest.mark.core


class Through:
    """Hooks that change nothing, and note the line of each statement."""

    def __init__(self, is_plain=False):
        self.statements = self.calls = self.loops = self.comprehensions = self.plain = self.taps = self
        self.places = lambda scope: {}
        self.suits_loop = self.suits_comprehension = lambda site, calls: is_plain
        self.lines, self._open = [], {}

    def at(self, site):
        self.lines.append(site.line)
        return True

    def open(self, site, source):
        self._open[site] = None if site.kind == "While" else iter(source)

    def more(self, site):
        self._item = self._open[site] and next(self._open[site], self)
        return self._item is not self

    def items(self, site):
        return self._open[site] or itertools.repeat(None)

    def take(self):
        return self._item

    def iterate(self, site, source):
        return iter(source)

    def has_run_out(self, site):
        return True

    def has_item(self):
        return True

    def _nothing(self, *arguments):
        return ()

    def _last(self, *arguments):
        return arguments[-1]

    decided = is_inside = close = attempted = forgiven = _nothing
    call = backward = counted = result = tested = keep = collected = catches = _last


def run_rewritten(text, is_plain=False):
    tree, hooks, variables = ast.parse(text), Through(is_plain), {}
    rewriter = Rewriter(Scope("<cell>", tree.body, tree), hooks)
    exec(rewriter.link(compile(rewriter.cell(), "<cell>", "exec")), variables)
    return variables, hooks.lines


@pytest.mark.parametrize(
    "text",
    [
        "out = []\nfor a, b in [(1, 2), (3, 4)]:\n    if a > 1: break\n    out.append(b)\nelse:\n    out.append(0)",
        "n = 0\nwhile n < 5:\n    n += 1\n    if n % 2: continue\n    last = n\nelse:\n    done = True",
        "try:\n    1 / 0\nexcept KeyError:\n    got = 1\nexcept:\n    got = 2\nfinally:\n    ended = True",
        "pairs = {a: b for a in range(3) if a for b in 'xy'}\ntotal = sum(a for a in pairs)",
        "match [1, 2]:\n    case [a]: size = 1\n    case [a, b] if b: size = 2",
        "n = 0\nwhile n < 9:\n    n += 1\n    if n % 2: continue\n    if n > 5: break\n    last = n",
        "seen = sorted(name for name in dir() if name[0] != '_')",
    ],
)
def test_the_same_variables_result_and_no_others(text):
    exec(text, plain := {})
    assert run_rewritten(text)[0] == run_rewritten(text, is_plain=True)[0] == plain


def test_each_statement_is_announced_with_its_own_line():
    assert run_rewritten("a = 0\n\nfor n in range(2):\n    a += n\nb = a")[1] == [1, 3, 4, 4, 5]


def test_an_error_keeps_its_line():
    with pytest.raises(ZeroDivisionError) as caught:
        run_rewritten("a = 1\nif a:\n    b = a / 0")
    assert traceback.extract_tb(caught.tb)[-1].lineno == 3


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2 * x", "3 * x"),
        ("(x, y)", "(y, x)"),
        ("{1, 2}", "{1, 3}"),
        ("        y += 1", "    y += 1"),
    ],
)
def test_source_is_trusted_only_if_it_compiles_to_the_live_code(old, new, tmp_path):
    text = "def double(x, y):\n    if x in {1, 2}:\n        x += 1\n        y += 1\n    return 2 * x"
    assert find_source(Lab(tmp_path, text)["double"].__code__).node.name == "double"
    code, edited = Lab(tmp_path, text)["double"].__code__, text.replace(old, new)
    linecache.cache[code.co_filename] = len(edited), None, edited.splitlines(keepends=True), code.co_filename
    assert find_source(code) is None
