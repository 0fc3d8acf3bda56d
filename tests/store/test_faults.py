"""The store survives kills, full disks and races without loss, and detects corruption."""

import itertools
import os
import resource
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from guard.store import ChangedError, DamagedError, NoRoomError, Store, StoreError
from guard.store.repository import Repository

from support.stores import (
    block_files,
    flip_bit,
    make_run,
    model_bytes,
    record,
    save,
    stored_bytes,
)

# Does the work in a fork, on a fresh copy of the store, and kills it at its Nth change to a file.
KILL_AT_EACH_WRITE = """
import itertools, os, shutil, signal, sys
import guard.store.add
from guard.runs import checkpoints, lookup
from guard.store import Store

def work(store):
    run = lookup.find_run(store.path.parent, None)
    (old,) = store.holds(run)
    store.add("m.pt")
    store.commit("second")
    store.store_checkpoint(run, checkpoints.read_checkpoints(run)[-1], "safety")
    store.release(old)
    store.reclaim()
    store.gc()

def die_at(left):
    def hook(event, args):
        writes = event == "open" and args[2] & os.O_WRONLY
        if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and next(left) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for number in itertools.count():
    store = Store(shutil.copytree("guard-runs", f"killed-{number}", symlinks=True), threads=1)
    if os.fork() == 0:
        die_at(itertools.count(number, -1))
        work(store)
        os._exit(0)
    if (status := os.wait()[1]) != signal.SIGKILL:
        sys.exit(status and 1)
"""


@pytest.fixture
def first(store, home):
    """The SHA-256 of a committed version, which must outlast whatever follows."""
    (added,) = store.add(save(home / "m.pt", model_bytes(0)))
    store.commit("first")
    return added.file.sha256


def assert_undamaged(store, first):
    assert store.fsck().damage == []
    assert stored_bytes(store, first) == model_bytes(0)


@pytest.mark.slow
def test_a_kill_at_any_write_loses_nothing(store, home, first):
    run = make_run(home / "guard-runs")
    store.store_checkpoint(run, record(run, save(home / "c.pt", model_bytes(7, 2000)), 1), "safety")
    record(run, save(home / "c.pt", model_bytes(8, 2000)), 2)
    save(home / "m.pt", model_bytes(1))
    subprocess.run([sys.executable, "-c", KILL_AT_EACH_WRITE], check=True)
    survivors = [Store(path) for path in home.glob("killed-*")]
    assert len(survivors) > 20
    for survivor in survivors:
        assert_undamaged(survivor, first)
        assert survivor.holds(run)
        survivor.add("m.pt")
        survivor.gc()
        assert_undamaged(survivor, first)
        assert [*survivor.path.glob("staging/*"), *survivor.path.rglob("*.tmp")] == []


def test_a_full_disk_loses_nothing(project, home):
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("mounting a small disk takes a user namespace")
    save(home / "m.pt", model_bytes(0))
    save(home / "big.pt", model_bytes(1, 1_000_000))
    script = """
import contextlib, subprocess
from guard.store import Store, NoRoomError
subprocess.run("mount -t tmpfs -o size=4m none guard-runs".split(), check=True)
store = Store()
store.add("m.pt")
commit = store.commit("first")
def fill(*_):
    with contextlib.suppress(OSError), open("guard-runs/filler", "ab") as file:
        file.write(bytes(5_000_000))
for options in ({}, {"on_progress": fill}):
    try:
        store.add("big.pt", **options)
    except NoRoomError:
        print("no room")
print(store.fsck().damage, store.gc().versions, len(store.checkout(commit.id, to="copy")))
"""
    project.runs_dir.mkdir()
    printed = subprocess.check_output(["unshare", "-rm", sys.executable, "-c", script], text=True)
    assert printed == "no room\nno room\n[] 0 1\n"
    assert (home / "copy").read_bytes() == model_bytes(0)


def test_a_write_that_fails_halfway_leaves_nothing_behind(project, store, home, first):
    before = block_files(store)
    project.env["PYTHONDONTWRITEBYTECODE"] = "1"  # the limit would cut Python's caches short too
    save(home / "m.pt", model_bytes(1, 100_000))
    done = project.guard(
        "store",
        "add",
        "m.pt",
        expect=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)),
    )
    assert "File too large" in done.stderr and "Traceback" not in done.stderr
    assert (block_files(store), list(store.path.glob("staging/*"))) == (before, [])
    assert_undamaged(store, first)


def test_the_minimum_free_disk_is_kept(store, home, first):
    careful = Store(home / "guard-runs", min_free_bytes=shutil.disk_usage(home).total)
    with pytest.raises(NoRoomError, match="without leaving less than"):
        careful.add(save(home / "m.pt", model_bytes(1)))
    assert store.fsck().versions == 1


