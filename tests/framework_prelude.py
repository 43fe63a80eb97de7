"""Run after `prelude` for the frameworks' cases."""


class Noisy(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, i):
        return X[i] + 0.05 * torch.randn(8), Y[i]


class Ticking(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        if self.training:
            tick()
        return self.net(x)


def lightning_parts(L):
    class Digits(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Ticking()

        def training_step(self, batch, _):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch, _):
            self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            opt = torch.optim.AdamW(self.parameters())
            return [opt], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 0.9**n), "interval": "step"}]

    class Counter(L.Callback):
        def __init__(self):
            self.means = []

        def on_train_epoch_end(self, trainer, model):
            self.means.append(trainer.callback_metrics["loss_epoch"].item())

    return Digits, Counter


def keras_model():
    global keras
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    class Model(keras.Sequential):
        def train_step(self, data):
            tick()
            return super().train_step(data)

    keras.utils.set_random_seed(SEED)
    layers = keras.layers
    model = Model(
        [keras.Input((8,)), layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(3)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(gradient_accumulation_steps=3), loss, metrics=["accuracy"])
    return model
