"""Takes docs/panel.png from the quickstart in a real JupyterLab: `.venv/bin/python scripts/screenshot.py`."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from browser import jupyter  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", default=ROOT / "docs/panel.png")
parser.add_argument("--theme", choices=["light", "dark"], default="light")
parser.add_argument("--width", type=int, default=1380)
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    shutil.copy(ROOT / "notebooks/quickstart.ipynb", folder)
    view = {"width": arguments.width, "height": 2000, "color_scheme": arguments.theme, "device_scale_factor": 1.5}
    with jupyter(folder) as open_tab, open_tab("quickstart.ipynb", **view) as tab:
        tab.menu("Run", "Run All Cells")
        for epoch in (8, 22):
            epochs = tab.panel().get_by_role("progressbar", name="epoch")
            while int(epochs.get_attribute("aria-valuenow")) < epoch:
                tab.page.wait_for_timeout(100)
            if epoch == 8:
                tab.button("Save").click()
        tab.page.mouse.move(0, 0)
        tab.page.evaluate("document.activeElement.blur()")
        tab.panel().screenshot(path=arguments.file)
