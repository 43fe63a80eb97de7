# %% fastai_fine_tune_with_accumulation_and_workers
from fastai.callback.all import EarlyStoppingCallback, GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader as FastLoader
from fastai.learner import Learner
from fastai.metrics import accuracy


def train(model):
    dls = DataLoaders(FastLoader(Noisy(), bs=24, shuffle=True, num_workers=1), FastLoader(list(val_set), bs=16))
    groups = lambda m: [list(m.net[:2].parameters()), list(m.net[2:].parameters())]  # noqa: E731
    callbacks = [GradientAccumulation(72), EarlyStoppingCallback(patience=2, min_delta=9)]
    learn = Learner(dls, model, loss_func=F.cross_entropy, splitter=groups, metrics=accuracy, cbs=callbacks)
    learn.fine_tune(5, 1e-2)
    return [list(row) for row in learn.recorder.values], learn.recorder.lrs


model = Ticking()
# %%
recorded = train(model)
# %%
model, recorded

# %% fastai_folds
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader as FastLoader
from fastai.learner import Learner

# %%
models = []
for fold in range(2):
    dls = DataLoaders(FastLoader(list(train_set)[fold:], bs=48, shuffle=True), FastLoader(list(val_set), bs=16))
    learn = Learner(dls, Ticking(), loss_func=F.cross_entropy)
    learn.fit(1, 0.01)
    learn.fit(2, 0.02)
    models.append(learn.model)
# %%
models

# %% lightning_with_validation_accumulation_and_workers
import lightning as L

Digits, Counter = lightning_parts(L)
model, counter = Digits(), Counter()
accumulation = L.pytorch.callbacks.GradientAccumulationScheduler({0: 3, 2: 2})
stopper = L.pytorch.callbacks.EarlyStopping("val_loss", patience=2, min_delta=9)
trainer = L.Trainer(max_epochs=5, accelerator="cpu", callbacks=[stopper, counter, accumulation], logger=False)
loader = DataLoader(Noisy(), 24, shuffle=True, num_workers=1, persistent_workers=True)
# %%
trainer.fit(model, loader, DataLoader(val_set, 16))
# %%
model, trainer.global_step, trainer.current_epoch, counter.means

# %% lightning_under_its_old_name_built_in_the_cell
# %%
import pytorch_lightning as pl

Digits, Counter = lightning_parts(pl)
model = Digits()
for epochs in (1, 2):
    settings = {"val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1, "enable_checkpointing": False}
    trainer = pl.Trainer(max_epochs=epochs, accelerator="cpu", **settings)
    trainer.fit(model, DataLoader(Noisy(), 32, shuffle=True), DataLoader(val_set, 16))
# %%
model, trainer.global_step

# %% transformers_with_evaluation_accumulation_and_workers
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments


class Model(Ticking):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(super().forward(x), labels)}


model = Model()
settings = TrainingArguments(
    "out",
    num_train_epochs=5,
    per_device_train_batch_size=20,
    gradient_accumulation_steps=2,
    use_cpu=True,
    logging_steps=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    dataloader_num_workers=1,
    report_to=[],
    remove_unused_columns=False,
    enable_jit_checkpoint=True,
)
collate = lambda rows: dict(zip(("x", "labels"), torch.utils.data.default_collate(rows)))  # noqa: E731
trainer = Trainer(model, settings, collate, Noisy(), val_set, callbacks=[EarlyStoppingCallback(2, 9)])
# %%
output = trainer.train()
with open("published", "a") as file:
    file.write("once")
# %%
model, open("published").read(), output.training_loss, [row.get("loss") for row in trainer.state.log_history]

# %% keras_with_validation_accumulation_and_callbacks
model = keras_model()
# %%
stopper = keras.callbacks.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True)
first = model.fit(X.numpy(), Y.numpy(), batch_size=24, epochs=5, validation_split=0.25, callbacks=[stopper], verbose=0)
second = model.fit(DataLoader(Noisy(), 32, shuffle=True, num_workers=1), epochs=2, shuffle=False)
# %%
model.get_weights(), first.history, second.history

# %% accelerate_with_accumulation_and_workers
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
model = Ticking()
opt = torch.optim.Adam(model.parameters())
loaders = DataLoader(Noisy(), 24, shuffle=True, num_workers=1), DataLoader(val_set, 16)
model, opt, sched, loader, val_loader = accelerator.prepare(
    model, opt, torch.optim.lr_scheduler.StepLR(opt, 1, 0.5), *loaders
)
# %%
scores = []
for epoch in range(3):
    model.train()
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            opt.step()
            sched.step()
            opt.zero_grad()
    model.eval()
    with torch.no_grad():
        scores.append([accelerator.gather_for_metrics(model(x)).sum().item() for x, _ in val_loader])
# %%
model, opt, scores
