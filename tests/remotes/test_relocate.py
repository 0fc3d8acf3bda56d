"""Real runs, carried on in a second project that stands for another machine."""

import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from guard.runs.run import RunFolder

from support import servers, transfers
from support.project import Project
from support.resumable import RESUME_ARGS, started_from, starts, trainer
from support.stores import model_bytes
from support.suggestions import suggested
from support.transfers import rewrite, snapshot, steps_on
from support.waiting import wait_for


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.fixture
def other(tmp_path, remote):
    (tmp_path / "other").mkdir()
    other = Project(tmp_path / "other")
    other.write("guard.toml", f'runs-dir = "runs"\n[remotes]\nlab = "{remote}"\n')
    other.runs_dir = other.path / "runs"
    yield other
    other.close()


def from_another_host(snapshot, manifest):
    for attempt in manifest["attempts"]:
        attempt["supervisor"]["host"] = "workstation"
        attempt["command"][0] = "/opt/gone/bin/python"


@pytest.mark.slow
def test_a_mirrored_run_outlives_its_disk_and_is_resumed_elsewhere(project, other, remote):
    project.write("conf.yaml", "lr: 1")
    script = trainer(project, "hold-1", "hold-3")
    arguments = ("--out", project.path / "out", "--config", "conf.yaml", "--steps", 4)
    process = project.start("exec", "--push", remote, *RESUME_ARGS, script, *arguments)
    project.wait_file("guard-runs/latest/manifest.json")
    wait_for(lambda: project.manifest()["inputs"])  # on a busy machine, later than the saves
    (project.path / "hold-1").unlink()
    wait_for(lambda: steps_on(remote) == [2])
    for doomed in project.processes():
        doomed.send_signal(signal.SIGSTOP)  # so that none can tidy up after another
    project.close()
    process.wait()
    shutil.rmtree(project.path)
    rewrite(remote, from_another_host)

    trainer(other)
    refusal = other.guard("resume", "train", expect=125).stderr
    assert "may still be running" in refusal
    assert starts(other) == []
    other.guard(*suggested(refusal, "If it is not:"))
    other.guard("resume")
    [start] = starts(other)
    assert (start["from"], start["config"]) == (2, "lr: 1")
    assert [a["state"] for a in other.manifest()["attempts"]] == ["lost", "completed"]
    assert sorted(os.listdir(other.path / "out")) == ["step-3.pt", "step-4.pt"]
    assert not project.path.exists()
    assert steps_on(remote) == [4]
    assert '"completed"' in snapshot(remote)["manifest"]


@pytest.mark.slow
def test_branch_and_eval_fetch_only_the_checkpoint_that_they_need(project, other, remote):
    project.guard("exec", "--keep", "all", *RESUME_ARGS, trainer(project), "--out", "{output_dir}")
    project.guard("push", remote)
    run_id = project.latest.name
    shutil.rmtree(project.path)

    script = trainer(other)
    other.guard("branch", "train@1")
    stored = [c["stored"] for c in other.manifest(other.runs_dir / run_id)["checkpoints"]]
    assert stored == [True, False, False]
    other.guard("eval", f"{run_id}@best", script, "--resume", "{checkpoint}")
    assert started_from(other) == [1, 3]
    assert "nor on lab" in other.guard("branch", "absent", expect=125).stderr


@pytest.mark.slow
def test_a_script_that_finds_its_own_checkpoint_gets_it_only_when_the_user_says(
    project, other, remote
):
    script = trainer(project, "crash-3")
    project.guard("exec", "--self-resuming", "--push", remote, script, expect=3)
    script = other.path / trainer(other)
    script.write_text(
        script.read_text().replace('"--resume"', '"--resume", default="out/step-2.pt"')
    )
    checkout, resume = other.guard("resume", "train", expect=125).stderr.splitlines()[-2:]
    assert not (other.path / "out").exists()
    for command in (checkout, resume):
        other.guard(*shlex.split(command)[1:])
    ours, theirs = (p.path / "out/step-2.pt" for p in (project, other))
    assert ours.read_bytes() == theirs.read_bytes()
    assert other.manifest()["state"] == "completed"


@pytest.mark.slow
def test_the_mirror_rides_out_an_outage_and_at_exit_says_how_to_finish(project, tmp_path):
    disk = tmp_path / "disk"
    script = trainer(project, "hold-2")
    process = project.start("exec", "--push", disk / "runs", script, stderr=subprocess.PIPE)
    wait_for(lambda: any("keeps trying" in w for w in project.manifest().get("warnings", ())))
    disk.mkdir()
    wait_for(lambda: steps_on(disk / "runs") == [1])
    disk.rename(tmp_path / "unplugged")
    (project.path / "hold-2").unlink()
    said = process.communicate()[1].decode()
    assert (process.returncode, project.manifest()["state"]) == (0, "completed")

    (tmp_path / "unplugged").rename(disk)
    project.guard(*shlex.split(said.partition("To finish: guard")[2].splitlines()[0]))
    assert steps_on(disk / "runs") == [3]


@pytest.mark.slow
def test_a_server_that_never_answers_does_not_keep_guard_from_exiting(project, tmp_path):
    silent = servers.Relay(0)
    silent.answer = b""
    project.env = servers.without_credentials(project.env)
    project.env |= servers.s3_environment(tmp_path, silent.port)
    assert "To finish: guard push" in project.guard("exec", "--push", "s3://runs", "true").stderr
    silent.close()


@pytest.mark.slow
def test_load_modules_fetches_a_run_that_is_not_here(project, other, remote):
    transfers.save(run := transfers.make_run(project.runs_dir), model_bytes(1, 8))
    transfers.push(run, remote)
    code = """
import guard, torch
model = torch.nn.ParameterDict({"head": torch.zeros(8)})
guard.load_modules(model, {"train": ["head"]})
assert model["head"].all()
"""
    subprocess.run([sys.executable, "-c", code], cwd=other.path, env=other.env, check=True)
    assert RunFolder(other.runs_dir / run.id).read_manifest().name == "train"


@pytest.mark.slow
def test_a_fetched_run_has_its_config_from_outside_the_project(project, other, remote):
    project.write("../configs/a.yaml", "lr: 1")
    arguments = (*RESUME_ARGS, trainer(project, "crash-2"), "--config", "../configs/a.yaml")
    project.guard("exec", "--push", remote, *arguments, expect=3)
    trainer(other)
    other.guard("resume", "train")
    assert [(start["from"], start["config"]) for start in starts(other)] == [(1, "lr: 1")]


def test_an_id_that_guard_made_is_looked_for_on_the_remote_too(project, other, remote):
    run_id = "20261225-120000__train__3f9c2ab"
    transfers.push(transfers.make_run(project.runs_dir, run_id=run_id), remote)
    refused = other.guard("exec", "--run-id", run_id, "--push", "lab", "true", expect=125)
    assert f"has a run {run_id} already" in refused.stderr


@pytest.mark.slow
def test_an_id_that_the_remote_has_is_not_started_from_step_0(project, other, remote):
    transfers.push(transfers.make_run(project.runs_dir, run_id="big-1"), remote)
    refused = other.guard("exec", "--run-id", "big-1", "--push", "lab", "true", expect=125)
    assert "guard pull big-1 lab" in refused.stderr
    assert not (other.runs_dir / "big-1").exists()
    other.guard("exec", "--run-id", "big-1", "--push", remote / "not/mounted", "true")
    other.guard("rm", "big-1")
    other.guard(*suggested(refused.stderr, "first:"))
    assert (other.runs_dir / "big-1/manifest.json").exists()
