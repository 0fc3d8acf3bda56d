"""Scripts that train through a framework and know nothing of guard, stopped and resumed.

CI runs a few of each. `make test-soak` runs their variants, and more seeds.
"""

import random
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.stepper import kill_everything
from support.waiting import wait_for

SCRIPTS = Path(__file__).parent / "scripts"
STEPS = [f"step {number}" for number in range(1, 19)]

in_ci, soak = pytest.mark.trainers, pytest.mark.soak


class Training:
    """A moment is a place in a script, such as "step 3" or "evaluation 6"."""

    def __init__(self, project, command):
        self.project, self.command = project, command.split()
        for word, package in {"lora": "peft", "=jax": "jax", "=tensorflow": "tensorflow"}.items():
            if word in command and not find_spec(package):
                pytest.skip(f"needs {package}")
        if command.startswith("with_"):
            self.command.insert(0, sys.executable)
        shutil.copytree(SCRIPTS, project.path, dirs_exist_ok=True)

    def without_guard(self):
        """What `result` gives for the same command, run straight through."""
        folder = shutil.copytree(SCRIPTS, self.project.path.with_name("plain"))
        subprocess.run(self.command, cwd=folder, env=self.project.env, check=True)
        return self.result(folder)

    def result(self, folder=None):
        """The digests of its final state, and the steps that it took."""
        digests = ((folder or self.project.path) / "result.txt").read_text().split()
        return digests, [step for step, _ in self.rates(folder)]

    def rates(self, folder=None):
        lines = ((folder or self.project.path) / "moments.txt").read_text().splitlines()
        return [line.split(",") for line in lines if "step" in line]

    def until(self, moment):
        """Start or resume the run, and return once it waits at that moment."""
        project = self.project
        project.write(f"wait at {moment}")
        command = ("resume",) if project.runs_dir.exists() else ("exec", "--", *self.command)
        self._guard = project.start(*command)
        self.wait()

    def wait(self):
        waiting = self.project.path / "waiting"
        wait_for(lambda: waiting.exists() or self._guard.poll() is not None, timeout_s=200)
        assert self._guard.poll() is None
        waiting.unlink()
        self.project.wait_state("running")

    def release(self, moment):
        (self.project.path / f"wait at {moment}").unlink()

    def stop_at(self, moment, *, is_there=False):
        if not is_there:
            self.until(moment)
        self.project.guard("stop")
        self._guard.wait()
        self.release(moment)
        (self.project.path / "waiting").unlink(missing_ok=True)
        assert self.project.manifest()["snapshot"]["attempt"] == len(self.attempts())
        assert not (self.project.path / "result.txt").exists() or "folds" in self.command

    def finish(self, *arguments, expect=0):
        said = self.project.guard("resume", *arguments, expect=expect).stderr
        errors = self.project.latest / "guard-errors.log"
        assert not errors.exists(), errors.read_text()
        return said

    def attempts(self):
        return self.project.manifest()["attempts"]

    def inexact_because(self):
        return "; ".join(why for attempt in self.attempts() for why in attempt["inexact_because"])

    def check_exact(self):
        assert self.inexact_because() == ""
        assert all(attempt["exact"] for attempt in self.attempts()[1:])
        assert self.result() == self.without_guard()


def cases(in_ci_cases, soak_cases):
    marked = [(case, in_ci) for case in in_ci_cases] + [(case, soak) for case in soak_cases]
    return [pytest.param(*case, marks=mark) for case, mark in marked]


@in_ci
@pytest.mark.parametrize(
    ("command", "setting", "metric"),
    [
        ("with_trainer.py", ("learning_rate", 0.01), "eval_loss"),
        ("with_lightning.py saves", ("lr", 0.01), "val_loss"),
        ("with_keras.py dataset", ("epochs", 3), "val_mae"),
    ],
)
def test_a_run_that_is_stopped_three_times_ends_as_if_it_had_not_been(
    project, command, setting, metric
):
    training, steps = Training(project, command), random.Random(command)
    stopped_at = steps.randint(15, 17)
    training.stop_at("step 6")  # an epoch's last
    training.stop_at("evaluation 12")
    project.write(f"wait at step {stopped_at}")
    training.until("step 14")
    wait_for(lambda: project.status()["step"] == 13)
    project.guard("snapshot")
    training.wait()
    wait_for(lambda: project.status()["eta_s"])
    training.stop_at(f"step {stopped_at}", is_there=True)
    training.finish()

    training.check_exact()
    assert training.result()[1] == STEPS
    manifest = project.manifest()
    assert [attempt["resumed_step"] for attempt in manifest["attempts"][1:]] == [6, 12, stopped_at]
    assert manifest["attempts"][-1]["last_step"] == 18
    assert setting in manifest["config"].items()
    assert manifest["seed"] == 7
    assert metric in project.record("metrics.json")


