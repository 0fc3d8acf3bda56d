"""Checkpoints that are one file."""

import hashlib
import os
import zipfile

import pytest

from guard.runs.messages import CheckpointRecorded, Progress

from support.checkpoint_files import (
    stable_baselines_members,
    torch_bytes,
    write_safetensors,
    write_torch,
)
from support.waiting import wait_for

HALF_A_SAVE = """
    data = torch_bytes(step=7)
    file = open("{name}", "wb", buffering=0)
    file.write(data[:500])
    pause()
    file.write(data[500:])
    file.close()
    pause()
    os.rename("{name}", "ckpt.pt")
"""


def test_a_checkpoint_in_a_fresh_folder_is_recorded_while_the_run_lives(begin, cwd):
    run = begin().track()
    path = write_torch(cwd / "logs/version_0/checkpoints/last.ckpt", step=40, optimizer=True)
    [found] = run.wait_count(1)
    assert (found.path, found.step, found.role, found.state) == (str(path), 40, "resume", "intact")
    assert found.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert found.size_bytes == path.stat().st_size
    wait_for(lambda: run.folder.sums_file.exists() and run.folder.sums_file.read_bytes())
    assert run.finish() == [found]
    assert run.sent(CheckpointRecorded) == [CheckpointRecorded(found)]
    assert run.check_sums() == 1


def test_the_last_scan_finds_what_was_written_before_the_tracker_began(begin, cwd):
    run = begin()
    write_safetensors(run.folder.output_dir / "model.safetensors", size_bytes=2**20)
    run.finish()
    assert run.table("role", "step") == [("output/model.safetensors", "weights", None)]
    last = run.sent(Progress)[-1]
    assert last.done_bytes == last.total_bytes > 2**20


def test_a_run_without_checkpoints_has_empty_sums(begin):
    run = begin()
    assert run.finish() == []
    assert run.folder.sums_file.read_bytes() == b""


def test_steps_come_from_a_label_then_the_contents_then_a_bare_number(begin, cwd):
    run = begin()
    write_torch(cwd / "epoch=3-step=400.ckpt", step=1)
    write_torch(cwd / "model_3.pt", step=3000)
    write_torch(cwd / "ckpt_0050.pt")
    write_torch(cwd / "resnet50.pth")
    run.finish()
    assert dict(run.table("step")) == {
        "epoch=3-step=400.ckpt": 400,
        "model_3.pt": 3000,
        "ckpt_0050.pt": 50,
        "resnet50.pth": None,
    }


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def test_only_stable_baselines_zips_are_checkpoints_and_arguments_are_none(begin, cwd):
    run = begin().track()
    write_zip(cwd / "code.zip", {"data.csv": "1"})
    write_zip(cwd / "passing.zip", {"train.py": ""}).unlink()
    write_torch(cwd / "training_args.bin")
    model = write_zip(cwd / "ppo.zip", stable_baselines_members())
    run.wait_count(1)
    os.truncate(model, 100)
    run.finish()
    assert run.table("state", "role") == [
        ("ppo.zip", "intact", "resume"),
        ("ppo.zip", "torn", "artifact"),
    ]


def test_a_truncated_file_is_torn_and_an_unknown_format_unchecked(begin, cwd):
    run = begin()
    (cwd / "cut.pt").write_bytes(torch_bytes()[:-40])
    (cwd / "tokens.bin").write_bytes(b"plain bytes")
    run.finish()
    assert dict(run.table("state")) == {"cut.pt": "torn", "tokens.bin": "unchecked"}
    assert run.check_sums() == 2


@pytest.mark.parametrize("name", ["ckpt.pt", "ckpt.pt.tmp", "ckpt.tmp.pt"])
def test_a_save_in_progress_is_waited_for_and_recorded_once(begin, cwd, name):
    run = begin().track()
    writer = run.spawn(HALF_A_SAVE.format(name=name))
    wait_for(lambda: run.savings() == [True])
    write_torch(cwd / "other.pt")
    run.wait_count(1)
    assert run.savings() == [True]
    writer.go_on()
    writer.go_on()
    wait_for(lambda: "ckpt.pt" in run.table() and not run.savings()[-1])
    run.finish()
    assert run.table("state", "step") == [("other.pt", "intact", None), ("ckpt.pt", "intact", 7)]


