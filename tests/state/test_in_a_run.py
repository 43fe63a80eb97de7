"""Whatever a run can reach comes back, or is named; and what the user has edited in the set-up is named too."""

import itertools
import sys

import pytest
import torch
from kernel import SETUP, loop
from lab import Case, Lab, resumed, undisturbed

import interruptible_kernel as ik
from interruptible_kernel._control.options import Every

pytestmark = pytest.mark.core
STEP = "opt.zero_grad(); F.cross_entropy(model(x), y).backward(); opt.step(); tick()"

EXACT = {
    "losses listed for one backward pass": Case(
        "",
        "losses = []",
        """for epoch in range(3):
    for x, y in loader:
        losses.append(F.cross_entropy(model(x), y))
        tick()
        if len(losses) == 4:
            opt.zero_grad(); sum(losses).backward(); opt.step(); losses.clear()""",
        "model",
    ),
    "a rollout kept in an object": Case(
        "",
        """class Agent:
    def __init__(self): self.scores = []
    def act(self, x): self.scores.append(model(x).logsumexp(1).mean())
    def finish(self):
        opt.zero_grad(); torch.stack(self.scores).sum().backward(); opt.step(); self.scores = []
agent = Agent()""",
        "for t in range(15):\n    agent.act(X[t : t + 8]); tick()\n    if t % 3 == 2: agent.finish()",
        "model",
    ),
    "evaluation that keeps its graphs": Case(
        "",
        "kept = []",
        loop(2)
        + "    model.eval()\n    for x, y in loader:\n        kept.append(model(x).sum()); tick()\n    model.train()",
        "model, kept",
    ),
    "an input that is a cast of a leaf": Case(
        "",
        "points = torch.tensor(X.tolist(), dtype=torch.float64, requires_grad=True).float()",
        """for t in range(12):
    (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    opt.zero_grad(); slope.square().mean().backward(); opt.step(); tick()""",
        "model",
    ),
    "a hook installed by the first forward pass, and removed later": Case(
        "",
        """class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.calls = mlp(), 0
    def forward(self, x):
        self.calls += 1
        if self.calls == 1:
            self.handle = self.body[2].register_forward_hook(lambda _, __, made, by=2: made * by + self.calls)
        if self.calls == 9:
            self.handle.remove()
        return self.body(x)
model = Tapped()
opt = torch.optim.SGD(model.parameters(), 0.01)""",
        loop(2),
        "model",
    ),
    "a shuffle buffer with more draws than records": Case(
        "",
        """def stream():
    held = list(range(8))
    for i in range(8, 700):
        j = int(torch.randint(8, ()))
        k, held[j] = held[j], i
        yield k
picks = []""",
        """for n, k in enumerate(stream()):
    picks.append(k + torch.rand(1).item())
    if n % 60 == 0:
        x, y = X[k % 100 :], Y[k % 100 :]
        """
        + STEP,
        "model, picks",
    ),
    "two iterators made again when they run out": Case(
        "",
        f"""def fit():
    a, b = iter(loader), iter(other)
    for t in range(14):
        try: x, y = next(a)
        except StopIteration: a = iter(loader); x, y = next(a)
        try: u, _ = next(b)
        except StopIteration: b = iter(other); u, _ = next(b)
        x = x + u.mean()
        {STEP}
other = DataLoader(val_set, 8, shuffle=True)""",
        "fit()",
        "model",
    ),
    "a loop over models, optimizers and histories": Case(
        "",
        "nets = [mlp(), mlp()]\nopts, logs = [torch.optim.Adam(n.parameters()) for n in nets], [[], []]",
        """for x, y in loader:
    for net, one, log in zip(nets, opts, logs):
        log.append(learn(net, one, x, y))""",
        "nets, logs",
    ),
    "a sample that must not be overwritten with another": Case(
        "",
        """rows = [(X[i : i + 8].repeat(40, 1), Y[i : i + 8].repeat(40)) for i in range(40)]
x, y = rows[0]""",
        "seen = x.sum()\nfor t in range(12):\n    x, y = rows[t * 7 % 5]\n    " + STEP,
        "model, rows",
    ),
    "names compared by identity": Case(
        "",
        "model.plan = [('linear', 2)]\nLINEAR = 'linear'",
        loop(2, "assert model.plan[0][0] is LINEAR"),
        "model",
    ),
    "a part with a weak reference to its owner": Case(
        "",
        """import weakref
class Owner:
    def __init__(self): self.n, self.part = 1, Part(self)
class Part:
    def __init__(self, owner): self.owner = weakref.ref(owner)
made = []""",
        loop(2, "made.append(Owner()); made[0].part.owner().n += 1"),
        "made[0].n",
    ),
    "a bar advanced by hand decides the length": Case(
        "",
        "from tqdm import tqdm",
        "bar = tqdm(total=12)\nwhile bar.n < 12:\n    learn(model, opt, X, Y)\n    bar.update()",
        "model",
    ),
    "a clock and a drawn number in the set-up": Case(
        "",
        """class Timer:
    def __init__(self): self.start, self.shift = time.time(), random.random()
timer = Timer()
last = time.time()
begin = last""",
        loop(2, "model[0].bias.data += timer.shift; elapsed = time.time() - begin"),
        "model",
    ),
    "a scaler stepped after the epoch": Case(
        "",
        "scaler = torch.amp.GradScaler('cpu', growth_interval=2)",
        """for epoch in range(4):
    for x, y in DataLoader(train_set, 32):
        scaler.scale(F.cross_entropy(model(x), y)).backward(); tick()
    scaler.step(opt); scaler.update(); opt.zero_grad()""",
        "model, scaler",
    ),
    "an estimator fitted in parts": Case(
        "",
        "from sklearn.linear_model import SGDClassifier\nprobe = SGDClassifier()",
        loop(2, "probe.partial_fit(x.numpy(), y.numpy(), classes=[0, 1, 2])"),
        "model, probe.coef_",
    ),
    "validation in inference mode": Case(
        "",
        "",
        loop(2) + "    with torch.inference_mode():\n        for x, y in loader:\n            model(x); tick()",
        "model, opt",
    ),
    "folds that wrap small tensors": Case(
        "",
        "scores = []",
        """for rows in np.arange(96).reshape(3, 32):
    inputs, answers = torch.tensor(X.numpy()[rows]), torch.tensor(Y.numpy()[rows])
    batches = DataLoader(TensorDataset(inputs, answers), 8, shuffle=True)
    net = mlp()
    sgd = torch.optim.SGD(net.parameters(), 0.1)
    for x, y in batches:
        scores.append(learn(net, sgd, x, y))""",
        "net, scores",
    ),
    "a library's method that adds a layer": Case(
        "",
        """library = {"nn": nn}
exec(compile("def grow(self): self.append(nn.Linear(3, 3))", "/site-packages/grower.py", "exec"), library)
Growing = type("Growing", (nn.Sequential,), {"grow": library["grow"]})
model = Growing(mlp())""",
        "model.grow()\nopt = torch.optim.Adam(model.parameters())\n" + loop(2),
        "model, opt",
    ),
    "a view of an array, made in a step": Case(
        "",
        "flat, window = np.zeros(20), np.zeros(3)",
        loop(2, "window += 1; window = flat[int(flat.sum()) % 7 :][:3]"),
        "flat",
    ),
    "a prefetcher that draws in its constructor": Case(
        "",
        """class Ahead:
    def __init__(self, source):
        self.batches = iter(source)
        self.batch = next(self.batches)
    def take(self):
        batch, self.batch = self.batch, next(self.batches, None)
        return batch""",
        """for epoch in range(2):
    ahead = Ahead(loader)
    while batch := ahead.take():
        learn(model, opt, *batch)""",
        "model",
    ),
    "many classes whose constructors have loops": Case(
        "",
        "".join(
            f"class Block{n}(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            "        self.sizes = [n for n in range(2)]\n"
            for n in range(30)
        ),
        "block = Block0()\n" + loop(2),
        "model",
    ),
    "weights made to share memory with a copy": Case(
        "",
        "first = copy.deepcopy(model.state_dict())",
        loop(3) + "    model[0].bias.data = first['0.bias']",
        "model, first",
    ),
    "a generator of rollouts": Case(
        "",
        """def rollouts(net):
    x = X[:16]
    while True:
        x = x + net(x).detach().mean() * random.random()
        yield x, Y[:16]""",
        "for t, (x, y) in enumerate(rollouts(model)):\n    learn(model, opt, x, y)\n    if t == 11: break",
        "model",
    ),
    "a module that trains in its constructor": Case(
        "",
        """torch.compile(nn.ReLU(), backend="eager")(X)  # from here on, Module.__init__ has another name
class Eager(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        own = torch.optim.SGD(self.net.parameters(), 0.1)
        for x, y in loader:
            learn(self.net, own, x, y)""",
        "eager = Eager()",
        "eager",
    ),
    "a sampler that keeps its place in attributes": Case(
        "",
        """class Turns:
    def __init__(self): self.order, self.at = np.random.permutation(96), 0
    def __len__(self): return 5
    def __iter__(self):
        for _ in range(5):
            self.at = (self.at + 7) % 80
            yield self.order[self.at : self.at + 16].tolist()
loader = DataLoader(train_set, batch_sampler=Turns())""",
        loop(3),
        "model",
    ),
    "a model that loses a unit each round": Case(
        "",
        """def narrower(net):
    width = net[0].out_features - 1
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))
def shrink(holder):
    for _ in range(4):
        holder.net = narrower(holder.net)
        own = torch.optim.SGD(holder.net.parameters(), 0.1)
        for x, y in DataLoader(train_set, 32):
            learn(holder.net, own, x, y)
holder = nn.Module()
holder.net = model""",
        "shrink(holder)",
        "holder",
    ),
    "a stream that a function reads, and the cell replaces afterwards": Case(
        "",
        """def forever():
    while True: yield from loader
def fit():
    for _ in range(12): learn(model, opt, *next(stream))
stream = forever()""",
        "fit()\nstream = forever()",
        "model",
    ),
    "settings read with open": Case(
        "",
        "open('rate', 'w').write('0.5')",
        "with open('rate') as file:\n    rate = float(file.read())\n" + loop(2, "model[0].bias.data *= rate"),
        "model",
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_it_is_exact_and_says_so(name, tmp_path):
    case = Case(name, SETUP + EXACT[name].setup, EXACT[name].cell, EXACT[name].result)
    expected, total = undisturbed(case, tmp_path / "plain")
    for number, stops in enumerate([(1, 1), (total // 2, 1), (total - 3, 1)]):
        lab, ticks = resumed(case, tmp_path / str(number), stops)
        assert (lab.reasons, lab.verdict) == ([], "exact")
        assert (lab.digest(case.result), ticks) == (expected, total)


UNSEEDED = {
    "random_split": "seen, unseen = random_split(TensorDataset(X, Y), [96, 32])",
    "row numbers": """order = np.random.permutation(128)
seen, unseen = Subset(TensorDataset(X, Y), order[:96]), order[96:]""",
    "copies": """from sklearn.model_selection import train_test_split
a, unseen, b, answers = train_test_split(X.repeat(150, 1).numpy(), Y.repeat(150).numpy(), train_size=96)
mean = a.mean(0)
a, unseen = a - mean, unseen - mean
seen = TensorDataset(torch.from_numpy(a), torch.from_numpy(b))""",
    "a mask": """import pandas as pd
table = pd.DataFrame(X.numpy()).assign(label=Y.numpy())
mask = np.random.rand(128) < 0.75
own, unseen = table[mask], table[~mask].to_numpy()
seen = TensorDataset(torch.tensor(own.to_numpy()[:80, :8]).float(), torch.tensor(own.label.to_numpy()[:80]))""",
    "a shuffled list in a function": """def split(pairs):
    random.shuffle(pairs)
    return pairs[:96], pairs[96:]
seen, unseen = split(list(zip(X, Y)))""",
}
FROM_SEEN = "\nloader = DataLoader(seen, 16, shuffle=True)\n"


@pytest.mark.parametrize("how", UNSEEDED)
def test_an_unseeded_split_comes_back_for_the_whole_notebook(how, tmp_path):
    case = Case("", SETUP + UNSEEDED[how] + FROM_SEEN, loop(2), "model, unseen, X")
    expected, _ = undisturbed(case, tmp_path / "plain")
    lab, _ = resumed(case, tmp_path / "run", (3, 3))
    assert (lab.verdict, lab.digest(case.result)) == ("exact", expected)
    lab, _ = resumed(case, tmp_path / "run", (), seed=7)
    assert (lab.ticks, lab.digest(case.result)) == (0, expected)


def test_more_epochs_do_not_cost_the_split(tmp_path):
    setup = "config = dict(epochs={}, rows=96)\ndef split(c): return random_split(range(128), [c['rows'], 32])\n"
    setup = SETUP + setup + "own, unseen = split(config)\nseen = Subset(TensorDataset(X, Y), own)" + FROM_SEEN
    setup += "steps = len(loader) * config['epochs']\n"
    cell = "for step in range(steps):\n    learn(model, opt, *next(iter(loader)))"
    expected = undisturbed(Case("", setup.replace("{}", "3"), cell, "model, unseen.indices"), tmp_path / "plain")
    Lab(tmp_path, setup.replace("{}", "2")).train(cell, stop_at=4)
    lab = Lab(tmp_path, setup.replace("{}", "3"), seed=1)
    lab.train(cell, resume=True)
    assert (lab.verdict, lab.digest("model, unseen.indices"), lab.ticks + 4) == ("exact", *expected)


def test_a_split_that_cannot_be_put_back_whole_is_left_alone_and_named(tmp_path):
    Lab(tmp_path, SETUP + UNSEEDED["copies"] + FROM_SEEN).train(loop(2), stop_at=3)
    lab = Lab(tmp_path, SETUP + UNSEEDED["copies"].replace("a - mean,", "a - 2 * mean,") + FROM_SEEN, seed=1)
    before = lab.digest("a, b, answers")
    lab.train(loop(2), resume=True)
    assert lab.digest("a, b, answers") == before
    assert any("`answers`" in reason and "seed" in reason for reason in lab.reasons)


def test_a_split_that_the_set_up_also_wrote_to_a_file_gets_a_note(tmp_path):
    setup = SETUP + UNSEEDED["row numbers"] + "\nnp.save('test.npy', unseen)" + FROM_SEEN
    lab, _ = resumed(Case("", setup, loop(2), ""), tmp_path, (3,))
    assert "also wrote `unseen` to a file" in lab.said


def test_a_checkpoint_that_has_lost_the_file_of_draws_says_so(tmp_path):
    setup = SETUP + UNSEEDED["copies"] + FROM_SEEN
    Lab(tmp_path, setup).train(loop(2), stop_at=3)
    next(tmp_path.rglob("set-up-*.data")).unlink()
    lab = Lab(tmp_path, setup, seed=1)
    lab.train(loop(2), resume=True)
    assert (lab.verdict, "cannot be put back" in lab.said) == ("approximate", True)


@pytest.mark.parametrize("change", ["big[step * 997, 3] = step + 1", "torch.from_numpy(big).data[step * 997] += 1"])
def test_a_few_entries_of_a_large_buffer_reach_a_periodic_checkpoint(change, tmp_path):
    lab = Lab(tmp_path, SETUP + "big = np.zeros((600_000, 8))")
    lab.plan = {tick: lambda: lab.session.saver.wait() for tick in range(20)}
    cell = f"for step in range(12):\n    learn(model, opt, X, Y)\n    if step > 3: {change}"
    lab.train(cell, every=Every(3, None), keep=9)
    saved = {one["step"]: one["variables"].get("big") for one in map(ik.load, tmp_path.rglob("step-*.pt"))}
    assert saved.pop(3) is None
    assert {step: int(big.any(1).sum()) for step, big in saved.items()} == {7: 3, 9: 5, 12: 8}


def test_the_users_own_module_is_state_whatever_its_name(tmp_path, monkeypatch):
    source = "class Pool:\n    drawn = 0\n    def __init__(self): self.at = 0\n"
    source += "def draw(pool):\n    Pool.drawn += {}\n    pool.at += 1\n"
    monkeypatch.syspath_prepend(tmp_path)
    setup = SETUP + "import sys\nsys.modules.pop('seaborn', None)\nimport seaborn\npool = seaborn.Pool()"
    for step, stop_at in (("1", 8), ("100", None)):
        (tmp_path / "seaborn.py").write_text(source.format(step))
        lab = Lab(tmp_path, setup)
        lab.train(loop(2, "seaborn.draw(pool)"), stop_at=stop_at, resume=True)
    assert lab["pool.at, seaborn.Pool.drawn, sys.modules.pop('seaborn') and 0"] == (12, 408, 0)
    assert "the code of `draw` has changed" in lab.said


def test_a_package_installed_outside_site_packages_is_a_library_whose_loops_are_seen(tmp_path, monkeypatch):
    (tmp_path / "elsewhere-1.dist-info").mkdir()
    (tmp_path / "elsewhere-1.dist-info/RECORD").write_text("elsewhere.py,,\n")
    (tmp_path / "elsewhere.py").write_text(
        "import hashlib\ncalls = hashlib.md5()\ndef fit(step, model, opt, loader):\n    for x, y in loader:\n"
        "        calls.update(b'.')\n        model(x).sum().backward()\n        opt.step()\n        step()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    case = Case("", SETUP + "import elsewhere", "elsewhere.fit(tick, model, opt, loader)", "model")
    expected, total = undisturbed(case, tmp_path / "plain")
    lab, ticks = resumed(case, tmp_path / "stopped", (3,))
    del sys.modules["elsewhere"]
    assert (lab.verdict, lab.digest("model"), ticks, lab.ticks) == ("exact", expected, total, total - 3)


EDITABLE = """
criterion = nn.CrossEntropyLoss(reduction="mean")
class Pipeline:
    def __init__(self, steps, last=None): self.steps, self.last, self._gain = steps, last, 1
pipeline, squash = Pipeline([nn.Identity(), nn.Identity()]), torch.tanh
def helper(x): return x + 1
"""


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"mean"', '"sum"', "`criterion.reduction` was 'mean' and is now 'sum'"),
        ("torch.tanh", "torch.sigmoid", "`squash` was `tanh` and is now `sigmoid`"),
        ("nn.Identity()]", "nn.Identity(), abs]", "`pipeline.steps` was 2 items long"),
        ("last=None", "last=nn.Tanh()", "`pipeline.last` was None"),
        ("last, 1", "last, 2", "`pipeline._gain` was 1 and is now 2"),
    ],
)
def test_an_edit_to_an_object_of_the_set_up_is_kept_and_named(old, new, named, tmp_path):
    cell, state = loop(2, "criterion, pipeline, squash"), "criterion.reduction, squash, repr(vars(pipeline))"
    Lab(tmp_path, SETUP + EDITABLE).train(cell, stop_at=8)
    lab = Lab(tmp_path, SETUP + EDITABLE.replace(old, new), seed=1)
    edited = lab[state]
    lab.train(cell, resume=True)
    assert (lab.verdict, len(lab.reasons), lab[state]) == ("approximate", 1, edited)
    assert named in lab.reasons[0]


@pytest.mark.parametrize(("new", "is_named"), [("x + 2", True), ("(x  +  1)  # the same", False)])
def test_an_edit_to_a_helper_is_named(new, is_named, tmp_path):
    Lab(tmp_path, SETUP + EDITABLE).train(loop(2, "helper(x)"), stop_at=8)
    lab = Lab(tmp_path, "\n\n" + SETUP + EDITABLE.replace("x + 1", new), seed=1)
    lab.train(loop(2, "helper(x)"), resume=True)
    assert (lab.verdict, "the code of `helper` has changed" in lab.said) == ("exact", is_named)


@pytest.mark.parametrize(
    ("setup", "step", "named"),
    [
        ("import queue\nline = queue.SimpleQueue()", "line.put(1)", "`line` (SimpleQueue)"),
        ("import functools\nfirst = functools.cache(lambda: model(X))", "first()", "`first` has a cache of a model's"),
        (
            "import functools\nfirst = torch.enable_grad()(functools.cache(lambda: model(X)))",
            "first()",
            "has a cache of a model's",
        ),
        (
            "import functools\nclass Noise:\n    @functools.cache\n    def drawn(self): return torch.rand(1)\n"
            "noise = Noise()",
            "noise.drawn()",
            "has a cache of random values",
        ),
        ("import multiprocessing\nours, theirs = multiprocessing.Pipe()", "ours.poll()", "`ours` (Connection)"),
        (
            "import queue, threading\nline = queue.Queue(1)\n"
            "def fill():\n    for n in range(12): line.put(n)\n"
            "filler = threading.Thread(target=fill, daemon=True)\nfiller.start()",
            "line.get()",
            "`line` may be filled by a thread",
        ),
    ],
)
def test_what_is_out_of_reach_is_named_at_the_first_checkpoint(setup, step, named, tmp_path):
    first = Lab(tmp_path, SETUP + setup)
    first.train(loop(2, step), stop_at=8)
    assert named in first.said
    first.run("if 'fill' in globals():\n    for _ in range(4): line.get()\n    filler.join()")


@pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order came with torch 2.6")
def test_a_loader_without_an_order_is_named(tmp_path):
    case = Case("", SETUP + "loader = DataLoader(train_set, 16, num_workers=2, in_order=False)", loop(2), "")
    lab, _ = resumed(case, tmp_path, (3,))
    assert any("`loader`" in reason and "in_order" in reason for reason in lab.reasons)


def test_a_graph_that_had_to_be_saved_is_reported_when_a_gradient_reaches_it(tmp_path):
    cell = """ahead = None
for t in range(12):
    if ahead is not None:
        opt.zero_grad(); ahead.backward(); opt.step()
    ahead = F.cross_entropy(model(X), Y)
    tick()"""
    lab, _ = resumed(Case("", SETUP, cell, ""), tmp_path, (4,))
    assert lab.verdict == "approximate"
    assert "`ahead` had a graph" in lab.reasons[0]


def test_a_periodic_checkpoint_waits_for_the_backward_pass(tmp_path):
    case = EXACT["a rollout kept in an object"]
    lab = Lab(tmp_path, SETUP + case.setup)
    lab.plan = {tick: lambda: lab.session.saver.wait() for tick in range(20)}
    lab.train(case.cell, every=Every(5, None), keep=9)
    assert sorted(ik.load(path)["step"] for path in tmp_path.rglob("step-*.pt")) == [6, 12, 15]


def test_a_finished_fit_of_an_estimator_comes_back_whole(tmp_path):
    setup = "from sklearn.ensemble import RandomForestClassifier\nforest = RandomForestClassifier(3)"
    case = Case("", setup, "forest.fit(X.numpy(), Y.numpy())", "forest.predict_proba(X.numpy())")
    expected, _ = undisturbed(case, tmp_path / "plain")
    Lab(tmp_path, setup).train(case.cell)
    lab = Lab(tmp_path, setup, seed=1)
    lab.train(case.cell, resume=True)
    assert (lab.verdict, lab.digest(case.result)) == ("exact", expected)


def test_many_small_records_are_packed_and_keep_their_aliases(tmp_path):
    setup = """
Move = collections.namedtuple("Move", "state action following")
states = [np.full(3, n, "float32") for n in range(5001)]
buffer = [Move(a, torch.tensor([n]), b if n % 9 else None) for n, (a, b) in enumerate(itertools.pairwise(states))]
del states
"""
    cell = "latest = buffer[-1].following\n" + loop(2, "latest += 1; buffer[1].state[0] += 1")
    case = Case("", SETUP + setup, cell, "buffer")
    expected, _ = undisturbed(case, tmp_path / "plain")
    lab, _ = resumed(case, tmp_path / "run", (3, 3))
    assert (lab.verdict, lab.digest("buffer")) == ("exact", expected)
    assert lab["buffer[2].following is buffer[3].state, type(buffer[0]) is Move"] == (True, True)
    assert len(torch.load(lab.session.control.checkpoint.path, weights_only=True)["tensors"]) < 100
    decoded = ik.load(lab.session.control.checkpoint.path)["variables"]["buffer"]
    assert [int(move[1]) for move in decoded] == list(itertools.islice(itertools.count(), 5000))


@pytest.mark.parametrize(
    ("result", "verdict"),
    [("torch.ones(n, self.width).tril()", "exact"), ("self.inner(X[:n]).detach()", "approximate")],
)
def test_a_cached_method_counts_only_if_it_reads_weights(result, verdict, tmp_path):
    setup = SETUP + (
        "import functools\nclass Block(nn.Module):\n"
        f"    @functools.lru_cache\n    def mask(self, n): return {result}\n"
        "block = Block()\nblock.inner, block.width = model, 3"
    )
    Lab(tmp_path, setup).train(loop(2, "block.mask(2)"), stop_at=8)
    second = Lab(tmp_path, setup, seed=1)
    second.train(loop(2, "block.mask(2)"), resume=True)
    assert second.verdict == verdict
