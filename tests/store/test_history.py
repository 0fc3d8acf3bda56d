"""add, status, commit, log, size and checkout."""

import os
import subprocess

import pytest
from msgspec import structs

from guard.core.errors import UsageError
from guard.store import Commit, NotStoredError, StoreError, UnsavedError
from guard.store.repository import read_record, seal

from support.stores import model_bytes, save, sha256


def states(store):
    return {file.path: file.state for file in store.status()}


def commit_steps(store, path, steps):
    commits = []
    for step in steps:
        store.add(save(path, model_bytes(step)))
        commits.append(store.commit(f"step {step}"))
    return commits


def bytes_read(work):
    def counter():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    before = counter()
    work()
    return counter() - before


def test_status_follows_a_file_through_its_life(store, home):
    path = save(home / "m.pt", model_bytes(1))
    store.add(path)
    assert states(store) == {"m.pt": "added"}
    store.commit("first")
    assert states(store) == {"m.pt": "clean"}
    os.utime(path, (1, 1))
    assert states(store) == {"m.pt": "clean"}
    save(path, model_bytes(2))
    os.utime(path, (1, 1))  # the same size and time as before
    assert states(store) == {"m.pt": "changed"}
    path.unlink()
    assert states(store) == {"m.pt": "missing"}


def test_an_unchanged_file_is_not_read_again(store, home):
    path = save(home / "m.pt", model_bytes(1, 200_000))
    store.add(path)
    assert bytes_read(lambda: (store.status(), store.add(path))) < 50_000
    path.touch()
    assert bytes_read(store.status) > 1_600_000
    assert bytes_read(lambda: (store.status(), store.add(path))) < 50_000


def test_looking_makes_no_store_and_adding_leaves_git_clean(store, home):
    assert (store.status(), store.log(), store.fsck().versions, store.gc().versions) == (
        [],
        [],
        0,
        0,
    )
    assert not (home / "guard-runs").exists()
    subprocess.run(["git", "init", "-q"], check=True)
    store.add(save(home / "m.pt", b"weights"))
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b"?? m.pt\n"


def test_a_commit_has_what_was_added_since_the_last_and_its_step(store, home):
    (first,) = commit_steps(store, home / "a.pt", [3])
    store.add(save(home / "out/b.pt", model_bytes(4)), save(home / "out/notes", b"hello"))
    second = store.commit("two", step=40, metrics={"loss": 0.5, "norm": float("nan")})
    assert (first.step, second.step, second.metrics) == (3, 40, {"loss": 0.5, "norm": "NaN"})
    assert [file.path for file in second.files] == ["out/b.pt", "out/notes"]
    assert (store.log(), store.log("a.pt"), store.log("out")) == (
        [second, first],
        [first],
        [second],
    )
    store.add("a.pt")
    with pytest.raises(StoreError, match="nothing new"):
        store.commit("again")


def test_a_version_goes_by_commit_hash_step_or_path(store, home):
    path = home / "m.pt"
    first, *_ = commit_steps(store, path, [1, 2, 3])
    for reference, step, expected in [
        (first.id[:8], None, 1),
        (sha256(model_bytes(2))[:8].upper(), None, 2),
        (None, 1, 1),
        ("m.pt", None, 3),
        ("m.pt", 2, 2),
    ]:
        store.checkout(reference, step=step)
        assert path.read_bytes() == model_bytes(expected)
    with pytest.raises(NotStoredError, match="at step 9"):
        store.checkout(step=9)
    with pytest.raises(UsageError):
        store.checkout("")


def test_a_folder_comes_back_under_another_name(store, home):
    files = {"m.safetensors": model_bytes(1), os.fsdecode(b"sub/caf\xe9\n.txt"): b"text"}
    for name, data in files.items():
        save(home / "checkpoint-1" / name, data)
    store.add("checkpoint-1")
    store.checkout(store.commit("folder").id, to="copy")
    assert {name: (home / "copy" / name).read_bytes() for name in files} == files


def test_checkout_overwrites_nothing_unsaved_unless_forced(store, home):
    store.add(save(home / "out/a", b"a1"), save(home / "out/b", b"b1"))
    commit = store.commit("both")
    (home / "out/a").unlink()
    save(home / "out/b", b"b2")
    with pytest.raises(UnsavedError, match="--force"):
        store.checkout(commit.id)
    assert [(p.name, p.read_bytes()) for p in (home / "out").iterdir()] == [("b", b"b2")]
    store.checkout(commit.id, force=True)
    assert (home / "out/b").read_bytes() == b"b1"


def test_a_file_written_during_its_checkout_is_left_alone(store, home):
    (commit,) = commit_steps(store, home / "m.pt", [1])
    with pytest.raises(UnsavedError, match="during"):
        store.checkout(commit.id, to="new", on_progress=lambda *_: save(home / "new", b"fresh"))
    assert (home / "new").read_bytes() == b"fresh"


@pytest.mark.parametrize(
    "recorded", ["../escaped", "{outside}/escaped", "link/escaped", "guard-runs/.store/escaped"]
)
def test_a_recorded_path_cannot_lead_a_checkout_out_of_the_project(store, home, recorded):
    (commit,) = commit_steps(store, home / "m.pt", [1])
    (home / "link").symlink_to(home.parent)
    record = store.path / "commits/00000001"
    edited = read_record(record, Commit)
    edited.files = [structs.replace(edited.files[0], path=recorded.format(outside=home.parent))]
    record.write_bytes(seal(edited))
    with pytest.raises(StoreError, match="--to"):
        store.checkout(commit.id, force=True)
    assert list(home.parent.rglob("escaped")) == []


def test_checkout_never_writes_through_a_link(store, home):
    store.add(save(home / "out/a", b"a"), save(home / "out/sub/b", b"b"))
    commit, outside = store.commit("both"), save(home.parent / "outside/b", b"mine")
    (home / "copy").mkdir()
    (home / "copy/sub").symlink_to(outside.parent)
    with pytest.raises(StoreError, match="outside"):
        store.checkout(commit.id, to="copy", force=True)
    (home / "link").symlink_to(outside)
    store.checkout(sha256(b"b"), to="link", force=True)
    assert (outside.read_bytes(), (home / "link").read_bytes()) == (b"mine", b"b")


def test_size_gives_each_stage(store, home):
    commit_steps(store, home / "m.pt", [1, 2])
    store.add(save(home / "other", b"x" * 1000))
    size = store.size("m.pt")
    assert (size.versions, size.original_bytes) == (2, 2 * len(model_bytes(1)))
    assert size.deduplicated_bytes == size.sparsified_bytes == size.original_bytes - 80_000
    assert size.compressed_bytes < 0.75 * size.deduplicated_bytes
    on_disk = sum(path.stat().st_size for path in store.path.rglob("*") if path.is_file())
    assert store.size().compressed_bytes == on_disk


def test_what_cannot_be_added_is_refused_before_anything_is_made(store, home):
    os.mkfifo("pipe")
    os.mkdir("empty")
    for path, why in [
        ("pipe", "not a regular file"),
        ("empty", "no files"),
        ("gone", "does not exist"),
    ]:
        with pytest.raises(StoreError, match=why):
            store.add(save(home / "good", b"good"), path)
    with pytest.raises(UsageError, match="needs --sparsify"):
        store.add("good", only="*")
    assert not store.path.exists()
