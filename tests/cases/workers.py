# %% workers_with_augmentation
class Noisy(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, i):
        return X[i] + 0.05 * torch.randn(8) + random.random(), Y[i]


model = mlp()
loader = DataLoader(Noisy(), 24, shuffle=True, num_workers=2)
opt = torch.optim.Adam(model.parameters())
# %%
for epoch in range(2):
    for x, y in loader:
        learn(model, opt, x, y)
# %%
model, opt


# %% persistent_workers
class Noisy(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, i):
        return X[i] + 0.05 * torch.randn(8), Y[i]


model = mlp()
loader = DataLoader(Noisy(), 16, shuffle=True, num_workers=2, persistent_workers=True)
val_loader = DataLoader(val_set, 16, num_workers=1, persistent_workers=True)
opt = torch.optim.Adam(model.parameters())
# %%
scores = []
for epoch in range(3):
    for x, y in loader:
        learn(model, opt, x, y)
    scores.append(sum(model(x).sum().item() for x, _ in val_loader))
# %%
model, opt, scores


# %% workers_behind_a_sampler_that_draws_as_it_goes
class Episodes:
    def __iter__(self):
        for _ in range(8):
            yield random.sample(range(96), 12)


model = mlp()
loader = DataLoader(train_set, batch_sampler=Episodes(), num_workers=1)
opt = torch.optim.Adam(model.parameters())
# %%
for x, y in loader:
    learn(model, opt, x * random.random(), y)
# %%
model, opt
