"""Real clicks and keys in JupyterLab and Notebook 7."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import uuid

import pytest
from browser import CHROMIUM, jupyter, write_notebook
from conftest import require
from kernel import wait_until

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

SETUP = """%load_ext interruptible_kernel
import os, time, torch
import interruptible_kernel as ik
model = torch.nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), 0.01)
"""
TRAIN = """%%train job --every off
for epoch in range(10**6):
    for x in torch.randn(20, 8, 4):
        loss = model(x).square().mean()
        opt.zero_grad(); loss.backward(); opt.step()
        ik.log(**{"<img src=x onerror=window.hacked=1>": 1.0})
        time.sleep(0.02)
        while os.path.exists("gate"):
            time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require(CHROMIUM and importlib.util.find_spec("playwright"), "Chromium or Playwright")
    root = tmp_path_factory.mktemp("server")
    with jupyter(root, os.environ.get("KERNEL_PYTHON", sys.executable)) as open_tab:
        yield root, open_tab


@pytest.fixture(params=["lab", "notebook"])
def tab(request, server):
    """Run All, with a cell queued behind the training cell."""
    root, open_tab = server
    path = f"{uuid.uuid4().hex}/my notebook.ipynb"
    write_notebook(root / path, SETUP, TRAIN, "print('queued', 'cell ran')", "%train status", "%train resume")
    with open_tab(path, app=request.param, height=2000) as opened:
        opened.reopen = lambda: open_tab(path, app=request.param)
        opened.menu("Run", "Run All Cells")
        opened.panel().locator("svg[role=img]").first.wait_for()
        yield opened


def test_save_pause_resume_background_and_a_second_view(tab):
    assert tab.button("Resume").is_disabled()
    assert tab.button("Force").is_hidden()
    tab.button("Save").click()
    wait_until(lambda: list(tab.file.parent.glob("train_runs/my notebook/job/attempt-001/*.pt")))
    tab.button("Pause").click()
    tab.until_state("paused")
    assert "cell ran" not in tab.cell(2).locator(".jp-OutputArea").inner_text()
    tab.page.wait_for_function("button => !button.disabled", arg=tab.button("Resume").element_handle())
    tab.button("Resume").press("Enter")
    tab.until_state("running")
    tab.button("Background").click()
    tab.until_text(2, "queued cell ran")
    tab.button("Pause", panel=1).click()
    tab.until_state("paused", panel=0)
    assert "job: " not in tab.cell(1).locator(".jp-OutputArea").inner_text()  # no text progress beside a live panel
    assert "<img src=x" in tab.panel().inner_text()
    assert tab.page.evaluate("window.hacked") is None


def test_i_i_then_reload_while_the_cell_waits_then_force(tab):
    tab.press_i_twice()
    tab.until_text(1, "Paused at epoch")
    assert tab.cell(2).locator(".jp-OutputArea").inner_text() == ""
    tab.run(4)
    tab.until_state("running", panel=1)
    tab.page.keyboard.press("Control+s")
    wait_until(lambda: tab.file.read_text().count("widget-view") == 2, meanwhile=lambda: tab.page.wait_for_timeout(100))
    tab.page.reload()
    tab.button("Pause").click()
    tab.until_state("paused")
    tab.button("Resume").click()
    tab.until_state("running")
    (tab.file.parent / "gate").touch()
    tab.page.wait_for_timeout(200)
    tab.button("Stop").click()
    tab.until_state("finishing the step")
    tab.button("Force").click()
    tab.until_state("stopped")


def test_stop_drops_queued_cells_and_the_saved_notebook_shows_the_result(tab):
    tab.button("Stop").click()
    tab.until_text(1, "Stopped at epoch")
    assert tab.cell(2).locator(".jp-OutputArea").inner_text() == ""
    tab.page.keyboard.press("Control+s")
    wait_until(lambda: "Stopped at" in tab.file.read_text(), meanwhile=lambda: tab.page.wait_for_timeout(100))
    assert "widget-view" not in tab.file.read_text()
    tab.shut_kernels_down()
    with tab.reopen() as again:
        again.until_state("stopped")
        assert again.panel().locator("svg[role=img]").first.is_visible()
        subprocess.run([sys.executable, "-m", "nbconvert", "--to", "html", tab.file], check=True, capture_output=True)
        again.page.route("**/*", lambda route: route.abort())
        again.page.set_content(tab.file.with_suffix(".html").read_text())
        assert again.panel().locator("svg[role=img]").first.is_visible()


def test_finish_lets_queued_cells_run_and_the_next_start_offers_nothing(tab):
    assert tab.button("Continue").is_hidden()
    tab.button("Finish").click()
    tab.until_state("finished")
    tab.until_text(2, "queued cell ran")
    tab.run(1)
    tab.until_state("running")
    assert tab.button("Continue").is_hidden()


def test_a_forgotten_resume_is_one_click_and_the_attempt_has_its_cells_id(tab):
    tab.button("Stop").click()
    tab.until_text(1, "Stopped at epoch")
    step = re.search(r"\(step (\d+)\)", tab.cell(1).inner_text())[1]
    tab.run(1)
    tab.button(f"Continue from step {step} instead").click()
    tab.until_text(1, f"attempt-001/step-{int(step):06}.pt: exact")
    tab.until_state("running", panel=1)
    assert tab.button("Continue", panel=1).is_hidden()
    tab.button("Finish", panel=1).click()
    tab.until_state("finished", panel=1)
    about = json.loads(next(tab.file.parent.glob("train_runs/*/job/attempt-003/attempt.json")).read_text())
    assert about["facts"]["ids"] == [json.loads(tab.file.read_text())["cells"][1]["id"]]
