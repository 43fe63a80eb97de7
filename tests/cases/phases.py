# %% frozen_then_unfrozen
model = mlp()
loader = DataLoader(train_set, 24, shuffle=True)


def fit(optimizer, epochs):
    for _ in range(epochs):
        for x, y in loader:
            loss = learn(model, optimizer, x, y)
    return loss


# %%
model[0].requires_grad_(False)
first = fit(torch.optim.Adam(model[4].parameters(), 1e-2), 1)
torch.save(model.state_dict(), "head.pt")
model[0].requires_grad_(True)
model[4] = nn.Linear(12, 5)
opt = torch.optim.Adam(model.parameters(), 1e-3)
second = fit(opt, 2)
# %%
model, opt, first, second, torch.load("head.pt", weights_only=True)


# %% teacher_made_by_a_finished_call
def train_new(targets):
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for x, y in DataLoader(TensorDataset(X, targets), 32, shuffle=True):
        learn(net, optimizer, x, y)
    return net


# %%
teacher = train_new(Y)
teacher.eval()
student = train_new(teacher(X).argmax(1))
third = train_new((student(X) + teacher(X)).argmax(1))
# %%
teacher, student, third

# %% new_model_for_each_fold
from sklearn.model_selection import KFold

# %%
models, scores = [], {}
for fold, (rows, held_out) in enumerate(KFold(3, shuffle=True).split(X)):
    torch.manual_seed(SEED + fold)
    model = mlp(8 + fold)
    opt = torch.optim.Adam(model.parameters())
    loader = DataLoader(
        TensorDataset(X[rows], Y[rows]), 43, shuffle=True, collate_fn=lambda b: torch.utils.data.default_collate(b)
    )
    for epoch in range(2):
        for x, y in loader:
            learn(model, opt, x, y)
    scores[fold] = model(X[held_out]).sum().item()
    models.append(model)
# %%
models, scores


# %% trials_in_a_function
def trial(lr, width):
    net = mlp(width)
    optimizer = torch.optim.SGD(net.parameters(), lr)
    for x, y in DataLoader(train_set, 32, shuffle=True):
        loss = learn(net, optimizer, x, y)
    return loss, net


# %%
results, best = [], None
for lr, width in itertools.product([0.1, 0.01], [4, 6]):
    loss, net = trial(lr * random.uniform(1, 2), width)
    results.append((lr, width, loss))
    if best is None or loss < best[0]:
        best = loss, net
# %%
results, best

# %% optimizer_swapped_part_way
model = mlp()
loader = DataLoader(train_set, 32, shuffle=True)
opt = torch.optim.Adam(model[4].parameters())
sched = None
# %%
step = 0
for epoch in range(5):
    if epoch == 1:
        opt.add_param_group({"params": model[0].parameters(), "lr": 0.5})
    if epoch == 2:
        opt = torch.optim.SGD(model.parameters(), 0.1 / epoch, momentum=0.9)
        sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda done: 0.5**done)
    for x, y in loader:
        if step == 11:
            opt = torch.optim.Adagrad(model.parameters())
            sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda done: 0.9**done)
        learn(model, opt, x, y)
        step += 1
    if sched:
        sched.step()
# %%
model, opt, sched.get_last_lr()

# %% labels_from_an_earlier_model
model = mlp()
opt = torch.optim.Adam(model.parameters(), 0.05)
# %%
for epoch in range(4):
    if epoch % 2 == 0:
        with torch.no_grad():
            labels = model(X).argmax(1)
        loader = DataLoader(TensorDataset(X, labels), 32, shuffle=True)
        labels = None
    for x, y in loader:
        learn(model, opt, x, (y + 1) % 3)
# %%
model, opt

# %% sampling_by_losses_that_keep_changing
model = mlp()
opt = torch.optim.Adam(model.parameters())
hardness, config = torch.ones(96), {"size": 16}


def make_loader():
    return DataLoader(range(96), config["size"], sampler=torch.utils.data.WeightedRandomSampler(hardness, 64))


# %%
for epoch in range(3):
    for rows in make_loader():
        hardness[rows] = learn(model, opt, X[rows], Y[rows]) ** 4
        config["size"] += 1
    for rows in hardness.argsort(stable=True).split(48):
        hardness[rows] += learn(model, opt, X[rows], Y[rows])
# %%
model, hardness, config

# %% unseeded_split
own_train, own_val = random_split(TensorDataset(X, Y), [96, 32])
rows = np.random.permutation(128)[:40]
scale = float(torch.rand(1))
model = mlp()
opt = torch.optim.Adam(model.parameters())
# %%
extra = X[rows] * scale
scores = []
for epoch in range(2):
    for x, y in DataLoader(own_train, 24, shuffle=True):
        learn(model, opt, x + extra.mean(), y)
    scores.append([model(x).sum().item() for x, _ in DataLoader(own_val, 16)])