def test_cancelling_stores_nothing(store, home, first):
    def cancel(label, done_bytes, total_bytes):
        if done_bytes > total_bytes / 2:
            raise KeyboardInterrupt

    before = block_files(store)
    with pytest.raises(KeyboardInterrupt):
        store.add(save(home / "m.pt", model_bytes(1, 600_000)), on_progress=cancel)
    assert (block_files(store), list(store.path.glob("staging/*"))) == (before, [])


@pytest.mark.parametrize("change", [lambda f: f.write(b"other"), lambda f: f.truncate(99)])
def test_a_file_that_changes_while_it_is_added_is_refused(store, home, first, change):
    def meddle(*_):
        with open("m.pt", "r+b") as file:
            change(file)

    with pytest.raises(ChangedError):
        store.add(save(home / "m.pt", model_bytes(1)), on_progress=meddle)
    assert store.fsck().versions == 1
    assert_undamaged(store, first)


def test_gc_waits_for_an_add_that_depends_on_garbage(store, home):
    for data in (model_bytes(0), b"replaces it"):
        store.add(save(home / "m.pt", data))
    waiting, sweeps = threading.Event(), []

    def start_gc(label, done_bytes, total_bytes):
        if done_bytes == total_bytes:
            sweeps.append(pool.submit(store.gc, on_progress=lambda *_: waiting.set()))
            assert waiting.wait(60)

    with ThreadPoolExecutor() as pool:
        (added,) = store.add(save(home / "n.pt", model_bytes(1)), on_progress=start_gc)
    assert sweeps[0].result().versions == 1
    assert stored_bytes(store, added.file.sha256) == model_bytes(1)


def test_gc_finishes_though_a_runs_holds_are_removed_as_it_looks(store, first, monkeypatch):
    removed, scandir = store.path / "holds/removed", os.scandir
    removed.mkdir(parents=True)
    left = [save(store.path / folder / ".guard-1.tmp", bytes(100)) for folder in ("", "holds/kept")]

    def remove_first(folder):
        if str(folder) == str(removed):
            removed.rmdir()
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", remove_first)
    assert store.gc().size_bytes == 200
    assert not any(path.exists() for path in (removed, *left))


def test_several_adds_and_gcs_at_once_lose_nothing(store, home, first):
    """The writers take the same versions in other orders: one bases A on B, another B on A."""
    orders = [range(1, 7), range(6, 0, -1), [3, 5, 1, 6, 2, 4]]
    adder = "import sys; from guard.store import Store; [Store().add(p) for p in sys.argv[1:]]"
    series = [
        [save(home / f"{name}/{step}.pt", model_bytes(step)) for step in order]
        for name, order in zip("abc", orders, strict=True)
    ]
    writers = [subprocess.Popen([sys.executable, "-c", adder, *paths]) for paths in series]
    while any(writer.poll() is None for writer in writers):
        store.gc()
        assert store.fsck().damage == []
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert (len(store.status()), store.fsck().versions) == (19, 7)
    assert_undamaged(store, first)


def test_a_flipped_bit_is_found_with_the_versions_that_it_affects(store, home, first):
    disk = Repository(home / "guard-runs")
    base = Path(disk.block_file(disk.read_version(first).extents[0].blocks))
    (second,) = store.add(save(home / "m.pt", model_bytes(1)))
    commit = store.commit("second")
    store.add(save(home / "unrelated", b"fine"))
    flip_bit(base, 5000)
    (damage,) = store.fsck().damage
    assert (damage.problem, set(damage.versions)) == (
        f"block {base.name} is damaged",
        {first, second.file.sha256},
    )
    assert f"m.pt in commit {commit.id[:12]}" in damage.used_by
    with pytest.raises(DamagedError):
        store.checkout(commit.id, to="copy")
    assert sorted(path.name for path in home.iterdir()) == ["guard-runs", "m.pt", "unrelated"]

    store.add(save(home / "m.pt", model_bytes(0)))
    assert store.fsck().damage == []


def test_a_flipped_bit_in_any_file_of_the_store_is_found(store, home, first):
    run = make_run(home / "guard-runs")
    store.store_checkpoint(run, record(run, save(home / "c.pt", model_bytes(1)), 1), "kept")
    files = [p for p in store.path.rglob("*") if p.is_file() and p.stat().st_size > 20]
    assert len(files) >= 9
    for path, at in itertools.product(files, [0, 8, 16, -2]):
        flip_bit(path, at)
        assert store.fsck().damage, (path, at)
        flip_bit(path, at)


def test_a_damaged_block_is_never_built_on(store, home, first):
    for path in block_files(store):
        flip_bit(path, -1)
    (added,) = store.add(save(home / "next.pt", model_bytes(1)))
    assert stored_bytes(store, added.file.sha256) == model_bytes(1)


