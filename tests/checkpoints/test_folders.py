"""Checkpoints of several files."""

import hashlib
import json
import os
import shutil
import struct
import time

import pytest

from guard.checkpoints.pending import FINISHED_S
from guard.runs import checkpoints

from support.checkpoint_files import torch_bytes, write_safetensors, write_torch
from support.waiting import wait_for


def start_trainer_save(folder, seed=0):
    write_safetensors(folder / "model.safetensors", seed=seed)
    write_torch(folder / "training_args.bin")
    return folder


def trainer_save(folder, step, seed=0):
    start_trainer_save(folder, seed)
    write_torch(folder / "optimizer.pt", optimizer=True)
    (folder / "trainer_state.json").write_text(f'{{"global_step": {step}, "log": [{{"a": NaN}}]}}')
    return folder


def test_a_folder_is_one_checkpoint_and_one_save(begin, cwd):
    run = begin().track()
    folder = start_trainer_save(cwd / "out/checkpoint-500")
    wait_for(run.savings)
    wait_for(lambda: time.time() - folder.stat().st_mtime > 3 * FINISHED_S)  # a lull in the save
    assert (run.savings(), run.checkpoints()) == ([True], [])
    trainer_save(folder, 500)
    [found] = run.wait_count(1)
    assert (found.path, found.step, found.role, found.state) == (
        str(folder),
        500,
        "resume",
        "intact",
    )
    hashes = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    assert {file.path: file.sha256 for file in found.files} == hashes
    lines = sorted(checkpoints.sum_line(*entry) for entry in hashes.items())
    assert found.sha256 == hashlib.sha256(b"".join(lines)).hexdigest()
    wait_for(lambda: run.savings() == [True, False])
    run.finish()
    assert run.check_sums() == 4


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda f: (f / "trainer_state.json").unlink(), "no trainer_state.json"),
        (lambda f: (f / "trainer_state.json").write_text('{"global'), "not whole JSON"),
        (lambda f: (f / "checkpoint-is-incomplete.txt").touch(), "incomplete.txt is still there"),
        (lambda f: (f / "optimizer.pt").write_bytes(torch_bytes()[:99]), "optimizer.pt: "),
        (lambda f: write_safetensors(f / "m-00001-of-00002.safetensors"), "1 of the 2 shards"),
        (lambda f: f.rename(f.with_name("tmp-checkpoint-9")), "final name"),
    ],
)
def test_a_folder_left_unfinished_is_torn(begin, cwd, damage, problem):
    run = begin()
    damage(trainer_save(cwd / "checkpoint-9", 9))
    [found] = run.finish()
    assert found.state == "torn"
    assert problem in found.problem


def test_a_folder_overwritten_halfway_is_torn_though_each_file_is_whole(begin, cwd):
    run = begin().track()
    folder = trainer_save(cwd / "checkpoint-9", 9)
    run.wait_count(1)
    start_trainer_save(folder, seed=1)
    run.finish()
    assert run.table("state", "present") == [
        ("checkpoint-9", "intact", False),
        ("checkpoint-9", "torn", True),
    ]


def test_a_folder_that_gains_or_loses_a_file_stays_one_version(begin, cwd):
    run = begin().track()
    folder = trainer_save(cwd / "checkpoint-9", 9)
    run.wait_count(1)
    (folder / "eval.json").write_text("{}")
    wait_for(lambda: len(run.checkpoints()[0].files) == 5)
    (folder / "optimizer.pt").unlink()
    run.finish()
    assert run.table("state", "present", "role") == [("checkpoint-9", "intact", True, "weights")]


def test_folders_that_are_renamed_in_renamed_and_pruned(begin, cwd):
    run = begin().track()
    trainer_save(cwd / "tmp-checkpoint-1", 1).rename(cwd / "checkpoint-1")
    run.wait_count(1)
    trainer_save(cwd / "checkpoint-2", 2)
    run.wait_count(2)
    shutil.rmtree(cwd / "checkpoint-1")
    os.rename(cwd / "checkpoint-2", cwd / "checkpoint-best")
    run.finish()
    assert run.table("step", "present") == [
        ("checkpoint-1", 1, False),
        ("checkpoint-best", 2, True),
    ]


