"""A file of each released format still opens, loads and resumes. These files are never written again."""

import shutil

import pytest
import torch
from lab import HERE, Lab

import interruptible_kernel as ik
from interruptible_kernel._control.goal import goal_of

# Only exact arithmetic, so that the result is the same on any machine.
SETUP = """
model = nn.Linear(2, 1)
opt = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
loader = DataLoader(TensorDataset(torch.arange(32.0).view(16, 2)), 4, shuffle=True)
"""
# Packed records, and a draw that only a later cell would use.
SINCE_2 = """
model.seen = [(np.full(2, n, "int16"), n / 2, None if n % 2 else {"n": torch.tensor([n])}) for n in range(300)]
model.register_forward_hook(lambda layer, given, made: layer.seen.append(layer.seen.pop(0)))
unseen = np.random.permutation(20)
"""
CELL = """
nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
def fit(recent):
    for epoch in range(2):
        for (x,) in loader:
            opt.zero_grad()
            model(x).sum().backward()
            tick()
            opt.step()
            recent.append(np.float32(x.sum() + random.randrange(9)))
    return recent
recent = fit(collections.deque(maxlen=3))
"""


@pytest.mark.core
@pytest.mark.parametrize("name", ["1-stopped.pt", "1-finished.pt"])
def test_format_1(name, tmp_path):
    path = shutil.copy(HERE / "formats" / name, tmp_path / "saved.pt")
    assert torch.load(path, weights_only=True)["format"] == 1
    assert (ik.load(path)["step"], len(ik.load(path)["variables"]["recent"])) == (5 if "stopped" in name else 8, 3)
    plain = Lab(tmp_path / "plain", SETUP, CELL).digest("model, opt, list(map(float, recent))")
    lab = Lab(tmp_path, SETUP, seed=1)
    lab.train(CELL, source=path)
    assert lab.digest("model, opt, list(map(float, recent))") == plain


@pytest.mark.core
@pytest.mark.parametrize("name", ["2-stopped.pt", "2-finished.pt"])
def test_format_2(name, tmp_path):
    path = shutil.copy(HERE / "formats" / name, tmp_path / "saved.pt")
    assert (ik.load(path)["format"], ik.load(path)["step"]) == (2, 5 if "stopped" in name else 8)
    result = "model, opt, list(map(float, recent)), model.seen, unseen"
    plain = Lab(tmp_path / "plain", SETUP + SINCE_2, CELL).digest(result)
    lab = Lab(tmp_path, SETUP + SINCE_2, seed=1)
    lab.train(CELL, source=path)
    assert lab.digest(result) == plain


# Inputs and a draw of many records, and a buffer of many kinds of them.
RECORDS = """
@dataclasses.dataclass
class Move:
    reward: float
samples = [(np.full(64, n, "int32"), torch.tensor([n]), f"s{n % 3}") for n in range(300)]
drawn = [(np.random.randint(9, size=2), n) for n in range(300)]
buffer = [dict(a=np.float32(n), b=n if n % 2 else Move(n / 2), c=[n] * (n % 3), d="ab"[n % 2]) for n in range(300)]
"""
READS_RECORDS = """
more = [{"x": np.full(64, n, "int32")} for n in range(300)]
for step in range(6):
    tick()
    buffer.append(int(samples[step][0].sum() + more[step]["x"].sum() + drawn[step][0].sum()))
"""


@pytest.mark.core
@pytest.mark.parametrize("name", ["2-summed-by-item.pt", "2-summed-by-column.pt"])
def test_format_2_with_many_records(name, tmp_path):
    path = shutil.copy(HERE / "formats" / name, tmp_path / "saved.pt")
    plain = Lab(tmp_path / "plain", RECORDS, READS_RECORDS).digest("buffer, drawn")
    lab = Lab(tmp_path, RECORDS, seed=1)
    lab.train(READS_RECORDS, source=path)
    assert (lab.digest("buffer, drawn"), lab.ticks) == (plain, 3)
    assert [reason for reason in lab.reasons if "torch version" not in reason] == []
    lab = Lab(tmp_path, RECORDS + "samples[250][0][7] = 0", seed=1)
    lab.train(READS_RECORDS, source=path)
    assert "`samples` holds other data" in lab.said


WITH_WORKERS = """
class Rows(Dataset):
    def __len__(self):
        return 240
    def __getitem__(self, index):
        os.close(os.open(f"loaded-{index}", os.O_CREAT))
        return torch.tensor([index, random.randrange(9)], dtype=torch.float32)
model = nn.Linear(2, 1)
opt = torch.optim.SGD(model.parameters(), 0.5)
loader = DataLoader(Rows(), 8, num_workers=1, generator=torch.Generator().manual_seed(0))
"""
READS_WORKERS = """
nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
for epoch in range(2):
    for x in loader:
        opt.zero_grad()
        (loss := model(x).sum()).backward()
        tick()
        opt.step()
    val_loss = model.weight.sum().item()
"""


@pytest.mark.core
def test_a_run_folder_of_format_2_with_a_best_checkpoint_and_bookmarks(tmp_path):
    plain = Lab(tmp_path / "plain", WITH_WORKERS, READS_WORKERS).digest("model")
    shutil.copytree(HERE / "formats/2-run-folder", tmp_path / "train_runs")
    lab = Lab(tmp_path, WITH_WORKERS, seed=1)
    session = lab.train(READS_WORKERS, resume=True, best=goal_of("max:val_loss"))
    assert (lab.digest("model"), lab.ticks) == (plain, 4)
    assert (session.control.best.step, session.metrics()["step"]) == (30, list(range(1, 61)))
    assert 32 <= len(list(tmp_path.glob("loaded-*"))) < 160


SHARDED = """
import torch.distributed.fsdp
torch.distributed.init_process_group("gloo")
model = nn.Linear(8, 3, bias=False)
nn.init.ones_(model.weight)
torch.distributed.fsdp.fully_shard(model)
opt = torch.optim.SGD(model.parameters(), 0.25, momentum=0.5)
torch.manual_seed(torch.distributed.get_rank())
for step in range(6):
    opt.zero_grad()
    (model(torch.randint(9, [4, 8]).float()) * torch.randint(9, [3])).sum().backward()
    tick()
    opt.step()
    if step == 1 and os.path.exists("stop"):
        __import__("interruptible_kernel").get().stop()
"""


def test_format_1_with_ranks_and_shards(kernel, tmp_path):
    (path,) = shutil.copytree(HERE / "formats/1-sharded", tmp_path / "saved").glob("*.pt")
    assert ik.load(path)["objects"]["model"]["weight"].shape == (3, 8)
    assert "stays in" not in kernel.must(f"%%train --nproc 2\n{SHARDED}")
    kernel.must("model.load_state_dict(model.state_dict()); model(X)")
    plain, ticks = kernel.value("digest((model, opt))"), kernel.ticks
    kernel.must(f"%%train --nproc 2 --from {path}\n{SHARDED}")
    assert (kernel.value("digest((model, opt))"), kernel.ticks - ticks) == (plain, 2 * (6 - ik.load(path)["step"]))
