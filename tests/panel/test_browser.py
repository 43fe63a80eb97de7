"""Real clicks and keys in JupyterLab and Notebook 7."""

import contextlib
import importlib.util
import json
import os
import re
import signal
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


@pytest.fixture
def opened(server):
    """Yields a function that opens a new notebook with these cells."""
    root, open_tab = server

    def open_new(*cells, **options):
        path = f"{uuid.uuid4().hex}/my notebook.ipynb"
        write_notebook(root / path, *cells)
        tab = tabs.enter_context(open_tab(path, height=2400, **options))
        tab.open_beside = lambda name: tabs.enter_context(open_tab(path.replace("my notebook", name), waits=False))
        tab.menu("Run", "Run All Cells")
        return tab

    with contextlib.ExitStack() as tabs:
        yield open_new


@pytest.fixture(params=["lab", "notebook"])
def tab(request, opened):
    """Run All, with a cell queued behind the training cell."""
    tab = opened(SETUP, TRAIN, "print('queued', 'cell ran')", "%train status", "%train resume", app=request.param)
    tab.panel().locator("svg[role=img]").first.wait_for()
    return tab


def offered(tab):
    return [text.strip() for text in tab.panel().get_by_role("button").all_inner_texts()]


def test_buttons_keys_a_second_view_and_a_refused_second_start(tab):
    assert offered(tab) == ["Pause", "Finish", "Stop", "Save", "Background"]
    tab.button("Save").press("Enter")
    wait_until(lambda: list(tab.file.parent.glob("train_runs/my notebook/job/attempt-001/*.pt")))
    assert tab.page.evaluate("document.activeElement.innerText.trim()") == "Save"
    tab.button("Pause").press("Enter")
    tab.until_state("paused")
    assert "cell ran" not in tab.cell(2).locator(".jp-OutputArea").inner_text()
    tab.page.keyboard.press("Enter")  # the focus is still on that button, which now resumes
    tab.until_state("running")
    tab.button("Background").click()
    tab.until_text(2, "queued cell ran")
    tab.button("Pause", panel=1).click()
    tab.until_state("paused", panel=0)
    assert "as of" not in tab.cell(1).locator(".jp-OutputArea").inner_text()  # no copy beside a live panel
    assert "<img src=x" in tab.panel().inner_text()
    assert tab.page.evaluate("window.hacked") is None
    tab.button("Resume").click()
    tab.until_state("running")
    tab.button("Stop").click()
    tab.until_text(4, "Stopped at epoch")
    tab.run(1)
    tab.cell(1).get_by_role("button", name="Background").click()
    tab.cell(1).get_by_role("button", name="Background").wait_for(state="hidden")
    tab.run(1)
    tab.until_text(1, "is still running")
    tab.cell(1).get_by_role("button", name="Stop").click()
    tab.until_text(1, "Stopped at epoch")


def test_i_i_then_reload_while_the_cell_waits_then_force(tab):
    tab.press_i_twice()
    tab.until_text(1, "Paused at epoch")
    assert tab.cell(2).locator(".jp-OutputArea").inner_text() == ""
    tab.run(4)
    tab.until_state("running", panel=1)
    tab.save(lambda text: text.count("widget-view") == 2)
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


def test_stop_drops_queued_cells_a_forgotten_resume_is_one_click_and_finish_lets_them_run(tab):
    tab.button("Stop").click()
    tab.until_text(1, "Stopped at epoch")
    assert tab.cell(2).locator(".jp-OutputArea").inner_text() == ""
    assert "widget-view" not in tab.save(lambda text: "Stopped at" in text)
    step = re.search(r"\(step (\d+)\)", tab.cell(1).inner_text())[1]
    tab.cell(1).locator(".jp-InputPrompt").click()
    tab.menu("Run", "Run Selected Cell and All Below")
    tab.button(f"Continue from step {step} instead").click()
    tab.until_text(1, f"attempt-001/step-{int(step):06}.pt: exact")
    tab.until_state("running", panel=1)
    assert tab.button("Continue", panel=1).is_hidden()
    tab.button("Finish", panel=1).click()
    tab.until_state("finished", panel=1)
    tab.until_text(2, "queued cell ran")
    about = json.loads(next(tab.file.parent.glob("train_runs/*/job/attempt-003/attempt.json")).read_text())
    assert about["facts"]["ids"] == [json.loads(tab.file.read_text())["cells"][1]["id"]]
    tab.run(1)
    tab.until_state("running")
    assert tab.button("Continue").is_hidden()


