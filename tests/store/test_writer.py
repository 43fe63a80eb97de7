"""The fast writer and the staged copy, against `torch.save`, with generated states."""

import errno
import os
import random
import zipfile

import pytest
import torch
from lab import Lab

import interruptible_kernel as ik
from interruptible_kernel._control.options import Every
from interruptible_kernel._store import archive, direct
from interruptible_kernel._store.staging import Staging

pytestmark = pytest.mark.core
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.uint8,
    torch.bool,
    torch.complex64,
]


def generated(seed, device):
    chance, state = random.Random(seed), {}
    torch.manual_seed(seed)
    for number in range(12):
        base = (torch.randn(chance.choice([0, 1, 7, 300]), 3, 4, 5) * 50).to(device, chance.choice(DTYPES))
        forms = [
            base,
            base.T if base.dim() == 2 else base.permute(3, 1, 2, 0),
            base[:, 1],
            base[2:5],
            base[1:4, :, ::2],
        ]
        forms += [base.sum(), base[:1].expand(-1 if not len(base) else 3, -1, -1, -1), base.conj()]
        forms += [base.contiguous(memory_format=torch.channels_last), base.float().to_sparse()]
        state[f"t{number}"] = [form.detach() for form in chance.sample(forms, 3)]
    tied = torch.randn(9, device=device)
    return state | {"tied": [tied, tied.detach(), tied[3:]], "plain": [None, 2.5, "é", {1: (2,)}]}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.device])])
@pytest.mark.parametrize("way", ["direct", "refused on opening", "refused part-way", "zip64", "staged"])
@pytest.mark.filterwarnings("ignore")
def test_what_is_written_equals_what_torch_save_writes(way, device, monkeypatch, tmp_path):
    monkeypatch.setattr(direct, "BUFFER_BYTES", 2**14)
    writes, write = [], os.pwritev

    def refusing_write(descriptor, parts, offset):
        writes.append(offset)
        if len(writes) == 3:
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(descriptor, parts, offset)

    if way == "refused on opening":
        monkeypatch.delattr(os, "O_DIRECT")
    elif way == "refused part-way":
        monkeypatch.setattr(os, "pwritev", refusing_write)
    elif way == "zip64":
        monkeypatch.setattr(archive, "ZIP64_FROM", 1000)
    staging = Staging()
    for seed in range(15):
        state = generated(seed, device)
        writes.clear()
        torch.save(state, "theirs.pt")
        if way == "staged":
            live, state = state, staging.copy(state)()
            live["tied"][0].zero_()
        archive.write(tmp_path / "ours.pt", state)
        assert zipfile.ZipFile("ours.pt").testzip() is None
        ours, theirs = (torch.load(name, "cpu", weights_only=True) for name in ("ours.pt", "theirs.pt"))
        assert ours.pop("plain") == theirs.pop("plain")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert ours["tied"][0].data_ptr() == ours["tied"][1].data_ptr() == ours["tied"][2].data_ptr() - 12


def test_a_slice_does_not_bring_its_whole_storage(tmp_path):
    large = torch.randn(1000, 1000)
    archive.write(tmp_path / "small.pt", {"row": large[5], "column": large[:, 999]})
    assert (tmp_path / "small.pt").stat().st_size < 10_000


@pytest.mark.parametrize("has_room", [True, False], ids=["staged", "too little memory"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.device])])
def test_a_snapshot_never_mixes_two_steps(device, has_room, tmp_path, monkeypatch):
    if not has_room:
        monkeypatch.setattr("interruptible_kernel._health.resources.memory_bounds", lambda: (2**40, 2**20, False))
    lab = Lab(tmp_path, f"weights = [torch.zeros(500_000, device={device!r}, requires_grad=True) for _ in range(4)]")
    session = lab.start("while True:\n    for w in weights:\n        w.data += 1", every=Every(7, None), keep=99)
    while len(paths := sorted(tmp_path.rglob("*.pt"))) < 10:
        session.control.wait_for(lambda: False, 0.05)
    assert (session.saver.staging.size > 0) == has_room
    session.stop()
    assert lab.wait().saver.staging.size == 0
    for saved in map(ik.load, paths):
        assert {value for tensor in saved["objects"].values() for value in tensor.unique().tolist()} == {saved["step"]}
