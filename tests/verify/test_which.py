import hashlib
import shutil

from guard.runs.records import CheckpointFile

from support.comparing import run_with
from support.records import add_checkpoint, make_run


def test_a_stray_file_is_known_by_its_bytes_even_if_the_original_is_gone(project):
    make_run(project).manifest_file.write_text("{")
    run = run_with(project, "a", {1: 1, 2: 2})
    shutil.move(project.path / "a/step-2.pt", project.path / "final_v2")
    assert (
        project.guard("which", "final_v2").stdout == f"{run.id}  step 2  a/step-2.pt  3 min ago\n"
    )
    (project.path / "final_v2").write_bytes(b"other")
    assert "no run in" in project.guard("which", "final_v2", expect=1).stderr


def test_a_folder_must_be_whole_and_one_of_its_files_is_enough(project):
    files = []
    for name in ("model", "optimizer"):
        sha256 = hashlib.sha256(project.write(f"copy/{name}", name).read_bytes()).hexdigest()
        files.append(CheckpointFile(path=name, size_bytes=len(name), sha256=sha256))
    add_checkpoint(make_run(project), project.path / "checkpoint-5", step=5, files=files)
    assert [maker["step"] for maker in project.json("which", "copy")] == [5]
    assert project.json("which", "copy/model")[0]["path"].endswith("checkpoint-5/model")
    project.write("copy/optimizer", "another")
    assert project.json("which", "copy", expect=1) == []