@pytest.mark.parametrize(
    ("command", "moments"),
    cases(
        [("with_trl.py", "step 8")],
        [
            ("with_trainer.py workers=2", "step 3, evaluation 8, step 12"),
            ("with_trainer.py evaluate=epoch saves best", "evaluation 6, step 12, evaluation 18"),
            ("with_trainer.py saves best max_steps=15", "step 4, evaluation 8, evaluation 15"),
            ("with_trainer.py evaluate=epoch max_steps=9", "step 8, evaluation 9"),
            ("with_trainer.py patience=2 schedule=reduce_lr_on_plateau", "step 5, evaluation 8"),
            ("with_trainer.py evaluate=epoch patience=1", "step 2, evaluation 12"),
            ("with_trainer.py stream max_steps=9", "step 2, evaluation 4"),
            ("torchrun --standalone --nproc-per-node 2 with_trainer.py", "step 3, evaluation 12"),
            ("with_trl.py lora", "step 3, evaluation 12"),
            ("with_lightning.py workers=2 bar package=pytorch_lightning", "step 3, step 18"),
            ("with_lightning.py generator validate=3", "evaluation 1, step 9, evaluation 13"),
            ("with_lightning.py manual", "step 2, evaluation 6, step 8"),
            ("with_lightning.py max_steps=8 saves", "step 7, step 8"),
            ("with_lightning.py patience=1", "step 8, evaluation 12"),
            ("with_lightning.py stream", "step 2, step 6, evaluation 12"),
            ("with_lightning.py swaps", "evaluation 6, step 9"),
            ("with_lightning.py ranks=2", "step 3, evaluation 6, step 12"),
            ("with_lightning.py ranks=2 strategy=ddp_spawn", "step 3, evaluation 12"),
            ("with_keras.py best", "step 3, step 6, evaluation 12, step 18"),
            ("with_keras.py dataset steps=6", "step 6, step 8, evaluation 12"),
            ("with_keras.py backend=jax", "step 3, step 6, evaluation 12"),
            ("with_keras.py backend=jax dataset", "evaluation 6, step 9"),
        ],
    ),
)
def test_a_variant_resumes_exactly(project, command, moments):
    training = Training(project, command)
    for moment in moments.split(", "):
        training.stop_at(moment)
    training.finish()
    training.check_exact()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "command",
    [
        "with_trainer.py cuda workers=1",
        "with_trainer.py cuda fp16",
        "with_lightning.py cuda",
        "with_lightning.py cuda precision=16-mixed",
    ],
)
def test_a_run_on_a_gpu_resumes_exactly(project, command):
    test_a_variant_resumes_exactly(project, command, "step 3, evaluation 12")


@soak
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("command", ["with_trainer.py evaluate=epoch", "with_lightning.py"])
def test_a_run_that_is_stopped_at_two_random_moments_resumes_exactly(project, command, seed):
    choices = random.Random(f"{command} {seed}")
    training = Training(project, f"{command} workers={seed % 2} {choices.choice(['', 'saves'])}")
    moments = STEPS + [f"evaluation {step}" for step in (6, 12, 18)]
    first = choices.choice([moment for moment in moments if _number(moment) < 18])
    training.stop_at(first)
    training.stop_at(choices.choice([one for one in moments if _number(one) > _number(first)]))
    training.finish()
    training.check_exact()


def _number(moment):
    return int(moment.split()[1])


