"""An error at a random line of each loop in `tests/cases`. Whatever a resume then calls exact has to be."""

import ast
import contextlib
import os
import random

import pytest
from lab import Lab, read_cases, undisturbed

TRIES = int(os.environ.get("ERRORS", "1"))
CASES = list(read_cases("loops.py", "calls.py", "phases.py"))
# It changes a list and draws a number before it fails. Its count is in the environment, where no checkpoint reaches.
MISTAKE = """
marks = []
def mistake(is_marked):
    os.environ["FAILS_IN"] = str(int(os.environ["FAILS_IN"]) - 1)
    if os.environ["FAILS_IN"] == "0":
        marks.extend([torch.rand(1)] * is_marked)
        raise FloatingPointError
"""


def inside(roots, kinds):
    return [node for root in roots for node in ast.walk(root) if isinstance(node, kinds)]


def with_a_mistake(case, chance):
    set_up, cell = ast.parse(case.setup), ast.parse(case.cell)
    functions = [node for node in inside([set_up], ast.FunctionDef) if not node.name.startswith("_")]
    loops = inside([*functions, cell], ast.For | ast.While)
    holder = chance.choice(inside(loops, ast.For | ast.While | ast.If | ast.With) or [cell])
    # A failed draw is made again from the same random state, but what the source changed is not undone.
    is_drawn = holder in inside([one for one in functions if inside([one], ast.Yield | ast.YieldFrom)], ast.stmt)
    holder.body.insert(chance.randint(0, len(holder.body)), ast.parse(f"mistake({not is_drawn})").body[0])
    return ast.unparse(set_up), ast.unparse(cell)


@pytest.mark.parametrize("seed", range(TRIES))
@pytest.mark.parametrize("case", CASES[:: 1 if TRIES > 1 else 3], ids=lambda case: case.name)
def test_a_resume_after_an_error_is_what_it_says(case, seed, tmp_path, monkeypatch):
    chance = random.Random(f"{case.name}{seed}")
    expected, _ = undisturbed(case, tmp_path / "plain")
    set_up, cell = with_a_mistake(case, chance)
    monkeypatch.setenv("FAILS_IN", str(chance.choice([1, 2, 2, 3, 5])))
    lab = Lab(tmp_path, MISTAKE, set_up)
    with contextlib.suppress(FloatingPointError):
        lab.train(cell)
    control = lab.session.control
    if control.error:  # or else the line is not reached that often
        lab = Lab(tmp_path, MISTAKE, set_up, seed=int(control.checkpoint is not None))
        lab.train(cell, resume=True)
        assert (lab.reasons, lab["marks"]) == ([], [])
        assert "nothing is lost" not in control.summary or control.checkpoint.step == control.step
    assert lab.digest(case.result) == expected
