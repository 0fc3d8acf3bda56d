"""Hugging Face's Trainer: 3 epochs of 6 steps, each of two batches but for an epoch's last."""

import itertools

import torch
from common import WORDS, Rows, Stream, at, network, note_result, option
from transformers import (
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = network(), 1.0

    def forward(self, x, labels):
        return {"loss": (self.net(x)[:, 0] * self.scale - labels).square().mean()}


class Schedule(TrainerCallback):
    """Has state that no checkpoint holds, and that the weights depend on."""

    def __init__(self, name):
        self.name, self.events, self.losses, self.evaluated = name, 0, [], 0
        self.cycle = itertools.cycle([1, 2, 3]) if "opaque" in WORDS else None

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        at(f"{self.name}step {state.global_step + 1}", optimizer.param_groups[0]["lr"])
        model.scale = 1 + 0.01 * (self.events + sum(self.losses) + next(self.cycle or iter([0])))

    def on_prediction_step(self, args, state, control, **_):
        self.evaluated += 1
        at(f"{self.name}evaluation {state.global_step}")

    def on_evaluate(self, args, state, control, metrics, **_):
        self.losses.append(metrics["eval_loss"] / self.evaluated)

    def on_epoch_begin(self, args, state, control, **_):
        self.events += 1

    on_epoch_end = on_save = on_log = on_epoch_begin


def train(model, name="", seed=0):
    strategy = option("evaluate", "steps")
    args = TrainingArguments(
        output_dir="out",
        num_train_epochs=3,
        max_steps=option("max_steps", -1),
        per_device_train_batch_size=option("batch", 4),
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=option("lr", 0.01),
        lr_scheduler_type=option("schedule", "linear"),
        eval_strategy=strategy,
        eval_steps=4,
        eval_on_start=True,
        save_strategy=strategy if "saves" in WORDS else "no",
        save_steps=4,
        save_total_limit=1,
        load_best_model_at_end="best" in WORDS,
        metric_for_best_model="loss",
        logging_steps=5,
        dataloader_num_workers=option("workers", 0),
        dataloader_persistent_workers="persistent" in WORDS,
        use_cpu="cuda" not in WORDS,
        fp16="fp16" in WORDS,
        seed=7,
        report_to=[],
        disable_tqdm=True,
    )
    callbacks = [Schedule(name), EarlyStoppingCallback(option("patience", 99), 100.0)]
    count = 44 * args.world_size
    rows = Stream(count) if "stream" in WORDS else Rows(count, seed)
    trainer = Trainer(model, args, train_dataset=rows, eval_dataset=Rows(12), callbacks=callbacks)
    output = trainer.train()
    logged = [line.get("loss", line.get("eval_loss", 0)) for line in trainer.state.log_history]
    note_result(*model.state_dict().values(), logged, output.training_loss, torch.rand(1))


if "unseeded" not in WORDS:
    set_seed(7)
if "folds" in WORDS:
    for fold in range(3):
        train(Model(), f"fold {fold} ", fold)
else:
    train(Model())
