"""Scripts that know nothing of guard, stopped and resumed."""

import json
import subprocess
import sys

import pytest

from guard.formats.inspect import find_tensors

from support.nvml import Cards
from support.project import ROOT
from support.resumable import contents
from support.trainers import good_steps, outcome
from support.waiting import wait_for

pytestmark = pytest.mark.trainers

# Each step is noted, and is slow for as long as the test needs time to stop the run.
STEP = """
    import os, sys, time

    def on_step(step):
        print(step, file=open("steps", "a"))
        time.sleep(0.5 * (step > 5 and os.path.exists("slow")))
"""
HUGGING_FACE = f"""{STEP}
    from transformers import (
        GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainerCallback, TrainingArguments,
    )

    class Steps(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            on_step(state.global_step + 1)

    parser = HfArgumentParser(TrainingArguments)
    if len(sys.argv) == 2:
        [args] = parser.parse_json_file(sys.argv[1])
    else:
        [args] = parser.parse_args_into_dataclasses()
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1))
    rows = [dict(input_ids=[1, 2], labels=[1, 2])] * 40
    trainer = Trainer(model, args, train_dataset=rows, callbacks=[Steps()])
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
"""
LIGHTNING = f"""{STEP}
    import argparse
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            on_step(self.global_step + 1)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    parser = argparse.ArgumentParser()
    parser.add_argument("--ckpt_path")
    args = parser.parse_args()
    logger = lightning.pytorch.loggers.CSVLogger(".")
    trainer = lightning.Trainer(max_steps=60, accelerator="cpu", logger=logger)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(5, 2)), ckpt_path=args.ckpt_path)
"""


def stop_and_resume(project, script, *arguments):
    """By the framework's recipe, and the script's own checkpoint."""
    project.write("slow")
    project.write("train.py", script)
    guard = project.start("exec", "--no-agent", "train.py", *arguments)
    wait_for(lambda: project.status() and good_steps(project), timeout_s=200)
    project.guard("stop")
    guard.wait()
    assert outcome(project) == ("interrupted", "user")
    saved = good_steps(project)[-1]
    for name in ("slow", "steps"):
        (project.path / name).unlink()
    project.guard("resume")
    assert (project.path / "steps").read_text().split() == [str(n) for n in range(saved + 1, 61)]
    assert outcome(project) == ("completed", None)
    assert good_steps(project)[-1] == 60


def test_a_hugging_face_trainer_is_stopped_resumed_and_branched(project):
    flags = "--max_steps 60 --save_steps 5 --logging_steps 5 --save_total_limit 2 --use_cpu"
    stop_and_resume(project, HUGGING_FACE, "--output_dir", "hf", *flags.split(), "--report_to=none")
    state = json.loads((project.path / "hf/checkpoint-60/trainer_state.json").read_text())
    assert [line["step"] for line in state["log_history"]] == list(range(5, 61, 5))

    before = contents(project.path / "hf")
    project.guard("branch", "@55", "--", "--max_steps", 65)
    assert good_steps(project) == [60, 65]
    assert (project.latest / "output/checkpoint-65").is_dir()
    assert contents(project.path / "hf") == before


def test_a_hugging_face_trainer_that_takes_one_json_file_is_resumed(project):
    settings = {"output_dir": "hf", "max_steps": 60, "save_steps": 5, "use_cpu": True}
    text = json.dumps(settings | {"report_to": "none"})
    file = project.write("args.json", text)
    stop_and_resume(project, HUGGING_FACE, "args.json")
    assert file.read_text() == text


def test_a_hugging_face_trainer_that_logs_nan_as_0_is_stopped_and_goes_back(project):
    poison = """
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 7 and os.path.exists("slow"):
                model.transformer.ln_f.weight.data[0] = float("nan")
"""
    project.write("slow")
    project.write(
        "train.py", HUGGING_FACE.replace("(TrainerCallback):", f"(TrainerCallback):{poison}")
    )
    flags = "--max_steps 100 --save_steps 5 --logging_steps 5 --use_cpu --report_to=none"
    project.guard(
        "exec", "--stop-on-nan", "train.py", "--output_dir=hf", *flags.split(), expect=124
    )
    assert "hf/checkpoint-10 (step 10): NaN" in project.manifest()["reason"]["message"]
    for name in ("slow", "steps"):
        (project.path / name).unlink()
    project.guard("resume")
    assert (project.path / "steps").read_text().split()[0] == "6"
    assert project.status()["checkpoint"]["finite"]


def test_a_lightning_trainer_is_stopped_and_resumed(project):
    stop_and_resume(project, LIGHTNING)


def tensor_bytes(path):
    data = path.read_bytes()
    with path.open("rb") as file:
        return {t.name: data[t.offset : t.offset + t.size_bytes] for t in find_tensors(file)}


def test_the_example_stopped_by_a_limit_ends_with_the_tensors_of_an_unbroken_run(project, tmp_path):
    cards, example = Cards(project, tmp_path), [ROOT / "examples/train.py", "--workers", "0"]
    guard = project.start("exec", *example, "--steps", 10**6, "--save-every", 10**6)
    log = project.runs_dir / "latest/output.log"
    wait_for(lambda: log.exists() and "loss=" in log.read_text(), timeout_s=200)
    cards.set(0, temperature=90)
    assert guard.wait() == 124
    cards.set(0, temperature=40)

    [stopped_at] = good_steps(project)
    steps = str(stopped_at + 70)  # into another epoch
    project.guard("resume", "--resume-args", f"--resume {{checkpoint}} --steps {steps}")
    unbroken = [sys.executable, *example, "--steps", steps, "--out", "unbroken"]
    subprocess.run(unbroken, cwd=project.path, env=project.env, check=True)
    ours, theirs = (
        tensor_bytes(project.path / f"{d}/step-{steps}.pt") for d in ("out", "unbroken")
    )
    assert len(ours) > 20
    assert ours == theirs
    assert log.read_text().count("step=50 ") == 1
