"""A checkpoint resumes exactly where it was made, and goes on, as announced, on any other device."""

import os
import subprocess
import sys

import pytest
import torch
from lab import Lab, assert_exact
from on_device import KIND, accelerator, first_cell, only_the_standin, pytestmark, second_device  # noqa: F401
from programs import LOOP, MODEL, PROGRAMS

from interruptible_kernel._checkpoint.reading import Checkpoint
from interruptible_kernel._replay.loading import load_into


def ways(for_all, for_some):
    pairs = [(case, for_all) for case in PROGRAMS] + [(case, for_some) for case in PROGRAMS[2::4]]
    return [pytest.param(case, way, id=f"{case.name}-{way}") for case, way in pairs]


def places(lab):
    """Where each variable's weights and tensors are."""
    found = {}
    for name, value in lab.namespace.items():
        tensors = [*value.parameters(), *value.buffers()] if isinstance(value, torch.nn.Module) else [value]
        found[name] = {str(tensor.device) for tensor in tensors if torch.is_tensor(tensor)}
    return {name: devices for name, devices in found.items() if devices}


@pytest.mark.parametrize(("case", "restarts"), ways(True, False))
def test_a_resume_on_the_same_device_is_exact(case, restarts, tmp_path):
    plain = Lab(tmp_path / "plain", first_cell(), case.setup, case.cell)
    expected, where = plain.digest(case.result), places(plain)
    lab = Lab(tmp_path, first_cell(), case.setup)
    lab.train(case.cell, stop_at=5)
    for life, stop_at in enumerate([3, None, None], 1):  # the last restores a finished run
        lab = Lab(tmp_path, first_cell(), case.setup, seed=life) if restarts else lab
        lab.train(case.cell, stop_at=stop_at, resume=True)
        assert_exact(lab)
        assert stop_at or (lab.digest(case.result), where | places(lab)) == (expected, where)


@pytest.mark.parametrize(("case", "way"), ways("to the CPU and back", "to another GPU"))
def test_a_run_goes_on_on_another_device(case, way, tmp_path):
    devices = [f"{KIND}:0", "cpu", f"{KIND}:0"] if "CPU" in way else [f"{KIND}:0", second_device()]
    where = places(Lab(tmp_path / "plain", first_cell(devices[-1]), case.setup, case.cell))
    ticks = 0
    for life, device in enumerate(devices):
        lab = Lab(tmp_path, first_cell(device), case.setup, seed=life)
        lab.train(case.cell, stop_at=None if life == len(devices) - 1 else 5, resume=True)
        ticks += lab.ticks
        assert not life or f"tensors were on {devices[life - 1]} and are now on {device}" in lab.reasons
        assert "checkpoint overrides" not in lab.said
        assert lab["str(device)"] == device
    assert (ticks, where | places(lab)) == (12, where)
    assert lab.digest(case.result)


@only_the_standin
@pytest.mark.parametrize("devices", [["standin:0"] * 2, ["cpu", "standin:0"], ["standin:0", "cpu"]], ids=" to ".join)
def test_a_backend_on_which_moving_a_model_makes_new_weights(devices, accelerator, tmp_path):  # noqa: F811
    accelerator.in_place = False
    setup, cell = "model = mlp()", MODEL.replace("mlp()", "model") + LOOP
    expected = Lab(tmp_path / "plain", first_cell(devices[1]), setup, cell).digest("model")
    for life, device in enumerate(devices):
        lab = Lab(tmp_path, first_cell(device), setup, seed=life)
        lab.train(cell, stop_at=None if life else 5, resume=True)
    assert places(lab)["model"] == {device}
    assert lab["{int(opt.state[weight]['step']) for weight in model.parameters()}"] == {12}
    assert (lab.digest("model") == expected) == (not lab.reasons) == (devices[0] == devices[1])


def test_the_random_stream_follows_a_run_to_another_gpu(tmp_path):
    expected = Lab(tmp_path / "plain", first_cell(), MODEL, LOOP).digest("model")
    Lab(tmp_path, first_cell(), MODEL).train(LOOP, stop_at=5)
    lab = Lab(tmp_path, first_cell(second_device()), MODEL, seed=1)
    lab.train(LOOP, resume=True)
    assert lab.digest("model") == expected


@pytest.mark.parametrize("is_in_the_cell", [False, True])
def test_the_current_device_is_kept(is_in_the_cell, tmp_path):
    choice, module = f"torch.{KIND}.set_device({second_device()!r})", getattr(torch, KIND)
    setup, cell = ("", choice + MODEL + LOOP) if is_in_the_cell else (choice + MODEL, LOOP)
    try:
        expected = Lab(tmp_path / "plain", first_cell(), setup, cell).digest("model")
        for life, stop_at in enumerate([5, None]):
            module.set_device(0)
            lab = Lab(tmp_path, first_cell(), setup, seed=life)
            lab.train(cell, stop_at=stop_at, resume=True)
        assert_exact(lab)
        assert (lab.digest("model"), places(lab)["model"]) == (expected, {second_device()})
    finally:
        module.set_device(0)


@pytest.mark.parametrize(("before", "now"), [(f"{KIND}:0", "cpu"), ("cpu", f"{KIND}:0")])
def test_loading_keeps_the_notebooks_device(before, now, tmp_path):
    first = Lab(tmp_path, first_cell(before), MODEL)
    path = first.train(LOOP, stop_at=5).control.checkpoint.path
    expected = first.digest("model, opt")
    lab = Lab(tmp_path, first_cell(now), MODEL, seed=1)
    load_into(Checkpoint.read(path), lab.namespace, strict=True)
    assert (lab.digest("model, opt"), places(lab)["model"], lab["str(device)"]) == (expected, {now}, now)
    lab.run("opt.step()" + LOOP)


def test_an_optimizer_keeps_the_settings_that_suit_its_device(tmp_path):
    setup = MODEL.replace("parameters()", "parameters(), fused=device.type != 'cpu'")
    for life, device in enumerate([f"{KIND}:0", "cpu", f"{KIND}:0"]):
        lab = Lab(tmp_path, first_cell(device), setup, seed=life)
        lab.train(LOOP, stop_at=3, resume=True)
        assert lab["opt.param_groups[0]['fused']"] == (device != "cpu")
        assert lab["{str(part.device) for state in opt.state.values() for part in state.values()}"] == {device}


def test_a_process_without_the_device_opens_and_resumes_the_checkpoint(tmp_path):
    cell = f"target_device = {KIND!r} if device.type != 'cpu' else 'cpu'" + LOOP.replace("(device)", "(target_device)")
    path = Lab(tmp_path, first_cell(), MODEL).train(cell, stop_at=5).control.checkpoint.path
    script = f"""
import torch, lab, interruptible_kernel as ik
assert torch.load({str(path)!r})["objects"]["model"]["0.weight"].is_cpu and ik.load({str(path)!r})["step"] == 5
notebook = lab.Lab({str(tmp_path)!r}, {first_cell("cpu") + MODEL!r})
notebook.train({cell!r}, resume=True)
print(notebook.ticks, notebook.reasons)
"""
    hidden = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | hidden, capture_output=True, text=True)
    assert done.stdout == f"7 ['tensors were on {KIND}:0 and are now on cpu']\n", done.stderr
