"""Scripts that train through a framework and know nothing of guard, stopped and resumed.

The scripts are in frameworks/. CI runs one of each; `make test-soak` runs their variants.
"""

import os
import random
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.stepper import kill_everything
from support.waiting import wait_for

SCRIPTS = Path(__file__).parent / "frameworks"
STEPS = [f"step {number}" for number in range(1, 19)]
# Ultralytics needs a torchvision that was built for its torch, so it has a Python of its own.
ULTRALYTICS_PYTHON = os.environ.get("ULTRALYTICS_PYTHON")

in_ci, soak = pytest.mark.trainers, pytest.mark.soak


class Training:
    def __init__(self, project, command):
        self.project, self.command, self.said = project, command.split(), ""
        needed = {
            "keras": "keras",
            "trl": "trl",
            "lora": "peft",
            "=jax": "jax",
            "=tensorflow": "tensorflow",
        }
        for word, package in needed.items():
            if word in command and not find_spec(package):
                pytest.skip(f"needs {package}")
        if "ultralytics" in command and not ULTRALYTICS_PYTHON:
            pytest.skip("needs ULTRALYTICS_PYTHON, a Python that has ultralytics")
        if command.startswith("with_"):
            self.command.insert(
                0, ULTRALYTICS_PYTHON if "ultralytics" in command else sys.executable
            )
        shutil.copytree(SCRIPTS, project.path, dirs_exist_ok=True)

    def without_guard(self):
        """The result of the same command, run straight through."""
        folder = shutil.copytree(SCRIPTS, self.project.path.with_name("plain"))
        subprocess.run(
            self.command, cwd=folder, env=self.project.env, check=True, stdout=subprocess.DEVNULL
        )
        return (folder / "result.txt").read_text().split(), _steps(folder)

    def until(self, moment, *resume_arguments):
        """Start or resume the run, and return once it waits at that moment."""
        project, is_new = self.project, not self.project.runs_dir.exists()
        project.write(f"wait at {moment}")
        command = ("exec", "--", *self.command) if is_new else ("resume", *resume_arguments)
        with open(project.path / "said.txt", "a") as said:
            self._guard = project.start(*command, stderr=said, stdout=subprocess.DEVNULL)
        self.wait(moment)

    def wait(self, moment):
        waiting = self.project.path / "waiting"
        wait_for(lambda: waiting.exists() or self._guard.poll() is not None, timeout_s=200)
        assert self._guard.poll() is None, self.problems()
        wait_for(lambda: self.project.status().get("state") == "running")

    def release(self, moment):
        for name in (f"wait at {moment}", "waiting"):
            (self.project.path / name).unlink()

    def stop_at(self, moment, *resume_arguments):
        self.until(moment, *resume_arguments)
        self.project.guard("stop")
        self._guard.wait()
        self.release(moment)
        assert self.project.manifest()["snapshot"]["attempt"] == len(self.attempts()), (
            self.problems()
        )

    def snapshot_at(self, moment, then):
        """Take a snapshot that the run goes on from, and return once it waits at the next moment."""
        self.project.write(f"wait at {then}")
        self.until(moment)
        (self.project.path / "waiting").unlink()
        self.project.guard("snapshot")
        (self.project.path / f"wait at {moment}").unlink()
        self.wait(then)

    def finish(self, *arguments, expect=0):
        done = self.project.guard("resume", *arguments, expect=None)
        assert done.returncode == expect, done.stderr + self.problems()
        assert not (self.project.latest / "guard-errors.log").exists(), self.problems()
        return done.stderr

    def problems(self):
        files = (self.project.path / "said.txt", self.project.latest / "guard-errors.log")
        return "\n".join(file.read_text()[-5000:] for file in files if file.exists())

    def attempts(self):
        return self.project.manifest()["attempts"]

    def inexact_because(self):
        return [reason for attempt in self.attempts() for reason in attempt["inexact_because"]]

    def result(self):
        return (self.project.path / "result.txt").read_text().split(), _steps(self.project.path)

    def check_exact(self):
        assert self.inexact_because() == []
        assert [attempt["exact"] for attempt in self.attempts()[1:]] == [True] * (
            len(self.attempts()) - 1
        )
        assert self.result() == self.without_guard()


def _steps(folder):
    return [line for line in (folder / "moments.txt").read_text().splitlines() if "step" in line]


def seeded_step(seed, first, last):
    return f"step {random.Random(seed).randint(first, last)}"


@pytest.mark.parametrize(
    ("command", "moments", "settings", "metric"),
    [
        ("with_trainer.py", ["step 6", "evaluation 12"], {"learning_rate": 0.01}, "eval_loss"),
        ("with_lightning.py saves", ["step 6", "evaluation 12"], {"lr": 0.01}, "val_loss"),
        ("with_keras.py dataset", ["evaluation 12"], {"epochs": 3}, "val_mae"),
    ],
)
@in_ci
def test_a_run_that_is_stopped_again_and_again_ends_as_if_it_had_not_been(
    project, command, moments, settings, metric
):
    training = Training(project, command)
    for moment in moments:
        training.stop_at(moment)
    last = seeded_step(command, 15, 17)
    training.snapshot_at(seeded_step(command, 13, 14), then=last)
    project.guard("stop")
    training._guard.wait()
    training.release(last)
    training.finish()

    training.check_exact()
    assert training.result()[1] == STEPS
    manifest = project.manifest()
    assert [a["resumed_step"] for a in manifest["attempts"][-2:]] == [12, int(last.split()[1])]
    assert manifest["attempts"][-1]["last_step"] == 18


