# %% epochs_with_validation
model = mlp()
loader, val_loader = DataLoader(train_set, 16, shuffle=True), DataLoader(val_set, 8)
opt = torch.optim.AdamW(model.parameters(), 1e-3)
sched = torch.optim.lr_scheduler.OneCycleLR(opt, 1e-2, total_steps=3 * len(loader))
history = collections.defaultdict(list)
# %%
best_acc, recent = 0.0, collections.deque(maxlen=4)
for epoch in range(3):
    model.train()
    running = 0.0
    for x, y in loader:
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        tick()
        opt.step()
        sched.step()
        running += loss
        recent.append(np.float32(loss.item()))
    history["loss"].append(running.item() / len(loader))
    model.eval()
    right = 0
    with torch.no_grad():
        for x, y in val_loader:
            right += (model(x).argmax(1) == y).sum().item()
            tick()
    history["acc"].append(right / len(val_set))
    if history["acc"][-1] > best_acc:
        best_acc, best = history["acc"][-1], copy.deepcopy(model.state_dict())
model.load_state_dict(best)
# %%
model, opt, history, best_acc, best, recent

# %% accumulation_across_epochs
model = mlp()
loader = DataLoader(train_set, 20, shuffle=True)
opt = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("cpu", growth_interval=2)
# %%
for epoch in range(3):
    for i, (x, y) in enumerate(loader):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x), y) / 3
        scaler.scale(loss).backward()
        tick()
        if (i + 1) % 3 == 0:
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
# %%
model, opt, scaler

# %% losses_summed_before_one_backward
model = mlp()
loader = DataLoader(train_set, 16, shuffle=True)
opt = torch.optim.SGD(model.parameters(), 0.1)
# %%
for epoch in range(2):
    total = 0
    for i, (x, y) in enumerate(loader):
        total = total + F.cross_entropy(model(x), y)
        tick()
        if i % 3 == 2:
            opt.zero_grad()
            total.backward()
            opt.step()
            total = 0
# %%
model

# %% bare_tensors_updated_by_hand
params = [torch.randn(8, 6) * 0.1, torch.zeros(6), torch.randn(6, 3) * 0.1]
for p in params:
    p.requires_grad_()
curve = []
# %%
for epoch in range(3):
    order = torch.randperm(96)
    for start in range(0, 96, 16):
        rows = order[start : start + 16]
        loss = F.cross_entropy(torch.tanh(X[rows] @ params[0] + params[1]) @ params[2], Y[rows])
        loss.backward()
        tick()
        with torch.no_grad():
            for p in params:
                p -= 0.1 * p.grad
                p.grad = None
        curve.append(loss.item())
# %%
params, curve

# %% no_autograd_at_all
weights = [np.random.randn(8), np.zeros(1)]
inputs, targets = X.numpy(), Y.numpy()
# %%
for epoch in range(3):
    for rows in np.random.permutation(96).reshape(-1, 16):
        error = inputs[rows] @ weights[0] + weights[1] - targets[rows]
        tick()
        for w, g in zip(weights, [error @ inputs[rows], error.sum()]):
            w -= 0.01 * g
# %%
weights

# %% while_with_micro_batches
model = mlp()
opt = torch.optim.AdamW(model.parameters())
rng = np.random.default_rng(SEED)


def get_batch():
    rows = torch.from_numpy(rng.integers(0, 96, 16))
    return X[rows] + 0.01 * random.random(), Y[rows]


@torch.no_grad()
def estimate():
    model.eval()
    losses = torch.zeros(3)
    for k in range(3):
        x, y = get_batch()
        losses[k] = F.cross_entropy(model(x), y)
        tick()
    model.train()
    return losses.mean()


# %%
step, seen = 0, []
x, y = get_batch()
while True:
    for group in opt.param_groups:
        group["lr"] = 3e-3 * (1 + math.cos(math.pi * step / 8))
    if step % 3 == 0:
        seen.append(estimate())
    for micro in range(2):
        loss = F.cross_entropy(model(x), y) / 2
        x, y = get_batch()
        loss.backward()
        tick()
    opt.step()
    opt.zero_grad(set_to_none=True)
    step += 1
    if step >= 8:
        break
# %%
model, opt, step, seen

