"""Where guard looks, and which run owns the checkpoints there."""

import os
import shutil
import time

import pytest

from guard.checkpoints.names import is_checkpoint_folder
from guard.command.places import named_places
from guard.runs.messages import OutputFolders
from guard.runs.run import this_supervisor

from support.checkpoint_files import write_torch
from support.waiting import wait_for

HELD_OPEN = """
    file = open({path!r}, "wb", buffering=0)
    file.write(torch_bytes())
    pause()
    file.close()
"""


@pytest.mark.parametrize(
    ("arguments", "places"),
    [
        (["--output_dir", "/s/o", "--lr", "3e-4"], ["/s/o"]),
        (["--save-dir=../o", "trainer.default_root_dir=/s/r"], ["/o", "/s/r"]),
        (["-o", "a", "b"], ["/p/a", "/p/b"]),
        (["--data_dir", "/s/d", "--resume_from_checkpoint", "/s/c", "--root", "/"], []),
        (["-c", "cd x; python t.py --out /s/o", "--out", "s3://bucket/o"], ["/s/o"]),
    ],
)
def test_arguments_name_output_folders_but_not_inputs(arguments, places):
    assert named_places(["python", *arguments], "/p", is_checkpoint_folder) == places


def test_hidden_folders_environments_other_runs_and_older_files_are_skipped(begin, cwd):
    write_torch(cwd / "pretrained.pt")
    future = write_torch(cwd / "future.pt")
    os.utime(future, (time.time() + 3600,) * 2)
    write_torch(cwd / "checkpoint-1/model.pt")
    (cwd / "env").mkdir()
    (cwd / "env/pyvenv.cfg").touch()
    other = begin()
    run = begin(ignore=["samples", "*.npz"], pattern=["*.msgpack"]).track()
    for skipped in (".cache/a.pt", "env/a.pt", "lib/site-packages/a.pth", "samples/a.pt", "a.npz"):
        write_torch(cwd / skipped)
    write_torch(other.folder.output_dir / "a.pt")
    (cwd / "checkpoint-1/eval.json").write_text("{}")
    os.rename(cwd / "pretrained.pt", cwd / "base.pt")
    (cwd / "state.msgpack").write_bytes(b"state")
    run.finish()
    assert run.table("state") == [("state.msgpack", "unchecked")]


def test_named_watched_and_linked_folders_need_not_exist_yet(begin, cwd, tmp_path):
    run = begin("--out", tmp_path / "named/deep", watch=[str(tmp_path / "watched")]).track()
    write_torch(tmp_path / "beside.pt")
    (tmp_path / "scratch").mkdir()
    (cwd / "link").symlink_to(tmp_path / "scratch")
    (cwd / "loop").symlink_to(tmp_path)
    paths = [write_torch(tmp_path / f / "a.pt") for f in ("named/deep/er", "watched", "scratch")]
    run.wait_count(3)
    wait_for(
        lambda: {str(path.parent) for path in paths} <= set(run.sent(OutputFolders)[-1].folders)
    )
    run.finish()
    assert set(run.table()) == set(map(str, paths))


def test_a_watched_folder_that_is_deleted_and_made_again_is_still_watched(begin, tmp_path):
    write_torch(tmp_path / "out/old.pt")
    run = begin(watch=[str(tmp_path / "out")]).track()
    shutil.rmtree(tmp_path / "out")
    path = write_torch(tmp_path / "out/new.pt")
    assert [found.path for found in run.wait_count(1)] == [str(path)]


def test_watch_only_replaces_the_guesses(begin, cwd):
    run = begin("--out", "named", watch=[str(cwd / "here")], watch_only=True).track()
    run.spawn(HELD_OPEN.format(path="open.pt"))
    for name in ("named/a.pt", "a.pt", "here/a.pt"):
        write_torch(cwd / name)
    run.wait_count(1)
    run.finish()
    assert run.table() == ["here/a.pt"]


def test_a_folder_is_learned_from_a_file_that_the_tree_has_open(begin, tmp_path):
    run = begin()
    first = write_torch(tmp_path / "far/first.pt")
    (tmp_path / ".cache").mkdir()
    run.spawn(HELD_OPEN.format(path=str(tmp_path / ".cache/download.bin")))
    run.spawn(HELD_OPEN.format(path=str(tmp_path / "far/second.pt")))
    assert [found.path for found in run.track().wait_count(1)] == [str(first)]
    run.finish()
    assert run.table() == [str(first), str(tmp_path / "far/second.pt")]


def test_a_folder_is_learned_from_the_arguments_of_a_scripts_child(begin, tmp_path):
    run = begin()
    path = write_torch(tmp_path / "far/a.pt")
    run.spawn("pause()", "--output_dir", tmp_path / "far")
    assert [found.path for found in run.track().wait_count(1)] == [str(path)]


@pytest.mark.slow
def test_a_dataset_does_not_crowd_out_a_deep_checkpoint(begin, cwd):
    for label in range(2500):
        os.makedirs(f"{cwd}/data/{label}")
    deep = write_torch(cwd / "logs/a/b/c/d/last.pt")
    run = begin()
    write_torch(deep, step=2)
    run.finish()
    assert run.table("step") == [("logs/a/b/c/d/last.pt", 2)]


def test_of_two_live_runs_the_one_that_names_the_folder_owns_it(begin, cwd):
    first, second, third = begin("--out", "a"), begin("--out", "b"), begin()
    for name in ("a/x.pt", "b/x.pt", "shared/x.pt"):
        write_torch(cwd / name)
    for run in (first, second, third):
        run.finish()
    assert dict(first.table("owner")) == {"a/x.pt": "run", "shared/x.pt": "unknown"}
    assert dict(second.table("owner")) == {"b/x.pt": "run", "shared/x.pt": "unknown"}
    assert dict(third.table("owner")) == {"shared/x.pt": "unknown"}


def test_of_two_live_runs_the_one_that_had_the_file_open_owns_it(begin, cwd):
    first, second = begin(), begin()
    writer = first.spawn(HELD_OPEN.format(path="x.pt") + "    pause()\n")
    first.supervised_by(this_supervisor(), writer.process.pid)
    write_torch(second.folder.output_dir / "own.pt")
    first.track()
    second.track().wait_count(1)
    writer.go_on()
    first.finish()
    second.finish()
    assert first.table("owner") == [("x.pt", "run")]
    assert second.table() == ["output/own.pt"]


def test_overwriting_an_earlier_runs_checkpoint_is_warned_of(begin, cwd):
    earlier = begin()
    write_torch(cwd / "out/ckpt.pt")
    earlier.finish()
    run = begin().track()
    write_torch(cwd / "out/new.pt")
    run.wait_count(1)
    assert run.warnings() == {}
    write_torch(cwd / "out/ckpt.pt", seed=1)
    run.finish()
    assert run.table("owner") == [("out/new.pt", "run"), ("out/ckpt.pt", "run")]
    assert earlier.folder.id in run.warnings()["checkpoint_overwritten"]


def test_reusing_the_name_of_a_deleted_checkpoint_is_not_warned_of(begin, cwd):
    earlier = begin()
    path = write_torch(cwd / "ckpt.pt")
    earlier.finish()
    path.unlink()
    run = begin().track()
    write_torch(path, seed=1)
    assert len(run.finish()) == 1
    assert run.warnings() == {}
