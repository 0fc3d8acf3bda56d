"""Checkpoints that are stored as they are, and compressed later if at all."""

import pytest

from guard.runs.drafts import Drafts
from guard.store import ChangedError, DamagedError, NoRoomError, Store

from support.stores import block_files, flip_bit, make_run, model_bytes, record, save, stored_bytes


@pytest.fixture
def run(home):
    return make_run(home / "guard-runs")


def copy_plainly(store, run, number, kind="safety"):
    checkpoint = record(run, save(run.output_dir / "last.pt", model_bytes(number)), number)
    return store.store_checkpoint(run, checkpoint, kind, compress=False)


def plain_files(store):
    return sorted((store.path / "plain").iterdir())


def test_a_plain_copy_serves_every_reader_until_it_is_released(store, run, home):
    hold = copy_plainly(store, run, 1)
    sha256, size_bytes = hold.checkpoint.sha256, hold.checkpoint.size_bytes
    (run.output_dir / "last.pt").unlink()
    store.reclaim()
    assert (block_files(store), stored_bytes(store, sha256)) == ([], model_bytes(1))
    for number, reference in enumerate([run.id, sha256[:8]]):
        store.checkout(reference, to=home / f"{number}.pt")
        assert (home / f"{number}.pt").read_bytes() == model_bytes(1)
    assert (store.fsck().versions, store.fsck().damage) == (1, [])
    assert store.size().original_bytes == size_bytes <= store.size().compressed_bytes
    store.release(hold)
    assert (store.reclaim().versions, plain_files(store)) == (1, [])


def test_damage_is_found_and_never_checked_out_and_a_good_file_mends_it(store, run, home):
    hold = copy_plainly(store, run, 1)
    flip_bit(plain_files(store)[0], 500)
    [damage] = store.fsck().damage
    assert run.id in damage.used_by[0]
    with pytest.raises(DamagedError):
        store.checkout(run.id, to=home / "out.pt")
    with pytest.raises(DamagedError):
        store.open(hold.checkpoint.sha256)
    with pytest.raises(DamagedError):
        store.compress(hold)
    assert not (home / "out.pt").exists()
    copy_plainly(store, run, 1)
    assert store.fsck().damage == []


def test_compressing_later_takes_the_same_room_as_at_once(store, run, home):
    other = make_run(home / "other-runs")
    at_once = Store(other.runs_dir)
    for number in (1, 2, 3):
        hold = copy_plainly(store, run, number, "kept")
        with store.open(hold.checkpoint.sha256) as opened:
            store.compress(hold)
            assert opened.read() == stored_bytes(store, hold.checkpoint.sha256)
        path = save(other.output_dir / "last.pt", model_bytes(number))
        at_once.store_checkpoint(other, record(other, path, number), "kept")
    assert plain_files(store) == []
    sizes = [[file.stat().st_size for file in block_files(one)] for one in (store, at_once)]
    assert sizes[0] == sizes[1]


def test_a_file_that_is_added_needs_its_plain_copy_no_more(store, run):
    hold = copy_plainly(store, run, 1)
    store.add(run.output_dir / "last.pt")
    assert (plain_files(store), stored_bytes(store, hold.checkpoint.sha256)) == ([], model_bytes(1))


def test_a_damaged_version_does_not_hide_a_plain_copy(store, run):
    store.add(save(run.output_dir / "last.pt", model_bytes(1)))
    block_files(store)[0].unlink()
    assert stored_bytes(store, copy_plainly(store, run, 1).checkpoint.sha256) == model_bytes(1)


def test_a_damaged_plain_copy_does_not_hide_a_version(store, run, home):
    checkpoint = copy_plainly(store, run, 1).checkpoint
    flip_bit(plain_files(store)[0], 500)
    store.store_checkpoint(run, checkpoint, "kept")
    (run.output_dir / "last.pt").unlink()
    assert stored_bytes(store, checkpoint.sha256) == model_bytes(1)
    store.checkout(run.id, to=home / "out.pt")
    assert (home / "out.pt").read_bytes() == model_bytes(1)


def test_gc_leaves_a_damaged_plain_copy_to_fsck_and_compresses_the_others(store, run):
    copy_plainly(store, run, 1, "kept")
    [damaged] = plain_files(store)
    flip_bit(damaged, 500)
    copy_plainly(store, run, 2, "kept")
    before_bytes = store.size().compressed_bytes
    assert store.gc().size_bytes == before_bytes - store.size().compressed_bytes > 0
    assert plain_files(store) == [damaged]
    assert [damage.versions for damage in store.fsck().damage] == [[damaged.name]]


def test_gc_compresses_the_copies_and_deletes_the_drafts_only_of_runs_that_have_ended(store, run):
    sha256 = copy_plainly(store, run, 1).checkpoint.sha256
    Drafts(run).hash_and_copy(save(run.output_dir / "next.pt", model_bytes(2)), bool)
    run.lock_file.touch()
    assert store.gc().size_bytes == 0
    run.lock_file.unlink()
    assert store.gc().size_bytes > len(model_bytes(2))
    assert (plain_files(store), Drafts(run).made_at_s()) == ([], {})
    assert stored_bytes(store, sha256) == model_bytes(1)


def test_a_draft_is_taken_though_its_file_has_since_been_overwritten(store, run):
    path = save(run.output_dir / "last.pt", model_bytes(1))
    path.chmod(0o600)
    checkpoint = record(run, path, 1)
    assert Drafts(run).hash_and_copy(path, bool) == checkpoint.sha256
    save(path, b"torn")
    store.store_checkpoint(run, checkpoint, "safety", compress=False)
    [copy] = plain_files(store)
    assert (copy.read_bytes(), copy.stat().st_mode & 0o777) == (model_bytes(1), 0o600)


def test_a_draft_from_before_a_reboot_is_not_trusted(store, run):
    checkpoint = record(run, save(run.output_dir / "last.pt", model_bytes(1)), 1)
    save(Drafts(run).path(checkpoint.sha256).with_suffix(".another-boot"), b"never synced")
    store.store_checkpoint(run, checkpoint, "safety", compress=False)
    assert stored_bytes(store, checkpoint.sha256) == model_bytes(1)


def test_nothing_of_a_folder_is_stored_if_one_file_has_changed_or_does_not_fit(store, run):
    for name in "ab":
        save(run.output_dir / f"ckpt/{name}.pt", model_bytes(ord(name)))
    checkpoint = record(run, run.output_dir / "ckpt", 1)
    full = Store(run.runs_dir, min_free_bytes=1 << 60)
    with pytest.raises(NoRoomError):
        full.store_checkpoint(run, checkpoint, "safety", compress=False)
    flip_bit(run.output_dir / "ckpt/b.pt", 500)
    with pytest.raises(ChangedError):
        store.store_checkpoint(run, checkpoint, "safety", compress=False)
    assert (plain_files(store), store.holds(run)) == ([], [])
    assert Drafts(run).path(checkpoint.files[0].sha256).exists() is False


def test_a_copy_that_cannot_be_written_gives_its_real_cause(store, run):
    copy_plainly(store, run, 1)
    (store.path / "drafts" / run.id).rmdir()
    (store.path / "drafts" / run.id).symlink_to("unmounted")
    with pytest.raises(FileExistsError):
        copy_plainly(store, run, 2)
