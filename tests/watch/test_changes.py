"""Sleeping until a file changes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from guard.watch import changes as changes_module
from guard.watch import inotify
from guard.watch.changes import Changes

from support.waiting import wait_for

INTERVAL_S = 0.01


def instances():
    found = 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            found += os.readlink(f"/proc/self/fd/{name}") == "anon_inode:inotify"
    return found


class Reader:
    """Calls `wait` in a loop, as guard's readers do, and counts its rounds."""

    def __init__(self, paths):
        self.changes, self.rounds, self.closed = Changes(), 0, threading.Event()
        self.paths = list(map(str, paths))

    def run(self):
        while not self.closed.is_set():
            self.changes.wait(self.paths, INTERVAL_S)
            self.rounds += 1
        self.changes.close()

    def until_asleep(self):
        """The number of its rounds, once that has ceased to grow."""

        def is_asleep():
            before = self.rounds
            self.closed.wait(30 * INTERVAL_S)
            return 0 < before == self.rounds

        wait_for(is_asleep)
        return self.rounds


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.setattr(changes_module, "_QUIET_S", 5 * INTERVAL_S)
    monkeypatch.setattr(changes_module, "_LOOK_S", 3600)
    (tmp_path / "folder").mkdir()
    (tmp_path / "log").write_text("a")
    (tmp_path / "other").write_text("b")
    reader = Reader([tmp_path / "folder", tmp_path / "log"])
    with ThreadPoolExecutor(1) as pool:
        reader.start = lambda: pool.submit(reader.run)
        yield reader
        reader.closed.set()
        reader.changes.wake()


CHANGES = {
    "written": lambda folder: (folder / "log").write_text("ab"),
    "replaced": lambda folder: (folder / "other").rename(folder / "log"),
    "rotated": lambda folder: (folder / "log").rename(folder / "log.1"),
    "deleted": lambda folder: (folder / "log").unlink(),
    "new in the folder": lambda folder: (folder / "folder/new").touch(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_sleeps_while_the_files_are_quiet_and_wakes_at_a_change(reader, tmp_path, change):
    reader.start()
    rounds = reader.until_asleep()
    CHANGES[change](tmp_path)
    wait_for(lambda: reader.rounds > rounds)


def test_a_file_that_took_the_name_is_watched_in_turn(reader, tmp_path):
    reader.start()
    for change in ("replaced", "written"):
        rounds = reader.until_asleep()
        CHANGES[change](tmp_path)
        wait_for(lambda rounds=rounds: reader.rounds > rounds)


def test_a_missing_file_is_looked_for(reader, tmp_path, monkeypatch):
    monkeypatch.setattr(changes_module, "_LOOK_IF_MISSING_S", INTERVAL_S)
    (tmp_path / "log").unlink()
    reader.start()
    rounds = reader.until_asleep()
    CHANGES["written"](tmp_path)
    wait_for(lambda: reader.rounds > rounds)


def test_files_that_cannot_all_be_watched_are_polled(reader, tmp_path, monkeypatch):
    monkeypatch.setattr(inotify, "_MAX_TEMPORARY_WATCHES", 1)
    before = instances()
    reader.start()
    rounds = reader.until_asleep()
    assert instances() == before
    CHANGES["written"](tmp_path)
    wait_for(lambda: reader.rounds > rounds)


def test_it_holds_an_inotify_instance_only_while_the_files_are_quiet(reader, tmp_path, monkeypatch):
    before = instances()
    reader.start()
    reader.until_asleep()
    assert instances() == before + 1
    monkeypatch.setattr(changes_module, "_QUIET_S", 3600)
    CHANGES["written"](tmp_path)
    wait_for(lambda: instances() == before)
