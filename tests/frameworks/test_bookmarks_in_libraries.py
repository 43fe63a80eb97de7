"""A resume goes straight to its batch in the frameworks' fits, torchdata's loader and Hugging Face's streams."""

import importlib.util

import pytest
from conftest import require
from lab import Lab
from loading import EPOCHS, SETUP, loaded_again

from interruptible_kernel._data.bookmarks import keeper

pytestmark = pytest.mark.frameworks
PARTS = """
DataLoader = torch.utils.data.DataLoader
Rows.size = 384
class Net(nn.Linear):
    def forward(self, x, labels=None):
        tick()
        return {"loss": F.cross_entropy(super().forward(x), labels)}
"""
STREAM = """
import datasets, json
datasets.config.HF_HUB_OFFLINE = datasets.config.HF_DATASETS_OFFLINE = True
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
for shard in range(2):
    with open(f"{shard}.jsonl", "w") as file:
        file.writelines(json.dumps({"row": row + shard}) + "\\n" for row in range(240))
def prepare(example):
    count()
    return {"x": X[example["row"] % 128].tolist(), "y": example["row"] % 3}
def collate(rows):
    return np.float32([row["x"] for row in rows]), np.array([row["y"] for row in rows])
files = ["0.jsonl", "1.jsonl"]
data = datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir="cache")
"""
STATEFUL = "from torchdata.stateful_dataloader import StatefulDataLoader\n"
CASES = {
    "lightning": (
        PARTS
        + """
import lightning as L
class Module(L.LightningModule):
    def training_step(self, batch, _):
        return self.net(*batch)["loss"]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
model = Module()
model.net = Net(8, 3)
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = L.Trainer(max_epochs=2, accelerator="cpu", **quiet)
loader = DataLoader(Rows(), 16, shuffle=True, num_workers=1, persistent_workers=True)
""",
        "trainer.fit(model, loader)",
        45,
    ),
    "transformers": (
        PARTS
        + """
from transformers import Trainer, TrainingArguments
settings = TrainingArguments(
    "out", num_train_epochs=1, use_cpu=True, dataloader_num_workers=1, report_to=[], remove_unused_columns=False,
    save_strategy="no",
)
model = Net(8, 3)
collate = lambda rows: dict(zip(("x", "labels"), torch.utils.data.default_collate(rows)))
trainer = Trainer(model, settings, collate, Rows())
""",
        "trainer.train()",
        44,
    ),
    "keras": (
        PARTS
        + """
os.environ["KERAS_BACKEND"] = "torch"
import keras
class Model(keras.Sequential):
    def train_step(self, data):
        tick()
        return super().train_step(data)
model = Model([keras.Input((8,)), keras.layers.Dense(3, kernel_initializer="zeros")])
model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
loader = DataLoader(Rows(), 8, shuffle=True, num_workers=1)
""",
        "model.fit(loader, shuffle=False, verbose=0)",
        44,
    ),
    "torchdata with persistent workers": (
        STATEFUL + "loader = StatefulDataLoader(Rows(), 16, True, num_workers=2, persistent_workers=True, "
        "collate_fn=as_arrays)",
        EPOCHS.format(2),
        57,
    ),
    "torchdata without workers": (STATEFUL + "loader = StatefulDataLoader(Rows(), 16, True)", EPOCHS.format(2), 27),
    "datasets with workers": (
        STREAM
        + "loader = DataLoader(data.map(prepare), 8, num_workers=2, persistent_workers=True, collate_fn=collate)",
        EPOCHS.format(2),
        56,
    ),
    "datasets without workers": (
        STREAM + "loader = DataLoader(data.map(prepare), 8, collate_fn=collate)",
        EPOCHS.format(2),
        56,
        2,
    ),
}


@pytest.fixture(autouse=True)
def _a_bookmark_whenever_there_can_be_one(monkeypatch):
    monkeypatch.setattr(keeper, "PATIENCE", 0)


@pytest.mark.parametrize("name", CASES)
def test_a_resume_skips_most_batches(name, tmp_path):
    require(importlib.util.find_spec(package := name.split()[0]), package)
    setup, cell, *stops = CASES[name]
    Lab("warm-up", SETUP + setup)  # a first import may draw random numbers
    assert max(loaded_again(tmp_path, setup, cell, *stops, result="list(model.parameters())")) < 0.5


def test_a_stream_whose_state_dict_loses_its_shuffle_buffer_is_read_again(tmp_path):
    require(importlib.util.find_spec("datasets"), "datasets")
    setup = STREAM + "data = data.shuffle(seed=0, buffer_size=20).map(prepare)\n"
    setup += STATEFUL + "loader = StatefulDataLoader(data, 16, num_workers=1, collate_fn=collate)"
    assert min(loaded_again(tmp_path, setup, EPOCHS.format(1), 25)) > 0.85
