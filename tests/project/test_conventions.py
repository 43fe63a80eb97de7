"""The rules of CONTRIBUTING.md that no linter checks."""

import ast
import collections
import re

from lab import HERE

PACKAGE = HERE.parent / "interruptible_kernel"
TEXTS = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
NODES = [(name, node) for name, text in TEXTS.items() for node in ast.walk(ast.parse(text))]
# These only say that something is absent, or not of the sort that was tried. They are answers, and not failures.
ANSWERS = {
    *("AttributeError", "ImportError", "FileNotFoundError", "TimeoutError", "queue.Empty"),
    *("TypeError", "ValueError", "OverflowError", "Finished", "GeneratorExit", "subprocess.TimeoutExpired"),
}


def test_no_folder_has_over_15_files():
    files = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.css"), *HERE.rglob("*.py")]
    assert {folder: n for folder, n in collections.Counter(path.parent for path in files).items() if n > 15} == {}


def test_every_module_and_class_says_what_it_is_for():
    described = [(name, node) for name, node in NODES if isinstance(node, ast.Module | ast.ClassDef)]
    assert [(name, getattr(node, "name", "")) for name, node in described if not ast.get_docstring(node)] == []


def test_any_is_rare():
    text = "".join(TEXTS.values())
    assert 1000 * len(re.findall(r"\bAny\b", text)) / text.count("\n") <= 25


def test_only_its_two_owners_know_the_session():
    users = {name for name, node in NODES if getattr(node, "module", "") == "_session.session"}
    assert users == {"_notebook/notebook.py", "_isolation/relay.py"}


def test_no_failure_is_ignored_without_the_log():
    silent = []
    for name, node in NODES:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "contextlib.suppress":
            silent += [(name, node.lineno)] * (not set(map(ast.unparse, node.args)) <= ANSWERS)
        elif isinstance(node, ast.ExceptHandler) and ast.unparse(node.type) in ("Exception", "BaseException"):
            is_passed_on = node.name or re.search(r"\braise\b|_log\.ignored", ast.unparse(node))
            silent += [(name, node.lineno)] * (not is_passed_on)
    assert silent == []


def test_the_docs_list_every_module_that_patches():
    page = (HERE.parent / "docs/architecture.md").read_text("utf-8")
    section = page.partition("## Patches")[2].partition("These read private")[0]
    listed = set(re.findall(r"^\| `(\S+\.py)` \|", section, re.M))
    assert listed == {name for name, node in NODES if isinstance(node, ast.ImportFrom) and node.module == "_patches"}


def test_the_docs_name_only_files_that_exist():
    pages = "".join(path.read_text("utf-8") for path in [*HERE.parent.glob("*.md"), *HERE.parent.glob("docs/*.md")])
    named = set(re.findall(r"`(_[\w/]+\.py)`", pages + "".join(TEXTS.values())))
    assert (len(named) > 20, named - TEXTS.keys()) == (True, set())