# %%
model, scores, list(own_val.indices)

# %% data_prepared_in_the_cell
# %%
X = X / 2
samples = []
for i in range(96):
    samples.append((X[i].repeat(40) + torch.randn(320), Y[i]))
layers = []
for width in (320, 6):
    layers.append(nn.Linear(width, 6))
    layers.append(nn.Tanh())
model = nn.Sequential(*layers, nn.LazyLinear(3))
model(samples[0][0])
model[0].register_forward_hook(lambda module, inputs, output: output * 2)
opt = torch.optim.Adam(model.parameters())
for epoch in range(2):
    for x, y in DataLoader(samples, 24, shuffle=True):
        learn(model, opt, x, y)
# %%
model, opt

# %% aliases_stay_aliases
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
model[2].weight = model[0].weight
model.register_buffer("seen", torch.zeros(()), persistent=False)
opt = torch.optim.SGD(model.parameters(), 0.1)
Row = collections.namedtuple("Row", "step loss")
# %%
log = {"rows": [], "tags": set()}
for step in range(8):
    loss = learn(model, opt, X, Y)
    model.seen += 1
    if step == 1:
        rows, not_a_copy = log["rows"], model.state_dict()
    if step >= 1:
        rows.append(Row(step, loss))
        log["tags"].add((step, "x"))
# %%
model, model.seen, [row.loss for row in log["rows"]], sorted(log["tags"]), not_a_copy, rows is log["rows"]

# %% files_written_along_the_way
model = mlp()
opt = torch.optim.Adam(model.parameters())
import pathlib, shutil


def start_output():
    shutil.rmtree("out", ignore_errors=True)
    os.makedirs("out")
    pathlib.Path("out/notes").write_text("start\n")
    return pathlib.Path("out")


# %%
out = start_output()
with open(out / "steps.csv", "w", newline="") as steps:
    writer = csv.writer(steps)
    writer.writerow(["epoch", "loss"])
    size = 16
    for epoch in range(3):
        torch.save(model.state_dict(), out / f"before_{epoch}.pt")
        with open(out / "notes", "a") as notes:
            print("epoch", epoch, file=notes)
        loader = DataLoader(train_set, size, shuffle=True)
        size += 16
        for x, y in loader:
            writer.writerow([epoch, learn(model, opt, x, y)])
# %%
(
    model,
    (out / "steps.csv").read_text(),
    (out / "notes").read_text(),
    [torch.load(out / f"before_{e}.pt", weights_only=True) for e in range(3)],
)

# %% table_of_results
import pandas as pd

model = mlp()
opt = torch.optim.Adam(model.parameters())
# %%
table = pd.DataFrame({"loss": [1.0], "note": ["start"]})
for step in range(6):
    table.loc[len(table)] = [learn(model, opt, X, Y), f"step {step}"]
# %%
model, table.to_csv()

# %% hooks_that_keep_state_and_are_removed
model = mlp()
opt = torch.optim.Adam(model.parameters())
seen, calls = [], {"count": 0}
model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.mean().item()))


def nudge(grad, steps=[0]):  # noqa: B006
    calls["count"] += 1
    steps[0] += 2
    return grad + 0.01 * calls["count"] + 0.001 * steps[0]


model[0].bias.register_hook(nudge)
frozen = model[4].weight.register_hook(lambda grad: grad * 0)
# %%
for epoch in range(3):
    if epoch == 1:
        frozen.remove()
    handles = [model[0].weight.register_hook(lambda grad: grad + 0.1)]
    for x, y in DataLoader(train_set, 32, shuffle=True):
        learn(model, opt, x, y)
    for handle in handles:
        handle.remove()
# %%
model, seen

# %% spectral_norm_and_pruning
from torch.nn.utils import prune

model = mlp()
nn.utils.spectral_norm(model[0])
opt = torch.optim.Adam(model.parameters())
# %%
for epoch in range(3):
    for x, y in DataLoader(train_set, 32, shuffle=True):
        learn(model, opt, x, y)
    prune.l1_unstructured(model[4], "weight", 0.2)
# %%
model, opt

# %% best_weights_in_a_temporary_folder
import tempfile

model = mlp()
opt = torch.optim.Adam(model.parameters())


def train_model():
    with tempfile.TemporaryDirectory() as folder:
        best = os.path.join(folder, "best.pt")
        torch.save(model.state_dict(), best)
        for epoch in range(3):
            for x, y in DataLoader(train_set, 32, shuffle=True):
                learn(model, opt, x, y)
            if epoch == 0:
                torch.save(model.state_dict(), best)
        model.load_state_dict(torch.load(best, weights_only=True))


# %%
train_model()
# %%
model, opt
