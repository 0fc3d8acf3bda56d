"""Runs' checkpoints in the store."""

import os
import shutil
import time

import pytest

from guard.core import clock
from guard.store import ChangedError, NotStoredError, StoreError, UnsavedError

from support.stores import block_files, make_run, model_bytes, record, save, sha256, stored_bytes


@pytest.fixture
def run(home):
    return make_run(home / "guard-runs")


def overwrite_and_store(store, run, path, number, kind="safety", **options):
    return store.store_checkpoint(
        run, record(run, save(path, model_bytes(number)), number), kind, **options
    )


def save_folder(run, step):
    folder = run.output_dir / f"checkpoint-{step}"
    save(folder / "model.safetensors", model_bytes(step))
    save(folder / "state/trainer.json", b'{"step": %d}' % step)
    return folder


def test_checkout_of_a_run_replaces_the_save_that_was_cut_short(store, run, home):
    path = home / "out/ckpt.safetensors"
    overwrite_and_store(store, run, path, 1)
    record(run, save(path, model_bytes(2)), 2)  # seen whole, but overwritten before it was stored
    save(path, model_bytes(3)[:999])
    (restored,) = store.checkout(run.id)
    assert (restored.step, path.read_bytes()) == (10, model_bytes(1))


def test_checkout_of_a_run_spares_a_whole_file_that_is_not_stored(store, run, home):
    overwrite_and_store(store, run, home / "ckpt.pt", 1)
    save(home / "ckpt.pt", model_bytes(2))
    with pytest.raises(UnsavedError):
        store.checkout("train@last")


def test_checkout_spares_the_save_that_a_live_run_is_writing(store, home):
    run = make_run(home / "guard-runs", state="running")
    overwrite_and_store(store, run, home / "ckpt.pt", 1)
    save(home / "ckpt.pt", model_bytes(2)[:999])
    with pytest.raises(StoreError, match="still running"):
        store.checkout(run.id)


def test_a_step_is_found_in_the_store_or_where_the_run_left_it(store, run, home):
    overwrite_and_store(store, run, home / "ckpt.pt", 1, "kept")
    record(run, save(home / "ckpt.pt", model_bytes(2)), 2)
    store.checkout("train@10", to="ten")
    store.checkout("train", step=20, to="twenty")
    assert [(home / n).read_bytes() for n in ("ten", "twenty")] == [model_bytes(1), model_bytes(2)]
    assert [file.written for file in store.checkout("train")] == [False]
    with pytest.raises(NotStoredError, match=r"no checkpoint of step 15.*has steps 10"):
        store.checkout("train@15")


def test_a_folder_is_a_difference_from_the_one_before_and_is_restored_whole(store, run, home):
    sizes = []
    for step in (1, 2):
        checkpoint = record(run, save_folder(run, step), step)
        store.store_checkpoint(run, checkpoint, "kept")
        sizes.append(store.size().compressed_bytes)
    assert sizes[1] < 1.3 * sizes[0]
    shutil.rmtree(run.output_dir)
    store.restore(run, checkpoint, "copy")
    store.checkout("train@10")
    assert (home / "copy/state/trainer.json").read_bytes() == b'{"step": 2}'
    assert (run.output_dir / "checkpoint-1/model.safetensors").read_bytes() == model_bytes(1)


@pytest.mark.parametrize("now", [b'{"step": 7}', b"{}", None])
def test_a_checkpoint_that_no_longer_matches_its_record_stores_nothing(store, run, now):
    folder = save_folder(run, 1)
    checkpoint = record(run, folder, 1)
    (folder / "state/trainer.json").unlink()
    if now:
        save(folder / "state/trainer.json", now)
    with pytest.raises(ChangedError):
        store.store_checkpoint(run, checkpoint, "safety")
    assert (store.holds(run), block_files(store)) == ([], [])


@pytest.mark.parametrize(("delta", "most_blocks"), [(True, 11), (False, 3)])
def test_safety_copies_do_not_pile_up(store, run, home, delta, most_blocks):
    previous, counts = None, []
    for number in range(1, 13):
        hold = overwrite_and_store(store, run, home / "ckpt.pt", number, delta=delta)
        if previous:
            store.release(previous)
            assert store.reclaim().versions == 1
        previous = hold
        counts.append(len(block_files(store)))
        assert stored_bytes(store, hold.files[0].sha256) == model_bytes(number)
    assert max(counts) <= most_blocks  # the header and the trained tensor, each a chain, and one
    assert store.holds(run) == [hold]
    store.release(hold)
    store.reclaim()
    assert block_files(store) == []