@pytest.mark.parametrize(
    ("command", "moment", "reason"),
    cases(
        [
            ("with_lightning.py unrepeatable", "step 9", "did not give the same batches"),
            ("with_ultralytics.py", "step 9", "Ultralytics' loader starts again"),
        ],
        [
            ("with_trainer.py workers=1 persistent", "step 9", "persistent workers"),
            ("with_trainer.py opaque", "step 9", "cannot restore `Schedule.cycle`"),
            ("with_trainer.py stream max_steps=18", "step 9", "only worked out from its step"),
            ("with_lightning.py workers=1 persistent", "step 9", "persistent workers"),
            ("with_lightning.py edits", "step 9", "could not check"),
            ("with_keras.py endless", "step 9", "goes on from an earlier epoch"),
            ("with_keras.py backend=tensorflow", "step 9", "could not check"),
            ("with_keras.py backend=tensorflow", "evaluation 6", "could not check"),
            ("with_ultralytics.py model=yolo26n.yaml", "evaluation 6", "loader starts again"),
            ("with_ultralytics.py", "step 18", "loader starts again"),
        ],
    ),
)
def test_a_run_with_state_out_of_reach_carries_on_and_says_so(project, command, moment, reason):
    training = Training(project, command)
    training.stop_at(moment)
    assert reason in training.finish()
    assert training.attempts()[-1]["exact"] is False
    assert training.result()[1] == STEPS


@soak
def test_keras_on_tensorflow_gets_its_optimizer_back(project):
    training = Training(project, "with_keras.py backend=tensorflow in_order")
    training.stop_at("step 9")
    training.finish()
    assert training.result() == training.without_guard()


@soak
def test_with_very_many_objects_a_snapshot_waits_for_the_evaluations_end(project):
    training = Training(project, "with_lightning.py documents=200")
    training.stop_at("evaluation 6")
    assert project.manifest()["snapshot"]["step"] == 7
    training.finish()
    training.check_exact()


@soak
def test_a_callbacks_changed_setting_is_not_put_back(project):
    training = Training(project, "with_lightning.py patience=1")  # it would end after step 12
    training.stop_at("step 8")
    training.finish("--", "patience=5")
    assert training.result()[1] == STEPS


@pytest.mark.parametrize(
    ("script",),
    cases(
        [("with_trainer.py",)],
        [("with_lightning.py",), ("with_keras.py",), ("with_ultralytics.py",)],
    ),
)
def test_a_changed_learning_rate_and_batch_size_are_not_put_back(project, script):
    training = Training(project, f"{script} warmup=0")
    training.stop_at("step 2")
    training.finish("--", "lr=0.0001", "batch=6" if "ultra" in script else "batch=8")

    rates = [float(rate) for _, rate in training.rates()]
    assert rates[1] > 0.005
    assert 0.00005 < rates[2] < 0.00011
    assert 4 < len(rates) < 12
    assert "its arguments have changed" in training.inexact_because()


@pytest.mark.parametrize(("script",), cases([("with_lightning.py",)], [("with_trainer.py",)]))
def test_a_snapshot_goes_only_to_the_fold_that_made_it(project, script):
    training = Training(project, f"{script} folds")
    training.stop_at("fold 1 step 9")
    assert "a finished training runs again" in training.finish()

    assert training.attempts()[-1]["exact"] is True
    (digests, steps), (plain_digests, plain_steps) = training.result(), training.without_guard()
    assert digests[-3:] == plain_digests
    assert [step for step in steps if "fold 0" not in step] == plain_steps[18:]


@soak
def test_a_script_whose_call_has_changed_is_refused_before_any_step(project):
    training = Training(project, "with_lightning.py")
    training.stop_at("step 3")
    script = project.path / "with_lightning.py"
    script.write_text(script.read_text().replace("        train()", "        train(seed=1)"))
    assert "the line that starts its training" in training.finish(expect=125)
    assert len(training.rates()) == 3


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
    wait_for(lambda: project.manifest()["framework"])
    kill_everything(project)
    training.release(moment)
    training.finish()

    attempt = training.attempts()[-1]
    assert (attempt["resumed_step"], attempt["exact"], attempt["last_step"]) == (step, False, 18)
    assert len(training.result()[1]) == 10 + (54 if "folds" in command else 18) - step


@soak
def test_an_earlier_fold_that_trains_again_is_not_taken_for_a_fresh_start(project):
    training = Training(project, "with_lightning.py folds saves")
    training.until("fold 1 step 10")
    wait_for(lambda: len({Path(c["path"]).parent for c in project.manifest()["checkpoints"]}) > 1)
    wait_for(lambda: project.manifest()["checkpoints"][-1]["state"] == "intact")
    kill_everything(project)
    training.release("fold 1 step 10")
    assert "cannot tell" not in training.finish()
    assert training.attempts()[-1]["resumed_step"] == 6
