import shutil

from guard.runs.liveness import this_supervisor
from guard.runs.records import Attempt, Parent
from guard.store import Store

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