PLOTTING = """
import sys, ipywidgets, tqdm, tqdm.notebook, matplotlib.pyplot as plt
from IPython.display import clear_output
def train():
    opt.zero_grad(); model(torch.ones(4)).square().backward(); opt.step()
def plot(epoch):
    plt.figure(figsize=(1 + epoch / 4, 0.5)); plt.plot([0, epoch]); plt.axis("off"); plt.show()
def bar(kind):
    return kind(range(3), bar_format="{n}/{total}", mininterval=0)
"""
PATTERNS = [
    "print('early')\n    clear_output(wait=True); plot(epoch); print('epoch', epoch)",  # as livelossplot does
    "plot(epoch); print('epoch', epoch); clear_output(wait=True)",
    "plot(epoch); clear_output()\n    for _ in bar(tqdm.tqdm): time.sleep(0.01)\n"
    "    display('old', display_id=True).update(epoch)",
    "clear_output(wait=True)\n    for _ in bar(tqdm.notebook.tqdm): pass\n    print(epoch)",
    "if epoch == 0: display(box := ipywidgets.Output()); print('outside')\n"
    "    with box: clear_output(wait=True); print(epoch)",
]
SEEN = """cell => [...cell.querySelectorAll('.jp-OutputArea-output')]
    .filter(output => !output.querySelector('.ik-panel, .jp-OutputArea-output'))
    .map(output => output.querySelector('img')?.src ?? output.innerText.split(/Checkpoints hold|Finished/)[0].trim())
    .filter(Boolean)"""


def test_the_users_output_looks_as_it_does_without_the_panel_and_no_click_is_lost(opened):
    loops = [f"for epoch in range(3):\n    train()\n    {pattern}" for pattern in PATTERNS]
    last = "%%train\nfor n in range(10**6):\n    train(); clear_output(wait=True); print('pass', n); time.sleep(0.02)"
    tab = opened(SETUP + PLOTTING, *(line + loop for loop in loops for line in ("", "%%train --every off\n")), last)
    count = 2 * len(loops) + 1
    tab.until_text(count, "pass")
    for plain in range(1, count, 2):
        expected, seen = (tab.cell(index).evaluate(SEEN) for index in (plain, plain + 1))
        assert expected == seen != []
        assert tab.cell(plain + 1).locator(".ik-panel").count() == 1
    tab.cell(count).get_by_role("button", name="Pause").hover()
    tab.page.mouse.down()
    now = int(tab.cell(count).evaluate(SEEN)[0].split()[1])
    wait_until(lambda: int(tab.cell(count).evaluate(SEEN)[0].split()[1]) > now + 20)
    tab.page.mouse.up()
    tab.until_text(count, "Paused at")


TROUBLED = """%%train job --every off
for epoch in range(10**6):
    for x in torch.randn(20, 8, 4):
        loss = model(x).square().mean() + 1 / (epoch + 1) + 1e6 * (ik.get().step == 29)
        opt.zero_grad(); loss.backward(); opt.step()
        time.sleep(0.02 * (epoch > 6))
    if os.path.exists("fail"):
        print("printed", "after the reload")
        ik.log(val_loss=float("nan")); time.sleep(0.6); {}["missing"]
"""
# The variables that each front end sets, with its default themes' colours. Both bring Jupyter's light ones too.
THEMES = {
    "lab": "",
    "VS Code, light": "--vscode-editor-foreground:#3b3b3b;--vscode-editor-background:#fff",
    "VS Code, dark": "--vscode-editor-foreground:#ccc;--vscode-editor-background:#1f1f1f",
    "Colab, light": "--colab-primary-text-color:#212121;--colab-primary-surface-color:#fff",
    "Colab, dark": "--colab-primary-text-color:#d5d5d5;--colab-primary-surface-color:#383838",
}
CONTRASTS = """panel => {
    const pen = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
    const light = colours => {
        for (pen.fillStyle of colours) pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = one => one ? [...behind(one.parentElement), getComputedStyle(one).backgroundColor] : ['#fff'];
    const contrast = (one, ink) => Math.exp(Math.abs(Math.log(light([...behind(one), ink]) / light(behind(one)))));
    const all = [...panel.querySelectorAll('*')].filter(one => one.checkVisibility({visibilityProperty: true}));
    const texts = all.filter(one => [...one.childNodes].some(node => node.nodeType == 3 && /\\w/.test(node.data)));
    return [
        texts.map(one => contrast(one, getComputedStyle(one)[one.tagName == 'text' ? 'fill' : 'color'])),
        all.filter(one => one.matches('.ik-line')).map(one => contrast(one, getComputedStyle(one).stroke)),
    ];
}"""


def assert_readable(panel):
    texts, lines = panel.evaluate(CONTRASTS)
    assert len(texts) > 20
    assert (min(texts) >= 4.5, min(lines) >= 3) == (True, True), (texts, lines)


