"""Whose a checkpoint is, when its files are too small for a poll ever to see them open."""

import os
import sys
import time

import pytest

from guard.runs.checkpoints import read_checkpoints
from guard.runs.pick import last_good
from guard.runs.run import RunFolder

from support import obedient
from support.project import GUARD
from support.settling import kill_all_at_once, wait_until_quiet
from support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def script(project):
    obedient.install(project)


def start(project, *arguments, before=()):
    command = ["exec", *before, "--resume-args=--resume {checkpoint}", "train.py", *arguments]
    trainer = obedient.Trainer(project, lambda env: project.start(*command, env=env))
    trainer.run = RunFolder(project.runs_dir / trainer.hello["run"])
    wait_until_quiet(trainer.process.pid)
    return trainer


def recorded(trainer, count):
    """Wait for that many checkpoints, and give the step, owner and evidence of each."""
    found = wait_for(lambda: len(found := read_checkpoints(trainer.run)) >= count and found)
    wait_until_quiet(trainer.process.pid)
    return [(c.step, c.owner, shown_by(c)) for c in found]


def shown_by(checkpoint):
    """Its evidence. On a busy machine, a poll may see even a small file open."""
    return "kernel" if checkpoint.evidence in ("open", "bytes") else checkpoint.evidence


def last_good_step(run):
    manifest = run.read_manifest()
    return last_good(manifest.checkpoints, manifest.attempts).step


@pytest.mark.parametrize("name", ["out/ckpt_100.safetensors", "out/ckpt_900.safetensors"])
def test_another_programs_file_in_the_runs_own_folder_and_series_is_not_the_runs(project, name):
    trainer = start(project, "--out", "out")
    trainer.save(["out/ckpt_100.safetensors"], 100)
    wait_for(lambda: project.status()["protected_checkpoint"])
    obedient.write(project.path / name, 900)
    assert [found[1:] for found in recorded(trainer, 2)] == [("run", "kernel"), ("unknown", None)]
    trainer.exit(1)
    project.guard("store", "checkout", trainer.run.id, "--to", "back")
    assert (project.path / "back").read_bytes() == obedient.checkpoint_bytes(100)


def test_two_runs_that_name_nothing_and_share_a_folder_each_have_their_own(project):
    first, second = start(project), start(project)
    for step, trainer in enumerate([first, second, first, second], 1):
        trainer.save([f"checkpoints/step_{step}.safetensors"], step)
        wait_until_quiet(first.process.pid, second.process.pid)
    for trainer, steps in ((first, [1, 3]), (second, [2, 4])):
        trainer.exit(0)
        found = read_checkpoints(trainer.run)
        assert [(c.step, shown_by(c)) for c in found if c.owner == "run"] == [
            (step, "kernel") for step in steps
        ]


def test_a_save_of_unknown_owner_gives_no_claim_to_the_log_beside_it(project):
    trainer = start(project)
    trainer.save(["own.safetensors"], 1)
    recorded(trainer, 1)
    obedient.write(project.path / "logs/version_0/checkpoints/a.safetensors", 2)
    assert recorded(trainer, 2)[1] == (2, "unknown", None)
    other = start(project)
    project.write("logs/version_0/metrics.csv", "step,loss\n1,0.5\n")
    trainer.exit(0)
    other.exit(0)
    assert trainer.run.read_manifest().metrics == {}


def test_a_run_inside_another_has_its_saves_recorded(project):
    inner = start(project, before=[GUARD, "exec"])
    inner.save(["last.safetensors"], 1)
    inner.exit(0)
    assert [(c.step, c.owner) for c in read_checkpoints(inner.run)] == [(1, "run")]


def test_a_save_by_a_process_outside_the_tree_is_a_guess_and_outranks_no_evidence(project):
    trainer = start(project)
    obedient.write(project.path / "outside.safetensors", 9)
    assert recorded(trainer, 1) == [(9, "run", "guess")]
    trainer.save(["own.safetensors"], 1)
    assert recorded(trainer, 2)[1] == (1, "run", "kernel")
    trainer.exit(1)
    assert last_good_step(trainer.run) == 1


def test_guards_own_checkout_is_not_even_guessed_to_be_a_live_runs(project):
    try:
        os.setxattr(project.path, "user.test", b"")
    except OSError:
        pytest.skip("this filesystem has no extended attributes")
    obedient.write(project.path / "old.safetensors", 9)
    project.guard("store", "add", "old.safetensors")
    trainer = start(project, "--out", "out")
    project.guard("store", "checkout", "old.safetensors", "--to", "out/warm.safetensors")
    trainer.exit(0)
    assert read_checkpoints(trainer.run) == []


def test_what_is_written_after_a_run_died_does_not_displace_its_checkpoint(project):
    trainer = start(project, "--out", "out")
    trainer.save(["out/ckpt_1.safetensors"], 1)
    recorded(trainer, 1)
    kill_all_at_once(trainer.process.pid)
    obedient.write(project.path / "out/ckpt_2.safetensors", 2)
    os.utime(project.write("out/log.csv", "step,loss\n2,0.5\n"), (time.time() + 2,) * 2)
    project.guard("show")
    assert (last_good_step(trainer.run), project.manifest()["metrics"]) == (1, {})


def test_a_lost_runs_recovery_does_not_claim_what_its_tracker_knew_to_be_anothers(project):
    lost, other = start(project, "--out", "out"), start(project)
    for step, trainer in enumerate([lost, other], 1):
        trainer.save([f"out/ckpt_{step}.safetensors"], step)
        recorded(trainer, 1)
    wait_for((lost.run.path / ".not-own").exists)
    lost.process.kill()
    wait_for(lambda: lost.run.read_manifest().state == "lost")
    assert [c.step for c in read_checkpoints(lost.run)] == [1]


def test_a_save_that_a_shell_scripts_exited_child_made_is_counted(project):
    save = "from support.obedient import write; write('last.safetensors', 1)"
    project.write("train.sh", f'{sys.executable} -B -c "{save}"\n')
    tests = os.path.dirname(os.path.dirname(obedient.__file__))
    project.guard("exec", "sh", "train.sh", env=project.env | {"PYTHONPATH": tests})
    assert list(map(shown_by, read_checkpoints(RunFolder(project.latest)))) == ["kernel"]
