"""What a run holds in the store, given its ledger."""

import pytest
from msgspec.structs import replace

from guard.checkpoints.retention import Retention
from guard.core import jsonio
from guard.runs.drafts import Drafts
from guard.runs.messages import WarningMessage
from guard.store import Store
from guard.store.repository import Repository

from support.stores import flip_bit, make_run, model_bytes, record, save


@pytest.fixture
def run(project):
    return make_run(project.runs_dir)


def catch_up(run):
    """The numbers of the checkpoints that are then held, and the warnings sent."""
    notices = []
    Retention(run, run.read_manifest(), notices.append).catch_up()
    held = [hold.checkpoint.number for hold in Store(run.runs_dir).holds(run)]
    return held, [notice for notice in notices if isinstance(notice, WarningMessage)]


def write(run, name, number, **fields):
    return record(run, save(run.output_dir / name, model_bytes(number)), number, **fields)


@pytest.mark.parametrize("roles", [("weights", "resume"), ("resume", "weights")])
def test_weights_and_optimizer_in_files_of_their_own_are_both_protected(run, roles):
    for number, role in enumerate(roles * 2, 1):
        write(run, f"{role}.pt", number, role=role)
    assert catch_up(run) == ([3, 4], [])


def test_weights_that_could_not_be_stored_leave_the_older_weights_held(run):
    write(run, "model.pt", 1, role="weights")
    write(run, "optimizer.pt", 2)
    catch_up(run)
    write(run, "model.pt", 3, role="weights")
    write(run, "optimizer.pt", 4)
    save(run.output_dir / "model.pt", b"being overwritten")
    assert catch_up(run) == ([1, 4], [])


def test_a_save_that_was_overwritten_after_it_was_read_is_stored_from_its_draft(run):
    path = save(run.output_dir / "last.pt", model_bytes(1, count=3 << 20))
    checkpoint = record(run, path, 1)
    Drafts(run).hash_and_copy(path, bool)
    save(path, b"torn")
    jsonio.append_line(run.checkpoints_file, replace(checkpoint, present=False))
    assert catch_up(run) == ([1], [])


def test_old_weights_are_not_held_beside_later_resume_points(run):
    write(run, "init.pt", 1, role="weights")
    write(run, "2.pt", 2)
    write(run, "3.pt", 3)
    assert catch_up(run) == ([3], [])


@pytest.mark.parametrize("fate", [{"present": False}, {"state": "torn"}])
def test_the_copy_of_a_folder_outlasts_a_later_version_that_was_never_stored(run, fate):
    save(run.output_dir / "ckpt/model.safetensors", model_bytes(1))
    first = record(run, run.output_dir / "ckpt", 1, sha256="1" * 64)
    assert catch_up(run) == ([1], [])
    jsonio.append_line(run.checkpoints_file, replace(first, sha256="2" * 64, **fate))
    assert catch_up(run) == ([1], [])


def test_someone_elses_long_add_does_not_hold_up_the_safety_copy(run):
    write(run, "1.pt", 1)
    catch_up(run)
    write(run, "2.pt", 2)
    with Repository(run.runs_dir).write_lock():
        assert catch_up(run) == ([2], [])
    write(run, "3.pt", 3)
    catch_up(run)
    assert len([*run.runs_dir.glob(".store/versions/*")]) == 1


def test_a_damaged_record_of_someone_elses_does_not_stop_the_copies(run):
    store = Store(run.runs_dir)
    store.add(save(run.runs_dir.parent / "mine", b"mine"))
    write(run, "1.pt", 1)
    write(run, "2.pt", 2, role="weights")
    catch_up(run)
    flip_bit(store.path / "index", -5)
    write(run, "3.pt", 3)
    write(run, "4.pt", 4, role="weights")
    held, warnings = catch_up(run)
    assert (held, "fsck" in warnings[0].message) == ([3, 4], True)