def test_a_killed_writer_ends_the_save_and_leaves_it_torn(begin):
    run = begin().track()
    writer = run.spawn(HALF_A_SAVE.format(name="ckpt.pt"))
    wait_for(run.savings)
    writer.kill()
    wait_for(lambda: not run.savings()[-1])
    [torn] = run.wait_count(1)
    assert torn.state == "torn"
    assert torn.problem


def test_each_overwrite_is_a_version_and_is_noticed_as_it_begins(begin, cwd):
    run = begin().track()
    write_torch(cwd / "ckpt.pt", step=6)
    run.wait_count(1)
    writer = run.spawn(HALF_A_SAVE.format(name="ckpt.pt"))
    wait_for(lambda: run.savings()[-1:] == [True] and not run.checkpoints()[0].present)
    writer.go_on()
    run.wait_count(2)
    run.finish()
    assert run.table("step", "present") == [("ckpt.pt", 6, False), ("ckpt.pt", 7, True)]
    assert run.check_sums() == 1


def test_saving_the_same_bytes_again_redates_the_version(begin, cwd):
    run = begin().track()
    write_torch(cwd / "ckpt.pt")
    [first] = run.wait_count(1)
    write_torch(cwd / "ckpt.pt")
    [again] = run.finish()
    assert again.present
    assert again.written_at > first.written_at


def test_rotating_names_keeps_each_version(begin, cwd):
    run = begin().track()
    for step in (1, 2, 3):
        if step > 1:
            os.rename(cwd / "ckpt.pt", cwd / "previous.pt")
        write_torch(cwd / "ckpt.pt", step=step)
        run.wait_count(step)
    run.finish()
    assert run.table("step", "present") == [
        ("previous.pt", 1, False),
        ("previous.pt", 2, True),
        ("ckpt.pt", 3, True),
    ]


def test_renaming_a_parent_folder_moves_its_checkpoints(begin, cwd):
    run = begin().track()
    write_torch(cwd / "running/a/ckpt.pt")
    run.wait_count(1)
    os.rename(cwd / "running", cwd / "done")
    wait_for(lambda: run.table("present") == [("done/a/ckpt.pt", True)])
    write_torch(cwd / "done/a/next.pt")
    run.wait_count(2)
    assert run.table() == ["done/a/ckpt.pt", "done/a/next.pt"]


def test_a_link_is_not_a_second_checkpoint_and_pruning_is_recorded(begin, cwd):
    run = begin().track()
    write_torch(cwd / "step=1.ckpt")
    write_torch(cwd / "step=2.ckpt")
    (cwd / "last.ckpt").symlink_to("step=2.ckpt")
    (cwd / "broken.ckpt").symlink_to("nowhere.ckpt")
    os.mkfifo(cwd / "pipe.pt")
    run.wait_count(2)
    (cwd / "step=1.ckpt").unlink()
    wait_for(lambda: not all(c.present for c in run.checkpoints()))
    run.finish()
    assert dict(run.table("present")) == {"step=1.ckpt": False, "step=2.ckpt": True}
    assert run.check_sums() == 1


def test_a_checkpoint_deleted_before_it_could_be_read_is_missed(begin, cwd):
    run = begin().track()
    with (cwd / "ckpt_5.pt").open("wb") as file:
        file.write(torch_bytes())
        wait_for(run.savings)
        file.flush()
        (cwd / "ckpt_5.pt").unlink()
    run.wait_count(1)
    assert run.table("state", "present", "step") == [("ckpt_5.pt", "missed", False, 5)]


def test_awkward_names_are_recorded_as_sha256sum_reads_them(begin, cwd):
    run = begin().track()
    awkward = [os.fsdecode(b"caf\xe9/\xff.pt"), "new\nline.pt", "back\\slash.PT"]
    for name in awkward:
        write_torch(cwd / name)
    run.wait_count(3)
    run.finish()
    assert sorted(run.table()) == sorted(awkward)
    assert run.check_sums() == 3