def test_a_folder_given_any_name_stays_the_one_version(begin, cwd):
    run = begin().track()
    trainer_save(cwd / "checkpoint-2", 2)
    run.wait_count(1)
    os.rename(cwd / "checkpoint-2", cwd / "best")
    run.finish()
    assert run.table("step", "present") == [("best", 2, True)]
    run.new_attempt()
    run.finish()
    assert run.table("step", "present") == [("best", 2, True)]


def test_accelerate_state_is_one_checkpoint_in_a_folder_of_any_name(begin, cwd):
    run = begin()
    for name in ("state", "cut", "checkpoint_0"):
        write_safetensors(cwd / name / "model.safetensors")
        write_torch(cwd / name / "optimizer.bin", optimizer=True)
        if name != "cut":
            (cwd / name / "random_states_0.pkl").write_bytes(
                torch_bytes()[: 50 if "_" in name else None]
            )
    run.finish()
    assert dict(run.table("state")) == {"state": "intact", "cut": "torn", "checkpoint_0": "torn"}


def test_orbax_folders_are_known_by_their_metadata(begin, cwd):
    run = begin()
    for name in ("100", "200.orbax-checkpoint-tmp-0"):
        (cwd / name / "default").mkdir(parents=True)
        (cwd / name / "_CHECKPOINT_METADATA").write_text("{}")
        (cwd / name / "default/data").write_text("tensors")
    run.finish()
    assert dict(run.table("state")) == {"100": "unchecked", "200.orbax-checkpoint-tmp-0": "torn"}
    assert dict(run.table("step"))["100"] == 100


def orbax_save(folder, tree="opt_state", committed=True):
    (folder / "default/d").mkdir(parents=True)
    (folder / "default/d/0f3a").write_text("arrays")
    (folder / "default/manifest.ocdbt").write_bytes(struct.pack("<4xQ8x", 20))
    arrays = {"tree_metadata": {str((tree, "w")): {}}, "use_ocdbt": True}
    (folder / "default/_METADATA").write_text(json.dumps(arrays))
    metadata = {"item_handlers": {"default": ""}, "commit_timestamp_nsecs": committed or None}
    (folder / "_CHECKPOINT_METADATA").write_text(json.dumps(metadata))
    return folder / "default"


def test_an_orbax_folder_of_any_name_is_whole_once_committed(begin, cwd):
    run = begin()
    orbax_save(cwd / "run_5")
    orbax_save(cwd / "final", tree="params")
    orbax_save(cwd / "a/6", committed=False)
    os.truncate(orbax_save(cwd / "b/7") / "manifest.ocdbt", 15)
    os.truncate(orbax_save(cwd / "c/8") / "d/0f3a", 0)
    os.utime(orbax_save(cwd / "d/9").parent / "_CHECKPOINT_METADATA", (1, 1))
    run.finish()
    assert sorted(run.table("state", "step", "role")) == [
        ("a/6", "torn", 6, "artifact"),
        ("b/7", "torn", 7, "artifact"),
        ("c/8", "torn", 8, "artifact"),
        ("d/9", "unchecked", 9, "artifact"),
        ("final", "intact", None, "weights"),
        ("run_5", "intact", 5, "resume"),
    ]


def test_a_folder_of_pictures_is_no_checkpoint_whatever_its_name(begin, cwd):
    run = begin().track()
    (cwd / "epoch_3").mkdir()
    (cwd / "epoch_3/sample.png").write_text("picture")
    assert run.finish() == []


def test_siblings_are_grouped_by_glob_and_step_across_attempts(begin, cwd):
    run = begin(group=["ckpt_*"])
    for step in (100, 200):
        write_torch(cwd / f"out/ckpt_{step}_model.pt", seed=step)
        write_torch(cwd / f"out/ckpt_{step}_optim.pt", optimizer=True)
    write_torch(cwd / "ranks/ckpt_0.pt")
    write_torch(cwd / "ranks/ckpt_1.pt")
    found = run.finish()
    assert {(run.relative(c), c.step, len(c.files), c.role) for c in found} == {
        ("out", 100, 2, "resume"),
        ("out", 200, 2, "resume"),
        ("ranks", None, 2, "weights"),
    }
    run.new_attempt()
    assert run.finish() == found
    assert run.check_sums() == 6
