"""Queued jobs whose project is edited before they start."""

import shutil
import subprocess
import sys

import pytest

from guard.core.units import MIB

MAIN = """
import json, pathlib
import model
from lib.parts import layer
here = pathlib.Path(__file__).parent
seen = {
    "main": "old", "model": model.NAME, "layer": layer.NAME,
    "config": open("conf/base.yaml").read(), "data": (here / "data/rows.csv").read_text(),
}
print("main={main} config={config}".format(**seen))
print("step=1 loss=1")
pathlib.Path("seen.json").write_text(json.dumps(seen))
"""
AS_PINNED = {"main": "old", "model": "old", "layer": "old", "config": "old", "data": "new"}
EDITED = ("train.py", "model.py", "lib/parts/layer.py", "conf/base.yaml", "data/rows.csv")


def git(project, *arguments):
    identity = "-c", "user.name=t", "-c", "user.email=t@localhost"
    command = ["git", *identity, *arguments]
    return subprocess.check_output(command, cwd=project.path, text=True).strip()


@pytest.fixture(autouse=True)
def code(project):
    project.write("train.py", MAIN)
    project.write("model.py", "NAME = 'old'")
    project.write("lib/__init__.py")
    project.write("lib/parts/layer.py", "NAME = 'old'")
    project.write("conf/base.yaml", "old")
    project.write("data/rows.csv", "old")
    project.write("run.sh", 'cd "$(dirname "$0")" && python train.py # old').chmod(0o755)


def edit(project):
    for path in (project.path / name for name in EDITED):
        path.write_text(path.read_text().replace("old", "new"))


def run_queue(harness):
    harness.start_daemon()
    harness.wait_empty()
    manifest = harness.manifest("job")
    assert manifest["state"] == "completed", (harness.folder("job") / "output.log").read_text()
    return manifest


def seen(project):
    return project.record("seen.json", project.path)


@pytest.mark.parametrize("command", ["train.py", "--no-agent python -m train", "sh -c ./run.sh"])
def test_a_job_runs_its_pinned_code_on_the_projects_data(project, harness, command):
    harness.submit("job", "--pin-code", command=command.split())
    edit(project)
    assert (run_queue(harness)["warnings"], seen(project)) == ([], AS_PINNED)


def test_code_that_was_deleted_or_hidden_by_a_package_is_still_found(project, harness):
    project.write(
        "train.py", MAIN + "assert (here / 'conf').is_dir() and not (here / 'lib').exists()"
    )
    harness.submit("job", "--pin-code", command=["train.py", "--config", "conf/base.yaml"])
    edit(project)
    (project.path / "train.py").unlink()
    project.write("model/__init__.py", "NAME = 'new'")
    for folder in ("lib", "conf"):
        shutil.rmtree(project.path / folder)
    manifest = run_queue(harness)
    assert seen(project) == AS_PINNED
    assert (harness.folder("job") / manifest["inputs"][0]["copy"]).read_text() == "old"


def test_the_record_has_the_commit_and_diff_that_were_pinned(project, harness):
    project.write(".gitignore", "data/\nmodel.py\n")
    (project.path / "data/large.yaml").write_bytes(bytes(MIB))
    git(project, "init", "-q")
    git(project, "add", ".gitignore", "train.py")
    git(project, "commit", "-qm", "first")
    commit = git(project, "rev-parse", "HEAD")
    harness.submit("job", "--pin-code", command=["train.py"])
    edit(project)
    git(project, "commit", "-qam", "second")
    manifest = run_queue(harness)
    assert (manifest["git_sha"], seen(project)) == (commit, AS_PINNED)
    diff = (harness.folder("job") / manifest["git"]["diff"]).read_text()
    assert "+NAME = 'old'" in diff and "'new'" not in diff
    assert not list(project.runs_dir.glob(".pins/*/files/data"))
    replay = project.guard("replay", expect=None)
    assert "main=old config=old" in replay.stdout
    assert "are taken as they are now: model.py" in replay.stderr
    assert git(project, "status", "--porcelain", "guard-runs") == ""


