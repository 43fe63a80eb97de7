# %% epoch_in_a_function
model = mlp()
loader, val_loader = DataLoader(train_set, 24, shuffle=True), DataLoader(val_set, 16)
opt = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda epoch: 0.7**epoch)


def train_epoch(net, batches, optimizer):
    net.train()
    total, seen = 0.0, 0
    for x, y in batches:
        total, seen = total + learn(net, optimizer, x, y), seen + len(x)
    return total / seen


@torch.no_grad()
def evaluate(net):
    net.eval()
    right = 0
    for x, y in val_loader:
        right += (net(x).argmax(1) == y).sum().item()
        tick()
    return right


# %%
rows, total = [], 0.0
for epoch in range(3):
    rows.append({"loss": train_epoch(model, loader, opt), "right": evaluate(model)})
    total += train_epoch(model, loader, opt)
    sched.step()
# %%
model, opt, rows, total


# %% everything_local_to_main
# %%
def main(epochs=3):
    net = mlp()
    net[2] = type("Swish", (nn.Module,), {"forward": lambda self, x: x * x.sigmoid()})()
    optimizer = torch.optim.RMSprop(net.parameters(), 1e-3)
    batches = DataLoader(train_set, 24, shuffle=True, generator=torch.Generator().manual_seed(7))
    count = 0

    def one_epoch():
        nonlocal count
        for x, y in batches:
            count += learn(net, optimizer, x, y)

    for epoch in range(epochs):
        one_epoch()
    return net, count


trained, count = main()
# %%
trained, count


# %% trainer_class_with_early_stopping
@dataclasses.dataclass
class Stopper:
    patience: int
    best: float = math.inf
    waited: int = 0

    def __call__(self, value):
        self.best, self.waited = (value, 0) if value < self.best - 0.2 else (self.best, self.waited + 1)
        return self.waited >= self.patience


class Base:
    def fit(self, epochs):
        for self.epoch in range(epochs):
            self.run_epoch()
            if self.stopper(self.losses[-1]):
                break


class Trainer(Base):
    def __init__(self):
        self.model, self.losses, self.stopper, self.__size = mlp(), [], Stopper(2), 16
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def run_epoch(self):
        self.loader = DataLoader(train_set, self.__size, shuffle=True)
        self.__size += 8
        for batch in self.loader:
            self.losses.append(learn(self.model, self.optimizer, *batch))

    def fit(self, epochs):
        super().fit(epochs)
        return self


# %%
trainer = Trainer()
trainer.fit(9)
# %%
trainer.model, trainer.losses, trainer.stopper, trainer.epoch

# %% comprehensions
model = mlp()
loader = DataLoader(train_set, 32, shuffle=True)
opt = torch.optim.Adam(model.parameters())


def epoch_loss():
    return sum(learn(model, opt, x, y) for x, y in loader) / len(loader)


# %%
first = [learn(model, opt, x, y) for _ in range(2) for x, y in loader if len(x)]
second = {epoch: epoch_loss() for epoch in range(3)}
# %%
model, opt, first, second

# %% variables_in_and_round_comprehensions
model = mlp()
loader = DataLoader(train_set, 32, shuffle=True)
opt = torch.optim.Adam(model.parameters())
seen = []


def fit():
    total = 0.0
    for epoch in range(2):
        x = random.random()
        seen.append(len(seen))
        losses = [(total := total + learn(model, opt, x, y)) for x, y in loader]
        seen.append((x, sum(seen for seen in losses), [2 * seen for seen in losses]))
    return total


# %%
total, y = 0.0, random.random()
first = [(total := total + learn(model, opt, x, y)) for x, y in loader]
second = fit()
# %%
model, opt, first, second, total, y, seen


# %% training_in_conditions_and_handlers
model = mlp()
loader = DataLoader(train_set, 32, shuffle=True)
opt = torch.optim.Adam(model.parameters())


def logged(function):
    def wrapper(*arguments):
        calls.append(len(calls))
        return function(*arguments)

    return wrapper


@logged
def one_epoch():
    for x, y in loader:
        last = learn(model, opt, x, y)
    return last


calls = []
# %%
rounds = 0
while one_epoch() > 0 and rounds < 1:
    rounds += 1
if one_epoch() < 0:
    rounds = -1
else:
    try:
        raise MemoryError
    except MemoryError:
        one_epoch()
    finally:
        rounds += 10
# %%
model, opt, rounds, calls

# %% globals_changed_by_functions
model = mlp()
opt = torch.optim.Adam(model.parameters())
global_step = 0


class Meter:
    count = 0


def take_step(x, y):
    global global_step
    global_step += 1
    Meter.count += 2
    opt.param_groups[0]["lr"] = 0.1 / global_step
    learn(model, opt, x, y)


# %%
for epoch in range(2):
    for x, y in DataLoader(train_set, 24, shuffle=True):
        take_step(x, y)
# %%
model, global_step, Meter.count


# %% object_with_its_own_state_dict
class Temperature:
    def __init__(self):
        self.ticker = itertools.count()
        self.value = 1.0

    def cool(self):
        self.value *= 0.9

    def state_dict(self):
        return {"value": np.float64(self.value)}

    def load_state_dict(self, state):
        self.value = float(state["value"])


model, temperature = mlp(), Temperature()
opt = torch.optim.Adam(model.parameters())
averaged = torch.optim.swa_utils.AveragedModel(model)
# %%
for step in range(8):
    learn(model, opt, X * temperature.value, Y)
    temperature.cool()
    averaged.update_parameters(model)
# %%
model, temperature, averaged
