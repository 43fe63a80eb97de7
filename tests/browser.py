"""A real Jupyter server on loopback, and its notebooks in Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
from kernel import PATIENCE, started, wait_until, without_ports

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
_SETTINGS = {
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


@contextlib.contextmanager
def jupyter(root, python=sys.executable):
    """Yields a function that opens a notebook under `root`."""
    from playwright.sync_api import sync_playwright

    home, token = Path(root) / ".jupyter", secrets.token_hex(16)
    for name, values in _SETTINGS.items():
        _write(home / "settings" / f"{name}.jupyterlab-settings", values)
    argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    _write(home / "data/kernels/python3/kernel.json", {"argv": argv, "display_name": "Python 3", "language": "python"})
    places = {"JUPYTER_CONFIG_DIR": "config", "JUPYTER_DATA_DIR": "data", "JUPYTER_RUNTIME_DIR": "runtime"}
    places |= {"JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "spaces", "IPYTHONDIR": "ipython"}
    env = {**os.environ, "JUPYTER_PREFER_ENV_PATH": "0", **{key: str(home / name) for key, name in places.items()}}
    env.pop("PYTEST_CURRENT_TEST", None)
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0", "--allow-root"]
    command += [f"--IdentityProvider.token={token}", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    command += ["--JupyterNotebookApp.expose_app_in_browser=True"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with without_ports() as options, started([*command, *options], cwd=root, env=env, **quiet) as server:
        info = home / f"runtime/jpserver-{server.pid}.json"
        wait_until(lambda: info.exists() and info.read_text().endswith("}"), "the server", timeout=120)
        address = f"http://127.0.0.1:{json.loads(info.read_text())['port']}"
        with (
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE) as browser,
        ):
            yield lambda path, **options: Tab(browser, address, token, Path(root), path, **options)


def write_notebook(path, *cells):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=metadata), path)


class Tab:
    def __init__(
        self, browser, address, token, root, path, *, app="lab", width=1280, height=1400, waits=True, **options
    ):
        self.file, self._address, self._token = root / path, address, token
        self.page = browser.new_page(viewport={"width": width, "height": height}, **options)
        self.page.set_default_timeout(1000 * PATIENCE)
        route = f"lab/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
        self.page.goto(f"{address}/{route}/{path}?token={token}")
        self.page.locator(".jp-Notebook .jp-Cell").first.wait_for()
        context = "window.jupyterapp?.shell.currentWidget?.sessionContext"
        if waits:
            self.page.wait_for_function(f"{context}?.isReady && {context}.kernelDisplayStatus == 'idle'")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shut_kernels_down()
        self.page.close()

    def shut_kernels_down(self):
        headers = {"Authorization": f"token {self._token}"}
        for session in self.page.request.get(f"{self._address}/api/sessions", headers=headers).json():
            self.page.request.delete(f"{self._address}/api/sessions/{session['id']}", headers=headers)

    def menu(self, title, item):
        self.page.get_by_role("menuitem", name=title, exact=True).click()
        self.page.locator(".lm-Menu-itemLabel").get_by_text(item, exact=True).click()

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def run(self, index):
        self.cell(index).locator(".cm-content").click()
        self.page.keyboard.press("Control+Enter")

    def press_i_twice(self):
        self.cell(0).locator(".jp-InputPrompt").click()
        self.page.keyboard.press("i")
        self.page.keyboard.press("i")

    def save(self, is_there):
        """Until the file's text has what is looked for."""

        def save():
            self.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
            return is_there(text := self.file.read_text()) and text

        return wait_until(save, "the notebook to be saved", lambda: self.page.wait_for_timeout(200))

    def panel(self, index=0):
        return self.page.locator(".ik-panel:not(.ik-copy)").nth(index)

    def button(self, name, panel=0):
        return self.panel(panel).get_by_role("button", name=name)

    def until_state(self, state, panel=0):
        self.panel(panel).locator(".ik-state", has_text=state).wait_for()

    def until_text(self, index, text):
        self.cell(index).locator(".jp-OutputArea", has_text=text).first.wait_for()


def _write(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))
