"""The resume cases, with their weights and data on an accelerator."""

import dataclasses
import importlib.util

import pytest
from conftest import require
from lab import HERE, PRELUDE, Case, Lab, assert_exact, read_cases, undisturbed
from on_device import KIND, LAYERS, accelerator, first_cell, moved, placed, pytestmark  # noqa: F401

from interruptible_kernel._checkpoint.reading import Checkpoint

FRAMEWORK_PRELUDE = (HERE / "framework_prelude.py").read_text()
ON_THE_DEVICE = (HERE / "devices/device_prelude.py").read_text()
MIXED_PRECISION = Case(
    "fastai_with_mixed_precision",
    """
from fastai.callback import fp16
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader as FastLoader
from fastai.learner import Learner

fp16.autocast = lambda _, dtype: torch.autocast(device.type, dtype)
fp16.GradScaler = lambda _, **settings: torch.amp.GradScaler(device.type, **settings)
dls = DataLoaders(FastLoader(list(train_set), bs=24, shuffle=True), FastLoader(list(val_set), bs=16))
learn = Learner(dls, Ticking(), loss_func=F.cross_entropy).to_fp16(init_scale=2.0**20, growth_interval=2)
""",
    "learn.fit(3, 0.01)",
    "learn.model",
)


def check(case, folder, stops):
    """Return the devices that the checkpoints had tensors on."""
    expected, total = undisturbed(case, folder / "plain")
    ticks, cards = 0, set()
    for life, stop_at in enumerate([*[total // (stops + 1)] * stops, None]):
        lab = Lab(folder / "run", case.setup, seed=life)
        session = lab.train(case.cell, stop_at=stop_at, resume=True)
        ticks += lab.ticks
        if life:
            assert_exact(lab)
        devices = Checkpoint.read(session.control.checkpoint.path).saved_state.record.devices
        cards.update(devices.cards if devices else ())
    assert (lab.digest(case.result), ticks) == (expected, total)
    return cards


@pytest.mark.parametrize("case", list(read_cases()), ids=lambda case: case.name)
def test_a_resume_in_a_new_kernel_is_exact(case, tmp_path):
    assert check(moved(case), tmp_path, 1) or "torch" not in case.setup + case.cell


@pytest.mark.frameworks
@pytest.mark.parametrize("case", [*read_cases("frameworks.py"), MIXED_PRECISION], ids=lambda case: case.name)
def test_a_framework_resumes_exactly(case, tmp_path):
    package = case.name.partition("_")[0]
    require(importlib.util.find_spec(package), package)
    own = {
        'accelerator="cpu"': "**on_the_device(pl)" if "old_name" in case.name else "**on_the_device(L)",
        "Accelerator(cpu=True, ": "Accelerator(",
        "use_cpu=True": "use_cpu=False",
        "FastLoader(": "FastLoader(device=device, dataset=",
        "model = keras_model()": "model = keras_model_on_the_device()",
    }
    setup, cell = case.setup, case.cell
    for old, new in own.items():
        setup, cell = setup.replace(old, new), cell.replace(old, new)
    model = placed(PRELUDE, LAYERS) if package == "fastai" else ""  # the others move it themselves
    case = dataclasses.replace(case, setup=first_cell() + model + FRAMEWORK_PRELUDE + ON_THE_DEVICE + setup, cell=cell)
    Lab(tmp_path / "warm-up", case.setup)  # a first import may draw random numbers
    assert check(case, tmp_path, 2) == {f"{KIND}:0"}
