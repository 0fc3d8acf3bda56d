import hashlib
import os

from guard.runs.records import Git

from support.records import add_checkpoint, make_run, update


def test_untouched_files_match_even_after_the_run_is_moved(project):
    run = make_run(project)
    add_checkpoint(run, run.output_dir / "inside.pt")
    add_checkpoint(run, project.path / "caf\udce9.pt")
    run.path.rename(project.path / "moved")
    assert project.guard("verify", "moved").stdout == "moved  2 files unchanged\n"


def test_each_changed_missing_or_unreadable_file_is_named(project):
    run = make_run(project)
    for name in ("same", "flipped", "deleted", "pipe"):
        add_checkpoint(run, project.path / name)
    (project.path / "flipped").write_bytes(b"weightz")
    (project.path / "deleted").unlink()
    (project.path / "pipe").unlink()
    os.mkfifo(project.path / "pipe")
    assert project.guard("verify", expect=1).stdout.splitlines() == [
        "changed     flipped",
        "missing     deleted",
        "unreadable  pipe (Not a regular file)",
        f"{run.id}  of 4 files, 1 changed, 1 missing, 1 unreadable",
    ]
    report = project.json("verify", expect=1)
    assert report["ok"] is False
    assert report["runs"][0]["files"][1]["sha256"] == hashlib.sha256(b"weightz").hexdigest()


def test_a_torn_checkpoint_that_matches_is_not_called_good(project):
    add_checkpoint(make_run(project), project.path / "cut.pt", state="torn")
    assert project.guard("verify").stdout.startswith("torn  cut.pt")


def test_the_recorded_diff_is_checked_too(project):
    run = make_run(project)
    assert "nothing to check" in project.guard("verify").stdout
    (run.path / "diff").write_bytes(b"+x")
    update(run, git=Git(root="/", diff="diff", diff_sha256=hashlib.sha256(b"+x").hexdigest()))
    assert "no checkpoints to check" in project.guard("verify").stdout
    (run.path / "diff").write_bytes(b"+y")
    assert "changed" in project.guard("verify", expect=1).stdout.split()
