"""The manual's links lead somewhere, and its examples do what it says."""

import re

import pytest
from kernel import Kernel
from lab import HERE

from interruptible_kernel._notebook.magics import magics
from interruptible_kernel._notebook.magics.flags import CELL_FLAGS

PAGES = {path: path.read_text("utf-8") for path in [*HERE.parent.glob("*.md"), *HERE.parent.glob("docs/*.md")]}


def page(name):
    return PAGES[HERE.parent / "docs" / name]


def blocks(name, language="python"):
    return [text for kind, text in re.findall(r"^```(\w*)\n(.*?)^```", page(name), re.M | re.S) if kind == language]


def anchors(text):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text, flags=re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def shape(message):
    return re.sub(r"\d[\d,.]*", "0", " ".join(message.split()))


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for path, text in PAGES.items():
        for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)\s]+)\)", text)):
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append((path.name, file, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    assert [path.name for path in PAGES if path.name not in PAGES[HERE.parent / "README.md"]] == ["README.md"]


def test_the_reference_has_exactly_the_options_and_verbs_that_exist():
    options, verbs, _ = re.split(r"^## (?:`%train|Python).*", page("reference.md"), flags=re.M)
    assert set(re.findall(r"^\| `(--[\w-]+)", options, re.M)) == set(CELL_FLAGS)
    assert set(re.findall(r"^\| `(\w+)", verbs, re.M)) == set(magics._VERB_FLAGS)


@pytest.mark.kernel
def test_the_first_steps_say_what_the_page_quotes(tmp_path):
    load, setup, cell, resume, _, listing = blocks("first-steps.md")
    paused, resumed = map(shape, blocks("first-steps.md", ""))
    cell = cell.replace("range(100)", "range(10**6)") + "        print('stepped')"
    with Kernel(tmp_path, cells=[load, setup]) as kernel:
        for code in (cell, resume):
            request = kernel.start(code).until_said("stepped\nstepped")
            kernel.interrupt()
            assert paused in shape(request.wait().text)
    with Kernel(tmp_path, cells=[load, setup]) as kernel:
        assert resumed in shape(kernel.run(cell.replace("%%train", "%%train --resume --for 1s")).text)
        assert "attempt-001" in kernel.must(listing)
