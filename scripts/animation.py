"""Records docs/resume.gif in a real Jupyter Notebook: `.venv/bin/python scripts/animation.py`."""

import io
import sys
import tempfile
from pathlib import Path

from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from browser import jupyter, write_notebook  # noqa: E402

WIDTH, HEIGHT, BANNER = 1050, 660, 48
FONT = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 21)
SETUP = """%load_ext interruptible_kernel
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
X, Y = map(torch.tensor, load_digits(return_X_y=True))
loader = DataLoader(TensorDataset(X.float().view(-1, 1, 8, 8) / 16, Y), 32, shuffle=True)
layers = nn.Conv2d(1, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 128, 3, padding=1), nn.ReLU()
model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.5), nn.Linear(8192, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)"""
CELL = """%%train
for epoch in range(10):
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()"""


class Recorder:
    """Pictures of the training cell, each under a caption."""

    def __init__(self, tab):
        self.tab, self.frames, self.durations = tab, [], []

    def take(self, caption, milliseconds):
        self.tab.page.mouse.move(0, 0)
        top = self.tab.cell(1).bounding_box()["y"]
        picture = self.tab.page.screenshot(clip={"x": 0, "y": top, "width": WIDTH, "height": HEIGHT})
        frame = Image.new("RGB", (WIDTH, BANNER + HEIGHT), "#1f2937")
        frame.paste(Image.open(io.BytesIO(picture)), (0, BANNER))
        ImageDraw.Draw(frame).text((20, BANNER / 2), caption, "white", FONT, anchor="lm")
        self.frames.append(frame)
        self.durations.append(milliseconds)

    def follow(self, caption, last_epoch):
        epochs = self.tab.panel().get_by_role("progressbar", name="epoch")
        while int(epochs.get_attribute("aria-valuenow")) < last_epoch:
            self.take(caption, 350)
            self.tab.page.wait_for_timeout(400)

    def save(self, path):
        sheet = Image.new("RGB", (WIDTH, (BANNER + HEIGHT) * len(self.frames)))
        for index, frame in enumerate(self.frames):
            sheet.paste(frame, (0, (BANNER + HEIGHT) * index))
        palette = sheet.quantize(255, Image.Quantize.MAXCOVERAGE)  # one for all, so that only changes are stored
        first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in self.frames)
        first.save(path, save_all=True, append_images=rest, duration=self.durations, loop=0, optimize=True)


def record(tab):
    recorder = Recorder(tab)
    tab.run(0)
    tab.run(1)
    tab.panel().locator("svg").first.wait_for()
    recorder.follow("1. Put %%train above your loop", 4)

    tab.press_i_twice()
    tab.until_text(1, "Paused at")
    tab.page.wait_for_timeout(500)
    recorder.take("2. Interrupt: the step finishes, and a checkpoint is written", 3500)

    tab.menu("Kernel", "Restart Kernel and Clear Outputs of All Cells…")
    tab.page.get_by_role("button", name="Confirm Kernel Restart").click()
    tab.panel().wait_for(state="detached")
    tab.page.wait_for_function("window.jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus == 'idle'")
    caption = "3. Restart the kernel, run the set-up, and add --resume"
    recorder.take(caption, 1200)
    tab.run(0)
    tab.cell(1).locator(".cm-line").first.click()
    tab.page.keyboard.press("End")
    tab.page.keyboard.insert_text(" --resume")
    recorder.take(caption, 1800)

    tab.page.keyboard.press("Control+Enter")
    tab.until_text(1, ": exact.")
    caption = "4. It goes on with the next batch, bit for bit"
    recorder.follow(caption, 9)
    tab.until_text(1, "Finished")
    tab.page.wait_for_timeout(500)
    recorder.take(caption, 4000)
    return recorder


with tempfile.TemporaryDirectory() as folder:
    write_notebook(Path(folder) / "digits.ipynb", SETUP, CELL)
    with jupyter(folder) as open_tab, open_tab("digits.ipynb", app="notebook", width=WIDTH) as tab:
        record(tab).save(ROOT / "docs/resume.gif")
