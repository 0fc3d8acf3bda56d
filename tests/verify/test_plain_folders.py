import hashlib
import json

import pytest

from guard.core.errors import UsageError
from guard.verify.plain_folders import read_plain_folder

from support.checkpoint_files import torch_bytes

SHA = hashlib.sha256(torch_bytes()).hexdigest()


def folder(project, name, seed=0, **fields):
    data = torch_bytes(seed=seed)
    record = {"artifact_hashes": {"model.pt": hashlib.sha256(data).hexdigest()}} | fields
    project.write(f"{name}/training.json", json.dumps(record))
    (project.path / name / "model.pt").write_bytes(data)


def verify(project, *args, expect=0):
    return project.guard("verify", "--record", "training.json", *args, expect=expect).stdout


def test_plain_folders_are_held_to_their_records_and_to_each_other(project):
    folder(project, "a", git_sha="1", finished_at="noon", metrics={"loss": 1})
    folder(project, "b", git_sha="1", finished_at="night", metrics={"loss": "1.0"})
    folder(project, "c", seed=1, git_sha="2", final_metrics={"loss": 2})
    assert "identical in bytes" in verify(project, "a", "b")
    verify(project, "a", "b", "--match", "finished_at", expect=1)
    said = verify(project, "a", "c", expect=1)
    assert all(part in said for part in ("tensor model.weight", ": git_sha.", ": metrics.loss."))
    (project.path / "b/model.pt").write_bytes(b"x")
    assert verify(project, "b", expect=1).startswith("changed  b/model.pt")
    assert not project.runs_dir.exists()


def test_a_listed_log_counts_unless_it_is_ignored(project):
    for name in "ab":
        log = hashlib.sha256(project.write(f"{name}/train.log", name).read_bytes()).hexdigest()
        folder(project, name, artifact_hashes={"model.pt": SHA, "train.log": log})
    assert "differ at train.log" in verify(project, "a", "b", expect=1)
    said = verify(project, "a", "b", "--ignore", "values.train.log")
    assert "train.log  no difference that counts" in said


@pytest.mark.parametrize(
    "record",
    [
        {"artifact_hashes": {"model.pt": SHA}},
        {"Artifact Hashes": {"./model.pt": f" SHA256:{SHA.upper()}"}},
        {"files": {"model.pt": {"sha256": SHA, "size": 1}}},
        {"artifacts": [{"Path": "runs\\a\\model.pt", "SHA256": SHA}]},
        [{"file": "model.pt", "hash": SHA}],
        {"checkpoint": "model.pt", "checkpoint_sha256": SHA, "data": "/x", "data_sha256": SHA},
        {"modelPath": "model.pt", "modelSha256": SHA},
        {"checkpoint": {"path": "model.pt", "sha256": SHA}},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_usual_shapes_of_a_record_say_the_same(project, record, encoding):
    file = project.write("runs/a/training.json")
    file.write_text(json.dumps(record, indent=1), encoding, newline="\r\n")
    assert read_plain_folder(file.parent, file.name)[1] == {"model.pt": SHA}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"seed": 1}', "gives no file's SHA-256"),
        ('{"files": {"model.pt": "abc"}}', "not a SHA-256"),
        ('{"files": [{"path": "model.pt"}]}', "not a SHA-256"),
        (json.dumps({"files": {"../b/model.pt": SHA}}), "not a file in"),
        (json.dumps({"files": {"/elsewhere/model.pt": SHA}}), "not a file in"),
        (json.dumps({"files": {"m": SHA, "./m": "0" * 64}}), "two different hashes"),
        ('{"seed": 1, "seed": 2}', "given twice"),
        ('{"seed": 1,}', "line 1"),
        ("[" * 100_000, "nested too deeply"),
        ("3", "not a JSON object"),
    ],
    ids=range(10),
)
def test_a_record_that_proves_nothing_is_refused_with_the_cause(project, text, cause):
    file = project.write("a/training.json", text)
    with pytest.raises(UsageError, match=cause):
        read_plain_folder(file.parent, file.name)