def says_at(tab, share):
    box = (readout := tab.panel().locator(".ik-readout").first).bounding_box()
    tab.page.mouse.move(box["x"] + share * box["width"], box["y"] + 50)
    return readout.evaluate("one => getComputedStyle(one.querySelector('i:hover') ?? one, '::after').content")


def test_the_chart_can_be_read_in_any_theme_and_outlasts_a_save_a_reload_and_the_kernel(opened):
    tab = opened(SETUP, TROUBLED, "pass")
    tab.until_state("running")
    saved = tab.save(lambda text: "max 1e6" in text and "widget-view" in text)
    tab.button("Pause").click()
    tab.until_state("paused")
    step = int(re.search(r"step ([\d,]+)", tab.panel().locator(".ik-facts").first.inner_text())[1].replace(",", ""))
    assert any("max 1e6 at 30" in says_at(tab, (30 + by) / step) for by in range(step // 60 + 1))
    assert "max 1e6" in tab.panel().locator(".ik-legend").first.inner_text()
    assert tab.panel().locator(".ik-epoch").count() > 1
    assert tab.panel().locator(".ik-log").count() == 0
    for variables in THEMES.values():
        tab.page.evaluate("variables => document.body.style.cssText = variables", variables)
        assert_readable(tab.panel())
    tab.page.evaluate("document.body.style.cssText = ''")
    tab.page.emulate_media(color_scheme="dark")
    tab.page.wait_for_function(
        "getComputedStyle(document.querySelector('.ik-live')).backgroundColor == 'rgb(17, 17, 17)'"
    )
    assert_readable(tab.panel())

    tab.page.reload()
    tab.button("Resume").click()
    (tab.file.parent / "fail").touch()
    tab.until_state("failed")
    log = tab.panel().locator(".ik-log").inner_text()
    for text in ("printed after the reload", "stopped being finite", "Failed at", '{}["missing"]', "KeyError"):
        assert text in log

    # The same outputs keep the notebook's signature, and so its trust; new metadata does not.
    tab.shut_kernels_down()
    tab.file.with_stem("trusted").write_text(saved)
    tab.file.with_stem("untrusted").write_text(saved.replace('"metadata": {\n  "', '"metadata": {\n  "x": 1, "'))
    for name, chart in (("trusted", "svg[role=img]"), ("untrusted", "img")):
        again = tab.open_beside(name)
        again.until_text(1, "running as of")
        if name == "trusted":
            again.page.get_by_text("Error displaying widget").wait_for(state="attached")
        assert again.cell(1).locator(f".jp-OutputArea {chart}").first.bounding_box()["height"] >= 120
        text = again.cell(1).locator(".jp-OutputArea").inner_text()
        assert ("max 1e6" in text, "widget" in text, "Pause" in text) == (True, False, False)
    # A website keeps only plain tags, and of their attributes only an image's source.
    html = "".join(json.loads(saved)["cells"][1]["outputs"][0]["data"]["text/html"])
    html = re.sub(r'<style.*?</style>|<svg.*?</svg>| (?!src)[\w-]+="[^"]*"', "", html, flags=re.S)
    again.page.set_content(html)
    assert (
        "running as of" in again.page.inner_text("body"),
        again.page.evaluate("document.images[0].naturalWidth") > 500,
    ) == (True, True)
    subprocess.run([sys.executable, "-m", "nbconvert", "--to", "html", again.file], check=True, capture_output=True)
    again.page.route("**/*", lambda route: route.abort())
    again.page.set_content(again.file.with_suffix(".html").read_text())
    assert again.page.locator("svg[role=img]").first.is_visible()


def test_a_panel_does_not_look_alive_once_its_kernel_is_silent_or_shut_down(opened):
    tab = opened(SETUP + "print(os.getpid())", TRAIN)
    tab.button("Pause").click()
    tab.until_state("paused")
    veil, kernel = tab.panel().locator(".ik-veil"), int(tab.cell(0).locator(".jp-OutputArea").inner_text())
    beat = veil.get_attribute("data-beat")
    wait_until(lambda: veil.get_attribute("data-beat") != beat)  # even a paused run renews it
    assert veil.is_hidden()
    os.kill(kernel, signal.SIGSTOP)
    try:
        hurry = "document.getAnimations().filter(one => one.animationName == 'ik-silence').forEach(one => one.finish())"
        wait_until(veil.is_visible, meanwhile=lambda: tab.page.evaluate(hurry))
    finally:
        os.kill(kernel, signal.SIGCONT)
    veil.wait_for(state="hidden")
    tab.shut_kernels_down()
    tab.until_state("kernel shut down")
    assert offered(tab) == []
