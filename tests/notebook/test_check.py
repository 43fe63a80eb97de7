"""`python -m interruptible_kernel NOTEBOOK.ipynb --check`."""

import json

import pytest
from commands import COMMAND, notebook, outcome, running
from kernel import SETUP, loop
from lab import PRELUDE

UNSEEDED = PRELUDE.replace("torch.manual_seed(SEED)", "torch.seed()") + "def tick(): pass"
SEEDED = PRELUDE + "def tick(): pass"
# A library's own module is out of a checkpoint's reach.
HIDDEN = "import json\njson.calls = 0\ndef shift():\n    json.calls += 1\n    return json.calls / 9\n"


def checked(folder, *cells):
    (folder / "work.ipynb").write_text(json.dumps(notebook(*cells)))
    with running(*COMMAND, folder / "work.ipynb", "--check") as process:
        code, said = outcome(process)
    assert sorted(path.name for path in folder.iterdir() if path.name != ".ipython") == ["work.ipynb"]
    return code, said


@pytest.mark.slow
def test_two_unseeded_cells_with_a_timer_agree(tmp_path):
    first, second = f"%%train\n{loop(9, 'now = time.time()')}", f"%%train --resume\n{loop(1)}"
    code, said = checked(tmp_path, UNSEEDED, SETUP, first, second, "open('published', 'w')")
    assert (code, said.count("agrees bit for bit"), "`now`" in said) == (0, 2, True), said


@pytest.mark.slow
def test_a_resume_that_differs_is_named_with_its_first_step(tmp_path):
    cell = "%%train\nfor step in range(99):\n    loss = learn(model, opt, X * shift(), Y)"
    code, said = checked(tmp_path, SEEDED, SETUP + HIDDEN, cell)
    assert (code, "from step 8 differs" in said, "at step 9: `loss`" in said) == (1, True, True), said


@pytest.mark.slow
def test_kernels_that_are_not_deterministic_are_not_blamed_on_the_resume(tmp_path):
    cell = "%%train\nfor step in range(99):\n    loss = learn(model, opt, X + X * os.urandom(1)[0] / 99, Y)"
    code, said = checked(tmp_path, SEEDED, SETUP, cell)
    assert (code, "not deterministic" in said, "repeatable" in said) == (1, True, False), said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "expected", "named"),
    [(["x = 1"], 2, "nothing to check"), (["1 / 0", "%%train\npass"], 1, "Cell 1 raised ZeroDivisionError")],
)
def test_a_notebook_that_cannot_be_checked_says_why(cells, expected, named, tmp_path):
    code, said = checked(tmp_path, *cells)
    assert (code, named in said) == (expected, True), said
