"""A project that was copied or moved works where it now is."""

import os
import shutil

import pytest

from guard.runs.checkpoints import read_checkpoints
from guard.runs.records import Git
from guard.runs.run import RunFolder

from support.records import add_checkpoint, make_run, update
from support.resumable import RESUME_ARGS, contents, started_from, trainer


def recorded(project, release, **fields):
    project.write("train.py")
    command = ["train.py", f"--out={project.path}/out", f"{project.path}-data"]
    runs_dir = None if release == "0.1" else str(project.runs_dir)
    run = make_run(project, command=command, runs_dir=runs_dir, **fields)
    add_checkpoint(run, project.path / "out/last.pt")
    return run


@pytest.mark.parametrize("release", ["0.1", "now"])
@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_its_records_give_the_new_paths(project, tmp_path, release, how):
    run, new = recorded(project, release), tmp_path / "new"
    how(project.path, new)
    run = RunFolder(new / "guard-runs" / run.id)
    manifest = run.read_manifest()
    assert manifest.cwd == str(new)
    assert manifest.command == ["train.py", f"--out={new}/out", f"{project.path}-data"]
    assert [*manifest.artifact_hashes] == [read_checkpoints(run)[0].path] == [f"{new}/out/last.pt"]

    update(run)  # as any later attempt would
    how(new, tmp_path / "newer")
    run = RunFolder(tmp_path / "newer/guard-runs" / run.id)
    assert read_checkpoints(run)[0].path == f"{tmp_path}/newer/out/last.pt"


@pytest.mark.parametrize("release", ["0.1", "now"])
def test_a_run_in_a_subfolder_follows_its_repository(project, tmp_path, release):
    project.write(".git/HEAD")
    project.write("sub/train.py")
    git = Git(root=str(project.path))
    run = recorded(project, release, cwd=str(project.path / "sub"), git=git)
    shutil.copytree(project.path, tmp_path / "new")
    manifest = RunFolder(tmp_path / "new/guard-runs" / run.id).read_manifest()
    assert (manifest.cwd, manifest.git.root) == (f"{tmp_path}/new/sub", f"{tmp_path}/new")


@pytest.mark.parametrize("release", ["0.1", "now"])
def test_a_runs_folder_that_moved_alone_still_means_its_project(project, tmp_path, release):
    run = recorded(project, release)
    (tmp_path / "archive").mkdir()
    shutil.move(project.runs_dir, tmp_path / "archive")
    run = RunFolder(tmp_path / "archive/guard-runs" / run.id)
    assert run.read_manifest().cwd == str(project.path)
    assert read_checkpoints(run)[0].path == str(project.path / "out/last.pt")


@pytest.mark.slow
def test_every_command_works_in_a_copy_and_leaves_the_original_alone(project, tmp_path):
    command = trainer(project, "crash-2"), "--out", project.path / "out", "--file", "last.pt"
    project.guard("exec", *RESUME_ARGS, *command, expect=3)
    original, before = project.path, contents(project.path)
    project.path = shutil.copytree(original, tmp_path / "copy", symlinks=True)
    project.runs_dir = project.path / "guard-runs"
    [saved] = project.manifest()["checkpoints"]

    for reference in ("train", saved["sha256"]):
        (project.path / "out/last.pt").unlink()
        project.guard("store", "checkout", reference)
    project.guard("verify", "train")
    assert project.json("which", "out/last.pt")[0]["path"] == str(project.path / "out/last.pt")
    assert str(original) not in project.guard("show").stdout
    project.guard("resume")
    assert [line["step"] for line in project.record("metrics.jsonl")] == [1, 2, 3]
    project.guard("branch", "train", "--", "--steps=4")
    assert started_from(project) == [0, 1, 3]
    project.guard("verify", "train")
    project.guard("rm", "train-branch")
    project.guard("rm", "train")
    assert contents(original) == before


@pytest.mark.slow
def test_a_copy_whose_script_names_the_originals_folder_is_not_resumed(project, tmp_path):
    script = project.path / trainer(project, "crash-2")
    script.write_text(script.read_text().replace('"out"', f'"{project.path}/out"'))
    project.guard("exec", *RESUME_ARGS, script.name, expect=3)
    copy = shutil.copytree(project.path, tmp_path / "copy", symlinks=True)
    assert f"names {project.path}/out" in project.guard("resume", cwd=copy, expect=125).stderr


@pytest.mark.slow
def test_a_copy_whose_output_is_a_link_into_the_original_is_not_resumed(project, tmp_path):
    (project.path / "saves").mkdir()
    (project.path / "out").symlink_to(project.path / "saves")
    project.guard("exec", *RESUME_ARGS, trainer(project, "crash-2"), expect=3)
    copy = shutil.copytree(project.path, tmp_path / "copy", symlinks=True)
    assert "the link out names" in project.guard("resume", cwd=copy, expect=125).stderr
    (copy / "out").unlink()
    (copy / "out").symlink_to("saves")
    project.guard("resume", cwd=copy)
    assert os.listdir(project.path / "saves") == ["step-1.pt"]