def test_an_editable_install_and_a_spawned_worker_are_pinned_too(project, harness, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "editable.pth").write_text(str(project.path / "src"))
    library = project.write("src/package/__init__.py", "NAME = 'old'")
    script = """
    import multiprocessing
    def names():
        import package
        return package.NAME + " old"
    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(names))
    """
    project.write("train.py", script)
    harness.submit("job", "--pin-code", "--python", tmp_path / "env", command=["train.py"])
    edit(project)
    library.write_text("NAME = 'new'")
    run_queue(harness)
    assert (harness.folder("job") / "output.log").read_text() == "old old\n"


def test_a_shell_script_is_run_as_pinned_from_its_own_folder(project, harness):
    project.write("other.sh", "old")
    harness.submit("job", "--pin-code", command=["sh", "run.sh"])
    edit(project)
    project.write("run.sh", "exit 1")
    project.write("other.sh", "new")
    [warning] = run_queue(harness)["warnings"]
    assert warning.endswith("as they are now: other.sh.")
    assert seen(project) == AS_PINNED
    assert not list(project.path.glob(".pinned*"))


def test_a_file_that_the_runs_write_is_not_held_to_its_pinned_text(project, harness):
    project.write("results.yaml", "0")
    script = "text = open('results.yaml').read()\nopen('results.yaml', 'w').write(text + '1')"
    project.write("train.py", script)
    harness.submit("job", "--sweep", "s", "--grid", "k=1,2,3", command=["train.py"])
    harness.start_daemon("--cpu-jobs", "1")
    harness.wait_empty()
    assert (project.path / "results.yaml").read_text() == "0111"


def test_links_archives_and_deletions_agree_with_what_is_pinned(project, harness, tmp_path):
    script = """
    import os, shutil, tarfile
    from shared import util
    assert (util.NAME, open("linked.yaml").read()) == ("old", "old")
    with tarfile.open("code.tar", "w") as archive:
        archive.add("model.py")
    assert tarfile.open("code.tar").extractfile("model.py").read() == b"NAME = 'old'"
    os.makedirs("conformer/run")
    shutil.rmtree("conf")
    assert not os.path.exists("conf/base.yaml") and not os.path.exists("conf")
    """
    project.write("train.py", script)
    project.write("conformer/hparams.yaml")
    shared = project.write("../my-packages/util.py", "NAME = 'old'")
    (project.path / "shared").symlink_to(shared.parent)
    (link := project.path / "linked.yaml").symlink_to("conf/base.yaml")
    harness.submit("job", "--pin-code", command=["train.py"])
    for file in (shared, project.path / "model.py"):
        file.write_text("NAME = 'much newer'")
    link.unlink()
    link.symlink_to(project.write("other.yaml", "new"))
    shutil.rmtree(project.path / "conformer")
    run_queue(harness)


def test_a_job_whose_pythons_did_not_read_the_pin_says_so(project, harness):
    harness.submit("job", "--pin-code", command=["python", "-E", "train.py"])
    edit(project)
    manifest = run_queue(harness)
    assert "no Python of the run read its pinned code" in manifest["warnings"][0]
    assert (manifest["pin"], seen(project)["model"]) == (None, "new")


@pytest.mark.slow
def test_a_config_that_an_earlier_job_made_anew_gets_a_warning(project, harness):
    harness.submit("prepare", command=["sh", "-c", "sleep 0.05; echo new > conf/base.yaml"])
    harness.submit("job", "--pin-code", "--after", "prepare", command=["train.py"])
    assert "during its --after run: conf/base.yaml." in run_queue(harness)["warnings"][0]


def test_a_resume_keeps_the_pin_unless_told_not_to(project, harness):
    project.write("train.py", MAIN + "raise SystemExit(3)")
    harness.submit("job", "--pin-code", "--self-resuming", command=["train.py"])
    harness.start_daemon()
    harness.wait_empty()
    edit(project)
    assert "changed" not in project.guard("resume", expect=3).stderr
    assert seen(project) == AS_PINNED
    assert "code has changed" in project.guard("resume", "--unpin", expect=3).stderr
    assert (set(seen(project).values()), harness.manifest("job")["pin"]) == ({"new"}, None)


def test_a_job_that_is_not_pinned_warns_of_what_has_changed(project, harness):
    harness.submit("job", command=["train.py"])
    project.write("model.py", "NAME = 'new'")
    (project.path / "train.py").touch()
    [warning] = run_queue(harness)["warnings"]
    assert "since the job was submitted: model.py." in warning
    assert seen(project)["model"] == "new"