@soak
@pytest.mark.parametrize(
    ("command", "moments"),
    [
        ("with_trainer.py workers=2", "step 3, evaluation 8, step 12"),
        ("with_trainer.py evaluate=epoch saves best", "evaluation 6, step 12, evaluation 18"),
        ("with_trainer.py saves best max_steps=15", "step 4, evaluation 8, evaluation 15"),
        ("with_trainer.py evaluate=epoch max_steps=9", "step 8, evaluation 9"),
        ("with_trainer.py patience=2 schedule=reduce_lr_on_plateau", "step 5, evaluation 8"),
        ("with_trainer.py evaluate=epoch patience=1", "step 2, evaluation 12"),
        ("with_trainer.py stream max_steps=9", "step 2, evaluation 4"),
        ("torchrun --standalone --nproc-per-node 2 with_trainer.py", "step 3, evaluation 12"),
        ("with_trl.py", "step 3, evaluation 6, step 12"),
        ("with_trl.py lora", "step 3, evaluation 12"),
        ("with_lightning.py workers=2 bar package=pytorch_lightning", "step 3, step 9, step 18"),
        ("with_lightning.py generator edits validate=3", "evaluation 1, step 9, evaluation 13"),
        ("with_lightning.py manual", "step 2, evaluation 6, step 8"),
        ("with_lightning.py max_steps=8 saves", "step 7, step 8"),
        ("with_lightning.py patience", "step 8, evaluation 12"),
        ("with_lightning.py stream", "step 2, step 6, evaluation 12"),
        ("with_lightning.py swaps", "evaluation 6, step 9"),
        ("with_lightning.py ranks=2", "step 3, evaluation 6, step 12"),
        ("with_lightning.py ranks=2 strategy=ddp_spawn", "step 3, evaluation 12"),
        ("with_keras.py best", "step 3, step 6, evaluation 12, step 18"),
        ("with_keras.py dataset steps=6", "step 6, step 8, evaluation 12"),
        ("with_keras.py backend=jax", "step 3, step 6, evaluation 12"),
        ("with_keras.py backend=jax dataset", "evaluation 6, step 9"),
        ("with_ultralytics.py", "step 3, step 6, evaluation 12, step 15"),
        (
            "with_ultralytics.py nbs=8 warmup=0 model=yolo26n.yaml",
            "evaluation 6, step 9, evaluation 18",
        ),
    ],
)
def test_a_variant_resumes_exactly(project, command, moments):
    training = Training(project, command)
    for moment in moments.split(", "):
        training.stop_at(moment)
    training.finish()
    training.check_exact()


@soak
@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("with_trainer.py workers=1 persistent", "persistent workers"),
        ("with_trainer.py opaque", "cannot restore `Schedule.cycle`"),
        ("with_trainer.py stream max_steps=18", "loses count of the passes"),
        ("with_lightning.py workers=1 persistent", "persistent workers"),
        ("with_lightning.py unrepeatable", "did not give the same batches"),
        ("with_keras.py endless", "goes on from an earlier epoch"),
        ("with_keras.py backend=tensorflow", "could not check"),
    ],
)
def test_state_that_is_out_of_reach_is_named(project, command, reason):
    training = Training(project, command)
    training.stop_at("step 9")
    training.finish()
    assert training.attempts()[-1]["exact"] is False
    assert reason in " ".join(training.inexact_because())
    assert training.result()[1] == STEPS


@pytest.mark.parametrize(
    "script",
    [pytest.param("with_lightning.py", marks=in_ci), pytest.param("with_trainer.py", marks=soak)],
)
def test_a_snapshot_goes_only_to_the_fold_that_made_it(project, script):
    training = Training(project, f"{script} folds")
    training.stop_at("fold 1 step 9")
    said = training.finish()

    assert "runs again from its start" in said
    assert training.attempts()[-1]["exact"] is True
    (results, steps), (plain_results, plain_steps) = training.result(), training.without_guard()
    assert results[-3:] == plain_results
    assert [step for step in steps if "fold 0" not in step] == plain_steps[18:]


@soak
@pytest.mark.parametrize(
    ("command", "step"),
    [
        ("with_trainer.py saves", 8),
        ("with_trainer.py saves folds", 8),
        ("with_lightning.py saves", 6),
        ("with_keras.py saves", 6),
        ("with_ultralytics.py", 6),
    ],
)
def test_with_no_snapshot_the_scripts_own_checkpoint_is_loaded(project, command, step):
    training = Training(project, command)
    moment = "fold 0 step 10" if "folds" in command else "step 10"
    training.until(moment)
    wait_for(lambda: any(c["state"] == "intact" for c in project.manifest()["checkpoints"]))
    wait_for(lambda: project.manifest()["checkpoints"][-1]["step"] in (None, step))
    kill_everything(project)
    training.release(moment)
    training.finish()

    attempt = training.attempts()[-1]
    assert (attempt["resumed_step"], attempt["exact"], attempt["last_step"]) == (step, False, 18)
    assert len(training.result()[1]) == 10 + (54 if "folds" in command else 18) - step
