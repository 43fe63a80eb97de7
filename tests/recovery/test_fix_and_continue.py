"""After an error and a fix, a run ends as one that never had the mistake, and no step runs twice."""

import re
from pathlib import Path

import pytest
from lab import Lab, assert_exact

import interruptible_kernel as ik

pytestmark = pytest.mark.core

SETUP = """
model = mlp()
loader, val_loader = DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 16)
opt = torch.optim.Adam(model.parameters(), 0.01)
sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.9)
history = []
def evaluate():
    model.eval()
    total = 0
    with torch.no_grad():
        for x, y in val_loader:
            total += F.cross_entropy(model(x + 0.1 * torch.randn_like(x)), y).item()
    return total
def epoch_of_training():
    model.train()
    for x, y in loader:
        loss = learn(model, opt, x, y)
    return loss
def fail(when=True):
    if when:
        raise MemoryError
"""
EPOCH = """for epoch in range(3):
    model.train()
    for x, y in loader:
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        tick()
        opt.step()
"""
# «wrong|right» marks the mistake. Set-up code comes before `# %%`.
MISTAKES = {
    "a name": EPOCH + "    history.append(«evaluat|evaluate»())\n    sched.step()",
    "after the call has drawn and counted": EPOCH + "    sched.step()\n    history.append(evaluate()«.item()|»)",
    "a line above the one that raises": EPOCH
    + """    model.eval()
    right = 0
    with torch.no_grad():
        for x, y in val_loader:
            guess = model(x).argmax(«0|1»)
            right += (guess == y).sum().item()
    history.append(right)""",
    "a line that was missing": EPOCH + "«|    score = evaluate()\n»    history.append(score)",
    "a line that is deleted": EPOCH + "    sched.step()\n«    nonsense()\n|»    history.append(evaluate())",
    "the only line is deleted": EPOCH + "«    nonsense()|»",
    "a line that gets a condition": EPOCH + "    «|if history: »print(history[-1])\n    history.append(evaluate())",
    "a condition": EPOCH + "    score = evaluate()\n    if «scor|score» < 9:\n        history.append(score)",
    "a loop's header": EPOCH + "    for x, y in «val_lodaer|val_loader»:\n        history.append(y.sum().item())",
    "a later epoch": EPOCH + "    history.append(evaluate())\n    sched.step()\n    «fail(epoch == 1)|fail(False)»",
    "the top of the next epoch": "for epoch in range(3):\n    history.append(random.random())\n"
    "    fail(«epoch == 2|False»)\n    epoch_of_training()",
    "in a helper that has changed things": """def report():
    history.append(evaluate())
    sched.step()
    return history[«99|0»]
# %%
"""
    + EPOCH
    + "    report()",
    "a result that is unpacked": "for epoch in range(3):\n    «a, b|a» = epoch_of_training()\n    history.append(a)",
    "a result that is missing": """def train():
    for x, y in loader:
        loss = learn(model, opt, x, y)
«|    return loss, 1»
# %%
for epoch in range(3):
    a, b = train()
    history.append(a)""",
    "a function's last line": """def train():
    total = 0
    for x, y in loader:
        total += learn(model, opt, x, y)
    return total / len(«loadr|loader»)
def fit():
    for epoch in range(3):
        history.append((train(), evaluate()))
# %%
fit()""",
    "a method": """class Trainer:
    def __init__(self):
        self.best, self.scores = 9.0, []
    def validate(self):
        self.scores.append(evaluate())
        self.best = min(self.best - 1, self.«score|scores»[-1])
    def fit(self):
        for epoch in range(3):
            epoch_of_training()
            self.validate()
        history.extend([self.best, *self.scores])
# %%
Trainer().fit()""",
    "after a line is written": "open('log', 'w').close()\n"
    + EPOCH
    + """    score = evaluate()
    with open("log", "a") as log:
        log.write(f"{score}\\n")
    print(«scor|score»)
history.append(open("log").read())""",
    "half a line of JSON": "import json\nopen('log', 'w').close()\n"
    + EPOCH
    + """    with open("log", "a") as log:
        json.dump({"epoch": epoch, "loss": loss«|.item()»}, log)
history.append(open("log").read())""",
    "rows that the evaluation has written": "log = open('log', 'w')\nrows = csv.writer(log)\n"
    + EPOCH
    + """    for x, y in val_loader:
        rows.writerow([epoch, len(x)])
        «fail(epoch == 1)|pass»
log.close()
history.append(open("log").read())""",
    "a key that the cell lacks": "curves = {'train': []«|, 'val': []»}\n"
    + EPOCH
    + "    curves['train'].append(loss.item())\n    curves['val'].append(evaluate())\nhistory.append(curves)",
    "a key that the set-up lacks": "curves = {'train': []«|, 'val': []»}\n# %%\n"
    + EPOCH
    + "    curves['train'].append(loss.item())\n    curves['val'].append(evaluate())\nhistory.append(curves)",
    "a first value": "best = «None|99.0»\n# %%\n" + EPOCH + "    best = min(best, evaluate())\nhistory.append(best)",
    "a table's row": "import pandas as pd\ntable = pd.DataFrame(columns=['score'])\n# %%\n"
    + EPOCH
    + "    table.loc[len(table)] = [evaluate()]\n    print(«tabel|table»)\nhistory.append(table.to_numpy())",
    "while other weights are in": "average = copy.deepcopy(model.state_dict())\n"
    + EPOCH
    + """    own = [p.data.clone() for p in model.parameters()]
    for name, p in model.named_parameters():
        p.data.copy_(average[name])
    history.append(«evaluat|evaluate»())
    for p, kept in zip(model.parameters(), own):
        p.data.copy_(kept)""",
    "logging in the step": "total = 0\n" + EPOCH + "        total += loss.item()\n        history.append(«totl|total»)",
    "a scheduler in the step": EPOCH + "        sched.step(«1, 2|»)\n        history.append(loss.item())",
    "validation in the step": "n = 0\n"
    + EPOCH
    + """        n += 1
        if n % 4 == 0:
            history.append(evaluate())
            model.train()
            print(«scor|n»)
        sched.step()""",
    "the forward pass": """n = 0
for epoch in range(3):
    for x, y in loader:
        n += 1
        history.append(np.random.randn() + random.random())
        out = model(x)
        fail(«n == 5|False»)
        F.cross_entropy(out, y).backward()
        tick()
        opt.step()
        opt.zero_grad()""",
    "the backward pass": """calls = []
model[0].weight.register_hook(lambda grad: fail(os.path.exists("full")))
# %%
for epoch in range(3):
    for x, y in loader:
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        tick()
        opt.step()
    «open("full", "w").close()|pass»""",
    "the forward pass of a helper": """def step(x, y):
    calls[0] += 1
    out = model(x)
    fail(«calls[0] == 5|False»)
    opt.zero_grad()
    F.cross_entropy(out, y).backward()
    tick()
    opt.step()
calls = [0]
# %%
for epoch in range(3):
    for x, y in loader:
        step(x, y)""",
    "a batch that was drawn by chance and then changed": """class Noisy(Dataset):
    count = 0
    def __len__(self):
        return 48
    def __getitem__(self, index):
        self.count += 1
        return {"x": X[index] + torch.randn(8) / self.count, "y": Y[index]}
noisy = DataLoader(Noisy(), 16, shuffle=True)
# %%
for epoch in range(3):
    for n, batch in enumerate(noisy):
        y = batch.pop("y")
        batch["x"] *= 2
        out = model(batch["x"])
        fail(«(epoch, n) == (1, 1)|False»)
        learn(model, opt, batch["x"], y)""",
    "validation at the top of a step": """for n in range(9):
    if n % 4 == 3:
        history.append(evaluate())
        model.train()
        print(«scor|n»)
    rows = torch.randint(96, [16])
    learn(model, opt, X[rows], Y[rows])""",
    "a step that draws its own batch": """batches, n = iter(DataLoader(train_set, 8, shuffle=True)), 0
while n < 9:
    x, y = next(batches)
    fail(«n == 4|False»)
    learn(model, opt, x, y)
    n += 1""",
    "an error that is logged and raised again": "try:\n"
    + "".join(f"    {line}\n" for line in [*EPOCH.splitlines(), "    history.append(«evaluat|evaluate»())"])
    + "except Exception as error:\n    raise RuntimeError from error",
}


