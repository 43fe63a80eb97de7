"""Every case, stopped at many steps, ends on the bits of plain Python, with no step run twice."""

import os

import pytest
from lab import Lab, assert_exact, read_cases, undisturbed

CASES = list(read_cases())
STOPS = int(os.environ.get("STOPS", "5"))  # from the start; the test of resumes in a row stops at every step
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def stop_points(case, total, most):
    most = 3 if "workers" in case.name else most
    return sorted({1 + round(place * (total - 1) / (most - 1)) for place in range(most)})


@each_case
def test_undisturbed_run_equals_the_plain_cell(case, tmp_path):
    expected, ticks = undisturbed(case, tmp_path / "plain")
    lab = Lab(tmp_path / "run", case.setup)
    assert lab.train(case.cell).control.state == "finished"
    assert (lab.digest(case.result), lab.ticks) == (expected, ticks)

    restored = Lab(tmp_path / "run", case.setup, seed=1)
    restored.train(case.cell, resume=True)
    assert_exact(restored)
    assert (restored.digest(case.result), restored.ticks) == (expected, 0)


@pytest.mark.slow
@each_case
def test_resume_in_a_new_kernel_is_exact_wherever_it_stopped(case, tmp_path):
    expected, total = undisturbed(case, tmp_path / "plain")
    for point in stop_points(case, total, STOPS):
        first = Lab(tmp_path / str(point), case.setup)
        first.train(case.cell, stop_at=point)
        assert first.ticks - point <= 3
        second = Lab(tmp_path / str(point), case.setup, seed=1)
        second.train(case.cell, resume=True)
        assert "approximate" not in first.said
        assert_exact(second)
        assert (second.digest(case.result), first.ticks + second.ticks) == (expected, total), point


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [True, False], ids=["new kernel", "same kernel"])
@each_case
def test_resumes_in_a_row_are_exact(case, restarts, tmp_path):
    expected, total = undisturbed(case, tmp_path / "plain")
    lab, ticks = Lab(tmp_path / "run", case.setup), 0
    for life in range(1, total + 2):
        if lab.train(case.cell, stop_at=3 if "workers" in case.name else 1, resume=True).control.state == "finished":
            break
        if life > 1:
            assert_exact(lab)
        if restarts:
            ticks += lab.ticks
            lab = Lab(tmp_path / "run", case.setup, seed=life)
    assert (lab.digest(case.result), ticks + lab.ticks) == (expected, total)
