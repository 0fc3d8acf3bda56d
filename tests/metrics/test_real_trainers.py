import json

import pytest

pytestmark = pytest.mark.trainers


def values(project, name):
    return [(line["step"], line[name]) for line in project.record("metrics.jsonl") if name in line]


@pytest.mark.parametrize(("logger", "name"), [("none", "loss"), ("tensorboard", "train/loss")])
def test_hugging_faces_trainer_gives_one_series(project, logger, name):
    project.write(
        "train.py",
        f"""
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        config = GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        data = [dict(input_ids=row, labels=row) for row in torch.randint(20, (64, 8))]
        arguments = TrainingArguments(
            "out", max_steps=12, logging_steps=2, save_steps=4, eval_strategy="steps",
            eval_steps=4, report_to="{logger}", use_cpu=True,
        )
        Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data).train()
        """,
    )
    project.guard("exec", "train.py")
    state = json.loads((project.path / "out/checkpoint-12/trainer_state.json").read_text())
    logged = [(e["step"], pytest.approx(e["loss"])) for e in state["log_history"] if "loss" in e]
    assert values(project, name) == logged
    losses = [key for key in project.record("metrics.json") if "loss" in key]
    assert len(losses) == 3  # of training, of evaluation, and the mean at the end
    best = min((e for e in state["log_history"] if "eval_loss" in e), key=lambda e: e["eval_loss"])
    said = project.guard("store", "checkout", "@best", "--to", "best").stderr
    assert f"the best is out/checkpoint-{best['step']} " in said


def test_lightning_with_two_loggers_and_a_bar_gives_one_series(project):
    project.write(
        "train.py",
        """
        import lightning, torch
        from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch):
                loss = self.layer(batch).square().mean() / 1000 + 0.0006  # the bar shows 0.001
                self.log("train_loss", loss, prog_bar=True)
                return loss
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        loggers = [CSVLogger("logs"), TensorBoardLogger("boards")]
        trainer = lightning.Trainer(max_epochs=2, log_every_n_steps=1, logger=loggers)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(5, 2)))
        """,
    )
    project.guard("exec", "train.py")
    assert [step for step, _ in values(project, "train_loss")] == list(range(10))
    assert set(project.record("metrics.json")) == {"step", "epoch", "train_loss"}