def version(text, *, is_fixed):
    *set_up, cell = re.sub(r"«(.*?)\|(.*?)»", rf"\{1 + is_fixed}", text, flags=re.S).split("# %%\n")
    return "".join(set_up), cell


@pytest.mark.parametrize("kernel_is", ["the same", "new"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_fixed_run_equals_one_without_the_mistake(mistake, kernel_is, tmp_path):
    (wrong_set_up, wrong), (set_up, cell) = (version(MISTAKES[mistake], is_fixed=one) for one in (False, True))
    result = "model, opt, sched, history, torch.rand(1), random.random(), np.random.randn()"
    plain = Lab(tmp_path / "plain", SETUP, set_up, cell)
    expected, steps = plain.digest(result), plain.ticks
    lab = Lab(tmp_path, SETUP, wrong_set_up)
    with pytest.raises(Exception, match=r"^(?!Cannot)"):
        lab.train(wrong)
    assert "nothing is lost" in lab.session.control.summary
    Path("full").unlink(missing_ok=True)
    ticks = lab.ticks
    if kernel_is == "new":
        lab = Lab(tmp_path, SETUP, set_up, seed=1)
        lab.ticks = ticks
    elif set_up != wrong_set_up:
        lab.run(set_up)
    lab.train(cell, resume=True)
    assert_exact(lab)
    assert "differently this time" not in lab.said
    assert (lab.digest(result), lab.ticks) == (expected, steps)


@pytest.mark.parametrize("indent", [4, 8], ids=["between epochs", "in the step"])
def test_two_mistakes_in_a_row(indent, tmp_path):
    cell = EPOCH + f"{' ' * indent}history.append(evaluate())\n{' ' * indent}sched.step()"
    expected = Lab(tmp_path / "plain", SETUP, cell).digest("model, history")
    lab = Lab(tmp_path, SETUP)
    for wrong in (cell.replace("evaluate", "evaluat").replace("sched.", "shed."), cell.replace("sched.", "shed.")):
        with pytest.raises(NameError):
            lab.train(wrong, resume=True)
    lab.train(cell, resume=True)
    assert (lab.digest("model, history"), lab.ticks, lab.verdict) == (expected, 9, "exact")


def test_a_key_and_an_attribute_that_are_added_by_hand_stay(tmp_path):
    lab = Lab(tmp_path, SETUP, "import types; curves, kept = {'train': []}, types.SimpleNamespace()")
    cell = EPOCH + "    curves['val'].append(evaluate())\n    kept.count += 1"
    with pytest.raises(KeyError):
        lab.train(cell)
    assert lab.session.control.summary.startswith("Failed at epoch 1/3, batch 3/3 (step 3).")
    lab.run("curves['val'], kept.count = [], 0")
    lab.train(cell, resume=True)
    assert (lab["len(curves['val']), kept.count"], lab.ticks, lab.verdict) == ((3, 3), 9, "exact")


@pytest.mark.parametrize("is_in_the_cell", [False, True])
def test_a_figure_has_no_line_twice_and_is_named_if_it_starts_empty(is_in_the_cell, tmp_path):
    figure = "from matplotlib.figure import Figure\naxes = Figure().subplots()\n"
    cell = figure * is_in_the_cell + EPOCH + "    axes.plot([evaluate()])\n    print(scor)"
    lab = Lab(tmp_path, SETUP, figure * (not is_in_the_cell))
    with pytest.raises(NameError):
        lab.train(cell)
    lab.train(cell.replace("scor", "epoch"), resume=True)
    assert (len(lab["axes.lines"]), "`axes` is a figure" in lab.said) == (3 - is_in_the_cell, is_in_the_cell)


def test_the_notebook_is_left_as_the_error_left_it(tmp_path):
    cell = EPOCH + "    score = evaluate()\n    history.append(score)\n    sched.step()\n    fail()"
    result = "model, model.training, opt, history, score, torch.rand(1)"
    plain = Lab(tmp_path / "plain", SETUP)
    with pytest.raises(MemoryError):
        plain.run(cell)
    expected, lab = plain.digest(result), Lab(tmp_path, SETUP)
    with pytest.raises(MemoryError):
        lab.train(cell)
    assert lab.digest(result) == expected
    assert ik.load(lab.session.control.checkpoint.path)["variables"]["history"] == []


def test_an_error_that_the_cell_catches_writes_nothing(tmp_path):
    body = "".join(f"    {line}\n" for line in [*EPOCH.splitlines(), "    fail()"])
    lab = Lab(tmp_path, SETUP)
    lab.train(
        f"try:\n{body}except (KeyError, MemoryError):\n    found = os.listdir('train_runs/notebook/job/attempt-001')"
    )
    assert not [name for name in lab["found"] if name.endswith(".pt")]


HALF_STEPS = {
    "between two updates": "opt.step(); fail(n == 5); other.step()",
    "a fused update in a helper": "update(fused)",
    "an update through .data": "update(None)",
    "gradients that add up": "F.cross_entropy(model(x), y).backward(); fail(n == 5)\n        if n % 3 == 0: opt.step()",
}
HALVES = """
other = torch.optim.SGD(model.parameters(), 0.1)
fused = torch.optim.Adam(model.parameters(), fused=torch.__version__ > "2.4")
def update(optimizer):
    if optimizer:
        optimizer.step()
    else:
        for p in model.parameters():
            p.data -= 0.1 * p.grad
    model.zero_grad()
    fail(n == 5)
"""


@pytest.mark.parametrize("how", HALF_STEPS)
def test_half_a_step_is_saved_only_when_asked_and_is_marked(how, tmp_path):
    cell = f"""n = 0
for epoch in range(3):
    for x, y in loader:
        n += 1
        F.cross_entropy(model(x), y).backward()
        {HALF_STEPS[how]}"""
    lab = Lab(tmp_path, SETUP, HALVES)
    with pytest.raises(MemoryError):
        lab.train(cell)
    control = lab.session.control
    assert (control.checkpoint, list(tmp_path.rglob("*.pt"))) == (None, [])
    path, _ = control.half_step.write(None)
    saved = ik.load(path)
    assert (saved["half_step"], lab["digest"](saved["objects"]["model"])) == (True, lab.digest("model"))
    lab = Lab(tmp_path, SETUP, HALVES)
    lab.train(cell, source=path)
    assert (lab.verdict, lab.session.control.step) == ("approximate", 9)
    assert "half of step 5" in lab.reasons[0]


def test_a_change_that_cannot_be_undone_is_a_reason(tmp_path):
    set_up = "counts = torch.zeros(2**23)\ndef count():\n    counts.add_(1)\n    fail(not os.path.exists('fixed'))"
    lab = Lab(tmp_path, SETUP, set_up)
    with pytest.raises(MemoryError):
        lab.train(EPOCH + "    count()")
    Path("fixed").touch()
    lab.train(EPOCH + "    count()", resume=True)
    assert (lab.ticks, lab.verdict) == (9, "approximate")
    assert "`counts`" in lab.reasons[0]


def test_a_late_error_in_a_line_that_is_no_longer_imaged_is_not_called_exact(tmp_path, monkeypatch):
    monkeypatch.setattr("interruptible_kernel._recovery.budget._LARGEST_SHARE", 1e-6)
    cell = "for n in range(140):\n    learn(model, opt, X, Y)\n    history.append(n) or fail(n == {})"
    lab = Lab(tmp_path, SETUP)
    with pytest.raises(MemoryError):
        lab.train(cell.format(137))
    lab.train(cell.format(-1), resume=True)
    assert (lab.ticks, lab.verdict) == (140, "approximate")