# %% gan_with_a_critic_loop
G = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(0.2), nn.Linear(8, 8))
D = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.2), nn.Dropout(0.3), nn.Linear(8, 1))
opts = {"g": torch.optim.Adam(G.parameters(), 2e-3), "d": torch.optim.Adam(D.parameters(), 2e-3)}
loader = DataLoader(train_set, 24, shuffle=True)
fixed_noise = torch.randn(5, 4)


def train_gan(epochs):
    log = []
    for _ in range(epochs):
        for real, _label in loader:
            for _critic in range(2):
                loss_d = D(G(torch.randn(24, 4)).detach()).mean() - D(real).mean()
                opts["d"].zero_grad()
                loss_d.backward()
                opts["d"].step()
                tick()
            loss_g = -D(G(torch.randn(24, 4))).mean()
            opts["g"].zero_grad()
            loss_g.backward()
            opts["g"].step()
        log.append(G(fixed_noise).detach())
    return log


# %%
log = train_gan(2)
# %%
G, D, opts, log

# %% steps_drawn_with_next
model = mlp()
loader = DataLoader(train_set, 24, shuffle=True)
opt = torch.optim.Adam(model.parameters())


def forever(batches):
    while True:
        yield from batches


# %%
stream = forever(loader)
for step in range(14):
    x, y = next(stream)
    learn(model, opt, x, y)
# %%
model, opt

# %% iterator_made_again_when_it_runs_out
model = mlp()
loader = DataLoader(train_set, 24, shuffle=True)
opt = torch.optim.Adam(model.parameters())
# %%
batches, step = iter(loader), 0
while step < 14:
    try:
        x, y = next(batches)
    except StopIteration:
        batches = iter(loader)
        x, y = next(batches)
    learn(model, opt, x, y)
    step += 1
# %%
model, opt


# %% iterator_hidden_in_an_object
class Feeder:
    def __init__(self, loader):
        self.loader, self.batches = loader, iter(loader)

    def get(self):
        try:
            return next(self.batches)
        except StopIteration:
            self.batches = iter(self.loader)
            return next(self.batches)


model = mlp()
feeder = Feeder(DataLoader(train_set, 24, shuffle=True))
opt = torch.optim.Adam(model.parameters())
# %%
for step in range(14):
    learn(model, opt, *feeder.get())
# %%
model, opt


# %% stream_from_the_set_up_in_slices
def shuffled():
    while True:
        for rows in torch.randperm(96).split(24):
            yield X[rows] + 0.1 * torch.randn(24, 8) + np.random.rand(), Y[rows]


model, stream = mlp(), shuffled()
opt = torch.optim.Adam(model.parameters())
# %%
for epoch in range(12):
    for x, y in itertools.islice(stream, 3):
        learn(model, opt, x, y)
# %%
model, opt


# %% stream_of_unknown_length_with_a_shuffle_buffer
class Stream(IterableDataset):
    def __iter__(self):
        buffer = []
        for i in range(96):
            buffer.append(i)
            if len(buffer) > 10:
                row = buffer.pop(random.randrange(len(buffer)))
                yield X[row], Y[row]


model = mlp()
loader = DataLoader(Stream(), 12)
opt = torch.optim.Adam(model.parameters())
# %%
for epoch in range(2):
    for x, y in loader:
        learn(model, opt, x * random.uniform(0.9, 1.1), y)
# %%
model, opt

# %% two_loaders_zipped_and_cycled
from tqdm import tqdm

model = mlp()
long, short = DataLoader(train_set, 16, shuffle=True), DataLoader(val_set, 16, shuffle=True)
opt = torch.optim.Adam(model.parameters())
# %%
for epoch in tqdm(range(2)):
    bar = tqdm(enumerate(zip(long, itertools.cycle(short))), total=len(long))
    for i, ((x, y), (u, v)) in bar:
        bar.set_postfix(loss=learn(model, opt, torch.cat([x, u]) * (1 + i), torch.cat([y, v])))
# %%
model, opt


# %% augmentation_in_process
class Noisy(Dataset):
    def __init__(self):
        self.served = 0

    def __len__(self):
        return 96

    def __getitem__(self, i):
        self.served += 1
        return X[i] + 0.05 * torch.randn(8) + float(np.random.randn()) + random.random(), Y[i]


model = mlp()
loader = DataLoader(Noisy(), 12, shuffle=True, generator=torch.Generator().manual_seed(SEED))
opt = torch.optim.Adam(model.parameters())
# %%
for epoch in range(2):
    for x, y in loader:
        learn(model, opt, x, y)
