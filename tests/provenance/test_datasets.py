import hashlib
import os
import subprocess
import time

import pytest

from guard.provenance import datasets

from support.provenance import gathered, rewrite, write


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write(tmp_path / "data", {"a": "one", "a.b/c": "two", "caf\udce9\n": "three", "my-runs/r": "x"})
    return tmp_path / "data"


def hashed(path):
    """The record, and how many bytes were read for it."""
    notices = []
    entry = datasets.record(str(path), path.parent / "data/my-runs", time.time_ns(), notices.append)
    return entry, max((notice.done_bytes for notice in notices), default=0)


def test_a_folders_hash_can_be_checked_with_standard_tools(data):
    line = "find -L . -type f ! -path './my-runs/*' -printf '%P\\0' | LC_ALL=C sort -z"
    printed = subprocess.check_output(
        f"{line} | xargs -0 sha256sum -z | sha256sum", shell=True, cwd=data
    )
    write(data, {"guard-runs/r/manifest.json": "{}"})
    os.mkfifo(data / "pipe")
    (data / "a.b/loop").symlink_to("..")
    (data / "dangling").symlink_to("nowhere")
    entry, _ = hashed(data)
    assert (entry.sha256, entry.file_count, entry.size_bytes) == (printed[:64].decode(), 3, 11)
    assert (entry.changed, entry.problem) == (False, None)


def test_only_files_that_changed_are_read_again(data):
    first, read_bytes = hashed(data)
    assert read_bytes == 11
    assert hashed(data) == (first, 0)
    before = (data / "a").stat()
    rewrite(data / "a", "uno")
    os.utime(data / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    second, read_bytes = hashed(data)
    assert read_bytes == 3 and second.sha256 != first.sha256


def test_a_damaged_or_unwritable_cache_changes_no_hash(data, tmp_path, monkeypatch):
    first = hashed(data)
    next(tmp_path.glob("cache/guard/input-hashes/*")).write_bytes(b"\xff{")
    assert hashed(data) == first
    monkeypatch.setenv("XDG_CACHE_HOME", str(data / "a"))
    assert hashed(data) == first


def test_an_input_that_changes_or_goes_after_the_start_is_marked(data, tmp_path):
    def meanwhile():
        rewrite(data / "a", "new")
        (data / "a.b/c").unlink()

    found = gathered(tmp_path, inputs=["data/a.b/c", "data/a"], meanwhile=meanwhile)
    gone, edited = found.inputs
    assert (gone.sha256, gone.changed) == (None, True) and "No such file" in found.troubles[0]
    assert (edited.sha256, edited.changed) == (hashlib.sha256(b"new").hexdigest(), True)


def test_a_folder_that_loses_a_file_after_the_start_is_marked(data, tmp_path):
    def meanwhile():
        rewrite(tmp_path / "clock", "")
        (data / "a.b/c").unlink()

    assert gathered(tmp_path, inputs=["data"], meanwhile=meanwhile).inputs[0].changed
