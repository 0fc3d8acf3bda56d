"""File events.

A queue overflow and running out of watches are in tests/checkpoints/test_faults.py.
"""

import os

import pytest

from guard.watch import inotify
from guard.watch.inotify import FileEvents


@pytest.fixture
def events():
    events = FileEvents(on_exhausted=lambda: pytest.fail("out of inotify watches"))
    yield events
    events.close()


def read(events):
    return [(e.kind, os.path.basename(e.path), e.is_folder) for e in events.read()]


def test_a_watched_folder_reports_each_change_to_its_entries(events, tmp_path):
    assert events.watch(str(tmp_path))
    (tmp_path / "a").write_text("x")
    (tmp_path / "a").rename(tmp_path / "b")
    (tmp_path / "b").unlink()
    (tmp_path / "c").mkdir()
    assert read(events) == [
        ("created", "a", False),
        ("written", "a", False),
        ("left", "a", False),
        ("arrived", "b", False),
        ("deleted", "b", False),
        ("created", "c", True),
    ]
    assert read(events) == []


def test_a_watched_file_reports_only_its_next_write(events, tmp_path):
    with open(tmp_path / "a", "wb", buffering=0) as file:
        events.watch_temporarily(file.name, is_folder=False)
        for expected in ([("touched", "a", False)], []):
            file.write(b"x")
            assert read(events) == expected


def test_the_oldest_temporary_watch_is_removed_from_the_kernel(events, tmp_path):
    for number in range(inotify._MAX_TEMPORARY_WATCHES + 1):
        (tmp_path / str(number)).mkdir()
        events.watch_temporarily(str(tmp_path / str(number)))
    with open(f"/proc/self/fdinfo/{events.descriptor}") as info:
        assert info.read().count("inotify wd:") == inotify._MAX_TEMPORARY_WATCHES
    for name in ("0/old", "1/new"):
        (tmp_path / name).mkdir()
    assert read(events) == [("created", "new", True)]


def test_a_missing_folder_is_not_watched_and_is_no_shortage_of_watches(events, tmp_path):
    assert not events.watch(str(tmp_path / "missing"))