# %%
model, opt, loader.dataset.served

# %% samples_shuffled_in_place
samples = [(X[i].repeat(40), Y[i]) for i in range(96)]
model = mlp()
opt = torch.optim.Adam(model.parameters())
# %%
for epoch in range(3):
    random.shuffle(samples)
    for start in range(0, 96, 24):
        x, y = map(torch.stack, zip(*samples[start : start + 24]))
        learn(model, opt, x[:, :8], y)
# %%
model, opt

# %% hidden_state_carried_between_chunks
rnn, head = nn.LSTM(8, 6), nn.Linear(6, 3)
opt = torch.optim.Adam([*rnn.parameters(), *head.parameters()])
# %%
for epoch in range(2):
    hidden = None
    for chunk, labels in zip(X.split(32), Y.split(32)):
        outputs = []
        for t in range(len(chunk)):
            out, hidden = rnn(chunk[t : t + 1], hidden)
            outputs.append(out)
        opt.zero_grad()
        F.cross_entropy(head(torch.cat(outputs)), labels).backward()
        tick()
        opt.step()
        hidden = tuple(h.detach() for h in hidden)
# %%
rnn, head, opt

# %% closure_optimizer_and_average
model = mlp()
average = {name: value.clone() for name, value in model.state_dict().items()}
opt = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
# %%
for step in range(6):

    def closure():
        opt.zero_grad()
        loss = F.cross_entropy(model(X), Y)
        loss.backward()
        return loss

    opt.step(closure)
    tick()
    with torch.no_grad():
        for name, value in model.state_dict().items():
            average[name] = 0.9 * average[name] + 0.1 * value
# %%
model, average

# %% one_loop_for_training_and_validation
model = mlp()
loaders = {"train": DataLoader(train_set, 24, shuffle=True), "val": DataLoader(val_set, 16)}
opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
# %%
sums = collections.Counter()
for epoch in range(2):
    for phase in ["train", "val"]:
        model.train(phase == "train")
        for x, y in loaders[phase]:
            opt.zero_grad()
            with torch.set_grad_enabled(phase == "train"):
                loss = F.cross_entropy(model(x), y)
                if phase == "train":
                    loss.backward()
                    opt.step()
            tick()
            sums[phase] += loss.item()
# %%
model, opt, sums


# %% generator_replaced_each_epoch
class Shuffler:
    def __init__(self):
        self.rng = random.Random(SEED)

    def __iter__(self):
        self.rng = random.Random(self.rng.random())
        yield from torch.tensor(self.rng.sample(range(96), 96)).split(32)


model, batches = mlp(), Shuffler()
opt = torch.optim.Adam(model.parameters())
# %%
for epoch in range(3):
    for rows in batches:
        learn(model, opt, X[rows], Y[rows])
# %%
model, opt

# %% batches drawn from sets, whose order follows from their history
model = mlp()
opt = torch.optim.Adam(model.parameters())
unlabelled, labelled, hard = set(range(96)), set(), {7, 15, 23, 64, 39}
unlabelled -= set(range(3, 90, 2))
# %%
for t in range(14):
    picked = [*random.sample(list(unlabelled), 2), unlabelled.pop()]
    unlabelled.difference_update(picked)
    labelled.update(picked)
    group = frozenset(labelled) if t % 5 == 0 else group
    rows = [*list(labelled)[:4], *list(group)[:2], *list(hard)[:2]]
    learn(model, opt, X[rows], Y[rows])
# %%
model, list(unlabelled), list(labelled), list(group)


# %% large_data_shuffled_in_each_epoch
model = mlp()
opt = torch.optim.SGD(model.parameters(), 0.1)
# %%
xs, ys = X.repeat(30, 1), Y.repeat(30)
for epoch in range(3):
    order = torch.randperm(len(xs))
    xs, ys = xs[order], ys[order]
    for x, y in zip(xs.chunk(2), ys.chunk(2)):
        learn(model, opt, x, y)
# %%
model

# %% frozen_by_a_loop_and_unfrozen_later
model = mlp()
# %%
for weight in model[0].parameters():
    weight.requires_grad = False
opt = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.1, 0.9)
for epoch in range(4):
    if epoch == 1:
        model[0].requires_grad_(True)
        opt.add_param_group({"params": model[0].parameters()})
    for x, y in DataLoader(train_set, 32):
        learn(model, opt, x, y)
# %%
model, opt
