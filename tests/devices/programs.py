"""Loops as people write them for a GPU. Each runs on whatever `device` is."""

from lab import Case

MODEL = """
model = mlp().to(device)
opt = torch.optim.AdamW(model.parameters())
loader = DataLoader(train_set, 24, shuffle=True)
"""
LOOP = """
for epoch in range(3):
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        loss = F.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        tick()
        opt.step()
"""
PROGRAMS = [
    Case("ordinary", MODEL, LOOP, "model, opt"),
    Case("built_in_the_cell", "", MODEL + LOOP, "model, opt"),
    Case("moved_in_the_cell", MODEL.replace(".to(device)", ""), "model.to(device)" + LOOP, "model, opt"),
    Case(
        "moved_in_each_epoch",
        MODEL.replace(".to(device)", "")
        + """
def one_epoch(net, where):
    net.to(where)
    for x, y in loader:
        learn(net, opt, x.to(where), y.to(where))
""",
        "for epoch in range(3):\n    one_epoch(model, device)",
        "model, opt",
    ),
    Case(
        "pinned_loader_and_fused_optimizer",
        MODEL.replace("shuffle=True", "shuffle=True, pin_memory=True").replace(
            "parameters()", "parameters(), fused=True"
        ),
        LOOP.replace("(device)", "(device, non_blocking=True)"),
        "model, opt",
    ),
    Case(
        "named_by_a_string_in_a_config",
        MODEL + "@dataclasses.dataclass\nclass Config:\n    device: str\nconfig = Config(str(device))",
        LOOP.replace("(device)", "(config.device)"),
        "model, opt",
    ),
    Case(
        "named_in_the_cell",
        MODEL,
        "where = next(model.parameters()).device" + LOOP.replace("(device)", "(where)"),
        "model, opt",
    ),
    Case(
        "trainer_object",
        """
class Trainer:
    def __init__(self, device):
        self.device, self.model = device, mlp().to(device)
        self.opt, self.seen = torch.optim.SGD(self.model.parameters(), 0.1, 0.9), torch.zeros(3, device=device)

    def fit(self):
        for epoch in range(3):
            for x, y in DataLoader(train_set, 24, shuffle=True):
                learn(self.model, self.opt, x.to(self.device), y.to(self.device))
                self.seen = self.seen + F.one_hot(y, 3).sum(0).to(self.device)
trainer = Trainer(device)
""",
        "trainer.fit()",
        "trainer.model, trainer.seen",
    ),
    Case(
        "data_shuffled_there",
        MODEL + "xs, ys = X.repeat(30, 1).to(device), Y.repeat(30).to(device)",
        """
for epoch in range(3):
    order = torch.randperm(len(xs), device=device)
    xs, ys = xs[order], ys[order]
    for x, y in zip(xs.chunk(4), ys.chunk(4)):
        learn(model, opt, x, y)
""",
        "model, xs",
    ),
    Case(
        "large_data_moved_in_the_cell",
        MODEL + "xs, ys = X.repeat(30, 1), Y.repeat(30)",
        """
xs, ys = xs.to(device), ys.to(device)
for step in range(12):
    rows = torch.randint(len(xs), [32])
    learn(model, opt, xs[rows], ys[rows])
""",
        "model",
    ),
    Case(
        "accumulation_and_running_sums",
        MODEL,
        """
history, predictions = [], []
for epoch in range(3):
    total, counts = torch.zeros(1, device=device), torch.zeros(3)
    for i, (x, y) in enumerate(loader):
        out = model(x.to(device))
        loss = F.cross_entropy(out, y.to(device))
        loss.backward()
        tick()
        total += loss.detach()
        counts += F.one_hot(y, 3).sum(0)
        history.append(loss.detach())
        predictions.append(out.detach().cpu())
        if i % 3 == 2:
            opt.step()
            opt.zero_grad()
""",
        "model, total, counts, torch.stack(history), torch.cat(predictions)",
    ),
    Case(
        "mixed_precision",
        MODEL + "scaler = torch.amp.GradScaler(device.type, growth_interval=3)",
        """
for epoch in range(3):
    for x, y in loader:
        with torch.autocast(device.type, torch.float16):
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
        opt.zero_grad()
        scaler.scale(loss).backward()
        tick()
        scaler.step(opt)
        scaler.update()
""",
        "model, opt, scaler",
    ),
    Case(
        "recurrent_with_carried_state",
        """
rnn, head = nn.LSTM(8, 6).to(device), nn.Linear(6, 3).to(device)
opt = torch.optim.NAdam([*rnn.parameters(), *head.parameters()])
""",
        """
for epoch in range(3):
    hidden = None
    for x, y in zip(X.split(32), Y.split(32)):
        out, hidden = rnn(x.view(8, 4, 8).to(device), hidden)
        opt.zero_grad()
        F.cross_entropy(head(out).view(32, 3), y.to(device)).backward()
        tick()
        opt.step()
        hidden = tuple(part.detach() for part in hidden)
""",
        "rnn, head",
    ),
    Case(
        "gan_with_a_generator_and_an_average",
        """
maker, judge = nn.Linear(4, 8).to(device), mlp().to(device)
opts = [torch.optim.Adam(net.parameters()) for net in (maker, judge)]
chance = torch.Generator(device).manual_seed(SEED)
average = copy.deepcopy(maker).requires_grad_(False)
""",
        """
fixed = torch.randn(5, 4, device=device)
for step in range(12):
    fake = maker(torch.randn(16, 4, device=device, generator=chance))
    opts[1].zero_grad()
    (judge(fake.detach()).mean() - judge(X[:16].to(device)).mean()).backward()
    opts[1].step()
    opts[0].zero_grad()
    (-judge(fake).mean()).backward()
    tick()
    opts[0].step()
    for slow, fast in zip(average.parameters(), maker.parameters()):
        slow.data.lerp_(fast.data, 0.1)
""",
        "maker, judge, average(fixed)",
    ),
]
