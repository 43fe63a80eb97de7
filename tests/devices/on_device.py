"""The accelerator that TEST_DEVICE names (standin, cuda or mps), and notebooks that train on it."""

import ast
import dataclasses
import functools
import os
import threading

import pytest
import torch
from conftest import require
from lab import PRELUDE, Lab

KIND = os.environ.get("TEST_DEVICE", "")
_MAKE_TENSORS = "randn rand randint randperm zeros ones full empty tensor arange eye linspace"
_MAKE_WEIGHTS = "Linear LazyLinear BatchNorm1d LayerNorm Embedding Conv1d Conv2d LSTM GRU RNN"
MAKERS = {f"torch.{name}" for name in _MAKE_TENSORS.split()}
LAYERS = {f"nn.{name}" for name in _MAKE_WEIGHTS.split()}
pytestmark = [pytest.mark.device, pytest.mark.usefixtures("accelerator")]
only_the_standin = pytest.mark.skipif(KIND not in ("", "standin"), reason="needs the stand-in's counters and faults")


@functools.cache
def backend():
    """`standin`, or a module such as `torch.cuda`."""
    if KIND == "standin":
        import standin

        return standin
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert getattr(torch, KIND).is_available(), f"there is no {KIND} device"
    return getattr(torch, KIND)


if KIND:
    backend()  # as the tests are collected: torch counts its devices at the first backward pass


def second_device():
    if getattr(torch, KIND).device_count() < 2:
        pytest.skip("needs two GPUs")
    return f"{KIND}:1"


@pytest.fixture
def accelerator(monkeypatch):
    """On the stand-in, a test also fails if any thread but its own and a run's training thread touches a device."""
    require(KIND, "an accelerator (set TEST_DEVICE)")
    module, sessions, start = backend(), [], Lab.start
    if KIND != "standin":
        yield module
        return

    def noting_the_thread(lab, *arguments, **options):
        session = start(lab, *arguments, **options)
        sessions.append(session.thread.native_id)
        return session

    monkeypatch.setattr(Lab, "start", noting_the_thread)
    module.threads()
    yield module
    module.poison(False)
    module.in_place = True
    module.hide_addresses(False)
    torch.standin.set_device(0)
    Lab.close_latest()
    assert set(module.threads()) <= {threading.get_native_id(), *sessions}, "another thread has touched a device"


def placed(code, callees):
    """The code, with `device=device` in each call of those."""
    tree = ast.parse(code)
    for call in ast.walk(tree):
        is_wanted = isinstance(call, ast.Call) and ast.unparse(call.func) in callees
        if is_wanted and not {"device", "generator"} & {keyword.arg for keyword in call.keywords}:
            call.keywords.append(ast.keyword("device", ast.Name("device")))
    return ast.unparse(tree) + "\n"


def first_cell(device=None):
    return f"device = torch.device({device or KIND!r})\n"


def moved(case):
    """A case for the CPU, with its data and weights on the device. Workers cannot reach one, so their data stays."""
    if "num_workers" not in case.setup + case.cell and ".numpy()" not in case.setup:
        setup, cell = (placed(code, MAKERS | LAYERS) for code in (PRELUDE + case.setup, case.cell))
        return dataclasses.replace(case, setup=first_cell() + setup, cell=cell)
    prelude = placed(PRELUDE, LAYERS).replace("net(x), y)", "net(x.to(device)), y.to(device))")
    cell = case.cell.replace("model(x)", "model(x.to(device))")
    return dataclasses.replace(case, setup=first_cell() + prelude + case.setup, cell=cell)