def test_a_checkpoint_stays_until_its_last_hold_goes(store, run, home):
    safety = overwrite_and_store(store, run, home / "ckpt.pt", 1)
    child = make_run(home / "guard-runs", "child")
    branch = store.hold(child, safety.checkpoint, "branch", source=run)
    store.release_run(run)
    assert (store.reclaim().versions, store.gc().versions, store.holds(child)) == (0, 0, [branch])
    store.checkout("train@10", to="copy")
    store.release(branch)
    assert store.reclaim().versions == 1
    with pytest.raises(NotStoredError):
        store.hold(run, safety.checkpoint, "kept")


def test_reclaim_leaves_what_was_added_by_hand_to_gc(store, run, home):
    for step in (1, 2):
        store.add(save(home / "mine.pt", model_bytes(step)))
    store.release(overwrite_and_store(store, run, home / "ckpt.pt", 3))
    assert store.reclaim().versions == 1
    assert stored_bytes(store, sha256(model_bytes(1))) == model_bytes(1)
    assert store.gc().versions == 1
    assert stored_bytes(store, sha256(model_bytes(2))) == model_bytes(2)  # its base is still there


def test_an_open_stream_outlasts_its_hold(store, run, home):
    hold = overwrite_and_store(store, run, home / "ckpt.pt", 1)
    with store.open(hold.files[0].sha256) as stream:
        store.release(hold)
        assert (store.reclaim().versions, store.gc().versions) == (0, 0)
        assert stream.read() == model_bytes(1)
    assert store.reclaim().versions == 1


def test_checkout_spares_a_save_begun_after_the_run_had_ended(store, home):
    run = make_run(home / "guard-runs", ended_at=clock.stamp(time.time() - 30))
    overwrite_and_store(store, run, home / "ckpt.pt", 1)
    save(home / "ckpt.pt", model_bytes(2)[:999])
    with pytest.raises(UnsavedError):
        store.checkout(run.id)
    os.utime(home / "ckpt.pt", (0, time.time() - 31))
    assert store.checkout(run.id)[0].written


def test_no_reference_overwrites_the_checkpoint_of_another_run_that_is_live(store, run, home):
    overwrite_and_store(store, run, home / "ckpt.pt", 1)
    live = make_run(home / "guard-runs", "live", state="running")
    overwrite_and_store(store, live, home / "ckpt.pt", 2)
    for reference in (run.id, sha256(model_bytes(1))):
        with pytest.raises(StoreError, match=f"{live.id} is still running"):
            store.checkout(reference)


def test_checkout_of_a_run_also_restores_the_weights_beside_its_optimizer(store, run, home):
    weights = record(run, save(home / "model.pt", model_bytes(1)), 1, role="weights")
    store.store_checkpoint(run, weights, "safety")
    overwrite_and_store(store, run, home / "optimizer.pt", 2)
    save(home / "model.pt", model_bytes(3)[:999])
    assert [file.written for file in store.checkout("train")] == [False, True]
    assert (home / "model.pt").read_bytes() == model_bytes(1)


def test_a_run_means_its_weights_before_a_later_artifact(store, run, home):
    record(run, save(home / "model.pt", model_bytes(1)), 1, role="weights")
    record(run, save(home / "samples.pt", model_bytes(2)), 2, role="artifact")
    assert [file.step for file in store.checkout("train@LAST", to="copy")] == [10]


def test_a_runs_checkpoint_is_found_however_it_came_to_be_stored(store, run, home):
    record(run, save(home / "ckpt.pt", model_bytes(1)), 1)
    store.add("ckpt.pt")
    (home / "ckpt.pt").unlink()
    store.checkout("train@10")
    assert (home / "ckpt.pt").read_bytes() == model_bytes(1)


def test_a_folder_that_grew_after_it_was_stored_comes_back_as_it_was_stored(store, run):
    folder = save_folder(run, 1)
    store.store_checkpoint(run, record(run, folder, 1), "safety")
    record(run, save(folder / "late.json", b"{}").parent, 1)
    shutil.rmtree(folder)
    assert len(store.checkout("train")) == 2


def test_a_path_that_was_never_committed_means_its_added_or_held_version(store, run, home):
    store.add(save(home / "mine/a.pt", model_bytes(1)))
    overwrite_and_store(store, run, home / "model.pt", 2)
    overwrite_and_store(store, run, home / "model.pt", 3)
    shutil.rmtree(home / "mine")
    save(home / "model.pt", model_bytes(4)[:999])
    store.checkout("mine")
    store.checkout("model.pt")
    assert (home / "mine/a.pt").read_bytes() == model_bytes(1)
    assert (home / "model.pt").read_bytes() == model_bytes(3)
    assert store.checkout("model.pt", step=20)[0].sha256 == sha256(model_bytes(2))