def test_an_unchanged_file_repairs_its_version_once_fsck_has_found_the_damage(store, first):
    block_files(store)[0].unlink()
    assert "missing" in store.fsck().damage[0].problem
    store.add("m.pt")
    assert_undamaged(store, first)


@pytest.mark.parametrize("records", ["commits", "versions"])
def test_gc_deletes_no_block_while_a_record_is_damaged(store, first, records):
    before = block_files(store)
    flip_bit(next((store.path / records).iterdir()), 99)
    with pytest.raises(DamagedError, match="fsck"):
        store.gc()
    assert block_files(store) == before


def test_a_store_of_a_later_format_is_left_alone(store, first):
    (store.path / "format").write_text("guard store 2\n")
    for use in (
        store.gc,
        store.log,
        store.fsck,
        lambda: store.add("m.pt"),
        lambda: store.open(first),
    ):
        with pytest.raises(StoreError, match="upgrade guard"):
            use()


def test_a_version_that_was_repaired_does_not_depend_on_a_later_one(store, home):
    for step in range(6):  # a full chain, and the start of another
        store.add(save(home / "m.pt", model_bytes(step)))
        if step == 0:
            lost = block_files(store)
        if step < 5:
            store.commit(f"step {step}")
    for block in lost:
        block.unlink()
    store.add(save(home / "m.pt", model_bytes(5)))
    store.add(save(home / "m.pt", model_bytes(0)))
    store.gc()
    assert store.fsck().damage == []


def test_gc_keeps_the_base_of_a_lost_block_that_another_file_brought_back(store, home, first):
    lost = block_files(store)
    store.add(save(home / "m.pt", model_bytes(7)))
    for block in lost:
        block.unlink()
    store.add(save(home / "m.pt", model_bytes(1)))
    store.add(save(home / "m.pt", model_bytes(0).replace(b'"0"', b'"9"', 1)))
    store.add(save(home / "copy", model_bytes(0)))
    store.add(save(home / "m.pt", b"something else"))
    assert stored_bytes(store, first) == model_bytes(0)
    store.gc()
    assert_undamaged(store, first)


@pytest.mark.parametrize("records", ["commits/*", "holds/*/*", "index"])
def test_a_damaged_record_keeps_no_sound_version_from_being_checked_out(
    store, home, first, records
):
    run = make_run(home / "guard-runs")
    store.store_checkpoint(run, record(run, save(home / "r.pt", model_bytes(1)), 1), "kept")
    (home / "r.pt").unlink()
    flip_bit(next(store.path.glob(records)), -5)
    store.checkout(first, to="first")
    store.checkout(run.id)
    assert (home / "first").read_bytes() == model_bytes(0)
    assert (home / "r.pt").read_bytes() == model_bytes(1)


def test_a_folder_with_a_damaged_file_is_not_half_checked_out(store, home):
    store.add(save(home / "out/a", b"a1"))
    sound = block_files(store)
    store.add(save(home / "out/b", b"b1"))
    commit = store.commit("both")
    flip_bit(next(block for block in block_files(store) if block not in sound), -1)
    save(home / "out/a", b"a2"), save(home / "out/b", b"b2")
    with pytest.raises(DamagedError):
        store.checkout(commit.id, force=True)
    assert (home / "out/a").read_bytes() == b"a2"


def test_a_checkout_keeps_the_minimum_free_disk(store, home, first):
    with pytest.raises(NoRoomError):
        Store(home / "guard-runs", min_free_bytes=2**62).checkout(first, to="copy")
    assert not (home / "copy").exists()


def test_the_draft_of_a_killed_checkout_is_not_added_and_goes_with_the_next(store, home, first):
    draft = save(home / "out/.guard-99999999-7f-0a1b2c3d.tmp", b"half")
    store.add(save(home / "out/a", b"a").parent)
    assert [file.path for file in store.status()] == ["m.pt", "out/a"]
    store.checkout(first, to="out")
    assert not draft.exists()


def test_a_loop_of_links_is_an_ordinary_error(store, home, first):
    (home / "loop").symlink_to("loop")
    assert store.log("loop/x") == []
    for work in (store.add, store.size, store.checkout, lambda to: store.checkout(first, to=to)):
        with pytest.raises((StoreError, OSError)):
            work("loop/x")


def test_what_a_killed_writer_staged_is_reclaimed_as_a_file_or_in_a_folder(store, first):
    (store.path / "staging/tmp1").mkdir()
    for name in ("tmp1/00", ".guard-0123-00"):
        (store.path / "staging" / name).write_bytes(bytes(100))
    assert store.reclaim().size_bytes == 200
    assert list(store.path.glob("staging/*")) == []
    assert_undamaged(store, first)
