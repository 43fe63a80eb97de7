"""What a plain cell frees, `%%train` frees at the same line."""

import pytest
from lab import Lab, assert_exact

pytestmark = pytest.mark.core

SETUP = """
import gc, weakref
model = mlp()
loader = DataLoader(train_set, 32, shuffle=True)
opt = torch.optim.SGD(model.parameters(), 0.1)
"""
STAGE = """first = mlp()
warm = torch.optim.Adam(first.parameters())
watched = weakref.ref(first[0].weight)
for x, y in loader:
    loss = F.cross_entropy(first(x), y)
    loss.backward()
    warm.step()
    warm.zero_grad()
"""
LOOP = "for x, y in loader:\n    learn(model, opt, x, y)\n"
FREED = "gc.collect()\nis_freed = watched() is None\n"
CELLS = {
    "del": STAGE + "del first, warm, loss\n" + FREED + LOOP,
    "None": STAGE + "first = warm = loss = None\n" + FREED + LOOP,
    "another model under the name": STAGE + "first, warm, loss = mlp(), 0, 0\n" + FREED + LOOP,
    "the set-up's": "teacher = mlp(); parts = {'all': list(teacher.parameters())}\n"
    "watched = weakref.ref(teacher[0].weight)\n# %%\n" + LOOP + "teacher(X)\ndel teacher, parts\n" + FREED + LOOP,
    "an attribute in a cycle": """class Job:
    def __init__(self):
        self.net = mlp()
        self.callbacks = [self.__init__, self.net]
job = Job()
watched = weakref.ref(job.net[0].weight)
job.net(X)
del job
"""
    + FREED
    + LOOP,
    "a model's output": "features = model(X).detach()\nwatched = weakref.ref(features)\n"
    "scale = features.std().item()\ndel features\nis_freed = watched() is None\n" + LOOP,
    "large data": "raw = np.ones(10**6)\nwatched = weakref.ref(raw)\nrows = [raw, raw[:5]]\n"
    "small = torch.tensor(raw[:9])\ndel raw, rows\nis_freed = watched() is None\n" + LOOP,
    "in a function": "def stages():\n    global is_freed\n"
    + "".join(f"    {line}\n" for line in (STAGE + "del first, warm, loss\n" + FREED + LOOP).splitlines())
    + "stages()",
    "a function's locals": "def stage():\n    global watched\n"
    + "".join(f"    {line}\n" for line in STAGE.splitlines())
    + "stage()\n"
    + FREED
    + LOOP,
    "a step's tensor": """is_freed = True
for x, y in loader:
    out = model(x)
    watched = weakref.ref(out)
    F.cross_entropy(out, y).backward()
    tick()
    opt.step()
    print(out.norm().clone())
    del out
    is_freed &= watched() is None
del watched
""",
    "each fold's": "is_freed = True\nfor fold in range(2):\n"
    + "".join(f"    {line}\n" for line in STAGE.splitlines())
    + "    del first, warm, loss\n    gc.collect()\n    is_freed &= watched() is None\n"
    + LOOP,
}


@pytest.mark.parametrize("name", CELLS)
def test_it_is_freed(name, tmp_path):
    *set_up, cell = CELLS[name].split("# %%\n")
    plain = Lab(tmp_path / "plain", SETUP, *set_up, cell)
    assert plain["is_freed"]
    expected, lab = plain.digest("model"), Lab(tmp_path, SETUP, *set_up)
    lab.train(cell)
    assert (lab["is_freed"], lab.digest("model")) == (True, expected)


def test_a_run_that_has_freed_its_first_stage_still_resumes(tmp_path):
    cell = STAGE.replace("watched =", "#") + "model.load_state_dict(first.state_dict())\ndel first, warm, loss\n" + LOOP
    expected = Lab(tmp_path / "plain", SETUP, cell).digest("model")
    Lab(tmp_path, SETUP).train(cell, stop_at=1)
    lab = Lab(tmp_path, SETUP, seed=1)
    lab.train(cell, resume=True)
    assert_exact(lab)
    assert lab.digest("model") == expected
