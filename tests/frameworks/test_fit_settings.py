"""A set inside each framework's own loop."""

import importlib.util
import re

import pytest
from conftest import require
from lab import HERE, Lab, assert_exact

from interruptible_kernel._control import runs
from interruptible_kernel._control.changes import parse_changes

pytestmark = pytest.mark.frameworks

# The loss has a gradient of 1 in the one weight, so each step of plain SGD moves it by the rate that it really used.
PRELUDE = (
    (HERE / "framework_prelude.py").read_text()
    + """
RATE, weights = {}, []
class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))
    def forward(self, x, labels=None):
        if self.training:
            weights.append(self.w.item())
            tick()
        return self.w * 1 if labels is None else dict(loss=self.w * 1)
"""
)
LIGHTNING = """
import lightning as L
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = Line()
    def training_step(self, batch, _):
        {}
        return self.line(batch[0])
    def configure_optimizers(self):
        opt = torch.optim.SGD(self.parameters(), RATE)
        return {}
model = Model()
trainer = L.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False)
"""
FASTAI = """
import functools
from fastai.callback.schedule import ParamScheduler
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader as FastLoader
from fastai.learner import Learner
from fastai.optimizer import SGD, OptimWrapper
dls = DataLoaders(FastLoader(list(train_set), bs=24), FastLoader(list(val_set), bs=32))
learn = Learner(dls, Line(), loss_func=lambda out, y: out, opt_func={})
"""
KERAS = """
os.environ["KERAS_BACKEND"] = "torch"
import keras
class Model(keras.Sequential):
    def train_step(self, data):
        weights.append(self.weights[0].value.item())
        tick()
        return super().train_step(data)
model = Model([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD({}), lambda y, out: out)
ones = np.ones((8, 1), "float32")
"""
TRANSFORMERS = """
from transformers import Trainer, TrainingArguments
settings = TrainingArguments(
    "out", num_train_epochs=2, per_device_train_batch_size=24, learning_rate=RATE, optim="sgd", max_grad_norm=0,
    use_cpu=True, report_to=[], remove_unused_columns=False, save_strategy="no",
)
collate = lambda rows: dict(zip(("x", "labels"), torch.utils.data.default_collate(rows)))
trainer = Trainer(Line(), settings, collate, train_set)
"""
ACCELERATE = """
from accelerate import Accelerator
model = Line()
opt = torch.optim.SGD(model.parameters(), RATE)
model, opt, sched = Accelerator(cpu=True).prepare(model, opt, torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 0.9**n))
"""
TRAINER_FIT, KERAS_FIT = "trainer.fit(model, DataLoader(train_set, 24))", "model.fit(ones, ones, 2, 2, verbose=0{})"
DECAY = "[opt], [dict(scheduler=torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 0.9**n), interval='step')]"
BY_HAND = "self.optimizers().param_groups[0]['lr'] = RATE * 0.9**self.global_step"
# The set-up, the cell, and the step whose rate the optimizer holds after three steps.
CASES = {
    "lightning": (LIGHTNING.format("pass", DECAY), TRAINER_FIT, 3),
    "lightning by hand": (LIGHTNING.format(BY_HAND, "opt"), TRAINER_FIT, 2),
    "transformers": (TRANSFORMERS, "trainer.train()", 3),
    "accelerate": (
        ACCELERATE,
        "for i in range(8):\n    opt.zero_grad(); model(X).backward(); opt.step(); sched.step()",
        3,
    ),
    "fastai": (FASTAI.format("SGD"), "learn.fit(2, RATE)", 3),
    "fastai scheduled": (FASTAI.format("SGD"), "learn.fit_one_cycle(2, RATE, moms=(0, 0, 0))", 3),
    "fastai wrapped": (
        FASTAI.format("functools.partial(OptimWrapper, opt=torch.optim.SGD)"),
        "learn.fit_one_cycle(2, RATE, moms=(0, 0, 0))",
        3,
    ),
    "keras": (KERAS.format("RATE"), KERAS_FIT.format(""), 3),
    "keras schedule": (KERAS.format("keras.optimizers.schedules.CosineDecay(RATE, 12)"), KERAS_FIT.format(""), 3),
    "keras callback": (
        KERAS.format("RATE"),
        KERAS_FIT.format(", callbacks=[keras.callbacks.LearningRateScheduler(lambda e: RATE / (1 + e))]"),
        3,
    ),
}


