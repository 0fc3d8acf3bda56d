"""guard submit and guard queue, with no daemon."""

import json
import os
import stat
from subprocess import PIPE

import pytest

from support.job_queue import UniqueCards
from support.records import make_run
from support.suggestions import suggested

TOKEN = "hf_" + "a1B2" * 9


def test_a_job_is_a_queued_run_whose_secrets_only_its_owner_can_read(project, harness):
    project.env["API_KEY"] = "s3cr3t-in-the-environment"
    command = ["echo", "--token", TOKEN, os.fsdecode(b"\xff\x1b[31m")]
    assert "no daemon is running" in harness.submit("a\x1b[31m", command=command).stderr
    [run_id] = harness.ids.values()
    assert project.json("status", run_id)["state"] == "queued"
    shown = "".join(project.guard(*words).stdout for words in (["show"], ["queue", "--json"]))
    assert run_id in shown

    files = [*project.runs_dir.rglob("*"), *harness.state.rglob("*")]
    for secret in (TOKEN, project.env["API_KEY"]):
        holders = [f.name for f in files if f.is_file() and secret.encode() in f.read_bytes()]
        assert holders == [f"{run_id}.launch"]
        assert secret not in shown
    for path in (harness.state, *harness.state.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["missing.py"], 127, "no such script"),
        (["--config", "missing.yaml", "true"], 2, "no such file"),
        (["--max-ram", "99%", "true"], 2, "never will be"),
        (["--gpus", "2", "true"], 2, "needs 2 GPUs, and this machine has 1"),
        (["--after", "crashed", "true"], 1, "which failed, and so would never start"),
    ],
)
def test_a_job_that_could_never_run_is_refused_at_once(
    project, harness, tmp_path, arguments, status, complaint
):
    UniqueCards(project, tmp_path)
    crashed = make_run(project, "crashed", "failed")
    assert complaint in project.guard("submit", *arguments, expect=status).stderr
    assert (harness.order(), [*project.runs_dir.glob("*__*")]) == ([], [crashed.path])


def test_cuda_visible_devices_narrows_the_cards_that_a_job_may_get(project, harness, tmp_path):
    cards = UniqueCards(project, tmp_path, 2)
    for name, value in (("second", "1"), ("none", "")):
        harness.submit(name, env=project.env | {"CUDA_VISIBLE_DEVICES": value})
    assert [(e.gpus, e.among) for e in harness.queue.entries()] == [(1, cards.uuids[1:]), (0, [])]
    env = project.env | {"CUDA_VISIBLE_DEVICES": "2"}
    refused = project.guard("submit", "true", env=env, expect=2)
    assert "CUDA_VISIBLE_DEVICES leaves 0" in refused.stderr


def test_jobs_submitted_together_from_two_projects_have_ids_of_their_own(project, harness):
    folders = [project.write(f"{name}/.keep").parent for name in "ab"] * 2
    submits = [project.start("submit", "true", cwd=f, stdout=PIPE, text=True) for f in folders]
    ids = {process.communicate()[0].strip() for process in submits}
    assert len(ids) == 4
    assert {run.name for run in project.path.glob("*/guard-runs/*__*")} == ids
    assert [entry.position for entry in harness.queue.entries()] == [1, 2, 3, 4]


@pytest.mark.slow
def test_jobs_are_reordered_and_cancelled(project, harness):
    harness.submit("a")
    harness.submit("b")
    harness.submit("c", "--priority", "1")
    assert harness.order() == ["c", "a", "b"]
    assert "has 1 job ahead" in project.guard("queue", "front", "b").stderr
    project.guard("queue", "priority", harness.ids["c"], "-1")
    assert harness.order() == ["b", "a", "c"]
    project.guard("queue", "back", "b")
    lines = project.guard("queue").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:]] == [harness.ids[name] for name in "abc"]

    assert "could be any of" in project.guard("queue", "cancel", "a", "2", expect=2).stderr
    project.guard("queue", "cancel", "a")
    assert harness.order() == ["b", "c"]
    assert "cancelled before it started" in project.guard("status", "a").stdout
    assert "cancelled" in project.guard("stop", "b").stderr
    assert harness.order() == ["c"]
    project.guard("queue", "cancel", "--all")
    assert [*harness.queue.folder.iterdir()] == []


def test_a_damaged_or_newer_file_is_named_and_hides_no_other_job(project, harness):
    harness.submit("a")
    (harness.queue.folder / "torn.job").write_text('{"format": 1, "run_')
    (harness.queue.folder / "future.job").write_text('{"format": 2}')
    done = project.guard("queue", "--json")
    assert [job["name"] for job in json.loads(done.stdout)] == ["a"]
    assert "torn.job is damaged" in done.stderr
    assert "future.job was written by a newer guard" in done.stderr


def test_a_queued_run_is_cancelled_by_its_folder_too_and_even_if_the_queue_was_lost(
    project, harness
):
    harness.submit("queued")
    harness.submit("forgotten")
    harness.queue.remove([harness.ids["forgotten"]])
    for name in harness.ids:
        project.guard("queue", "cancel", harness.folder(name))
        assert harness.manifest(name)["state"] == "interrupted"
    assert harness.order() == []
    assert "no job 'queued'" in project.guard("queue", "cancel", "queued", expect=1).stderr


def test_a_queued_run_is_removed_after_the_command_that_rm_suggests(project, harness):
    harness.submit("waiting")
    project.guard(*suggested(project.guard("rm", "waiting", expect=1).stderr, "first:"))
    project.guard("rm", "waiting")
