"""A device that fails, and what makes two runs on one differ."""

import re
from pathlib import Path

import pytest
import torch
from kernel import Kernel
from lab import HERE, Lab, assert_exact
from on_device import KIND, accelerator, first_cell, only_the_standin, pytestmark, second_device  # noqa: F401
from programs import LOOP, MODEL

from interruptible_kernel._control.options import Every
from interruptible_kernel._devices import flags
from interruptible_kernel._store.attempts import RunFolder

ASSERT = "standin.poison(True)" if KIND == "standin" else "F.embedding(y + 99, model[0].weight).sum().item()"


@pytest.fixture
def own_flags():
    before = flags.read()
    yield
    flags.write(before)


@only_the_standin
@pytest.mark.parametrize(
    ("lines", "every", "kept"),
    [
        pytest.param("        if epoch == 1: standin.poison(True); x + 1", 3, "is of step 3", id="in a step"),
        pytest.param("        if epoch == 1: standin.poison(True)", 3, "is of step 3", id="as a step ends"),
        pytest.param("        if epoch == 1: standin.poison(True)", 5, "no checkpoint yet", id="before a checkpoint"),
        pytest.param("standin.poison(True); x + 1", 5, "no training is lost", id="after the loop"),
    ],
)
def test_a_lost_device_ends_the_run_with_its_own_error(lines, every, kept, tmp_path):
    lab = Lab(tmp_path, first_cell(), MODEL, "import standin")
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        lab.train(LOOP + lines, every=Every(every, None))
    assert caught.value.__context__ is None
    assert "The kernel has to be restarted" in lab.summary
    assert "%train resume" not in lab.summary
    assert kept in lab.summary
    assert (lab.session.control.half_step, lab.session.saver.staging.size, lab.session.registry.cell) == (None, 0, None)
    (folder := RunFolder(lab.session.control.options.run_folder)).acquire()
    folder.release()


def resume_after(change, tmp_path, setup=MODEL, cell=LOOP, device=None):
    Lab(tmp_path, first_cell(device), setup).train(cell, stop_at=5)
    change()
    lab = Lab(tmp_path, first_cell(device), setup, seed=1)
    lab.train(cell, resume=True)
    return lab


@pytest.mark.usefixtures("own_flags")
@pytest.mark.parametrize("switch", ["cudnn.deterministic", "cuda.matmul.allow_tf32"])
def test_a_changed_switch_is_named_once_and_only_on_a_device(switch, tmp_path):
    def flip():
        exec(f"torch.backends.{switch} = not torch.backends.{switch}")

    (reason,) = resume_after(flip, tmp_path / "there").reasons
    assert re.match("`torch.*(deterministic|precision).*` was .* and is now", reason)
    assert_exact(resume_after(flip, tmp_path / "here", device="cpu"))


@pytest.mark.usefixtures("own_flags")
@pytest.mark.skipif(KIND == "mps", reason="has no cuDNN")
def test_cudnns_timed_choice_is_a_note_and_may_be_set_in_the_cell(tmp_path):
    cell = "torch.backends.cudnn.benchmark = True" + LOOP
    lab = resume_after(lambda: setattr(torch.backends.cudnn, "benchmark", False), tmp_path, cell=cell)
    assert_exact(lab)
    assert "cuDNN chooses its algorithms by timing" in lab.said


@only_the_standin
def test_another_card_is_named(tmp_path, monkeypatch):
    lab = resume_after(lambda: monkeypatch.setattr(torch.standin, "get_device_name", lambda device: "T4"), tmp_path)
    assert lab.reasons == ["the GPU was Stand-in and is now T4"]


@pytest.mark.skipif(KIND == "mps", reason="has no cuDNN")
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_cudnns_recurrent_dropout_is_announced(dropout, tmp_path, monkeypatch):
    setup = MODEL + f"rnn = nn.LSTM(8, 8, 2, dropout={dropout}).to(device)"
    if KIND == "standin":
        monkeypatch.setattr(
            "interruptible_kernel._checkpoint.device_record._runs_on_cudnn", lambda weight: not weight.is_cpu
        )
    lab = resume_after(lambda: None, tmp_path, setup, LOOP.replace("model(x)", "model(rnn(x)[0])"))
    assert [why[:33] for why in lab.reasons] == ["`rnn` has dropout between its lay"] * bool(dropout)


@pytest.fixture
def device_kernel(tmp_path):
    cells = [f"import sys; sys.path.append({str(HERE / 'devices')!r}); import standin"] * (KIND == "standin")
    with Kernel(tmp_path) as kernel:
        kernel.reset(tmp_path)
        for cell in (*cells, first_cell(), MODEL):
            kernel.must(cell)
        yield kernel


@pytest.mark.kernel
@pytest.mark.skipif(KIND == "mps", reason="has no device-side asserts")
def test_a_kernel_isolates_a_run_and_explains_an_assert(device_kernel):
    kernel = device_kernel
    kernel.must("torch.backends.cuda.enable_flash_sdp(False); torch.backends.cudnn.conv.fp32_precision = 'ieee'")
    seen = "seen = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cudnn.conv.fp32_precision, os.getpid()"
    kernel.must(f"%%train apart --isolate\n{seen}{LOOP}")
    assert kernel.value("seen[:2], seen[2] == os.getpid()") == ((False, "ieee"), False)
    assert kernel.value("opt.state[model[0].bias]['exp_avg'].device.type") == KIND

    text = kernel.fails(f"%%train --every 2{LOOP}        if epoch == 1:\n            {ASSERT}; x.sum().item()")
    assert all(part in text for part in ("device-side assert", "x.sum().item()", "step-000004.pt", "be restarted"))
    assert "During handling" not in text


@pytest.mark.kernel
def test_each_rank_gets_the_notebooks_tensors_on_its_own_device(device_kernel):
    second = second_device()
    device_kernel.must(f"first = torch.device('{KIND}:0')")
    places = "model[0].weight.device, first, torch.ones(1).to(device).device"
    cell = (
        f"open('rank' + os.environ['LOCAL_RANK'], 'w').write(str(set(map(str, ({places})))))\nfor _ in range(2): pass"
    )
    device_kernel.must(f"%%train --nproc 2\n{cell}")
    assert [Path(f"rank{rank}").read_text() for rank in range(2)] == [str({f"{KIND}:0"}), str({second})]