def lab_for(name, folder, rate=0.1):
    require(importlib.util.find_spec(name.split()[0]), name.split()[0])
    return Lab(folder, PRELUDE.replace("RATE, weights = {}", f"RATE, weights = {rate}"), CASES[name][0])


def asking(lab, text):
    lab.plan[3] = lambda: runs.current.session.save(changes=parse_changes(text))
    return lab


def rates(lab):
    return lab["-np.diff(weights)"].tolist()


@pytest.mark.parametrize("name", CASES)
def test_the_rest_of_the_fit_is_rescaled_and_resumes_exactly(name, tmp_path):
    _, cell, present = CASES[name]
    lab = lab_for(name, tmp_path / "plain")
    lab.run(cell)
    plain = rates(lab)
    lab, first, settings = asking(lab_for(name, tmp_path / "whole"), "lr=0.02"), {}, {}
    lab.plan[2] = lambda: first.update(runs.current.session._checkpointer.steering.tuner.settings())
    lab.plan[5] = lambda: settings.update(runs.current.session._checkpointer.steering.tuner.settings())
    assert lab.train(cell).control.warnings == []
    assert rates(lab) == pytest.approx(plain[:3] + [rate * 0.02 / plain[present] for rate in plain[3:]], rel=1e-3)
    assert (first["lr"], settings["lr"], settings.keys() - {"scheduler"}) == (0.1, 0.02, {"optimizer", "lr"})
    expected = lab["weights"]

    lab = lab_for(name, tmp_path)
    lab.train(cell, stop_at=3)
    line = {"resume": True, "changes": parse_changes("lr=0.02")}
    lab.train(cell, stop_at=2, **line)
    lab.train(cell, stop_at=1, **line)
    said = lab.said
    lab = lab_for(name, tmp_path)
    lab.train(cell, **line)
    assert_exact(lab)
    assert (lab["weights"], "overrid" in said + lab.said) == (expected, False), said + lab.said
    assert lab.train(cell, **line).control.warnings == []


@pytest.mark.parametrize("name", ["lightning", "transformers", "fastai", "fastai scheduled", "keras"])
def test_a_new_rate_in_the_set_up_is_named_and_a_start_takes_a_set(name, tmp_path):
    cell = CASES[name][1]
    lab = lab_for(name, tmp_path / "start")
    lab.train(cell, resume=True, stop_at=2, changes=parse_changes("lr=0.02"))
    assert rates(lab) == pytest.approx([0.02])
    lab_for(name, tmp_path).train(cell, stop_at=2)
    lab = lab_for(name, tmp_path, 0.05)
    lab.train(cell, resume=True)
    assert len(re.findall(r"`--set lr=\S+`", lab.said)) == 1, lab.said
    lab = lab_for(name, tmp_path, 0.07)
    assert "`RATE` was 0.1 and is now 0.07" in lab.train(cell, resume=True).control.warnings[-1]


@pytest.mark.parametrize("name", ["fastai", "keras"])
def test_weight_decay_survives_a_restart(name, tmp_path):
    cell = CASES[name][1]
    asking(lab_for(name, tmp_path), "wd=2").train(cell, stop_at=4)
    lab = lab_for(name, tmp_path)
    lab.train(cell, resume=True)
    assert_exact(lab)
    assert rates(lab)[2:] == pytest.approx([0.1] + [0.1 + 0.2 * weight for weight in lab["weights[3:-1]"]], rel=1e-4)
