"""What can be checked of the support for accelerators on any machine, with CUDA's own calls imitated."""

import contextlib
import operator
import types

import pytest
import torch
from lab import Lab

from interruptible_kernel import TrainingError
from interruptible_kernel._devices import backends, flags, transfers
from interruptible_kernel._state.objects import randomness, sharded

pytestmark = pytest.mark.core


def test_a_run_on_the_cpu_starts_no_backend(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("init", "_lazy_init", "is_available", "current_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: asked.append(name))
    cell = "for _ in range(4):\n    loss = model(X).sum()\n    loss.backward()\n    tick()"
    for stop_at in (2, None):
        lab = Lab(tmp_path, "model = mlp()\ndevice = torch.device('cpu')")
        lab.train(cell, stop_at=stop_at, resume=True)
    assert (lab.verdict, asked) == ("exact", [])


@pytest.mark.parametrize(("setup", "first_line"), [("w = deferred()", ""), ("", "w = deferred()")])
def test_tensors_that_are_worked_out_lazily_are_refused(setup, first_line, tmp_path):
    claims_xla = """
class Deferred(torch.Tensor):
    device = torch.device("xla:0")
deferred = lambda: torch.ones(2).as_subclass(Deferred)
"""
    lab = Lab(tmp_path, claims_xla, setup)
    with pytest.raises(TrainingError, match="`w` is on the device `xla:0`"):
        lab.train(f"{first_line}\nfor _ in range(2):\n    tick()\n    w += 1")
    assert lab.ticks == 0


def test_a_refused_pinning_leaves_no_error_for_the_users_next_kernel(monkeypatch):
    pending = []

    def launch(*_, **__):
        if pending:
            raise RuntimeError(f"CUDA error: {pending.pop()}")

    runtime = types.SimpleNamespace(cudaHostRegister=lambda *_: pending.append("out of memory") or 2)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch, "ones", launch)
    assert (transfers.pin(torch.zeros(4), torch.device("cuda:0")), pending) == (False, [])


def test_the_switches_are_put_back_as_they_were_read():
    before = flags.read()
    try:
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cudnn.benchmark = True
        if "torch.backends.cuda.matmul.fp32_precision" in before:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        changed = flags.read()
        flags.write(before)
        assert flags.read() == before != changed
        flags.write(changed)
        assert (flags.read(), torch.backends.cuda.mem_efficient_sdp_enabled()) == (changed, False)
    finally:
        flags.write(before)


@pytest.mark.parametrize("text", ["cuda:", "cuda:-1", "cuda:x", "cuda:999", "gpu", "", "cpu\n", 0])
def test_other_text_is_not_taken_for_a_device(text):
    assert (backends.parse(text), backends.parse("cuda:1")) == (None, torch.device("cuda", 1))


def test_a_state_from_another_type_of_generator_gives_a_stream_of_its_own():
    generators = [torch.Generator() for _ in range(3)]
    for generator, state in zip(generators, [b"a" * 16, b"a" * 16, b"b" * 16], strict=True):
        randomness.set_state(generator, state)
    first, same, other = map(operator.methodcaller("initial_seed"), generators)
    assert first == same != other


def test_gradients_are_looked_for_on_each_mesh_of_a_sharded_module():
    class State:
        _fsdp_param_group = property(lambda self: pytest.fail("torch raises here once there are two groups"))

    state, held = State(), types.SimpleNamespace(unsharded_accumulated_grad=torch.ones(1))
    state._fsdp_param_groups = [types.SimpleNamespace(fsdp_params=weights) for weights in ([], [held])]
    assert sharded.has_hidden_gradients(types.SimpleNamespace(_get_fsdp_state=lambda: state))
