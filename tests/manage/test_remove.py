import os
import shutil
from pathlib import Path

from guard.launch.lock import locked_run
from guard.manage.space import freeable_bytes
from guard.runs.records import Attempt, Parent
from guard.runs.run import RunFolder, this_supervisor
from guard.store import Store
from guard.verify.sandbox import open_sandbox

from support.records import update
from support.stores import block_files, make_run, model_bytes, record, save


def test_rm_takes_the_run_and_its_stored_copies_and_mends_latest(project):
    older, run = make_run(project.runs_dir, "a"), make_run(project.runs_dir, "b")
    outside = save(project.path / "out/ckpt.pt", model_bytes(1))
    (run.output_dir / "link").symlink_to(outside.parent)
    store = Store(project.runs_dir)
    store.store_checkpoint(run, record(run, outside, 1), "kept")
    assert "freed" in project.guard("rm", "b").stderr
    assert (run.path.exists(), block_files(store), project.latest) == (False, [], older.path)
    assert outside.read_bytes() == model_bytes(1)
    project.guard("rm", older.id)
    assert {path.name for path in project.runs_dir.iterdir()} == {".store", ".gitignore"}


def test_rm_takes_a_run_that_saved_in_its_own_output(project):
    run = make_run(project.runs_dir, "a")
    record(run, save(run.output_dir / "last.pt", model_bytes(1)), 1)
    project.guard("rm", "a")
    assert not run.path.exists()


def test_rm_refuses_to_orphan_a_branch(project):
    parent = make_run(project.runs_dir, "parent")
    child = make_run(project.runs_dir, "child", parent=Parent(run_id=parent.id, kind="branch"))
    assert child.id in project.guard("rm", "parent", expect=1).stderr
    project.guard("rm", "child")
    project.guard("rm", "parent")


def test_rm_refuses_a_live_run_and_never_guesses_one(project):
    attempt = Attempt(number=1, started_at="2026-01-01T00:00:00Z", supervisor=this_supervisor())
    run = make_run(project.runs_dir, state="running", attempts=[attempt])
    assert "guard stop" in project.guard("rm", "train", expect=1).stderr
    project.guard("rm", expect=2)
    project.guard("rm", "", expect=2)
    assert run.manifest_file.exists()


def test_rm_frees_the_copies_of_a_run_whose_folder_was_deleted_by_hand(project):
    run, store = make_run(project.runs_dir), Store(project.runs_dir)
    store.store_checkpoint(run, record(run, save(project.path / "c.pt", model_bytes(1)), 1), "kept")
    shutil.rmtree(run.path)
    assert store.gc().versions == 0
    project.guard("rm", run.id)
    assert block_files(store) == []


def test_rm_refuses_a_run_that_is_queued_or_between_restarts(project):
    make_run(project.runs_dir, "waiting", state="queued")
    assert "guard queue cancel" in project.guard("rm", "waiting", expect=1).stderr
    run = make_run(project.runs_dir, state="failed")
    with locked_run(run, "resume"):
        assert "about to be resumed" in project.guard("rm", "train", expect=1).stderr
    assert run.manifest_file.exists()


def test_rm_spares_checkpoints_that_it_was_not_asked_to_remove(project):
    run, guest = make_run(project.runs_dir), make_run(project.runs_dir, "guest")
    record(guest, save(run.output_dir / "more.pt", model_bytes(1)), 1)
    assert guest.id in project.guard("rm", "train", expect=1).stderr
    (guest.path / ".put-back.json").write_text("{}")
    assert "--put-back" in project.guard("rm", "guest", expect=1).stderr


def test_rm_takes_a_replays_checkout_and_what_an_earlier_rm_left(project):
    run, other = make_run(project.runs_dir), make_run(project.runs_dir, "other")
    with open_sandbox(project.runs_dir) as gone, open_sandbox(project.runs_dir) as kept:
        gone.keep_for(run)
        kept.keep_for(other)
    save(run.output_dir / "frozen/model.pt", b"weights").parent.chmod(0o500)
    left = save(project.runs_dir / ".removing-20260101-000000__old__nogit/output/big.pt", b"x")
    project.guard("rm", "train")
    assert [path.exists() for path in (gone.path, kept.path, left)] == [False, True, False]
    assert list(project.runs_dir.glob(".removing-*")) == []


def test_rm_checks_all_before_it_removes_any_and_takes_a_parent_with_its_branch(project):
    other, parent = make_run(project.runs_dir, "other"), make_run(project.runs_dir, "parent")
    make_run(project.runs_dir, "child", parent=Parent(run_id=parent.id, kind="branch"))
    project.guard("rm", "other", "parent", expect=1)
    project.guard("rm", "other", "typo", expect=1)
    assert other.path.exists()
    assert "removed 3 runs" in project.guard("rm", "other", "parent", "child", other.id).stderr


def test_rm_refuses_a_run_whose_file_a_queued_job_names(project):
    run = make_run(project.runs_dir, "base")
    project.write("tune.py")
    project.write("tune.yaml", f"init: {run.output_dir}/last.pt")
    job = project.guard("submit", "--pin-code", "tune.py", "tune.yaml").stdout.strip()
    project.write("tune.yaml", "init: null")
    assert f"{job} is queued, and names" in project.guard("rm", "base", expect=1).stderr
    project.guard("rm", "base", job, expect=1)
    project.guard("queue", "cancel", job)
    project.guard("rm", "base")


def test_rm_refuses_the_input_of_a_job_that_is_queued_or_queued_again(project):
    run = make_run(project.runs_dir, "base")
    save(run.output_dir / "data", b"data")
    project.write("tune.py")
    job = project.guard("submit", "--sweep=s", "--input", run.output_dir, "tune.py").stdout.strip()
    assert f"{job} is queued, and names" in project.guard("rm", "base", expect=1).stderr
    update(RunFolder(project.runs_dir / job), state="failed")  # as one that is to be resumed
    assert f"{job} is queued, and names" in project.guard("rm", "base", expect=1).stderr


def test_a_sweep_goes_with_its_pin_and_its_jobs_once_it_is_stopped(project):
    project.write("train.py")
    project.guard("submit", "--sweep", "s", "--grid", "lr=1,2", "train.py", "--out", "{output_dir}")
    refusal = project.guard("rm", "--sweep", "s", expect=1).stderr
    project.guard(*refusal.partition("first: guard ")[2].split())
    dry = project.guard("rm", "--sweep", "s", "--dry-run")
    assert all((project.runs_dir / run_id).exists() for run_id in dry.stdout.split())
    done = project.guard("rm", "--sweep", "s")
    assert done.stderr.partition("freed ")[2] == dry.stderr.partition("free ")[2] != ""
    assert list(project.runs_dir.glob(".pins/*/")) == []
    assert list(Path(project.env["XDG_STATE_HOME"]).rglob("*.launch")) == []


def test_a_file_is_freed_only_with_its_last_link_and_a_hole_never(tmp_path):
    first = save(tmp_path / "a/first", b"x" * 2**20)
    (tmp_path / "a/link").symlink_to(save(tmp_path / "target", b"x" * 2**20))
    os.link(first, second := tmp_path / "second")
    os.truncate(save(tmp_path / "a/sparse", b""), 2**30)
    assert freeable_bytes([tmp_path / "a", first]) // 2**20 == 0
    assert freeable_bytes([tmp_path / "a", second]) // 2**20 == 1
