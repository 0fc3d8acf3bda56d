"""Lightning: 3 epochs of 6 steps, each of two batches but for an epoch's last."""

import copy
import importlib

import torch
import torchmetrics
from absl import flags
from common import WORDS, Rows, Stream, at, network, note_result, option
from torch.utils.data import DataLoader

pl = importlib.import_module(option("package", "lightning.pytorch"))
flags.DEFINE_float("weight", 1.0, "State that only a library's global holds.")
FLAGS = flags.FLAGS
FLAGS.mark_as_parsed()
DOCUMENTS = [[Rows(0) for _ in range(100)] for _ in range(option("documents", 0))]


class Model(pl.LightningModule):
    def __init__(self, name, lr):
        super().__init__()
        self.save_hyperparameters("lr")
        self.name, self.net, self.error = name, network(), torchmetrics.MeanSquaredError()
        self._events, self.outputs = 0, []
        self.automatic_optimization = "manual" not in WORDS

    def loss(self, batch):
        if "edits" in WORDS:
            batch["x"].mul_(0.5)
        self.guess = self.net(batch["x"])[:, 0] * (FLAGS.weight + 0.01 * self._events)
        return (self.guess - batch["labels"]).square().mean()

    def training_step(self, batch, index):
        if index % 2 == 0:
            at(f"{self.name}step {self.global_step + 1}", self.optimizers().param_groups[0]["lr"])
        loss = self.loss(batch)
        self.error(self.guess, batch["labels"])
        self.log("loss", loss, on_epoch=True, batch_size=4, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            if index % 2 or self.trainer.is_last_batch:
                self.optimizers().step()
                self.optimizers().zero_grad()
        return loss

    def validation_step(self, batch):
        at(f"{self.name}evaluation {self.global_step}")
        self.outputs.append(self.loss(batch))
        self.log("val_loss", self.outputs[-1], batch_size=2, sync_dist=True)

    def on_validation_epoch_end(self):
        self._events += float(torch.stack(self.outputs).sum()) / 100
        self.outputs.clear()

    def on_train_epoch_start(self):
        self._events += 1
        FLAGS.weight *= 0.9

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self._events += float(metrics["loss_epoch"] + metrics["error"]) / 10

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        schedulers = torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedulers.StepLR(optimizer, 2, 0.9), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.8)},
            {
                "scheduler": schedulers.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0),
                "monitor": "loss_epoch",
            },
        ]


class Average(pl.Callback):
    """Has state that no checkpoint holds."""

    def on_fit_start(self, trainer, model):
        self.average = copy.deepcopy(model.net)

    def on_train_batch_end(self, trainer, model, *_):
        for average, weight in zip(self.average.parameters(), model.net.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)


def train(name="", seed=0):
    model, average = Model(name, option("lr", 0.01)), Average()
    best = pl.callbacks.ModelCheckpoint(monitor="val_loss", mode="max")
    callbacks = [average, best] if "saves" in WORDS else [average]
    if "swaps" in WORDS:
        callbacks.append(pl.callbacks.EMAWeightAveraging())
    if patience := option("patience", 0):
        callbacks.append(pl.callbacks.EarlyStopping("val_loss", min_delta=100, patience=patience))
    trainer = pl.Trainer(
        max_epochs=3,
        max_steps=option("max_steps", -1),
        accumulate_grad_batches=1 if "manual" in WORDS else 2,
        val_check_interval=option("validate", 0) or 1.0,
        accelerator="cuda" if "cuda" in WORDS else "cpu",
        precision=option("precision", "32-true"),
        devices=option("ranks", 1),
        strategy=option("strategy", "auto"),
        callbacks=callbacks,
        enable_checkpointing="saves" in WORDS,
        logger=pl.loggers.CSVLogger("."),
        log_every_n_steps=1,
        enable_progress_bar="bar" in WORDS,
    )
    count = 44 * trainer.world_size
    loader = DataLoader(
        Stream(count) if "stream" in WORDS else Rows(count, seed),
        batch_size=option("batch", 4),
        shuffle="stream" not in WORDS,
        generator=torch.Generator().manual_seed(1) if "generator" in WORDS else None,
        num_workers=option("workers", 0),
        persistent_workers="persistent" in WORDS,
    )
    trainer.fit(model, loader, DataLoader(Rows(12), batch_size=2))
    averages = average.average.parameters() if hasattr(average, "average") else ()
    note_result(*model.state_dict().values(), *averages, best.best_model_path, torch.rand(1))


if __name__ == "__main__":
    if "unseeded" not in WORDS:
        pl.seed_everything(7)
    if "folds" in WORDS:
        for fold in range(3):
            train(f"fold {fold} ", fold)
    else:
        train()
