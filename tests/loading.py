"""For the tests of bookmarks: resumes that are compared with plain Python, and count the items that they load."""

import os
from pathlib import Path

from lab import Case, Lab, assert_exact, undisturbed

SETUP = """
import functools

def count():
    os.write(file := os.open("loaded", os.O_WRONLY | os.O_CREAT | os.O_APPEND), b".")  # `open` is muted on the way back
    os.close(file)

class Rows(Dataset):
    size = 480
    def __len__(self):
        return self.size
    def __getitem__(self, i):
        count()
        return X[i % 128] + self.noise(i), Y[i % 128]
    def noise(self, i):
        return torch.randn(8) * np.random.rand() + random.random()

def as_arrays(rows):
    # Much quicker to send than tensors.
    return np.stack([x for x, _ in rows]), np.stack([y for _, y in rows])

DataLoader = functools.partial(DataLoader, collate_fn=as_arrays)
learn_from_tensors = learn
def learn(net, optimizer, x, y):
    return learn_from_tensors(net, optimizer, torch.as_tensor(x), torch.as_tensor(y))

model = nn.Linear(8, 3)
opt = torch.optim.SGD(model.parameters(), 0.01)
"""
EPOCH = "for x, y in loader:\n    learn(model, opt, x, y)\n"
EPOCHS = "for epoch in range({}):\n    for x, y in loader:\n        learn(model, opt, x, y)\n"


def loaded():
    return os.path.getsize("loaded") if Path("loaded").exists() else 0


def loaded_again(folder, setup, cell, *stops, result="model"):
    """For each resume, the items that it loads before its first step, as a share of those loaded until the stop."""
    case, shares = Case("", SETUP + setup, cell, result), []
    expected, _ = undisturbed(case, folder / "plain")
    lab = Lab(folder / "run", case.setup)
    lab.train(cell, stop_at=stops[0])
    first = loaded()
    for life, stop_at in enumerate([*stops[1:], None], 1):
        lab = Lab(folder / "run", case.setup, seed=life)
        before = loaded()
        lab.plan[1] = lambda before=before: shares.append((loaded() - before) / first)
        lab.train(cell, stop_at=stop_at, resume=True)
        assert_exact(lab)
    assert lab.digest(result) == expected
    return shares
