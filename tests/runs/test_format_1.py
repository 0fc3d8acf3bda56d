"""What users stored with schema 1 must open whole in every later release."""

import json
import shutil
from pathlib import Path

from guard.core import jsonio
from guard.runs.run import RunFolder

SAMPLES = Path(__file__).with_name("format-1")


def contains(now, then):
    if isinstance(then, dict):
        return all(key in now and contains(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(contains, now, then))
    return now == then


def test_a_run_folder_of_schema_1_opens_whole(project):
    shutil.copytree(SAMPLES, project.runs_dir)
    (run,) = map(RunFolder, project.runs_dir.iterdir())
    for path, record in [
        (run.manifest_file, run.read_manifest()),
        (run.status_file, run.read_status()),
    ]:
        assert contains(jsonio.to_plain(record), json.loads(path.read_bytes()))

    shown = project.json("show")
    assert [attempt["state"] for attempt in shown["attempts"]] == ["failed", "completed"]
    assert (shown["seed"], shown["config"]["lr"], shown["metrics"]["loss"]) == (7, 3e-4, 0.5)
    assert project.guard("logs").stdout == "step=1 loss=1.0\nstep=2 loss=0.5\n"
    assert run.id in project.guard("which", run.output_dir / "step-1.pt").stdout
    project.guard("verify")
    (run.output_dir / "step-2.pt").write_bytes(b"changed")
    project.guard("verify", expect=1)
