"""Continuing from an existing ledger, and surviving full disks, deletions and clock changes."""

import os
import shutil
import subprocess
import time
import tracemalloc
from pathlib import Path

import pytest

from guard.core import clock
from guard.core.clock import epoch_ns
from guard.runs.messages import CheckpointRecorded
from guard.watch.window import AttemptWindow

from support.checkpoint_files import write_torch
from support.tracking import next_moment
from support.waiting import wait_for

SECOND_NS = 10**9


@pytest.fixture
def namespaces():
    if subprocess.run(["unshare", "-Urm", "true"], check=False).returncode:
        pytest.skip("this system allows no user namespaces")


def test_a_later_attempt_carries_on_from_the_ledger(begin, cwd):
    run = begin()
    now_s = time.time()
    for seed, name in enumerate(("kept", "touched", "pruned", "renamed", "overwritten"), 1):
        os.utime(write_torch(cwd / f"{name}.pt", seed=seed), (now_s, now_s))  # alike but for bytes
    run.finish()
    with run.folder.checkpoints_file.open("ab") as ledger:
        ledger.write(b'{"number": 6, "pa')
    (cwd / "touched.pt").touch()
    (cwd / "pruned.pt").unlink()
    os.rename(cwd / "renamed.pt", cwd / "best.pt")
    write_torch(cwd / "between.pt")
    run.new_attempt()
    write_torch(cwd / "overwritten.pt")
    assert [found.number for found in run.finish()] == [1, 2, 3, 4, 5, 6]
    assert sorted(run.table("attempt", "present")) == [
        ("best.pt", 1, True),
        ("kept.pt", 1, True),
        ("overwritten.pt", 1, False),
        ("overwritten.pt", 2, True),
        ("pruned.pt", 1, False),
        ("touched.pt", 1, True),
    ]
    assert run.check_sums() == 4


def test_recovery_neither_adopts_nor_blames_what_came_after_the_run(begin, cwd):
    run = begin()
    write_torch(cwd / "ckpt.pt")
    run.finish()
    write_torch(cwd / "unrecorded.pt")
    died_at = next_moment()
    (cwd / "ckpt.pt").write_bytes(b"")
    write_torch(cwd / "later.pt")
    run.finish(until=died_at)
    assert run.table("state", "present") == [
        ("ckpt.pt", "intact", False),
        ("unrecorded.pt", "intact", True),
    ]
    assert run.warnings() == {}


def test_a_deleted_run_folder_is_warned_of_and_not_made_again(begin, cwd):
    run = begin().track()
    write_torch(cwd / "a.pt")
    wait_for(lambda: run.sent(CheckpointRecorded) and run.folder.sums_file.read_bytes())
    shutil.rmtree(run.folder.runs_dir)
    write_torch(cwd / "b.pt", seed=1)
    wait_for(lambda: len(run.sent(CheckpointRecorded)) == 2)
    (cwd / "a.pt").unlink()
    (cwd / "b.pt").unlink()
    run.finish()
    assert [sent.checkpoint.present for sent in run.sent(CheckpointRecorded)] == [
        True,
        True,
        False,
        False,
    ]
    assert list(run.warnings()) == ["checkpoint_records"]
    assert not run.folder.runs_dir.exists()


def test_a_deleted_ledger_is_written_again_in_full(begin, cwd):
    run = begin().track()
    write_torch(cwd / "a.pt")
    wait_for(lambda: run.sent(CheckpointRecorded))
    run.folder.checkpoints_file.unlink()
    run.finish()
    assert run.table() == ["a.pt"]


