import json
import shutil
import subprocess
import sys

import pytest

from support import resumable
from support.wandb_project import files_with, leftovers, serving
from support.wandb_server import KEY, TARGET

REMOTE = f"wandb://{TARGET}"
CONTRACT = f"""
import json, os
from pathlib import Path
from guard.remotes.remote import connect
from guard.remotes.transport import MissingError
remote = connect({REMOTE!r})
seen = [remote.list("a_b")]
remote.write([("top", b"t"), ("a_b/x", b"12345"), ("aXb/y", b"y"), ("a_b/deep/z", b"z")])
seen += [remote.list("a_b"), remote.read("a_b/x", 1, 3).decode()]
seen.append([p.name for p in Path(os.environ["TMPDIR"]).rglob("[xyz]")])
remote.delete(["a_b/x", "a_b/never"])
try:
    remote.read("a_b/x")
except MissingError:
    seen.append("missing")
remote.close()
print(json.dumps(seen))
"""


@pytest.fixture
def server(project):
    with serving(project) as server:
        yield server


@pytest.mark.slow
def test_objects_are_listed_sliced_and_deleted_and_no_copy_stays(project, server):
    printed = subprocess.check_output([sys.executable, "-c", CONTRACT], env=project.env)
    assert json.loads(printed) == [{}, {"a_b/x": 5}, "23", [], "missing"]
    assert leftovers(project) == []


@pytest.mark.slow
def test_a_push_that_was_cut_carries_on_and_the_run_resumes_from_wandb(project, server):
    project.write("c.yaml", "lr: 0.1\n")
    trainer = resumable.trainer(project, "crash-3")
    project.guard("exec", *resumable.RESUME_ARGS, trainer, "--config", "c.yaml", expect=3)
    run = project.latest
    inputs = resumable.contents(run / "inputs")

    server.uploads_left = 2
    [line] = project.guard("push", run.name, REMOTE, expect=1).stderr.splitlines()
    assert "W&B cannot be reached" in line
    server.uploads_left = float("inf")
    project.guard("push", run.name, REMOTE)
    sent = list(server.uploads)
    assert len(sent) == len(set(sent)) > 2
    project.guard("push", run.name, REMOTE)
    assert server.uploads == sent

    shutil.rmtree(project.runs_dir)
    shutil.rmtree(project.path / "out")
    project.guard("pull", run.name, REMOTE)
    assert resumable.contents(run / "inputs") == inputs
    project.guard("resume", run.name)
    assert resumable.started_from(project) == [0, 2]
    assert leftovers(project) == files_with(project.runs_dir, KEY) == []


@pytest.mark.slow
def test_a_wrong_key_is_one_line_and_is_not_taken_for_an_empty_remote(project, server):
    project.env["WANDB_API_KEY"] = "wrong" * 8
    [line] = project.guard("pull", "some-run", REMOTE, expect=1).stderr.splitlines()
    assert "W&B does not accept the API key" in line
    assert leftovers(project) == []