def test_lines_that_a_full_disk_refused_are_written_when_there_is_room(begin, namespaces):
    run = begin()
    small_disk = f"""
        cp {run.folder.manifest_file} manifest.json
        mount -t tmpfs -o size=64k none {run.folder.path}
        mkdir {run.folder.output_dir}
        mv manifest.json {run.folder.path}
        cat /dev/zero > {run.folder.path}/filler 2> /dev/null || true
    """
    code = """
        thread.start()
        write_torch("a.pt")
        wait_for(lambda: sent(CheckpointRecorded))
        os.rename("a.pt", "b.pt")
        wait_for(lambda: len(sent(CheckpointRecorded)) > 1)
        os.unlink(run.path / "filler")
        report()
    """
    outcome = run.in_namespace(small_disk, code)
    assert outcome == {"warnings": ["checkpoint_records"], "recorded": ["b.pt"]}


@pytest.mark.parametrize("allowance", ["max_inotify_watches", "max_inotify_instances"])
def test_without_inotify_scans_find_checkpoints(begin, namespaces, allowance):
    code = """
        thread.start()
        wait_for(lambda: sent(WarningMessage))
        tracker.hurry()
        write_torch("out/deep/a.pt")
        wait_for(lambda: sent(CheckpointRecorded))
        report()
    """
    outcome = begin().in_namespace(f"echo 0 > /proc/sys/user/{allowance}", code)
    assert outcome == {"warnings": ["inotify"], "recorded": ["a.pt"]}


@pytest.mark.slow
def test_a_checkpoint_whose_events_overflowed_is_found(begin, cwd):
    run = begin()
    tracker = run.spawn(
        f"""
        import threading
        from guard.checkpoints.tracker import Tracker
        from guard.runs.run import RunFolder
        run = RunFolder(Path({str(run.folder.path)!r}))
        def notify(message, first=threading.Lock()):
            if first.acquire(blocking=False):
                pause()
                print(flush=True)
        Tracker(run, run.read_manifest(), pids=list, notify=notify).run()
        """
    )
    for count in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
        os.close(os.open(f"{cwd}/{count % 2}.log", os.O_WRONLY | os.O_CREAT))
    write_torch(cwd / "out/a.pt")
    tracker.go_on()
    run.wait_count(1)
    assert run.table("state") == [("out/a.pt", "intact")]


def test_saves_count_after_the_clock_is_set_back_but_earlier_files_do_not():
    start_ns = epoch_ns("2026-01-01T12:00:00Z")
    window = AttemptWindow("2026-01-01T12:00:00Z", None)
    assert not window.read_clocks(start_ns + SECOND_NS, 0)
    assert not window.read_clocks(start_ns + 7200 * SECOND_NS, SECOND_NS)
    now_ns = start_ns - 3600 * SECOND_NS
    assert window.read_clocks(now_ns, 6 * SECOND_NS)
    offsets_s = {-60: False, -3: True, 600: False, 3601: True}
    times_ns = {offset_s: now_ns + offset_s * SECOND_NS for offset_s in offsets_s}
    assert {offset_s: window.contains(ns, ns) for offset_s, ns in times_ns.items()} == offsets_s


def test_a_run_that_began_in_what_is_now_the_future_keeps_its_checkpoints(begin, cwd):
    run = begin()
    run.manifest.attempts[-1].started_at = clock.stamp(time.time() + 3600)
    run.track()
    write_torch(cwd / "a.pt")
    run.finish()
    assert run.table("state") == [("a.pt", "intact")]


@pytest.mark.soak
def test_memory_is_flat_over_ten_thousand_checkpoints(begin, cwd):
    run = begin().track()
    held_bytes = []
    tracemalloc.start()
    for batch in range(100):
        paths = [write_torch(cwd / f"step={batch * 100 + n}.pt", seed=n) for n in range(100)]
        wait_for(lambda: len(run.sent(CheckpointRecorded)) == 100)
        for path in paths:
            path.unlink()
        wait_for(lambda: len(run.sent(CheckpointRecorded)) == 200)
        run.messages.clear()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/guard/*")])
        held_bytes.append(sum(trace.size for trace in ours.traces))
    tracemalloc.stop()
    assert max(held_bytes[50:]) < max(held_bytes[:50]) + 100_000
